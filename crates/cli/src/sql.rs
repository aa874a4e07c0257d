//! `thence sql`: runs a script's statements in order, or opens the prompt.

use thence_engine::Session;
use thence_error::{Error, ErrorKind, Result};
use thence_exec::Outcome;
use thence_files::output::WriteOptions;
use thence_lookahead::Question;
use thence_parser::Statement;

use crate::arguments::{Output, Sql};
use crate::{check, note, print, progress, repl, report, table};

pub fn run(arguments: Sql) -> Result<()> {
    let Sql { statements, output, rejects, resources, check, asked, place } = arguments;
    let question = Question::from(asked);
    if !check && (question.time.is_some() || !question.allowed.is_empty()) {
        return Err(Error::new(ErrorKind::Usage, "--time and --allow belong to --check")
            .help("add --check"));
    }
    let question = check.then_some(&question);
    let open = || {
        let mut session = statements.session(resources.clone().into(), rejects.clone())?;
        place.cluster().map(|cluster| session.catalog.cluster = cluster).map(|()| session)
    };
    let script = match statements.read()? {
        Some(script) => script,
        None if output.output.is_none() => {
            return repl::run(open()?, &output, question);
        }
        None => return Err(nothing_to_write()),
    };

    script.check_ends_transactions()?;

    // A file takes the last result, and any before it are printed.
    let last = script.statements.iter().rposition(Statement::gives_rows);
    let requested = output.options()?;
    let printed = Output::default().options()?;
    if output.output.is_some() && last.is_none() {
        return Err(nothing_to_write());
    }
    let mut session = open()?;
    for (index, statement) in script.statements.iter().enumerate() {
        let options =
            if output.output.is_none() || Some(index) == last { &requested } else { &printed };
        execute(&mut session, statement, (options, output.quiet), question).map_err(|error| {
            // The statement is not done, so this is more than a reader that has had enough.
            match error.kind {
                ErrorKind::ClosedPipe => Error { kind: ErrorKind::Io, ..error },
                _ => error,
            }
        })?;
    }
    Ok(())
}

fn nothing_to_write() -> Error {
    Error::new(ErrorKind::Usage, "-o names a file, but there is no query whose rows to write")
        .help("give a SELECT, or leave out -o")
}

/// Prints, unless the reader has gone. The rest of the script must run either way.
fn show(bytes: &[u8]) -> Result<()> {
    print(bytes)
        .or_else(|error| if error.kind == ErrorKind::ClosedPipe { Ok(()) } else { Err(error) })
}

/// Runs one statement, and prints whatever it has to show. With a `question`, a query must first
/// pass `check`.
pub fn execute(
    session: &mut Session,
    statement: &Statement,
    (options, quiet): (&WriteOptions, bool),
    question: Option<&Question>,
) -> Result<Outcome> {
    if let Some(question) = question.filter(|_| statement.has_query()) {
        let mut leaks = check::verdict(session, statement, question)?.leaks;
        if let Some(last) = leaks.pop() {
            leaks.iter().for_each(|leak| report(&leak.error));
            return Err(last.error);
        }
    }
    let progress = session.progress();
    let outcome =
        progress::show(!quiet, || progress.fraction(), || session.execute(statement, options))?;
    if let Some(preview) = &outcome.preview {
        show(table::render(preview).as_bytes())?;
    }
    for line in outcome.text.iter().flat_map(|text| text.lines()) {
        show((thence_error::printable(line) + "\n").as_bytes())?;
    }
    outcome.notices.iter().filter(|_| !quiet).for_each(|notice| note(notice));
    Ok(outcome)
}
