//! Correlated subqueries in a join's `ON`, where DataFusion allows none.
//!
//! One that reads a single side becomes a column of that side, so the join keeps its keys. One that
//! reads both is tested after an inner join.

use datafusion_common::Column;
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_expr::utils::{conjunction, split_conjunction_owned};
use datafusion_expr::{Expr, JoinType, LogicalPlan, LogicalPlanBuilder};
use thence_error::{Result, query_error};
use thence_functions::MapDataFusionError;

use super::nodes::{columns, filtered, project};
use crate::file_table::hidden_name;

/// The columns of enclosing queries that `term` reads, if it is a subquery.
fn outer_columns(term: &Expr) -> Vec<&Column> {
    let subquery = match term {
        Expr::ScalarSubquery(subquery) => subquery,
        Expr::Exists(exists) => &exists.subquery,
        Expr::InSubquery(within) => &within.subquery,
        Expr::SetComparison(comparison) => &comparison.subquery,
        _ => return Vec::new(),
    };
    let outer = subquery.outer_ref_columns.iter().filter_map(|outer| match outer {
        Expr::OuterReferenceColumn(_, column) => Some(column),
        _ => None,
    });
    outer.collect()
}

fn is_correlated(condition: &Expr) -> bool {
    condition.exists(|term| Ok(!outer_columns(term).is_empty())).unwrap_or(false)
}

fn joined(
    [left, right]: [LogicalPlan; 2],
    kind: JoinType,
    conditions: Vec<Expr>,
) -> Result<LogicalPlan> {
    LogicalPlanBuilder::from(left)
        .join_on(right, kind, conditions)
        .and_then(LogicalPlanBuilder::build)
        .map_df_err()
}

pub(super) fn join(
    sides: [LogicalPlan; 2],
    kind: JoinType,
    conditions: Vec<Expr>,
) -> Result<LogicalPlan> {
    if !conditions.iter().any(is_correlated) {
        return joined(sides, kind, conditions);
    }
    let mut computed = sides.each_ref().map(columns);
    let mut kept = computed.concat();
    let mut count = kept.len();
    let mut to_column = |term: Expr| {
        let outer = outer_columns(&term);
        let is_read = |side: &LogicalPlan| {
            outer
                .iter()
                .copied()
                .chain(term.column_refs())
                .any(|column| side.schema().has_column(column))
        };
        let side = match sides.each_ref().map(is_read) {
            _ if outer.is_empty() => return Ok(Transformed::no(term)),
            [true, true] => return Ok(Transformed::no(term)),
            [_, is_right] => usize::from(is_right),
        };
        count += 1;
        let name = hidden_name("subquery", count);
        computed[side].push(term.alias(&name));
        Ok(Transformed::new(Expr::Column(Column::from_name(name)), true, TreeNodeRecursion::Jump))
    };
    let conditions = conditions.into_iter().flat_map(split_conjunction_owned);
    let conditions = conditions.map(|condition| Ok(condition.transform_down(&mut to_column)?.data));
    let conditions: Vec<Expr> =
        conditions.collect::<datafusion_common::Result<_>>().map_df_err()?;
    let (after, within): (Vec<_>, Vec<_>) = conditions.into_iter().partition(is_correlated);
    if !after.is_empty() && kind != JoinType::Inner {
        return Err(query_error(
            "only an inner join's ON can have a subquery that reads both sides",
        )
        .help("move the right side and that condition into LEFT JOIN LATERAL (…) ON true"));
    }
    let [left, right] = sides;
    let [left_columns, right_columns] = computed;
    let plan =
        joined([project(left, left_columns)?, project(right, right_columns)?], kind, within)?;
    let plan = conjunction(after).into_iter().try_fold(plan, filtered)?;
    kept.retain(|column| {
        column.try_as_col().is_some_and(|column| plan.schema().has_column(column))
    });
    project(plan, kept)
}
