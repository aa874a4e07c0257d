//! `thence check`, and what it shares with `thence audit` and `thence sql --check`.

use clap::Args;
use serde_json::{Value, json};
use thence_files::input::{Extent, fold_name};
use thence_files::{Error, ErrorKind, Resources, Result};
use thence_lookahead::{Question, Verdict};
use thence_sql::{Session, Statement};

use crate::arguments::{Output, choice};
use crate::script::Statements;
use crate::{note, print, report, table};

pub const EXAMPLES: &str = "\
Examples:
  Each price with the latest filing that was known by then:
    thence check \"
      CREATE SOURCE prices  FROM 'prices.csv'  WITH (key = 'tic', known = 'date');
      CREATE SOURCE filings FROM 'filings.csv' WITH (key = 'tic', known = 'filed', event = 'period');
      SELECT p.*, f.eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic\"

  A training set, whose label looks ahead on purpose:
    thence check -f training.sql --time date --allow next_return";

/// A longer proof shows its first lines, and JSON has them all.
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

/// The answer for one query or program.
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
    let mut all = Vec::new();
    session.catalog.is_private = true;
    for statement in script.iter().flat_map(|script| &script.statements) {
        if statement.has_query() {
            all.push(judge(&session, statement)?);
        } else if statement.defines() {
            session.execute(statement, &Output::default().options()?)?;
        }
    }
    if all.is_empty() {
        return Err(Error::new(ErrorKind::Usage, "there is no query to judge")
            .help("give a SELECT after the sources, or name a script with -f"));
    }
    Ok(all)
}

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

/// A mistyped `--allow` allows nothing, but should not pass for one that does.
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
            message: format!("--allow names {name:?}, which is not a column of the result"),
            ..error
        })
    })
}

impl Answer {
    /// Prints what `judge` finds. The code is 0 if all is well, 1 for a refusal and 2 for an error.
    pub fn give(self, question: &Question, judge: impl FnOnce() -> Result<Vec<Judged>>) -> u8 {
        let found = thence_files::guard(judge).and_then(|all| {
            // A job that was not run has no columns to show.
            if all.iter().all(|own| !own.columns.is_empty()) {
                check_allowed(question, all.iter().flat_map(|own| &own.columns))?;
            }
            Ok(all)
        });
        let is_ok = found.as_ref().is_ok_and(|all| all.iter().all(|own| own.refusals.is_empty()));
        // The code is the answer, whether or not anyone is still reading.
        let line = |text: &str| _ = print(format!("{text}\n").as_bytes());
        match (&found, self.is_json) {
            (Ok(all), true) => {
                let jobs: Vec<&Value> = all.iter().map(|own| &own.json).collect();
                line(&format!("{:#}", json!({"ok": is_ok, "jobs": jobs})));
            }
            (Err(error), true) => {
                line(&format!("{:#}", json!({"ok": false, "error": error.json()})))
            }
            (Err(error), false) => report(error),
            (Ok(all), false) => {
                for Judged { lines, refusals, notices, .. } in all {
                    let lines = lines.iter().filter(|_| refusals.is_empty() && !self.quiet);
                    lines.for_each(|own| line(&table::printable(own)));
                    refusals.iter().for_each(report);
                    notices.iter().filter(|_| !self.quiet).for_each(|notice| note(notice));
                }
            }
        }
        if found.is_err() { 2 } else { u8::from(!is_ok) }
    }
}
