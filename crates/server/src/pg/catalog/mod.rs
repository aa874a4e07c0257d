//! `pg_catalog` and `information_schema`, as far as clients use them to see what there is.
//!
//! A query that mentions them is translated in one of two ways:
//!
//! - One that reads nothing but the catalog is Postgres's SQL, and is [rewritten](rewrite) as ours.
//! - Any other is the user's, in our dialect. Only [the names](names) that are Postgres's change.
//!
//! Either way, a name that is not known here is left for the engine to refuse, and a name that the
//! user has defined is the user's unless its schema says otherwise.

mod empty;
mod functions;
mod names;
mod rewrite;
mod survey;
mod tables;

use std::sync::Arc;

use thence_files::Result;
use thence_sql::{Catalog, Session, StatementText};
use thence_store::Object;

use super::commands::State;
use survey::Survey;

/// Begins each name that is added to a session, so that none hides a user's.
const PREFIX: &str = "_pg_";
const SCHEMAS: [&str; 2] = ["pg_catalog", "information_schema"];

/// The types whose values are numbers of objects, and are shown as their names.
const OBJECT_TYPES: [&str; 4] = ["regclass", "regtype", "regnamespace", "regrole"];

/// A query in our dialect.
pub struct Translation {
    pub text: String,
    /// The same with words such as `current_role` left as columns, which they are if that can be planned.
    pub with_columns: Option<String>,
}

/// Whether a statement may need translating. It is quick, as every statement is asked.
pub fn is_mentioned(StatementText { words, .. }: &StatementText) -> bool {
    let is_postgres = |(index, word): (usize, &String)| {
        let word = word.trim_matches('"');
        let is_call = words.get(index + 1).is_some_and(|next| next == "(");
        word.starts_with("pg_")
            || SCHEMAS.contains(&word)
            || OBJECT_TYPES.contains(&word)
            || functions::KEYWORDS.contains(&word)
            || (is_call && functions::find(word).is_some())
    };
    ["select", "with", "from", "values", "("].contains(&&*words[0])
        && words.iter().enumerate().any(is_postgres)
}

/// `None` if, after all, the query names nothing of Postgres's.
pub fn translate(text: &str, catalog: &Catalog) -> Result<Option<Translation>> {
    if let Some(text) = rewrite::rewrite(text, catalog)? {
        return Ok(Some(Translation { text, with_columns: None }));
    }
    let replaced = names::replace(text, catalog, &[])?;
    let with_columns = names::replace(text, catalog, &functions::LIKELY_COLUMNS)?;
    let with_columns = (with_columns != replaced).then_some(with_columns);
    Ok((replaced != text).then_some(Translation { text: replaced, with_columns }))
}

/// What a session calls the function of Postgres's that has this name, if it is one.
/// `schema` is empty if the query gives none.
fn function_name(schema: &str, name: &str, catalog: &Catalog) -> Result<Option<String>> {
    let is_users = || catalog.has(Object::Function, name);
    Ok(match (schema, functions::find(name)) {
        ("pg_catalog", Some(_)) => Some(format!("{PREFIX}{name}")),
        ("", Some(_)) if !is_users()? => Some(format!("{PREFIX}{name}")),
        // `pg_catalog.lower` is our own `lower`, and is never a user's function.
        ("pg_catalog", None) if !is_users()? => Some(name.to_owned()),
        _ => None,
    })
}

/// Gives a session all that a [translated](translate) query may name.
pub fn add(session: &mut Session, state: &State, query: &str) -> Result<()> {
    let is_detailed = ["pg_attr", "_columns", "_size"].iter().any(|name| query.contains(name));
    let survey = Arc::new(Survey::of(session, state, is_detailed)?);
    survey.add_frames(session)?;
    tables::add(&mut session.catalog, query)?;
    functions::add(session, survey)
}
