//! Converts engine errors to Python exceptions. An exception that passes through the engine comes
//! back unchanged.

use std::sync::Arc;

use pyo3::prelude::*;
use thence_error::{Error, ErrorKind, Position};

/// Converts the error of a `Result` to a Python exception.
pub trait Raise<T> {
    fn raise(self) -> PyResult<T>;
}

impl<T> Raise<T> for Result<T, Error> {
    fn raise(self) -> PyResult<T> {
        self.map_err(|error| Python::attach(|py| exception(py, &error)))
    }
}

pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    if let Some(original) = error.cause.as_ref().and_then(|cause| cause.downcast_ref::<PyErr>()) {
        return original.clone_ref(py);
    }
    let Error { kind, message, place, help, .. } = error;
    let line = place.position.map(Position::number);
    let text = thence_cli::explanation(error, false);
    let parts = (
        format!("{kind:?}"),
        text,
        message.as_str(),
        help.as_deref(),
        &place.file,
        line,
        &place.column,
    );
    let converted =
        py.import("thence._errors").and_then(|module| module.call_method1("from_engine", parts));
    converted.map_or_else(|failure| failure, PyErr::from_value)
}

/// Wraps a Python exception in an engine error, from which [`exception`] recovers it.
pub fn carried(exception: PyErr) -> Error {
    Error {
        cause: Some(Arc::new(exception)),
        ..Error::new(ErrorKind::Foreign, "a Python function failed")
    }
}

pub fn usage(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Usage, message.to_string())
}
