//! Removing the columns that nothing reads from a plan that has a [wide](super::wide) node.

use std::sync::Arc;

use datafusion_common::Result;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_expr::{Expr, JoinType, LogicalPlan, TableScanBuilder};
use datafusion_optimizer::optimize_projections::is_projection_unnecessary;
use datafusion_optimizer::{OptimizerConfig, OptimizerRule};

use super::dependent::has_correlation;
use super::wide::{self, ColumnIndex, has_wide};

/// Stands in for DataFusion's `optimize_projections`, which is `rule`. That still finishes a plan
/// that has become narrow, since it also merges projections.
pub(super) fn prune(
    plan: LogicalPlan,
    rule: &dyn OptimizerRule,
    config: &dyn OptimizerConfig,
) -> Result<Transformed<LogicalPlan>> {
    if has_correlation(&plan) {
        return rule.rewrite(plan, config);
    }
    let pruned = keep_all(plan)?;
    if has_wide(&pruned.data) {
        return Ok(pruned);
    }
    pruned.transform_data(|plan| rule.rewrite(plan, config))
}

fn keep_all(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let all = all_columns(&plan);
    keep(plan, &all).map(Transformed::yes)
}

fn all_columns(plan: &LogicalPlan) -> Vec<usize> {
    (0..plan.schema().fields().len()).collect()
}

/// Prunes `plan`, keeping at least the output columns at the ascending indices `needed`.
fn keep(plan: LogicalPlan, needed: &[usize]) -> Result<LogicalPlan> {
    let plan = match plan {
        LogicalPlan::TableScan(scan) => {
            let in_source =
                |&index: &usize| scan.projection.as_ref().map_or(index, |all| all[index]);
            let projection = Some(needed.iter().map(in_source).collect());
            let scan = TableScanBuilder::from(scan).with_projection(projection).build()?;
            return Ok(LogicalPlan::TableScan(scan));
        }
        LogicalPlan::Projection(mut projection) => {
            projection.expr = chosen(projection.expr, 0, needed);
            LogicalPlan::Projection(projection)
        }
        LogicalPlan::Aggregate(mut groups)
            if !groups.group_expr.is_empty() || !needed.is_empty() =>
        {
            let keys = groups.group_expr_len()?;
            groups.aggr_expr = chosen(groups.aggr_expr, keys, needed);
            LogicalPlan::Aggregate(groups)
        }
        LogicalPlan::Window(mut window) => {
            let width = window.input.schema().fields().len();
            window.window_expr = chosen(window.window_expr, width, needed);
            if window.window_expr.is_empty() {
                return keep(Arc::unwrap_or_clone(window.input), needed);
            }
            LogicalPlan::Window(window)
        }
        other => other,
    };
    let exprs = plan.expressions();
    let mut passed_on = passed_on(&plan, needed).into_iter();
    // These nodes hold their rows or line them up, so their inputs must have no other columns.
    let is_exact = !matches!(
        plan,
        LogicalPlan::Projection(_) | LogicalPlan::Limit(_) | LogicalPlan::Extension(_)
    );
    let pruned = plan.map_children(|input| {
        let mut needed = passed_on.next().expect("there is a list for each input");
        let schema = input.schema().clone();
        let columns = ColumnIndex::new(&schema);
        let read = exprs.iter().flat_map(Expr::column_refs);
        needed.extend(read.filter_map(|column| columns.index_of(column)));
        needed.sort_unstable();
        needed.dedup();
        let input = keep(input, &needed)?;
        if !is_exact || input.schema().fields().len() == needed.len() {
            return Ok(Transformed::yes(input));
        }
        let only = needed.iter().map(|&index| Expr::from(schema.qualified_field(index)));
        wide::projection(only.collect(), Arc::new(input)).map(Transformed::yes)
    })?;
    match pruned.data.map_uncorrelated_subqueries(keep_all)?.data {
        LogicalPlan::Projection(same) if is_projection_unnecessary(&same.input, &same.expr)? => {
            Ok(Arc::unwrap_or_clone(same.input))
        }
        other => wide::recomputed(other),
    }
}

/// Keeps the `exprs` that are `needed`, where the first is the output column at index `first`.
fn chosen(exprs: Vec<Expr>, first: usize, needed: &[usize]) -> Vec<Expr> {
    let numbered = (first..).zip(exprs);
    numbered
        .filter(|(index, _)| needed.binary_search(index).is_ok())
        .map(|(_, expr)| expr)
        .collect()
}

/// Returns, for each input of `plan`, its columns that are needed though no expression reads them.
fn passed_on(plan: &LogicalPlan, needed: &[usize]) -> Vec<Vec<usize>> {
    let inputs = plan.inputs();
    let whole = || inputs.iter().map(|input| all_columns(input)).collect();
    let width = inputs.first().map_or(0, |first| first.schema().fields().len());
    let (of_first, of_rest) = needed.split_at(needed.partition_point(|&index| index < width));
    match plan {
        LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_) => vec![Vec::new()],
        LogicalPlan::Filter(_)
        | LogicalPlan::Limit(_)
        | LogicalPlan::Sort(_)
        | LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Union(_)
        | LogicalPlan::Window(_) => vec![of_first.to_vec(); inputs.len()],
        LogicalPlan::Join(join) => match join.join_type {
            // The mark takes its table's name from a right column.
            JoinType::LeftMark => vec![of_first.to_vec(), vec![0]],
            JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => whole(),
            _ => vec![of_first.to_vec(), of_rest.iter().map(|index| index - width).collect()],
        },
        LogicalPlan::Extension(ours) => {
            ours.node.necessary_children_exprs(needed).unwrap_or_else(whole)
        }
        _ => whole(),
    }
}
