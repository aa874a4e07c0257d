//! Plans a query over tables once, and runs that plan again with other values and later snapshots.
//!
//! A query's first run makes a *specific* plan, with the values of its parameters written in, so a
//! query that runs once pays for nothing more. The first run with other values makes a *generic*
//! plan, with placeholders. It is used once it has been confirmed: given the values of a specific
//! plan, it must read its tables as that plan does. A query is planned again when a definition
//! changes, or when a value [shapes its plan](thence_plan::bind::DeferredQuery).

use std::sync::{Arc, Mutex};

use datafusion_common::tree_node::TreeNode;
use datafusion_expr::{Expr, LogicalPlan};
use thence_error::{ErrorKind, Result, lock};
use thence_parser::{Command, Literal, Statement};
use thence_plan::bind::{DeferredQuery, Evaluator};
use thence_plan::reusable::{ReusablePlan, scalar};
use thence_plan::{bind, logical};

use crate::environment::Environment;
use crate::plan_cache::{GenericPlan, PlanCache, PreparedQuery, QueryKey, SpecificPlan};

/// How many specific plans a generic one may differ from before it is given up. A few may be
/// special, as that of `BETWEEN 5 AND 5` is.
const MAX_DISAGREEMENTS: usize = 4;

type Values = [Option<Literal>];

impl Environment {
    /// Returns the optimized plan of a statement's query, and the notices for the user. The plan
    /// comes from the database's cache if it can.
    pub(crate) fn prepared(&self, statement: &Statement) -> Result<(LogicalPlan, Vec<String>)> {
        let query = match &statement.command {
            Command::Describe(query) => query,
            _ => statement.planned().expect("the caller has asked"),
        };
        let is_ordinary = matches!(statement.command, Command::Query(_))
            && self.runner.remote.is_none()
            && !self.runner.options.rejects_bad_rows
            && !self.inputs.is_live()
            && lock(&self.inputs.snapshots).is_empty();
        let Some(database) = self.catalog.database.as_ref().filter(|_| is_ordinary) else {
            return self.optimized(query);
        };
        let cache = &database.plans;
        let definitions = &self.catalog.definitions;
        let (with_placeholders, literals) = statement.placeholders().unwrap_or((query, &[]));
        let DeferredQuery { query: deferred, values } =
            DeferredQuery::new(with_placeholders, literals, definitions);
        let data_type = |value: &Option<Literal>| Some(scalar(value.as_ref()?).data_type());
        let types = values.iter().map(data_type).collect();
        let key = QueryKey { query: deferred, types, definitions: definitions.version() };

        let known = cache.get(&key).filter(|known| self.take_snapshots(known));
        if let Some(known) = &known
            && let Some(plan) = self.reused(known, &values, cache)
            && let Some(plan) = plan.with_snapshots(|folder| self.scanned_snapshot(folder).ok())
        {
            return Ok((plan, known.notices.clone()));
        }

        cache.count_planning();
        let (bound, plan) = self.plan(query)?;
        let is_reusable = self.inputs.tables().is_empty() && bound.is_reusable(definitions);
        if let Some(reusable) = is_reusable.then(|| ReusablePlan::new(plan.clone())).flatten() {
            let specific = SpecificPlan { values: values.into(), plan: reusable };
            match known {
                Some(known) => {
                    confirm(&known, &specific);
                    *lock(&known.specific) = specific;
                }
                None => {
                    let query = self.new_query(key, specific, bound.notices.clone());
                    cache.insert(query, &self.runner.pool.resources);
                }
            }
        }
        Ok((plan, bound.notices))
    }

    fn new_query(&self, key: QueryKey, plan: SpecificPlan, notices: Vec<String>) -> PreparedQuery {
        let snapshots = lock(&self.inputs.snapshots);
        let tables = snapshots.iter().map(|(folder, table)| (folder.clone(), table.shape.clone()));
        PreparedQuery {
            key,
            tables: tables.collect(),
            notices,
            specific: Mutex::new(plan),
            generic: Mutex::new(GenericPlan::NotMade),
        }
    }

    /// Takes the statement's snapshots of a prepared query's tables. Returns false, and takes none,
    /// unless they are consistent and the tables are defined as they were.
    fn take_snapshots(&self, prepared: &PreparedQuery) -> bool {
        let is_unchanged = prepared.tables.iter().all(|(folder, shape)| {
            self.snapshot(folder).is_ok_and(|snapshot| Arc::ptr_eq(&snapshot.shape, shape))
        });
        let is_usable = is_unchanged && self.is_torn().is_ok_and(|is_torn| !is_torn);
        if !is_usable {
            lock(&self.inputs.snapshots).clear();
        }
        is_usable
    }

    /// Returns a prepared query's plan for these values, unless they need a specific plan.
    fn reused(
        &self,
        prepared: &PreparedQuery,
        values: &Values,
        cache: &PlanCache,
    ) -> Option<ReusablePlan> {
        let specific = lock(&prepared.specific).clone();
        if *specific.values == *values {
            return Some(specific.plan);
        } else if may_name_derived_column(prepared, values) {
            return None;
        }
        if matches!(*lock(&prepared.generic), GenericPlan::NotMade) {
            cache.count_planning();
            let QueryKey { query, types, .. } = &prepared.key;
            let plan = match bind::generic(query, types, &self.binding())
                .and_then(|bound| logical::optimize(bound.plan))
            {
                Err(error) if error.kind == ErrorKind::Cancelled => return None,
                plan => plan.ok().and_then(ReusablePlan::new),
            };
            *lock(&prepared.generic) =
                plan.map_or(GenericPlan::Unsuitable, |plan| GenericPlan::Unconfirmed(plan, 0));
            confirm(prepared, &specific);
        }
        let GenericPlan::Confirmed(generic) = lock(&prepared.generic).clone() else { return None };
        generic.with_values(values)
    }
}

/// Compares a query's generic plan with a specific one, if it has yet to be confirmed.
fn confirm(prepared: &PreparedQuery, specific: &SpecificPlan) {
    let GenericPlan::Unconfirmed(generic, disagreements) = lock(&prepared.generic).clone() else {
        return;
    };
    let filled = generic.with_values(&specific.values);
    *lock(&prepared.generic) = match filled {
        Some(filled) if filled.reads_like(&specific.plan) => GenericPlan::Confirmed(generic),
        _ if disagreements < MAX_DISAGREEMENTS => {
            GenericPlan::Unconfirmed(generic, disagreements + 1)
        }
        _ => GenericPlan::Unsuitable,
    };
}

/// Whether one of the values is a literal in the expression of a derived column. A specific plan
/// may then read that column and its indexes, in place of computing the expression.
fn may_name_derived_column(prepared: &PreparedQuery, values: &Values) -> bool {
    let is_value = |term: &Expr| {
        Ok(term
            .as_literal()
            .is_some_and(|literal| values.iter().flatten().any(|value| scalar(value) == *literal)))
    };
    let mut derived = prepared.tables.iter().flat_map(|(_, shape)| shape.derived.iter().flatten());
    derived.any(|derived| derived.written.exists(is_value).unwrap_or(true))
}
