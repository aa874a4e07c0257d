//! The closed set of conditions that a caller may tell apart within an [`ErrorKind`].
//!
//! [`ErrorKind`]: crate::ErrorKind

use std::io;

/// What exactly went wrong. It is set where the error is made, so nothing has to read the message.
/// Where PostgreSQL has the same condition, the name is PostgreSQL's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum ErrorCode {
    Syntax,
    /// The text ends inside a string, a quoted name or a comment.
    Unterminated,
    Unsupported,
    /// No table, view or source has the name.
    UndefinedTable,
    UndefinedColumn,
    /// No function or operator has the name, or takes such arguments.
    UndefinedFunction,
    /// Nothing of another kind has the name: a type, an index, a setting and so on.
    UndefinedObject,
    DuplicateObject,
    AmbiguousColumn,
    /// A column is neither grouped nor aggregated, or a clause needs groups and has none.
    Grouping,
    DatatypeMismatch,

    /// A value cannot be read as, or cast to, the type that is wanted.
    InvalidValue,
    DivisionByZero,
    /// The result of arithmetic is too large for its type.
    NumericOverflow,
    /// The result of an aggregate is too large for its type.
    AggregateOverflow,
    NotNullViolation,
    /// A subquery that stands for a value has several rows.
    CardinalityViolation,

    ReadOnlyTransaction,
    FailedTransaction,
    /// The statement cannot run once a transaction is under way.
    ActiveTransaction,
    NoTransaction,
    UndefinedSavepoint,

    /// A path or a pattern names no file.
    UndefinedFile,
    /// A bucket or a topic does not exist.
    UndefinedLocation,
    DiskFull,
    OutOfMemory,
    DamagedDatabase,

    /// An executor and the client find different data at one path.
    InputsDiffer,
}

impl ErrorCode {
    /// Returns the code for a failed system call, if it has one.
    pub fn of_io(error: &io::Error) -> Option<Self> {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Some(Self::DiskFull),
            _ => error.get_ref()?.downcast_ref::<CodedIoError>().map(|cause| cause.code),
        }
    }
}

/// The payload of an [`io::Error`] whose condition the system has no kind for.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct CodedIoError {
    pub code: ErrorCode,
    pub message: &'static str,
}
