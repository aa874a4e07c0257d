//! A parallel `take`, which gathers the matched rows of a frame's numeric columns.

use arrow::array::{ArrayRef, RecordBatch};
use pyo3::prelude::*;
use thence_runtime::Resources;

use crate::frame::PyRows;
use crate::running::run;

/// Takes the rows of `columns`, which is one batch, at the indices in `numbers`, which is one
/// column. Each batch of indices serves every column while it is in the cache.
#[pyfunction]
pub fn take(py: Python<'_>, columns: PyRows, numbers: PyRows) -> PyResult<PyRows> {
    run(py, Resources::default(), None, move |context| {
        let schema = columns.0.schema.clone();
        let mut batches = Vec::new();
        let take = |numbers: &RecordBatch| {
            let column = |array: &ArrayRef| arrow::compute::take(array, numbers.column(0), None);
            let arrays =
                columns.0.batches[0].columns().iter().map(column).collect::<Result<_, _>>()?;
            Ok(RecordBatch::try_new(schema.clone(), arrays)?)
        };
        context.pool.for_each(numbers.0.batches.iter().map(Ok), take, |batch| {
            batches.push(batch);
            Ok(())
        })?;
        Ok(PyRows::new(schema, batches))
    })
}
