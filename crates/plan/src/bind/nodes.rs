//! The plan nodes that every part of the binder builds: scans and projections.

use std::sync::Arc;

use datafusion_common::TableReference;
use datafusion_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableSource};
use thence_error::Result;
use thence_functions::MapDataFusionError;

pub fn scan(name: &str, source: Arc<dyn TableSource>) -> Result<LogicalPlan> {
    LogicalPlanBuilder::scan(TableReference::bare(name), source, None)
        .and_then(LogicalPlanBuilder::build)
        .map_df_err()
}

pub(super) fn columns(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

pub(super) fn project(plan: LogicalPlan, columns: Vec<Expr>) -> Result<LogicalPlan> {
    crate::logical::wide::projection(columns, plan.into()).map_df_err()
}

/// Projects a plan's columns under new names.
pub(super) fn renamed(
    plan: LogicalPlan,
    names: impl IntoIterator<Item = String>,
) -> Result<LogicalPlan> {
    let columns = plan.schema().columns().into_iter().zip(names);
    let columns = columns
        .map(|(column, name)| {
            if column.name == name {
                Expr::Column(column)
            } else {
                Expr::Column(column).alias(name)
            }
        })
        .collect();
    project(plan, columns)
}

pub(super) fn filtered(plan: LogicalPlan, test: Expr) -> Result<LogicalPlan> {
    LogicalPlanBuilder::from(plan).filter(test).and_then(LogicalPlanBuilder::build).map_df_err()
}
