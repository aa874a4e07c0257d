//! Runs a request's statements, and keeps track of those that have committed.

use std::sync::{Arc, Mutex};

use serde::Serialize;
use serde_json::{Value, json};
use thence_engine::Session;
use thence_error::{Error, Result, lock};
use thence_exec::Outcome;
use thence_parser::{Control, Statement};
use thence_runtime::cancellation::check_cancelled;

use super::replies::error_json;
use crate::running::{ResultPart, execute};
use crate::server::Server;

/// How much of a statement's text is quoted to identify it.
const EXCERPT_CHARACTERS: usize = 120;

/// A statement that has changed what other sessions see.
#[derive(Serialize)]
struct Write {
    /// The statement's position in the script, from 1.
    statement: usize,
    sql: String,
    row_count: Option<u64>,
}

/// The writes of a script that have committed, and so remain however it ends.
#[derive(Clone, Default)]
pub struct CommittedWrites(Arc<Mutex<Vec<Write>>>);

impl CommittedWrites {
    /// Returns the JSON of the error that ended the script, with the committed writes added.
    pub fn error_json(&self, error: &Error) -> Value {
        let mut details = error_json(error);
        details["committed"] = json!(*lock(&self.0));
        details
    }
}

fn excerpt(statement: &Statement) -> String {
    let sql = statement.sql();
    match sql.char_indices().nth(EXCERPT_CHARACTERS) {
        Some((end, _)) => format!("{}…", &sql[..end]),
        None => sql,
    }
}

/// Runs the statements, and passes the last one's result to `take`. Returns the last one's outcome,
/// with the notices of all.
pub fn run(
    server: &Server,
    session: &mut Session,
    statements: &[Statement],
    committed: &CommittedWrites,
    take: impl FnMut(ResultPart) -> Result<()> + Send + 'static,
) -> Result<Outcome> {
    let mut take = Some(take);
    let mut outcome = Outcome::default();
    // The writes of the open transaction, and how many it had at each savepoint.
    let mut pending = Vec::new();
    let mut savepoints = Vec::new();
    for (number, statement) in (1..).zip(statements) {
        check_cancelled()?;
        let writes = !session.catalog.is_only_read_by(statement);
        let latest = match take.take_if(|_| number == statements.len()) {
            Some(take) => execute(server, session, statement, take)?,
            None => execute(server, session, statement, |_| Ok(()))?,
        };
        if writes {
            let write =
                Write { statement: number, sql: excerpt(statement), row_count: latest.rows };
            pending.push(write);
        }
        let savepoint_index =
            |name| savepoints.iter().rposition(|(saved, _)| *saved == name).unwrap_or(0);
        match statement.control() {
            Some(Control::Rollback) => pending.clear(),
            Some(Control::Savepoint(name)) => savepoints.push((name, pending.len())),
            Some(Control::Release(name)) => savepoints.truncate(savepoint_index(name)),
            Some(Control::RollbackTo(name)) => {
                savepoints.truncate(savepoint_index(name) + 1);
                pending.truncate(savepoints.last().map_or(0, |(_, writes)| *writes));
            }
            _ => {}
        }
        if !session.catalog.in_transaction() {
            lock(&committed.0).append(&mut pending);
            savepoints.clear();
        }
        outcome.notices.extend(latest.notices);
        outcome = Outcome { notices: outcome.notices, ..latest };
    }
    Ok(outcome)
}
