//! `thence audit`: tests a query or a program for look-ahead, by running it on cut-off data.

use std::str::FromStr;
use std::sync::Arc;

use clap::Args;
use thence_engine::Planner;
use thence_error::{Error, ErrorKind, Result};
use thence_files::input::{Extent, Format};
use thence_kernels::{Span, Zone};
use thence_lookahead::{AuditSubject, Judgement, Program, Question, parse_cuts};
use thence_plan::file_table::Request;
use thence_plan::source::{Declared, Source};
use thence_runtime::Progress;

use crate::flags::{QuestionFlags, ResourceFlags, choice};
use crate::judging::{AnswerFlags, each_query};
use crate::progress;
use crate::script::ScriptFlags;

pub const EXAMPLES: &str = "\
Examples:
  A script that declares its sources:
    thence audit -f features.sql

  Any program. It gets cut copies of the files, and writes CSV to {out}:
    thence audit --source prices=prices.csv --known prices=date \\
        --source filings=filings.csv --known filings=filed --time date \\
        -- python features.py {prices} {filings} {out}";

#[derive(Args)]
pub struct AuditCommand {
    #[command(flatten)]
    statements: ScriptFlags,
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
    #[arg(long, value_name = "FORMAT", default_value = "csv", value_parser = choice::<Format>(), help_heading = "Sources")]
    out_format: Format,

    #[command(flatten)]
    question: QuestionFlags,
    /// How many times to cut at
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = parse_cuts, help_heading = "Look-ahead")]
    cuts: usize,
    #[command(flatten)]
    answer: AnswerFlags,
    #[command(flatten)]
    resources: ResourceFlags,
}

fn named<T: FromStr<Err: std::fmt::Display>>(text: &str) -> Result<(String, T), String> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() && !value.is_empty() => {
            Ok((name.to_owned(), value.parse().map_err(|cause: T::Err| cause.to_string())?))
        }
        _ => Err("write the source's name first, as in prices=…".to_owned()),
    }
}

pub fn run(arguments: AuditCommand) -> u8 {
    let question = Question::from(arguments.question.clone());
    let judge = |planner: &Planner, job: AuditSubject<'_>, label: String| {
        let done = Progress::default();
        let work = || thence_lookahead::audit(planner, job, &question, arguments.cuts, &done);
        let shown = (!arguments.answer.quiet).then_some(&done);
        Ok(Judgement::of_audit(&label, progress::show(shown, work)?))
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

impl AuditCommand {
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
