//! Joining a bucket that is too large to index: one with a very common key, or with no key at all.
//!
//! Its rows are partitioned again, into ranges of (hash of key, time), at bounds drawn from a
//! sample. A key that a bound cuts through is then spread over several ranges, each a stretch of
//! its time:
//!
//! ```text
//!   range 0          range 1          range 2
//!   a b c K K K  |  K K K K K K  |  K K K x y z
//! ```
//!
//! A left row needs more than its own range, but only the [`edges`] of the others: the best row of
//! each earlier stretch, and the first of each later one. So every range borrows those few rows.

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use thence_error::Result;
use thence_kernels::{KeyTable, Keys, NO_KEY, Tick, edges};
use thence_runtime::Buckets;

use super::{Joiner, PartitionedSides, Probes};
use crate::{Counts, RightSchema};

/// Enough samples that a range is rarely twice its intended size.
const SAMPLES_PER_RANGE: usize = 64;

pub(super) fn join<T: Tick>(
    joiner: &Joiner<'_, '_>,
    whole: &PartitionedSides<'_>,
    bucket: usize,
) -> Result<Counts> {
    let right = joiner.right;
    let pool = joiner.pool;
    let bounds = bounds::<T>(joiner, whole.right, bucket)?;
    let ranges = |keys: &Keys, times: &[T]| -> Vec<u32> {
        let range = |point: (u64, T)| bounds.partition_point(|&bound| bound <= point) as u32;
        keys.hashes().into_iter().zip(times.iter().copied()).map(range).collect()
    };
    let partitioned = PartitionedSides {
        left: &Buckets::new(joiner.spill_budget),
        right: &Buckets::new(joiner.spill_budget),
    };
    let partition_rows =
        |from: &Buckets, to: &Buckets, ranges: &(dyn Fn(&RecordBatch) -> Vec<u32> + Sync)| {
            let scatter = |batch: RecordBatch| to.scatter(&batch, &ranges(&batch));
            pool.for_each(from.read(bucket, joiner.limit / 4), scatter, |scattered| {
                to.add(scattered);
                Ok(())
            })
        };
    partition_rows(whole.right, partitioned.right, &|batch| {
        ranges(&right.keys_of(batch), &right.times_of::<T>(batch).usable)
    })?;
    partition_rows(whole.left, partitioned.left, &|batch| {
        let probes = Probes::<T>::of(batch);
        ranges(&probes.keys, &probes.at)
    })?;

    // Only the keys at a range's two bounds can reach beyond it.
    let cut = |range: usize| -> Vec<u64> {
        bounds[range.saturating_sub(1)..bounds.len().min(range + 1)]
            .iter()
            .map(|&(hash, _)| hash)
            .collect()
    };
    let lend = |range: usize| {
        let cut = cut(range);
        let parts = partitioned
            .right
            .read(range, joiner.limit)
            .map(|batch| edge_rows::<T>(right, &batch?, &cut));
        let parts = concat_batches(right.keyed_schema(), &parts.collect::<Result<Vec<_>>>()?)?;
        edge_rows::<T>(right, &parts, &cut)
    };
    let mut lent = Vec::new();
    pool.for_each((0..=bounds.len()).map(Ok), lend, |edges| {
        lent.push(edges);
        Ok(())
    })?;

    let borrows = |range: usize| [&lent[..range], &lent[range + 1..]].concat();
    let wanted = (0..=bounds.len()).filter(|&range| partitioned.left.size(range).0 > 0).collect();
    joiner.join_all::<T>(&partitioned, wanted, borrows)
}

/// Ascending points of (hash, usable time) that cut a bucket into ranges of a quarter of the limit.
fn bounds<T: Tick>(
    joiner: &Joiner<'_, '_>,
    buckets: &Buckets,
    bucket: usize,
) -> Result<Vec<(u64, T)>> {
    let right = joiner.right;
    let (rows, bytes) = buckets.size(bucket);
    let ranges = bytes.div_ceil(joiner.limit.div_ceil(4).min(16 << 20));
    // An odd stride does not fall in step with keys that take turns.
    let stride = (rows / (ranges * SAMPLES_PER_RANGE)) | 1;
    let mut sample = Vec::new();
    let mut passed = 0;
    for batch in buckets.read(bucket, 0) {
        let batch = batch?;
        let rows = (stride - passed % stride) % stride..batch.num_rows();
        passed += batch.num_rows();
        let drawn = take_record_batch(
            &batch,
            &rows.step_by(stride).map(|row| row as u32).collect::<UInt32Array>(),
        )?;
        let times = right.times_of::<T>(&drawn);
        sample.extend(right.keys_of(&drawn).hashes().into_iter().zip(times.usable.iter().copied()));
    }
    sample.sort_unstable();
    let mut bounds: Vec<_> =
        (1..ranges).map(|range| sample[range * sample.len() / ranges]).collect();
    bounds.dedup();
    Ok(bounds)
}

/// The edge rows of the keys whose hashes are among `cut`.
fn edge_rows<T: Tick>(
    right: &RightSchema,
    batch: &RecordBatch,
    cut: &[u64],
) -> Result<RecordBatch> {
    let keys = right.keys_of(batch);
    let mut table = KeyTable::default();
    let mut ids = table.intern(&keys);
    for (id, hash) in ids.iter_mut().zip(keys.hashes()) {
        *id = if cut.contains(&hash) { *id } else { NO_KEY };
    }
    let rows = edges(&ids, table.count(), right.times_of::<T>(batch).versions());
    Ok(take_record_batch(batch, &UInt32Array::from(rows))?)
}
