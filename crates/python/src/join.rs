//! The as-of join for Python.

use std::sync::Arc;
use std::time::Instant;

use pyo3::prelude::*;
use thence_engine::{Catalog, Session, WindowOptions, WindowReport};
use thence_error::{Choice, Result};
use thence_files::input::{ReadOptions, separator};
use thence_files::output::WriteOptions;
use thence_files::text::Spelling;
use thence_join::{Epoch, EpochUnit, Input, JoinOptions, KeyNames, Side, SideColumn};
use thence_runtime::quantities::parse_lines;

use crate::arguments::{OutputArguments, ResourceArguments, optional};
use crate::errors::{Raise, in_python_words};
use crate::frame::{Collector, Data, PyRows};
use crate::running::{ProgressCallback, run};

/// One side of a join, and how to read it.
#[derive(FromPyObject)]
struct InputArguments {
    data: Data,
    input_format: Option<String>,
    separator: Option<String>,
    encoding: Option<String>,
    skip_rows: Option<String>,
    pad_rows: bool,
    sheet: Option<String>,
    decimal: Option<String>,
    date_order: Option<String>,
    epoch: Option<String>,
    text: Vec<String>,
}

impl InputArguments {
    fn input(self) -> Result<Input> {
        let read = ReadOptions {
            format: optional("input_format", &self.input_format, Choice::choose)?,
            separator: optional("separator", &self.separator, separator)?,
            encoding: optional("encoding", &self.encoding, str::parse)?,
            skip_rows: optional("skip_rows", &self.skip_rows, parse_lines)?,
            pad_rows: self.pad_rows,
            sheet: self.sheet,
            spelling: Spelling {
                date_order: optional("date_order", &self.date_order, Choice::choose)?,
                decimal: optional("decimal", &self.decimal, Choice::choose)?,
            },
            text: self.text,
            ..ReadOptions::default()
        };
        let epoch = optional("epoch", &self.epoch, EpochUnit::choose)?.map(Epoch::from);
        Ok(match self.data {
            Data::Path(path) => Input { path, frame: None, read, epoch },
            Data::Rows(PyRows(frame)) => {
                Input { path: frame.name.clone().into(), frame: Some(frame), read, epoch }
            }
        })
    }
}

/// The attributes of its namesake in `_arguments.py`. See [`JoinOptions`].
#[derive(FromPyObject)]
pub struct JoinArguments {
    left: InputArguments,
    right: InputArguments,
    by: Vec<(String, String)>,
    at: String,
    known: String,
    event: Option<String>,
    direction: Option<String>,
    strict: bool,
    delay: Option<String>,
    within: Option<String>,
    max_age: Option<String>,
    timezone: Option<String>,
    inner: bool,
    select: Vec<String>,
    window: Vec<String>,
    aggregate: Option<String>,
    id: Vec<String>,
    is_append_only: bool,
    holds_left: bool,
    output: Option<OutputArguments>,
    resources: ResourceArguments,
}

impl JoinArguments {
    /// Returns the join's options. If no output is named, the rows go to `collector`.
    fn options(self, collector: Arc<Collector>) -> Result<JoinOptions> {
        Ok(JoinOptions {
            left: self.left.input()?,
            right: self.right.input()?,
            by: self.by.into_iter().map(|(left, right)| KeyNames { left, right }).collect(),
            at: self.at,
            known: self.known,
            event: self.event,
            direction: optional("direction", &self.direction, Choice::choose)?.unwrap_or_default(),
            strict: self.strict,
            delay: optional("delay", &self.delay, str::parse)?,
            within: optional("within", &self.within, str::parse)?,
            max_age: optional("max_age", &self.max_age, str::parse)?,
            timezone: optional("timezone", &self.timezone, str::parse)?,
            inner: self.inner,
            select: self.select,
            holds_left: self.holds_left,
            output: match self.output {
                Some(output) => output.options()?,
                None => WriteOptions::to_memory(collector),
            },
            resources: self.resources.resources()?,
            strategy: None,
        })
    }
}

#[derive(IntoPyObject)]
struct JoinedColumn {
    is_left: bool,
    /// The column's index on its side.
    index: usize,
    name: String,
}

#[derive(IntoPyObject)]
pub struct JoinResult {
    /// The result's rows, or `None` if they were written to a file.
    rows: Option<PyRows>,
    columns: Vec<JoinedColumn>,
    notices: Vec<String>,
    summary: String,
    left_rows: u64,
    /// These are not counted by a join with windows.
    matched: Option<u64>,
    tied: Option<u64>,
    right_rows: Option<u64>,
}

#[pyfunction]
pub fn join(
    py: Python<'_>,
    arguments: JoinArguments,
    watch: ProgressCallback<'_, '_>,
) -> PyResult<JoinResult> {
    let mut cluster = arguments.resources.cluster().raise()?;
    let collector = Arc::new(Collector::default());
    let windows = WindowOptions {
        windows: arguments.window.clone(),
        aggregates: arguments.aggregate.clone(),
        id: arguments.id.clone(),
        is_append_only: arguments.is_append_only,
    };
    let options = arguments.options(collector.clone()).raise()?;
    let mut notices = Vec::from_iter(options.look_ahead_warning().map(str::to_owned));
    let has_frame = options.left.frame.is_some() || options.right.frame.is_some();
    if has_frame && cluster.take().is_some() {
        notices.push("frames are joined in this process, and not on the cluster".to_owned());
    }
    run(py, options.resources.clone(), watch, move |context| {
        let column = |SideColumn { side, index, name }| JoinedColumn {
            is_left: side == Side::Left,
            index,
            name,
        };
        if windows.are_given() {
            let mut session = Session::on(context.pool, context.progress, Catalog::default());
            session.catalog.cluster = cluster;
            let WindowReport { outcome, columns, summary } =
                session.join_windows(&options, &windows)?;
            notices.extend(outcome.notices.iter().map(in_python_words));
            return Ok(JoinResult {
                rows: collector.take(),
                columns: columns.into_iter().map(column).collect(),
                notices,
                summary,
                left_rows: outcome.rows.unwrap_or(0),
                matched: None,
                tied: None,
                right_rows: None,
            });
        }
        let started = Instant::now();
        let report =
            thence_join::join_on(&options, &context.pool, &context.progress, cluster.as_ref())?;
        notices.extend(report.notices.iter().map(in_python_words));
        Ok(JoinResult {
            rows: collector.take(),
            notices,
            summary: thence_join::summary(&report, &options, started.elapsed()).join("\n"),
            left_rows: report.counts.left.rows,
            matched: Some(report.counts.matched),
            tied: Some(report.counts.tied),
            right_rows: Some(report.counts.right.rows),
            columns: report.columns.into_iter().map(column).collect(),
        })
    })
}
