//! From text to statements.

mod control;
mod dialect;
pub mod marks;
mod parameters;
mod pieces;
mod quote;
mod size;
mod statement;
pub mod tables;
pub mod terms;

use std::sync::{Arc, Mutex};

use sqlparser::ast::{LimitClause, Query};
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Tokenizer};
use thence_files::{Error, ErrorKind, Result};

use thence_store::Object;

pub use self::control::{Access, Control};
use self::dialect::Thence;
pub use self::parameters::{Parameter, Parameters};
pub use self::pieces::{StatementText, pieces};
pub use self::quote::{Quote, Text};
pub use self::statement::{Body, Command, Function, Options};
use crate::error::{Point, in_sql_words, query_error, tidy};
use crate::limits::{NESTING, too_deep};

/// Some statements, all of which have parsed.
pub struct Script {
    pub statements: Vec<Statement>,
}

pub struct Statement {
    pub(crate) command: Command,
    pub(crate) text: Arc<Text>,
    /// Its first word, if there are other statements to tell it from.
    span: Option<Span>,
    /// Its tokens, with bare words in lower case.
    pub(crate) words: Arc<[String]>,
    extent: Span,
    /// Any limit that was added to what the user wrote.
    limit: Option<u64>,
    /// See [`crate::Planner::prepare`].
    pub(crate) prepared: Mutex<Option<crate::planner::Prepared>>,
}

impl Statement {
    /// Whether it has a result to print.
    pub fn gives_rows(&self) -> bool {
        matches!(self.command, Command::Query(_) | Command::Describe(_))
    }

    /// Whether it prints, copies or stores the rows of a query.
    pub fn has_query(&self) -> bool {
        self.query().is_some()
    }

    /// The first rows of its query, if it prints one.
    pub fn limited(&self, rows: u64) -> Option<Self> {
        let Command::Query(query) = &self.command else { return None };
        let mut first = terms::query(terms::all_of(terms::derived((**query).clone(), None)));
        let limit = Some(terms::expr(&rows.min(i64::MAX as u64).to_string()));
        first.limit_clause =
            Some(LimitClause::LimitOffset { limit, offset: None, limit_by: Vec::new() });
        Some(Self {
            command: Command::Query(first.into()),
            text: self.text.clone(),
            span: self.span,
            words: self.words.clone(),
            extent: self.extent,
            prepared: Mutex::default(),
            limit: Some(self.limit.map_or(rows, |own| own.min(rows))),
        })
    }

    /// Whether it only creates, drops or sets something that a session can have for its own.
    pub fn defines(&self) -> bool {
        use Command::{CreateFunction, CreateSource, CreateView, Set};
        let is_own = |object| matches!(object, Object::View | Object::Source | Object::Function);
        matches!(
            self.command,
            CreateView { .. } | CreateSource { .. } | CreateFunction { .. } | Set(..)
        ) || matches!(self.command, Command::Drop { object, .. } if is_own(object))
    }

    /// Whether it makes a table or an index only if that is not there, and so may begin a script that is run again.
    pub fn is_idempotent(&self) -> bool {
        use tables::Action::{Create, CreateIndex};
        matches!(
            self.command,
            Command::Table {
                action: Create { replace: Some(false), query: None, .. }
                    | CreateIndex { if_absent: true, .. },
                ..
            }
        )
    }

    /// Whether it changes a table, or the list of them.
    pub fn changes_tables(&self) -> bool {
        !self.defines()
            && !matches!(
                self.command,
                Command::Query(_)
                    | Command::Copy { .. }
                    | Command::Describe(_)
                    | Command::Explain { .. }
                    | Command::Control(_)
            )
    }

    /// What it does to a transaction, if it is `BEGIN`, `COMMIT` or one of their kin.
    pub fn control(&self) -> Option<&Control> {
        if let Command::Control(control) = &self.command { Some(control) } else { None }
    }

    /// Whether, in a session with this catalog, it leaves all that other sessions see as it is.
    pub fn only_reads(&self, catalog: &crate::Catalog) -> bool {
        match &self.command {
            Command::Copy { .. } => false,
            Command::Set(..) => true,
            Command::Drop { object, name, .. } => {
                catalog.clone().remove(*object, &thence_files::input::fold_name(&name.value))
            }
            _ => !self.changes_tables() && (!self.defines() || self.is_temporary()),
        }
    }

    /// Whether its result is a plan.
    pub fn explains(&self) -> bool {
        matches!(self.command, Command::Explain { .. })
    }

    /// The words of a pipeline's `INSERT`, or all.
    pub(crate) fn job_words(&self) -> Arc<[String]> {
        let start = self
            .words
            .windows(2)
            .position(|own| own == ["as", "insert"])
            .filter(|_| matches!(self.command, Command::CreatePipeline { .. }));
        start.map_or(self.words.clone(), |own| self.words[own + 1..].into())
    }

    /// A pipeline's name and its `INSERT`, which tell it from all others.
    pub fn pipeline(&self) -> Option<String> {
        let Command::CreatePipeline { name, .. } = &self.command else { return None };
        Some(format!(
            "{}: {}",
            thence_files::input::fold_name(&name.value),
            self.job_words().join(" ")
        ))
    }

    pub(crate) fn is_temporary(&self) -> bool {
        let mut words =
            self.words.iter().filter(|own| !["create", "or", "replace"].contains(&own.as_str()));
        words.next().is_some_and(|own| own.starts_with("temp"))
    }

    /// Its text, with the values of any parameters.
    pub fn sql(&self) -> String {
        let text = self.text.spell(self.extent);
        self.limit.map_or(text.clone(), |own| format!("SELECT * FROM ({text}) LIMIT {own}"))
    }

    /// Whether a stream can run it into a table.
    pub fn appends(&self) -> bool {
        self.insert().is_some_and(|own| !own.overwrites)
    }

    pub(crate) fn insert(&self) -> Option<&tables::Insert> {
        match &self.command {
            Command::Insert(insert) | Command::CreatePipeline { insert, .. } => Some(insert),
            _ => None,
        }
    }

    /// Any query that it runs, explains or names.
    pub(crate) fn planned(&self) -> Option<&Query> {
        match &self.command {
            Command::Explain { query, .. } | Command::CreateView { query, .. } => Some(query),
            _ => self.query(),
        }
    }

    pub(crate) fn query(&self) -> Option<&Query> {
        match &self.command {
            Command::Query(query) | Command::Copy { query, .. } => Some(query),
            Command::Table { action: tables::Action::Create { query, .. }, .. } => query.as_deref(),
            _ => self.insert().map(|own| &*own.query),
        }
    }

    /// The script's name, and the line where the statement begins if it is one of several.
    pub fn label(&self) -> String {
        let line = self.span.map_or(String::new(), |span| format!(", line {}", span.start.line));
        format!("{}{line}", self.text.name)
    }

    /// An error in the words of SQL, with the line that it points at.
    pub fn explain(&self, mut error: Error) -> Error {
        error.help = error.help.map(|help| in_sql_words(&help));
        if error.kind == ErrorKind::Query {
            error.message = tidy(&error.message);
        }
        let is_in_query = matches!(error.kind, ErrorKind::Query | ErrorKind::Limit);
        self.text.quote(self.span.filter(|_| is_in_query).into_iter().fold(error, Error::point))
    }
}

impl Script {
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        Self::with_parameters(name, text, &Parameters::new())
    }

    pub fn with_parameters(name: &str, text: &str, values: &Parameters) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        Self::of(Text { name: name.to_owned(), text, ..Text::default() }, values)
    }

    /// Fails if it would end inside a transaction, whose writes would be lost with its session.
    pub fn check_ends_transactions(&self) -> Result<()> {
        let is_edge = |statement: &&Statement| {
            matches!(
                statement.control(),
                Some(Control::Begin(_) | Control::Commit | Control::Rollback)
            )
        };
        match self.statements.iter().rfind(is_edge) {
            Some(last) if matches!(last.control(), Some(Control::Begin(_))) => Err(last.explain(
                query_error("this transaction has no end, so nothing was run")
                    .help("end it with COMMIT or ROLLBACK, in the same script"),
            )),
            _ => Ok(()),
        }
    }

    pub(crate) fn of(mut text: Text, values: &Parameters) -> Result<Self> {
        let tokens = tokenize(&text.text)
            .and_then(|own| parameters::substitute(own, values, &mut text.values));
        let text = Arc::new(text);
        let parse = || {
            let tokens = tokens?;
            let statements = tokens.split(|token| token.token == Token::SemiColon);
            let statements: Vec<_> = statements.filter(|tokens| !tokens.is_empty()).collect();
            let statement = |tokens: &&[TokenWithSpan]| {
                let span = (statements.len() > 1).then_some(tokens[0].span);
                let words: Arc<[String]> = tokens.iter().map(word).collect();
                let control = Control::parse(&words).point(tokens[0].span)?;
                Ok(Statement {
                    command: control.map_or_else(
                        || command_of(tokens),
                        |control| Ok(Command::Control(control)),
                    )?,
                    text: text.clone(),
                    span,
                    words,
                    extent: tokens[0].span.union(&tokens[tokens.len() - 1].span),
                    limit: None,
                    prepared: Mutex::default(),
                })
            };
            statements.iter().map(statement).collect::<Result<_>>()
        };
        Ok(Self { statements: parse().map_err(|error| text.quote(error))? })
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
    let mut tokens =
        tokens.map_err(|error| query_error(error.message).point(at(error.location)))?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    Ok(tokens)
}

fn word(token: &TokenWithSpan) -> String {
    match &token.token {
        Token::Word(own) if own.quote_style.is_none() => own.value.to_lowercase(),
        other => other.to_string(),
    }
}

fn at(start: Location) -> Span {
    Span::new(start, Location::new(start.line, start.column + 1))
}

fn parser(tokens: Vec<TokenWithSpan>) -> Parser<'static> {
    Parser::new(&Thence).with_recursion_limit(4 * NESTING).with_tokens_with_locations(tokens)
}

fn command_of(tokens: &[TokenWithSpan]) -> Result<Command> {
    size::check(tokens)?;
    let mut parser = parser(marks::rewrite(tokens.to_vec())?);
    let command = statement::parse(&mut parser).and_then(|command| match parser.peek_token() {
        end if end.token == Token::EOF => Ok(command),
        other => parser.expected("the end of the statement", other),
    });
    command.map_err(|error| syntax_error(error, tokens))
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
    query_error(message.replace("found EOF", "the statement ends")).point(span)
}
