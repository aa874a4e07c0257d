//! Buffered rows that can spill: in order in a [`Spool`], or numbered and partitioned by key.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array, UInt64Array};
use arrow::datatypes::UInt64Type;
use thence_error::Result;
use thence_files::input::Size;
use thence_kernels::Keys;
use thence_runtime::{Buckets, Task, Tasks, batch_of, ready, then};

use crate::context::{BatchSize, ScanContext};
use crate::node::Batches;
use crate::{Batch, QueryContext};

/// Rows that can be read any number of times, cut the same way each time.
#[derive(Clone)]
pub struct Spool(pub Arc<Buckets>);

impl Spool {
    pub fn new<'a>(batches: Batches<'_, 'a>, query: &'a QueryContext) -> Result<Self> {
        let buckets = Buckets::new(&query.spill_budget);
        query.pool.for_each(
            batches,
            |task| buckets.keep_in_pieces(task()?.record()?, 0, query.piece_bytes() / 4),
            |kept| {
                buckets.add(kept);
                Ok(())
            },
        )?;
        Ok(Self(Arc::new(buckets)))
    }

    pub fn size(&self) -> Size {
        let (rows, bytes) = self.0.size(0);
        Size { rows: rows as u64, bytes: bytes as u64 }
    }

    pub fn scan<'s, 'a>(&self, cx: ScanContext<'s, 'a>) -> Batches<'s, 'a> {
        let bytes = if cx.batch_size == BatchSize::Large { cx.query.piece_bytes() / 2 } else { 0 };
        then(read(&self.0, 0, bytes.min(8 << 20)), |batch| Ok(batch.into()))
    }
}

/// A bucket's rows, for workers to load.
pub fn read<'s, 'a: 's>(
    buckets: &Arc<Buckets>,
    bucket: usize,
    max_bytes: usize,
) -> Tasks<'s, 'a, RecordBatch> {
    let pieces = buckets.pieces(bucket, max_bytes);
    let buckets = buckets.clone();
    then(ready(pieces.into_iter().map(Ok)), move |piece| buckets.load(&piece))
}

/// Gives each batch a last column that ascends through the whole input: the batch's number in the
/// high half, and the row's in the low.
pub fn numbered<'s, 'a: 's>(batches: Batches<'s, 'a>) -> Batches<'s, 'a> {
    Box::new(batches.zip(0u64..).map(|(task, number)| {
        let task = task?;
        Ok(Box::new(move || {
            let mut batch = task()?;
            let row_numbers =
                UInt64Array::from_iter_values((0..batch.rows as u64).map(|row| number << 32 | row));
            batch.columns.push(crate::batch::BatchColumn::Array(Arc::new(row_numbers) as ArrayRef));
            Ok(batch)
        }) as Task<'a, Batch<'a>>)
    }))
}

/// How many buckets to partition rows into, so that each is well within `limit`.
pub fn bucket_count(size: Option<Size>, limit: usize) -> usize {
    size.map_or(256, |size| (size.bytes as usize / limit.div_ceil(4)).clamp(16, 4_096))
}

/// Partitions batches into `count` buckets by their keys. Each bucket keeps the order of the input.
pub fn partition_rows<'a>(
    batches: Batches<'_, 'a>,
    keys: impl Fn(&Batch<'a>) -> Result<Keys> + Sync,
    count: usize,
    round: u64,
    query: &'a QueryContext,
) -> Result<Arc<Buckets>> {
    let buckets = Buckets::new(&query.spill_budget);
    let scatter = |task: Task<'a, Batch<'a>>| {
        let batch = task()?;
        let keys = keys(&batch)?;
        let arrays = batch.arrays(0..batch.columns.len())?;
        let mut partitioned = keys.buckets(count, round);
        // Rows with no key match nothing, so any bucket will do, and they may be many.
        if let Some(nulls) = keys.nulls() {
            (!nulls.inner()).set_indices().for_each(|row| partitioned[row] = (row % count) as u32);
        }
        buckets.scatter(&batch_of(arrays)?, &partitioned)
    };
    query.pool.for_each(batches, scatter, |scattered| {
        buckets.add(scattered);
        Ok(())
    })?;
    Ok(Arc::new(buckets))
}

/// Whether all a bucket's rows have one key, so that partitioning them again would not help.
pub fn has_one_key(
    buckets: &Buckets,
    bucket: usize,
    keys: impl Fn(&Batch<'_>) -> Result<Keys>,
) -> Result<bool> {
    let mut table = thence_kernels::KeyTable::default();
    for batch in buckets.read(bucket, 0) {
        table.intern(&keys(&batch?.into())?);
        if table.count() > 1 {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Returns the row numbers of a [`numbered`] batch, which are its last column.
pub fn numbers(batch: &RecordBatch) -> &ArrayRef {
    batch.column(batch.num_columns() - 1)
}

/// Adds results to those of the input batches that their rows came from, by the rows' `numbers`.
pub fn send_back(mut arrays: Vec<ArrayRef>, numbers: &ArrayRef, results: &Buckets) -> Result<()> {
    let numbers = numbers.as_primitive::<UInt64Type>().values();
    arrays
        .push(Arc::new(UInt32Array::from_iter_values(numbers.iter().map(|&number| number as u32))));
    let batches: Vec<u32> = numbers.iter().map(|number| (number >> 32) as u32).collect();
    results.add(results.scatter(&batch_of(arrays)?, &batches)?);
    Ok(())
}
