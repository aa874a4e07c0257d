//! Three ways to bring matching rows together. All give the same rows in the same order.

mod lookup;
mod merge;
mod partition;
mod split;

use std::sync::{Arc, Mutex, PoisonError};

use arrow::array::UInt32Array;
use arrow::buffer::{NullBuffer, ScalarBuffer};
use thence_error::Result;
use thence_files::input::Size;
use thence_files::output::MatchedRows;
use thence_kernels::{Direction, Keys, Rule, Tick};
use thence_runtime::{Pool, Progress, Resources, SpillBudget, Tasks, Workers};

use crate::{Counts, RightPart, RightSchema, SideCounts};

/// The join strategies, in the order in which each falls back to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// The right side is small: index it, and stream the left.
    Lookup,
    /// Both sides are in time order: stream both.
    Merge,
    /// Any size, any order: partition both sides into buckets by key.
    Partition,
}

/// A join's two inputs. Each may be scanned more than once, and must be cut the same way each time.
pub trait Sides<'a>: Send + Sync + 'a {
    /// A run of either side's rows.
    type Part: Send + 'a;

    /// The estimated sizes of the left side and of the right.
    fn sizes(&self) -> [Size; 2];
    fn left<'s>(&self, workers: Workers<'s, 'a>) -> Result<Tasks<'s, 'a, Self::Part>>;
    fn right<'s>(&self, workers: Workers<'s, 'a>) -> Result<Tasks<'s, 'a, Self::Part>>;
    /// Called before the left side is scanned more than once.
    fn repeat_left(&self, _workers: Workers<'_, 'a>) -> Result<()> {
        Ok(())
    }
    fn rows(part: &Self::Part) -> usize;
    fn read_left<T: Tick>(&self, part: &Self::Part) -> Result<LeftRows<T>>;
    fn read_right<T: Tick>(&self, part: &Self::Part) -> Result<RightPart>;
    /// Called when some left rows have had a tie that only row order settled.
    fn note_tie(&self) {}
}

/// The keys and times of a left part, which are all that matching needs of it.
pub struct LeftRows<T: Tick> {
    pub keys: Keys,
    pub at: ScalarBuffer<T>,
    /// The rows that can match: they have both a key and a time.
    pub valid: Option<NullBuffer>,
    pub counts: SideCounts,
}

/// A left part, some right rows, and which of them each left row gets.
pub struct Matched<P> {
    pub part: P,
    pub matched_rows: Arc<MatchedRows>,
    pub picks: UInt32Array,
}

type Matches<'s, 'a, S> = Tasks<'s, 'a, Matched<<S as Sides<'a>>::Part>>;

/// One run of a join.
pub struct Matcher<'a, S> {
    sides: S,
    rule: Rule,
    right: RightSchema,
    pool: &'a Pool,
    spill_budget: &'a SpillBudget,
    progress: &'a Progress,
    memory: usize,
    part_bytes: usize,
    counts: Mutex<Counts>,
}

impl<'a, S: Sides<'a>> Matcher<'a, S> {
    /// Prepares a run. `share` is the part of the pool's resources that this join may use.
    pub fn new(
        sides: S,
        rule: Rule,
        right: RightSchema,
        (pool, spill_budget, progress): (&'a Pool, &'a SpillBudget, &'a Progress),
        share: &Resources,
    ) -> Arc<Self> {
        let memory = share.memory;
        let part_bytes = share.part_bytes;
        let counts = Mutex::default();
        Arc::new(Self {
            sides,
            rule,
            right,
            pool,
            spill_budget,
            progress,
            memory,
            part_bytes,
            counts,
        })
    }

    /// Each left part's matches, by the first strategy from `first` on that suits the input.
    ///
    /// A merge's matches hold only once they have all been taken. If they end in a
    /// [`thence_error::ErrorKind::Restart`], start again with [`Strategy::Partition`].
    pub fn matches<'s, T: Tick>(
        self: &Arc<Self>,
        (first, may_merge): (Option<Strategy>, bool),
        workers: Workers<'s, 'a>,
    ) -> Result<(Strategy, Matches<'s, 'a, S>)> {
        let sizes = self.sides.sizes();
        let rows = sizes[0].rows.saturating_add(sizes[1].rows);
        if first.map_or(lookup::suits(sizes, self.memory), |first| first == Strategy::Lookup) {
            self.progress.start(rows);
            if let Some(matches) = lookup::run::<T, S>(self, workers)? {
                return Ok((Strategy::Lookup, matches));
            }
        }
        self.sides.repeat_left(workers)?;
        if may_merge
            && first != Some(Strategy::Partition)
            && self.rule.direction == Direction::Backward
        {
            self.progress.start(rows);
            if let Some(matches) = merge::run::<T, S>(self, workers)? {
                return Ok((Strategy::Merge, matches));
            }
        }
        self.progress.start(rows.saturating_mul(2));
        Ok((Strategy::Partition, partition::run::<T, S>(self, workers)?))
    }

    /// The counts so far, which are complete once all the matches have been taken.
    pub fn counts(&self) -> Counts {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn count(&self, more: Counts) {
        if more.tied > 0 {
            self.sides.note_tie();
        }
        *self.counts.lock().unwrap_or_else(PoisonError::into_inner) += more;
    }
}
