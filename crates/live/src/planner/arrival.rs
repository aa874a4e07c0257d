//! Preserving input order for `first`, `last`, `list` and `string_agg`.
//!
//! A join or a window function puts rows in time order instead. So rows are numbered as they
//! arrive, and sorted by that number before they are grouped.

use std::sync::Arc;

use datafusion_expr::{Aggregate, Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion_functions_window::row_number::row_number;
use thence_error::Result;
use thence_functions::MapDataFusionError;
use thence_kernels::Pace;
use thence_plan::file_table::Flow;
use thence_plan::logical;
use thence_plan::logical::{AsOf, Watermarked, carrying, named};

use super::{file_of, has};

const ARRIVAL: &str = "\narrival";
const ORDERED: [&str; 4] = ["first_value", "last_value", "array_agg", "string_agg"];

pub fn goes_by_order(aggregate: &Aggregate) -> bool {
    aggregate.aggr_expr.iter().any(|expr| match expr.clone().unalias_nested().data {
        Expr::AggregateFunction(call) => {
            ORDERED.contains(&call.func.name()) && call.params.order_by.is_empty()
        }
        _ => false,
    })
}

/// How many operators put the leftmost table's rows in time order.
fn sorts(plan: &LogicalPlan) -> usize {
    let leftmost = std::iter::successors(Some(plan), |node| node.inputs().first().copied());
    leftmost
        .filter(|node| {
            matches!(node, LogicalPlan::Window(_)) || logical::extension::<AsOf>(node).is_some()
        })
        .count()
}

/// Rewrites `aggregate` so that its input rows carry an arrival number. Returns `None` if it needs
/// none, or if its input merges several partitions, which have no input order.
pub fn numbered(aggregate: &Aggregate) -> Result<Option<LogicalPlan>> {
    if !goes_by_order(aggregate) {
        return Ok(None);
    }
    let is_merged = |plan: &LogicalPlan| {
        matches!(plan, LogicalPlan::Union(_))
            || file_of(plan).is_some_and(|file| file.flow == Flow::Topic)
    };
    let add = |plan: &LogicalPlan| {
        let is_disordered = logical::extension::<Watermarked>(plan)
            .is_some_and(|watermarked| watermarked.pace != Pace::Lag(0));
        let number = || {
            LogicalPlanBuilder::from(plan.clone()).window([row_number().alias(ARRIVAL)])?.build()
        };
        (is_disordered && sorts(&aggregate.input) > sorts(plan) && !has(plan, is_merged))
            .then(number)
            .transpose()
            .map_df_err()
    };
    carrying(&aggregate.input, ARRIVAL, &add)?
        .map(|input| over(aggregate, Arc::new(input)))
        .transpose()
}

/// Rewrites a [`numbered`] aggregate to sort its input by arrival number. The original input is
/// beneath the new sort.
pub fn in_order(aggregate: &Aggregate) -> Result<LogicalPlan> {
    let key = named(&aggregate.input, ARRIVAL).expect("they are numbered").sort(true, false);
    over(
        aggregate,
        Arc::new(LogicalPlan::Sort(datafusion_expr::Sort {
            expr: vec![key],
            input: aggregate.input.clone(),
            fetch: None,
        })),
    )
}

fn over(aggregate: &Aggregate, input: Arc<LogicalPlan>) -> Result<LogicalPlan> {
    Aggregate::try_new(input, aggregate.group_expr.clone(), aggregate.aggr_expr.clone())
        .map(LogicalPlan::Aggregate)
        .map_df_err()
}
