//! `thence check`, and what it shares with `thence audit` and `thence sql --check`.

use clap::Args;
use serde_json::{Value, json};
use thence_engine::Session;
use thence_error::{Error, ErrorKind, Result, Setting, message};
use thence_files::input::{Extent, fold_name};
use thence_lookahead::{Question, Verdict};
use thence_parser::Statement;
use thence_runtime::Resources;

use crate::arguments::{Output, choice};
use crate::script::Statements;
use crate::{note, print, report};

pub const EXAMPLES: &str = "\
Examples:
  Each price with the latest filing that was known by then:
    thence check \"
      CREATE SOURCE prices  FROM 'prices.csv'  WITH (key = 'tic', known = 'date');
      CREATE SOURCE filings FROM 'filings.csv' WITH (key = 'tic', known = 'filed', event = 'period');
      SELECT p.*, f.eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic\"

  A training set, whose label looks ahead on purpose:
    thence check -f training.sql --time date --allow next_return";

/// The most lines of a proof that are printed as text. JSON has them all.
const PROOF_LINES: usize = 12;

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    statements: Statements,
    #[command(flatten)]
    asked: Asked,
    #[command(flatten)]
    answer: Answer,
}

#[derive(Args, Clone)]
pub struct Asked {
    /// The result's column of known times [default: the leftmost source's]
    #[arg(long, value_name = "COL", help_heading = "Look-ahead")]
    time: Option<String>,
    /// A column that looks ahead on purpose, such as a training label
    #[arg(long, value_name = "COL", value_delimiter = ',', help_heading = "Look-ahead")]
    allow: Vec<String>,
}

impl From<Asked> for Question {
    fn from(Asked { time, allow }: Asked) -> Self {
        Self { time, allowed: allow }
    }
}

#[derive(Args, Clone, Copy)]
pub struct Answer {
    /// How to print the answer
    #[arg(long = "format", value_name = "FORMAT", default_value = "text", value_parser = choice(&[("text", false), ("json", true)]), action = clap::ArgAction::Set, help_heading = "Output")]
    is_json: bool,
    /// Print nothing but refusals and errors
    #[arg(short, long, help_heading = "Output")]
    pub quiet: bool,
}

/// The outcome of checking or auditing one query or program, ready to print.
pub struct Judged {
    pub columns: Vec<String>,
    /// What is printed if there are no refusals.
    pub lines: Vec<String>,
    pub refusals: Vec<Error>,
    pub notices: Vec<String>,
    pub json: Value,
}

pub fn run(Check { statements, asked, answer }: Check) -> u8 {
    let question = Question::from(asked);
    answer.give(&question, || {
        let session = statements.session(Resources::new(None, None, None), None)?;
        each_query(session, &statements, |session, statement| {
            Ok(judged(statement, verdict(session, statement, &question)?))
        })
    })
}

pub fn verdict(session: &Session, statement: &Statement, question: &Question) -> Result<Verdict> {
    thence_lookahead::check(&session.planner(Extent::Sample)?, statement, question)
}

/// Judges each query of a script, and runs only what the later ones need: its definitions.
pub fn each_query(
    mut session: Session,
    statements: &Statements,
    judge: impl Fn(&Session, &Statement) -> Result<Judged>,
) -> Result<Vec<Judged>> {
    let script = statements.read()?;
    let mut jobs = Vec::new();
    session.catalog.is_private = true;
    for statement in script.iter().flat_map(|script| &script.statements) {
        if statement.has_query() {
            jobs.push(judge(&session, statement)?);
        } else if statement.defines() {
            session.execute(statement, &Output::default().options()?)?;
        }
    }
    if jobs.is_empty() {
        return Err(Error::new(ErrorKind::Usage, "there is no query to judge")
            .help("give a SELECT after the sources, or name a script with -f"));
    }
    Ok(jobs)
}

/// Turns the prover's verdict on a statement into the text and JSON that are printed.
pub fn judged(statement: &Statement, verdict: Verdict) -> Judged {
    let json = verdict.json(&statement.label());
    let Verdict { time, columns, leaks, proof, notices } = verdict;
    let claim = time.map_or("it reads nothing that changes".to_owned(), |time| {
        format!("nothing in a row was known after its {time}")
    });
    let mut lines = vec![format!("{}: point in time, as {claim}", statement.label())];
    let shown = if proof.len() > PROOF_LINES { PROOF_LINES - 1 } else { PROOF_LINES };
    lines.extend(proof.iter().take(shown).map(|line| format!("  {line}")));
    lines
        .extend((proof.len() > shown).then(|| format!("  and {} more steps", proof.len() - shown)));
    Judged {
        columns,
        lines,
        refusals: leaks.into_iter().map(|leak| leak.error).collect(),
        notices,
        json,
    }
}

/// Fails if `--allow` names a column that is not in `columns`. A mistyped name allows nothing, and
/// should not look as if it did.
pub fn check_allowed<'c>(
    question: &Question,
    columns: impl Iterator<Item = &'c String> + Clone,
) -> Result<()> {
    let is_absent =
        |name: &&String| !columns.clone().any(|column| fold_name(column) == fold_name(name));
    question.allowed.iter().find(is_absent).map_or(Ok(()), |name| {
        let names: Vec<&str> = columns.clone().map(String::as_str).collect();
        let error = thence_files::input::find_column(&names, name).expect_err("it is absent");
        Err(Error {
            message: message!(
                "{} names {}, which is not a column of the result",
                Setting::Allow,
                format!("{name:?}")
            ),
            ..error
        })
    })
}

impl Answer {
    /// Prints what `judge` finds. Returns the exit code: 0 if all is well, 1 for a refusal and 2
    /// for an error.
    pub fn give(self, question: &Question, judge: impl FnOnce() -> Result<Vec<Judged>>) -> u8 {
        let outcome = thence_error::guard(judge).and_then(|jobs| {
            // A job that was not run has no columns to show.
            if jobs.iter().all(|job| !job.columns.is_empty()) {
                check_allowed(question, jobs.iter().flat_map(|job| &job.columns))?;
            }
            Ok(jobs)
        });
        let is_ok =
            outcome.as_ref().is_ok_and(|jobs| jobs.iter().all(|job| job.refusals.is_empty()));
        // The exit code carries the verdict, whether or not anyone is still reading.
        let line = |text: &str| _ = print(format!("{text}\n").as_bytes());
        match (&outcome, self.is_json) {
            (Ok(judged), true) => {
                let jobs: Vec<&Value> = judged.iter().map(|job| &job.json).collect();
                line(&format!("{:#}", json!({"ok": is_ok, "jobs": jobs})));
            }
            (Err(error), true) => {
                line(&format!("{:#}", json!({"ok": false, "error": error.json()})))
            }
            (Err(error), false) => report(error),
            (Ok(judged), false) => {
                for Judged { lines, refusals, notices, .. } in judged {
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
