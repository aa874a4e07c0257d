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
mod syntax;
mod tables;

use std::sync::Arc;

use thence_engine::{Catalog, Session};
use thence_error::Result;
use thence_parser::StatementText;
use thence_store::Object;

use self::survey::{CatalogSurvey, Detail};
use super::commands::SessionState;

/// The prefix of each name that is added to a session, so that none hides a user's.
const PREFIX: &str = "_pg_";
const SCHEMAS: [&str; 2] = ["pg_catalog", "information_schema"];

/// The types whose values are object ids, and are shown as the objects' names.
const OBJECT_TYPES: [&str; 4] = ["regclass", "regtype", "regnamespace", "regrole"];

/// A query, translated to our dialect.
pub struct Translation {
    pub text: String,
    /// An alternative text that leaves words such as `current_role` as columns. It is used if those
    /// columns exist.
    pub with_columns: Option<String>,
}

/// Whether a statement may need translating. This must be quick, since it runs on every statement.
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

/// Translates a query. Returns `None` if it turns out to name nothing of Postgres's.
pub fn translate(text: &str, catalog: &Catalog) -> Result<Option<Translation>> {
    if let Some(text) = rewrite::rewrite(text, catalog)? {
        return Ok(Some(Translation { text, with_columns: None }));
    }
    let replaced = names::replace(text, catalog, &[])?;
    let with_columns = names::replace(text, catalog, &functions::LIKELY_COLUMNS)?;
    let with_columns = (with_columns != replaced).then_some(with_columns);
    Ok((replaced != text).then_some(Translation { text: replaced, with_columns }))
}

/// Returns the session's name for the Postgres function of this name, if it is one. `schema` is
/// empty if the query gives none.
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
pub fn add(session: &mut Session, state: &SessionState, query: &str) -> Result<()> {
    let is_detailed = ["pg_attr", "_columns", "_size"].iter().any(|name| query.contains(name));
    let detail = if is_detailed { Detail::ColumnsAndSizes } else { Detail::NamesOnly };
    let survey = Arc::new(CatalogSurvey::of(session, state, detail)?);
    survey.add_frames(session)?;
    tables::add(&mut session.catalog, query)?;
    functions::add(session, survey)
}
