//! Builds and inspects the syntax tree of a function call.

use sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentList, FunctionArguments, Ident,
    ObjectName,
};

pub fn call(name: Ident, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    let args =
        arguments.into_iter().map(|argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument)));
    let list = FunctionArgumentList {
        duplicate_treatment: None,
        args: args.collect(),
        clauses: Vec::new(),
    };
    Expr::Function(Function {
        name: ObjectName::from(vec![name]),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(list),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

/// The name and arguments of a call.
pub fn as_call(expr: &Expr) -> Option<(&Ident, &[FunctionArg])> {
    let Expr::Function(Function { name, args: FunctionArguments::List(list), .. }) = expr else {
        return None;
    };
    Some((name.0.last()?.as_ident()?, &list.args))
}

/// The expression of an argument that has no name.
pub fn plain(argument: &FunctionArg) -> Option<&Expr> {
    match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    }
}

/// The argument at `index` of a call, if it has one with no name.
pub fn argument(call: &mut Expr, index: usize) -> Option<&mut Expr> {
    let Expr::Function(function) = call else { return None };
    let FunctionArguments::List(list) = &mut function.args else { return None };
    match list.args.get_mut(index)? {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(argument)) => Some(argument),
        _ => None,
    }
}
