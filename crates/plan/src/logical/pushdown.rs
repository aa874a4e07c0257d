//! Pushing filters down, without making them fail or grow exponentially.
//!
//! **Failure.** `6 // k = 2` must not meet a row with `k = 0` that a filter or a join beneath it
//! removes. The conditions of one filter guard each other in any order when they run. So a condition
//! that can fail moves only together with all the others, and never beneath a step that removes
//! rows. A [tentative] copy goes on in its place, so that the plan loses no speed.
//!
//! **Growth.** To move a filter beneath a projection or a grouping, DataFusion replaces each column
//! in it by that column's definition. Beneath `x + x AS x`, the filter `x > 1` is `x + x > 1`, and it
//! doubles again at each such step. So a condition stops where it would grow past
//! [`MAX_REFERENCES`], while the filter's other conditions go on towards the scan.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{Column, DFSchema, Result};
use datafusion_expr::utils::{
    conjunction, merge_schema, split_conjunction, split_conjunction_owned,
};
use datafusion_expr::{BinaryExpr, Expr, Filter, Join, JoinType, LogicalPlan, Operator};
use datafusion_optimizer::push_down_filter::PushDownFilter;
use datafusion_optimizer::{OptimizerConfig, OptimizerRule};
use foldhash::HashSet;
use thence_functions::{Risk, is_foreign, risk, tentative};

/// How many references to columns a condition may come to have through copies of a definition.
const MAX_REFERENCES: usize = 64;

/// DataFusion's `push_down_filter`, applied only to the conditions that are safe to move.
#[derive(Debug, Default)]
pub struct SafePushDown {
    has_run: AtomicBool,
}

impl OptimizerRule for SafePushDown {
    fn name(&self) -> &str {
        "push_down_filter"
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let pass = Pass { config, makes_copies: !self.has_run.swap(true, Ordering::Relaxed) };
        plan.transform_down_with_subqueries(|node| match node {
            LogicalPlan::Filter(_) | LogicalPlan::Join(_) => pass.push(node).map(Transformed::yes),
            other => Ok(Transformed::no(other)),
        })
    }
}

/// One pass of the optimizer over a plan.
struct Pass<'c> {
    config: &'c dyn OptimizerConfig,
    /// Whether held conditions are copied. After the first pass, their copies are there already.
    makes_copies: bool,
}

impl Pass<'_> {
    /// Moves the filters at the root of `plan`, and the conditions of a join there, one step down.
    fn push(&self, mut plan: LogicalPlan) -> Result<LogicalPlan> {
        // DataFusion merges a stack of filters and moves it in one step, the lowest filter first.
        let mut conditions = Vec::new();
        while let LogicalPlan::Filter(filter) = plan {
            conditions.splice(..0, split_conjunction_owned(filter.predicate));
            plan = Arc::unwrap_or_clone(filter.input);
        }
        let mut seen = HashSet::default();
        conditions.retain(|condition| condition.is_volatile() || seen.insert(condition.clone()));
        match plan {
            LogicalPlan::Join(join) if !join.null_aware => self.push_into_join(conditions, join),
            input => self.push_beneath(conditions, input),
        }
    }

    fn push_beneath(&self, conditions: Vec<Expr>, input: LogicalPlan) -> Result<LogicalPlan> {
        let schema = input.schema().clone();
        let may_fail = |condition: &Expr| risk(condition, &schema) != Risk::None;
        let is_large = |condition: &Expr| multiplies(condition, &input);
        let removes_rows = matches!(input, LogicalPlan::Join(_) | LogicalPlan::Unnest(_));
        if !removes_rows && conditions.iter().any(may_fail) && !conditions.iter().any(is_large) {
            let pushed = self.step(conditions.clone(), input.clone())?;
            let LogicalPlan::Filter(rest) = &pushed else { return Ok(pushed) };
            let rest = split_conjunction(&rest.predicate);
            if conditions.iter().all(|condition| rest.contains(&condition) || !may_fail(condition))
            {
                return Ok(pushed);
            }
        }
        let (held, moved): (Vec<_>, _) = conditions
            .into_iter()
            .partition(|condition| may_fail(condition) || is_large(condition));
        let copies = self.copies(held.iter().filter(|condition| !is_large(condition)));
        holding(held, &copies, self.step([moved, copies.clone()].concat(), input)?)
    }

    fn push_into_join(&self, mut conditions: Vec<Expr>, mut join: Join) -> Result<LogicalPlan> {
        let sides = [join.left.schema().clone(), join.right.schema().clone()];
        let both = merge_schema(&[&*join.left, &*join.right]);
        let is_cross = join.on.is_empty() && join.filter.is_none();
        let is_held = |condition: &Expr, schema: &DFSchema| match risk(condition, schema) {
            Risk::None => false,
            // The join itself needs these: without a key it pairs every row with every other.
            Risk::Overflow => !relates_tables(condition),
            Risk::Any => !(is_cross && is_equality(condition) && relates_tables(condition)),
        };

        // DataFusion would derive conditions on one side from those in `ON`, so it sees only the safe
        // ones.
        let on = join.filter.take().map_or_else(Vec::new, split_conjunction_owned);
        let (risky, safe): (Vec<_>, _) = on.into_iter().partition(|test| is_held(test, &both));
        join.filter = conjunction(safe);
        let (may_filter_left, may_filter_right) = join.join_type.on_lr_is_preserved();
        let mut kept_in_join = Vec::new();
        for test in risky {
            let [is_left, is_right] = sides
                .each_ref()
                .map(|side| test.column_refs().into_iter().all(|column| side.has_column(column)));
            if join.join_type == JoinType::Inner && (is_left || is_right) {
                conditions.insert(0, test);
            } else {
                if is_left && may_filter_left {
                    join.left = self.with_copy(&test, join.left)?;
                } else if is_right && may_filter_right {
                    join.right = self.with_copy(&test, join.right)?;
                }
                kept_in_join.push(test);
            }
        }

        let (held, moved): (Vec<_>, _) =
            conditions.into_iter().partition(|condition| is_held(condition, &join.schema));
        let copies = self.copies(&held);
        let pushed = self.step([moved, copies.clone()].concat(), LogicalPlan::Join(join))?;
        holding(held, &copies, with_join_conditions(pushed, kept_in_join))
    }

    /// Has DataFusion move `conditions` one step beneath `input`. Any that stay are the new root.
    fn step(&self, conditions: Vec<Expr>, input: LogicalPlan) -> Result<LogicalPlan> {
        Ok(PushDownFilter::new().rewrite(filtered(conditions, input)?, self.config)?.data)
    }

    /// Returns a tentative copy of each condition that can be evaluated twice unnoticed.
    fn copies<'e>(&self, conditions: impl IntoIterator<Item = &'e Expr>) -> Vec<Expr> {
        let is_noticed = |term: &Expr| {
            Ok(match term {
                Expr::ScalarFunction(call) => term.is_volatile_node() || is_foreign(&call.func),
                Expr::OuterReferenceColumn(..) => true,
                other => super::is_subquery(other),
            })
        };
        conditions
            .into_iter()
            .filter(|condition| self.makes_copies && !condition.exists(is_noticed).unwrap_or(true))
            .map(|condition| tentative(condition.clone()))
            .collect()
    }

    fn with_copy(&self, condition: &Expr, input: Arc<LogicalPlan>) -> Result<Arc<LogicalPlan>> {
        filtered(self.copies([condition]), Arc::unwrap_or_clone(input)).map(Arc::new)
    }
}

fn filtered(conditions: Vec<Expr>, input: LogicalPlan) -> Result<LogicalPlan> {
    match conjunction(conditions) {
        Some(predicate) => Filter::try_new(predicate, Arc::new(input)).map(LogicalPlan::Filter),
        None => Ok(input),
    }
}

/// Puts the `held` conditions back above `pushed`, in place of any of their `copies` that could not
/// move.
fn holding(held: Vec<Expr>, copies: &[Expr], pushed: LogicalPlan) -> Result<LogicalPlan> {
    let LogicalPlan::Filter(rest) = pushed else { return filtered(held, pushed) };
    let unmoved = split_conjunction_owned(rest.predicate);
    let conditions = unmoved.into_iter().filter(|condition| !copies.contains(condition));
    filtered(conditions.chain(held).collect(), Arc::unwrap_or_clone(rest.input))
}

/// Adds `conditions` to the join that is the root of `plan`, or beneath a filter there.
fn with_join_conditions(mut plan: LogicalPlan, conditions: Vec<Expr>) -> LogicalPlan {
    let node = match &mut plan {
        LogicalPlan::Filter(filter) => Arc::make_mut(&mut filter.input),
        root => root,
    };
    let LogicalPlan::Join(join) = node else { unreachable!("a push keeps the join in place") };
    join.filter = conjunction(join.filter.take().into_iter().chain(conditions));
    plan
}

fn is_equality(condition: &Expr) -> bool {
    matches!(
        condition,
        Expr::BinaryExpr(BinaryExpr { op: Operator::Eq | Operator::IsNotDistinctFrom, .. })
    )
}

/// Whether `condition` reads columns of several tables.
fn relates_tables(condition: &Expr) -> bool {
    let tables = condition.column_refs().into_iter().map(|column| &column.relation);
    tables.collect::<HashSet<_>>().len() > 1
}

/// Whether moving `condition` beneath `input` would copy a definition, and so grow it too large.
fn multiplies(condition: &Expr, input: &LogicalPlan) -> bool {
    let mut total = 0;
    let mut has_copies = false;
    for (column, uses) in condition.column_refs_counts() {
        let references = definition(column, input).map_or(1, references);
        total += uses * references;
        has_copies |= uses > 1 && references > 1;
    }
    has_copies && total > MAX_REFERENCES
}

/// The expression that replaces `column` in a filter that moves beneath `input`.
fn definition<'p>(column: &Column, input: &'p LogicalPlan) -> Option<&'p Expr> {
    let exprs = match input {
        LogicalPlan::Projection(projection) => &projection.expr,
        LogicalPlan::Aggregate(aggregate) => &aggregate.group_expr,
        _ => return None,
    };
    exprs.get(input.schema().maybe_index_of_column(column)?)
}

fn references(expr: &Expr) -> usize {
    expr.column_refs_counts().values().sum()
}
