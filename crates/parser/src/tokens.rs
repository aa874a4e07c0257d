//! Text as tokens, and sqlparser's errors as ours.

use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Tokenizer};
use thence_error::{Error, ErrorCode, Result, query_error};

use crate::Point;
use crate::dialect::Thence;
use crate::limits::{NESTING, too_deep};

/// Whether what has been typed so far ends a statement.
pub fn is_complete(text: &str) -> bool {
    match tokenize(text) {
        Ok(tokens) => tokens.last().is_none_or(|last| last.token == Token::SemiColon),
        Err(error) => error.code != Some(ErrorCode::Unterminated),
    }
}

pub(super) fn tokenize(text: &str) -> Result<Vec<TokenWithSpan>> {
    let tokens = Tokenizer::new(&Thence, text).tokenize_with_location();
    let mut tokens = tokens.map_err(|error| {
        // sqlparser has one type for all of these, so its fixed openings tell them apart.
        let openings = ["Unterminated", "Unexpected EOF", "Expected close", "Expected nested"];
        let is_open = openings.iter().any(|opening| error.message.starts_with(opening));
        let code = if is_open { ErrorCode::Unterminated } else { ErrorCode::Syntax };
        query_error(error.message).coded(code).point(at(error.location))
    })?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    Ok(tokens)
}

pub(super) fn word(token: &TokenWithSpan) -> String {
    match &token.token {
        Token::Word(word) if word.quote_style.is_none() => word.value.to_lowercase(),
        other => other.to_string(),
    }
}

pub(super) fn at(start: Location) -> Span {
    Span::new(start, Location::new(start.line, start.column + 1))
}

pub(super) fn parser(tokens: Vec<TokenWithSpan>) -> Parser<'static> {
    Parser::new(&Thence).with_recursion_limit(4 * NESTING).with_tokens_with_locations(tokens)
}

/// Converts a parser's error to ours. sqlparser gives the location only in the text of its message.
pub(super) fn syntax_error(error: ParserError, tokens: &[TokenWithSpan]) -> Error {
    let (ParserError::ParserError(text) | ParserError::TokenizerError(text)) = error else {
        return too_deep().point(tokens[0].span);
    };
    let (message, location) = text.rsplit_once(" at Line: ").unwrap_or((&text, ""));
    let is_there = |token: &&TokenWithSpan| {
        location == format!("{}, Column: {}", token.span.start.line, token.span.start.column)
    };
    let message = match message
        .strip_prefix("Expected: ")
        .and_then(|rest| rest.split_once(", found: "))
    {
        Some((wanted, "EOF")) => format!("expected {wanted}, but the statement ends"),
        Some((wanted, found)) => format!("expected {wanted}, but found {found}"),
        None if message.starts_with("Could not parse") => {
            "this is not a whole number in range".to_owned()
        }
        None if message.starts_with("No infix parser") => "there is no such operator".to_owned(),
        None => message.replacen("Expected: ", "expected ", 1),
    };
    let end = at(tokens[tokens.len() - 1].span.end);
    let span = tokens.iter().find(is_there).map_or(end, |token| token.span);
    query_error(message).coded(ErrorCode::Syntax).point(span)
}

/// Whether the tokens begin with these bare words.
pub(super) fn says(tokens: &[TokenWithSpan], words: &str) -> bool {
    words.split(' ').enumerate().all(|(index, word)| match tokens.get(index).map(|t| &t.token) {
        Some(Token::Word(found)) => {
            found.quote_style.is_none() && found.value.eq_ignore_ascii_case(word)
        }
        Some(Token::LParen) => word == "(",
        _ => false,
    })
}

pub(super) fn says_any(tokens: &[TokenWithSpan], choices: &[&str]) -> bool {
    choices.iter().any(|words| says(tokens, words))
}
