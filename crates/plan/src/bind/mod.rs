//! The binder, which turns a syntax tree into DataFusion's logical plan.
//!
//! DataFusion plans expressions, aggregates and windows. It has no hook for a whole `SELECT`, only
//! for a relation, so each query is [wrapped](query::wrap) as `SELECT * FROM (query) [query]`. When
//! DataFusion comes to that relation, the [`Binder`] plans the `FROM` clause, resolves every name
//! by DuckDB's rules, and hands back a `SELECT` that leaves DataFusion nothing to look up.

mod arguments;
mod asof;
mod asof_kinds;
mod bound_calls;
mod calendars;
mod chaining;
mod columns;
mod computed_times;
mod days;
mod declarations;
mod definitions;
mod derived_sources;
mod environment;
mod expression;
mod from;
mod hiding;
mod internal;
mod join_subqueries;
mod json_calls;
mod later;
mod layers;
mod listings;
mod macros;
mod nodes;
mod operators;
mod overview;
mod parameters;
mod pivot;
mod provider;
mod qualify;
mod query;
mod respelling;
mod scope;
mod select;
mod series;
mod shadowing;
mod sites;
mod snapshots;
mod sources;
mod stored;
mod stored_definitions;
mod streaming;
mod table_macros;
mod tables;
mod topics;
mod versions;
mod watermarks;
mod wide;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use arrow::datatypes::DataType;
use datafusion_expr::LogicalPlan;
use datafusion_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use sqlparser::ast::{Query, TableFactor};
use sqlparser::tokenizer::Span;
use thence_error::{ErrorKind, Result, lock};
use thence_functions::{MapDataFusionError, external};
use thence_parser::{Quote, ScriptText, Statement, terms};

use self::internal::InternalName;
use self::provider::Provider;
use self::scope::Scope;
use crate::file_table::Request;
use crate::logical;
use crate::logical::What;
use crate::source::{Declared, Source};

pub(crate) use self::days::is_now;
pub use self::environment::{BindEnvironment, Evaluator};
pub use self::versions::current_rows;

pub use self::definitions::{add_function, define, named_type};
pub use self::nodes::scan;
pub use self::parameters::DeferredQuery;
use self::stored::{check_declared, row_expression};
pub use self::stored::{literal, option_text, stored_source, ticks};
pub use self::stored_definitions::bound_row_expression;
pub use crate::source::column;

/// A query's plan, before it is optimized.
pub struct Bound {
    pub plan: LogicalPlan,
    /// The plans that were run to make this one: constants, and the columns of a `PIVOT`.
    pub evaluated: Vec<(LogicalPlan, Quote)>,
    pub notices: Vec<String>,
}

/// The binder's state, which lasts from one of DataFusion's calls of the [`Hook`] to the next.
struct BinderState {
    environment: BindEnvironment,
    /// The scopes of the queries around the current one, innermost last.
    scopes: Mutex<Vec<Arc<Scope>>>,
    planned: Mutex<Vec<LogicalPlan>>,
    /// The views and the table macros being planned, innermost last.
    views: Mutex<Vec<String>>,
    /// The script of the innermost view, or of the statement.
    text: Mutex<Arc<ScriptText>>,
    relations: AtomicUsize,
    evaluated: Mutex<Vec<(LogicalPlan, Quote)>>,
    notices: Mutex<Vec<String>>,
    /// Whether to check each term by itself, in order to locate an error.
    locates: bool,
    /// Whether the plan is to run again, with other parameters and at other times.
    is_generic: bool,
}

/// Plans `FROM` clauses and resolves names, and calls back into DataFusion for the rest.
struct Binder<'b> {
    state: &'b Arc<BinderState>,
    context: &'b mut dyn RelationPlannerContext,
}

impl BinderState {
    fn new(environment: &BindEnvironment) -> Self {
        Self {
            environment: environment.clone(),
            scopes: Mutex::default(),
            planned: Mutex::default(),
            views: Mutex::default(),
            text: environment.text.clone().into(),
            relations: AtomicUsize::default(),
            evaluated: Mutex::default(),
            notices: Mutex::default(),
            locates: false,
            is_generic: false,
        }
    }
}

/// Returns a query's plan both as it is written and optimized. A query error with no location causes
/// a second attempt to locate it.
pub fn planned(query: &Query, environment: &BindEnvironment) -> Result<(Bound, LogicalPlan)> {
    let attempt = |state: BinderState| {
        let state = Arc::new(state);
        let plan = Provider::new(state.clone()).plan(query.clone())?;
        let plan = logical::in_session_zone(plan, environment.definitions.zone)?;
        let optimized = logical::optimize(plan.clone())?;
        let evaluated = lock(&state.evaluated).clone();
        let mut notices = lock(&state.notices).clone();
        notices.sort();
        notices.dedup();
        Ok((Bound { plan, evaluated, notices }, optimized))
    };
    attempt(BinderState::new(environment)).map_err(|error: thence_error::Error| {
        match error.kind == ErrorKind::Query && error.place.excerpt.is_none() {
            true => attempt(BinderState { locates: true, ..BinderState::new(environment) })
                .err()
                .unwrap_or(error),
            false => error,
        }
    })
}

/// Binds a query whose placeholders have these types.
pub fn generic(
    query: &Query,
    types: &[Option<DataType>],
    environment: &BindEnvironment,
) -> Result<Bound> {
    let state = Arc::new(BinderState { is_generic: true, ..BinderState::new(environment) });
    let plan = Provider::new(state.clone()).plan_with_placeholders(query.clone(), types)?;
    let plan = logical::in_session_zone(plan, environment.definitions.zone)?;
    let evaluated = lock(&state.evaluated).clone();
    let notices = lock(&state.notices).clone();
    Ok(Bound { plan, evaluated, notices })
}

/// Returns a query's plan as it is written, without checking it by optimizing it.
pub fn written(query: &Query, environment: &BindEnvironment) -> Result<LogicalPlan> {
    Provider::new(Arc::new(BinderState::new(environment))).plan(query.clone())
}

/// Runs `work` with a binder that is outside any query.
fn alone<T>(
    environment: &BindEnvironment,
    work: impl FnOnce(&mut Binder<'_>) -> Result<T>,
) -> Result<T> {
    let state = Arc::new(BinderState::new(environment));
    work(&mut Binder { state: &state, context: &mut Provider::new(state.clone()) })
}

/// Binds `CREATE SOURCE`.
pub fn declare(statement: &Statement, environment: &BindEnvironment) -> Result<Source> {
    alone(environment, |binder| binder.declare(statement))
}

/// Makes a source from a request and its declared times, with no `CREATE SOURCE` statement.
pub fn settle(
    name: &str,
    request: Request,
    times: Option<Declared>,
    environment: &BindEnvironment,
) -> Result<Source> {
    alone(environment, |binder| {
        binder.settle_any(Source { times, ..Source::unchanging(name, request) })
    })
}

pub fn source(source: &Arc<Source>, environment: &BindEnvironment) -> Result<LogicalPlan> {
    alone(environment, |binder| binder.source(source, Span::empty()))
}

pub fn file(request: Request, environment: &BindEnvironment) -> Result<LogicalPlan> {
    alone(environment, |binder| Ok(binder.scan_file(request)?.0))
}

/// The relation planner through which DataFusion hands marked relations to the [`Binder`].
struct Hook(Arc<BinderState>);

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
                if matches!(
                    InternalName::of(&alias.name),
                    Some(InternalName::Query | InternalName::RestoredQuery)
                ) =>
            {
                let Query { body, order_by, .. } = *subquery;
                let mut binder = Binder { state: &self.0, context };
                let plan = binder.body(*body, order_by).map_err(external)?;
                let plan = binder.with_span(plan, What::Limited, alias.name.span);
                let may_hide = InternalName::of(&alias.name) == Some(InternalName::RestoredQuery);
                if may_hide { hiding::hidden(plan)? } else { plan }
            }
            TableFactor::Table { name, .. }
                if name.0[0].as_ident().and_then(InternalName::of)
                    == Some(InternalName::Planned) =>
            {
                lock(&self.0.planned).pop().expect("it was pushed just before")
            }
            other => return Ok(RelationPlanning::Original(Box::new(other))),
        };
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, None))))
    }
}

impl Binder<'_> {
    /// Returns a placeholder relation for `plan`. It must be the next that DataFusion plans.
    fn planned(&self, plan: LogicalPlan) -> TableFactor {
        lock(&self.state.planned).push(plan);
        terms::table(InternalName::Planned.at(Span::empty()))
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
        result.map_df_err()
    }
}
