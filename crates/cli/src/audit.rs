//! `thence audit`: tests a query or a program for look-ahead, by running it on cut-off data.

use std::str::FromStr;
use std::sync::Arc;

use clap::Args;
use serde_json::{Value, json};
use thence_engine::Planner;
use thence_error::{Error, ErrorKind, Result};
use thence_files::input::{Extent, Format};
use thence_files::text::quote;
use thence_kernels::{Span, Zone};
use thence_lookahead::{AuditSubject, Difference, Example, Finding, Program, Question};
use thence_plan::file_table::Request;
use thence_plan::source::{Declared, Source};
use thence_runtime::Progress;

use crate::arguments::{Limits, choice};
use crate::check::{Answer, Asked, Judged, each_query};
use crate::progress;
use crate::script::Statements;
use crate::summary::count;

pub const EXAMPLES: &str = "\
Examples:
  A script that declares its sources:
    thence audit -f features.sql

  Any program. It gets cut copies of the files, and writes CSV to {out}:
    thence audit --source prices=prices.csv --known prices=date \\
        --source filings=filings.csv --known filings=filed --time date \\
        -- python features.py {prices} {filings} {out}";

const FORMATS: &[(&str, (Format, &str))] = &[
    ("csv", (Format::Csv, "csv")),
    ("tsv", (Format::Tsv, "tsv")),
    ("parquet", (Format::Parquet, "parquet")),
    ("jsonl", (Format::Jsonl, "jsonl")),
    ("arrow", (Format::Arrow, "arrow")),
    ("xlsx", (Format::Xlsx, "xlsx")),
];

/// How many cells of a row an example shows.
const CELLS: usize = 8;

#[derive(Args)]
pub struct Audit {
    #[command(flatten)]
    statements: Statements,
    /// A program and its arguments, with {NAME} for each source and {out} for the result
    #[arg(last = true, value_name = "PROGRAM", conflicts_with_all = ["query", "file"])]
    program: Vec<String>,

    /// A file, folder or glob that the job reads
    #[arg(long, value_name = "NAME=FILE", value_parser = named::<String>, help_heading = "Sources")]
    source: Vec<(String, String)>,
    /// A source's column of known times; a source with none is static
    #[arg(long, value_name = "NAME=COL", value_parser = named::<String>, help_heading = "Sources")]
    known: Vec<(String, String)>,
    /// A source's rows are usable only from known + D
    #[arg(long, value_name = "NAME=D", value_parser = named::<Span>, help_heading = "Sources")]
    delay: Vec<(String, Span)>,
    /// The zone of a source's times that have none
    #[arg(long, value_name = "NAME=ZONE", value_parser = named::<Zone>, help_heading = "Sources")]
    timezone: Vec<(String, Zone)>,
    /// What the program writes to {out}
    #[arg(long, value_name = "FORMAT", default_value = "csv", value_parser = choice(FORMATS), help_heading = "Sources")]
    out_format: (Format, &'static str),

    #[command(flatten)]
    asked: Asked,
    /// How many times to cut at
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=10_000), help_heading = "Look-ahead")]
    cuts: u16,
    #[command(flatten)]
    answer: Answer,
    #[command(flatten)]
    resources: Limits,
}

fn named<T: FromStr<Err: std::fmt::Display>>(text: &str) -> Result<(String, T), String> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() && !value.is_empty() => {
            Ok((name.to_owned(), value.parse().map_err(|cause: T::Err| cause.to_string())?))
        }
        _ => Err("write the source's name first, as in prices=…".to_owned()),
    }
}

pub fn run(arguments: Audit) -> u8 {
    let question = Question::from(arguments.asked.clone());
    let judge = |planner: &Planner, job: AuditSubject<'_>, label: String| {
        let done = Progress::default();
        let work =
            || thence_lookahead::audit(planner, job, &question, arguments.cuts.into(), &done);
        Ok(judged(label, progress::show(!arguments.answer.quiet, || done.fraction(), work)?))
    };
    arguments.answer.give(&question, || {
        let mut session = arguments.statements.session(arguments.resources.clone().into(), None)?;
        let planner = session.planner(Extent::Whole)?;
        let sources = arguments.sources(&planner)?;
        if arguments.program.is_empty() {
            sources
                .into_iter()
                .for_each(|(source, _)| session.catalog.definitions.add_source(source));
            return each_query(session, &arguments.statements, |session, statement| {
                judge(
                    &session.planner(Extent::Whole)?,
                    AuditSubject::Query(statement),
                    statement.label(),
                )
            });
        }
        let sources = sources.into_iter().map(|(source, path)| (Arc::new(source), path)).collect();
        let program = Program::new(arguments.program.clone(), sources, arguments.out_format)?;
        Ok(vec![judge(&planner, AuditSubject::Program(&program), arguments.program[0].clone())?])
    })
}

impl Audit {
    /// Returns the sources that the flags declare, each with its path.
    fn sources(&self, planner: &Planner) -> Result<Vec<(Source, String)>> {
        fn names<T>(pairs: &[(String, T)]) -> Vec<&String> {
            pairs.iter().map(|(name, _)| name).collect()
        }
        fn of<T: Clone>(pairs: &[(String, T)], name: &str) -> Option<T> {
            pairs.iter().find(|(source, _)| source == name).map(|(_, value)| value.clone())
        }
        let sources = names(&self.source);
        let timed = names(&self.known);
        for (flag, given, (needs, among)) in [
            ("source", &sources, ("source", &sources)),
            ("known", &timed, ("source", &sources)),
            ("delay", &names(&self.delay), ("known", &timed)),
            ("timezone", &names(&self.timezone), ("known", &timed)),
        ] {
            for (index, name) in given.iter().enumerate() {
                let refuse = |problem: String, help: String| {
                    Err(Error::new(ErrorKind::Usage, format!("--{flag} names {name} {problem}"))
                        .help(help))
                };
                if given[..index].contains(name) {
                    return refuse("twice".to_owned(), "give it once".to_owned());
                } else if !among.contains(name) {
                    return refuse(
                        format!("but no --{needs} does"),
                        format!("add --{needs} {name}=…"),
                    );
                }
            }
        }
        let declare = |(name, path): &(String, String)| {
            let delay = of(&self.delay, name);
            let zone = of(&self.timezone, name);
            let times = of(&self.known, name).map(|known| Declared {
                known,
                delay,
                zone,
                ..Declared::default()
            });
            Ok((planner.declare(name, Request::of(path.clone()), times)?, path.clone()))
        };
        self.source.iter().map(declare).collect()
    }
}

/// Turns the result of an audit into the text and JSON that are printed.
pub fn judged(label: String, audit: thence_lookahead::Audit) -> Judged {
    let thence_lookahead::Audit { time, columns, cuts, rows, finding, notices } = audit;
    let (verdict, difference, refusal) = match &finding {
        None => ("passed", None, None),
        Some(Finding::Undeclared(error)) => ("undeclared", None, Some(error.clone())),
        Some(Finding::Unrepeatable(difference)) => {
            let message = format!(
                "{label} is not repeatable: two runs on the same data differ in {}",
                summary(difference, "")
            );
            let help = format!(
                "{}\nfix its random seeds and its clock, then audit it again",
                example(&difference.example)
            );
            (
                "unrepeatable",
                Some(difference),
                Some(Error::new(ErrorKind::LookAhead, message).help(help)),
            )
        }
        Some(Finding::LookAhead(difference)) => {
            let failed = difference.cuts;
            let all_cuts = count(cuts.len() as u64, "cut");
            let qualifier = if failed > 1 { "up to " } else { "" };
            let message = format!(
                "{label} looks ahead: at {failed} of {all_cuts}, later data changed {}",
                summary(difference, qualifier)
            );
            (
                "look-ahead",
                Some(difference),
                Some(Error::new(ErrorKind::LookAhead, message).help(example(&difference.example))),
            )
        }
    };
    let json = json!({
        "ok": finding.is_none(),
        "job": label,
        "time": time,
        "verdict": verdict,
        "cuts": cuts,
        "rows": rows,
        "difference": difference.map(difference_json),
        "refusal": refusal.as_ref().map(Error::json),
        "notices": notices,
    });
    let lines = cuts.first().zip(cuts.last()).map(|(first, last)| {
        format!(
            "{label}: no look-ahead found in {}, at {} from {first} to {last}",
            count(rows, "row"),
            count(cuts.len() as u64, "cut")
        )
    });
    Judged {
        columns,
        lines: lines.into_iter().collect(),
        refusals: refusal.into_iter().collect(),
        notices,
        json,
    }
}

/// Describes what differs, and in how many rows. `qualifier` goes before each count.
fn summary(Difference { columns, removed, added, .. }: &Difference, qualifier: &str) -> String {
    let mut parts: Vec<String> = columns
        .iter()
        .map(|change| {
            format!("{} ({qualifier}{})", quote(&change.column), count(change.rows, "row"))
        })
        .collect();
    let rows = [(*removed, "only with it"), (*added, "only without it")]
        .into_iter()
        .filter(|(rows, _)| *rows > 0);
    let rows: Vec<String> =
        rows.map(|(rows, side)| format!("{qualifier}{} {side}", count(rows, "row"))).collect();
    parts.extend((!rows.is_empty()).then(|| format!("the set of rows ({})", rows.join(", "))));
    parts.join(", ")
}

/// Describes the first row that differs between two runs.
fn example(Example { cut, names, rows, places }: &Example) -> String {
    let cells = |row: &[Option<String>], indices: &mut dyn Iterator<Item = usize>| {
        let cell = |index: usize| {
            format!(
                "{} = {}",
                names[index],
                row[index].as_deref().map_or("null".to_owned(), shortened)
            )
        };
        indices.take(CELLS).map(cell).collect::<Vec<_>>().join(", ")
    };
    let runs = match cut {
        Some(cut) => ["on the whole data".to_owned(), format!("cut off at {cut}")],
        None => ["in the first run", "in the second run"].map(str::to_owned),
    };
    match rows {
        [Some(first), Some(second)] => {
            let same = cells(first, &mut (0..names.len()).filter(|index| !places.contains(index)));
            let [first, second] =
                [first, second].map(|row| cells(row, &mut places.iter().copied()));
            format!("the first such row has {same}\n{}, {first}\n{}, {second}", runs[0], runs[1])
        }
        _ => {
            let side = usize::from(rows[0].is_none());
            let row = cells(rows[side].as_deref().unwrap_or_default(), &mut (0..names.len()));
            format!(
                "the first such row has {row}\nit is there {}, but not {}",
                runs[side],
                runs[1 - side]
            )
        }
    }
}

fn shortened(text: &str) -> String {
    if text.chars().count() > 40 || text.contains([',', '\n']) {
        quote(text)
    } else {
        text.to_owned()
    }
}

fn difference_json(
    Difference { cuts, columns, changed, removed, added, example }: &Difference,
) -> Value {
    let row = |side: usize| {
        let cells = example.rows[side].as_ref()?.iter().map(|cell| json!(cell));
        Some(example.names.iter().cloned().zip(cells).collect::<Value>())
    };
    json!({
        "cuts": cuts,
        "columns": columns.iter().map(|change| (change.column.clone(), change.rows)).collect::<Value>(),
        "changed": changed,
        "removed": removed,
        "added": added,
        "example": {"cut": example.cut, "whole": row(0), "other": row(1)},
    })
}
