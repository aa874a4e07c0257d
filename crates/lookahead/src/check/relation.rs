//! What the prover knows about the rows of a plan node, and about each of their values.

use arrow::datatypes::DataType;
use datafusion_common::DFSchema;
use datafusion_expr::{Expr, ExprSchemable, LogicalPlan, SortExpr};

use super::facts::RowFacts;
use super::needs::{Needs, TermOrder};
use super::terms::{OffsetTerm, Term};

/// What the prover knows about one column or expression.
#[derive(Clone)]
pub struct SymbolicValue {
    pub point: OffsetTerm,
    /// The value's needs, beyond those of its row's existence.
    pub needs: Needs,
}

/// The columns that an expression can read.
#[derive(Clone, Copy)]
pub struct RowScope<'r> {
    pub schema: &'r DFSchema,
    pub columns: &'r [SymbolicValue],
}

impl RowScope<'_> {
    pub fn type_of(&self, expr: &Expr) -> DataType {
        expr.get_type(self.schema).unwrap_or(DataType::Null)
    }
}

pub fn needs_of<'v>(values: impl IntoIterator<Item = &'v SymbolicValue>) -> Needs {
    values.into_iter().fold(Needs::default(), |needs, value| needs.with(&value.needs))
}

/// What the prover knows about the output of a plan node.
#[derive(Clone, Default)]
pub struct SymbolicRelation {
    pub columns: Vec<SymbolicValue>,
    /// The source rows that decide whether a row exists.
    pub rows: Needs,
    /// The source rows that decide a row's position among the others, which settles ties.
    pub order: Needs,
    pub facts: RowFacts,
    /// Terms that together form a unique key, if any are known.
    pub unique: Option<Vec<Term>>,
    pub sorted: Option<TermOrder>,
}

impl SymbolicRelation {
    /// Pairs the columns with the schema of `plan`, which is the plan that this relation describes.
    pub fn row<'r>(&'r self, plan: &'r LogicalPlan) -> RowScope<'r> {
        RowScope { schema: plan.schema(), columns: &self.columns }
    }

    /// Returns the needs of breaking ties between rows that are equal in all of `keys`.
    pub fn ties<'v>(&self, keys: impl IntoIterator<Item = &'v SymbolicValue>) -> Needs {
        let keys: Vec<Term> = keys.into_iter().map(|key| key.point.term).collect();
        let are_none = self
            .unique
            .as_ref()
            .is_some_and(|unique| unique.iter().all(|term| keys.contains(term)));
        if are_none { Needs::default() } else { self.order.clone() }
    }
}

/// Returns a sort key's order, if it is ascending.
pub fn order_of(key: &SortExpr, value: &SymbolicValue) -> Option<TermOrder> {
    key.asc.then_some(TermOrder { term: value.point.term, nulls_first: key.nulls_first })
}

pub fn unaliased(expr: &Expr) -> &Expr {
    if let Expr::Alias(alias) = expr { unaliased(&alias.expr) } else { expr }
}
