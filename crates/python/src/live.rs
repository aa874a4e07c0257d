//! A query, live. Its options go through the command's own parser.

use std::ffi::OsString;
use std::sync::Arc;

use pyo3::prelude::*;
use thence_cli::arguments::Command;
use thence_files::Result;
use thence_live::{Options, Output, Report, StreamJob};
use thence_sql::{Session, Statement};

use crate::running::Line;

pub fn options(flags: Vec<OsString>) -> Result<Options> {
    let Command::Stream(arguments) = crate::join::command(&["stream"], flags)? else {
        unreachable!("the first word says so")
    };
    arguments.options()
}

/// `notify` is called with each notice as it comes. Unless the options name a file or a topic,
/// the rows go down the line.
pub fn run(
    (mut session, line): (Session, Line),
    script: &[Arc<Statement>],
    mut options: Options,
    notify: Py<PyAny>,
) -> Result<(Report, Vec<String>)> {
    if matches!(&options.output, Output::Write(own) if matches!(own.target, thence_files::output::Target::Stdout))
    {
        options.output = Output::Write(crate::stream::options(line.clone()));
    }
    let notify = Arc::new(notify);
    let (query, definitions) = script.split_last().expect("the caller has a query");
    let tell = move |notice: &str| {
        let notify = notify.clone();
        let notice = notice.to_owned();
        _ = line.call(move |py| notify.bind(py).call1((notice,)).map(drop));
    };
    let stop = session.cancelled();
    let job = StreamJob::new(options.clone(), &mut session, stop, Arc::new(tell))?;
    let nowhere = thence_cli::arguments::Output::default().options()?;
    definitions.iter().try_for_each(|own| session.execute(own, &nowhere).map(drop))?;
    job.run(&session, query)
        .map(|report| (report, thence_cli::stream::omissions(&report, &options)))
}
