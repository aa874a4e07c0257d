//! Times as 64-bit ticks, and the watermark that follows them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::DataType;
use thence_error::Result;
use thence_functions::ticks;
use thence_kernels::{NO_WATERMARK, Pace, Watermark};
use thence_runtime::ready;

use crate::Node;
use crate::batch::BatchColumn;
use crate::context::ScanContext;
use crate::node::{Batches, Operator};

/// The inverse of [`ticks`]. A watermark that is not set, or is below any time, is null.
pub fn from_ticks(ticks: &[i64], data_type: &DataType) -> Result<ArrayRef> {
    let ticks: Int64Array =
        ticks.iter().map(|&tick| (tick != NO_WATERMARK).then_some(tick)).collect();
    match data_type {
        DataType::Null => Ok(arrow::array::new_null_array(data_type, ticks.len())),
        _ => Ok(arrow::compute::cast(&(Arc::new(ticks) as ArrayRef), data_type)?),
    }
}

/// The watermark before the first of these times, and after each. A null does not move it.
pub fn watermarks(watermark: &mut Watermark, times: &Int64Array) -> ScalarBuffer<i64> {
    let mut marks = Vec::with_capacity(times.len() + 1);
    marks.push(watermark.value());
    match times.null_count() {
        0 => watermark.observe_all(times.values(), &mut marks),
        _ => marks.extend(
            times.iter().map(|time| time.map_or(watermark.value(), |time| watermark.observe(time))),
        ),
    }
    marks.into()
}

/// Adds a column of the watermark after each row.
pub struct WatermarkColumn {
    pub column: usize,
    pub pace: Pace,
}

impl Operator for WatermarkColumn {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let mut watermark = Watermark::new(self.pace);
        Ok(ready(cx.workers.run(node.inputs[0].scan(cx)?).map(move |batch| {
            let mut batch = batch?;
            let times = batch.array(self.column)?;
            let marks = watermarks(&mut watermark, &ticks(&times)?);
            batch.columns.push(BatchColumn::Array(from_ticks(&marks[1..], times.data_type())?));
            Ok(batch)
        })))
    }
}
