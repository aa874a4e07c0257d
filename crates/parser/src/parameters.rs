//! Values for `$name`, `$1` and `?`. Each becomes tokens and never text, so none can change the
//! query.

use std::collections::BTreeMap;

use sqlparser::tokenizer::{Token, TokenWithSpan};
use thence_error::{ErrorCode, Result, query_error};

use crate::Point;
use crate::marks::{says, says_any};
use crate::tokens::tokenize;

#[derive(Clone, Debug)]
pub enum Parameter {
    Null,
    /// The null of the type that has this name.
    NullOf(String),
    Boolean(bool),
    Whole(i64),
    Text(String),
    /// The name of a type, and text to cast to it.
    Cast(String, String),
    Bytes(Vec<u8>),
    List(Vec<Parameter>),
}

/// Parameter values by name. Those given by position are named `1`, `2` and so on.
pub type Parameters = BTreeMap<String, Parameter>;

/// Tokenizes SQL that this module wrote.
fn ours(text: &str) -> Vec<Token> {
    tokenize(text).unwrap_or_default().into_iter().map(|token| token.token).collect()
}

impl Parameter {
    /// The `(precision, scale)` of a decimal, or of a list of them.
    fn digits(&self) -> Option<&str> {
        match self {
            Self::Cast(data_type, _) => {
                data_type.strip_prefix("DECIMAL").filter(|rest| !rest.is_empty())
            }
            Self::List(items) => {
                let mut precisions = items.iter().filter_map(Self::digits);
                precisions.next().filter(|first| precisions.all(|other| other == *first))
            }
            _ => None,
        }
    }

    fn tokens(&self, follows_in: bool) -> Vec<Token> {
        let text = |text: &String| vec![Token::SingleQuotedString(text.clone())];
        match self {
            Self::Null => ours("NULL"),
            Self::NullOf(data_type) => ours(&format!("CAST(NULL AS {data_type})")),
            Self::Boolean(value) => ours(&value.to_string()),
            Self::Whole(value @ 0..) => ours(&value.to_string()),
            Self::Whole(value) => Self::Cast("BIGINT".into(), value.to_string()).tokens(false),
            Self::Text(value) => text(value),
            Self::Cast(data_type, value) => {
                [ours("CAST("), text(value), ours(&format!("AS {data_type})"))].concat()
            }
            Self::Bytes(bytes) => vec![Token::HexStringLiteral(
                bytes.iter().map(|byte| format!("{byte:02x}")).collect(),
            )],
            Self::List(items) if items.is_empty() && follows_in => {
                ours("(SELECT NULL WHERE false)")
            }
            Self::List(items) => {
                let items: Vec<Vec<Token>> = items.iter().map(|item| item.tokens(false)).collect();
                let [open, close] = if follows_in { ["(", ")"] } else { ["[", "]"] }.map(ours);
                [open, items.join(&Token::Comma), close].concat()
            }
        }
    }
}

/// Spells a token as SQL, for a definition that is stored as text.
fn spelled(token: &Token) -> String {
    match token {
        Token::SingleQuotedString(text) => format!(" '{}' ", text.replace('\'', "''")),
        other => format!(" {other} "),
    }
}

/// Whether the tokens begin with the end of a cast to a decimal that gives no precision.
fn is_bare_decimal_cast(tokens: &[TokenWithSpan]) -> bool {
    let [cast, named @ ..] = tokens else { return false };
    (cast.token == Token::DoubleColon
        || says(tokens, "AS")
            && named
                .get(1)
                .is_some_and(|next| matches!(next.token, Token::RParen | Token::LBracket)))
        && says_any(named, &["NUMERIC", "DECIMAL"])
        && !says(&named[1..], "(")
}

/// Replaces each placeholder with its value's tokens, and adds its span and its value as SQL to
/// `values`.
pub(super) fn substitute(
    tokens: Vec<TokenWithSpan>,
    parameters: &Parameters,
    values: &mut Vec<(sqlparser::tokenizer::Span, String)>,
) -> Result<Vec<TokenWithSpan>> {
    let mut filled = Vec::<TokenWithSpan>::with_capacity(tokens.len());
    let mut unnamed = 0;
    let mut rest = tokens.into_iter();
    while let Some(token) = rest.next() {
        let Token::Placeholder(written) = &token.token else {
            filled.push(token);
            continue;
        };
        unnamed += usize::from(written == "?");
        let name = if written == "?" { unnamed.to_string() } else { written[1..].to_owned() };
        let missing = || {
            query_error(format!("there is no value for {written}"))
                .coded(ErrorCode::UndefinedObject)
                .help("pass one in params, or write it in the query")
        };
        let value = parameters.get(&name).ok_or_else(missing).point(token.span)?;
        let follows_in = says(&filled[filled.len().saturating_sub(1)..], "IN");
        let tokens = value.tokens(follows_in);
        values.push((token.span, tokens.iter().map(spelled).collect()));
        filled.extend(tokens.into_iter().map(|part| TokenWithSpan::new(part, token.span)));
        // Drivers write `$1::NUMERIC` to say that it is a decimal, and not to round it to three
        // places.
        if let Some(digits) = value.digits()
            && is_bare_decimal_cast(rest.as_slice())
        {
            filled.extend(rest.by_ref().take(2));
            let span = filled[filled.len() - 1].span;
            values.push((span, format!(" DECIMAL{digits} ")));
            filled.extend(ours(digits).into_iter().map(|part| TokenWithSpan::new(part, span)));
        }
    }
    if unnamed > 0 && parameters.contains_key(&(unnamed + 1).to_string()) {
        return Err(query_error(format!(
            "there are more values than the {unnamed} that the query asks for"
        ))
        .help("give one for each ?"));
    }
    Ok(filled)
}
