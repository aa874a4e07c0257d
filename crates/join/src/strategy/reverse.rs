//! The reverse lookup strategy: the left side's keys and times are indexed, and each right part
//! looks its rows up.
//!
//! The index is in shards that each fit in the cache. Right rows are gathered by shard, in *rounds*
//! of a bounded size, so that each shard is searched for many rows at once. A round's memory is
//! used again by the next.
//!
//! It needs no order of either side, and looks only backward. Memory is the index, one round, and
//! the right rows that may still win, which are about as many as the left rows.

use std::cell::Cell;
use std::iter::Fuse;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use thence_error::{Result, Retry};
use thence_files::input::Size;
use thence_kernels::{
    BestMatch, Contenders, KeyTable, Keys, LeftIndex, RowsByKey, Shard, Sharding, Slot, Tick,
};
use thence_runtime::{Buckets, Reservation, SpillBudget, Task, Tasks, Workers, batch_bytes};

use super::by_part::MatchesByPart;
use super::probes::{Origin, Probes, numbered};
use super::{Matcher, Matches, Sides};
use crate::{Counts, RightPart, RightSchema};

/// Bytes of the index for each left row, if all have different keys.
const INDEX_BYTES: u64 = 60;

/// A shard of this many rows is built within the cache.
const SHARD_ROWS: u64 = 16 << 10;

/// A round has at least this many bytes for each worker, so that workers seldom wait for its end.
const MIN_ROUND_BYTES: usize = 8 << 20;

/// An index of this many rows stays in the cache, however long its searches are.
const CACHED_ROWS: u64 = 1 << 18;

/// In a larger index, a search among more rows than this misses the cache too often.
const MAX_KEY_ROWS: u64 = 256;

/// Whether the strategy should beat partitioning, given the keys of the first left part.
///
/// For each right row it takes up to half as long again, so it pays only if it spares a spill, or
/// most of the memory: the first touch of a page can cost more than the join.
pub(super) fn suits([left, right]: [Size; 2], sample: &Keys, memory: usize) -> bool {
    let row_bytes = INDEX_BYTES + 2 * right.row_bytes() as u64;
    let would_spill = right.bytes > SpillBudget::limit_of(memory) as u64;
    // A round takes the spill budget, so the index and the contenders may have as much again.
    left.rows <= right.rows / if would_spill { 4 } else { 16 }
        && left.rows.saturating_mul(row_bytes) <= SpillBudget::limit_of(memory) as u64
        && (left.rows <= CACHED_ROWS || rows_sharing_a_key(sample, left.rows) <= MAX_KEY_ROWS)
}

/// Estimates how many of all the `rows` have the same key as a row that is picked at random.
fn rows_sharing_a_key(sample: &Keys, rows: u64) -> u64 {
    let mut table = KeyTable::default();
    let ids = table.intern(sample);
    let by_key = RowsByKey::new(&ids, table.count());
    let counts = (0..by_key.keys()).map(|key| by_key.span(key).len() as f64);
    let pairs: f64 = counts.map(|count| count * (count - 1.0)).sum();
    (pairs / (ids.len() as f64).powi(2) * rows as f64) as u64
}

/// Reads both sides, and returns the matches. `None` if they need more memory than it seemed, or
/// other jobs hold it.
pub(super) fn run<'s, 'a, T: Tick, S: Sides<'a>>(
    matcher: &Matcher<'a, S>,
    workers: Workers<'s, 'a>,
) -> Result<Option<Matches<'s, 'a, S>>> {
    let mut join = ReverseJoin::<T, S>::new(matcher);
    match join.index_left(workers).and_then(|()| join.offer_right(workers)) {
        Err(error) if error.retry == Some(Retry::IndexOutgrewMemory) => return Ok(None),
        outcome => outcome?,
    }
    join.matches()?.beside_left(matcher, workers).map(Some)
}

/// The right rows that may still win a left row of one shard, in input order.
#[derive(Default)]
struct KeptRows {
    batches: Vec<RecordBatch>,
    /// The left row that each contends for.
    slots: Vec<Slot>,
    bytes: usize,
    /// How many were left when those that had been beaten were last dropped.
    after_pruning: usize,
}

impl KeptRows {
    /// Adds those `contenders` of a batch that are still unbeaten.
    fn add<T: Tick>(
        &mut self,
        index: &LeftIndex<T>,
        right: &RightSchema,
        batch: &RecordBatch,
        contenders: Contenders,
    ) -> Result<()> {
        let Contenders { rows, slots } =
            index.unbeaten(contenders, right.times_of(batch).versions());
        if !rows.is_empty() {
            let batch = take_record_batch(batch, &UInt32Array::from(rows))?;
            self.bytes += batch_bytes(&batch) + size_of_val(&slots[..]);
            self.batches.push(batch);
            self.slots.extend(slots);
        }
        Ok(())
    }

    /// Drops the rows that have been beaten since they were added.
    fn prune<T: Tick>(&mut self, index: &LeftIndex<T>, right: &RightSchema) -> Result<()> {
        let Self { batches, slots, .. } = std::mem::take(self);
        let batch = concat_batches(right.schema(), &batches)?;
        let rows = (0..slots.len() as u32).collect();
        self.add(index, right, &batch, Contenders { rows, slots })?;
        self.after_pruning = self.slots.len();
        Ok(())
    }
}

struct ReverseJoin<'m, 'a, T, S> {
    matcher: &'m Matcher<'a, S>,
    index: LeftIndex<T>,
    /// For each shard, the origin of the left row at each place.
    origins: Vec<Vec<Origin>>,
    /// For each shard, its contenders.
    kept: Vec<KeptRows>,
    counts: Counts,
    memory: Reservation,
}

/// Reserves this many bytes in all, or gives up the strategy.
fn reserve(memory: &mut Reservation, bytes: usize, limit: usize) -> Result<()> {
    if bytes <= limit && memory.try_resize(bytes) {
        Ok(())
    } else {
        Err(Retry::IndexOutgrewMemory.into())
    }
}

impl<'m, 'a, T: Tick, S: Sides<'a>> ReverseJoin<'m, 'a, T, S> {
    fn new(matcher: &'m Matcher<'a, S>) -> Self {
        let resources = &matcher.context.pool.resources;
        let count = (matcher.sides.sizes()[0].rows / SHARD_ROWS).max(resources.workers as u64);
        let sharding = Sharding::new(count.min(Slot::MAX_SHARDS as u64) as usize);
        Self {
            matcher,
            index: LeftIndex { sharding, shards: Vec::new() },
            origins: Vec::new(),
            kept: Vec::new(),
            counts: Counts::default(),
            memory: resources.reservation(),
        }
    }

    fn index_left(&mut self, workers: Workers<'_, 'a>) -> Result<()> {
        let Self { matcher, index, origins, kept, counts, memory } = self;
        let LeftIndex { sharding, shards } = index;
        let Matcher { sides, context, .. } = matcher;
        let limit = context.share.memory / 2;
        let buckets = Buckets::new(context.spill_budget);
        let scatter = |(index, task): (usize, Task<'a, S::Part>)| {
            let rows = sides.read_left::<T>(&task()?)?;
            Probes::scatter(index, rows, &buckets, |keys| sharding.shards(keys))
        };
        context.pool.for_each(numbered(sides.left(workers)?), scatter, |(scattered, seen)| {
            buckets.add(scattered);
            counts.left += seen;
            reserve(memory, (counts.left.rows * INDEX_BYTES) as usize, limit)
        })?;

        let build = |shard: usize| {
            let (rows, bytes) = buckets.size(shard);
            if rows > Slot::MAX_SHARD_ROWS || bytes > limit / 2 / context.pool.resources.workers {
                return Err(Retry::IndexOutgrewMemory.into());
            }
            let Some(batch) = buckets.read(shard, usize::MAX).next().transpose()? else {
                let no_keys = Keys::integers(Vec::<i64>::new().into());
                return Ok((Shard::new(sharding, &no_keys, &[]).0, Vec::new()));
            };
            let probes = Probes::<T>::of(&batch);
            let (built, order) = Shard::new(sharding, &probes.keys, &probes.at);
            Ok((built, order.iter().map(|&row| probes.origin(row as usize)).collect()))
        };
        let mut bytes = 0;
        context.pool.for_each((0..sharding.count()).map(Ok), build, |(shard, places)| {
            bytes += shard.memory() + size_of_val(&places[..]);
            shards.push(shard);
            origins.push(places);
            kept.push(KeptRows::default());
            reserve(memory, bytes.max(memory.bytes()), limit)
        })?;
        reserve(memory, bytes, limit)
    }

    fn offer_right(&mut self, workers: Workers<'_, 'a>) -> Result<()> {
        let Matcher { sides, context, .. } = self.matcher;
        let index_bytes = self.memory.bytes();
        // Every round reads the whole index, so a large index needs large rounds.
        let round_bytes = (index_bytes / 3).max(MIN_ROUND_BYTES * context.pool.resources.workers);
        let round_bytes = round_bytes.min(SpillBudget::limit_of(context.share.memory) / 2);
        let mut parts = sides.right(workers)?.fuse();
        while let Some(round) = self.gather_round(&mut parts, round_bytes)? {
            self.offer_round(&round)?;
            let kept_bytes: usize = self.kept.iter().map(|kept| kept.bytes).sum();
            reserve(&mut self.memory, index_bytes + kept_bytes, context.share.memory / 2)?;
        }
        Ok(())
    }

    /// Reads right parts until about `max_bytes` of their rows wait in their shards' buckets.
    /// `None` if there are no more parts.
    fn gather_round(
        &mut self,
        parts: &mut Fuse<Tasks<'_, 'a, S::Part>>,
        max_bytes: usize,
    ) -> Result<Option<Buckets>> {
        let Self { matcher, index, counts, .. } = self;
        let Matcher { sides, rule, right, context, .. } = matcher;
        let is_cached = counts.left.rows <= CACHED_ROWS;
        let Some(first) = parts.next() else { return Ok(None) };
        let bytes = Cell::new(0);
        let rest = std::iter::from_fn(|| (bytes.get() < max_bytes).then(|| parts.next())?);
        let round = Buckets::new(context.spill_budget);
        let scatter = |task: Task<'a, S::Part>| {
            let mut part = sides.read_right::<T>(&task()?)?;
            if is_cached {
                // The whole index is quick to search, and that leaves few rows to gather.
                let times = right.times_of(&part.batch);
                let contenders = index.offer(rule, &part.keys, times.versions());
                let rows = UInt32Array::from(index.unbeaten(contenders, times.versions()).rows);
                part.keys = part.keys.take(&rows)?;
                part.batch = take_record_batch(&part.batch, &rows)?;
            }
            let batch = right.keyed(&part)?;
            let scattered = round.scatter(&batch, &index.sharding.shards(&part.keys))?;
            Ok((scattered, batch_bytes(&batch), part.counts))
        };
        let parts = std::iter::once(first).chain(rest);
        context.pool.for_each(parts, scatter, |(scattered, more_bytes, seen)| {
            context.progress.advance(seen.rows as usize);
            counts.right += seen;
            bytes.set(bytes.get() + more_bytes);
            round.add(scattered);
            Ok(())
        })?;
        Ok(Some(round))
    }

    fn offer_round(&mut self, round: &Buckets) -> Result<()> {
        let Self { matcher, index, origins, kept, .. } = self;
        let Matcher { rule, right, context, .. } = matcher;
        let offer = |(shard, kept): (usize, &mut KeptRows)| {
            index.shards[shard].prepare_for(round.size(shard).0);
            for batch in round.read(shard, context.share.part_bytes) {
                let RightPart { keys, batch, .. } = right.unkeyed(&batch?)?;
                let contenders = index.offer(rule, &keys, right.times_of(&batch).versions());
                kept.add(index, right, &batch, contenders)?;
                if kept.slots.len() > origins[shard].len().max(kept.after_pruning * 3 / 2) {
                    kept.prune(index, right)?;
                }
            }
            Ok(())
        };
        context.pool.for_each(kept.iter_mut().enumerate().map(Ok), offer, Ok)
    }

    /// Chooses each left row's match. Each shard is freed as its matches are stored.
    fn matches(self) -> Result<MatchesByPart> {
        let Self { matcher, index, origins, kept, mut counts, memory: _held_until_the_end } = self;
        let Matcher { rule, right, context, .. } = matcher;
        let matches = MatchesByPart::new(context.spill_budget);
        let choose = |((shard, origins), kept): ((Shard<T>, Vec<Origin>), KeptRows)| {
            let batch = concat_batches(right.schema(), &kept.batches)?;
            let chosen = shard.matches(rule, &kept.slots, right.times_of(&batch).versions());
            let mut counts = Counts::default();
            shard.lacking().for_each(|(key, rows)| counts.lacking.add(key, rows as u64));
            let matched = origins.into_iter().zip(chosen).filter_map(|(origin, choice)| {
                let BestMatch { row, tied } = choice?;
                counts.matched += 1;
                counts.tied += u64::from(tied);
                Some((origin, row))
            });
            Ok((matches.scatter(right, &batch, matched)?, counts))
        };
        let shards = index.shards.into_iter().zip(origins).zip(kept);
        context.pool.for_each(shards.map(Ok), choose, |(scattered, more)| {
            matches.add(scattered);
            counts += more;
            Ok(())
        })?;
        matcher.count(counts);
        Ok(matches)
    }
}
