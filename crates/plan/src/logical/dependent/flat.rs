//! Pulls the filters, projections and sorts of a subquery up, off the rows that they work on.

use datafusion_common::{DFSchema, Result};
use datafusion_expr::utils::conjunction;
use datafusion_expr::{
    Expr, Join, JoinType, Limit, LogicalPlan, LogicalPlanBuilder as Builder, SortExpr,
};

use super::outer::{Outer, depends_on, has_correlation};
use crate::logical::conditions::tests_of;
use crate::logical::names::columns;
use crate::logical::{Conditions, SidesRead};

/// A plan in the form `SELECT columns FROM rows WHERE tests ORDER BY order`. Its expressions read
/// the columns of `rows` and of the outer rows, whose names differ.
pub(super) struct Flat {
    pub rows: LogicalPlan,
    pub tests: Vec<Expr>,
    pub columns: Vec<Expr>,
    pub order: Vec<SortExpr>,
}

/// What stays the same as a plan is flattened.
#[derive(Clone, Copy)]
struct Flattener<'f> {
    outer: &'f Outer<'f>,
    /// The columns whose names the rows must not have.
    taken: &'f DFSchema,
    is_rows: fn(&LogicalPlan) -> bool,
}

impl Flat {
    /// Flattens a subquery down to rows that do not depend on the outer row.
    pub fn of(plan: &LogicalPlan, outer: &Outer<'_>) -> Option<Self> {
        let is_rows = |plan: &LogicalPlan| {
            !matches!(plan, LogicalPlan::Subquery(_)) && !has_correlation(plan)
        };
        Flattener { outer, taken: outer.schema(), is_rows }.flatten(plan)
    }

    /// Flattens a plan down to a join.
    pub fn above_join(plan: &LogicalPlan, outer: &Outer<'_>) -> Option<Self> {
        let is_rows = |plan: &LogicalPlan| matches!(plan, LogicalPlan::Join(_));
        Flattener { outer, taken: outer.schema(), is_rows }.flatten(plan)
    }

    pub fn conditions(&self, outer: &Outer<'_>) -> Conditions {
        Conditions::of(&self.tests, outer.schema())
    }

    /// Whether the rows can be sorted once, for all the outer rows.
    pub fn has_own_order(&self, outer: &Outer<'_>) -> bool {
        self.order.iter().all(|key| !SidesRead::by(&key.expr, outer.schema()).has_left())
    }
}

pub(super) fn filtered(rows: LogicalPlan, tests: Vec<Expr>) -> Result<LogicalPlan> {
    match conjunction(tests) {
        Some(test) => Builder::from(rows).filter(test)?.build(),
        None => Ok(rows),
    }
}

pub(super) fn sorted(rows: LogicalPlan, order: Vec<SortExpr>) -> Result<LogicalPlan> {
    if order.is_empty() { Ok(rows) } else { Builder::from(rows).sort(order)?.build() }
}

impl Flattener<'_> {
    fn flatten(self, plan: &LogicalPlan) -> Option<Flat> {
        if (self.is_rows)(plan) {
            return self.of_rows(plan.clone());
        }
        let inlined = |expr: &Expr, input: &Flat| {
            self.outer.inlined(expr, plan.inputs()[0].schema(), &input.columns)
        };
        match plan {
            LogicalPlan::Subquery(inner) => self.flatten(&inner.subquery),
            LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Limit(Limit { skip: None, fetch: None, .. }) => {
                self.flatten(plan.inputs()[0])
            }
            LogicalPlan::Projection(projection) => {
                let input = self.flatten(&projection.input)?;
                let columns = projection.expr.iter().map(|expr| inlined(expr, &input));
                Some(Flat { columns: columns.collect::<Option<_>>()?, ..input })
            }
            LogicalPlan::Filter(filter) => {
                let mut input = self.flatten(&filter.input)?;
                input.tests.push(inlined(&filter.predicate, &input)?);
                Some(input)
            }
            LogicalPlan::Sort(sort) if sort.fetch.is_none() => {
                let mut input = self.flatten(&sort.input)?;
                let keys =
                    sort.expr.iter().map(|key| Some(key.with_expr(inlined(&key.expr, &input)?)));
                // A sort is stable, so an earlier order still settles its ties.
                input.order.splice(..0, keys.collect::<Option<Vec<_>>>()?);
                Some(input)
            }
            LogicalPlan::Join(join) if !depends_on(&join.right, &join.left) => self.of_join(join),
            _ => None,
        }
    }

    fn of_rows(self, mut rows: LogicalPlan) -> Option<Flat> {
        if self.taken.join(rows.schema()).is_err() {
            let renamed = rows.schema().iter().map(|(table, field)| {
                Expr::from((table, field)).alias(self.outer.names.fresh(field.name()))
            });
            let renamed: Vec<Expr> = renamed.collect();
            rows = crate::logical::wide::projection(renamed, rows.into()).ok()?;
        }
        Some(Flat {
            columns: columns(rows.schema()).collect(),
            rows,
            tests: Vec::new(),
            order: Vec::new(),
        })
    }

    fn of_join(self, join: &Join) -> Option<Flat> {
        let left = self.flatten(&join.left)?;
        let taken = &self.taken.join(left.rows.schema()).ok()?;
        let right = Flattener { taken, ..self }.flatten(&join.right)?;
        let both = join.left.schema().join(join.right.schema()).ok()?;
        let columns = [left.columns, right.columns].concat();
        let on = tests_of(join).into_iter().map(|test| self.outer.inlined(&test, &both, &columns));
        let on = on.collect::<Option<Vec<_>>>()?;
        let is_inside = |test: &Expr| !SidesRead::by(test, self.outer.schema()).has_left();
        let rows = Builder::from(left.rows);
        let (rows, tests) = match join.join_type {
            _ if !left.order.is_empty() || !right.order.is_empty() => return None,
            JoinType::Inner => {
                let (inside, tests): (Vec<_>, _) = on.into_iter().partition(is_inside);
                (
                    rows.join_on(right.rows, JoinType::Inner, inside),
                    [left.tests, right.tests, tests].concat(),
                )
            }
            JoinType::Left if !has_correlation(&join.right) && on.iter().all(is_inside) => {
                (rows.join_on(right.rows, JoinType::Left, on), left.tests)
            }
            _ => return None,
        };
        Some(Flat { rows: rows.ok()?.build().ok()?, tests, columns, order: Vec::new() })
    }
}
