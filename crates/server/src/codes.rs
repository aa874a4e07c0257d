//! Each error's SQLSTATE, and the HTTP status that goes with it.

use std::sync::Arc;

use thence_files::{Error, ErrorKind};
use thence_sql::tables::Misuse;

/// A SQLSTATE and an HTTP status.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Code(pub &'static str, pub u16);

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
pub const NO_OBJECT: Code = Code("42704", 400);
pub const NO_FUNCTION: Code = Code("42883", 400);
pub const NO_TABLE: Code = Code("42P01", 400);
pub const OUT_OF_MEMORY: Code = Code("53200", 503);
pub const CROWDED: Code = Code("53300", 503);
pub const TOO_LARGE: Code = Code("54000", 413);
pub const CANCELLED: Code = Code("57014", 504);
pub const SHUTDOWN: Code = Code("57P01", 503);

/// The SQLSTATEs of errors in a query or its data, by a phrase in the message. The first match
/// wins.
const BY_WORDS: [(&str, &str); 21] = [
    ("there is no table function", "42883"),
    ("there is no table", "42P01"),
    ("there is no view", "42P01"),
    ("there is no source", "42P01"),
    ("there is no column", "42703"),
    ("there is no function", "42883"),
    ("there is no ", "42704"),
    ("Unsupported SQL type", NO_OBJECT.0),
    ("exists already", "42P07"),
    ("division by zero", "22012"),
    ("overflow", "22003"),
    ("cannot cast", "22P02"),
    ("cannot read", "22P02"),
    ("cannot be null", "23502"),
    ("more than one row", "21000"),
    ("ambiguous", "42702"),
    ("GROUP BY", "42803"),
    ("cannot be compared", "42804"),
    ("expected ", SYNTAX.0),
    ("Unterminated", SYNTAX.0),
    (" takes ", "42883"),
];

/// Builds an error of the server itself, which carries its code.
pub fn coded(kind: ErrorKind, code: Code, message: impl Into<String>) -> Error {
    Error { cause: Some(Arc::new(code)), ..Error::new(kind, message) }
}

pub fn refuse(code: Code, message: impl Into<String>) -> Error {
    coded(ErrorKind::Usage, code, message)
}

fn of_misuse(misuse: Misuse) -> Code {
    match misuse {
        Misuse::ReadOnly => READ_ONLY,
        Misuse::Failed => Code("25P02", 400),
        Misuse::InTransaction => Code("25001", 400),
        Misuse::NoTransaction => Code("25P01", 400),
        Misuse::NoSavepoint => Code("3B001", 400),
        Misuse::Unsupported => UNSUPPORTED,
    }
}

pub fn code(error: &Error) -> Code {
    let worded = |otherwise| {
        Code(
            BY_WORDS
                .iter()
                .find(|entry| error.message.contains(entry.0))
                .map_or(otherwise, |entry| entry.1),
            400,
        )
    };
    let stated = error.cause.as_ref().and_then(|cause| {
        cause.downcast_ref().copied().or_else(|| cause.downcast_ref().copied().map(of_misuse))
    });
    stated.unwrap_or_else(|| match error.kind {
        ErrorKind::Io
            if error.message.contains("no such") || error.message.contains("no files") =>
        {
            Code("58P01", 400)
        }
        ErrorKind::Io if error.message.contains("No space") => Code("53100", 507),
        ErrorKind::Io | ErrorKind::ClosedPipe => Code("58030", 500),
        ErrorKind::Malformed if error.message.contains("database is damaged") => Code("XX001", 500),
        ErrorKind::Column => worded("42703"),
        ErrorKind::Usage | ErrorKind::Query | ErrorKind::LookAhead => worded("42000"),
        ErrorKind::Type
        | ErrorKind::Overflow
        | ErrorKind::Malformed
        | ErrorKind::Late
        | ErrorKind::Foreign => worded("22000"),
        ErrorKind::Limit if error.message.contains("memory") => Code(OUT_OF_MEMORY.0, 400),
        ErrorKind::Limit => Code(TOO_LARGE.0, 400),
        ErrorKind::Conflict => Code("40001", 409),
        ErrorKind::Denied => DENIED,
        ErrorKind::Cancelled => CANCELLED,
        ErrorKind::Restart | ErrorKind::Internal => Code("XX000", 500),
    })
}
