//! A job on many machines, with its rows in the order that one machine gives.
//!
//! A job is stages, and a stage is tasks. Rows are *in turn* if those of task 0 come before those of
//! task 1, as they do when each task reads its share of a file. To bring equal keys together, each
//! row is sent with its number, and the results are merged by that again:
//!
//! ```text
//! in turn              by key, numbered       merged
//! task 0: a b a   ──┬──  a₀ a₂ a₄   ──┬──   a b a b a
//! task 1: b a     ──┴──  b₁ b₃      ──┘
//! ```
//!
//! The invariant: *what a task sends depends only on its inputs*, and not on its threads, its memory
//! or how it cuts batches. So a task can run again elsewhere, after some have read what it first sent.
//!
//! This crate knows nothing of sockets or of Ballista. It is internal to thence, and its interface
//! may change in any release.

mod delivery;
mod inbox;
mod narrow;
mod outbox;
mod packet;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow::buffer::Buffer;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use thence_files::input::Share;
use thence_files::{Error, ErrorKind, Pool, Result};

pub use self::delivery::Delivery;
pub use self::inbox::{Arrival, Inbox, Note, Notes};
pub use self::outbox::{Outbox, Partitioner};
pub use self::packet::opened_bytes;

/// A row's number has its sender's in the bits above these.
const ROW_BITS: u32 = 48;

/// The most tasks in a stage.
pub const MAX_TASKS: usize = 4_096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Work {
    Query,
    Join,
    Upkeep,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stage {
    pub tasks: usize,
    /// Earlier stages. Each sends to only one.
    pub inputs: Vec<usize>,
}

/// A job. Its last stage sends to the client.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    /// No other job has it.
    pub id: u64,
    pub work: Work,
    /// The client's current folder.
    pub folder: std::path::PathBuf,
    pub stages: Vec<Stage>,
    /// Whether tasks hold back all that they send until they are sure of it.
    pub is_cautious: bool,
    /// What a task needs to plan the same job: JSON, and then any other bytes.
    #[serde(skip)]
    pub spec: Arc<[Vec<u8>]>,
}

/// How to spread a job.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Spread {
    /// The tasks in a stage, unless it needs all its rows in one.
    pub tasks: usize,
    /// Each task reads a join's right side for itself if it has at most these bytes.
    pub broadcast: u64,
}

pub trait Cluster: Send + Sync {
    /// It fails if no job could run now.
    fn spread(&self) -> Result<Spread>;
    /// Returns once every task has ended.
    fn run(
        &self,
        job_spec: &JobSpec,
        cancelled: &Arc<AtomicBool>,
    ) -> Result<Arc<dyn ShuffleReader>>;
}

pub type Packets = Box<dyn Iterator<Item = Result<Buffer>> + Send>;

/// The packets that a stage has for one receiver, in bundles. Each bundle is all that one task
/// sent, in order, and can be read any number of times. A task may have several: when Ballista starts
/// a stage again, it also lists what the tasks that had ended sent the first time.
pub trait ShuffleReader: Send + Sync {
    /// The sum of [`opened_bytes`] for each.
    fn blocks(&self) -> Vec<u64>;
    /// An error of the kind `Restart` says that the bundle is lost.
    fn open(&self, block: usize) -> Result<Packets>;
}

/// What an executor is asked to do.
pub struct Task<'t> {
    pub job_spec: &'t JobSpec,
    pub stage: usize,
    pub share: Share,
    pub pool: Arc<Pool>,
    /// From each of the stage's inputs.
    pub shuffle_readers: Vec<Arc<dyn ShuffleReader>>,
    /// Takes a packet for one of the next stage's tasks.
    pub send: &'t (dyn Fn(usize, Vec<u8>) -> Result<()> + Sync),
    /// What the executor is called.
    pub executor: &'t str,
}

impl Task<'_> {
    /// Does its `work`. An error in the data is sent on in place of the rows after it, so that the
    /// job fails at its first bad row, and not at whichever a task met soonest.
    pub fn attempt(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        use ErrorKind::{Malformed, Overflow, Query, Type};
        match work() {
            Err(error) if [Malformed, Overflow, Query, Type].contains(&error.kind) => {
                let mut packet = to_json(&error)?;
                packet::Trailer {
                    sender: self.share.index as u32,
                    before: packet::FAILED,
                    ..Default::default()
                }
                .append(&mut packet);
                (0..self.job_spec.receivers(self.stage))
                    .try_for_each(|own| (self.send)(own, packet.clone()))
            }
            result => result,
        }
    }
}

fn garbled(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Internal, format!("cannot read what another process has sent: {cause}"))
}

pub fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|cause| {
        Error::new(ErrorKind::Usage, format!("cannot send the job to a cluster: {cause}"))
    })
}

pub fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(garbled)
}

/// The error for what only the client has.
pub fn unshippable(what: &str, cure: &str) -> Error {
    Error::new(ErrorKind::Usage, format!("{what} cannot be sent to a cluster"))
        .help(format!("{cure}, or run the job without one"))
}

/// Fails unless an executor has found the input that the client did.
pub fn check_same(name: &str, ours: &str, theirs: &str) -> Result<()> {
    let error = || {
        Error::new(ErrorKind::Io, format!("an executor finds {ours} here, and the client {theirs}"))
            .in_file(name)
    };
    (ours == theirs).then_some(()).ok_or_else(|| {
        error().help("give every machine the same files, and do not change them while a job runs")
    })
}

impl JobSpec {
    pub fn new(
        work: Work,
        stages: Vec<Stage>,
        spec: &impl Serialize,
        more: Vec<Vec<u8>>,
    ) -> Result<Self> {
        Ok(Self {
            id: thence_files::unique(),
            work,
            folder: std::env::current_dir().unwrap_or_default(),
            stages,
            is_cautious: false,
            spec: [to_json(spec)?].into_iter().chain(more).collect(),
        })
    }

    /// How many tasks a stage sends to.
    pub fn receivers(&self, stage: usize) -> usize {
        self.stages.iter().find(|own| own.inputs.contains(&stage)).map_or(1, |own| own.tasks)
    }
}
