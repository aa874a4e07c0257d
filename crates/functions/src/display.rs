//! The text of an expression, for a plan or an error.

use datafusion_common::Column;
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_expr::Expr;

/// Whether `operand` needs parentheses inside `whole`.
fn is_looser(operand: &Expr, whole: &Expr) -> bool {
    let Expr::BinaryExpr(inner) = operand else { return false };
    match whole {
        Expr::BinaryExpr(outer) if inner.op == outer.op && outer.op.is_logic_operator() => false,
        Expr::BinaryExpr(outer) => inner.op.precedence() <= outer.op.precedence(),
        Expr::Alias(_) | Expr::Case(_) | Expr::AggregateFunction(_) | Expr::WindowFunction(_) => {
            false
        }
        // Our own operators are functions that are displayed with their sign between the operands.
        Expr::ScalarFunction(call) => !call.name().starts_with(char::is_alphabetic),
        _ => true,
    }
}

/// Returns DataFusion's text of an expression, with the parentheses that it leaves out.
pub fn text_of(expr: &Expr) -> String {
    let enclose = |whole: Expr| {
        let mut looser = Vec::new();
        whole.apply_children(|operand| {
            looser.push(is_looser(operand, &whole));
            Ok(TreeNodeRecursion::Continue)
        })?;
        let mut looser = looser.into_iter();
        whole.map_children(|operand| {
            if looser.next() != Some(true) {
                return Ok(Transformed::no(operand));
            }
            let text = format!("({})", operand.schema_name());
            Ok(Transformed::yes(Column::from_name(text).into()))
        })
    };
    let enclosed = expr.clone().transform_up(enclose).expect("nothing here fails").data;
    enclosed.schema_name().to_string()
}
