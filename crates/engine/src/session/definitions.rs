//! Views, sources, functions and pipelines: kept by the session, or stored in its database.

use sqlparser::ast::{Ident, Spanned};
use thence_error::{Error, ErrorCode, ErrorKind, Result, query_error};
use thence_exec::Outcome;
use thence_files::input::{Extent, fold_name};
use thence_parser::{Command, IfTaken, Point, Script, Statement};
use thence_plan::bind;
use thence_plan::definitions::View;
use thence_store::{Entry, Object};

use super::{Effect, Session};
use crate::catalog::{Catalog, is_free};
use crate::planner::Planner;
use crate::tables;
use crate::transaction::IfChanged;

/// The options of a pipeline, which mirror flags of `thence stream`.
const PIPELINE_OPTIONS: [&str; 5] = ["late", "bad_rows", "idle_timeout", "follow", "checkpoint"];

impl Session {
    /// Whether a definition that is not temporary goes to a database.
    pub fn stores_definitions(&self) -> bool {
        self.catalog.database.is_some() && !self.catalog.is_private
    }

    /// Returns a session on the same database, with none of this session's own definitions.
    fn alone(&self) -> Self {
        Self::on(self.pool.clone(), self.progress.clone(), self.catalog.shared())
    }

    /// Makes a view of a statement's query. The view is stored unless it needs something that only
    /// this session has.
    pub fn add_view(&mut self, name: &str, statement: &Statement) -> Result<()> {
        if !self.stores_definitions()
            || !statement.gives_rows()
            || self.alone().planner(Extent::Sample)?.names(statement).is_err()
        {
            return self.catalog.definitions.add_query(name, statement);
        }
        let sql = format!(
            "CREATE OR REPLACE VIEW {} AS {}",
            Ident::with_quote('"', name),
            statement.sql()
        );
        for statement in &Script::parse("query", &sql)?.statements {
            let define =
                |session: &mut Self| session.define(statement).map(|()| Outcome::default());
            self.transact(Effect::Defines, define).map_err(|error| statement.explain(error))?;
        }
        Ok(())
    }

    /// Creates a definition, in the database or in the session. `check` fails if the definition is
    /// wrong, and `keep` adds it to the session's catalog.
    fn create<T>(
        &mut self,
        statement: &Statement,
        object: Object,
        name: &Ident,
        if_taken: IfTaken,
        check: impl FnOnce(&mut Self, &Planner) -> Result<T>,
        keep: impl FnOnce(&mut Catalog, T) -> Result<()>,
    ) -> Result<()> {
        let planner = self.planner(Extent::Sample)?;
        let folded = fold_name(&name.value);
        let is_stored =
            object == Object::Pipeline || (self.stores_definitions() && !statement.is_temporary());
        let seen = if is_stored { &planner.0.catalog } else { &self.catalog };
        let is_taken = match object {
            Object::Function => seen.definitions.has_function(&folded),
            Object::Pipeline => seen
                .definitions
                .stored
                .as_ref()
                .is_some_and(|stored| stored.entry(object, &folded).is_some()),
            _ => seen.definitions.has_relation(&folded),
        };
        if !is_free(name, if_taken, is_taken)? {
            return Ok(());
        }
        let checked = check(self, &planner)?;
        if !is_stored {
            keep(&mut self.catalog, checked)?;
            self.catalog.definitions.remember(&name.value, statement);
            return Ok(());
        }
        let folder = std::env::current_dir().unwrap_or_default().to_string_lossy().into_owned();
        let entry = Entry {
            object,
            name: name.value.clone(),
            sql: statement.sql(),
            secret: None,
            folder,
            is_paused: false,
            stops_at_late_rows: object == Object::Pipeline,
        };
        let allows = |before: Option<&Entry>| is_free(name, if_taken, before.is_some());
        tables::put(object, &name.value, Some(entry), IfChanged::Conflict, &planner.0, allows)
            .point(name.span)?;
        // What the session had by that name would hide it.
        let alike = if object == Object::Function {
            &[object][..]
        } else {
            &[Object::View, Object::Source]
        };
        alike
            .iter()
            .filter(|_| object != Object::Pipeline)
            .for_each(|&kind| _ = self.catalog.definitions.remove(kind, &folded));
        Ok(())
    }

    fn drop_object(&mut self, object: Object, name: &Ident, if_exists: bool) -> Result<()> {
        let allows = |before: Option<&Entry>| match before {
            Some(entry)
                if entry.object == object || [entry.object, object].contains(&Object::Table) =>
            {
                Ok(true)
            }
            _ if if_exists => Ok(false),
            _ => Err(query_error(format!("there is no {} {name}", object.name()))
                .coded(match object {
                    Object::Table | Object::View | Object::Source => ErrorCode::UndefinedTable,
                    Object::Function => ErrorCode::UndefinedFunction,
                    Object::Pipeline => ErrorCode::UndefinedObject,
                })
                .help("DROP … IF EXISTS allows that")),
        };
        match object {
            _ if self.catalog.definitions.remove(object, &fold_name(&name.value)) => Ok(()),
            Object::View | Object::Source | Object::Function if !self.stores_definitions() => {
                allows(None).map(drop)
            }
            _ => tables::put(
                object,
                &name.value,
                None,
                IfChanged::Conflict,
                &self.planner(Extent::Sample)?.0,
                allows,
            ),
        }
        .point(name.span)
    }

    pub(super) fn define(&mut self, statement: &Statement) -> Result<()> {
        match &statement.command {
            Command::CreateView { name, if_taken, columns, query } => {
                let view = View {
                    columns: columns.clone(),
                    query: (**query).clone(),
                    text: statement.text.clone(),
                };
                let check = |session: &mut Self, _: &Planner| {
                    session.attempt(statement, Extent::Sample, None, |_, _| Ok(Outcome::default()))
                };
                self.create(statement, Object::View, name, *if_taken, check, |catalog, _| {
                    catalog.definitions.add_view(&name.value, view);
                    Ok(())
                })
            }
            Command::CreateSource { name, if_taken, .. } => {
                let check = |_: &mut Self, planner: &Planner| {
                    planner.attempt(|| bind::declare(statement, &planner.0.binding()))
                };
                self.create(statement, Object::Source, name, *if_taken, check, |catalog, source| {
                    catalog.definitions.add_source(source);
                    Ok(())
                })
            }
            Command::CreateFunction { name, if_taken, function } => {
                let check = |_: &mut Self, planner: &Planner| {
                    bind::define(name, function, planner.0.binding())
                };
                self.create(statement, Object::Function, name, *if_taken, check, |catalog, ()| {
                    bind::add_function(name, function, &statement.text, &mut catalog.definitions)
                })
            }
            Command::CreatePipeline { name, if_taken, insert, options } => {
                if let Some((option, _)) = options
                    .iter()
                    .find(|option| !PIPELINE_OPTIONS.contains(&&*option.0.value.to_lowercase()))
                {
                    return Err(query_error(format!("a pipeline has no option {option}"))
                        .help(format!("there are {}", PIPELINE_OPTIONS.join(", ")))
                        .point(option.span));
                } else if insert.overwrites {
                    return Err(query_error("a pipeline only adds rows")
                        .help("write INSERT INTO")
                        .point(insert.table.span));
                }
                // A pipeline runs without any session's own sources, so it is checked without them.
                let check = |session: &mut Self, _: &Planner| {
                    session.catalog.database()?;
                    session.catalog.pipeline_check.as_ref().map_or_else(
                        || session.alone().planner(Extent::Sample)?.loader(statement).map(drop),
                        |server| server.check(statement, session.catalog.shared()),
                    )
                };
                self.create(statement, Object::Pipeline, name, *if_taken, check, |_, ()| Ok(()))
            }
            Command::Pause { pipeline, is_paused } => {
                let absent = || {
                    Error::new(ErrorKind::Column, format!("there is no pipeline {pipeline}"))
                        .coded(ErrorCode::UndefinedObject)
                        .help("system.pipelines lists them")
                        .point(pipeline.span)
                };
                let Planner(environment) = self.planner(Extent::Sample)?;
                let stored = environment.stored()?;
                let before = stored.entry(Object::Pipeline, &pipeline.value).ok_or_else(absent)?;
                let after = Entry { is_paused: *is_paused, ..before.clone() };
                environment.transaction()?.set_entry(
                    Object::Pipeline.key(&fold_name(&pipeline.value)),
                    Some(before),
                    Some(after),
                    IfChanged::Conflict,
                )
            }
            Command::Drop { object, name, if_exists } => {
                self.drop_object(*object, name, *if_exists)
            }
            Command::Set(name, _) if !name.value.eq_ignore_ascii_case("thence.use_indexes") => {
                Err(query_error(format!("there is no setting {name}"))
                    .coded(ErrorCode::UndefinedObject)
                    .help("there is thence.use_indexes")
                    .point(name.span))
            }
            Command::Set(_, value) => {
                let text = value
                    .as_ref()
                    .map(|expr| bind::option_text(expr, &self.planner(Extent::Sample)?.0.binding()))
                    .transpose()?;
                self.catalog.definitions.skips_indexes =
                    match text.map(|text| text.to_lowercase()).as_deref() {
                        None | Some("true" | "on" | "1" | "default") => false,
                        Some("false" | "off" | "0") => true,
                        _ => {
                            return Err(value.iter().fold(
                                query_error("thence.use_indexes is true or false"),
                                |error, expr| error.point(expr.span()),
                            ));
                        }
                    };
                Ok(())
            }
            _ => unreachable!("the caller has run the rest"),
        }
    }

    /// A pipeline's options, as text.
    pub fn options_of(&self, statement: &Statement) -> Result<Vec<(String, String)>> {
        let Command::CreatePipeline { options, .. } = &statement.command else {
            return Ok(Vec::new());
        };
        let planner = self.planner(Extent::Sample)?;
        options
            .iter()
            .map(|(name, value)| {
                Ok((name.value.to_lowercase(), bind::option_text(value, &planner.0.binding())?))
            })
            .collect()
    }
}
