//! Running the statements that define and keep a table.

use std::sync::Arc;

use arrow::datatypes::DataType;
use sqlparser::ast::{Ident, Spanned};
use thence_files::input::fold_name;
use thence_files::{Error, ErrorKind, Result};
use thence_store::{Definition, Entry, Object, Settings, Table};

use super::{Database, Keeper, Loader, Stored, altering};
use crate::bind::{self, Environment};
use crate::error::{Point, did_you_mean, wrong};
use crate::session::is_free;
use crate::syntax::tables::{Action, Alteration};
use crate::{Outcome, plan};

/// Commits what `edit` makes of the latest definition, if all in that still holds together.
fn redefine(
    table: &Table,
    (stored, environment): (&Stored, &Environment),
    edit: impl Fn(&mut Definition) -> Result<()>,
) -> Result<()> {
    table.define(|manifest| {
        let mut definition = Definition::clone(&manifest.definition);
        edit(&mut definition)?;
        checked(definition, stored, environment)
    })
}

fn checked(
    definition: Definition,
    stored: &Stored,
    environment: &Environment,
) -> Result<Definition> {
    if definition.columns.iter().all(|own| own.expression.is_some()) {
        return Err(
            wrong("a table needs a column that is not derived").help("add one, or drop the table")
        );
    }
    let is_own = |name: &String| {
        environment.catalog.has_function(name) && !stored.catalog.has_function(name)
    };
    let texts = definition
        .columns
        .iter()
        .flat_map(|own| [&own.expression, &own.default])
        .flatten()
        .chain(definition.options.get("keep"));
    if let Some(name) = texts.flat_map(|own| crate::syntax::terms::called(own)).find(is_own) {
        let error = wrong(format!(
            "the function {name} is this session's own, and any process must be able to compute a table's columns"
        ));
        return Err(error.help("store it with CREATE FUNCTION, in SQL or Rhai"));
    }
    stored.shape(Arc::new(definition.clone()), environment).map(|_| definition)
}

pub fn run(name: &Ident, action: &Action, environment: &Environment) -> Result<Outcome> {
    let database = environment.catalog.database()?;
    let (stored, mut outcome) = (database.stored()?, Outcome::default());
    let edit = |edit: &dyn Fn(&mut Definition) -> Result<()>| {
        redefine(&*database.table(name)?, (&stored, environment), edit)
    };
    match action {
        Action::Create { replace, columns, options, query } => {
            if !is_free(name, *replace, environment.catalog.has_relation(&fold_name(&name.value)))?
            {
                return Ok(outcome);
            }
            let mut definition = Definition {
                name: name.value.clone(),
                options: altering::texts(options, environment, Settings::check_name)?,
                ..Definition::default()
            };
            columns.iter().try_for_each(|own| altering::add(&mut definition, own, environment))?;
            let rows = query.as_ref().map(|own| bind::query(own, environment)).transpose()?;
            for own in rows.iter().filter(|_| columns.is_empty()) {
                plan::coerce(own.plan.clone())?.schema().fields().iter().try_for_each(|own| {
                    altering::add_plain(&mut definition, own.name(), own.data_type())
                })?;
            }
            let table = database
                .store
                .prepare(checked(definition, &stored, environment).point(name.span)?)?;
            let fill = || -> Result<Outcome> {
                let loader = Loader::new(table.clone(), environment)?;
                let Some(rows) = rows else { return Ok(Outcome::default()) };
                // Executors know nothing of a table that is yet to be made, so they would guess its types.
                let plan = match columns.is_empty() {
                    true => crate::cluster::fetched(rows.plan, &environment.engine)?,
                    false => rows.plan,
                };
                let outcome = loader.insert(loader.conform(plan, &[], false)?, None)?;
                Ok(Outcome { notices: [rows.notices, outcome.notices].concat(), ..outcome })
            };
            outcome = fill().inspect_err(|_| _ = database.store.discard(&table.folder))?;
            let entry = Entry {
                object: Object::Table,
                name: name.value.clone(),
                sql: String::new(),
                folder: table.folder.clone(),
                is_paused: false,
                stops_at_late_rows: false,
            };
            let put =
                database.put((Object::Table, &name.value), Some(entry), environment, |before| {
                    is_free(name, *replace, before.is_some())
                });
            let is_sure = !put
                .as_ref()
                .is_err_and(|error| matches!(error.kind, ErrorKind::Io | ErrorKind::Malformed));
            if is_sure
                && database
                    .store
                    .entries()?
                    .all(Object::Table)
                    .all(|own| own.folder != table.folder)
            {
                _ = database.store.discard(&table.folder);
            }
            put?;
        }
        Action::Alter(all) => {
            let dropped = all.iter().find_map(|own| {
                if let Alteration::Drop { column, .. } = own { Some(column) } else { None }
            });
            edit(&|own| {
                all.iter().try_for_each(|alteration| altering::alter(own, alteration, environment))
            })
            .map_err(|error| match dropped {
                Some(column)
                    if error.kind == ErrorKind::Column && error.place.excerpt.is_none() =>
                {
                    wrong(format!("{column} is still needed: without it, {}", error.message))
                        .help("change or drop what uses it first")
                        .point(column.span)
                }
                _ => error.point(name.span),
            })?;
        }
        Action::CreateIndex { name: own, if_absent, method, columns, options } => {
            let options = altering::texts(options, environment, |_| Ok(()))?;
            edit(&|definition| {
                let index =
                    altering::index(definition, own.as_ref(), (method, columns), options.clone())?;
                match definition
                    .indexes
                    .iter()
                    .any(|other| fold_name(&other.name) == fold_name(&index.name))
                {
                    true if *if_absent => {}
                    true => {
                        return Err(wrong(format!("the index {} exists already", index.name))
                            .help("drop it first, or give this one another name"));
                    }
                    false => definition.indexes.push(index),
                }
                Ok(())
            })
            .point(name.span)?;
        }
        Action::Reload => {
            outcome.notices = Keeper::new(database.table(name)?, environment)?.reload()?
        }
        Action::Maintain(until) => {
            let keeper = Keeper::new(database.table(name)?, environment)?;
            let millis = DataType::Timestamp(arrow::datatypes::TimeUnit::Millisecond, None);
            let until = until
                .as_ref()
                .map(|own| bind::ticks(own, &millis, environment).point(own.span()))
                .transpose()?;
            outcome.notices = keeper.maintain(until)?;
        }
    }
    Ok(outcome)
}

pub fn drop_index(
    name: &Ident,
    table: Option<&Ident>,
    if_exists: bool,
    environment: &Environment,
) -> Result<()> {
    let (database, folded): (&Database, _) =
        (environment.catalog.database()?, fold_name(&name.value));
    let stored = database.stored()?;
    let tables = match table {
        Some(own) => vec![database.table(own)?],
        None => {
            stored.entries.all(Object::Table).map(|own| database.store.table(&own.folder)).collect()
        }
    };
    let definitions = tables
        .iter()
        .map(|own| Ok(own.snapshot()?.definition.clone()))
        .collect::<Result<Vec<_>>>()?;
    let mut holders = tables
        .iter()
        .zip(&definitions)
        .filter(|(_, own)| own.indexes.iter().any(|index| fold_name(&index.name) == folded));
    match (holders.next(), holders.next()) {
        (Some((table, _)), None) => redefine(table, (&stored, environment), |own| {
            own.indexes.retain(|index| fold_name(&index.name) != folded);
            Ok(())
        }),
        (None, _) if if_exists => Ok(()),
        (None, _) => {
            let near = did_you_mean(
                &folded,
                definitions.iter().flat_map(|own| &own.indexes).map(|own| &*own.name),
            );
            Err(Error::new(ErrorKind::Column, format!("there is no index {name}"))
                .help(near.unwrap_or("system.indexes lists them".to_owned())))
        }
        _ => Err(wrong(format!("several tables have an index {name}"))
            .help(format!("write DROP INDEX {name} ON its table"))),
    }
    .point(name.span)
}
