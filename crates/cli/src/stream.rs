//! `thence stream`: runs one query as a stream, after the definitions that it needs.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use clap::{Args, ValueHint};
use thence_error::{ErrorKind, Message, Result};
use thence_files::input::Share;
use thence_files::output::{OutputFormat, WriteOptions};
use thence_live::{
    GivenOptions, LatePolicy, Output, ReplacedPolicy, StreamScript, duration, omissions,
};
use thence_runtime::quantities::count;

use crate::flags::{OutputFlags, ResourceFlags, choice};
use crate::interrupt;
use crate::screen::Screen;
use crate::script::ScriptFlags;
use crate::terminal::{note, say};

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

#[derive(Args)]
pub struct StreamCommand {
    #[command(flatten)]
    statements: ScriptFlags,
    #[command(flatten)]
    live: LiveFlags,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    resources: ResourceFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Stream")]
struct LiveFlags {
    /// Go on reading files and folders as they grow
    #[arg(long)]
    follow: bool,
    /// What to do at a file that was replaced or cut after its rows were taken [default: fail, or read with --follow]
    #[arg(long, value_name = "POLICY", value_parser = choice::<ReplacedPolicy>())]
    replaced: Option<ReplacedPolicy>,
    /// Commit offsets, state and output together in this folder, and resume from it
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    checkpoint: Option<PathBuf>,
    /// The time between checkpoints [default: 1s, or 200ms into a table]
    #[arg(long, value_name = "D", value_parser = duration)]
    checkpoint_every: Option<Duration>,
    /// What to do at a row that comes after its watermark [default: fail, or drop with --late-file]
    #[arg(long, value_name = "POLICY", value_parser = choice::<LatePolicy>())]
    late: Option<LatePolicy>,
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

impl From<LiveFlags> for GivenOptions {
    fn from(flags: LiveFlags) -> Self {
        Self {
            follow: flags.follow,
            replaced: flags.replaced,
            checkpoint: flags.checkpoint,
            checkpoint_every: flags.checkpoint_every,
            late: flags.late,
            late_file: flags.late_file,
            rejects: flags.rejects,
            idle_timeout: flags.idle_timeout,
            shard: flags.shard,
        }
    }
}

fn destination(flags: &OutputFlags) -> Result<Output> {
    let topic = flags.output.as_ref().map(|name| Output::topic(name, flags.format));
    match topic.transpose()?.flatten() {
        Some(topic) => Ok(topic),
        None => flags.options().map(Output::Write),
    }
}

/// Runs the stream and returns the exit code, which is 130 if a signal stopped it.
pub fn run(arguments: StreamCommand) -> Result<u8> {
    let output = destination(&arguments.output)?;
    let is_table = matches!(&output, Output::Write(write) if write.format == OutputFormat::Table);
    let mut options = GivenOptions::from(arguments.live).complete(output)?;
    let quiet = arguments.output.quiet;
    let statements =
        arguments.statements.read()?.map(|script| script.statements).unwrap_or_default();
    let script = StreamScript::new(&statements)?;
    let screen = (is_table && !script.query.appends()).then(Screen::open);
    if let Some(screen) = &screen {
        options.output = Output::Write(WriteOptions::to_memory(screen.clone()));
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
        script.run(&options, &mut session, stop, Arc::new(notify))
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
