//! Converts the engine's errors to exceptions, and spells its settings as keyword arguments. An
//! exception that passes through the engine comes back unchanged.

use std::sync::Arc;

use pyo3::prelude::*;
use thence_error::{Error, ErrorKind, Mention, Message, Position, SettingValue};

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
    let error = error.clone().spelled(as_keyword);
    let Error { message, place, help, .. } = &error;
    let line = place.position.map(Position::number);
    let parts = (
        class_name(error.kind),
        error.explanation(),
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
pub fn to_engine_error(exception: PyErr) -> Error {
    Error {
        cause: Some(Arc::new(exception)),
        ..Error::new(ErrorKind::Foreign, "a Python function failed")
    }
}

pub fn usage(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Usage, message.to_string())
}

/// Returns the name of the class in `_errors.py` for a kind of error.
fn class_name(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Io | ErrorKind::ClosedPipe => "FileError",
        ErrorKind::Usage => "UsageError",
        ErrorKind::Column => "ColumnError",
        ErrorKind::Type | ErrorKind::Overflow | ErrorKind::Malformed => "DataError",
        ErrorKind::Limit => "LimitError",
        ErrorKind::Query => "QueryError",
        ErrorKind::Late => "LateError",
        ErrorKind::Conflict => "ConflictError",
        ErrorKind::LookAhead => "LookAheadError",
        ErrorKind::Foreign | ErrorKind::Denied | ErrorKind::Cancelled | ErrorKind::Internal => {
            "InternalError"
        }
    }
}

/// Spells a setting as a keyword argument, so that `--date-order dmy` is `date_order="dmy"`.
pub fn as_keyword(Mention { setting, value }: &Mention) -> Option<String> {
    Some(match value {
        _ if setting.is_switch() => format!("{setting}=True"),
        SettingValue::Unspecified | SettingValue::Placeholder(_) => format!("`{setting}`"),
        SettingValue::Exactly(value) => format!("{setting}={value:?}"),
        SettingValue::OnRight(value) => format!(r#"{setting}={{"right": {value:?}}}"#),
        SettingValue::OneOf(values) => format!(r#"{setting}="{}""#, values.replace('|', r#""|""#)),
        SettingValue::Raised => format!("pass a larger `{setting}`"),
    })
}

/// Returns the text of a notice or a cure, with its settings as keyword arguments.
pub fn in_python_words(message: &Message) -> String {
    message.spelled(as_keyword).to_string()
}
