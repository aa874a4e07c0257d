//! What the operators share during one run of a plan.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use thence_error::{Error, ErrorCode, ErrorKind, Message, Setting, message};
use thence_files::input::Tally;
use thence_join::TickWidth;
use thence_runtime::{Pool, Progress, Resources, SpillBudget, Workers};

use crate::decoded::SharedColumns;
use crate::rejects::Rejected;
use crate::right_sides::SharedRight;

/// The resources and counters of one attempt to run a plan.
pub struct QueryContext {
    pub pool: Arc<Pool>,
    pub progress: Arc<Progress>,
    /// A progress counter that nobody watches, for work that would count the same rows again.
    pub unwatched: Progress,
    pub spill_budget: SpillBudget,
    pub(super) shared_columns: SharedColumns,
    /// Indexed by [`crate::AsOfJoin::right_side`].
    pub(super) shared_rights: Vec<Option<SharedRight>>,
    /// The resources that each operator holding an in-memory table may use.
    pub share: Resources,
    /// The width of the ticks of as-of joins.
    pub tick_width: TickWidth,
    /// See [`crate::RunOptions::may_retry`].
    pub may_retry: bool,
    pub(super) rejects_bad_rows: bool,
    pub rejected: Arc<Mutex<Rejected>>,
    /// The tallies by table and by part, so that a second scan adds nothing.
    pub tallies: Mutex<BTreeMap<String, BTreeMap<usize, Tally>>>,
}

/// What an operator needs to give its rows.
#[derive(Clone, Copy)]
pub struct ScanContext<'s, 'a> {
    pub workers: Workers<'s, 'a>,
    pub query: &'a QueryContext,
    pub batch_size: BatchSize,
}

impl ScanContext<'_, '_> {
    pub fn with_batches(self, batch_size: BatchSize) -> Self {
        Self { batch_size, ..self }
    }
}

/// The size of the batches that an operator wants of its input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BatchSize {
    /// Batches that suit the cache.
    Small,
    /// Batches that will each be cut small, or become a row group.
    Large,
}

impl QueryContext {
    /// The collection of rejected rows, or `None` if a row that fails stops the query.
    pub fn rejected_rows(&self) -> Option<&Mutex<Rejected>> {
        self.rejects_bad_rows.then_some(&*self.rejected)
    }

    /// The most bytes that an operator holds as one table. Building it takes about as much again.
    pub fn table_bytes(&self) -> usize {
        (self.share.memory / 4).min(1 << 30)
    }

    /// The most bytes of a bucket that each worker holds at once.
    pub fn piece_bytes(&self) -> usize {
        (self.share.part_bytes / 2).min(64 << 20)
    }

    /// Sums each table's tallies, and returns their notices.
    pub fn tallied(tallies: &BTreeMap<String, BTreeMap<usize, Tally>>) -> Vec<Message> {
        let sum = |parts: &BTreeMap<usize, Tally>| {
            let mut sum = Tally::default();
            parts.values().for_each(|&part| sum += part);
            sum
        };
        tallies.iter().flat_map(|(table, parts)| sum(parts).notices(table)).collect()
    }
}

/// The error for something that must be in memory all at once.
pub fn too_large(what: &str, help: &str) -> Error {
    Error::new(ErrorKind::Limit, format!("{what} does not fit in memory, and cannot spill"))
        .coded(ErrorCode::OutOfMemory)
        .help(message!("{}, or {}", help, Setting::Memory.raised()))
}
