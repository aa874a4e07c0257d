//! Cuts batches into the runs of rows that each belong in one offline segment.

use std::ops::Range;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use thence_error::Result;
use thence_store::{Label, Partition};

/// Splits a batch, whose last two columns are the window and the partition, into labelled runs
/// without those columns.
pub(super) fn labelled_runs(
    batch: RecordBatch,
    partition: Option<&Partition>,
) -> Result<Vec<(Label, RecordBatch)>> {
    let width = batch.num_columns() - 2;
    let [windows, numbers] =
        [width, width + 1].map(|column| batch.column(column).as_primitive::<Int64Type>());
    let rows = batch.project(&(0..width).collect::<Vec<_>>())?;
    let edges = arrow::compute::partition(&batch.columns()[width..])?;
    let run = |run: Range<usize>| {
        let partition = partition.map(|partition| Partition {
            number: numbers.value(run.start) as u32,
            ..partition.clone()
        });
        (Label { window: windows.value(run.start), partition }, rows.slice(run.start, run.len()))
    };
    Ok(edges.ranges().into_iter().map(run).collect())
}
