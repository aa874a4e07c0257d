//! Runs a query as a live stream.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use thence_engine::Session;
use thence_error::{Choice, Message, Result};
use thence_live::{GivenOptions, Options, Output, StreamScript, duration, omissions};

use crate::arguments::{OutputArguments, optional};
use crate::errors::{Raise, in_python_words};
use crate::running::JobChannel;
use crate::statement::PyStatement;

/// The attributes of its namesake in `_arguments.py`.
#[derive(FromPyObject)]
pub struct StreamArguments {
    script: Vec<PyStatement>,
    follow: bool,
    replaced: Option<String>,
    late: Option<String>,
    late_file: Option<PathBuf>,
    rejects: Option<PathBuf>,
    idle_timeout: Option<String>,
    output: Option<OutputArguments>,
    checkpoint: Option<PathBuf>,
    checkpoint_every: Option<String>,
}

/// The rows of a stream that has ended, and its last notices.
#[derive(IntoPyObject)]
pub struct StreamResult {
    read: u64,
    written: u64,
    late: u64,
    rejected: u64,
    pub notices: Vec<String>,
}

fn stream_script(statements: &[PyStatement]) -> Result<StreamScript<'_>> {
    StreamScript::new(statements.iter().map(|statement| &*statement.0))
}

/// Fails unless the statements can run as a stream.
#[pyfunction]
pub fn check_stream(script: Vec<PyStatement>) -> PyResult<()> {
    stream_script(&script).map(drop).raise()
}

impl StreamArguments {
    fn options(&self, channel: &JobChannel) -> Result<Options> {
        let given = GivenOptions {
            follow: self.follow,
            replaced: optional("replaced", &self.replaced, Choice::choose)?,
            checkpoint: self.checkpoint.clone(),
            checkpoint_every: optional("checkpoint_every", &self.checkpoint_every, duration)?,
            late: optional("late", &self.late, Choice::choose)?,
            late_file: self.late_file.clone(),
            rejects: self.rejects.clone(),
            idle_timeout: optional("idle_timeout", &self.idle_timeout, duration)?,
            shard: None,
        };
        given.complete(match &self.output {
            Some(output) => match Output::topic(&output.path, output.format()?)? {
                Some(topic) => topic,
                None => Output::Write(output.options()?),
            },
            None => Output::Write(crate::stream::options(channel.clone())),
        })
    }

    /// Runs the stream, and calls `notify` with each notice as it comes. If no output is named,
    /// the rows are sent through `channel`.
    pub fn run(
        self,
        mut session: Session,
        channel: JobChannel,
        notify: Py<PyAny>,
    ) -> Result<StreamResult> {
        let options = self.options(&channel)?;
        let notify = Arc::new(notify);
        let forward = move |notice: Message| {
            let notify = notify.clone();
            let notice = in_python_words(&notice);
            _ = channel.call(move |py| notify.bind(py).call1((notice,)).map(drop));
        };
        let stop = session.cancelled();
        let report =
            stream_script(&self.script)?.run(&options, &mut session, stop, Arc::new(forward))?;
        Ok(StreamResult {
            read: report.read,
            written: report.written,
            late: report.late,
            rejected: report.rejected,
            notices: omissions(&report, &options),
        })
    }
}
