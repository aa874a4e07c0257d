//! Where a command's statements come from.

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};

use clap::{Args, ValueHint};
use thence_engine::Session;
use thence_engine::tables::Database;
use thence_error::{Error, ErrorKind, Result};
use thence_parser::Script;
use thence_runtime::Resources;

#[derive(Args)]
pub struct ScriptFlags {
    /// Statements, separated by semicolons [default: standard input]
    #[arg(conflicts_with = "file", allow_hyphen_values = true, value_parser = query)]
    query: Option<String>,

    /// Read the statements from a file
    #[arg(short, long, value_hint = ValueHint::FilePath)]
    file: Option<PathBuf>,

    /// The folder of a database, with its tables, sources, views and functions
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    db: Option<PathBuf>,
}

impl ScriptFlags {
    /// Opens a session, on the database if `--db` names one. See [`Session::new`].
    pub fn session(&self, resources: Resources, rejects: Option<PathBuf>) -> Result<Session> {
        let database =
            self.db.as_ref().map(|folder| Database::open(folder, &resources)).transpose()?;
        let mut session = Session::new(resources, rejects)?;
        session.catalog.database = database;
        Ok(session)
    }

    /// Reads and parses the statements. Returns `None` if none are given and standard input is a
    /// terminal.
    pub fn read(&self) -> Result<Option<Script>> {
        match (&self.query, &self.file) {
            (Some(query), _) => Script::parse("query", query).map(Some),
            (None, Some(file)) => read(file).map(Some),
            (None, None) if std::io::stdin().is_terminal() => Ok(None),
            (None, None) => read(Path::new("-")).map(Some),
        }
    }
}

/// A query may begin with a comment, but one word after two dashes is a mistyped flag.
fn query(text: &str) -> Result<String, &'static str> {
    let is_flag = text.starts_with('-') && !text.contains('\n');
    if is_flag { Err("there is no such flag") } else { Ok(text.to_owned()) }
}

fn read(path: &Path) -> Result<Script> {
    let mut bytes = Vec::new();
    let is_stdin = path == Path::new("-");
    let name = if is_stdin { "standard input".into() } else { path.to_string_lossy() };
    let read = match is_stdin {
        true => std::io::stdin().read_to_end(&mut bytes),
        false => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read.map_err(|cause| Error::io("read the script", cause).in_file(&name))?;
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    if is_damaged || text.contains('\0') {
        let error = Error::new(ErrorKind::Malformed, "the script is not UTF-8");
        return Err(error.in_file(&name).help("save it as UTF-8"));
    }
    Script::parse(&name, &text)
}
