//! `thence sql`: runs a script's statements in order, or opens the prompt.

use std::path::PathBuf;

use clap::{Args, ValueHint};
use thence_error::{Error, ErrorKind, Result};
use thence_lookahead::Question;
use thence_parser::Statement;

use crate::execution::Execution;
use crate::flags::{ClusterFlag, OutputFlags, QuestionFlags, ResourceFlags};
use crate::repl;
use crate::script::ScriptFlags;

pub const EXAMPLES: &str = "\
Examples:
  Each price with the latest filing that was known by then:
    thence sql \"SELECT p.*, f.eps FROM 'prices.csv' p ASOF LEFT JOIN 'filings.csv' f
                ON p.tic = f.tic AND p.date >= f.filed LATEST BY f.period\"

  A summary of more than fits in memory:
    thence sql \"SELECT sym, median(price) FROM 'trades/*.parquet' GROUP BY ALL\" --memory 1GB

  A script, with its last result in a file:
    thence sql -f signal.sql -o signal.parquet";

#[derive(Args)]
pub struct SqlCommand {
    #[command(flatten)]
    statements: ScriptFlags,

    /// Set rows that cannot be read or computed aside in this file, and go on
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    rejects: Option<PathBuf>,

    /// Refuse to run a query that `thence check` cannot prove
    #[arg(long, help_heading = "Look-ahead")]
    check: bool,
    #[command(flatten)]
    question: QuestionFlags,

    #[command(flatten)]
    output: OutputFlags,

    #[command(flatten)]
    resources: ResourceFlags,
    #[command(flatten)]
    cluster: ClusterFlag,
}

pub fn run(arguments: SqlCommand) -> Result<()> {
    let SqlCommand { statements, output, rejects, resources, check, question, cluster } = arguments;
    let question = Question::from(question);
    if !check && (question.time.is_some() || !question.allowed.is_empty()) {
        return Err(Error::new(ErrorKind::Usage, "--time and --allow belong to --check")
            .help("add --check"));
    }
    let execution = Execution { is_quiet: output.quiet, question: check.then_some(question) };
    let open = || {
        let mut session = statements.session(resources.clone().into(), rejects.clone())?;
        cluster.cluster().map(|cluster| session.catalog.cluster = cluster).map(|()| session)
    };
    let script = match statements.read()? {
        Some(script) => script,
        None if output.output.is_none() => {
            return repl::run(open()?, &output.options()?, &execution);
        }
        None => return Err(nothing_to_write()),
    };

    script.check_ends_transactions()?;

    // A file takes the last result, and any before it are printed.
    let last = script.statements.iter().rposition(Statement::gives_rows);
    let requested = output.options()?;
    let printed = OutputFlags::default().options()?;
    if output.output.is_some() && last.is_none() {
        return Err(nothing_to_write());
    }
    let mut session = open()?;
    for (index, statement) in script.statements.iter().enumerate() {
        let options =
            if output.output.is_none() || Some(index) == last { &requested } else { &printed };
        execution.run(&mut session, statement, options).map_err(|error| {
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
