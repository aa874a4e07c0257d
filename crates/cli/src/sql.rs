//! `thence sql`.

use std::io::{IsTerminal, Read};
use std::path::Path;

use thence_files::output::WriteOptions;
use thence_files::{Error, ErrorKind, Result};
use thence_sql::{Outcome, Script, Session, Statement};

use crate::arguments::{Output, Sql};
use crate::{note, print, progress, repl, table};

pub fn run(arguments: Sql) -> Result<()> {
    let Sql { query, file, output, rejects, resources } = arguments;
    let script = match (query, file) {
        (Some(query), _) => Script::parse("query", &query)?,
        (None, Some(file)) => read_script(&file)?,
        (None, None) if !std::io::stdin().is_terminal() => read_script(Path::new("-"))?,
        (None, None) if output.output.is_none() => {
            return repl::run(Session::new(resources.into(), rejects)?, &output);
        }
        (None, None) => return Err(nothing_to_write()),
    };

    // A file takes the last result, and any before it are printed.
    let last = script.statements.iter().rposition(Statement::gives_rows);
    let (own, printed) = (output.options()?, Output::default().options()?);
    if output.output.is_some() && last.is_none() {
        return Err(nothing_to_write());
    }
    let mut session = Session::new(resources.into(), rejects)?;
    for (index, statement) in script.statements.iter().enumerate() {
        let options = if output.output.is_none() || Some(index) == last { &own } else { &printed };
        execute(&mut session, &script, statement, options, output.quiet)?;
    }
    Ok(())
}

fn nothing_to_write() -> Error {
    Error::new(ErrorKind::Usage, "-o names a file, but there is no query whose rows to write")
        .help("give a SELECT, or leave out -o")
}

fn read_script(path: &Path) -> Result<Script> {
    let (mut bytes, is_stdin) = (Vec::new(), path == Path::new("-"));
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

/// Runs one statement, and prints whatever it has to show.
pub fn execute(
    session: &mut Session,
    script: &Script,
    statement: &Statement,
    options: &WriteOptions,
    quiet: bool,
) -> Result<Outcome> {
    let progress = session.progress();
    let outcome = progress::show(
        !quiet,
        || progress.fraction(),
        || session.execute(script, statement, options),
    )?;
    if let Some(preview) = &outcome.preview {
        print(table::render(preview).as_bytes())?;
    }
    for line in outcome.text.iter().flat_map(|text| text.lines()) {
        print((table::printable(line) + "\n").as_bytes())?;
    }
    outcome.notices.iter().filter(|_| !quiet).for_each(|notice| note(notice));
    Ok(outcome)
}
