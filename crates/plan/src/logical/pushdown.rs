//! Pushing filters down, without letting them grow exponentially.
//!
//! To move a filter beneath a projection or a grouping, DataFusion replaces each column in it by
//! that column's definition. Beneath `x + x AS x`, the filter `x > 1` is `x + x > 1`, and it doubles
//! again at each such step. So a condition stops where it would grow past [`MAX_REFERENCES`], while
//! the filter's other conditions go on towards the scan.

use std::sync::Arc;

use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{Column, Result};
use datafusion_expr::utils::{conjunction, split_conjunction};
use datafusion_expr::{Expr, Filter, LogicalPlan};
use datafusion_optimizer::push_down_filter::PushDownFilter;
use datafusion_optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use thence_functions::IDENTITY;

use super::strictness::is_comparison;

/// How many references to columns a condition may come to have through copies of a definition.
const MAX_REFERENCES: usize = 64;

/// DataFusion's `push_down_filter`, applied only to the conditions that stay small.
#[derive(Debug, Default)]
pub struct BoundedPushDown(PushDownFilter);

impl OptimizerRule for BoundedPushDown {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.0.apply_order()
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        // DataFusion merges a stack of filters and moves it in one step, the lowest filter first.
        let mut conditions = Vec::new();
        let mut input = &plan;
        while let LogicalPlan::Filter(filter) = input {
            conditions.splice(..0, split_conjunction(&filter.predicate));
            input = &filter.input;
        }
        let mut held = Vec::new();
        let mut moved = Vec::new();
        for condition in conditions {
            // A condition that is held may be what keeps a later one from failing.
            if multiplies(condition, input) || (!held.is_empty() && may_fail(condition)?) {
                held.push(condition);
            } else {
                moved.push(condition);
            }
        }
        let Some(held) = conjunction(held.into_iter().cloned()) else {
            return self.0.rewrite(plan, config);
        };
        let mut input = input.clone();
        if let Some(moved) = conjunction(moved.into_iter().cloned()) {
            input = LogicalPlan::Filter(Filter::try_new(moved, Arc::new(input))?);
        }
        // The optimizer goes on to this filter's input, and so to the conditions that can move.
        Ok(Transformed::yes(LogicalPlan::Filter(Filter::try_new(held, Arc::new(input))?)))
    }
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

/// Whether `condition` does more than compare columns and constants.
fn may_fail(condition: &Expr) -> Result<bool> {
    condition.exists(|term| {
        Ok(match term {
            Expr::BinaryExpr(binary) => !is_comparison(binary.op) && !binary.op.is_logic_operator(),
            Expr::ScalarFunction(call) => call.name() != IDENTITY,
            Expr::Column(_)
            | Expr::Literal(..)
            | Expr::Not(_)
            | Expr::IsNull(_)
            | Expr::IsNotNull(_)
            | Expr::InList(_)
            | Expr::Between(_) => false,
            _ => true,
        })
    })
}
