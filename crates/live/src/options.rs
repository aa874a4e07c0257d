//! How a user asks for a job to be run.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use thence_engine::tables::Status;
use thence_files::input::Share;
use thence_files::output::WriteOptions;
use thence_kernels::Span;

use crate::sinks::Output;

#[derive(Clone)]
pub struct Options {
    pub output: Output,
    pub follow: bool,
    /// Whether a replaced file is read again from its start, instead of stopping the job.
    pub rereads_replaced: bool,
    pub checkpoint: Option<PathBuf>,
    pub pipeline: Option<Pipeline>,
    /// The time between checkpoints. With zero, there is one after every step.
    pub interval: Option<Duration>,
    pub drops_late: bool,
    pub late_file: Option<WriteOptions>,
    pub rejects: Option<WriteOptions>,
    pub idle_timeout: Option<Duration>,
    /// The job's share of each topic's partitions.
    pub shard: Option<Share>,
    /// A status that the job keeps up to date as it runs.
    pub status: Option<Arc<Mutex<Status>>>,
}

/// The identity of a job that runs as a named pipeline.
#[derive(Clone)]
pub struct Pipeline {
    /// The pipeline's name, case-folded.
    pub name: String,
    /// A label that gives the pipeline a separate identity, as a checkpoint folder does for a
    /// stream.
    pub checkpoint: Option<String>,
}

/// Parses a wall-clock duration, such as `500ms` or `30s`.
pub fn duration(text: &str) -> Result<Duration, String> {
    match text.parse::<Span>().map_err(|cause| cause.to_string())? {
        Span::Calendar { months: 0, nanos } => {
            Ok(Duration::from_nanos(nanos.min(i128::from(u64::MAX / 4)) as u64))
        }
        span @ Span::Number(_) if !span.is_bare() => Ok(Duration::ZERO),
        _ => Err("write a fixed length with its unit, such as 500ms or 30s".to_owned()),
    }
}
