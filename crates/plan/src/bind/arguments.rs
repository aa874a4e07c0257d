//! The arguments of a table function.

use sqlparser::ast;
use sqlparser::ast::{BinaryOperator, FunctionArg, FunctionArgExpr, Ident, Spanned};
use thence_error::{Result, query_error};
use thence_parser::Point;

/// An argument's name, if it has one, and its value.
pub type TableArgument = (Option<Ident>, ast::Expr);

pub fn split(argument: FunctionArg) -> Result<TableArgument> {
    match argument {
        FunctionArg::Named { name, arg: FunctionArgExpr::Expr(value), .. } => {
            Ok((Some(name), value))
        }
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => {
            if let ast::Expr::BinaryOp { left, op: BinaryOperator::Eq, right } = &value
                && let ast::Expr::Identifier(name) = &**left
            {
                return Ok((Some(name.clone()), (**right).clone()));
            }
            Ok((None, value))
        }
        other => Err(query_error("this is not an argument").point(other.span())),
    }
}
