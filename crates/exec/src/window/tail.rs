//! Computes a window function a run of a partition's rows at a time, for a stream or for a partition
//! that does not fit in memory.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::Int64Type;
use thence_error::Result;
use thence_functions::{exactly, ticks};

use super::Window;
use super::call::{Carry, WindowCall};
use super::frames::Sorted;
use super::reach::Reach;

/// What one function keeps of a partition's earlier rows.
#[derive(Default)]
pub struct Tail {
    /// The rows that a later row can still see.
    pub rows: Option<RecordBatch>,
    /// The state carried between runs. For a function that counts rows, it has the count so far.
    pub carry: Carry,
}

/// The next rows of a partition, in order.
pub struct Run {
    pub rows: RecordBatch,
    /// Some of the rows after them.
    pub ahead: Vec<RecordBatch>,
    /// The number of rows in the whole partition, if that is known.
    pub partition_rows: Option<usize>,
}

impl From<RecordBatch> for Run {
    fn from(rows: RecordBatch) -> Self {
        Self { rows, ahead: Vec::new(), partition_rows: None }
    }
}

impl Tail {
    /// Returns the kept rows, then those of `run`, then those ahead of it. Also returns where those
    /// of `run` are.
    fn around(&self, run: &Run) -> Result<(RecordBatch, std::ops::Range<usize>)> {
        let first = self.rows.as_ref().map_or(0, RecordBatch::num_rows);
        let all = self.rows.iter().chain([&run.rows]).chain(&run.ahead);
        Ok((concat_batches(run.rows.schema_ref(), all)?, first..first + run.rows.num_rows()))
    }

    /// Whether the values for `run` might depend on a row after those that it has ahead.
    pub(super) fn needs_more(&self, window: &Window, call: &WindowCall, run: &Run) -> Result<bool> {
        let (rows, wanted) = self.around(run)?;
        let sorted = Sorted::of_one(window, &rows, wanted.clone());
        Ok(match call.reach {
            Some(Reach::Ahead(count) | Reach::Around(count)) => {
                let ahead = match call.candidates(&sorted)? {
                    Some(candidates) => candidates.iter().filter(|&&row| row >= wanted.end).count(),
                    None => rows.num_rows() - wanted.end,
                };
                ahead < count
            }
            Some(Reach::Nth(_) | Reach::Frame) => {
                sorted.frames(&call.frame)?.iter().any(|frame| frame.end == rows.num_rows())
            }
            _ => false,
        })
    }

    /// Returns the function's values for `run`. A rank needs a run that divides no peers.
    pub fn next(&mut self, window: &Window, call: &WindowCall, run: &Run) -> Result<ArrayRef> {
        let (rows, wanted) = self.around(run)?;
        let count = wanted.end;
        let mut sorted = Sorted::of_one(window, &rows, wanted);
        sorted.whole = run.partition_rows.map(|rows| (self.carry.count, rows));
        let values = call.evaluate(&sorted, &mut self.carry)?;
        let candidates = || -> Result<Vec<usize>> {
            let mut candidates = call.candidates(&sorted)?.unwrap_or_else(|| (0..count).collect());
            candidates.retain(|&row| row < count);
            Ok(candidates)
        };
        let kept: Vec<usize> = match call.reach.expect("the call can be computed in runs") {
            Reach::Count { is_dense } => {
                let before = self.carry.count as i64;
                let counts = ticks(&values)?.unary::<_, Int64Type>(|count| count + before);
                self.carry.count =
                    if is_dense { counts.value(count - 1) } else { before + count as i64 } as usize;
                return exactly(&(Arc::new(counts) as ArrayRef), &call.data_type);
            }
            Reach::Share | Reach::Ahead(_) => {
                self.carry.count += count;
                return Ok(values);
            }
            Reach::Back(max_rows) | Reach::Around(max_rows) => {
                let mut candidates = candidates()?;
                candidates.split_off(candidates.len().saturating_sub(max_rows))
            }
            Reach::Nth(max_rows) if !call.slides() => {
                let last = Sorted::of_one(window, &rows, count - 1..count);
                let end = last.frames(&call.frame)?[0].end.min(count);
                let mut kept: Vec<usize> =
                    candidates()?.into_iter().filter(|&row| row < end).collect();
                let leading = max_rows.min(kept.len());
                kept.drain(leading..kept.len().saturating_sub(1).max(leading));
                kept.into_iter().chain(end..count).collect()
            }
            Reach::Nth(_) | Reach::Frame => {
                let needed = if call.slides() {
                    sorted.still_needed(&call.frame)?
                } else {
                    self.carry.count
                };
                let start = needed.min(count);
                for index in self.carry.later_splits.iter_mut().chain([&mut self.carry.count]) {
                    *index = index.saturating_sub(start);
                }
                (start..count).collect()
            }
        };
        let kept = UInt32Array::from_iter_values(kept.into_iter().map(|row| row as u32));
        self.rows = Some(take_record_batch(&rows, &kept)?);
        Ok(values)
    }
}
