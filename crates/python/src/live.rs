//! Runs a query as a live stream. Its options go through the command line's parser.

use std::ffi::OsString;
use std::sync::Arc;

use pyo3::prelude::*;
use thence_cli::arguments::Command;
use thence_engine::Session;
use thence_error::{Message, Result};
use thence_live::{Options, Output, Report, StreamJob};
use thence_parser::Statement;

use crate::running::Line;

pub fn options(flags: Vec<OsString>) -> Result<Options> {
    let Command::Stream(arguments) = crate::join::command(&["stream"], flags)? else {
        unreachable!("the first word says so")
    };
    arguments.options()
}

/// Runs `script`, whose last statement is the query. `notify` is called with each notice as it
/// comes. Unless the options name a file or a topic, the rows are sent through `line`.
pub fn run(
    (mut session, line): (Session, Line),
    script: &[Arc<Statement>],
    mut options: Options,
    notify: Py<PyAny>,
) -> Result<(Report, Vec<String>)> {
    if matches!(&options.output, Output::Write(write) if matches!(write.target, thence_files::output::Target::Stdout))
    {
        options.output = Output::Write(crate::stream::options(line.clone()));
    }
    let notify = Arc::new(notify);
    let (query, definitions) = script.split_last().expect("the caller has a query");
    let tell = move |notice: Message| {
        let notify = notify.clone();
        let notice = notice.to_string();
        _ = line.call(move |py| notify.bind(py).call1((notice,)).map(drop));
    };
    let stop = session.cancelled();
    let job = StreamJob::new(options.clone(), &mut session, stop, Arc::new(tell))?;
    let nowhere = thence_cli::arguments::Output::default().options()?;
    definitions
        .iter()
        .try_for_each(|definition| session.execute(definition, &nowhere).map(drop))?;
    job.run(&session, query)
        .map(|report| (report, thence_cli::stream::omissions(&report, &options)))
}
