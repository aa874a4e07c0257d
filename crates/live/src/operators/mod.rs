//! The operators. Each says what order it needs, and what it holds.

pub mod aggregate;
pub mod asof;
pub mod best;
pub mod counting;
pub mod gather;
pub mod history;
pub mod late;
mod resumable;
pub mod rowwise;
pub mod sequence;
pub mod trailing;
pub mod watermark;

use std::time::Instant;

use arrow::array::RecordBatch;
use thence_files::{Error, ErrorKind, Result};
use thence_sql::run::Rejected;

use self::watermark::Idleness;
use crate::chunk::Chunk;
use crate::state::{Restoring, Saving};

#[expect(clippy::large_enum_variant, reason = "it is only ever returned, and never stored")]
pub enum Pulled {
    /// It may have no rows, and says that there may be more at once.
    Chunk(Chunk),
    /// Nothing will come until a source has more.
    Waiting,
    /// It is the answer to every later pull too.
    End,
}

pub type Lane = Box<dyn Operator>;

pub trait Operator: std::any::Any {
    /// Does a bounded amount of work.
    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled>;

    fn inputs(&mut self) -> Vec<&mut Lane>;

    /// For a source, how many messages it has yet to read, if it knows.
    fn lag(&self) -> Option<u64> {
        None
    }

    /// For one that marks a partition: its place in [`StreamContext::idleness`], and any watermark.
    fn mark(&self) -> Option<(usize, i64)> {
        None
    }

    /// Undoes the end of its input, for a finished job that is run again. Returns whether it had ended.
    fn reopen(&mut self) -> bool {
        false
    }

    /// Its own state, without that of its inputs.
    fn save(&mut self, _: &mut Saving) -> Result<()> {
        Ok(())
    }

    fn restore(&mut self, _: &mut Restoring) -> Result<()> {
        Ok(())
    }
}

/// Visits an operator and all beneath it, always in one order.
pub fn each(lane: &mut Lane, visit: &mut impl FnMut(&mut Lane) -> Result<()>) -> Result<()> {
    visit(lane)?;
    lane.inputs().into_iter().try_for_each(|input| each(input, visit))
}

/// What the operators tell the job on the side, and it them.
pub struct StreamContext {
    pub now: Instant,
    /// The most bytes that an operator may hold.
    pub memory: usize,
    pub drops_late: bool,
    /// What will stop the job, once the rows before it are out. No checkpoint may follow it.
    pub failure: Option<Error>,
    pub idleness: Idleness,
    pub read: u64,
    pub late: u64,
    /// If late rows are kept: those since the last pull, with named columns.
    pub kept: Option<Vec<RecordBatch>>,
    pub rejected: Rejected,
    pub notices: Vec<String>,
}

impl StreamContext {
    pub fn too_much(&self, what: &str, cure: &str) -> Error {
        Error::new(
            ErrorKind::Limit,
            format!("{what} have outgrown memory, and a stream does not spill"),
        )
        .help(format!("{cure}, or pass a larger --memory"))
    }
}

/// The chunk of a pull, or else that pull as the caller's own result.
macro_rules! chunk {
    ($pulled:expr) => {
        match $pulled {
            $crate::operators::Pulled::Chunk(chunk) => chunk,
            other => return Ok(other),
        }
    };
}
pub(crate) use chunk;
