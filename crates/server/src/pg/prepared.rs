//! One statement of a client's, before and after it has its values.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion_common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion_expr::{Expr, ExprSchemable, LogicalPlan};
use postgres_types::Type;
use thence_files::input::Extent;
use thence_files::{Error, ErrorKind, Result, guard};
use thence_sql::{Catalog, Parameter, Parameters, Script, Session, Statement, StatementText};

use super::commands::{Command, State};
use super::{catalog, parameters, values};
use crate::running::{parsed, plan_schema};

/// What an untyped parameter is planned as, with its number after it, to see what it is cast to.
const PROBE: &str = "\0parameter ";

pub struct Prepared {
    piece: StatementText,
    pub command: Option<Command>,
    /// Whether it may ask about Postgres's own tables or functions.
    mentions_catalog: bool,
}

/// A statement that is the engine's.
#[derive(Clone)]
pub struct Bound {
    pub statement: Arc<Statement>,
    translated: Option<Arc<Translated>>,
}

/// What a statement needs if it was [translated](catalog::translate).
struct Translated {
    text: String,
    with_columns: Option<Statement>,
}

impl Prepared {
    pub fn all(text: &str) -> Result<Vec<Arc<Self>>> {
        let one = |piece: StatementText| {
            Ok(Arc::new(Self {
                command: Command::of(&piece.words)?,
                mentions_catalog: catalog::is_mentioned(&piece),
                piece,
            }))
        };
        parsed(text.len(), || guard(|| thence_sql::pieces(text)?.into_iter().map(one).collect()))
    }

    pub fn parameters(&self) -> usize {
        self.piece.parameters
    }

    /// Whether what it means depends on the statements before it, even before it is planned.
    pub fn depends_on_session(&self) -> bool {
        self.command.is_some() || self.mentions_catalog
    }

    /// `None` for a [`Command`]. `SHOW` is a query of its value.
    pub fn bind(
        &self,
        mut values: Vec<Parameter>,
        state: &State,
        catalog: &Catalog,
    ) -> Result<Option<Bound>> {
        let shown;
        let text = match &self.command {
            Some(Command::Show(name)) => {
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
                None => (parse(text)?, None),
                Some(catalog::Translation { text, with_columns }) => {
                    let with_columns = with_columns.and_then(|text| parse(&text).ok()?);
                    (parse(&text)?, Some(Arc::new(Translated { text, with_columns })))
                }
            };
        Ok(statement.map(|statement| Bound { statement: Arc::new(statement), translated }))
    }

    /// The character that an error points at, from 1.
    pub fn position(&self, error: &Error) -> Option<usize> {
        let excerpt = error.place.excerpt.as_ref().filter(|_| !self.mentions_catalog)?;
        let lines =
            self.piece.text.split_inclusive('\n').take(excerpt.line.saturating_sub(1) as usize);
        Some(
            self.piece.start
                + lines.map(|own| own.chars().count()).sum::<usize>()
                + excerpt.characters.start,
        )
    }

    pub fn tag(&self, rows: Option<u64>, gives_rows: bool) -> String {
        let words = self
            .piece
            .words
            .iter()
            .map(String::as_str)
            .filter(|own| !["or", "replace", "temp", "temporary"].contains(own));
        match (words.take(2).collect::<Vec<_>>().as_slice(), rows.unwrap_or(0)) {
            (["explain" | "set" | "reset", ..], _) => self.piece.words[0].to_uppercase(),
            (["insert", ..], rows) => format!("INSERT 0 {rows}"),
            (["copy", ..], rows) => format!("COPY {rows}"),
            (_, rows) if gives_rows => format!("SELECT {rows}"),
            (words, _) => words.join(" ").to_uppercase(),
        }
    }

    /// The types of its parameters, where `given` has none, and its columns if it gives rows.
    pub fn describe(
        &self,
        session: &mut Session,
        state: &State,
        given: &[u32],
    ) -> Result<(Vec<u32>, Option<SchemaRef>)> {
        let mut types = given.to_vec();
        if given.contains(&0) {
            let probe = |(place, oid): (usize, &u32)| {
                if *oid == 0 {
                    Ok(Parameter::Text(format!("{PROBE}{place}")))
                } else {
                    parameters::read(*oid, None, false)
                }
            };
            // Whatever stops this stops the statement too, or is only the probe's doing.
            _ = self.infer(
                session,
                state,
                given.iter().enumerate().map(probe).collect::<Result<_>>()?,
                &mut types,
            );
            types.iter_mut().filter(|own| **own == 0).for_each(|own| *own = Type::TEXT.oid());
        }
        let bound = self.bind(
            types.iter().map(|own| parameters::read(*own, None, false)).collect::<Result<_>>()?,
            state,
            &session.catalog,
        )?;
        let schema = match bound.filter(Bound::gives_rows) {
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
        state: &State,
        mut values: Vec<Parameter>,
        types: &mut [u32],
    ) -> Result<()> {
        for pair in
            self.piece.words.windows(2).filter(|own| ["limit", "offset"].contains(&&*own[0]))
        {
            let place =
                pair[1].strip_prefix('$').and_then(|own| own.parse::<usize>().ok()?.checked_sub(1));
            place.into_iter().for_each(|own| {
                (values[own], types[own]) =
                    (Parameter::Null, if types[own] == 0 { Type::INT8.oid() } else { types[own] })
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
            let text = term.as_literal().and_then(|own| own.try_as_str()?);
            let place =
                text.and_then(|own| types.get_mut(own.strip_prefix(PROBE)?.parse::<usize>().ok()?));
            place
                .into_iter()
                .filter(|own| **own == 0 && !to.is_null())
                .for_each(|own| *own = values::type_of(to).oid());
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
                    for own in &casts.expr {
                        own.apply(|term| {
                            if let Expr::Cast(cast) = term
                                && let Expr::Column(column) = &*cast.expr
                                && let Some(place) =
                                    casts.input.schema().maybe_index_of_column(column)
                            {
                                rows.values
                                    .iter()
                                    .filter_map(|row| row.get(place))
                                    .for_each(|own| note(own, cast.field.data_type()));
                            }
                            Ok(TreeNodeRecursion::Continue)
                        })?;
                    }
                }
            }
            node.apply_expressions(|own| {
                own.apply(|term| {
                    let pairs: Vec<(&Expr, &Expr)> = match term {
                        Expr::Cast(cast) => vec![(&cast.expr, term)],
                        Expr::BinaryExpr(own) => {
                            vec![(&own.left, &own.right), (&own.right, &own.left)]
                        }
                        Expr::Between(own) => vec![(&own.low, &own.expr), (&own.high, &own.expr)],
                        Expr::InList(own) => {
                            own.list.iter().map(|item| (item, &*own.expr)).collect()
                        }
                        _ => Vec::new(),
                    };
                    pairs.into_iter().for_each(|(own, like)| {
                        like.get_type(&schema).iter().for_each(|to| note(own, to))
                    });
                    Ok(TreeNodeRecursion::Continue)
                })
            })
        });
        Ok(())
    }
}

impl Bound {
    pub fn gives_rows(&self) -> bool {
        self.statement.gives_rows() || self.statement.explains()
    }

    /// Does `work` with any of Postgres's own tables that the statement needs in sight.
    pub fn within<T>(
        &self,
        session: &mut Session,
        state: &State,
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
