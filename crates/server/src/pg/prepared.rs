//! A client's statement, before and after its parameters are bound.

use std::sync::{Arc, OnceLock};

use arrow::datatypes::{DataType, SchemaRef};
use datafusion_common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion_expr::{Expr, ExprSchemable, LogicalPlan};
use postgres_types::Type;
use thence_engine::{Catalog, Session};
use thence_error::{Error, ErrorKind, Result, guard};
use thence_files::input::Extent;
use thence_parser::{Parameter, Parameters, Script, Statement, StatementText, Template};

use super::commands::{SessionCommand, SessionState};
use super::copy::{Copy, CopyFormat};
use super::cursors::CursorDeclaration;
use super::values::WireFormat;
use super::{catalog, parameters, values};
use crate::running::{parsed, plan_schema};

/// The prefix of the text that stands in for an untyped parameter, before its index. Planning with
/// it shows what the parameter is cast to.
const PROBE: &str = "\0parameter ";

/// Returns 0 for the word `$1`, and so on.
fn parameter_index(word: &str) -> Option<usize> {
    word.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1)
}

fn array_parameters(words: &[String]) -> Vec<usize> {
    let operand = |words: &[String]| {
        (["any", "some", "all"].contains(&&*words[0]) && words[1] == "(" && words[3] == ")")
            .then(|| parameter_index(&words[2]))?
    };
    words.windows(4).filter_map(operand).collect()
}

/// One statement whose parameters are not yet bound.
pub struct PreparedStatement {
    piece: StatementText,
    pub command: Option<SessionCommand>,
    /// If it is set, `piece` is only the query inside the statement.
    pub destination: Option<Destination>,
    /// Whether the statement may refer to Postgres's own tables or functions.
    mentions_catalog: bool,
    /// The indices of the parameters that are the whole operand of an `ANY` or an `ALL`.
    pub array_parameters: Vec<usize>,
    /// The statement as the engine parses it, once it has been bound.
    template: OnceLock<Result<Template>>,
}

/// Where a query's rows go, if not straight to the client.
pub enum Destination {
    Cursor(CursorDeclaration),
    Copy(CopyFormat),
}

/// A statement for the engine to run, with its parameters bound.
#[derive(Clone)]
pub struct BoundStatement {
    pub statement: Arc<Statement>,
    translated: Option<Arc<Translated>>,
}

/// What a statement needs if it was [translated](catalog::translate).
struct Translated {
    text: String,
    with_columns: Option<Statement>,
}

impl PreparedStatement {
    pub fn all(text: &str) -> Result<Vec<Arc<Self>>> {
        let one = |whole: StatementText| {
            let mut command = SessionCommand::of(&whole.words)?;
            let (piece, destination) = match Copy::parse(&whole.words)? {
                Some(Copy::In(copy)) => {
                    command = Some(SessionCommand::CopyIn(copy));
                    (whole, None)
                }
                Some(Copy::OutOfQuery(words, format)) => {
                    (whole.part(words)?, Some(Destination::Copy(format)))
                }
                Some(Copy::OutOfText(query, format)) => {
                    (thence_parser::pieces(&query)?.remove(0), Some(Destination::Copy(format)))
                }
                None if whole.words[0] == "declare" => {
                    let words = Vec::from_iter(whole.words.iter().map(String::as_str));
                    let (cursor, start) = CursorDeclaration::parse(&words)?;
                    (whole.part(start..words.len())?, Some(Destination::Cursor(cursor)))
                }
                None => (whole, None),
            };
            Ok(Arc::new(Self {
                command,
                destination,
                mentions_catalog: catalog::is_mentioned(&piece),
                array_parameters: array_parameters(&piece.words),
                piece,
                template: OnceLock::new(),
            }))
        };
        parsed(text.len(), || guard(|| thence_parser::pieces(text)?.into_iter().map(one).collect()))
    }

    pub fn parameters(&self) -> usize {
        self.piece.parameters
    }

    /// Whether the statement's meaning depends on the statements before it, even before it is
    /// planned.
    pub fn depends_on_session(&self) -> bool {
        self.command.is_some() || self.mentions_catalog
    }

    /// Binds the parameters. Returns `None` for a [`SessionCommand`], except that `SHOW` becomes a query
    /// of its value.
    pub fn bind(
        &self,
        mut values: Vec<Parameter>,
        state: &SessionState,
        catalog: &Catalog,
    ) -> Result<Option<BoundStatement>> {
        let shown;
        let text = match &self.command {
            Some(SessionCommand::Show(name)) => {
                values = vec![Parameter::Text(state.show(name)?)];
                shown = format!("SELECT $1 AS {name}");
                &shown
            }
            Some(_) => return Ok(None),
            None => &self.piece.text,
        };
        let values: Parameters =
            (1..).map(|number: usize| number.to_string()).zip(values).collect();
        let parse = |text: &str| {
            parsed(text.len(), || guard(|| Script::with_parameters("query", text, &values)))
                .map(|mut script| script.statements.pop())
        };
        // Translating asks the database which names are the user's, which may wait for a disk.
        let translate =
            || tokio::task::block_in_place(|| guard(|| catalog::translate(text, catalog)));
        let (statement, translated) =
            match self.mentions_catalog.then(translate).transpose()?.flatten() {
                None if self.command.is_some() => (parse(text)?, None),
                None => (self.with_values(&values)?, None),
                Some(catalog::Translation { text, with_columns }) => {
                    let with_columns = with_columns.and_then(|text| parse(&text).ok()?);
                    (parse(&text)?, Some(Arc::new(Translated { text, with_columns })))
                }
            };
        Ok(statement.map(|statement| BoundStatement { statement: Arc::new(statement), translated }))
    }

    /// Returns the statement with these values. It is parsed once for each set of their types.
    fn with_values(&self, values: &Parameters) -> Result<Option<Statement>> {
        let text = &self.piece.text;
        let bind = || match self.template.get_or_init(|| Template::new("query", text)) {
            Ok(template) => Ok(template.bind(values)?.statements.pop()),
            Err(error) => Err(error.clone()),
        };
        parsed(text.len(), || guard(bind))
    }

    /// Returns the index of the parameter at each place in the text, if the statement goes to the engine
    /// as it is written.
    pub fn parameter_order(&self) -> Option<Vec<usize>> {
        let template = self.template.get()?.as_ref().ok().filter(|_| !self.depends_on_session())?;
        Some(template.numbered_parameters())
    }

    /// Returns the position of the character that an error points at, from 1.
    pub fn position(&self, error: &Error) -> Option<usize> {
        let excerpt = error.place.excerpt.as_ref().filter(|_| !self.mentions_catalog)?;
        let lines =
            self.piece.text.split_inclusive('\n').take(excerpt.line.saturating_sub(1) as usize);
        Some(
            self.piece.start
                + lines.map(|line| line.chars().count()).sum::<usize>()
                + excerpt.characters.start,
        )
    }

    /// Returns the tag for the statement's `CommandComplete` message.
    pub fn tag(&self, rows: Option<u64>, gives_rows: bool) -> String {
        let words = self
            .piece
            .words
            .iter()
            .map(String::as_str)
            .filter(|word| !["or", "replace", "temp", "temporary"].contains(word));
        match (words.take(2).collect::<Vec<_>>().as_slice(), rows.unwrap_or(0)) {
            (["explain" | "set" | "reset", ..], _) => self.piece.words[0].to_uppercase(),
            (["insert", ..], rows) => format!("INSERT 0 {rows}"),
            (["update" | "delete" | "merge" | "purge", ..], rows) => {
                format!("{} {rows}", self.piece.words[0].to_uppercase())
            }
            (["truncate", ..], _) => "TRUNCATE TABLE".to_owned(),
            (["copy", ..], rows) => format!("COPY {rows}"),
            (_, rows) if gives_rows => format!("SELECT {rows}"),
            (words, _) => words.join(" ").to_uppercase(),
        }
    }

    /// Returns the parameters' types, inferred where `given` has 0, and the result's schema if the
    /// statement gives rows.
    pub fn describe(
        &self,
        session: &mut Session,
        state: &SessionState,
        given: &[u32],
    ) -> Result<(Vec<u32>, Option<SchemaRef>)> {
        let mut types = given.to_vec();
        // We read an oid as a BIGINT, but a driver needs an oid[] to ask what a bigint[] is.
        for cast in self.piece.words.windows(4).filter(|cast| cast[1..] == ["::", "oid", "["]) {
            if let Some(oid @ 0) = parameter_index(&cast[0]).and_then(|index| types.get_mut(index))
            {
                *oid = Type::OID_ARRAY.oid();
            }
        }
        if types.contains(&0) {
            let arrays = &self.array_parameters;
            let probe = |(index, oid): (usize, &u32)| {
                let text = Parameter::Text(format!("{PROBE}{index}"));
                match oid {
                    0 if arrays.contains(&index) => Ok(Parameter::List(vec![text])),
                    0 => Ok(text),
                    _ => parameters::read(*oid, None, WireFormat::Text),
                }
            };
            // An error here either stops the statement too, or is caused only by the probe.
            _ = self.infer(
                session,
                state,
                given.iter().enumerate().map(probe).collect::<Result<_>>()?,
                &mut types,
            );
            for (index, oid) in types.iter_mut().enumerate().filter(|(_, oid)| **oid == 0) {
                *oid = if arrays.contains(&index) { Type::TEXT_ARRAY } else { Type::TEXT }.oid();
            }
        }
        let bound = self.bind(
            types
                .iter()
                .map(|oid| parameters::read(*oid, None, WireFormat::Text))
                .collect::<Result<_>>()?,
            state,
            &session.catalog,
        )?;
        let schema = match bound.filter(|bound| bound.gives_rows() && self.destination.is_none()) {
            Some(bound) if bound.statement.explains() => Some(plan_schema()),
            Some(bound) => Some(bound.within(session, state, |session, statement| {
                session.planner(Extent::Whole)?.schema(statement)
            })?),
            None => None,
        };
        Ok((types, schema))
    }

    fn infer(
        &self,
        session: &mut Session,
        state: &SessionState,
        mut values: Vec<Parameter>,
        types: &mut [u32],
    ) -> Result<()> {
        for pair in
            self.piece.words.windows(2).filter(|pair| ["limit", "offset"].contains(&&*pair[0]))
        {
            parameter_index(&pair[1]).into_iter().for_each(|index| {
                (values[index], types[index]) = (
                    Parameter::Null,
                    if types[index] == 0 { Type::INT8.oid() } else { types[index] },
                )
            });
        }
        let Some(bound) =
            self.bind(values, state, &session.catalog)?.filter(|bound| bound.statement.has_query())
        else {
            return Ok(());
        };
        let plan = bound.within(session, state, |session, statement| {
            session.planner(Extent::Sample)?.written(statement)
        })?;
        let mut note = |term: &Expr, to: &DataType| {
            let text = term.as_literal().and_then(|literal| literal.try_as_str()?);
            let oid_slot = text
                .and_then(|text| types.get_mut(text.strip_prefix(PROBE)?.parse::<usize>().ok()?));
            oid_slot
                .into_iter()
                .filter(|oid| **oid == 0 && !to.is_null())
                .for_each(|oid| *oid = values::type_of(to).oid());
        };
        _ = plan.apply_with_subqueries(|node| {
            let schema = datafusion_expr::utils::merge_schema(&node.inputs());
            if let LogicalPlan::Projection(casts) = node {
                // An INSERT casts the columns of its VALUES.
                let mut below = &*casts.input;
                while let [one] = below.inputs()[..] {
                    below = one
                }
                if let (LogicalPlan::Values(rows), true) = (below, bound.statement.appends()) {
                    for expr in &casts.expr {
                        expr.apply(|term| {
                            if let Expr::Cast(cast) = term
                                && let Expr::Column(column) = &*cast.expr
                                && let Some(index) =
                                    casts.input.schema().maybe_index_of_column(column)
                            {
                                rows.values
                                    .iter()
                                    .filter_map(|row| row.get(index))
                                    .for_each(|cell| note(cell, cast.field.data_type()));
                            }
                            Ok(TreeNodeRecursion::Continue)
                        })?;
                    }
                }
            }
            node.apply_expressions(|expr| {
                expr.apply(|term| {
                    // `x = ANY($1)` is planned as a search of the probe's list.
                    if let Expr::ScalarFunction(search) = term
                        && let ("array_has", [Expr::ScalarFunction(list), value]) =
                            (search.name(), &search.args[..])
                        && let ([probe], Ok(item)) = (&list.args[..], value.get_type(&schema))
                    {
                        note(probe, &DataType::new_list(item, true));
                    }
                    let pairs: Vec<(&Expr, &Expr)> = match term {
                        Expr::Cast(cast) => vec![(&cast.expr, term)],
                        Expr::BinaryExpr(binary) => {
                            vec![(&binary.left, &binary.right), (&binary.right, &binary.left)]
                        }
                        Expr::Between(between) => {
                            vec![(&between.low, &between.expr), (&between.high, &between.expr)]
                        }
                        Expr::InList(in_list) => {
                            in_list.list.iter().map(|item| (item, &*in_list.expr)).collect()
                        }
                        _ => Vec::new(),
                    };
                    pairs.into_iter().for_each(|(operand, like)| {
                        like.get_type(&schema).iter().for_each(|to| note(operand, to))
                    });
                    Ok(TreeNodeRecursion::Continue)
                })
            })
        });
        Ok(())
    }
}

impl BoundStatement {
    pub fn gives_rows(&self) -> bool {
        self.statement.gives_rows() || self.statement.explains()
    }

    /// Runs `work` in a session that also has whichever of Postgres's own tables the statement
    /// needs.
    pub fn within<T>(
        &self,
        session: &mut Session,
        state: &SessionState,
        work: impl FnOnce(&mut Session, &Statement) -> Result<T>,
    ) -> Result<T> {
        let Some(translated) = &self.translated else { return work(session, &self.statement) };
        let before = session.catalog.clone();
        let result = catalog::add(session, state, &translated.text).and_then(|()| {
            let planner = session.planner(Extent::Sample)?;
            let has_columns = |statement: &&Statement| {
                !planner.written(statement).is_err_and(|error| error.kind == ErrorKind::Column)
            };
            let with_columns = translated.with_columns.as_ref().filter(has_columns);
            work(session, with_columns.unwrap_or(&self.statement))
        });
        session.catalog = before;
        result
    }
}
