//! Runs one statement of `thence sql`, from a script or from the prompt.

use thence_engine::Session;
use thence_error::{ErrorKind, Result, printable};
use thence_exec::Outcome;
use thence_files::input::Extent;
use thence_files::output::WriteOptions;
use thence_lookahead::Question;
use thence_parser::Statement;

use crate::terminal::{note, print, report};
use crate::{progress, table};

/// How each statement is run.
pub struct Execution {
    /// Whether progress and notices are left out.
    pub is_quiet: bool,
    /// With a question, a query must first pass `check`.
    pub question: Option<Question>,
}

impl Execution {
    /// Runs a statement, and prints whatever it has to show.
    pub fn run(
        &self,
        session: &mut Session,
        statement: &Statement,
        output: &WriteOptions,
    ) -> Result<Outcome> {
        if let Some(question) = self.question.as_ref().filter(|_| statement.has_query()) {
            let planner = session.planner(Extent::Sample)?;
            let mut leaks = thence_lookahead::check(&planner, statement, question)?.leaks;
            if let Some(last) = leaks.pop() {
                leaks.iter().for_each(|leak| report(&leak.error));
                return Err(last.error);
            }
        }
        let progress = session.progress();
        let outcome = progress::show((!self.is_quiet).then_some(&progress), || {
            session.execute(statement, output)
        })?;
        if let Some(preview) = &outcome.preview {
            show(table::render(preview).as_bytes())?;
        }
        for line in outcome.text.iter().flat_map(|text| text.lines()) {
            show((printable(line) + "\n").as_bytes())?;
        }
        outcome.notices.iter().filter(|_| !self.is_quiet).for_each(|notice| note(notice));
        Ok(outcome)
    }
}

/// Prints, unless the reader has gone. The rest of the script must run either way.
fn show(bytes: &[u8]) -> Result<()> {
    print(bytes)
        .or_else(|error| if error.kind == ErrorKind::ClosedPipe { Ok(()) } else { Err(error) })
}
