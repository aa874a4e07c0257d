//! The as-of join for Python. Its options go through the command line's parser, so the two cannot
//! differ.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Instant;

use clap::Parser;
use pyo3::prelude::*;
use thence_cli::arguments::{Cli, Command};
use thence_error::Result;
use thence_exchange::Cluster;
use thence_files::output::WriteOptions;
use thence_join::{JoinOptions, KeyPair, Side};
use thence_kernels::Direction;

use crate::engine::Watch;
use crate::errors::{Raise, usage};
use crate::frame::{Collector, Data, Rows};
use crate::running::run;

/// The join's column names. They may hold any characters, so they are not passed as flags.
#[derive(FromPyObject)]
pub struct Names {
    by: Vec<(String, String)>,
    at: String,
    known: String,
    event: Option<String>,
    select: Vec<String>,
}

#[derive(IntoPyObject)]
pub struct Joined {
    /// The result's rows, or `None` if they were written to a file.
    rows: Option<Rows>,
    /// For each column of the result: whether it is from the left side, its index on its side, and
    /// its name.
    columns: Vec<(bool, usize, String)>,
    notices: Vec<String>,
    summary: String,
    /// The numbers of left rows, of those that matched, of those that had a tie, and of right rows.
    counts: (u64, u64, u64, u64),
}

pub fn command(words: &[&str], flags: Vec<OsString>) -> Result<Command> {
    let words = ["thence"].iter().chain(words).map(OsString::from).chain(flags);
    Cli::try_parse_from(words).map(|cli| cli.command).map_err(|error| {
        let text = error.to_string();
        let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
        usage(lines.map(str::trim).collect::<Vec<_>>().join(" "))
    })
}

fn options(
    sides: [Data; 2],
    Names { by, at, known, event, select }: Names,
    flags: Vec<OsString>,
) -> Result<(JoinOptions, Option<Arc<dyn Cluster>>)> {
    let Command::Join(arguments) =
        command(&["join", "left", "right", "--at=_", "--known=_"], flags)?
    else {
        unreachable!("the first word says so")
    };
    let cluster = arguments.place.cluster()?;
    let by = by.into_iter().map(|(left, right)| KeyPair { left, right }).collect();
    let mut options =
        JoinOptions { by, at, known, event, select, ..thence_cli::join::options(*arguments)? };
    for (input, data) in [&mut options.left, &mut options.right].into_iter().zip(sides) {
        match data {
            Data::Path(path) => input.path = path,
            Data::Rows(Rows(frame)) => input.frame = Some(frame),
        }
    }
    Ok((options, cluster))
}

/// Runs a join, and returns its rows unless the flags name an output. For `holds_left`, see
/// [`JoinOptions`].
#[pyfunction]
pub fn join(
    py: Python<'_>,
    sides: [Data; 2],
    names: Names,
    flags: Vec<OsString>,
    holds_left: bool,
    watch: Watch<'_, '_>,
) -> PyResult<Joined> {
    let (options, cluster) = options(sides, names, flags).raise()?;
    let mut options = JoinOptions { holds_left, ..options };
    let collector = Arc::new(Collector::default());
    if let thence_files::output::Target::Stdout = options.output.target {
        options.output = WriteOptions::to_memory(collector.clone());
    }
    let has_frame = options.left.frame.is_some() || options.right.frame.is_some();
    run(py, (options.resources.clone(), watch), move |context| {
        let started = Instant::now();
        let report = thence_join::join_on(
            &options,
            &context.pool,
            &context.progress,
            cluster.as_ref().filter(|_| !has_frame),
        )?;
        let summary = thence_cli::summary::lines(&report, &options, started.elapsed()).join("\n");
        let looks_ahead = (options.direction != Direction::Backward)
            .then(|| thence_cli::join::LOOKS_AHEAD.to_owned());
        let counts = &report.counts;
        Ok(Joined {
            rows: collector.take(),
            counts: (counts.left.rows, counts.matched, counts.tied, counts.right.rows),
            columns: report
                .columns
                .into_iter()
                .map(|(side, index, name)| (side == Side::Left, index, name))
                .collect(),
            notices: looks_ahead
                .into_iter()
                .chain(cluster.filter(|_| has_frame).map(|_| {
                    "frames are joined in this process, and not on the cluster".to_owned()
                }))
                .chain(report.notices.iter().map(ToString::to_string))
                .collect(),
            summary,
        })
    })
}
