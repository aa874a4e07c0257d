//! Chooses which side of a join is held in memory, where only groups of its rows are wanted.
//!
//! A join holds its right side, and its rows follow the left. `FROM firms JOIN prices` would hold every
//! price only to keep an order that a sum cannot see. So the sides trade places, and all that is left to
//! restore is the order of the groups, which is that of their first rows:
//!
//! ```text
//! as written   firm 1: prices a c   firm 2: prices b d
//! swapped      a (1, 1)   b (2, 2)   c (1, 3)   d (2, 4)      (the firm's number, the row's)
//! ```
//!
//! Those pairs order the rows as they were written, so the groups are sorted by their least pairs.

use arrow::datatypes::DataType;
use datafusion_common::tree_node::TreeNode;
use datafusion_expr::expr::WindowFunction;
use datafusion_expr::utils::split_conjunction;
use datafusion_expr::{
    Aggregate, Expr, ExprSchemable, Join, JoinType, LogicalPlan, LogicalPlanBuilder as Builder,
};
use thence_error::Result;
use thence_functions::{BUILT_IN, MapDataFusionError, ROW_PAIR, SUM_OF_PARTIALS};

use super::carrying::{self, with_first_input};
use super::names::{columns, named};
use super::range_join::Method;
use super::size::rows_read;
use super::wide::{aggregate, projection, window};

/// A right side of fewer rows costs less to hold than the order of the groups does to restore.
const FEW_ROWS: f64 = 65_536.0;

/// The share of rows that is taken to pass one condition.
pub const CONDITION_SHARE: f64 = 0.25;

const LEFT_ROW: &str = "left row__step_0";
const JOINED_ROW: &str = "joined row__step_0";
const FIRST_ROW: &str = "first row__step_0";

/// Guesses a plan's rows from the row counts of its files and tables. `unknown` guesses for a step
/// that may change them by any amount.
fn estimate(plan: &LogicalPlan, unknown: fn(&LogicalPlan) -> u64) -> f64 {
    let passing = |conditions: usize| CONDITION_SHARE.powi(conditions as i32);
    let input = |index: usize| estimate(plan.inputs()[index], unknown);
    match plan {
        LogicalPlan::TableScan(scan) => rows_read(plan) as f64 * passing(scan.filters.len()),
        LogicalPlan::Filter(filter) => {
            input(0) * passing(split_conjunction(&filter.predicate).len())
        }
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) => input(0),
        _ => unknown(plan) as f64,
    }
}

fn has_larger_right(join: &Join) -> bool {
    // Such are the rows that a cluster's task receives.
    let is_uncounted =
        |node: &LogicalPlan| Ok(matches!(node, LogicalPlan::TableScan(_)) && rows_read(node) == 0);
    matches!(join.join_type, JoinType::Inner | JoinType::Left)
        && !join.on.is_empty()
        && estimate(&join.right, |_| 0) >= FEW_ROWS.max(2.0 * estimate(&join.left, rows_read))
        && !join.left.exists(is_uncounted).unwrap_or(true)
}

/// Whether `group` has the same keys and results, whatever the order of its rows.
fn takes_any_order(group: &Aggregate) -> bool {
    let schema = group.input.schema();
    // Of values that are equal but look different, as a month and 30 days do, the first is kept.
    let has_one_form = |expr: &Expr| {
        expr.get_type(schema)
            .is_ok_and(|given| !given.is_nested() && !matches!(given, DataType::Interval(_)))
    };
    let is_symmetric = |expr: &Expr| match expr.clone().unalias_nested().data {
        Expr::AggregateFunction(call) => {
            let name = call.func.name();
            let is_by_value = match Method::of(&call, schema) {
                Some(Method::Pick) => matches!(name, "min" | "max" | "bool_and" | "bool_or"),
                method => method.is_some() || name == SUM_OF_PARTIALS,
            };
            is_by_value && call.params.args.iter().all(has_one_form)
        }
        _ => false,
    };
    group.group_expr.iter().all(|key| !matches!(key, Expr::GroupingSet(_)) && has_one_form(key))
        && group.aggr_expr.iter().all(is_symmetric)
}

fn numbered(plan: LogicalPlan, name: &str) -> Result<LogicalPlan> {
    let call = WindowFunction::new(BUILT_IN.window["row_number"].clone(), Vec::new());
    window(vec![Expr::from(call).alias(name)], plan.into()).map_df_err()
}

/// Swaps the sides of the highest join that has the larger right, among those whose order `plan` keeps.
/// `number` is applied to the side that was left.
fn swapped(
    plan: &LogicalPlan,
    number: &dyn Fn(LogicalPlan) -> Result<LogicalPlan>,
) -> Result<Option<LogicalPlan>> {
    use JoinType::{Inner, Left, LeftAnti, LeftMark, LeftSemi};
    match plan {
        LogicalPlan::Join(join) if has_larger_right(join) => {
            let swapped = Join::try_new(
                join.right.clone(),
                number((*join.left).clone())?.into(),
                join.on.iter().map(|(left, right)| (right.clone(), left.clone())).collect(),
                join.filter.clone(),
                join.join_type.swap(),
                join.join_constraint,
                join.null_equality,
                false,
            );
            return swapped.map(|join| Some(LogicalPlan::Join(join))).map_df_err();
        }
        LogicalPlan::Join(Join {
            join_type: Inner | Left | LeftSemi | LeftAnti | LeftMark,
            null_aware: false,
            ..
        })
        | LogicalPlan::Filter(_)
        | LogicalPlan::Projection(_)
        | LogicalPlan::SubqueryAlias(_) => {}
        _ => return Ok(None),
    }
    let first = swapped(plan.inputs()[0], number)?;
    first.map(|first| with_first_input(plan, first, LEFT_ROW)).transpose()
}

/// Returns a plan that gives the rows of the optimized `group`, in their order, but holds less. Returns
/// `None` if there is no such plan.
pub fn with_smaller_build_side(group: &Aggregate) -> Result<Option<LogicalPlan>> {
    let has_keys = !group.group_expr.is_empty();
    let number = |left| if has_keys { numbered(left, LEFT_ROW) } else { Ok(left) };
    let Some(rows) = swapped(&group.input, &number)?.filter(|_| takes_any_order(group)) else {
        return Ok(None);
    };
    let mut calls = group.aggr_expr.clone();
    let Some(left_row) = carrying::named(&rows, LEFT_ROW) else {
        return aggregate(Vec::new(), calls, rows.into()).map(Some).map_df_err();
    };
    let pair = BUILT_IN.scalar[ROW_PAIR].call(vec![left_row, named(JOINED_ROW)]);
    calls.push(BUILT_IN.aggregate["min"].call(vec![pair]).alias(FIRST_ROW));
    let groups = aggregate(group.group_expr.clone(), calls, numbered(rows, JOINED_ROW)?.into());
    let in_order = |groups| {
        let sorted = Builder::from(groups).sort([named(FIRST_ROW).sort(true, false)])?.build()?;
        let wanted = columns(sorted.schema()).take(group.schema.fields().len());
        projection(wanted.collect(), sorted.into())
    };
    groups.and_then(in_order).map(Some).map_df_err()
}
