//! Running a request's statements, and keeping track of those that have committed.

use std::sync::{Arc, Mutex};

use serde::Serialize;
use serde_json::{Value, json};
use thence_files::cancellation::check_cancelled;
use thence_files::{Error, Result, lock};
use thence_sql::{Control, Outcome, Session, Statement};

use super::error_json;
use crate::Server;
use crate::running::{ResultPart, execute};

/// So much of a statement's text is enough to know it by.
const EXCERPT_CHARACTERS: usize = 120;

/// A statement that has changed what other sessions see.
#[derive(Serialize)]
struct Write {
    /// Its place in the script, from 1.
    statement: usize,
    sql: String,
    row_count: Option<u64>,
}

/// The writes of a script that stay, however it ends.
#[derive(Clone, Default)]
pub struct Committed(Arc<Mutex<Vec<Write>>>);

impl Committed {
    /// The error that has ended the script, with them.
    pub fn beside(&self, error: &Error) -> Value {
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

/// Gives `take` the result of the last statement, whose outcome it returns with the notices of all.
pub fn run(
    server: &Arc<Server>,
    session: &mut Session,
    statements: &[Statement],
    committed: &Committed,
    take: impl FnMut(ResultPart) -> Result<()> + Send + 'static,
) -> Result<Outcome> {
    let mut take = Some(take);
    let mut outcome = Outcome::default();
    // The writes of the open transaction, and how many it had at each savepoint.
    let mut pending = Vec::new();
    let mut savepoints = Vec::new();
    for (number, statement) in (1..).zip(statements) {
        check_cancelled()?;
        let writes = !statement.only_reads(&session.catalog);
        let latest = match take.take_if(|_| number == statements.len()) {
            Some(take) => execute(server, session, statement, take)?,
            None => execute(server, session, statement, |_| Ok(()))?,
        };
        if writes {
            let write =
                Write { statement: number, sql: excerpt(statement), row_count: latest.rows };
            pending.push(write);
        }
        let place = |name| savepoints.iter().rposition(|(saved, _)| *saved == name).unwrap_or(0);
        match statement.control() {
            Some(Control::Rollback) => pending.clear(),
            Some(Control::Savepoint(name)) => savepoints.push((name, pending.len())),
            Some(Control::Release(name)) => savepoints.truncate(place(name)),
            Some(Control::RollbackTo(name)) => {
                savepoints.truncate(place(name) + 1);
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
