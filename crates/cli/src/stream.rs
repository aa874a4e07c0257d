//! `thence stream`: runs one query as a stream, after the definitions that it needs.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use clap::{Args, ValueHint};
use thence_error::{Error, ErrorKind, Message, Result};
use thence_files::input::Share;
use thence_files::output::{OutputFormat, Target, WriteOptions};
use thence_live::{Options, Report, StreamJob, duration};

use crate::arguments::{Limits, Output, choice};
use crate::screen::Screen;
use crate::script::Statements;
use crate::summary::count;
use crate::{interrupt, note, say};

pub const EXAMPLES: &str = "\
Examples:
  One-minute bars of a file that is still being written:
    thence stream --follow \"
      CREATE SOURCE trades FROM 'trades.csv' WITH (known = 'ts', max_diff = '5s');
      SELECT sym, window_end, max(price) AS high
      FROM tumble(source => TABLE(trades), time_field => DESCRIPTOR(ts),
                  window_length => INTERVAL '1 minute')
      GROUP BY ALL\"

  Load the files and rows that are new since the last run:
    thence stream --db db \"INSERT INTO orders FROM 'inbox'\"

  A job that writes each row exactly once, however often it is killed:
    thence stream -f signal.sql -o kafka://localhost:9092/signals --checkpoint signal.state";

pub const LATE: &[(&str, bool)] = &[("fail", false), ("drop", true)];
const REPLACED: &[(&str, bool)] = &[("fail", false), ("read", true)];

#[derive(Args)]
pub struct Stream {
    #[command(flatten)]
    statements: Statements,
    #[command(flatten)]
    pub live: Live,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    resources: Limits,
}

#[derive(Args)]
#[command(next_help_heading = "Stream")]
pub struct Live {
    /// Go on reading files and folders as they grow
    #[arg(long)]
    follow: bool,
    /// What to do at a file that was replaced or cut after its rows were taken [default: fail, or read with --follow]
    #[arg(long, value_name = "POLICY", value_parser = choice(REPLACED))]
    replaced: Option<bool>,
    /// Commit offsets, state and output together in this folder, and resume from it
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    checkpoint: Option<PathBuf>,
    /// The time between checkpoints [default: 1s, or 200ms into a table]
    #[arg(long, value_name = "D", value_parser = duration)]
    checkpoint_every: Option<Duration>,
    /// What to do at a row that comes after its watermark [default: fail, or drop with --late-file]
    #[arg(long, value_name = "POLICY", value_parser = choice(LATE))]
    late: Option<bool>,
    /// Keep late rows in this file
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    late_file: Option<PathBuf>,
    /// Set rows that cannot be read or computed aside in this file, and go on
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    rejects: Option<PathBuf>,
    /// Stop waiting for a partition that has had no row for this long; its next rows may be late
    #[arg(long, value_name = "D", value_parser = duration)]
    idle_timeout: Option<Duration>,
    /// Read one of N shares of each topic's partitions: those whose number leaves I when divided by N
    #[arg(long, value_name = "I/N", value_parser = shard)]
    shard: Option<Share>,
}

/// Parses `I/N`. `N/N` is the same as `0/N`, so that shards can be counted from 0 or from 1.
fn shard(text: &str) -> Result<Share, &'static str> {
    let numbers = text
        .split_once('/')
        .and_then(|halves| halves.0.parse::<usize>().ok().zip(halves.1.parse().ok()));
    let (index, count) = numbers
        .filter(|shard| shard.1 > 0 && shard.0 <= shard.1)
        .ok_or("write one such as 0/4: the shard, and how many there are")?;
    Ok(Share { index: index % count, count })
}

fn usage(message: &str, help: &str) -> Error {
    Error::new(ErrorKind::Usage, message).help(help)
}

impl Stream {
    pub fn options(&self) -> Result<Options> {
        let Live {
            follow,
            replaced,
            checkpoint,
            checkpoint_every,
            late,
            late_file,
            rejects,
            idle_timeout,
            shard,
        } = &self.live;
        let paths = [&self.output.output, late_file, rejects]
            .map(|output| output.as_ref().and_then(|path| std::path::absolute(path).ok()));
        if (0..3).any(|index| paths[index].is_some() && paths[..index].contains(&paths[index])) {
            return Err(usage(
                "two outputs have one file",
                "give --output, --late-file and --rejects each its own",
            ));
        }
        let file = |path: &Option<PathBuf>| {
            path.clone().map(|path| WriteOptions::new(Target::File(path), None, None)).transpose()
        };
        let output = match self
            .output
            .output
            .as_ref()
            .and_then(|path| path.to_str())
            .filter(|path| path.starts_with("kafka://"))
        {
            Some(url) => thence_live::Output::topic(url, self.output.format)?,
            None => thence_live::Output::Write(self.output.options()?),
        };
        Ok(Options {
            output,
            follow: *follow,
            rereads_replaced: replaced.unwrap_or(*follow),
            checkpoint: checkpoint.clone(),
            pipeline: None,
            interval: *checkpoint_every,
            drops_late: late.unwrap_or(late_file.is_some()),
            late_file: file(late_file)?,
            rejects: file(rejects)?,
            idle_timeout: *idle_timeout,
            shard: *shard,
            status: None,
        })
    }
}

/// Returns notes on how many rows were dropped as late or rejected, and where they are kept.
pub fn omissions(report: &Report, options: &Options) -> Vec<String> {
    let kept = |file: &Option<WriteOptions>| match file.as_ref().map(|file| &file.target) {
        Some(Target::File(path)) => format!(", and kept in {}", path.display()),
        _ => String::new(),
    };
    let late = (report.late > 0)
        .then(|| format!("{} dropped{}", count(report.late, "late row"), kept(&options.late_file)));
    let bad = (report.rejected > 0)
        .then(|| format!("{} rejected{}", count(report.rejected, "row"), kept(&options.rejects)));
    late.into_iter().chain(bad).collect()
}

/// Runs the stream and returns the exit code, which is 130 if a signal stopped it.
pub fn run(arguments: Stream) -> Result<u8> {
    let mut options = arguments.options()?;
    let quiet = arguments.output.quiet;
    let statements =
        arguments.statements.read()?.map(|script| script.statements).unwrap_or_default();
    let Some((query, definitions)) = statements.split_last().filter(|(last, rest)| {
        (last.appends() || (last.has_query() && last.gives_rows()))
            && rest.iter().all(|statement| statement.defines() || statement.is_idempotent())
    }) else {
        return Err(usage(
            "a stream is one query, after any sources, views and functions",
            "end the script with a SELECT or an INSERT INTO, and make a table with CREATE TABLE IF NOT EXISTS",
        ));
    };
    if query.appends() && arguments.output.output.is_some() {
        return Err(usage(
            "the rows go to the table, and not to -o",
            "leave out -o, or the INSERT",
        ));
    } else if !query.appends() && options.interval.is_some() && options.checkpoint.is_none() {
        return Err(usage("--checkpoint-every needs a checkpoint", "add --checkpoint DIR"));
    }
    let screen = matches!(&options.output, thence_live::Output::Write(write) if write.format == OutputFormat::Table && !query.appends()).then(Screen::open);
    if let Some(screen) = &screen {
        options.output = thence_live::Output::Write(WriteOptions::to_memory(screen.clone()));
    }
    let stop = Arc::new(AtomicBool::new(false));
    let shown = screen.clone();
    let notify = move |notice: Message| match &shown {
        _ if quiet => {}
        Some(screen) => screen.beneath(|| note(&notice)),
        None => note(&notice),
    };
    let result = interrupt::cancels(stop.clone(), || {
        let mut session = arguments.statements.session(arguments.resources.into(), None)?;
        let job = StreamJob::new(options.clone(), &mut session, stop, Arc::new(notify))?;
        definitions.iter().try_for_each(|definition| {
            session.execute(definition, &Output::default().options()?).map(drop)
        })?;
        job.run(&session, query)
    });
    screen.iter().try_for_each(|screen| screen.close())?;
    let report = match result {
        Err(error) if error.kind == ErrorKind::Cancelled => return Ok(130),
        result => result?,
    };
    if !quiet {
        omissions(&report, &options).iter().for_each(|omission| note(omission));
        let end = if report.has_ended { "" } else { "; stopped before the end of the input" };
        say(format_args!(
            "{} read, {} written{end}",
            count(report.read, "row"),
            count(report.written, "row")
        ));
    }
    Ok(if report.has_ended { 0 } else { 130 })
}
