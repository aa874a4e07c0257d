//! `first`, `last`, `list` and `string_agg` go by input order, which a join or a window function
//! gives up for time order. So rows are numbered as they arrive, and put back before they are grouped.

use std::sync::Arc;

use datafusion_expr::{Aggregate, Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion_functions_window::row_number::row_number;
use thence_files::Result;
use thence_kernels::Pace;
use thence_sql::plan::{self, AsOf, Watermarked, carrying, named};
use thence_sql::{Flow, MapDataFusionError};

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
    let leftmost = std::iter::successors(Some(plan), |own| own.inputs().first().copied());
    leftmost
        .filter(|own| {
            matches!(own, LogicalPlan::Window(_)) || plan::extension::<AsOf>(own).is_some()
        })
        .count()
}

/// The same aggregate of numbered rows, if it needs them. Several partitions have no input order.
pub fn numbered(own: &Aggregate) -> Result<Option<LogicalPlan>> {
    if !goes_by_order(own) {
        return Ok(None);
    }
    let is_merged = |plan: &LogicalPlan| {
        matches!(plan, LogicalPlan::Union(_))
            || file_of(plan).is_some_and(|file| file.flow == Flow::Topic)
    };
    let add = |plan: &LogicalPlan| {
        let is_disordered =
            plan::extension::<Watermarked>(plan).is_some_and(|own| own.pace != Pace::Lag(0));
        let number = || {
            LogicalPlanBuilder::from(plan.clone()).window([row_number().alias(ARRIVAL)])?.build()
        };
        (is_disordered && sorts(&own.input) > sorts(plan) && !has(plan, is_merged))
            .then(number)
            .transpose()
            .map_df_err()
    };
    carrying(&own.input, ARRIVAL, &add)?.map(|input| over(own, Arc::new(input))).transpose()
}

/// The same aggregate of [`numbered`] rows, which it first puts in order. Its input is beneath that.
pub fn in_order(own: &Aggregate) -> Result<LogicalPlan> {
    let key = named(&own.input, ARRIVAL).expect("they are numbered").sort(true, false);
    over(
        own,
        Arc::new(LogicalPlan::Sort(datafusion_expr::Sort {
            expr: vec![key],
            input: own.input.clone(),
            fetch: None,
        })),
    )
}

fn over(own: &Aggregate, input: Arc<LogicalPlan>) -> Result<LogicalPlan> {
    Aggregate::try_new(input, own.group_expr.clone(), own.aggr_expr.clone())
        .map(LogicalPlan::Aggregate)
        .map_df_err()
}
