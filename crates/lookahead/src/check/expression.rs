//! What an expression depends on.

use std::borrow::Cow;

use arrow::datatypes::DataType;
use datafusion_common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion_common::{DFSchema, DFSchemaRef};
use datafusion_expr::expr::{InSubquery, ScalarFunction};
use datafusion_expr::{BinaryExpr, Expr, LogicalPlan, Operator};
use thence_functions::{IDENTITY, UsableTime, is_built_in, is_volatile};
use thence_plan::logical::folded;
use thence_plan::logical::wide::ColumnIndex;

use super::Prover;
use super::needs::{SeenRows, SharedTerms};
use super::relation::{RowScope, SymbolicRelation, SymbolicValue, needs_of};
use super::steps::StepKind;
use super::terms::{Nulls, OffsetTerm, Term, TermShape, ZERO, grain};
use super::times::{Operand, amount};

/// The row of an enclosing query, which a correlated subquery can read.
pub struct Outer {
    schema: DFSchemaRef,
    columns: Vec<SymbolicValue>,
    /// All terms of the enclosing query are below this one.
    pub end: Term,
    /// Whether the subquery has read the row so far.
    pub is_read: bool,
}

/// The columns of a [`RowScope`] that one expression reads, which are quick to search.
pub struct NarrowRow<'r> {
    schema: Cow<'r, DFSchema>,
    columns: Cow<'r, [SymbolicValue]>,
}

impl<'r> NarrowRow<'r> {
    /// Chooses from `columns`, whose schema is that of `index`.
    pub fn new(expr: &Expr, index: &ColumnIndex<'r>, columns: &'r [SymbolicValue]) -> Self {
        match index.read_by(expr) {
            Some(read) => Self {
                schema: Cow::Owned(read.schema),
                columns: read.indices.iter().map(|&index| columns[index].clone()).collect(),
            },
            None => Self { schema: Cow::Borrowed(index.schema), columns: columns.into() },
        }
    }

    pub fn row(&self) -> RowScope<'_> {
        RowScope { schema: &self.schema, columns: &self.columns }
    }
}

impl Prover<'_> {
    pub(super) fn values<'e>(
        &mut self,
        exprs: impl IntoIterator<Item = &'e Expr>,
        row: RowScope<'_>,
    ) -> Vec<SymbolicValue> {
        exprs.into_iter().map(|expr| self.value(expr, row)).collect()
    }

    pub(super) fn value(&mut self, expr: &Expr, row: RowScope<'_>) -> SymbolicValue {
        let resolved = match expr {
            Expr::Alias(alias) => Some(self.value(&alias.expr, row)),
            Expr::ScalarFunction(call) if call.name() == IDENTITY => {
                Some(self.value(&call.args[0], row))
            }
            Expr::Column(column) => {
                row.schema.maybe_index_of_column(column).map(|index| row.columns[index].clone())
            }
            Expr::OuterReferenceColumn(_, column) => {
                let find = |outer: &mut Outer| {
                    let index = outer.schema.maybe_index_of_column(column)?;
                    outer.is_read = true;
                    Some(outer.columns[index].clone())
                };
                self.outer.iter_mut().rev().find_map(find)
            }
            Expr::ScalarSubquery(subquery) => Some(self.subquery(&subquery.subquery, row, None)),
            _ => return self.computed(expr, row),
        };
        resolved.unwrap_or_else(|| SymbolicValue {
            point: self.terms.fresh(&DataType::Null),
            needs: self.unbounded(StepKind::Unknown, None),
        })
    }

    fn computed(&mut self, expr: &Expr, row: RowScope<'_>) -> SymbolicValue {
        let mut children = Vec::new();
        _ = expr.apply_children(|child| {
            children.push(child);
            Ok(TreeNodeRecursion::Continue)
        });
        let values = self.values(children.iter().copied(), row);
        let data_type = row.type_of(expr);
        let mut needs = needs_of(&values);
        let name = match expr {
            Expr::ScalarFunction(call) if is_volatile(&call.func) => {
                let kind =
                    if is_built_in(call.name()) { StepKind::Volatile } else { StepKind::Foreign };
                needs.add(&self.unbounded(kind, Some(&expr.schema_name().to_string())));
                None
            }
            Expr::Exists(exists) => {
                let (inner, shared) = self.inside(&exists.subquery.subquery, row);
                needs.add(&self.across(&inner, &shared, &exists.subquery.subquery, None).needs);
                None
            }
            Expr::InSubquery(InSubquery { subquery, .. }) => {
                needs.add(&self.subquery(&subquery.subquery, row, None).needs);
                None
            }
            Expr::SetComparison(comparison) => {
                needs.add(&self.subquery(&comparison.subquery.subquery, row, None).needs);
                None
            }
            // The laws of a built-in function do not hold for a program's own of that name.
            Expr::ScalarFunction(call) if thence_functions::is_foreign(&call.func) => {
                Some(format!("foreign {}", call.name()))
            }
            Expr::ScalarFunction(call) => Some(call.name().to_owned()),
            Expr::BinaryExpr(binary) => Some(binary.op.to_string()),
            Expr::Literal(value, _) => Some(format!("{value:?}")),
            Expr::Cast(_) | Expr::TryCast(_) | Expr::Negative(_) => {
                Some(expr.variant_name().to_owned())
            }
            Expr::Case(case) => {
                if case.expr.is_none() {
                    let parts: Vec<_> = values.iter().map(|value| &value.needs).collect();
                    needs = self.of_branches(case, &parts, row);
                }
                Some(format!("case {} {}", case.expr.is_some(), case.else_expr.is_some()))
            }
            _ => None,
        };
        let Some(name) = name else {
            return SymbolicValue { point: self.terms.fresh(&data_type), needs };
        };

        let is_constant = |prover: &Self, value: &SymbolicValue| {
            value.needs.0.is_empty()
                && SharedTerms::default().fixes(&prover.terms, value.point.term)
        };
        let is_ordered = grain(&data_type).is_some() || data_type.is_floating();
        if is_ordered
            && values.iter().all(|value| is_constant(self, value))
            && let Some(offset) = folded(expr).as_ref().and_then(amount)
        {
            return SymbolicValue { point: OffsetTerm { term: ZERO, offset }, needs };
        }
        let operand = |(child, value): (&&Expr, &SymbolicValue)| Operand {
            point: value.point,
            data_type: row.type_of(child),
            constant: (is_ordered && is_constant(self, value)).then(|| folded(child)).flatten(),
        };
        let operands: Vec<Operand> = children.iter().zip(&values).map(operand).collect();
        let point = match (expr, &operands[..]) {
            (Expr::Cast(_), [from]) => self.terms.cast(from, &data_type),
            (Expr::BinaryExpr(BinaryExpr { op: Operator::Minus, .. }), [time, by])
                if time.data_type == data_type =>
            {
                self.terms.moved(time, by, -1)
            }
            (Expr::BinaryExpr(BinaryExpr { op: Operator::Plus, .. }), [a, b]) => {
                let (time, by) = if b.constant.is_some() { (a, b) } else { (b, a) };
                (time.data_type == data_type).then(|| self.terms.moved(time, by, 1)).flatten()
            }
            (Expr::ScalarFunction(call), [known]) => self.usable(call, known, &data_type),
            _ => None,
        };

        let point = point.unwrap_or_else(|| self.terms.call(&name, &operands, &data_type));
        SymbolicValue { point, needs }
    }

    fn usable(
        &mut self,
        call: &ScalarFunction,
        known: &Operand,
        returns: &DataType,
    ) -> Option<OffsetTerm> {
        let wait = call.func.inner().downcast_ref::<UsableTime>()?.wait;
        let waited = self.terms.usable_from(known.point, &known.data_type, wait);
        let shape = TermShape::Call(format!("usable {wait:?} as {returns}"), vec![known.point]);
        Some(self.terms.derive(shape, grain(returns)?, |terms, usable| {
            let instant =
                terms.in_zone(usable, returns, wait.instant_zones().map(|[left, _]| left));
            terms.law(waited, instant, Nulls::Together);
        }))
    }

    /// Analyses a subquery that can read the columns of `row`. Returns its relation, and what all
    /// its rows have in common with the outer row.
    pub(super) fn inside(
        &mut self,
        plan: &LogicalPlan,
        row: RowScope<'_>,
    ) -> (SymbolicRelation, SharedTerms) {
        self.outer.push(Outer {
            schema: row.schema.clone().into(),
            columns: row.columns.to_vec(),
            end: self.terms.next(),
            is_read: false,
        });
        let found = (self.relation(plan), self.shared([]));
        self.outer.pop();
        found
    }

    /// Returns the value that a row takes from a subquery's first column. With `equal_to`, only the
    /// rows in which the column equals it count.
    pub(super) fn subquery(
        &mut self,
        plan: &LogicalPlan,
        row: RowScope<'_>,
        equal_to: Option<OffsetTerm>,
    ) -> SymbolicValue {
        let (mut inner, shared) = self.inside(plan, row);
        if let Some(wanted) = equal_to {
            inner.facts.same(&self.terms, inner.columns[0].point, wanted);
            inner.facts.not_null(&self.terms, wanted.term);
        }
        self.across(&inner, &shared, plan, inner.columns.first())
    }

    /// Lifts a subquery's needs to the outer row. `first` is its first column, unless the outer row
    /// asks only whether there are rows.
    fn across(
        &mut self,
        inner: &SymbolicRelation,
        shared: &SharedTerms,
        plan: &LogicalPlan,
        first: Option<&SymbolicValue>,
    ) -> SymbolicValue {
        let step = self.step_in(StepKind::Subquery, plan);
        let seen = SeenRows { facts: &inner.facts, shared };
        let needs = self.gather(&needs_of(first).with(&inner.rows), seen, step);
        let point = match first {
            Some(first) => self.picked(first.point, plan.schema().field(0).data_type(), seen),
            None => self.terms.fresh(&DataType::Boolean),
        };
        SymbolicValue { point, needs }
    }
}
