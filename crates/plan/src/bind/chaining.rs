//! Calls that are chained with dots, in which `x.f(a)` is `f(x, a)`.

use sqlparser::ast::{AccessExpr, Expr, Function, FunctionArg, FunctionArguments, Ident};
use thence_parser::terms;

fn put_first(subject: Expr, call: &mut Function) {
    if let FunctionArguments::List(list) = &mut call.args {
        list.args.insert(0, FunctionArg::Unnamed(subject.into()));
    }
}

/// Rewrites `expr` as a plain call, if it ends in a chained one. Earlier links are left in its
/// first argument. `is_chained` says whether a dotted name is a column and then a function, rather
/// than the name of a function alone.
pub(super) fn unchain(expr: &mut Expr, is_chained: impl FnOnce(&[Ident], &Ident) -> bool) {
    if let Expr::CompoundFieldAccess { root, access_chain: chain } = expr
        && let Some(last) =
            chain.iter().rposition(|link| matches!(link, AccessExpr::Dot(Expr::Function(_))))
    {
        let after = chain.split_off(last + 1);
        let Some(AccessExpr::Dot(Expr::Function(mut call))) = chain.pop() else { return };
        let subject = if chain.is_empty() { terms::take(root) } else { terms::take(expr) };
        put_first(subject, &mut call);
        *expr = Expr::Function(call);
        if !after.is_empty() {
            *expr =
                Expr::CompoundFieldAccess { root: terms::take(expr).into(), access_chain: after };
        }
    } else if let Expr::Function(call) = expr
        && call.name.0.len() > 1
    {
        let mut path: Vec<Ident> =
            call.name.0.iter().filter_map(|part| part.as_ident().cloned()).collect();
        let Some(name) = path.pop().filter(|name| is_chained(&path, name)) else { return };
        call.name = name.into();
        let subject = match path.len() {
            1 => Expr::Identifier(path.remove(0)),
            _ => Expr::CompoundIdentifier(path),
        };
        put_first(subject, call);
    }
}
