//! Aggregates of the right rows that are in range of each left row. Rows follow the left side.
//!
//! ```text
//! left parts ── partition by key ─┐
//!                                 ├─ search each bucket ─ results by left part ────┐
//! right parts ─ partition by key ─┘                                                │
//! left parts, read again ───────────────────── each beside its results ─ output ◄──┘
//! ```
//!
//! Only the keys, the bounds and the arguments are partitioned. Every result is exact, or is the
//! value of one row, so it does not depend on how the rows were cut up. A key that is [too
//! large](large_key) for memory is searched a piece at a time.

mod call;
mod large_key;
mod partial;
mod partitioning;
mod window;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{concat, take};
use arrow::datatypes::UInt32Type;
use thence_error::Result;
use thence_runtime::{Buckets, Task};

use self::partitioning::Partitioned;
use self::window::{RangeSides, Results};
use crate::batch::BatchColumn;
use crate::context::{BatchSize, ScanContext};
use crate::node::{Batches, Operator};
use crate::spool::{self, Spool};
use crate::{Batch, Node, QueryContext};

pub use self::call::RangeCall;
pub use self::partitioning::SideColumns;
pub use self::window::{BoundColumns, RangeWindow, RangeWindows};

/// Bytes for each row of a bucket, beyond two copies of it, while it is searched.
const WORK_BYTES: usize = 64;

/// The operator of a [`RangeJoin`](thence_plan::logical::RangeJoin) that gives aggregates.
pub struct RangeAggregate {
    pub sides: [SideColumns; 2],
    pub windows: RangeWindows,
}

impl RangeAggregate {
    fn search_buckets<'a>(
        &'a self,
        sides: &Partitioned,
        results: &Buckets,
        query: &'a QueryContext,
    ) -> Result<()> {
        let work = |bucket: usize| {
            let [(left_rows, left_bytes), (right_rows, right_bytes)] = sides.sizes(bucket);
            let result_bytes = left_rows * 24 * self.windows.count_calls();
            2 * (left_bytes + right_bytes) + (left_rows + right_rows) * WORK_BYTES + result_bytes
        };
        let send = |left: &RecordBatch, Results(arrays)| {
            spool::send_back(arrays, spool::numbers(left), results)
        };
        let search = |bucket: usize| {
            let _memory = query.pool.resources.reservation().with_size(work(bucket));
            let [left, right] = sides.load(bucket)?;
            let found = self.windows.results(&RangeSides::new(&self.windows, &left, &right)?)?;
            send(&left, found)
        };
        let most = (query.share.memory / 2).min(4 << 30);
        let mut buckets = sides.with_both_sides();
        buckets.sort_by_cached_key(|&bucket| std::cmp::Reverse(work(bucket)));
        let (shared, large): (Vec<_>, Vec<_>) =
            buckets.into_iter().partition(|&bucket| work(bucket) <= most / query.share.workers);
        query.pool.for_each(shared.into_iter().map(Ok), search, Ok)?;
        for bucket in large {
            if work(bucket) <= most {
                search(bucket)?;
            } else if sides.has_one_key(bucket)? {
                large_key::search(&self.windows, sides, bucket, &send, query)?;
            } else {
                self.search_buckets(&sides.divide(bucket, query)?, results, query)?;
            }
        }
        Ok(())
    }

    /// Puts a left part's results beside it. `nothing` has the results of a row with no match.
    fn beside<'a>(
        mut batch: Batch<'a>,
        found: Option<RecordBatch>,
        nothing: &[ArrayRef],
    ) -> Result<Batch<'a>> {
        let mut indices = vec![found.as_ref().map_or(0, RecordBatch::num_rows) as u32; batch.rows];
        if let Some(found) = &found {
            let rows = spool::numbers(found).as_primitive::<UInt32Type>().values();
            (0..).zip(rows).for_each(|(index, &row)| indices[row as usize] = index);
        }
        let indices = UInt32Array::from(indices);
        for (column, nothing) in nothing.iter().enumerate() {
            let values = found
                .as_ref()
                .map_or(Ok(nothing.clone()), |found| concat(&[found.column(column), nothing]))?;
            batch.columns.push(BatchColumn::Array(take(&values, &indices, None)?));
        }
        Ok(batch)
    }
}

impl Operator for RangeAggregate {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let query = cx.query;
        let cx = cx.with_batches(BatchSize::Large);
        let [left, right] = &node.inputs[..] else { unreachable!("a join has two sides") };
        let spool = left.size.is_none().then(|| Spool::new(left.scan(cx)?, query)).transpose()?;
        let lefts = || spool.as_ref().map_or_else(|| left.scan(cx), |spool| Ok(spool.scan(cx)));
        let sizes = [spool.as_ref().map(Spool::size).or(left.size), right.size];
        let sides = Partitioned::new(&self.sides, &lefts, &|| right.scan(cx), sizes, query)?;
        let results = Arc::new(Buckets::new(&query.spill_budget));
        self.search_buckets(&sides, &results, query)?;
        drop(sides);

        let Results(nothing) = self.windows.of_nothing()?;
        Ok(Box::new(lefts()?.enumerate().map(move |(part, task)| {
            let task = task?;
            let results = results.clone();
            let nothing = nothing.clone();
            Ok(Box::new(move || {
                Self::beside(task()?, results.read(part, usize::MAX).next().transpose()?, &nothing)
            }) as Task<'a, Batch<'a>>)
        })))
    }
}
