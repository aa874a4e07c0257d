//! A stable sort of any size.
//!
//! Rows wait in a spool while their keys are sampled. They are then partitioned into ranges of key,
//! at bounds drawn from the sample, and each range is sorted alone, within the cache, by whichever
//! worker goes on to use it. A bound is a key *and a row's number*, so even equal keys are spread
//! over many ranges. Partitioning keeps order, and so does the sort of a range.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use arrow::array::{Array, BinaryArray, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use thence_error::{Result, lock};
use thence_functions::order::comparable;
use thence_runtime::cancellation::check_cancelled;
use thence_runtime::{BucketSlice, Buckets, Scattered, Task, Tasks, batch_bytes, ready, then};

use crate::QueryContext;
use crate::keys::SortKey;

/// A range of this size is sorted and gathered mostly within the cache.
const RANGE_BYTES: usize = 1 << 20;

/// The most entries that are sorted without a check for cancellation.
const UNBROKEN_SORT: usize = 1 << 18;

/// A key, its row's number, and the bytes of rows that it stands for.
type KeySample = (Vec<u8>, u64, usize);

pub struct Sorter<'a> {
    query: &'a QueryContext,
    keys: Vec<SortKey>,
    spool: Buckets,
    /// The sampled keys, and the number of rows added so far.
    samples: Mutex<(Vec<KeySample>, u64)>,
    batches: AtomicU32,
}

/// A batch that is ready to be added to a sorter, with its samples and its row count.
pub struct SampledBatch(Scattered, Vec<KeySample>, usize);

fn keys_of(batch: &RecordBatch, keys: &[SortKey]) -> Result<BinaryArray> {
    Ok(comparable(keys.iter().map(|&(column, options)| (batch.column(column), options)))?
        .try_into_binary()?)
}

/// Twelve bytes of a row's key, from `depth` on, in the high bits.
#[inline(always)]
fn prefix(keys: &BinaryArray, row: usize, depth: usize) -> u128 {
    let bytes = keys.value_data();
    let ends = keys.value_offsets();
    let end = ends[row + 1] as usize;
    let start = end.min(ends[row] as usize + depth);
    // Reading on into the next key and masking it off is quicker than copying just this one.
    let block = bytes[start..].first_chunk::<16>().copied().unwrap_or_else(|| {
        std::array::from_fn(|offset| bytes.get(start + offset).copied().unwrap_or(0))
    });
    u128::from_be_bytes(block) & !(u128::MAX >> (8 * (end - start).min(12)))
}

/// A window's partition is sorted in one task however large it is, so a long run is first halved.
fn sort_entries(entries: &mut [u128]) -> Result<()> {
    check_cancelled()?;
    if entries.len() <= UNBROKEN_SORT {
        entries.sort_unstable();
    } else if !entries.is_sorted() {
        let (lower, _, upper) = entries.select_nth_unstable(entries.len() / 2);
        sort_entries(lower)?;
        sort_entries(upper)?;
    }
    Ok(())
}

/// Returns the row indices in order of their keys. Equal keys keep their input order.
fn order(keys: &BinaryArray) -> Result<UInt32Array> {
    let row = |entry: u128| entry as u32 as usize;
    let mut entries: Vec<u128> = (0..keys.len() as u128).collect();
    // No key is the start of another, so those that agree until one ends are equal.
    let mut ties = vec![(0..entries.len(), 0)];
    while let Some((range, depth)) = ties.pop() {
        let mut start = range.start;
        let entries = &mut entries[range];
        entries.iter_mut().for_each(|entry| {
            *entry = prefix(keys, row(*entry), depth) | u128::from(*entry as u32)
        });
        sort_entries(entries)?;
        for alike in entries.chunk_by(|a, b| a >> 32 == b >> 32) {
            if alike.len() > 1 && keys.value(row(alike[0])).len() > depth + 12 {
                ties.push((start..start + alike.len(), depth + 12));
            }
            start += alike.len();
        }
    }
    Ok(UInt32Array::from_iter_values(entries.into_iter().map(|entry| entry as u32)))
}

/// Draws `count` evenly spaced rows, from an offset that differs with each `batch`. Batches are often
/// each in order over all the keys, and one offset would draw nearly the same keys from them all.
fn sample_rows(rows: usize, count: usize, batch: u32) -> UInt32Array {
    // Multiples of the golden ratio spread evenly, however many there are.
    let fraction = u64::from(batch.wrapping_mul(0x9E37_79B9));
    let offset = ((fraction * rows as u64) >> 32) as usize;
    (0..count).map(|index| ((index * rows + offset) / count) as u32).collect()
}

/// Sorts one batch, and returns its first `max_rows` rows.
pub fn sort(batch: &RecordBatch, keys: &[SortKey], max_rows: usize) -> Result<RecordBatch> {
    Ok(take_record_batch(
        batch,
        &order(&keys_of(batch, keys)?)?.slice(0, max_rows.min(batch.num_rows())),
    )?)
}

impl<'a> Sorter<'a> {
    pub fn new(query: &'a QueryContext, keys: Vec<SortKey>) -> Self {
        let spool = Buckets::new(&query.spill_budget);
        Self { query, keys, spool, samples: Mutex::default(), batches: 0.into() }
    }

    /// Creates a sorter and adds all these batches, in order.
    pub fn of(
        batches: Tasks<'_, 'a, RecordBatch>,
        query: &'a QueryContext,
        keys: Vec<SortKey>,
    ) -> Result<Self> {
        let sorter = Self::new(query, keys);
        query.pool.for_each(
            batches,
            |task| sorter.stage(task()?),
            |staged| {
                sorter.add(staged);
                Ok(())
            },
        )?;
        Ok(sorter)
    }

    /// Adds a batch. Workers may call this in any order, so all the rows' keys must differ.
    pub fn push(&self, batch: RecordBatch) -> Result<()> {
        self.stage(batch).map(|staged| self.add(staged))
    }

    pub fn rows(&self) -> usize {
        self.spool.size(0).0
    }

    fn stage(&self, batch: RecordBatch) -> Result<SampledBatch> {
        let rows = batch.num_rows();
        let bytes = batch_bytes(&batch);
        let count =
            bytes.div_ceil((self.query.piece_bytes() / 128).clamp(1, RANGE_BYTES / 8)).min(rows);
        let drawn = sample_rows(rows, count, self.batches.fetch_add(1, Ordering::Relaxed));
        let keys = keys_of(&take_record_batch(&batch, &drawn)?, &self.keys)?;
        let samples = keys
            .iter()
            .flatten()
            .zip(drawn.values())
            .map(|(key, &row)| (key.to_vec(), row.into(), bytes / count));
        Ok(SampledBatch(self.spool.keep(batch, 0)?, samples.collect(), rows))
    }

    fn add(&self, SampledBatch(kept, samples, rows): SampledBatch) {
        let (all_samples, before) = &mut *lock(&self.samples);
        all_samples
            .extend(samples.into_iter().map(|(key, row, bytes)| (key, *before + row, bytes)));
        *before += rows as u64;
        self.spool.add(kept);
    }

    fn bounds(&self) -> Vec<(Vec<u8>, u64)> {
        // More ranges mean smaller fragments, so go past 256 only to keep them within the limit.
        let length =
            (self.spool.size(0).1 / 256).max(RANGE_BYTES).min(self.query.piece_bytes().div_ceil(3));
        let mut samples = std::mem::take(&mut lock(&self.samples).0);
        samples.sort_unstable();
        let mut bytes = 0;
        let bound = |(key, row, more): KeySample| {
            let is_full = bytes >= length;
            bytes = more + if is_full { 0 } else { bytes };
            is_full.then_some((key, row))
        };
        samples.into_iter().filter_map(bound).collect()
    }

    /// Returns the sorted rows as the bucket 0.
    pub fn into_buckets(self) -> Result<Buckets> {
        let query = self.query;
        let sorted = Buckets::new(&query.spill_budget);
        let keep = |task: Task<'a, RecordBatch>| sorted.keep(task()?, 0);
        query.pool.for_each(self.finish()?, keep, |rows| {
            sorted.add(rows);
            Ok(())
        })?;
        Ok(sorted)
    }

    pub fn finish<'s>(self) -> Result<Tasks<'s, 'a, RecordBatch>>
    where
        'a: 's,
    {
        let bounds = self.bounds();
        let Self { query, keys, spool, .. } = self;
        let ranges =
            if bounds.is_empty() { spool } else { partition_rows(&spool, &keys, &bounds, query)? };
        let pieces: Vec<BucketSlice> =
            (0..=bounds.len()).flat_map(|range| ranges.pieces(range, usize::MAX)).collect();
        let ranges = Arc::new(ranges);
        Ok(then(ready(pieces.into_iter().map(Ok)), move |piece| {
            sort(&ranges.load(&piece)?, &keys, usize::MAX)
        }))
    }
}

fn partition_rows(
    spool: &Buckets,
    keys: &[SortKey],
    bounds: &[(Vec<u8>, u64)],
    query: &QueryContext,
) -> Result<Buckets> {
    let ranges = Buckets::new(&query.spill_budget);
    let bound_keys = BinaryArray::from_iter_values(bounds.iter().map(|(key, _)| key));
    let words: Vec<u64> =
        (0..bounds.len()).map(|bound| (prefix(&bound_keys, bound, 0) >> 64) as u64).collect();
    let scatter = |(first, piece): (u64, BucketSlice)| {
        let batch = spool.load(&piece)?;
        let keys = keys_of(&batch, keys)?;
        let range = |row: usize| {
            // The first eight bytes nearly always settle it.
            let word = (prefix(&keys, row, 0) >> 64) as u64;
            let first_bound = words.partition_point(|&bound| bound < word);
            let tied =
                if words.get(first_bound) == Some(&word) { &bounds[first_bound..] } else { &[] };
            (first_bound
                + tied.partition_point(|(key, at)| {
                    (&key[..], *at) <= (keys.value(row), first + row as u64)
                })) as u32
        };
        ranges.scatter(&batch, &(0..keys.len()).map(range).collect::<Vec<_>>())
    };
    // Each piece leaves a fragment in every range, which should not be tiny.
    let pieces = spool.pieces(0, (bounds.len() << 15).min(query.piece_bytes() / 2)).into_iter();
    let pieces = pieces.scan(0, |next, piece| {
        Some(Ok((std::mem::replace(next, *next + piece.rows() as u64), piece)))
    });
    query.pool.for_each(pieces, scatter, |scattered| {
        ranges.add(scattered);
        Ok(())
    })?;
    Ok(ranges)
}

#[cfg(test)]
mod tests {
    use super::sample_rows;

    #[test]
    fn the_samples_of_batches_that_are_alike_leave_no_wide_gap() {
        let draw = |batch| sample_rows(10_000, 2, batch).values().to_vec();
        let mut drawn: Vec<u32> = (0..100).flat_map(draw).collect();
        drawn.sort_unstable();
        assert!(drawn[199] < 10_000);
        drawn.push(10_000);
        assert!(drawn.windows(2).all(|pair| pair[1] - pair[0] < 150), "{drawn:?}");
    }
}
