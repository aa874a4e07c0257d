//! Windows over input that is in order already: each partition's rows are together, and sorted.
//!
//! Such input is cut between partitions, and each piece gets its results where it lies. Nothing is
//! distributed, sorted or sent back. The rows are tested for this, and shuffled ones fail at once.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{concat, take_record_batch};
use thence_error::Result;
use thence_functions::order::comparable;
use thence_kernels::{KeyTable, Keys};
use thence_runtime::{BucketSlice, ready, then};

use super::frames::runs;
use super::{WORK_BYTES, Window};
use crate::batch::BatchColumn;
use crate::context::BatchSize;
use crate::node::Batches;
use crate::spool::Spool;
use crate::{Batch, QueryContext, keys};

/// Results are computed for about this many rows at a time, which stay in the cache.
const CACHED_ROWS: usize = 1 << 13;

/// The runs of one partition key in a batch, each of which is sorted.
struct SortedRuns {
    runs: Vec<Range<usize>>,
    keys: Keys,
    /// The order keys of the batch's first row and its last.
    edges: [Vec<u8>; 2],
}

/// Cuts rows at some of the `edges`, into pieces that have at least `rows` rows but for the last.
/// Returns the indices of each piece's first edge and its last.
fn pieces(edges: &[usize], rows: usize) -> Vec<[usize; 2]> {
    let mut pieces = Vec::new();
    let mut first = 0;
    while first + 1 < edges.len() {
        let last =
            edges.partition_point(|&edge| edge < edges[first] + rows.max(1)).min(edges.len() - 1);
        pieces.push([first, last]);
        first = last;
    }
    pieces
}

impl Window {
    fn sorted_runs(&self, batch: &RecordBatch) -> Result<Option<SortedRuns>> {
        let narrow = batch.project(&self.columns)?;
        let runs = runs(&narrow, self.partitions)?;
        let mut edges = [Vec::new(), Vec::new()];
        if !self.order.is_empty() {
            let order = comparable(
                narrow.columns()[self.partitions..].iter().zip(self.order.iter().copied()),
            )?;
            if !runs.iter().all(|run| run.clone().map(|row| order.row(row)).is_sorted()) {
                return Ok(None);
            }
            edges = [0, batch.num_rows() - 1].map(|row| order.row(row).data().to_vec());
        }
        let heads = UInt32Array::from_iter_values(runs.iter().map(|run| run.start as u32));
        let heads =
            take_record_batch(&narrow.project(&Vec::from_iter(0..self.partitions))?, &heads)?;
        Ok(Some(SortedRuns { keys: keys::of_groups(heads.columns(), runs.len())?, runs, edges }))
    }

    /// Returns the first row of each partition and then the number of rows, if the input is in order.
    fn partition_edges(&self, spool: &Spool, query: &QueryContext) -> Result<Option<Vec<usize>>> {
        let inspect = |piece: BucketSlice| self.sorted_runs(&spool.0.load(&piece)?);
        query.pool.scope(|workers| {
            let mut seen = KeyTable::default();
            let mut starts = Vec::new();
            let mut rows = 0;
            let mut last_key = Vec::new();
            for found in workers.map(spool.0.pieces(0, 0).into_iter().map(Ok), &inspect) {
                let Some(SortedRuns { runs, keys, edges: [first, last] }) = found? else {
                    return Ok(None);
                };
                for (run, id) in runs.iter().zip(seen.intern(&keys)) {
                    let goes_on =
                        run.start == 0 && id as usize + 1 == starts.len() && last_key <= first;
                    if id as usize == starts.len() {
                        starts.push(rows + run.start);
                    } else if !goes_on {
                        return Ok(None);
                    }
                }
                if seen.memory() + 8 * starts.len() > query.piece_bytes() {
                    return Ok(None);
                }
                rows += runs.last().map_or(0, |run| run.end);
                last_key = last;
            }
            starts.push(rows);
            Ok(Some(starts))
        })
    }

    /// Adds the results to a batch of whole partitions, which begin at `edges` less the first.
    fn with_results<'a>(&self, rows: RecordBatch, edges: &[usize]) -> Result<Batch<'a>> {
        let narrow = rows.project(&self.columns)?;
        let compute = |[first, last]: [usize; 2]| {
            let start = edges[first];
            let partitions =
                edges[first..=last].windows(2).map(|pair| pair[0] - start..pair[1] - start);
            self.results(&narrow.slice(start - edges[0], edges[last] - start), partitions.collect())
        };
        let results =
            pieces(edges, CACHED_ROWS).into_iter().map(compute).collect::<Result<Vec<_>>>()?;
        let mut batch = Batch::from(rows);
        batch.columns.truncate(self.width);
        for call in 0..self.calls.len() {
            let parts: Vec<&dyn Array> =
                results.iter().map(|arrays: &Vec<ArrayRef>| &*arrays[call]).collect();
            batch.columns.push(BatchColumn::Array(concat(&parts)?));
        }
        Ok(batch)
    }

    /// Returns the output, if the input is in order and each partition suits one worker.
    pub(super) fn in_place<'s, 'a>(
        &'a self,
        spool: &Spool,
        size: BatchSize,
        query: &QueryContext,
    ) -> Result<Option<Batches<'s, 'a>>>
    where
        'a: 's,
    {
        if self.partitions == 0 {
            return Ok(None);
        }
        let Some(edges) = self.partition_edges(spool, query)? else { return Ok(None) };
        let row_bytes = spool.size().row_bytes() + 8 * self.calls.len();
        let largest = edges.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
        if largest * (row_bytes + WORK_BYTES) > 2 * query.piece_bytes() {
            return Ok(None);
        }
        // A spilled batch is read whole, so a piece is no smaller than one.
        let least = spool.0.pieces(0, 0).iter().map(BucketSlice::rows).max().unwrap_or(0);
        let wanted = if size == BatchSize::Large {
            (query.piece_bytes() / 2).min(16 << 20) / row_bytes
        } else {
            0
        };
        let pieces = pieces(&edges, least.max(wanted)).into_iter().map(Ok);
        let rows = Arc::clone(&spool.0);
        Ok(Some(then(ready(pieces), move |[first, last]: [usize; 2]| {
            self.with_results(rows.load_rows(0, edges[first]..edges[last])?, &edges[first..=last])
        })))
    }
}
