//! Statements that may hold a password. Each is kept in a file of its own, which only its owner can
//! read, and which goes when the statement is dropped.

use std::io::ErrorKind::{NotFound, PermissionDenied};

use thence_error::Result;
use thence_storage::stamped;

use crate::catalog::Update;
use crate::envelope::Envelope;
use crate::{DatabaseFolder, Entry};

pub(crate) const FOLDER: &str = "secrets";

const ENVELOPE: Envelope =
    Envelope { kind: "secret", version: "1", cure: "drop what it defines, and create that again" };

/// Kafka's passwords, keys and tokens are settings whose names have one of these.
const SECRET_SETTINGS: [&str; 3] = ["sasl", "ssl.key", "password"];

/// Whether a statement may hold a password: it has a secret setting, or a URL with a user.
pub(crate) fn is_confidential(sql: &str) -> bool {
    let sql = sql.to_lowercase();
    let has_user =
        |rest: &str| rest.split(['/', '\'']).next().is_some_and(|host| host.contains('@'));
    let mut urls = sql.split("://").skip(1).peekable();
    (urls.peek().is_some() && SECRET_SETTINGS.iter().any(|name| sql.contains(name)))
        || sql.contains("sasl.")
        || urls.any(has_user)
}

impl DatabaseFolder {
    /// Returns the entry, with its statement moved to a private file if it may hold a password.
    pub fn conceal(&self, entry: Entry) -> Result<Entry> {
        if !is_confidential(&entry.sql) {
            return Ok(entry);
        }
        let name = format!("{FOLDER}/{}.sql", stamped(self.store.now()));
        let write = || {
            let mut file = self.store.storage.create_private(&name)?;
            file.write_all(&ENVELOPE.seal(entry.sql.as_bytes()))?;
            file.finish()
        };
        write().map_err(self.store.failed("write to", &name))?;
        Ok(Entry { sql: String::new(), secret: Some(name), ..entry })
    }

    /// Returns the statement that created an entry. The outer error is the storage's, and may be
    /// transient. The inner one says why this user cannot have this statement.
    pub fn sql_of(&self, entry: &Entry) -> Result<Result<String>> {
        let Some(name) = &entry.secret else { return Ok(Ok(entry.sql.clone())) };
        let failed = self.store.failed("read", name);
        let bytes = match self.store.storage.read(name, None) {
            Err(cause) if matches!(cause.kind(), PermissionDenied | NotFound) => {
                return Ok(Err(failed(cause).help(format!(
                    "the {} {} has a password, so only the user who created it can use it",
                    entry.object.name(),
                    entry.name
                ))));
            }
            bytes => bytes.map_err(failed)?,
        };
        let sql = ENVELOPE.open(&bytes).map(|sql| String::from_utf8_lossy(sql).into_owned());
        Ok(sql.map_err(|error| error.in_file(&self.store.storage.label(name))))
    }
}

/// Moves the statements with passwords, which format 1 kept in the catalog, to private files.
pub(crate) fn move_out(database: &DatabaseFolder) -> Result<()> {
    let entries = database.entries()?;
    for (key, exposed) in entries.0.iter().filter(|(_, entry)| is_confidential(&entry.sql)) {
        let concealed = database.conceal(exposed.clone())?;
        let is_moved = database.journal.update(|catalog| {
            let entries = vec![(key.clone(), Some(concealed.clone()))];
            let is_unchanged = catalog.entries.0.get(key) == Some(exposed);
            Ok(is_unchanged.then(|| Update { entries, ..Update::default() }))
        })?;
        if !is_moved {
            concealed.secret.iter().try_for_each(|name| database.discard(name))?;
        }
        database.journal.condense()?;
    }
    Ok(())
}
