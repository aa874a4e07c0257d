//! Detecting that a table was replaced after a stream loaded it.
//!
//! A stream's state goes with its table, so it loads a new table of that name from the first row.
//! But `CREATE OR REPLACE TABLE t AS FROM t` keeps the rows and loses the state. To notice that, a
//! stream leaves an empty file outside the table: `loads/STREAM/FOLDER`.

use std::io;

use thence_error::{Error, ErrorKind, Result, message};
use thence_store::Table;

use super::start_again;

/// The marker files that say which tables of one name a stream has loaded.
pub struct Loads<'t> {
    pub table: &'t Table,
    /// A hash of the stream and of its table's name.
    pub stream: String,
}

impl Loads<'_> {
    fn folder(&self) -> String {
        format!("loads/{}", self.stream)
    }

    fn name(&self) -> &str {
        self.table.folder.rsplit('/').next().unwrap_or_default()
    }

    fn failed(&self, doing: &str, cause: io::Error) -> Error {
        Error::io(doing, cause).in_file(&self.table.store.storage.label(&self.folder()))
    }

    pub fn record(&self) -> Result<()> {
        let name = format!("{}/{}", self.folder(), self.name());
        let created = self.table.store.storage.create_if_absent(&name, &[]);
        created.map(drop).map_err(|cause| self.failed("write the database", cause))
    }

    /// Checks a stream that is new to the table. Fails if the table may already have the stream's
    /// rows, copied from an earlier table of the same name.
    pub fn check_first(&self) -> Result<()> {
        let manifest = self.table.snapshot()?;
        if !manifest.jobs.is_empty() || manifest.all().next().is_none() {
            return Ok(());
        }
        let loaded = self.table.store.storage.list(&self.folder());
        let loaded = loaded.map_err(|cause| self.failed("read the database", cause))?;
        if loaded.is_empty() || loaded.iter().any(|folder| folder == self.name()) {
            return Ok(());
        }
        let message = format!(
            "{} has been replaced since this stream loaded it, and may have those rows still",
            manifest.definition.name
        );
        Err(Error::new(ErrorKind::Usage, message)
            .help(message!("empty the table, or if it has none of them, {}", start_again())))
    }
}
