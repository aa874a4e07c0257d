//! From a syntax tree to DataFusion's logical plan.
//!
//! DataFusion plans expressions, aggregates and windows. It has no hook for a whole `SELECT`, only
//! for a relation, so each query is [wrapped](query::wrap) as `SELECT * FROM (query) [query]`. When
//! DataFusion comes to that relation, the [`Binder`] plans the `FROM` clause, resolves every name
//! by DuckDB's rules, and hands back a `SELECT` that leaves DataFusion nothing to look up.

mod asof;
mod columns;
mod definitions;
mod expression;
mod from;
mod macros;
mod operators;
mod pivot;
mod provider;
mod query;
mod respelling;
mod scope;
mod select;
mod tables;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use datafusion_expr::LogicalPlan;
use datafusion_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use sqlparser::ast::{Query, TableFactor};
use thence_files::{ErrorKind, Result};

pub use self::definitions::define;
use self::provider::Provider;
use self::scope::Scope;
use crate::catalog::Catalog;
use crate::error::{Ours, external};
use crate::inputs::Inputs;
use crate::plan;
use crate::run::{Engine, lock};
use crate::syntax::{marks, terms};

/// The mark of a query that the binder has yet to see.
const QUERY: &str = "query";
/// The mark of a relation that the binder has planned already.
const PLANNED: &str = "planned";

/// What a statement can refer to.
#[derive(Clone)]
pub struct Environment {
    pub catalog: Catalog,
    pub inputs: Arc<Inputs>,
    /// `PIVOT` runs a query to find its columns.
    pub engine: Arc<Engine>,
}

/// What lasts from one of DataFusion's calls to the next.
struct State {
    environment: Environment,
    /// The queries around the current one, innermost last.
    scopes: Mutex<Vec<Arc<Scope>>>,
    planned: Mutex<Vec<LogicalPlan>>,
    /// The views being planned, innermost last.
    views: Mutex<Vec<String>>,
    relations: AtomicUsize,
    /// Whether to check each term by itself, which finds the place of an error.
    locates: bool,
}

struct Binder<'b> {
    state: &'b Arc<State>,
    context: &'b mut dyn RelationPlannerContext,
}

/// The plan of a query, ready to run.
pub fn query(query: &Query, environment: &Environment) -> Result<LogicalPlan> {
    let attempt = |locates| {
        let (scopes, planned, views, relations) = Default::default();
        let environment = environment.clone();
        let state = Arc::new(State { environment, scopes, planned, views, relations, locates });
        plan::optimize(Provider::new(state).plan(query.clone())?)
    };
    attempt(false).map_err(|error| {
        match error.kind == ErrorKind::Query && error.place.excerpt.is_none() {
            true => attempt(true).err().unwrap_or(error),
            false => error,
        }
    })
}

struct Hook(Arc<State>);

impl std::fmt::Debug for Hook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Hook")
    }
}

impl RelationPlanner for Hook {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> datafusion_common::Result<RelationPlanning> {
        let plan = match relation {
            TableFactor::Derived { subquery, alias: Some(alias), .. }
                if marks::name_of(&alias.name) == Some(QUERY) =>
            {
                let Query { body, order_by, .. } = *subquery;
                Binder { state: &self.0, context }.body(*body, order_by).map_err(external)?
            }
            TableFactor::Table { name, .. }
                if name.0[0].as_ident().and_then(marks::name_of) == Some(PLANNED) =>
            {
                lock(&self.0.planned).pop().expect("it was pushed just before")
            }
            other => return Ok(RelationPlanning::Original(Box::new(other))),
        };
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, None))))
    }
}

impl Binder<'_> {
    /// A relation that stands for `plan`. It must be the next that DataFusion plans.
    fn planned(&self, plan: LogicalPlan) -> TableFactor {
        lock(&self.state.planned).push(plan);
        terms::table(marks::mark(PLANNED))
    }

    /// Has DataFusion plan something in which subqueries can see `scope`.
    fn within<T>(
        &mut self,
        scope: &Arc<Scope>,
        work: impl FnOnce(&mut dyn RelationPlannerContext) -> datafusion_common::Result<T>,
    ) -> Result<T> {
        lock(&self.state.scopes).push(scope.clone());
        let result = work(self.context);
        lock(&self.state.scopes).pop();
        result.ours()
    }
}
