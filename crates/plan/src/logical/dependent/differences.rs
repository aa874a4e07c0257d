//! Rewrites a bound on the difference of two times as a bound on one of them, which an index serves.
//!
//! ```text
//! l.ts - p.paid < INTERVAL '7 days'        p.paid > l.ts - INTERVAL '168 hours'
//! ```

use arrow::datatypes::{DataType, IntervalMonthDayNano};
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DFSchema, Result, ScalarValue};
use datafusion_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator, binary_expr, lit};
use thence_functions::types::tick;
use thence_kernels::calendar::DAY;

use crate::logical::{folded, wide};

/// Rewrites the conditions, and the filters of the aggregates, throughout `plan`.
pub(super) fn isolate_sides(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewrite = |node: LogicalPlan| match node {
        LogicalPlan::Filter(_) | LogicalPlan::Join(_) | LogicalPlan::Aggregate(_) => {
            let is_there =
                |expr: &Expr| expr.exists(|term| Ok(compared_difference(term).is_some()));
            if !node.expressions().iter().any(|expr| is_there(expr).unwrap_or(false)) {
                return Ok(Transformed::no(node));
            }
            wide::rewrite_exprs(node, |expr, schema| {
                expr.transform_up(|term| {
                    Ok(isolated(&term, schema).map_or(Transformed::no(term), Transformed::yes))
                })
            })
        }
        other => Ok(Transformed::no(other)),
    };
    Ok(plan.transform_up_with_subqueries(rewrite)?.data)
}

/// A test of `later - earlier`, which are columns of two tables.
struct Difference<'d> {
    later: &'d Expr,
    earlier: &'d Expr,
    /// Each comparison that must hold, with the difference on its left.
    comparisons: Vec<(Operator, &'d Expr)>,
}

fn compared_difference(term: &Expr) -> Option<Difference<'_>> {
    use Operator::{Gt, GtEq, Lt, LtEq, Minus};
    let (difference, comparisons) = match term {
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Lt | LtEq | Gt | GtEq), right }) => {
            if left.any_column_refs() || left.contains_outer() {
                (left, vec![(*op, &**right)])
            } else {
                (right, vec![(op.swap()?, &**left)])
            }
        }
        Expr::Between(between) if !between.negated => {
            (&between.expr, vec![(GtEq, &*between.low), (LtEq, &*between.high)])
        }
        _ => return None,
    };
    let Expr::BinaryExpr(BinaryExpr { left, op: Minus, right }) = &**difference else {
        return None;
    };
    let are_apart = match (&**left, &**right) {
        (Expr::Column(one), Expr::Column(other)) => one.relation != other.relation,
        (Expr::Column(_), Expr::OuterReferenceColumn(..))
        | (Expr::OuterReferenceColumn(..), Expr::Column(_)) => true,
        _ => false,
    };
    are_apart.then_some(Difference { later: left, earlier: right, comparisons })
}

fn isolated(term: &Expr, schema: &DFSchema) -> Option<Expr> {
    let Difference { later, earlier, comparisons } = compared_difference(term)?;
    let data_type = later.get_type(schema).ok()?;
    (earlier.get_type(schema).ok()? == data_type).then_some(())?;
    let moved = |(op, length): (Operator, &Expr)| {
        let length = match (&data_type, folded(length)?) {
            (DataType::Date32 | DataType::Int64, whole @ ScalarValue::Int64(Some(_))) => whole,
            // A difference of timestamps is elapsed time, and is compared with a month as 30 days.
            (DataType::Timestamp(..), ScalarValue::IntervalMonthDayNano(Some(span))) => {
                let days = i64::from(span.months) * 30 + i64::from(span.days);
                let nanos = days.checked_mul(DAY)?.checked_add(span.nanoseconds)?;
                (nanos % tick(&data_type) == 0).then_some(())?;
                ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano::new(0, 0, nanos)))
            }
            _ => return None,
        };
        Some(binary_expr(later.clone() - lit(length), op, earlier.clone()))
    };
    comparisons.into_iter().map(moved).collect::<Option<Vec<_>>>()?.into_iter().reduce(Expr::and)
}
