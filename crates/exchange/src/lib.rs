//! A job on many machines, with its rows in the order that one machine gives.
//!
//! A job is made of stages, and a stage of tasks. Rows are *in turn* if those of task 0 come before
//! those of task 1, as they do when each task reads its share of a file. To bring equal keys
//! together, each row is sent with its number, and the results are merged by that again:
//!
//! ```text
//! in turn              by key, numbered       merged
//! task 0: a b a   ──┬──  a₀ a₂ a₄   ──┬──   a b a b a
//! task 1: b a     ──┴──  b₁ b₃      ──┘
//! ```
//!
//! The invariant: *what a task sends depends only on its inputs*, and not on its threads, its
//! memory or how it cuts batches. So a task can run again elsewhere, after some receivers have read
//! what it first sent.
//!
//! This crate knows nothing of sockets or of Ballista. It is internal to thence, and its interface
//! may change in any release.

mod arrival;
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
use thence_error::{Error, ErrorCode, ErrorKind, Result};
use thence_files::input::Share;
use thence_runtime::Pool;

pub use self::arrival::{Arrival, PackedRows};
pub use self::delivery::Delivery;
pub use self::inbox::{Inbox, Note, Notes};
pub use self::outbox::{NullKeys, Outbox, Partitioner, RowIndices};
pub use self::packet::opened_bytes;

/// How many low bits of a row's number count its sender's rows. The bits above hold the sender.
const ROW_BITS: u32 = 48;

/// The most tasks in a stage.
pub const MAX_TASKS: usize = 4_096;

/// The kind of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Work {
    Query,
    Join,
    Maintenance,
}

/// One stage of a job: how many tasks it has, and which stages feed it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stage {
    pub tasks: usize,
    /// The indices of the earlier stages that send to this one. Each stage sends to only one.
    pub inputs: Vec<usize>,
}

/// The description of a job that every task gets. The last stage sends to the client.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    /// An id that no other job has.
    pub id: u64,
    pub work: Work,
    /// The client's current folder.
    pub folder: std::path::PathBuf,
    pub stages: Vec<Stage>,
    /// Whether tasks buffer all their output until they finish, so that they can retry a failed
    /// speculation.
    pub is_cautious: bool,
    /// What a task needs to plan the same job: JSON, and then any other bytes.
    #[serde(skip)]
    pub spec: Arc<[Vec<u8>]>,
}

/// How to spread a job over a cluster's executors.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Spread {
    /// The tasks in a stage, unless it needs all its rows in one.
    pub tasks: usize,
    /// Each task reads a join's right side for itself if it has at most these bytes.
    pub broadcast: u64,
}

/// A cluster that can run jobs, as a client sees it.
pub trait Cluster: Send + Sync {
    /// Returns how to spread a job. Fails if no job could run now.
    fn spread(&self) -> Result<Spread>;
    /// Runs a job, and returns its last stage's output once every task has ended.
    fn run(
        &self,
        job_spec: &JobSpec,
        cancelled: &Arc<AtomicBool>,
    ) -> Result<Arc<dyn ShuffleReader>>;
}

pub type Packets = Box<dyn Iterator<Item = Result<Buffer>> + Send>;

/// The packets that a stage has for one receiver, in shuffle blocks. Each block is all that one
/// task sent, in order, and can be read any number of times. A task may have several: when Ballista
/// starts a stage again, it also lists what the tasks that had ended sent the first time.
pub trait ShuffleReader: Send + Sync {
    /// Returns the size of each block, as the sum of [`opened_bytes`] over its packets.
    fn blocks(&self) -> Vec<u64>;
    /// Reads the packets of one block. A client gets [`thence_error::Retry::LostJob`] if it is lost.
    fn open(&self, block: usize) -> Result<Packets>;
}

/// What an executor is asked to do.
pub struct StageTask<'t> {
    pub job_spec: &'t JobSpec,
    pub stage: usize,
    pub share: Share,
    pub pool: Arc<Pool>,
    /// A reader for each of the stage's inputs.
    pub shuffle_readers: Vec<Arc<dyn ShuffleReader>>,
    /// Sends a packet to the task of the next stage that has the given index.
    pub send: &'t (dyn Fn(usize, Vec<u8>) -> Result<()> + Sync),
    /// What the executor is called.
    pub executor: &'t str,
}

impl StageTask<'_> {
    /// Runs `work`. An error in the data is sent on in place of the rows after it, so that the job
    /// fails at its first bad row, and not at whichever a task met soonest.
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
                    .try_for_each(|receiver| (self.send)(receiver, packet.clone()))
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

/// Returns the address of the scheduler that runs a user's jobs: the one given, or else that in
/// `THENCE_CLUSTER`. An empty address means that jobs run in this process.
pub fn chosen_scheduler(given: Option<String>) -> Option<String> {
    given.or(std::env::var("THENCE_CLUSTER").ok()).filter(|address| !address.is_empty())
}

/// The error for something that only the client has, and so cannot be sent to a cluster.
pub fn unshippable(what: &str, cure: &str) -> Error {
    Error::new(ErrorKind::Usage, format!("{what} cannot be sent to a cluster"))
        .help(format!("{cure}, or run the job without one"))
}

/// Fails unless an executor has found the input that the client did.
pub fn check_same(name: &str, ours: &str, theirs: &str) -> Result<()> {
    let error = || {
        Error::new(ErrorKind::Io, format!("an executor finds {ours} here, and the client {theirs}"))
            .coded(ErrorCode::InputsDiffer)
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
            id: thence_storage::random_id(),
            work,
            folder: std::env::current_dir().unwrap_or_default(),
            stages,
            is_cautious: false,
            spec: [to_json(spec)?].into_iter().chain(more).collect(),
        })
    }

    /// How many tasks a stage sends to.
    pub fn receivers(&self, stage: usize) -> usize {
        self.stages
            .iter()
            .find(|consumer| consumer.inputs.contains(&stage))
            .map_or(1, |consumer| consumer.tasks)
    }
}
