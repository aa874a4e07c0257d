//! A subquery that has been joined to its outer rows, and the steps that can follow on those rows.

use datafusion_common::{DFSchema, Result, ScalarValue};
use datafusion_expr::{Expr, Limit, LogicalPlan, lit, when};

use super::flat::filtered;
use super::outer::Outer;
use crate::logical::names::{Names, columns};
use crate::logical::wide::projection;
use crate::logical::{RowLimit, folded};

/// Each outer row beside each of its rows of a subquery, or beside nulls if it has none.
pub(super) struct Attached {
    /// The outer columns come first.
    pub plan: LogicalPlan,
    /// The columns of `plan` that are null where the subquery has no row. Once they have been
    /// [computed](Self::computed), they are the subquery's.
    pub columns: Vec<Expr>,
    /// The test that the subquery has a row here. `None` if it always has.
    pub is_present: Option<Expr>,
}

/// Adds a column to `rows` that is never null, and returns the test that a left join has matched one.
pub(super) fn marked(rows: LogicalPlan, names: &Names) -> Result<(LogicalPlan, Expr)> {
    let (mark, column) = names.give(lit(true), "match");
    let exprs = columns(rows.schema()).chain([mark]).collect();
    Ok((projection(exprs, rows.into())?, column.is_not_null()))
}

/// Returns the counts of a `LIMIT`, if they are constants and it keeps some rows.
pub(super) fn row_limit(limit: &Limit) -> Option<RowLimit> {
    let count =
        |expr: &Expr| match folded(expr)?.cast_to(&arrow::datatypes::DataType::Int64).ok()? {
            ScalarValue::Int64(Some(count)) => usize::try_from(count).ok(),
            _ => None,
        };
    let skip = limit.skip.as_deref().map_or(Some(0), count)?;
    Some(RowLimit { skip, fetch: count(limit.fetch.as_deref()?).filter(|&fetch| fetch > 0)? })
}

/// Whether a subquery has at most one row for each outer row.
pub(super) fn is_single(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Subquery(inner) => is_single(&inner.subquery),
        LogicalPlan::Aggregate(group) => group.group_expr.is_empty(),
        LogicalPlan::Limit(limit) if row_limit(limit).is_some_and(|limit| limit.fetch == 1) => true,
        LogicalPlan::Limit(_)
        | LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Projection(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::Sort(_) => is_single(plan.inputs()[0]),
        _ => false,
    }
}

impl Attached {
    /// Wraps a join in which every outer row has a row of the subquery.
    pub fn whole(plan: LogicalPlan, outer: &Outer<'_>) -> Self {
        let columns = columns(plan.schema()).skip(outer.schema().fields().len()).collect();
        Self { plan, columns, is_present: None }
    }

    /// Wraps a left join.
    pub fn partial(plan: LogicalPlan, outer: &Outer<'_>, is_present: Expr) -> Self {
        Self { is_present: Some(is_present), ..Self::whole(plan, outer) }
    }

    /// Makes `exprs` the subquery's columns. They stand for the columns of `schema`.
    pub fn computed(self, outer: &Outer<'_>, exprs: Vec<Expr>, schema: &DFSchema) -> Result<Self> {
        let mut all: Vec<Expr> = columns(outer.schema()).collect();
        let mut add = |expr: Expr, label: &str| {
            let (aliased, column) = outer.names.give(expr, label);
            all.push(aliased);
            column
        };
        let mut computed = Vec::new();
        for (expr, field) in exprs.into_iter().zip(schema.fields()) {
            let expr = match &self.is_present {
                Some(is_present) if !self.columns.contains(&expr) => {
                    when(is_present.clone(), expr).end()?
                }
                _ => expr,
            };
            computed.push(add(expr, field.name()));
        }
        let is_present = self.is_present.map(|test| add(test, "has a row"));
        Ok(Self { plan: projection(all, self.plan.into())?, columns: computed, is_present })
    }

    /// Drops the outer rows that have no row of the subquery.
    pub fn into_inner(self) -> Result<Self> {
        let plan = filtered(self.plan, self.is_present.into_iter().collect())?;
        Ok(Self { plan, is_present: None, ..self })
    }
}

/// Joins a subquery to the outer rows. The last steps of it that work row by row are done after the
/// join, and `core` joins the rest, if it can.
pub(super) fn attach(
    plan: &LogicalPlan,
    outer: &Outer<'_>,
    core: &dyn Fn(&LogicalPlan) -> Result<Option<Attached>>,
) -> Result<Option<Attached>> {
    let inner = match plan {
        LogicalPlan::Subquery(inner) => &inner.subquery,
        LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Projection(_)
        | LogicalPlan::Limit(Limit { skip: None, fetch: None, .. }) => plan.inputs()[0],
        LogicalPlan::Filter(_) | LogicalPlan::Sort(_) if is_single(plan.inputs()[0]) => {
            plan.inputs()[0]
        }
        LogicalPlan::Limit(limit)
            if row_limit(limit).is_some_and(|limit| limit.skip == 0) && is_single(&limit.input) =>
        {
            &limit.input
        }
        _ => return core(plan),
    };
    let Some(mut input) = attach(inner, outer, core)? else { return Ok(None) };
    let inlined = |expr: &Expr| outer.inlined(expr, inner.schema(), &input.columns);
    let exprs = match plan {
        LogicalPlan::Projection(projection) => projection.expr.iter().map(inlined).collect(),
        LogicalPlan::Filter(filter) => inlined(&filter.predicate).map(|test| {
            let test =
                input.is_present.take().into_iter().fold(test, |test, first| first.and(test));
            input.is_present = Some(test.is_true());
            std::mem::take(&mut input.columns)
        }),
        _ => return Ok(Some(input)),
    };
    exprs.map(|exprs| input.computed(outer, exprs, plan.schema())).transpose()
}
