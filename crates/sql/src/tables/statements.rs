//! Running the statements that define and keep a table.

use std::sync::Arc;

use arrow::datatypes::DataType;
use sqlparser::ast::{Ident, Spanned};
use thence_files::input::fold_name;
use thence_files::{Error, ErrorKind, Result};
use thence_store::{Definition, Drafts, Entries, Entry, Object, Settings, Table};

use super::maintenance::Upkeep;
use super::{IfChanged, Loader, Maintenance, Stored, altering};
use crate::bind::{self, Environment};
use crate::error::{Point, did_you_mean, query_error};
use crate::session::is_free;
use crate::syntax::tables::{Action, Alteration};
use crate::{Outcome, plan};

/// Stages what `edit` makes of a table's definition, if all in that still holds together.
fn redefine(
    table: &Arc<Table>,
    environment: &Environment,
    edit: impl Fn(&mut Definition) -> Result<()>,
) -> Result<()> {
    let before = environment.catalog.manifest(table)?.definition.clone();
    let mut after = Definition::clone(&before);
    edit(&mut after)?;
    let after = checked(after, &*environment.stored()?, environment)?;
    environment.transaction()?.stage(table, Drafts::new(table), |staged, _| {
        if after != *before {
            staged.redefine(before, after);
        }
        Ok(())
    })
}

/// Stages an entry, or with `None` the drop of what is there. `allows` is asked about that first.
pub fn put(
    (object, name): (Object, &str),
    entry: Option<Entry>,
    if_changed: IfChanged,
    environment: &Environment,
    allows: impl Fn(Option<&Entry>) -> Result<bool>,
) -> Result<()> {
    let key = object.key(&fold_name(name));
    let (stored, _) = environment.catalog.definitions_now()?;
    let before = stored.entries.0.get(&key);
    if !allows(before)? {
        return Ok(());
    } else if let Some(other) = before
        .filter(|other| other.object != object && [other.object, object].contains(&Object::Table))
    {
        return Err(query_error(format!("{name} is a {}", other.object.name()))
            .help(format!("write DROP {} {name}", other.object.name().to_uppercase())));
    } else if object == Object::Function {
        let mut after = Entries::clone(&stored.entries);
        after.set(key.clone(), entry.clone());
        check_tables_have_functions(after, name, environment)?;
    }
    environment.transaction()?.set_entry(key, before, entry, if_changed)
}

/// Fails if a table needs the function `name` as it was before `entries`.
fn check_tables_have_functions(
    entries: Entries,
    name: &str,
    environment: &Environment,
) -> Result<()> {
    let store = &environment.catalog.database()?.store;
    let after = Stored::new(Arc::new(entries), store)?;
    for table in after.entries.all(Object::Table) {
        // One that is damaged has no say.
        let Ok(manifest) = environment.catalog.manifest(&store.table(&table.folder)) else {
            continue;
        };
        after.shape(manifest.definition.clone(), environment).map_err(|error| {
            let message =
                format!("the table {} needs the function {name}: {}", table.name, error.message);
            Error { message, ..error }.help("change or drop that column first")
        })?;
    }
    Ok(())
}

/// Runs `MAINTAIN` or `RELOAD`, which commit by themselves. Returns any notices.
fn keep_up(name: &Ident, upkeep: Upkeep, environment: &Environment) -> Result<Vec<String>> {
    let table = environment.table(name)?;
    if environment.transaction()?.defer(&table, upkeep) {
        return Ok(vec!["it will run once the transaction has committed".to_owned()]);
    }
    Maintenance::new(table, environment)?.keep_up(upkeep)
}

fn checked(
    definition: Definition,
    stored: &Stored,
    environment: &Environment,
) -> Result<Definition> {
    if definition.columns.iter().all(|own| own.expression.is_some()) {
        return Err(query_error("a table needs a column that is not derived")
            .help("add one, or drop the table"));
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
        let error = query_error(format!(
            "the function {name} is this session's own, and any process must be able to compute a table's columns"
        ));
        return Err(error.help("store it with CREATE FUNCTION, in SQL or Rhai"));
    }
    stored.shape(Arc::new(definition.clone()), environment).map(|_| definition)
}

pub fn run(name: &Ident, action: &Action, environment: &Environment) -> Result<Outcome> {
    let stored = environment.stored()?;
    let mut outcome = Outcome::default();
    let edit = |edit: &dyn Fn(&mut Definition) -> Result<()>| {
        redefine(&environment.table(name)?, environment, edit)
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
            let definition = checked(definition, &stored, environment).point(name.span)?;
            let table = environment.transaction()?.create_table(definition)?;
            if let Some(rows) = rows {
                let loader = Loader::new(table.clone(), environment)?;
                // Executors know nothing of a table that is yet to be made, so they would guess its types.
                let plan = match columns.is_empty() {
                    true => crate::cluster::fetched(rows.plan, &environment.engine)?,
                    false => rows.plan,
                };
                outcome = loader.insert(loader.conform(plan, &[], false)?, None)?;
                outcome.notices.splice(..0, rows.notices);
            }
            let entry = Entry {
                object: Object::Table,
                name: name.value.clone(),
                sql: String::new(),
                secret: None,
                folder: table.folder.clone(),
                is_paused: false,
                stops_at_late_rows: false,
            };
            let if_changed = match replace {
                None => IfChanged::Conflict,
                Some(true) => IfChanged::Replace,
                Some(false) => IfChanged::Keep,
            };
            put((Object::Table, &name.value), Some(entry), if_changed, environment, |before| {
                is_free(name, *replace, before.is_some())
            })?;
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
                    query_error(format!("{column} is still needed: without it, {}", error.message))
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
                        return Err(query_error(format!(
                            "the index {} exists already",
                            index.name
                        ))
                        .help("drop it first, or give this one another name"));
                    }
                    false => definition.indexes.push(index),
                }
                Ok(())
            })
            .point(name.span)?;
        }
        Action::Reload => outcome.notices = keep_up(name, Upkeep::Reload, environment)?,
        Action::Maintain(until) => {
            let millis = DataType::Timestamp(arrow::datatypes::TimeUnit::Millisecond, None);
            let until = until
                .as_ref()
                .map(|own| bind::ticks(own, &millis, environment).point(own.span()))
                .transpose()?;
            outcome.notices = keep_up(name, Upkeep::Maintain(until), environment)?;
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
    let folded = fold_name(&name.value);
    let definition = |table: Arc<Table>| {
        environment.catalog.manifest(&table).map(|manifest| (manifest.definition.clone(), table))
    };
    let found: Vec<(Arc<Definition>, Arc<Table>)> = match table {
        Some(table) => vec![definition(environment.table(table)?)?],
        None => {
            let store = &environment.catalog.database()?.store;
            let stored = environment.stored()?;
            let tables = stored.entries.all(Object::Table).map(|entry| store.table(&entry.folder));
            // A damaged table is passed over.
            tables.filter_map(|table| definition(table).ok()).collect()
        }
    };
    let (definitions, tables): (Vec<_>, Vec<_>) = found.into_iter().unzip();
    let mut holders = tables
        .iter()
        .zip(&definitions)
        .filter(|(_, own)| own.indexes.iter().any(|index| fold_name(&index.name) == folded));
    match (holders.next(), holders.next()) {
        (Some((table, _)), None) => redefine(table, environment, |own| {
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
        _ => Err(query_error(format!("several tables have an index {name}"))
            .help(format!("write DROP INDEX {name} ON its table"))),
    }
    .point(name.span)
}
