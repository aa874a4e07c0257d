//! One partition that does not fit in memory. It is sorted on disk, and each function then goes
//! through it with a [`Tail`] behind it, and as many rows ahead as its frames reach.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take};
use datafusion_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits};
use thence_error::Result;
use thence_runtime::{Buckets, batch_bytes, ready, then};

use super::Window;
use super::call::{WholeAggregate, WindowCall};
use super::frames::Sorted;
use super::reach::Reach;
use super::tail::{Run, Tail};
use crate::accumulation::Aggregate;
use crate::context::too_large;
use crate::expression::as_expected;
use crate::sorter::Sorter;
use crate::spool::{self, Spool};
use crate::{Batch, QueryContext, one_group};

struct LargePartition<'p> {
    window: &'p Window,
    sorted: Spool,
    query: &'p QueryContext,
}

/// Adds the results for the partition in `bucket` to `results`.
pub(super) fn compute(
    window: &Window,
    buckets: &Buckets,
    bucket: usize,
    results: &Buckets,
    query: &QueryContext,
) -> Result<()> {
    let pieces = buckets.pieces(bucket, query.piece_bytes() / 8).into_iter();
    let loaded = then(ready(pieces.map(Ok)), |piece| buckets.load(&piece));
    let keys: Vec<_> = (window.partitions..).zip(window.order.iter().copied()).collect();
    let sorted = if keys.is_empty() {
        Spool::new(then(loaded, |rows| Ok(rows.into())), query)?
    } else {
        Spool(Sorter::of(loaded, query, keys)?.into_buckets()?.into())
    };
    LargePartition { window, sorted, query }.compute(results)
}

impl LargePartition<'_> {
    fn expected(&self, numbered: &RecordBatch) -> Result<RecordBatch> {
        as_expected(numbered.columns(), numbered.num_rows(), &self.window.schema)
    }

    fn check_size(&self, bytes: usize, call: &WindowCall) -> Result<()> {
        if bytes <= self.query.share.memory / 4 {
            return Ok(());
        }
        let what = format!("what {} reads for one row", thence_functions::tidy(&call.text));
        Err(too_large(&what, "shorten its frame, or PARTITION BY more finely"))
    }

    /// The sorted rows, with their numbers. If a call is a rank, no batch divides peers.
    fn batches(&self) -> impl Iterator<Item = Result<RecordBatch>> {
        let is_rank = |call: &&WindowCall| call.name.contains("rank") || call.name == "cume_dist";
        let rank = self.window.calls.iter().find(is_rank);
        let mut batches = self.sorted.0.read(0, 0).fuse();
        let mut held = None::<RecordBatch>;
        let mut next = move || {
            let Some(rank) = rank else { return batches.next().transpose() };
            while let Some(more) = batches.next().transpose()? {
                let rows = concat_batches(more.schema_ref(), held.iter().chain([&more]))?;
                let sorted = Sorted::of_one(self.window, &rows, 0..rows.num_rows());
                let last = sorted.peers()?.flat_map(|(_, runs)| runs).last().cloned();
                let last = last.unwrap_or_default();
                self.check_size(
                    batch_bytes(held.insert(rows.slice(last.start, last.len()))),
                    rank,
                )?;
                if last.start > 0 {
                    return Ok(Some(rows.slice(0, last.start)));
                }
            }
            Ok(held.take())
        };
        std::iter::from_fn(move || next().transpose())
    }

    /// The one value of a call whose frame is the whole partition.
    fn of_whole(&self, call: &WindowCall) -> Result<Option<ArrayRef>> {
        if !call.frames_all() || !matches!(call.reach, Some(Reach::Nth(_) | Reach::Frame)) {
            return Ok(None);
        }
        if let Some(value) = self.of_sorted_values(call)? {
            return Ok(Some(value));
        }
        let batches = self.sorted.0.read(0, 0).map(|numbered| self.expected(&numbered?));
        if let Some(mut total) = WholeAggregate::of(call)? {
            for rows in batches {
                let rows = rows?;
                total.add(&Sorted::of_one(self.window, &rows, 0..rows.num_rows()))?;
                self.check_size(total.bytes(), call)?;
            }
            return total.finish().map(Some);
        }
        // The last row's frame is the same if it ends at that row.
        let start = call.frame.start_bound.clone();
        let frame =
            WindowFrame::new_bounds(WindowFrameUnits::Rows, start, WindowFrameBound::CurrentRow);
        let running = WindowCall { frame, ..call.clone() };
        let mut tail = Tail::default();
        let mut last = None;
        for rows in batches {
            let values = tail.next(self.window, &running, &rows?.into())?;
            last = Some(values.slice(values.len() - 1, 1));
        }
        Ok(last)
    }

    /// The median, a quantile or the mode of the whole partition, computed as that of a group is.
    fn of_sorted_values(&self, call: &WindowCall) -> Result<Option<ArrayRef>> {
        let needs_values =
            ["median", "percentile_cont", "quantile_disc", "mode"].contains(&call.name.as_str());
        let Some(function) =
            call.aggregate.clone().filter(|function| needs_values && !function.is_distinct())
        else {
            return Ok(None);
        };
        let narrow = |numbered: RecordBatch| {
            let rows = self.expected(&numbered)?;
            let sorted = Sorted::of_one(self.window, &rows, 0..rows.num_rows());
            let mut arrays = call.aggregate_arguments(&function, &sorted)?;
            arrays.extend(
                call.passing(&sorted)?.map(|passing| Arc::new(BooleanArray::from(passing)) as _),
            );
            Ok(Batch::new(arrays, rows.num_rows()))
        };
        let batches = then(spool::read(&self.sorted.0, 0, 0), narrow);
        let Spool(values) = Spool::new(spool::numbered(batches), self.query)?;
        let first = values.read(0, 0).next().expect("a large partition has rows")?;
        let types =
            first.columns()[..call.arguments.len()].iter().map(|array| array.data_type().clone());
        let aggregate = Aggregate {
            function: function.clone(),
            is_distinct: false,
            arguments: types.enumerate().collect(),
            filter: call.filter.as_ref().map(|_| call.arguments.len()),
            data_type: call.data_type.clone(),
            text: call.text.clone(),
        };
        one_group::aggregate(&aggregate, &values, 0, self.query).map(Some)
    }

    /// Returns `call` with its reach, which the rows may have to show.
    fn with_reach(&self, call: &WindowCall) -> Result<WindowCall> {
        let mut call = call.clone();
        if call.reach.is_some() {
            return Ok(call);
        } else if !matches!(call.name.as_str(), "lag" | "lead") {
            self.check_size(usize::MAX, &call)?;
        }
        let mut furthest = 0;
        for numbered in self.sorted.0.read(0, 0) {
            let rows = self.expected(&numbered?)?;
            let counts = call.counts(1, &Sorted::of_one(self.window, &rows, 0..rows.num_rows()))?;
            furthest = counts.iter().flatten().map(i64::unsigned_abs).fold(furthest, u64::max);
        }
        call.reach = Some(Reach::Around(furthest as usize));
        Ok(call)
    }

    fn compute(&self, results: &Buckets) -> Result<()> {
        let calls = self.window.calls.iter().map(|call| self.with_reach(call));
        let calls = calls.collect::<Result<Vec<_>>>()?;
        let wholes = calls.iter().map(|call| self.of_whole(call)).collect::<Result<Vec<_>>>()?;
        let mut tails: Vec<Tail> = calls.iter().map(|_| Tail::default()).collect();
        let mut batches = self.batches().fuse();
        let mut waiting = VecDeque::new();
        while let Some(numbered) = waiting.pop_front().map(Ok).or_else(|| batches.next()) {
            let numbered = numbered?;
            let mut arrays = Vec::new();
            for ((call, tail), whole) in calls.iter().zip(&mut tails).zip(&wholes) {
                if let Some(value) = whole {
                    arrays.push(take(
                        value,
                        &UInt32Array::from(vec![0; numbered.num_rows()]),
                        None,
                    )?);
                    continue;
                }
                let partition_rows = Some(self.sorted.size().rows as usize);
                let mut run = Run { partition_rows, ..self.expected(&numbered)?.into() };
                let mut wanted = 1;
                while tail.needs_more(self.window, call, &run)? {
                    for more in batches.by_ref().take(wanted - wanted.min(waiting.len())) {
                        waiting.push_back(more?);
                    }
                    if run.ahead.len() == waiting.len() {
                        break;
                    }
                    let ahead = waiting.iter().take(wanted).map(|rows| self.expected(rows));
                    run.ahead = ahead.collect::<Result<_>>()?;
                    self.check_size(run.ahead.iter().map(batch_bytes).sum(), call)?;
                    wanted *= 2;
                }
                arrays.push(tail.next(self.window, call, &run)?);
                let held = tail.carry.accumulator.as_ref().map_or(0, |total| total.size());
                self.check_size(held + tail.rows.as_ref().map_or(0, batch_bytes), call)?;
            }
            spool::send_back(arrays, spool::numbers(&numbered), results)?;
        }
        Ok(())
    }
}
