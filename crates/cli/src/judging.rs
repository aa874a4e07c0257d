//! What `thence check` and `thence audit` share: judging each query of a script, and printing the
//! judgements.

use clap::{Args, ValueEnum};
use serde_json::{Value, json};
use thence_engine::Session;
use thence_error::{Error, ErrorKind, Result};
use thence_lookahead::{Judgement, Question};
use thence_parser::Statement;

use crate::flags::OutputFlags;
use crate::script::ScriptFlags;
use crate::terminal::{note, print, report};

#[derive(Clone, Copy, ValueEnum)]
enum AnswerFormat {
    Text,
    Json,
}

#[derive(Args, Clone, Copy)]
pub struct AnswerFlags {
    /// How to print the answer
    #[arg(long, value_name = "FORMAT", default_value = "text", help_heading = "Output")]
    format: AnswerFormat,
    /// Print nothing but refusals and errors
    #[arg(short, long, help_heading = "Output")]
    pub quiet: bool,
}

/// Judges each query of a script, and runs only what the later ones need: its definitions.
pub fn each_query(
    mut session: Session,
    statements: &ScriptFlags,
    judge: impl Fn(&Session, &Statement) -> Result<Judgement>,
) -> Result<Vec<Judgement>> {
    let script = statements.read()?;
    let mut jobs = Vec::new();
    session.catalog.is_private = true;
    for statement in script.iter().flat_map(|script| &script.statements) {
        if statement.has_query() {
            jobs.push(judge(&session, statement)?);
        } else if statement.defines() {
            session.execute(statement, &OutputFlags::default().options()?)?;
        }
    }
    if jobs.is_empty() {
        return Err(Error::new(ErrorKind::Usage, "there is no query to judge")
            .help("give a SELECT after the sources, or name a script with -f"));
    }
    Ok(jobs)
}

impl AnswerFlags {
    /// Prints what `judge` finds. Returns the exit code: 0 if all is well, 1 for a refusal and 2
    /// for an error.
    pub fn give(self, question: &Question, judge: impl FnOnce() -> Result<Vec<Judgement>>) -> u8 {
        let outcome = thence_error::guard(judge).and_then(|jobs| {
            question.check_allowed(jobs.iter().map(|job| &job.columns[..]))?;
            Ok(jobs)
        });
        let is_ok =
            outcome.as_ref().is_ok_and(|jobs| jobs.iter().all(|job| job.refusals.is_empty()));
        // The exit code carries the verdict, whether or not anyone is still reading.
        let line = |text: &str| _ = print(format!("{text}\n").as_bytes());
        match (&outcome, self.format) {
            (Ok(judged), AnswerFormat::Json) => {
                let jobs: Vec<&Value> = judged.iter().map(|job| &job.json).collect();
                line(&format!("{:#}", json!({"ok": is_ok, "jobs": jobs})));
            }
            (Err(error), AnswerFormat::Json) => {
                line(&format!("{:#}", json!({"ok": false, "error": error.json()})))
            }
            (Err(error), AnswerFormat::Text) => report(error),
            (Ok(judged), AnswerFormat::Text) => {
                for Judgement { lines, refusals, notices, .. } in judged {
                    let lines = lines.iter().filter(|_| refusals.is_empty() && !self.quiet);
                    lines.for_each(|text| line(&thence_error::printable(text)));
                    refusals.iter().for_each(report);
                    notices.iter().filter(|_| !self.quiet).for_each(|notice| note(notice));
                }
            }
        }
        if outcome.is_err() { 2 } else { u8::from(!is_ok) }
    }
}
