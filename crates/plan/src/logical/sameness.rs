//! Whether two parts of one plan give the same rows.

use std::sync::Arc;

use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_expr::{Expr, LogicalPlan, TableScan};

use super::dependent::is_volatile;
use super::names::named;
use crate::file_table::FileTable;
use crate::snapshot::Snapshot;

/// The rows of a plan with some values computed from them, whatever the query calls the plan.
pub struct Rows {
    plan: LogicalPlan,
    /// The expressions of the values, in which a column is named by its position.
    values: Vec<Expr>,
}

impl Rows {
    /// Returns `None` if a second run could give other rows.
    pub fn of<'e>(mut plan: &LogicalPlan, values: impl Iterator<Item = &'e Expr>) -> Option<Self> {
        let by_position = |term: Expr| match term.try_as_col() {
            Some(column) => {
                Ok(Transformed::yes(named(&plan.schema().index_of_column(column)?.to_string())))
            }
            None => Ok(Transformed::no(term)),
        };
        let value = |expr: &Expr| {
            let is_plain =
                !expr.is_volatile() && !expr.exists(|term| Ok(super::is_subquery(term))).ok()?;
            Some(expr.clone().transform_up(by_position).ok().filter(|_| is_plain)?.data)
        };
        let values = values.map(value).collect::<Option<_>>()?;
        while let LogicalPlan::SubqueryAlias(alias) = plan {
            plan = &alias.input;
        }
        (!is_volatile(plan)).then(|| Self { plan: plan.clone(), values })
    }

    fn scans(&self) -> Vec<TableScan> {
        let mut scans = Vec::new();
        _ = self.plan.apply_with_subqueries(|node| {
            if let LogicalPlan::TableScan(scan) = node {
                scans.push(scan.clone());
            }
            Ok(TreeNodeRecursion::Continue)
        });
        scans
    }
}

/// DataFusion compares scans by their names, and files in two folders may have one.
fn reads_the_same(one: &TableScan, other: &TableScan) -> bool {
    if let Some((one, other)) = FileTable::of(one).zip(FileTable::of(other)) {
        return Arc::ptr_eq(&one.table, &other.table)
            && one.columns == other.columns
            && one.share.is_none()
            && other.share.is_none();
    }
    match Snapshot::of(one).zip(Snapshot::of(other)) {
        Some((one, other)) => one.has_same_rows(other),
        None => Arc::ptr_eq(&one.source, &other.source),
    }
}

impl PartialEq for Rows {
    fn eq(&self, other: &Self) -> bool {
        self.values == other.values
            && self.plan == other.plan
            && self
                .scans()
                .iter()
                .zip(&other.scans())
                .all(|(one, other)| reads_the_same(one, other))
    }
}
