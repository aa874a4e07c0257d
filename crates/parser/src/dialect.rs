//! Our sqlparser dialect: the generic one, adjusted towards DuckDB's grammar.

use std::any::TypeId;

use sqlparser::ast::{Expr, UnaryOperator};
use sqlparser::dialect::{Dialect, GenericDialect, Precedence};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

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

    /// A minus sign binds tighter than `^`, so `-2 ^ 2` is 4.
    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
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
