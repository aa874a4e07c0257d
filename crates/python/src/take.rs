//! Taking the matched rows of a frame's columns of numbers.

use arrow::array::{ArrayRef, RecordBatch};
use pyo3::prelude::*;
use thence_files::Resources;

use crate::frame::Rows;
use crate::running::run;

/// `columns` is one batch, and `numbers` one column. Each batch of numbers serves every column
/// while it is in the cache.
#[pyfunction]
pub fn take(py: Python<'_>, columns: Rows, numbers: Rows) -> PyResult<Rows> {
    run(py, (Resources::new(None, None, None), None), move |means| {
        let schema = columns.0.schema.clone();
        let mut batches = Vec::new();
        let take = |numbers: &RecordBatch| {
            let column = |own: &ArrayRef| arrow::compute::take(own, numbers.column(0), None);
            let arrays =
                columns.0.batches[0].columns().iter().map(column).collect::<Result<_, _>>()?;
            Ok(RecordBatch::try_new(schema.clone(), arrays)?)
        };
        means.pool.for_each(numbers.0.batches.iter().map(Ok), take, |batch| {
            batches.push(batch);
            Ok(())
        })?;
        Ok(Rows::new(schema, batches))
    })
}
