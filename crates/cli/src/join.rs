//! `thence join`: runs a file-to-file as-of join, and prints its summary.

use std::time::Instant;

use console::style;
use thence_error::{Message, Result};
use thence_join::{JoinOptions, Side};
use thence_kernels::Direction;
use thence_runtime::Progress;

use crate::arguments::Join;
use crate::{note, print, progress, say, summary, table};

pub const LOOKS_AHEAD: &str =
    "forward and nearest joins look ahead: a row may get data known only after its time";

pub fn run(arguments: Join) -> Result<()> {
    let started = Instant::now();
    let quiet = arguments.output.quiet;
    let compression = arguments.output.compression;
    let cluster = arguments.place.cluster()?;
    let options = options(arguments)?;
    let pool = thence_runtime::Pool::new(options.resources.clone())?;
    let progress = Progress::default();
    let report = progress::show(
        !quiet,
        || progress.fraction(),
        || thence_join::join_on(&options, &pool, &progress, cluster.as_ref()),
    )?;
    if let Some(preview) = &report.preview {
        print(table::render(preview).as_bytes())?;
    }
    if quiet || thence_files::output::reader_has_gone() {
        return Ok(());
    }
    if options.direction != Direction::Backward {
        say(format_args!("{}: {LOOKS_AHEAD}", style("warning").yellow().bold().for_stderr()));
    }
    let unused = compression.is_some_and(|given| given != thence_files::output::Compression::None)
        && compression != options.output.compression;
    let unused = unused.then_some("--compression is for Parquet and Arrow; text is compressed if its name ends in .gz or .zst");
    report.notices.iter().map(Message::as_str).chain(unused).for_each(note);
    summary::lines(&report, &options, started.elapsed()).into_iter().for_each(say);
    Ok(())
}

pub fn options(arguments: Join) -> Result<JoinOptions> {
    let Join {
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
