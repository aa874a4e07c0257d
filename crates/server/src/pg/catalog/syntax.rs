//! Parses pieces of Postgres's SQL, and reads the names in them.

use sqlparser::ast::{Expr, Ident, ObjectName, Query};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::{Parser, ParserError, ParserOptions};
use thence_error::Result;

use crate::codes::{UNSUPPORTED, refuse};

/// Parses `text` with `read`.
///
/// sqlparser's dialect for Postgres reads each argument of a call twice, which takes time
/// exponential in the depth of calls, so this uses the generic one. Quotes inside text stay
/// doubled, so that the text is printed as it was written.
pub fn parse<T>(text: &str, read: fn(&mut Parser) -> Result<T, ParserError>) -> Result<T> {
    Parser::new(&GenericDialect)
        .with_options(ParserOptions::new().with_unescape(false))
        .try_with_sql(text)
        .and_then(|mut parser| read(&mut parser))
        .map_err(|_| refuse(UNSUPPORTED, "this query of Postgres's catalog cannot be translated"))
}

pub fn expr(text: &str) -> Result<Expr> {
    parse(text, |parser| parser.parse_expr())
}

pub fn query(text: &str) -> Result<Box<Query>> {
    parse(text, |parser| parser.parse_query())
}

/// Returns a name's schema, which may be empty, and its last part, both in lower case.
pub fn parts(name: &ObjectName) -> (String, String) {
    let idents = name.0.iter().rev().filter_map(|part| part.as_ident());
    let mut names = idents.map(|ident| ident.value.to_lowercase());
    let last = names.next().unwrap_or_default();
    (names.next().unwrap_or_default(), last)
}

/// Returns the name that Postgres gives a result column: that of the function or column in it.
pub fn last_name(term: &Expr) -> Option<Ident> {
    match term {
        Expr::Identifier(name) => Some(name.clone()),
        Expr::CompoundIdentifier(names) => names.last().cloned(),
        Expr::Function(call) => Some(Ident::with_quote('"', parts(&call.name).1)),
        Expr::Cast { expr, .. } | Expr::Nested(expr) => last_name(expr),
        _ => None,
    }
}
