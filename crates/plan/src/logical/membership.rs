//! Preserves the null result of `x IN (subquery)` where it differs from false.
//!
//! In a `WHERE`, DataFusion turns the test into a mark join, whose result is never null. That is
//! right only where nothing but `AND` and `OR` stands above the test.

use std::sync::Arc;

use datafusion_common::Result;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_expr::expr::InSubquery;
use datafusion_expr::{
    BinaryExpr, Expr, Filter, LogicalPlan, LogicalPlanBuilder, Operator, exists, lit, when,
};

pub fn keep_nulls(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mend = |plan: LogicalPlan| match plan {
        LogicalPlan::Filter(Filter { .. }) => {
            plan.map_expressions(|test| mended(test, Above::OnlyAnd))
        }
        _ => Ok(Transformed::no(plan)),
    };
    Ok(plan.transform_up_with_subqueries(mend)?.data)
}

/// The operators that stand above a part of a filter's test.
#[derive(Clone, Copy, PartialEq)]
enum Above {
    /// Here `NOT IN` has a join of its own.
    OnlyAnd,
    SomeOr,
}

/// Rewrites the `IN` subqueries in a part of a filter's test.
fn mended(test: Expr, above: Above) -> Result<Transformed<Expr>> {
    match &test {
        Expr::BinaryExpr(BinaryExpr { op: op @ (Operator::And | Operator::Or), .. }) => {
            let above = if *op == Operator::And { above } else { Above::SomeOr };
            test.map_children(|operand| mended(operand, above))
        }
        Expr::InSubquery(_) if above == Above::OnlyAnd => Ok(Transformed::no(test)),
        Expr::InSubquery(membership) if !membership.negated => {
            marked(membership.clone()).map(Transformed::yes)
        }
        _ => test.transform_up(spelled_out),
    }
}

/// Builds the test for a match, with the subquery under an alias: DataFusion cannot mark a match in
/// a column that the subquery computes.
fn marked(mut test: InSubquery) -> Result<Expr> {
    let rows = LogicalPlanBuilder::from(test.subquery.subquery).alias("#members")?.select([0])?;
    test.subquery.subquery = Arc::new(rows.build()?);
    Ok(Expr::InSubquery(InSubquery { negated: false, ..test }))
}

/// Rewrites an `IN` subquery as a `CASE` that is null where SQL says the result is unknown.
fn spelled_out(term: Expr) -> Result<Transformed<Expr>> {
    let Expr::InSubquery(membership) = term else { return Ok(Transformed::no(term)) };
    let rows = membership.subquery.subquery.clone();
    let negated = membership.negated;
    let value = Expr::Column(rows.schema().qualified_field(0).into());
    let nulls = Arc::new(LogicalPlanBuilder::from(rows.clone()).filter(value.is_null())?.build()?);
    let is_unknown = membership.expr.clone().is_null().and(exists(rows)).or(exists(nulls));
    when(marked(membership)?, lit(!negated))
        .when(!is_unknown, lit(negated))
        .end()
        .map(Transformed::yes)
}
