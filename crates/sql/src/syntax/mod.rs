//! From text to statements.

mod dialect;
pub mod marks;
mod statement;
pub mod terms;

use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Tokenizer};
use thence_files::{Error, ErrorKind, Position, Result};

use self::dialect::Thence;
pub use self::statement::{Body, Command, Function, Object};
use crate::error::{Point, wrong};
use crate::limits::{NESTING, TOKENS};

/// Some statements, all of which have parsed.
pub struct Script {
    /// The file that it came from, or what to call it.
    name: String,
    text: String,
    pub statements: Vec<Statement>,
}

pub struct Statement {
    pub(crate) command: Command,
    pub(crate) span: Span,
}

impl Statement {
    /// Whether it has a result to print.
    pub fn gives_rows(&self) -> bool {
        matches!(self.command, Command::Query(_) | Command::Describe(_))
    }
}

impl Script {
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let mut script = Self { name: name.to_owned(), text, statements: Vec::new() };
        let parse = || {
            let tokens = tokenize(&script.text)?;
            let statements = tokens.split(|token| token.token == Token::SemiColon);
            statements.filter(|tokens| !tokens.is_empty()).map(statement_of).collect::<Result<_>>()
        };
        script.statements = parse().map_err(|error| script.quote(error))?;
        Ok(script)
    }

    /// Adds the line that an error points at.
    pub(crate) fn quote(&self, mut error: Error) -> Error {
        let Some(excerpt) = &mut error.place.excerpt else { return error };
        let line = excerpt.line;
        excerpt.text = self.text.lines().nth(line as usize - 1).unwrap_or_default().to_owned();
        error.in_file(&self.name).at(Position::Line(line))
    }
}

/// Whether what has been typed so far ends a statement.
pub fn is_complete(text: &str) -> bool {
    match tokenize(text) {
        Ok(tokens) => tokens.last().is_none_or(|last| last.token == Token::SemiColon),
        Err(error) => !["Unterminated", "EOF"].iter().any(|open| error.message.contains(open)),
    }
}

fn tokenize(text: &str) -> Result<Vec<TokenWithSpan>> {
    let tokens = Tokenizer::new(&Thence, text).tokenize_with_location();
    let mut tokens = tokens.map_err(|error| wrong(error.message).point(at(error.location)))?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    Ok(tokens)
}

fn at(start: Location) -> Span {
    Span::new(start, Location::new(start.line, start.column + 1))
}

fn parser(tokens: Vec<TokenWithSpan>) -> Parser<'static> {
    Parser::new(&Thence).with_recursion_limit(4 * NESTING).with_tokens_with_locations(tokens)
}

fn too_deep() -> Error {
    Error::new(ErrorKind::Limit, format!("the query is nested more than {NESTING} levels deep"))
        .help("name some of its steps with WITH")
}

fn statement_of(tokens: &[TokenWithSpan]) -> Result<Statement> {
    let span = tokens[0].span;
    if tokens.len() > TOKENS {
        let error = Error::new(ErrorKind::Limit, format!("a statement has over {TOKENS} tokens"));
        return Err(error.help("put the values in a file, and read that").point(span));
    }
    if let Some((_, token)) = marks::depths(tokens).find(|(depth, _)| *depth > NESTING as isize) {
        return Err(too_deep().point(token.span));
    }
    let mut parser = parser(marks::rewrite(tokens.to_vec())?);
    let command = statement::parse(&mut parser).and_then(|command| match parser.peek_token() {
        end if end.token == Token::EOF => Ok(command),
        other => parser.expected("the end of the statement", other),
    });
    Ok(Statement { command: command.map_err(|error| syntax_error(error, tokens))?, span })
}

/// sqlparser gives the place only in the words of its message.
fn syntax_error(error: ParserError, tokens: &[TokenWithSpan]) -> Error {
    let (ParserError::ParserError(text) | ParserError::TokenizerError(text)) = error else {
        return too_deep().point(tokens[0].span);
    };
    let (message, place) = text.rsplit_once(" at Line: ").unwrap_or((&text, ""));
    let is_there = |token: &&TokenWithSpan| {
        place == format!("{}, Column: {}", token.span.start.line, token.span.start.column)
    };
    let message = message.replace("Expected: ", "expected ").replace(", found: ", ", but found ");
    let end = at(tokens[tokens.len() - 1].span.end);
    let span = tokens.iter().find(is_there).map_or(end, |token| token.span);
    wrong(message.replace("found EOF", "the statement ends")).point(span)
}
