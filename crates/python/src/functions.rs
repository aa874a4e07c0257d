//! Calls user-defined Python functions from SQL.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array};
use arrow::compute::concat;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use thence_functions::{Caller, Foreign};

use crate::errors::Raise;
use crate::frame::PyRows;
use crate::running::JobChannel;
use crate::values;

/// The attributes of its namesake in `_arguments.py`.
#[derive(FromPyObject)]
pub struct FunctionArguments {
    pub name: String,
    pub callable: Py<PyAny>,
    /// The name of a SQL type.
    pub returns: String,
    pub is_batched: bool,
    pub takes_nulls: bool,
    pub is_pure: bool,
}

pub struct PythonFunction {
    pub callable: Py<PyAny>,
    /// Whether the function takes [`PyRows`] and returns a stream of one column. Otherwise it takes
    /// one row's values.
    pub is_batched: bool,
    /// Whether the function is called for a row that has a null. Otherwise that row's result is
    /// null.
    pub takes_nulls: bool,
}

/// Returns a caller that runs each function on the Python thread that waits for the job.
pub fn caller(channel: JobChannel) -> Caller {
    Arc::new(move |function, arguments, rows| {
        let function = function.clone();
        let arguments = arguments.to_vec();
        channel.call(move |py| call(py, &function, arguments, rows))
    })
}

fn call(
    py: Python<'_>,
    function: &Foreign,
    arguments: Vec<ArrayRef>,
    rows: usize,
) -> PyResult<ArrayRef> {
    let PythonFunction { callable, is_batched, takes_nulls } =
        function.handle.downcast_ref().expect("it was registered here");
    if *is_batched {
        let given = callable.bind(py).call1((PyRows::of_arrays(arguments, rows).raise()?,))?;
        let PyRows(given) = PyRows::read(py, &given, format!("the result of {}", function.name))?;
        let empty = new_empty_array(given.schema.field(0).data_type());
        let arrays = given
            .batches
            .iter()
            .map(|batch| batch.column(0))
            .chain(given.batches.is_empty().then_some(&empty));
        return concat(&arrays.map(AsRef::as_ref).collect::<Vec<_>>())
            .map_err(thence_error::Error::from)
            .raise();
    }
    let value = |row: Bound<'_, PyTuple>| match !takes_nulls
        && row.iter().any(|argument| argument.is_none())
    {
        true => Ok(py.None().into_bound(py)),
        false => callable.bind(py).call1(row.unbind()),
    };
    let given = values::tuples(py, &arguments, rows)?
        .into_iter()
        .map(value)
        .collect::<PyResult<Vec<_>>>()?;
    values::array(&given, &function.returns).or_else(|cause| {
        let name = &function.name;
        let wanted = thence_functions::types::name(&function.returns);
        let error = thence_error::Error::new(
            thence_error::ErrorKind::Type,
            format!("{name} gave a value that is not {wanted}: {}", cause.value(py)),
        );
        Err(error.help("convert it, or declare another type")).raise()
    })
}
