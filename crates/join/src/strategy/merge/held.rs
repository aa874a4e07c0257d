//! The best row of each key among the right parts that a merge has passed.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::{interleave, interleave_record_batch};
use thence_error::{Result, Retry};
use thence_kernels::{Held, Incoming, KeyTable, MatchSource, PartMatches, Sweep, Tick};
use thence_runtime::{Reservation, batch_bytes};

use super::steps::{LeftEnd, Swept};
use crate::indexed::UNMATCHED;
use crate::strategy::{Matcher, Sides};
use crate::{Counts, RightPart};

/// The most batches to hold before packing them into one. Gathering rows has a cost for each batch
/// that they might be in.
const MAX_BATCHES: usize = 32;

pub struct HeldRows<'a, T, S> {
    matcher: Arc<Matcher<'a, S>>,
    /// The rows that keys hold, and some that have been displaced since.
    batches: Vec<RecordBatch>,
    table: KeyTable,
    sweep: Sweep<T>,
    /// For each key, how many of its open rows have no match.
    unmatched: Vec<u64>,
    counts: Counts,
    memory: Reservation,
}

/// The final matches of one step's left rows.
pub struct Settled {
    /// Indices into the rows of `groups`, end to end.
    pub matches: Vec<u32>,
    /// The output columns of each group of right rows.
    pub groups: Vec<Vec<ArrayRef>>,
    /// How many rows the groups have.
    pub count: usize,
}

impl<'a, T: Tick, S: Sides<'a>> HeldRows<'a, T, S> {
    pub fn new(matcher: Arc<Matcher<'a, S>>) -> Self {
        Self {
            memory: matcher.context.pool.resources.reservation(),
            matcher,
            batches: Vec::new(),
            table: KeyTable::default(),
            sweep: Sweep::default(),
            unmatched: Vec::new(),
            counts: Counts::default(),
        }
    }

    /// Settles the open rows of the next step, and then admits any leaders that it has.
    pub fn settle(
        &mut self,
        swept: Swept<T, S::Part>,
    ) -> Result<(Settled, Option<LeftEnd<S::Part>>)> {
        let Swept {
            matches: PartMatches { rows, mut matches, open, tied },
            found,
            open_keys,
            leaders,
            left_end,
        } = swept;
        self.counts.tied += tied;
        let ids = open_keys.map_or_else(Vec::new, |keys| self.table.intern(&keys));
        self.make_room()?;
        let mut earlier = Vec::new();
        for (row, id) in open.iter().zip(ids) {
            let index = &mut matches[row.index as usize];
            let Some((source, is_tied)) = row.settle(&self.matcher.rule, &self.sweep, id) else {
                *index = UNMATCHED;
                self.unmatched[id as usize] += 1;
                continue;
            };
            self.counts.tied += u64::from(is_tied);
            if let MatchSource::Earlier(held) = source {
                let source = (held.batch.into(), held.row as usize);
                earlier.extend((earlier.last() != Some(&source)).then_some(source));
                *index = (rows.len() + earlier.len() - 1) as u32;
            }
        }
        let copied = (!earlier.is_empty()).then(|| self.output_of(&earlier)).transpose()?;
        leaders.map_or(Ok(()), |leaders| self.admit(leaders))?;
        let groups = found.into_iter().chain(copied).collect();
        Ok((Settled { matches, groups, count: rows.len() + earlier.len() }, left_end))
    }

    /// Copies the output columns of some rows, each given as a batch and a row.
    fn output_of(&self, rows: &[(usize, usize)]) -> Result<Vec<ArrayRef>> {
        let column = |index: usize| {
            let arrays: Vec<&dyn Array> =
                self.batches.iter().map(|batch| &**batch.column(index)).collect();
            Ok(interleave(&arrays, rows)?)
        };
        (0..self.matcher.right.output_of(&self.batches[0]).len()).map(column).collect()
    }

    fn admit(&mut self, RightPart { keys, batch, counts }: RightPart) -> Result<()> {
        self.counts.right += counts;
        self.matcher.context.progress.advance(counts.rows as usize);
        let times = self.matcher.right.times_of::<T>(&batch);
        let ids = self.table.intern(&keys);
        let next = &mut Held { batch: self.batches.len() as u16, row: 0 };
        self.batches.push(batch);
        self.make_room()?;
        self.sweep.admit(&mut Incoming { ids: &ids, versions: times.versions(), next }, |_| true);
        self.pack()
    }

    /// Grows the state to the keys seen, and gives up if it no longer fits.
    fn make_room(&mut self) -> Result<()> {
        self.sweep.grow(self.table.count());
        self.unmatched.resize(self.table.count(), 0);
        let rows: usize = self.batches.iter().map(batch_bytes).sum();
        let bytes =
            rows + self.table.memory() + self.sweep.memory() + self.unmatched.capacity() * 8;
        let limit = (self.matcher.context.share.memory / 3).min(1 << 30);
        if bytes <= limit && self.memory.try_resize(bytes) {
            Ok(())
        } else {
            Err(Retry::MergeFailed.into())
        }
    }

    /// Drops the rows that have been displaced, once they are many.
    fn pack(&mut self) -> Result<()> {
        let rows: usize = self.batches.iter().map(RecordBatch::num_rows).sum();
        if rows > 3 * self.table.count() || self.batches.len() > MAX_BATCHES {
            let held = self.sweep.pack_all().into_iter();
            let held: Vec<_> = held.map(|held| (held.batch as usize, held.row as usize)).collect();
            self.batches = vec![interleave_record_batch(&Vec::from_iter(&self.batches), &held)?];
        }
        Ok(())
    }

    /// Hands over the counts, once all the steps have been settled.
    pub fn finish(mut self) {
        for (id, &rows) in (0..).zip(&self.unmatched) {
            if rows > 0 && !self.sweep.has(id) {
                self.counts.lacking.add(self.table.key(id), rows);
            }
        }
        self.matcher.count(self.counts);
    }
}
