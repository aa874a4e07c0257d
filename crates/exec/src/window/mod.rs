//! Window functions that share a `PARTITION BY` and an `ORDER BY`. Rows keep their input order.
//!
//! The input waits in a spool. Only the columns that the functions read are distributed into
//! buckets by partition key, and the results are scattered back to the batches that they belong to.
//! A partition that does not fit in memory is [sorted on disk](large), and input that is [in order
//! already](ordered) is left where it is.

mod call;
mod fill;
mod frames;
mod large;
mod moving;
mod ordered;
mod reach;
mod tail;
mod trackers;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{SortOptions, take};
use arrow::datatypes::SchemaRef;
use thence_error::Result;
use thence_kernels::Keys;
use thence_runtime::{Buckets, Task, then};

use crate::batch::BatchColumn;
use crate::context::{BatchSize, ScanContext};
use crate::expression::as_expected;
use crate::node::{Batches, Operator};
use crate::sorter::sort;
use crate::spool::Spool;
use crate::{Batch, Node, QueryContext, keys, spool};

use self::call::Carry;
pub use self::call::{Argument, WindowCall};
use self::frames::Sorted;
pub use self::reach::{Reach, exclusion_in, trails};
pub use self::tail::Tail;

/// Bytes for each row of a bucket, beyond two copies of it, while it is sorted and computed.
const WORK_BYTES: usize = 56;

pub struct Window {
    /// The columns that the functions read: the partition's, the order's, then the arguments.
    pub columns: Vec<usize>,
    pub schema: SchemaRef,
    /// How many of `columns` are `PARTITION BY` keys.
    pub partitions: usize,
    pub order: Vec<SortOptions>,
    pub calls: Vec<WindowCall>,
    /// How many columns the input has, before those computed for the functions.
    pub width: usize,
}

impl Window {
    fn keys(&self, narrow: &Batch<'_>) -> Result<Keys> {
        keys::of_groups(&narrow.arrays(0..self.partitions)?, narrow.rows)
    }

    /// Adds the results for some whole partitions, each with its row's number, to `results`.
    fn compute(&self, mut narrow: RecordBatch, results: &Buckets) -> Result<()> {
        let options = std::iter::repeat_n(SortOptions::default(), self.partitions)
            .chain(self.order.iter().copied());
        let keys: Vec<_> = options.enumerate().collect();
        if !keys.is_empty() {
            narrow = sort(&narrow, &keys, usize::MAX)?;
        }
        let partitions = frames::runs(&narrow, self.partitions)?;
        spool::send_back(self.results(&narrow, partitions)?, spool::numbers(&narrow), results)
    }

    /// Computes each call on whole partitions that are sorted.
    fn results(
        &self,
        narrow: &RecordBatch,
        partitions: Vec<Range<usize>>,
    ) -> Result<Vec<ArrayRef>> {
        let input = as_expected(narrow.columns(), narrow.num_rows(), &self.schema)?;
        let sorted = Sorted::of_partitions(self, &input, partitions);
        self.calls.iter().map(|call| call.evaluate(&sorted, &mut Carry::default())).collect()
    }

    fn partition_rows<'a>(
        &'a self,
        narrow: Batches<'_, 'a>,
        bytes: usize,
        round: u64,
        results: &Buckets,
        query: &'a QueryContext,
    ) -> Result<()> {
        let count = (bytes >> 22).min(256).max(bytes / query.piece_bytes().max(1)).clamp(8, 4_096);
        let buckets = spool::partition_rows(narrow, |batch| self.keys(batch), count, round, query)?;
        let work = |bucket| buckets.size(bucket).1 * 2 + buckets.size(bucket).0 * WORK_BYTES;
        let compute = |bucket| {
            buckets.read(bucket, usize::MAX).try_for_each(|narrow| self.compute(narrow?, results))
        };
        let (small, large): (Vec<_>, Vec<_>) =
            (0..count).partition(|&bucket| work(bucket) <= 3 * query.piece_bytes());
        query.pool.for_each(small.into_iter().map(Ok), compute, Ok)?;
        for bucket in large {
            if !spool::has_one_key(&buckets, bucket, |batch| self.keys(batch))? {
                let again = then(spool::read(&buckets, bucket, query.piece_bytes() / 4), |batch| {
                    Ok(batch.into())
                });
                self.partition_rows(again, work(bucket), round + 1, results, query)?;
            } else if work(bucket) <= query.pool.resources.memory {
                let _memory = query.pool.resources.reservation().with_size(work(bucket));
                compute(bucket)?;
            } else {
                large::compute(self, &buckets, bucket, results, query)?;
            }
        }
        Ok(())
    }
}

impl Operator for Window {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let query = cx.query;
        let spool = Spool::new(node.inputs[0].scan(cx.with_batches(BatchSize::Small))?, query)?;
        if let Some(batches) = self.in_place(&spool, cx.batch_size, query)? {
            node.set_note("in order already");
            return Ok(batches);
        }
        let cx = cx.with_batches(BatchSize::Large);
        let narrow = then(spool.scan(cx), |batch: Batch<'a>| {
            Ok(Batch::new(batch.arrays(self.columns.iter().copied())?, batch.rows))
        });
        let results = Arc::new(Buckets::new(&query.spill_budget));
        let rows = spool.size().rows as usize;
        self.partition_rows(
            spool::numbered(narrow),
            rows * (24 * self.columns.len() + WORK_BYTES),
            0,
            &results,
            query,
        )?;

        Ok(Box::new(spool.scan(cx).enumerate().map(move |(number, task)| {
            let task = task?;
            let results = results.clone();
            Ok(Box::new(move || {
                let mut batch = task()?;
                let computed =
                    results.read(number, usize::MAX).next().expect("a spool has no empty batch")?;
                let (rows, values): (&ArrayRef, _) =
                    computed.columns().split_last().expect("it has the rows");
                let mut indices = vec![0; batch.rows];
                (0..)
                    .zip(rows.as_primitive::<arrow::datatypes::UInt32Type>().values())
                    .for_each(|(index, &row)| indices[row as usize] = index);
                let indices = UInt32Array::from(indices);
                batch.columns.truncate(self.width);
                for values in values {
                    batch.columns.push(BatchColumn::Array(take(values, &indices, None)?));
                }
                Ok(batch)
            }) as Task<'a, Batch<'a>>)
        })))
    }
}
