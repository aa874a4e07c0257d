//! `thence join`: runs a file-to-file join, and prints its summary.

use std::path::PathBuf;
use std::time::Instant;

use clap::{Args, ValueHint};
use thence_engine::{Session, WindowOptions, WindowReport};
use thence_error::{Message, Result};
use thence_files::output::Compression;
use thence_join::{JoinOptions, KeyNames, Side};
use thence_kernels::{Direction, Span, Zone};
use thence_runtime::Progress;

use crate::flags::{ClusterFlag, OutputFlags, ResourceFlags, choice};
use crate::reading::InputFlags;
use crate::terminal::{note, print, say, warn};
use crate::{progress, table};

pub const EXAMPLES: &str = "\
Examples:
  Each price with the latest filing that was known by then:
    thence join prices.csv filings.csv --by tic --at date --known filed --event period

  Each trade with the last quote before it, if that is at most 5 seconds old:
    thence join trades.parquet 'quotes/*.parquet' --by sym --at ts --known ts \\
        --strict --within 5s -o out.parquet

  Each label with its shop's payments of the last day and week, as known by then:
    thence join labels.csv payments.csv --by shop --at ts --known arrived --event paid \\
        --window 1d,7d --aggregate 'count(*), sum(cents)'

  A key with another name on the right, and a publication lag:
    thence join labels.csv features.jsonl --by user=user_id --at ts --known created --delay 2h

D is 500ms, 30m, 2h, 1d, 3mo, 1y, or a bare number when times are numbers.";

#[derive(Args)]
pub struct JoinCommand {
    /// The rows to keep: a file, a folder, a glob, or - for standard input
    #[arg(value_hint = ValueHint::AnyPath)]
    left: PathBuf,
    /// The rows to look up
    #[arg(value_hint = ValueHint::AnyPath)]
    right: PathBuf,
    /// Key columns that must be equal; LEFT=RIGHT if the names differ
    #[arg(long, value_name = "K[,K…]", value_delimiter = ',', value_parser = key_pair)]
    by: Vec<KeyNames>,
    /// The left column with each row's own time
    #[arg(long, value_name = "COL")]
    at: String,
    /// The right column with the time when each row became available
    #[arg(long, value_name = "COL")]
    known: String,
    /// The right column with the time that each row is about [default: the known column]
    #[arg(long, value_name = "COL")]
    event: Option<String>,

    /// Require known < at
    #[arg(long, help_heading = "Matching")]
    strict: bool,
    /// A right row is usable only from known + D
    #[arg(long, value_name = "D", allow_hyphen_values = true, help_heading = "Matching")]
    delay: Option<Span>,
    /// Keep the match only if known >= at - D
    #[arg(long, value_name = "D", allow_hyphen_values = true, help_heading = "Matching")]
    within: Option<Span>,
    /// Keep the match only if event >= at - D
    #[arg(long, value_name = "D", allow_hyphen_values = true, help_heading = "Matching")]
    max_age: Option<Span>,
    /// Which way to look; forward and nearest look ahead
    #[arg(long, default_value = "backward", value_parser = choice::<Direction>(), help_heading = "Matching")]
    direction: Direction,
    /// The zone of times that have none, such as America/New_York
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true, help_heading = "Matching")]
    timezone: Option<Zone>,

    /// In place of one match, aggregate the right rows whose event is within D before at
    #[arg(
        long,
        value_name = "D[,D…]",
        value_delimiter = ',',
        allow_hyphen_values = true,
        help_heading = "Windows"
    )]
    window: Vec<String>,
    /// What to compute in each window, such as 'count(*), sum(cents) AS total'
    #[arg(long, value_name = "SQL", help_heading = "Windows")]
    aggregate: Vec<String>,
    /// The right columns that a correction shares with the row that it replaces
    #[arg(long, value_name = "COLS", value_delimiter = ',', help_heading = "Windows")]
    id: Vec<String>,
    /// No right row corrects another
    #[arg(long, help_heading = "Windows")]
    append_only: bool,

    #[command(flatten)]
    output: OutputFlags,

    /// Drop the left rows that have no match
    #[arg(long, help_heading = "Output")]
    inner: bool,
    /// The output columns, in order
    #[arg(long, value_name = "COLS", value_delimiter = ',', help_heading = "Output")]
    select: Vec<String>,
    #[command(flatten)]
    resources: ResourceFlags,
    #[command(flatten)]
    cluster: ClusterFlag,

    #[command(flatten)]
    reading: InputFlags,
}

fn key_pair(text: &str) -> Result<KeyNames, &'static str> {
    let (left, right) = text.split_once('=').unwrap_or((text, text));
    if left.trim().is_empty() || right.trim().is_empty() {
        return Err("name a column, or one for each side as in --by tic=ticker");
    }
    Ok(KeyNames { left: left.to_owned(), right: right.to_owned() })
}

pub fn run(arguments: JoinCommand) -> Result<()> {
    let started = Instant::now();
    let quiet = arguments.output.quiet;
    let compression = arguments.output.compression;
    let cluster = arguments.cluster.cluster()?;
    let windows = WindowOptions {
        windows: arguments.window.clone(),
        aggregates: (!arguments.aggregate.is_empty()).then(|| arguments.aggregate.join(", ")),
        id: arguments.id.clone(),
        is_append_only: arguments.append_only,
    };
    let options = options(arguments)?;
    let (preview, notices, summary) = if windows.are_given() {
        let mut session = Session::new(options.resources.clone(), None)?;
        session.catalog.cluster = cluster;
        let progress = session.progress();
        let WindowReport { outcome, summary, .. } =
            progress::show((!quiet).then_some(&progress), || {
                session.join_windows(&options, &windows)
            })?;
        (outcome.preview, outcome.notices, vec![summary])
    } else {
        let pool = thence_runtime::Pool::new(options.resources.clone())?;
        let progress = Progress::default();
        let report = progress::show((!quiet).then_some(&progress), || {
            thence_join::join_on(&options, &pool, &progress, cluster.as_ref())
        })?;
        let summary = thence_join::summary(&report, &options, started.elapsed());
        (report.preview, report.notices, summary)
    };
    if let Some(preview) = &preview {
        print(table::render(preview).as_bytes())?;
    }
    if quiet || thence_files::output::reader_has_gone() {
        return Ok(());
    }
    options.look_ahead_warning().into_iter().for_each(warn);
    let unused = compression.is_some_and(|given| given != Compression::None)
        && compression != options.output.compression;
    let unused = unused.then_some("--compression is for Parquet and Arrow; text is compressed if its name ends in .gz or .zst");
    notices.iter().map(Message::as_str).chain(unused).for_each(note);
    summary.into_iter().for_each(say);
    Ok(())
}

fn options(arguments: JoinCommand) -> Result<JoinOptions> {
    let JoinCommand {
        by,
        at,
        known,
        event,
        direction,
        strict,
        delay,
        within,
        max_age,
        timezone,
        inner,
        select,
        ..
    } = arguments;

    Ok(JoinOptions {
        left: arguments.reading.input(Side::Left, arguments.left),
        right: arguments.reading.input(Side::Right, arguments.right),
        by,
        at,
        known,
        event,
        direction,
        strict,
        delay,
        within,
        max_age,
        timezone,
        inner,
        select,
        output: arguments.output.options()?,
        resources: arguments.resources.into(),
        holds_left: false,
        strategy: None,
    })
}
