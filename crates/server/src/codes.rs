//! Each error's SQLSTATE, and the HTTP status that goes with it.

use std::sync::Arc;

use thence_error::{Error, ErrorCode, ErrorKind};

/// A SQLSTATE and an HTTP status.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Code(pub &'static str, pub u16);

impl Code {
    pub fn sqlstate(self) -> &'static str {
        self.0
    }

    pub fn status(self) -> u16 {
        self.1
    }

    pub fn with_status(self, status: u16) -> Self {
        Self(self.0, status)
    }
}

pub const PROTOCOL: Code = Code("08P01", 400);
pub const UNSUPPORTED: Code = Code("0A000", 400);
pub const NUMBER_RANGE: Code = Code("22003", 400);
pub const TIME_RANGE: Code = Code("22008", 400);
pub const BAD_VALUE: Code = Code("22P02", 400);
pub const BAD_SETTING: Code = Code("22023", 400);
pub const READ_ONLY: Code = Code("25006", 403);
pub const STRANGER: Code = Code("28000", 403);
pub const UNKNOWN_USER: Code = Code("28P01", 401);
pub const DENIED: Code = Code("42501", 403);
pub const SYNTAX: Code = Code("42601", 400);
const NO_COLUMN: Code = Code("42703", 400);
pub const NO_OBJECT: Code = Code("42704", 400);
pub const NO_FUNCTION: Code = Code("42883", 400);
pub const NO_TABLE: Code = Code("42P01", 400);
pub const OUT_OF_MEMORY: Code = Code("53200", 503);
pub const CROWDED: Code = Code("53300", 503);
pub const TOO_LARGE: Code = Code("54000", 413);
pub const CANCELLED: Code = Code("57014", 504);
pub const SHUTDOWN: Code = Code("57P01", 503);

/// Builds an error of the server itself, which carries its code.
pub fn coded(kind: ErrorKind, code: Code, message: impl Into<String>) -> Error {
    Error { cause: Some(Arc::new(code)), ..Error::new(kind, message) }
}

pub fn refuse(code: Code, message: impl Into<String>) -> Error {
    coded(ErrorKind::Usage, code, message)
}

pub fn shutting_down() -> Error {
    coded(ErrorKind::Cancelled, SHUTDOWN, "the server is shutting down")
}

/// Formats an error on one line, without the text of its query, which may hold a password.
pub fn summary(error: &Error) -> String {
    let mut line = error.to_string();
    let place = error.place.to_string();
    if !place.is_empty() {
        line += &format!(" ({place})");
    }
    if let Some(help) = &error.help {
        line += &format!("; {}", help.replace('\n', "; "));
    }
    line
}

/// Returns `ok` or the error's SQLSTATE, for the log. A message could quote a password.
pub fn outcome<T>(result: &Result<T, Error>) -> &'static str {
    result.as_ref().map_or_else(|error| code(error).sqlstate(), |_| "ok")
}

/// Returns the code that the server gave an error, or else that of its condition or its kind.
pub fn code(error: &Error) -> Code {
    let stated = error.cause.as_ref().and_then(|cause| cause.downcast_ref().copied());
    stated.or(error.code.and_then(of_condition)).unwrap_or(of_kind(error.kind))
}

fn of_condition(condition: ErrorCode) -> Option<Code> {
    Some(match condition {
        ErrorCode::Syntax | ErrorCode::Unterminated => SYNTAX,
        ErrorCode::Unsupported => UNSUPPORTED,
        ErrorCode::UndefinedTable => NO_TABLE,
        ErrorCode::UndefinedColumn => NO_COLUMN,
        ErrorCode::UndefinedFunction => NO_FUNCTION,
        ErrorCode::UndefinedObject => NO_OBJECT,
        ErrorCode::DuplicateObject => Code("42P07", 400),
        ErrorCode::AmbiguousColumn => Code("42702", 400),
        ErrorCode::Grouping => Code("42803", 400),
        ErrorCode::DatatypeMismatch => Code("42804", 400),
        ErrorCode::InvalidValue => BAD_VALUE,
        ErrorCode::DivisionByZero => Code("22012", 400),
        ErrorCode::NumericOverflow | ErrorCode::AggregateOverflow => NUMBER_RANGE,
        ErrorCode::NotNullViolation => Code("23502", 400),
        ErrorCode::CardinalityViolation => Code("21000", 400),
        ErrorCode::ReadOnlyTransaction => READ_ONLY,
        ErrorCode::FailedTransaction => Code("25P02", 400),
        ErrorCode::ActiveTransaction => Code("25001", 400),
        ErrorCode::NoTransaction => Code("25P01", 400),
        ErrorCode::UndefinedSavepoint => Code("3B001", 400),
        ErrorCode::UndefinedFile | ErrorCode::UndefinedLocation => Code("58P01", 400),
        ErrorCode::DiskFull => Code("53100", 507),
        ErrorCode::OutOfMemory => OUT_OF_MEMORY.with_status(400),
        ErrorCode::DamagedDatabase => Code("XX001", 500),
        ErrorCode::InputsDiffer => return None,
    })
}

fn of_kind(kind: ErrorKind) -> Code {
    match kind {
        ErrorKind::Io | ErrorKind::ClosedPipe => Code("58030", 500),
        ErrorKind::Column => NO_COLUMN,
        ErrorKind::Usage | ErrorKind::Query | ErrorKind::LookAhead => Code("42000", 400),
        ErrorKind::Type
        | ErrorKind::Overflow
        | ErrorKind::Malformed
        | ErrorKind::Late
        | ErrorKind::Foreign => Code("22000", 400),
        ErrorKind::Limit => TOO_LARGE.with_status(400),
        ErrorKind::Conflict => Code("40001", 409),
        ErrorKind::Denied => DENIED,
        ErrorKind::Cancelled => CANCELLED,
        ErrorKind::Internal => Code("XX000", 500),
    }
}
