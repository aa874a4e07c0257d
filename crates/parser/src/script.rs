//! A script, and the statements in it.

use std::sync::Arc;

use sqlparser::ast::{LimitClause, Query};
use sqlparser::tokenizer::{Span, TokenWithSpan};
use thence_error::{Error, ErrorKind, Result, query_error};
use thence_store::Object;

use crate::control::Control;
use crate::errors::{Point, in_sql_words};
use crate::options::IfTaken;
use crate::outline::Outline;
use crate::parameters::Literal;
use crate::quote::ScriptText;
use crate::statement::Command;
use crate::tokens::says_any;
use crate::{tables, terms};

/// A sequence of statements, all of which have parsed.
pub struct Script {
    pub statements: Vec<Statement>,
}

/// One parsed statement, with the script's text for quoting in errors.
pub struct Statement {
    pub command: Command,
    pub text: Arc<ScriptText>,
    outline: Outline,
    /// The span of the first word.
    first: Span,
    extent: Span,
    /// Whether the script has other statements to tell this one from.
    has_siblings: bool,
    is_temporary: bool,
    /// Any limit that was added to what the user wrote.
    limit: Option<u64>,
    /// The command with placeholders for its parameters' literals, and those literals.
    placeholders: Option<(Arc<Command>, Vec<Literal>)>,
}

impl Statement {
    /// `tokens` are those that `command` was parsed from.
    pub(crate) fn new(
        command: Command,
        text: Arc<ScriptText>,
        outline: Outline,
        tokens: &[TokenWithSpan],
    ) -> Self {
        let temporary = [
            "CREATE TEMP",
            "SET VARIABLE",
            "RESET VARIABLE",
            "CREATE TEMPORARY",
            "CREATE OR REPLACE TEMP",
            "CREATE OR REPLACE TEMPORARY",
        ];
        Self {
            command,
            text,
            outline,
            first: tokens[0].span,
            extent: tokens[0].span.union(&tokens[tokens.len() - 1].span),
            has_siblings: false,
            is_temporary: says_any(tokens, &temporary),
            limit: None,
            placeholders: None,
        }
    }

    pub(crate) fn one_of_several(self) -> Self {
        Self { has_siblings: true, ..self }
    }

    pub(crate) fn with_placeholders(self, command: Arc<Command>, literals: Vec<Literal>) -> Self {
        Self { placeholders: Some((command, literals)), ..self }
    }

    /// For a query with parameters, returns its tree with placeholders, and the literals that they
    /// stand for.
    pub fn placeholders(&self) -> Option<(&Query, &[Literal])> {
        let (command, literals) = self.placeholders.as_ref()?;
        let Command::Query(query) = &**command else { return None };
        Some((query, literals))
    }

    /// Returns the span of the first word, if the script has other statements.
    fn span(&self) -> Option<Span> {
        self.has_siblings.then_some(self.first)
    }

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
            outline: self.outline.clone(),
            limit: Some(self.limit.map_or(rows, |limit| limit.min(rows))),
            placeholders: None,
            ..*self
        })
    }

    /// Whether the statement only creates, drops or sets something that can be private to a
    /// session: a view, a source, a function, a temporary table, a variable or a setting.
    pub fn defines(&self) -> bool {
        use Command::{
            CreateFunction, CreateSource, CreateTempTable, CreateView, Set, SetVariable,
        };
        let is_private =
            |object| matches!(object, Object::View | Object::Source | Object::Function);
        matches!(
            self.command,
            CreateView { .. }
                | CreateSource { .. }
                | CreateFunction { .. }
                | CreateTempTable { .. }
                | Set(..)
                | SetVariable { .. }
        ) || matches!(self.command, Command::Drop { object, .. } if is_private(object))
    }

    /// Whether the session's own definitions may differ afterwards. A table that is dropped may be
    /// a temporary one.
    pub fn may_change_session(&self) -> bool {
        self.defines() || matches!(self.command, Command::Drop { object: Object::Table, .. })
    }

    /// Whether the statement creates a table or an index only if that is absent, and so may begin a
    /// script that is run again.
    pub fn is_idempotent(&self) -> bool {
        use tables::Action::{Create, CreateIndex};
        matches!(
            self.command,
            Command::Table {
                action: Create { if_taken: IfTaken::Keep, query: None, .. }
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

    pub fn outline(&self) -> &Outline {
        &self.outline
    }

    /// Returns the outline of a pipeline's `INSERT`, or of the whole of any other statement.
    pub fn job_outline(&self) -> Outline {
        match self.command {
            Command::CreatePipeline { .. } => self.outline.after("as", "insert"),
            _ => self.outline.clone(),
        }
    }

    /// Returns the outline of a definition. `OR REPLACE` is left out, so that repeating a definition
    /// with it does not change the identity of the jobs that use the definition.
    pub fn definition_outline(&self) -> Outline {
        self.outline.without_or_replace()
    }

    /// Returns the outline of a `CREATE FUNCTION` from its parameters on.
    pub fn function_outline(&self) -> Outline {
        self.outline.starting_at("(")
    }

    /// Returns a pipeline's identity, which is its name and its `INSERT`. `None` for any other
    /// statement.
    pub fn pipeline(&self) -> Option<String> {
        let Command::CreatePipeline { name, .. } = &self.command else { return None };
        Some(format!("{}: {}", thence_files::input::fold_name(&name.value), self.job_outline()))
    }

    /// Whether the statement creates something that is only the session's, with `TEMP`.
    pub fn is_temporary(&self) -> bool {
        self.is_temporary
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
        self.command.insert()
    }

    /// Returns any query that the statement runs, explains or defines a view as.
    pub fn planned(&self) -> Option<&Query> {
        self.command.planned()
    }

    pub fn query(&self) -> Option<&Query> {
        self.command.query()
    }

    /// Returns the script's name, and the line where the statement begins if it is one of several.
    pub fn label(&self) -> String {
        let line = self.span().map_or(String::new(), |span| format!(", line {}", span.start.line));
        format!("{}{line}", self.text.name)
    }

    /// Rewords an error in SQL's terms, and adds the line that it points at.
    pub fn explain(&self, error: Error) -> Error {
        let error = error.spelled(in_sql_words);
        let is_in_query = matches!(error.kind, ErrorKind::Query | ErrorKind::Limit);
        self.text.quote(self.span().filter(|_| is_in_query).into_iter().fold(error, Error::point))
    }
}

impl Script {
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
}
