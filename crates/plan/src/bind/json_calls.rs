//! The calls of JSON functions whose meaning depends on how their arguments are written.

use sqlparser::ast::{BinaryOperator, Expr, Ident, Spanned, Value, ValueWithSpan};
use thence_functions::{JSON_ARRAY, JSON_OBJECT, for_wildcard, gives_json, is_built_in};
use thence_parser::terms;

/// Rewrites `term` if it is such a call. Its names must have been resolved, and its macros expanded.
pub(super) fn rewrite(term: &mut Expr) {
    match terms::as_call(term).map(|(name, _)| &*name.value) {
        Some("to_json") => keep_json(term),
        Some(JSON_ARRAY) => encode_values(term, 0..),
        Some(JSON_OBJECT) => encode_values(term, (1..).step_by(2)),
        _ if let Some(call) = with_wildcard(term) => *term = call,
        _ => {}
    }
}

/// Keeps a call of `to_json` from making a string of what is JSON already.
fn keep_json(call: &mut Expr) {
    if terms::argument(call, 0).is_some_and(|value| is_json(value))
        && let Expr::Function(function) = call
    {
        function.name = vec![Ident::with_span(function.name.span(), "json")].into();
    }
}

/// Whether `expr` is text that is known to be JSON.
fn is_json(expr: &Expr) -> bool {
    match expr {
        Expr::Nested(inner) => is_json(inner),
        Expr::BinaryOp { op, .. } => {
            matches!(op, BinaryOperator::Arrow | BinaryOperator::HashArrow)
        }
        _ => terms::as_call(expr).is_some_and(|(name, _)| gives_json(&name.value)),
    }
}

/// Makes JSON of the arguments at these `indices`, as far as `call` has them.
fn encode_values(call: &mut Expr, indices: impl Iterator<Item = usize>) {
    for index in indices {
        let Some(value) = terms::argument(call, index) else { return };
        *value = terms::call("to_json".into(), [terms::take(value)]);
        keep_json(value);
    }
}

/// Returns the call that gives a list, if `term` reads JSON by a path that has a wildcard.
fn with_wildcard(term: &Expr) -> Option<Expr> {
    use BinaryOperator::{Arrow, HashArrow, LongArrow};
    let (name, document, path) = match term {
        Expr::BinaryOp { left, op: Arrow | HashArrow, right } => {
            ("json_extract", &**left, &**right)
        }
        Expr::BinaryOp { left, op: LongArrow, right } => ("json_extract_string", &**left, &**right),
        _ if let Some((name, [document, path])) = terms::as_call(term) => {
            (&*name.value, terms::plain(document)?, terms::plain(path)?)
        }
        _ => return None,
    };
    let Expr::Value(ValueWithSpan { value: Value::SingleQuotedString(steps), .. }) = path else {
        return None;
    };
    let name = for_wildcard(name, steps).filter(|name| is_built_in(name))?;
    let name = Ident::with_span(path.span(), name);
    Some(terms::call(name, [document.clone(), path.clone()]))
}
