//! `pg_catalog` and `information_schema`, as far as clients use them to see what there is.
//!
//! They are views of three small frames, which are made afresh for each query that needs them.

mod rewrite;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use postgres_types::Type;
use sha2::{Digest, Sha256};
use sqlparser::ast::Ident;
use thence_files::Result;
use thence_files::input::{Extent, Frame, fold_name};
use thence_files::output::to_text;
use thence_sql::{Foreign, Piece, Request, Script, Session, Statement};
use thence_store::Object;

use super::commands::{State, VERSION};
use super::values::{TYPES, modifier, type_of};

/// Begins each name that is added to a session, so that none hides a user's.
const PREFIX: &str = "_pg_";
const LONGEST_QUERY: usize = 100_000;

const FUNCTIONS: [&str; 22] = [
    "version",
    "current_database",
    "current_catalog",
    "current_schema",
    "current_user",
    "current_role",
    "session_user",
    "current_setting",
    "pg_backend_pid",
    "pg_get_userbyid",
    "pg_encoding_to_char",
    "pg_get_expr",
    "pg_get_indexdef",
    "pg_is_in_recovery",
    "pg_table_is_visible",
    "format_type",
    "to_regclass",
    "to_regtype",
    "regclassout",
    "regtypeout",
    "quote_ident",
    "pg_get_viewdef",
];

/// By name, without the prefix.
static VIEWS: LazyLock<BTreeMap<&str, Statement>> = LazyLock::new(|| {
    let view = |text: &'static str| {
        let (name, query) = text.split_once(" AS\n")?;
        Some((
            name,
            Script::parse("the catalog", query).expect("its SQL is ours").statements.pop()?,
        ))
    };
    include_str!("views.sql").split("CREATE VIEW _pg_").skip(1).filter_map(view).collect()
});

fn has_table(name: &str) -> bool {
    VIEWS.contains_key(name)
}

/// Whether a name with no schema is Postgres's. Clients give the schema of all but the best known.
fn is_catalog_table(name: &str) -> bool {
    let others = [
        "pg_enum",
        "pg_range",
        "pg_proc",
        "pg_constraint",
        "pg_inherits",
        "pg_depend",
        "pg_extension",
        "pg_matviews",
        "pg_trigger",
        "pg_settings",
        "pg_collation",
    ];
    name.starts_with("pg_") && (has_table(name) || others.contains(&name))
}

/// The statement in our dialect, if it is a query that uses any of this.
pub fn rewritten(Piece { text, words, .. }: &Piece) -> Option<String> {
    let is_theirs = |(place, word): (usize, &String)| match (
        word.trim_matches('"'),
        words.get(place + 1).map(String::as_str),
    ) {
        ("pg_catalog" | "information_schema", Some("."))
        | (
            "current_user" | "session_user" | "current_schema" | "current_catalog" | "regclass"
            | "regtype",
            _,
        ) => true,
        (own, Some("(")) => {
            FUNCTIONS.contains(&own) || ["current_schemas", "pg_advisory_unlock_all"].contains(&own)
        }
        (own, _) => is_catalog_table(own),
    };
    let is_query = ["select", "with", "("].contains(&&*words[0]) && text.len() < LONGEST_QUERY;
    (is_query && words.iter().enumerate().any(is_theirs)).then(|| rewrite::rewrite(text))?
}

struct Relation {
    oid: String,
    schema: &'static str,
    name: String,
    /// Postgres's letter for it.
    kind: &'static str,
    /// For an index: its table's number, its method, and its statement.
    index: Option<[String; 3]>,
}

type Row = Vec<Option<String>>;

/// The same name has the same number in every query.
fn oid(name: &str) -> String {
    let hash = Sha256::digest(name);
    (u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]]) >> 1 | 1 << 20).to_string()
}

fn quoted(name: &str) -> String {
    let is_plain =
        name.chars().all(|own| own.is_ascii_lowercase() || own.is_ascii_digit() || own == '_')
            && !name.starts_with(char::is_numeric);
    if is_plain { name.to_owned() } else { Ident::with_quote('"', name).to_string() }
}

/// Every relation, and with `has_columns` each one's columns.
fn survey(session: &Session, has_columns: bool) -> Result<(Vec<Relation>, Vec<Row>)> {
    let (mut relations, mut columns, planner) =
        (Vec::new(), Vec::new(), session.planner(Extent::Sample)?);
    let Some(database) = &session.catalog.database else { return Ok((relations, columns)) };
    let stored = database.stored()?;
    let entries = stored
        .entries
        .0
        .values()
        .filter(|own| [Object::Table, Object::View, Object::Source].contains(&own.object));
    let named = entries
        .map(|own| ("public", &*own.name, (own.object == Object::Table).then_some(&own.folder)));
    for (schema, name, folder) in
        named.chain(thence_sql::tables::system_tables().map(|own| ("system", own, None)))
    {
        let (number, definition) = (
            oid(&format!("{schema}.{name}")),
            folder
                .and_then(|own| database.store.table(own).snapshot().ok())
                .map(|own| own.definition.clone()),
        );
        relations.push(Relation {
            oid: number.clone(),
            schema,
            name: name.to_owned(),
            kind: if folder.is_some() { "r" } else { "v" },
            index: None,
        });
        for index in definition.iter().flat_map(|own| &own.indexes) {
            let names = index.columns.iter().map(|own| quoted(own));
            let sql = format!(
                "CREATE INDEX {} ON {} USING {} ({})",
                quoted(&index.name),
                quoted(name),
                index.method.name(),
                names.collect::<Vec<_>>().join(", ")
            );
            let about = Some([number.clone(), index.method.name().to_owned(), sql]);
            relations.push(Relation {
                oid: oid(&format!("{name} {}", index.name)),
                schema,
                name: index.name.clone(),
                kind: "i",
                index: about,
            });
        }
        // A view whose file has gone is still listed.
        let query = if schema == "system" {
            format!("FROM system.{name}")
        } else {
            format!("FROM {}", Ident::with_quote('"', name))
        };
        let found = has_columns
            .then(|| planner.schema(&Script::parse("query", &query).ok()?.statements[0]).ok())
            .flatten();
        for (place, field) in found.iter().flat_map(|own| own.fields().iter().enumerate()) {
            let column = definition.as_ref().and_then(|own| own.columns.get(place));
            let facts = [
                number.clone(),
                (place + 1).to_string(),
                field.name().clone(),
                type_of(field.data_type()).oid().to_string(),
                modifier(field.data_type()).to_string(),
                column.is_some_and(|own| own.not_null).to_string(),
            ];
            columns.push(
                facts
                    .map(Some)
                    .into_iter()
                    .chain([
                        column.and_then(|own| own.default.clone()),
                        column.and_then(|own| own.expression.clone()),
                    ])
                    .collect(),
            );
        }
    }
    Ok((relations, columns))
}

/// A column's name ends in `#` if it is a number, and in `?` if it is a Boolean.
fn add_frame(session: &mut Session, name: &str, columns: &str, rows: &[Row]) -> Result<()> {
    let column = |(place, name): (usize, &str)| {
        let to = match name.chars().last() {
            Some('#') => DataType::Int64,
            Some('?') => DataType::Boolean,
            _ => DataType::Utf8,
        };
        Ok((
            name.trim_end_matches(['#', '?']).to_owned(),
            cast(&rows.iter().map(|own| own[place].as_deref()).collect::<StringArray>(), &to)?,
        ))
    };
    let batch = RecordBatch::try_from_iter(
        columns.split(' ').enumerate().map(column).collect::<Result<Vec<_>>>()?,
    )?;
    let frame = Arc::new(Frame {
        name: format!("{PREFIX}{name}"),
        schema: batch.schema(),
        batches: vec![batch],
    });
    let source = session.planner(Extent::Sample)?.declare(
        &frame.name,
        Request::of_frame(frame.clone()),
        None,
    )?;
    session.catalog.add_source(source);
    Ok(())
}

fn format_type(oid: u32, modifier: Option<i32>) -> Option<String> {
    let (_, array, name, _) =
        TYPES.into_iter().find(|own| own.0.oid() == oid || own.1.oid() == oid)?;
    let digits = modifier
        .filter(|own| *own >= 4 && oid == Type::NUMERIC.oid())
        .map(|own| format!("({},{})", (own - 4) >> 16, (own - 4) & 0xffff));
    Some(format!(
        "{name}{}{}",
        digits.unwrap_or_default(),
        if array.oid() == oid { "[]" } else { "" }
    ))
}

/// One of [`FUNCTIONS`], on its arguments as text.
fn call(
    name: &str,
    arguments: &[Option<&str>],
    state: &State,
    relations: &[Relation],
) -> Option<String> {
    let argument = |place: usize| *arguments.get(place)?;
    let relation = || relations.iter().find(|own| Some(&*own.oid) == argument(0));
    Some(match name {
        "version" => format!("PostgreSQL {VERSION}"),
        "current_database" | "current_catalog" | "pg_get_userbyid" => "thence".to_owned(),
        "current_schema" => "public".to_owned(),
        "current_user" | "current_role" | "session_user" => state.user.clone(),
        "current_setting" => state.show(argument(0)?).ok()?,
        "pg_backend_pid" => state.process.to_string(),
        "pg_encoding_to_char" => "UTF8".to_owned(),
        "pg_is_in_recovery" => "false".to_owned(),
        "pg_table_is_visible" => (relation()?.schema == "public").to_string(),
        "pg_get_expr" => argument(0)?.to_owned(),
        "pg_get_indexdef" => relation()?.index.as_ref()?[2].clone(),
        "format_type" | "regtypeout" => {
            format_type(argument(0)?.parse().ok()?, argument(1).and_then(|own| own.parse().ok()))?
        }
        "regclassout" => quoted(&relation()?.name),
        "quote_ident" => quoted(argument(0)?),
        "to_regtype" => TYPES
            .into_iter()
            .find(|own| [own.0.name(), own.2].contains(&argument(0).unwrap_or_default()))?
            .0
            .oid()
            .to_string(),
        "to_regclass" => {
            let (schema, name) = argument(0)?.split_once('.').unwrap_or(("public", argument(0)?));
            let is_it = |own: &&Relation| {
                own.schema == schema.trim_matches('"')
                    && fold_name(&own.name) == fold_name(name.trim_matches('"'))
            };
            relation().or(relations.iter().find(is_it))?.oid.clone()
        }
        // A definition may have a password in it.
        _ => return None,
    })
}

/// Gives a session all that a [`rewritten`] query may name.
pub fn add(session: &mut Session, state: &State, query: &str) -> Result<()> {
    let (relations, columns) =
        survey(session, ["pg_attr", "_columns"].iter().any(|own| query.contains(own)))?;
    let relation = |own: &Relation| {
        let about = (0..3).map(|place| own.index.as_ref().map(|all| all[place].clone()));
        [&own.oid, own.schema, &own.name, own.kind]
            .map(|own| Some(own.to_owned()))
            .into_iter()
            .chain(about)
            .collect()
    };
    let types = TYPES.into_iter().flat_map(|(own, array, _, bytes)| {
        let row = |kind: &Type, bytes: i16, item: u32, array: u32| {
            vec![
                kind.oid().to_string(),
                kind.name().to_owned(),
                bytes.to_string(),
                item.to_string(),
                array.to_string(),
            ]
        };
        [row(&own, bytes, 0, array.oid()), row(&array, -1, own.oid(), 0)]
            .map(|own| own.into_iter().map(Some).collect())
    });
    add_frame(
        session,
        "relations",
        "oid# nspname relname relkind parent# method definition",
        &relations.iter().map(relation).collect::<Vec<_>>(),
    )?;
    add_frame(
        session,
        "columns",
        "attrelid# attnum# attname atttypid# atttypmod# attnotnull? initial expression",
        &columns,
    )?;
    add_frame(
        session,
        "types",
        "oid# typname typlen# typelem# typarray#",
        &types.collect::<Vec<_>>(),
    )?;
    VIEWS
        .iter()
        .try_for_each(|(name, own)| session.catalog.add_query(&format!("{PREFIX}{name}"), own))?;
    for name in FUNCTIONS {
        let returns = match name {
            "pg_backend_pid" | "to_regclass" | "to_regtype" => DataType::Int64,
            "pg_is_in_recovery" | "pg_table_is_visible" => DataType::Boolean,
            _ => DataType::Utf8,
        };
        session.catalog.add_function(Foreign {
            name: format!("{PREFIX}{name}"),
            returns,
            is_pure: true,
            handle: Box::new(()),
        })?;
    }
    let state = state.clone();
    session.caller = Some(Arc::new(move |function, arguments, rows| {
        let texts = arguments.iter().map(|own| to_text(own)).collect::<Result<Vec<_>>>()?;
        let value = |row: usize| {
            let own: Vec<_> = texts
                .iter()
                .map(|own| own.is_valid(row).then(|| own.as_string::<i32>().value(row)))
                .collect();
            call(&function.name[PREFIX.len()..], &own, &state, &relations)
        };
        Ok(Arc::new((0..rows).map(value).collect::<StringArray>()) as ArrayRef)
    }));
    Ok(())
}
