//! `thence join`.

use std::io::IsTerminal;
use std::time::Instant;

use console::style;
use thence_files::output::{OutputFormat, Target, WriteOptions};
use thence_files::{Error, ErrorKind, Resources, Result};
use thence_join::{JoinOptions, Progress};
use thence_kernels::Direction;

use crate::arguments::Join;
use crate::reading::Side;
use crate::{print, progress, say, summary, table};

pub fn run(arguments: Join) -> Result<()> {
    let started = Instant::now();
    let (quiet, compression) = (arguments.quiet, arguments.compression);
    let options = options(arguments)?;
    let progress = Progress::default();
    let report =
        progress::show(!quiet, || progress.fraction(), || thence_join::join(&options, &progress))?;
    if let Some(preview) = &report.preview {
        print(table::render(preview).as_bytes())?;
    }
    if quiet {
        return Ok(());
    }
    if options.direction != Direction::Backward {
        let warning =
            "forward and nearest joins look ahead: a row may get data known only after its time";
        say(format_args!("{}: {warning}", style("warning").yellow().bold().for_stderr()));
    }
    let unused = compression.is_some_and(|given| given != thence_files::output::Compression::None)
        && compression != options.output.compression;
    let unused = unused.then_some("--compression is for Parquet and Arrow; text is compressed if its name ends in .gz or .zst");
    for notice in report.notices.iter().map(String::as_str).chain(unused) {
        say(format_args!(
            "{}: {}",
            style("note").cyan().bold().for_stderr(),
            table::printable(notice)
        ));
    }
    summary::lines(&report, &options, started.elapsed()).into_iter().for_each(say);
    Ok(())
}

fn options(arguments: Join) -> Result<JoinOptions> {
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
    let is_unnamed = arguments.output.is_none();
    let target = arguments
        .output
        .filter(|path| path.as_os_str() != "-")
        .map_or(Target::Stdout, Target::File);
    let on_terminal = matches!(target, Target::Stdout) && std::io::stdout().is_terminal();
    let format = match arguments.format {
        None if on_terminal && is_unnamed => Some(OutputFormat::Table),
        Some(OutputFormat::Parquet | OutputFormat::Arrow) if on_terminal => {
            return Err(Error::new(
                ErrorKind::Usage,
                "this format is not text, and would garble the terminal",
            )
            .help("name a file with -o, or send the output to a pipe"));
        }
        format => format,
    };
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
        output: WriteOptions::new(target, format, arguments.compression)?,
        resources: Resources::new(
            arguments.memory,
            arguments.threads.map(usize::from),
            arguments.temp_dir,
        ),
        strategy: None,
    })
}
