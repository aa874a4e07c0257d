//! Helpers that build and inspect small pieces of syntax tree.

use sqlparser::ast::{
    CastKind, DataType, Expr, Ident, ObjectName, Query, Select, SelectItem, SetExpr, TableAlias,
    TableFactor, TableWithJoins, Value,
};
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Span, Token};
use thence_error::ErrorCode;
use thence_files::input::fold_name;

pub use crate::calls::{argument, as_call, call, plain};
use crate::tokens::{parser, tokenize};

const OURS: &str = "our own SQL parses";

/// Returns a parser for text that we wrote ourselves. Its spans are empty, as it is not in the
/// user's query.
fn unplaced(text: &str) -> Parser<'static> {
    let mut tokens = tokenize(text).expect(OURS);
    tokens.iter_mut().for_each(|token| token.span = Span::empty());
    parser(tokens)
}

pub fn expr(text: &str) -> Expr {
    unplaced(text).parse_expr().expect(OURS)
}

pub fn whole_query(text: &str) -> Box<Query> {
    unplaced(text).parse_query().expect(OURS)
}

/// Parses an expression that a table's definition holds as text.
pub fn stored(text: &str) -> thence_error::Result<Expr> {
    let mut tokens = crate::marks::rewrite(tokenize(text)?)?;
    crate::size::check(&tokens)?;
    tokens.iter_mut().for_each(|token| token.span = Span::empty());
    let mut parser = parser(tokens);
    let expr = parser.parse_expr().ok().filter(|_| parser.peek_token().token == Token::EOF);
    expr.ok_or_else(|| {
        thence_error::query_error(format!("cannot read {text} as an expression"))
            .coded(ErrorCode::Syntax)
            .help("write it as it would stand after WHERE")
    })
}

/// Parses a list such as follows `SELECT`, into each expression and its alias. Returns `None` if the
/// text is anything else.
pub fn select_items(text: &str) -> Option<Vec<(Expr, Option<Ident>)>> {
    let tokens = crate::marks::rewrite(tokenize(text).ok()?).ok()?;
    crate::size::check(&tokens).ok()?;
    let mut parser = parser(tokens);
    let items =
        parser.parse_projection().ok().filter(|_| parser.peek_token().token == Token::EOF)?;
    let item = |item| match item {
        SelectItem::UnnamedExpr(expr) => Some((expr, None)),
        SelectItem::ExprWithAlias { expr, alias } => Some((expr, Some(alias))),
        _ => None,
    };
    items.into_iter().map(item).collect()
}

/// Returns a [stored] expression with `to` in place of each use of a column.
pub fn with_column_renamed(text: &str, column: &str, to: &str) -> thence_error::Result<String> {
    let mut expr = stored(text)?;
    let mut is_used = false;
    _ = sqlparser::ast::visit_expressions_mut(&mut expr, |term| {
        let name = match term {
            Expr::Identifier(name) => Some(name),
            Expr::CompoundIdentifier(path) => path.first_mut(),
            _ => None,
        };
        if let Some(name) = name.filter(|name| fold_name(&name.value) == fold_name(column)) {
            *name = Ident::with_quote('"', to);
            is_used = true;
        }
        std::ops::ControlFlow::<()>::Continue(())
    });
    Ok(if is_used { expr.to_string() } else { text.to_owned() })
}

/// Returns the case-folded names of the functions that some SQL calls.
pub fn called(text: &str) -> Vec<String> {
    let tokens = tokenize(text).unwrap_or_default();
    let name = |pair: &[sqlparser::tokenizer::TokenWithSpan]| match (&pair[0].token, &pair[1].token)
    {
        (Token::Word(word), Token::LParen) => Some(fold_name(&word.value)),
        _ => None,
    };
    tokens.windows(2).filter_map(name).collect()
}

pub fn data_type(text: &str) -> Option<DataType> {
    let mut parser = parser(tokenize(text).ok()?);
    parser.parse_data_type().ok().filter(|_| parser.peek_token().token == Token::EOF)
}

pub fn null() -> Expr {
    Expr::value(Value::Null)
}

/// Takes an expression, and leaves `NULL` in its place.
pub fn take(expr: &mut Expr) -> Expr {
    std::mem::replace(expr, null())
}

pub fn cast(expr: Expr, data_type: DataType) -> Expr {
    Expr::Cast { kind: CastKind::Cast, expr: Box::new(expr), data_type, array: false, format: None }
}

pub fn table(name: Ident) -> TableFactor {
    let mut table = unplaced("t").parse_table_factor().expect(OURS);
    if let TableFactor::Table { name: table_name, .. } = &mut table {
        *table_name = ObjectName::from(vec![name]);
    }
    table
}

pub fn derived(query: Query, alias: Option<Ident>) -> TableFactor {
    let alias =
        alias.map(|name| TableAlias { explicit: true, name, columns: Vec::new(), at: None });
    TableFactor::Derived { lateral: false, subquery: Box::new(query), alias, sample: None }
}

pub fn query(body: SetExpr) -> Query {
    Query { body: Box::new(body), ..*unplaced("SELECT 1").parse_query().expect(OURS) }
}

/// `SELECT *`, with no `FROM` yet.
pub fn star() -> Select {
    unplaced("SELECT *").parse_select().expect(OURS)
}

/// `SELECT * FROM relation`.
pub fn all_of(relation: TableFactor) -> SetExpr {
    SetExpr::Select(Box::new(Select {
        from: vec![TableWithJoins { relation, joins: Vec::new() }],
        ..star()
    }))
}
