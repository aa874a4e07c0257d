//! Which terms of an expression are compared with each other.

use datafusion_expr::expr::{InSubquery, SetComparison};
use datafusion_expr::{BinaryExpr, Expr, Operator};

fn is_comparison(operator: Operator) -> bool {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    matches!(operator, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
}

/// The terms that an expression compares with each other.
pub(super) fn compared(term: &mut Expr) -> Vec<&mut Expr> {
    match term {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_comparison(*op) => vec![left, right],
        Expr::Between(test) => vec![&mut test.expr, &mut test.low, &mut test.high],
        Expr::InList(test) => [&mut *test.expr].into_iter().chain(&mut test.list).collect(),
        Expr::InSubquery(InSubquery { expr, .. })
        | Expr::SetComparison(SetComparison { expr, .. }) => vec![expr],
        Expr::Case(case) if case.expr.is_some() => {
            let tests = case.when_then_expr.iter_mut().map(|(test, _)| &mut **test);
            tests.chain(case.expr.as_deref_mut()).collect()
        }
        _ => Vec::new(),
    }
}
