//! Parsed statements, and the values of their parameters.

use std::collections::BTreeMap;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use thence_parser::{Parameter, Script};
use thence_runtime::Resources;

use crate::errors::Raise;
use crate::running::run;

#[pyclass(name = "Statement", frozen, module = "thence._native", from_py_object)]
#[derive(Clone)]
pub struct PyStatement(pub Arc<thence_parser::Statement>);

/// Converts a value that `_parameters.py` has prepared. A pair is a type's name and the value's
/// text.
fn parameter(value: &Bound<'_, PyAny>) -> PyResult<Parameter> {
    Ok(if value.is_none() {
        Parameter::Null
    } else if let Ok(flag) = value.extract() {
        Parameter::Boolean(flag)
    } else if let Ok(whole) = value.extract() {
        Parameter::Whole(whole)
    } else if value.is_instance_of::<pyo3::types::PyString>() {
        Parameter::Text(value.extract()?)
    } else if let Ok(bytes) = value.cast::<PyBytes>() {
        Parameter::Bytes(bytes.as_bytes().to_vec())
    } else if let Ok((data_type, text)) = value.extract() {
        Parameter::Cast(data_type, text)
    } else {
        Parameter::List(value.try_iter()?.map(|item| parameter(&item?)).collect::<PyResult<_>>()?)
    })
}

#[pyfunction]
pub fn parse(
    py: Python<'_>,
    text: String,
    values: BTreeMap<String, Bound<'_, PyAny>>,
) -> PyResult<Vec<PyStatement>> {
    let values = values
        .into_iter()
        .map(|(name, value)| Ok((name, parameter(&value)?)))
        .collect::<PyResult<_>>()?;
    let is_short = text.len() < 1_000;
    let parse = move || Script::with_parameters("query", &text, &values);
    // A long script is parsed on a job's thread, whose stack has room for a deep tree.
    let script = match is_short {
        true => thence_error::guard(parse).raise()?,
        false => run(py, Resources::new(Some(0), Some(1), None), None, move |_| parse())?,
    };
    Ok(script.statements.into_iter().map(|statement| PyStatement(Arc::new(statement))).collect())
}

#[pymethods]
impl PyStatement {
    #[getter]
    fn is_query(&self) -> bool {
        self.0.gives_rows() && self.0.has_query()
    }

    #[getter]
    fn has_query(&self) -> bool {
        self.0.has_query()
    }

    #[getter]
    fn defines(&self) -> bool {
        self.0.defines()
    }

    #[getter]
    fn may_change_session(&self) -> bool {
        self.0.may_change_session()
    }

    #[getter]
    fn begins(&self) -> bool {
        matches!(self.0.control(), Some(thence_parser::Control::Begin(_)))
    }
}
