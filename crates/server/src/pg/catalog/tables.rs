//! The tables of Postgres's catalog: which there are, their columns, and the views that stand for
//! them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use thence_engine::Catalog;
use thence_error::Result;
use thence_parser::{Script, Statement};
use thence_store::Object;

use super::{PREFIX, SCHEMAS};
use crate::codes::{NO_TABLE, refuse};

pub struct PgTable {
    /// The name of the view that stands for the table in a session.
    pub view: String,
    /// All the columns that Postgres has, each with the mark of its type.
    columns: Vec<&'static str>,
    /// Whether the table lists a kind of object that no database of ours has.
    pub is_empty: bool,
    query: Statement,
}

impl PgTable {
    /// Every table of Postgres's also has the hidden column `tableoid`.
    pub fn has_column(&self, name: &str) -> bool {
        name == "tableoid" || self.columns.iter().any(|column| split_mark(column).0 == name)
    }
}

/// Splits a column into its name and its type. The type is marked by a final `#`, `?` or `[]`, and
/// is text if there is no mark.
pub fn split_mark(column: &str) -> (&str, &'static str) {
    [("#", "BIGINT"), ("?", "BOOLEAN"), ("[]", "TEXT[]")]
        .into_iter()
        .find_map(|(mark, data_type)| Some((column.strip_suffix(mark)?, data_type)))
        .unwrap_or((column, "TEXT"))
}

fn no_rows(columns: &[&str]) -> String {
    let nulls = columns.iter().map(|column| {
        let (name, data_type) = split_mark(column);
        format!("NULL::{data_type} AS \"{name}\"")
    });
    format!("SELECT {} WHERE false", nulls.collect::<Vec<_>>().join(", "))
}

/// The catalog's tables by name. Those of `information_schema` have the prefix
/// `information_schema_`.
static TABLES: LazyLock<BTreeMap<&str, PgTable>> = LazyLock::new(|| {
    let views: BTreeMap<&str, &str> = include_str!("views.sql")
        .split("CREATE VIEW _pg_")
        .filter_map(|view| view.split_once(" AS\n"))
        .collect();
    let mut listed: Vec<(&str, Vec<&str>)> = Vec::new();
    let lines = include_str!("tables.txt").lines().filter(|line| !line.starts_with('#'));
    for word in lines.flat_map(str::split_whitespace) {
        match word.strip_suffix(':') {
            Some(name) => listed.push((name, Vec::new())),
            None => listed.last_mut().expect("a table's name comes first").1.push(word),
        }
    }
    let table = |(name, columns): (&'static str, Vec<&'static str>)| {
        let sql = views.get(name).map_or_else(|| no_rows(&columns), |sql| (*sql).to_owned());
        let query =
            Script::parse("the catalog", &sql).expect("its SQL is ours").statements.pop()?;
        let is_empty = !views.contains_key(name);
        Some((name, PgTable { view: format!("{PREFIX}{name}"), columns, is_empty, query }))
    };
    listed.into_iter().filter_map(table).collect()
});

/// The table of Postgres's that has this name. `schema` is empty if the query gives none.
pub fn find(schema: &str, name: &str) -> Option<&'static PgTable> {
    match schema {
        "information_schema" => TABLES.get(&*format!("{schema}_{name}")),
        "" | "pg_catalog" if name.starts_with("pg_") => TABLES.get(name),
        _ => None,
    }
}

/// The table of Postgres's that a query means, or `None` if the name is the user's.
pub fn resolve(schema: &str, name: &str, catalog: &Catalog) -> Result<Option<&'static PgTable>> {
    match find(schema, name) {
        Some(_) if schema.is_empty() && catalog.has(Object::Table, name)? => Ok(None),
        None if SCHEMAS.contains(&schema) => {
            Err(refuse(NO_TABLE, format!("there is no table {schema}.{name}"))
                .help("thence has only part of Postgres's catalog; see the tables in system"))
        }
        found => Ok(found),
    }
}

/// The table that a session calls by this name.
pub fn of_view(view: &str) -> Option<&'static PgTable> {
    TABLES.get(view.strip_prefix(PREFIX)?)
}

/// Adds the views that a translated query names, and those that they may build on.
pub fn add(catalog: &mut Catalog, query: &str) -> Result<()> {
    TABLES
        .values()
        .filter(|table| !table.is_empty || query.contains(&table.view))
        .try_for_each(|table| catalog.definitions.add_query(&table.view, &table.query))
}
