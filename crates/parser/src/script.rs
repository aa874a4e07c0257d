//! A script, and the statements in it.

use std::sync::{Arc, Mutex};

use sqlparser::ast::{LimitClause, Query};
use sqlparser::tokenizer::{Span, Token, TokenWithSpan};
use thence_error::{Error, ErrorKind, Result, query_error};
use thence_store::Object;

use crate::tokens::{parser, syntax_error, tokenize, word};
use crate::{
    Command, Control, Parameters, Point, Text, in_sql_words, marks, parameters, size, statement,
    tables, terms,
};

/// A sequence of statements, all of which have parsed.
pub struct Script {
    pub statements: Vec<Statement>,
}

/// One parsed statement, with the script's text for quoting in errors.
pub struct Statement {
    pub command: Command,
    pub text: Arc<Text>,
    /// The span of the first word, if the script has other statements to tell this one from.
    span: Option<Span>,
    /// The statement's tokens, with bare words in lower case.
    pub words: Arc<[String]>,
    extent: Span,
    /// Any limit that was added to what the user wrote.
    limit: Option<u64>,
    /// The plan that the engine has prepared for the statement's next run.
    pub prepared: Mutex<Option<Box<dyn std::any::Any + Send>>>,
}

impl Statement {
    /// Whether the statement has a result to print.
    pub fn gives_rows(&self) -> bool {
        matches!(self.command, Command::Query(_) | Command::Describe(_))
    }

    /// Whether the statement prints, copies or stores the rows of a query.
    pub fn has_query(&self) -> bool {
        self.query().is_some()
    }

    /// Returns the statement limited to its first `rows` rows, or `None` if it is not a plain
    /// query.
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
            limit: Some(self.limit.map_or(rows, |limit| limit.min(rows))),
        })
    }

    /// Whether the statement only creates, drops or sets something that can be private to a
    /// session: a view, a source, a function or a setting.
    pub fn defines(&self) -> bool {
        use Command::{CreateFunction, CreateSource, CreateView, Set};
        let is_own = |object| matches!(object, Object::View | Object::Source | Object::Function);
        matches!(
            self.command,
            CreateView { .. } | CreateSource { .. } | CreateFunction { .. } | Set(..)
        ) || matches!(self.command, Command::Drop { object, .. } if is_own(object))
    }

    /// Whether the statement creates a table or an index only if that is absent, and so may begin a
    /// script that is run again.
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

    /// Whether the statement changes a table, or the list of tables.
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

    /// Returns the transaction control, if the statement is `BEGIN`, `COMMIT` or the like.
    pub fn control(&self) -> Option<&Control> {
        if let Command::Control(control) = &self.command { Some(control) } else { None }
    }

    /// Whether the statement's result is a plan.
    pub fn explains(&self) -> bool {
        matches!(self.command, Command::Explain { .. })
    }

    /// Returns the words of a pipeline's `INSERT`, or all the words of any other statement.
    pub fn job_words(&self) -> Arc<[String]> {
        let start = self
            .words
            .windows(2)
            .position(|pair| pair == ["as", "insert"])
            .filter(|_| matches!(self.command, Command::CreatePipeline { .. }));
        start.map_or(self.words.clone(), |index| self.words[index + 1..].into())
    }

    /// Returns a pipeline's identity, which is its name and its `INSERT`. `None` for any other
    /// statement.
    pub fn pipeline(&self) -> Option<String> {
        let Command::CreatePipeline { name, .. } = &self.command else { return None };
        Some(format!(
            "{}: {}",
            thence_files::input::fold_name(&name.value),
            self.job_words().join(" ")
        ))
    }

    pub fn is_temporary(&self) -> bool {
        let mut words =
            self.words.iter().filter(|word| !["create", "or", "replace"].contains(&word.as_str()));
        words.next().is_some_and(|word| word.starts_with("temp"))
    }

    /// Returns the statement's text, with the values of any parameters filled in.
    pub fn sql(&self) -> String {
        let text = self.text.spell(self.extent);
        self.limit.map_or(text.clone(), |limit| format!("SELECT * FROM ({text}) LIMIT {limit}"))
    }

    /// Whether the statement appends to a table, so that a stream can run it.
    pub fn appends(&self) -> bool {
        self.insert().is_some_and(|insert| !insert.overwrites)
    }

    pub fn insert(&self) -> Option<&tables::Insert> {
        match &self.command {
            Command::Insert(insert) | Command::CreatePipeline { insert, .. } => Some(insert),
            _ => None,
        }
    }

    /// Returns any query that the statement runs, explains or defines a view as.
    pub fn planned(&self) -> Option<&Query> {
        match &self.command {
            Command::Explain { query, .. } | Command::CreateView { query, .. } => Some(query),
            _ => self.query(),
        }
    }

    pub fn query(&self) -> Option<&Query> {
        match &self.command {
            Command::Query(query) | Command::Copy { query, .. } => Some(query),
            Command::Table { action: tables::Action::Create { query, .. }, .. } => query.as_deref(),
            _ => self.insert().map(|insert| &*insert.query),
        }
    }

    /// Returns the script's name, and the line where the statement begins if it is one of several.
    pub fn label(&self) -> String {
        let line = self.span.map_or(String::new(), |span| format!(", line {}", span.start.line));
        format!("{}{line}", self.text.name)
    }

    /// Rewords an error in SQL's terms, and adds the line that it points at.
    pub fn explain(&self, error: Error) -> Error {
        let error = error.spelled(in_sql_words);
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

    /// Fails if the script would end inside a transaction, whose writes would be lost with its
    /// session.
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

    pub fn of(mut text: Text, values: &Parameters) -> Result<Self> {
        let tokens = tokenize(&text.text)
            .and_then(|tokens| parameters::substitute(tokens, values, &mut text.values));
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

fn command_of(tokens: &[TokenWithSpan]) -> Result<Command> {
    size::check(tokens)?;
    let mut parser = parser(marks::rewrite(tokens.to_vec())?);
    let command = statement::parse(&mut parser).and_then(|command| match parser.peek_token() {
        end if end.token == Token::EOF => Ok(command),
        other => parser.expected("the end of the statement", other),
    });
    command.map_err(|error| syntax_error(error, tokens))
}
