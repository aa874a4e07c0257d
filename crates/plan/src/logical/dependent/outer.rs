//! The rows that a subquery is run for, and its references to them.

use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{Column, DFSchema, DFSchemaRef, Result};
use datafusion_expr::expr::{Exists, InSubquery, SetComparison};
use datafusion_expr::{Expr, LogicalPlan};

use crate::logical::names::Names;

/// The most terms that an expression may come to have as its columns are replaced by their
/// definitions. A chain of steps that each use a column twice would double it at each.
const MAX_TERMS: usize = 2_000;

/// Whether a subquery in `plan` still reads a row outside it.
pub fn has_correlation(plan: &LogicalPlan) -> bool {
    !outer_columns(plan).is_empty()
}

/// Whether `plan` reads a column of a row that is outside it.
pub fn reads_outer_rows(plan: &LogicalPlan) -> bool {
    !unmet_columns(plan).is_empty()
}

/// Returns the outer references in `plan` that none of its own steps gives a row to.
fn unmet_columns(plan: &LogicalPlan) -> Vec<Column> {
    let inputs = plan.inputs();
    let mut unmet = Vec::new();
    _ = plan.apply_subqueries(|subquery| {
        unmet.extend(unmet_columns(subquery));
        Ok(TreeNodeRecursion::Continue)
    });
    unmet.retain(|column| !inputs.iter().any(|input| input.schema().has_column(column)));
    for (index, input) in inputs.iter().enumerate() {
        let is_lateral = index > 0 && matches!(plan, LogicalPlan::Join(_));
        let is_unmet = |column: &Column| !is_lateral || !inputs[0].schema().has_column(column);
        unmet.extend(unmet_columns(input).into_iter().filter(is_unmet));
    }
    _ = plan.apply_expressions(|expr| {
        expr.apply(|term| {
            if let Expr::OuterReferenceColumn(_, column) = term {
                unmet.push(column.clone());
            }
            Ok(TreeNodeRecursion::Continue)
        })
    });
    unmet
}

/// Whether a plan is written after `LATERAL`.
pub fn is_lateral(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::SubqueryAlias(_) | LogicalPlan::Projection(_) => is_lateral(plan.inputs()[0]),
        other => matches!(other, LogicalPlan::Subquery(_)),
    }
}

/// Whether `right` is a lateral subquery that reads columns of `left`.
pub(super) fn depends_on(right: &LogicalPlan, left: &LogicalPlan) -> bool {
    is_lateral(right) && outer_columns(right).iter().any(|column| left.schema().has_column(column))
}

fn each_expr(plan: &LogicalPlan, mut visit: impl FnMut(&Expr)) {
    _ = plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expr| {
            expr.apply(|term| {
                visit(term);
                Ok(TreeNodeRecursion::Continue)
            })
        })
    });
}

pub(super) fn outer_columns(plan: &LogicalPlan) -> Vec<Column> {
    let mut columns = Vec::new();
    each_expr(plan, |term| {
        if let Expr::OuterReferenceColumn(_, column) = term {
            columns.extend((!columns.contains(column)).then(|| column.clone()));
        }
    });
    columns
}

/// Whether a second run of `plan` could give other rows.
pub(crate) fn is_volatile(plan: &LogicalPlan) -> bool {
    let mut is_volatile = false;
    each_expr(plan, |term| is_volatile |= term.is_volatile_node());
    is_volatile
}

/// Rewrites `expr` for use inside a subquery: columns of `outside` become outer references.
pub fn from_inside(expr: Expr, outside: &DFSchema) -> Result<Expr> {
    let moved = expr.transform_up(|term| match &term {
        Expr::Column(column) if outside.has_column(column) => {
            let field = outside.qualified_field_from_column(column)?.1.clone();
            Ok(Transformed::yes(Expr::OuterReferenceColumn(field, column.clone())))
        }
        _ => Ok(Transformed::no(term)),
    });
    Ok(moved?.data)
}

/// The rows that a subquery is to be joined to.
pub(super) struct Outer<'n> {
    pub plan: LogicalPlan,
    /// The outer columns that have other names in `plan`. If there are none, all keep theirs.
    pub renamed: &'n [(Column, String)],
    pub names: &'n Names,
}

impl<'n> Outer<'n> {
    pub fn new(plan: LogicalPlan, names: &'n Names) -> Self {
        Self { plan, renamed: &[], names }
    }

    pub fn schema(&self) -> &DFSchemaRef {
        self.plan.schema()
    }

    /// Returns the column of these rows that an outer reference means, if it is one of theirs.
    pub fn column(&self, reference: &Column) -> Option<Column> {
        if self.renamed.is_empty() {
            return self.schema().has_column(reference).then(|| reference.clone());
        }
        let (_, name) = self.renamed.iter().find(|(outer, _)| outer == reference)?;
        Some(Column::from_name(name))
    }

    /// Rewrites an expression of a subquery for use in a join with these rows. Each column of
    /// `schema` is replaced by its entry in `definitions`. Returns `None` if it cannot be moved.
    pub fn inlined(&self, expr: &Expr, schema: &DFSchema, definitions: &[Expr]) -> Option<Expr> {
        let mut is_movable = true;
        let inlined = expr.clone().unalias_nested().data.transform_up(|term| {
            let replacement = match &term {
                Expr::Column(column) => {
                    schema.maybe_index_of_column(column).map(|index| definitions[index].clone())
                }
                Expr::OuterReferenceColumn(_, column) => self.column(column).map(Expr::Column),
                Expr::ScalarSubquery(subquery)
                | Expr::InSubquery(InSubquery { subquery, .. })
                | Expr::SetComparison(SetComparison { subquery, .. })
                | Expr::Exists(Exists { subquery, .. }) => {
                    (!has_correlation(&subquery.subquery)).then(|| term.clone())
                }
                _ if term.is_volatile_node() => None,
                _ => return Ok(Transformed::no(term)),
            };
            is_movable &= replacement.is_some();
            Ok(Transformed::yes(replacement.unwrap_or(term)))
        });
        let inlined = inlined.ok().filter(|_| is_movable)?.data;
        let mut terms = 0;
        let is_large = inlined.exists(|_| {
            terms += 1;
            Ok(terms > MAX_TERMS)
        });
        (!is_large.ok()?).then_some(inlined)
    }
}
