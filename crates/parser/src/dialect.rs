//! Our sqlparser dialect: the generic one, adjusted towards DuckDB's grammar.

use std::any::TypeId;

use sqlparser::ast::{
    Array, Expr, Ident, LambdaFunction, LambdaFunctionParameter, LambdaSyntax, ObjectName,
    OneOrManyWithParens, UnaryOperator,
};
use sqlparser::dialect::{Dialect, GenericDialect, Precedence};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

use crate::calls::call;

#[derive(Debug)]
pub struct Thence;

macro_rules! yes {
    ($($feature:ident)*) => {
        $(fn $feature(&self) -> bool { true })*
    };
}

/// Returns the test that the next word stands for, if that is `ISNULL` or `NOTNULL`.
fn null_test(parser: &Parser) -> Option<fn(Box<Expr>) -> Expr> {
    let Token::Word(word) = &parser.peek_token_ref().token else { return None };
    let is = |keyword| word.quote_style.is_none() && word.value.eq_ignore_ascii_case(keyword);
    match () {
        () if is("ISNULL") => Some(Expr::IsNull),
        () if is("NOTNULL") => Some(Expr::IsNotNull),
        _ => None,
    }
}

fn list_items(parser: &mut Parser) -> Result<Vec<Expr>, ParserError> {
    parser.expect_token(&Token::LBracket)?;
    let items = parser.parse_comma_separated(Parser::parse_expr)?;
    parser.expect_token(&Token::RBracket).map(|_| items)
}

/// Returns the call `function(list, variable -> body)`.
fn over_items(function: &str, list: Expr, variable: &Ident, body: Expr) -> Expr {
    let parameter = LambdaFunctionParameter { name: variable.clone(), data_type: None };
    let lambda = LambdaFunction {
        params: OneOrManyWithParens::One(parameter),
        body: Expr::Nested(body.into()).into(),
        syntax: LambdaSyntax::Arrow,
    };
    call(Ident::with_span(variable.span, function), [list, Expr::Lambda(lambda)])
}

/// Parses what follows the `[` of a list, or of a comprehension: `[item FOR x IN list IF test]`.
fn list_or_comprehension(parser: &mut Parser) -> Result<Expr, ParserError> {
    let mut elem = Vec::new();
    while parser.peek_token_ref().token != Token::RBracket {
        elem.push(parser.parse_expr()?);
        if !parser.consume_token(&Token::Comma) {
            break;
        }
    }
    let expr = if elem.len() == 1 && parser.parse_keyword(Keyword::FOR) {
        let variable = parser.parse_identifier()?;
        parser.expect_keyword(Keyword::IN)?;
        let mut list = parser.parse_expr()?;
        if parser.parse_keyword(Keyword::IF) {
            list = over_items("list_filter", list, &variable, parser.parse_expr()?);
        }
        over_items("list_transform", list, &variable, elem.remove(0))
    } else {
        Expr::Array(Array { elem, named: false })
    };
    parser.expect_token(&Token::RBracket).map(|_| expr)
}

impl Dialect for Thence {
    fn dialect(&self) -> TypeId {
        TypeId::of::<GenericDialect>()
    }

    fn is_identifier_start(&self, c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c.is_alphanumeric() || c == '_' || c == '$'
    }

    /// `^` is a power, which binds tighter than `*`, and `||` is looser than `+`.
    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        use Token::{Arrow, CaretAt, HashArrow, LongArrow, StringConcat};
        match parser.peek_token_ref().token {
            Token::Caret => Some(Ok(42)),
            StringConcat | Arrow | LongArrow | HashArrow | CaretAt => Some(Ok(25)),
            _ if null_test(parser).is_some() => Some(Ok(self.prec_value(Precedence::Is))),
            _ => None,
        }
    }

    /// Parses a list, a chained call, and a minus sign, which binds tighter than `^`, so that
    /// `-2 ^ 2` is 4.
    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        if parser.consume_token(&Token::LBracket) {
            return Some(list_or_comprehension(parser));
        }
        // After a dot, `trim`, `floor` and the like have no grammar of their own.
        if parser.get_current_token().token == Token::Period
            && let [Token::Word(name), Token::LParen] = parser.peek_tokens()
        {
            let name = name.into_ident(parser.next_token().span);
            return Some(parser.parse_function(ObjectName::from(vec![name])));
        }
        let negative = |expr: Expr| Expr::UnaryOp { op: UnaryOperator::Minus, expr: expr.into() };
        parser.consume_token(&Token::Minus).then(|| parser.parse_subexpr(45).map(negative))
    }

    /// Parses `ISNULL`, `NOTNULL`, `IN [a, b]` and `IS DISTINCT FROM`. sqlparser would take all of `b AND c` as the operand in `a IS DISTINCT FROM b AND c`.
    fn parse_infix(
        &self,
        parser: &mut Parser,
        left: &Expr,
        precedence: u8,
    ) -> Option<Result<Expr, ParserError>> {
        use Keyword::{DISTINCT, FROM, IN, IS, NOT};
        if let Some(test) = null_test(parser) {
            parser.advance_token();
            return Some(Ok(test(left.clone().into())));
        }
        let negated = parser.peek_keyword(NOT);
        if parser.peek_nth_token_ref(1 + usize::from(negated)).token == Token::LBracket
            && parser.parse_keywords(if negated { &[NOT, IN] } else { &[IN] })
        {
            let expr = left.clone().into();
            return Some(list_items(parser).map(|list| Expr::InList { expr, list, negated }));
        }
        let test = if parser.parse_keywords(&[IS, DISTINCT, FROM]) {
            Expr::IsDistinctFrom
        } else if parser.parse_keywords(&[IS, NOT, DISTINCT, FROM]) {
            Expr::IsNotDistinctFrom
        } else {
            return None;
        };
        Some(parser.parse_subexpr(precedence).map(|right| test(left.clone().into(), right.into())))
    }

    yes! {
        allow_extract_single_quotes
        support_map_literal_syntax
        supports_bitwise_shift_operators
        supports_array_typedef_with_brackets
        supports_comma_separated_trim
        supports_dictionary_syntax
        supports_filter_during_aggregation
        supports_from_first_select
        supports_group_by_expr
        supports_lambda_functions
        supports_left_associative_joins_without_parens
        supports_named_fn_args_with_assignment_operator
        supports_nested_comments
        supports_numeric_literal_underscores
        supports_order_by_all
        supports_parens_around_table_factor
        supports_projection_trailing_commas
        supports_select_wildcard_except
        supports_select_wildcard_exclude
        supports_select_wildcard_rename
        supports_select_wildcard_replace
        supports_string_escape_constant
        supports_window_clause_named_window_reference
        supports_window_function_null_treatment_arg
    }
}
