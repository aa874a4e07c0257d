//! Names for the columns that a rewrite adds to a plan.

use std::cell::Cell;

use datafusion_common::{Column, DFSchema};
use datafusion_expr::Expr;

/// Makes names that no other column of one plan has.
#[derive(Default)]
pub(super) struct Names(Cell<usize>);

impl Names {
    /// Returns a new name, of which [`thence_functions::tidy`] leaves only the `label`.
    pub fn fresh(&self, label: &str) -> String {
        let label: String = thence_functions::tidy(label).chars().take(80).collect();
        format!("{label}__step_{}", self.0.replace(self.0.get() + 1))
    }

    /// Names `expr`, and returns it with a reference to its column.
    pub fn give(&self, expr: Expr, label: &str) -> (Expr, Expr) {
        let name = self.fresh(label);
        (expr.unalias().alias(&name), named(&name))
    }
}

pub(super) fn named(name: &str) -> Expr {
    Expr::Column(Column::from_name(name))
}

pub(super) fn columns(schema: &DFSchema) -> impl Iterator<Item = Expr> + use<> {
    schema.columns().into_iter().map(Expr::Column)
}

/// Gives each of `exprs` the name of the column of `schema` in its position.
pub(crate) fn named_as(schema: &DFSchema, exprs: impl IntoIterator<Item = Expr>) -> Vec<Expr> {
    let with_fields = exprs.into_iter().zip(schema.iter());
    with_fields
        .map(|(expr, (table, field))| expr.unalias().alias_qualified(table.cloned(), field.name()))
        .collect()
}
