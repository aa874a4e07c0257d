//! Errors that say what went wrong, where, and what to do next.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{fmt, io};

use arrow::error::ArrowError;
use parquet::errors::ParquetError;

use crate::ErrorCode;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`], for callers to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum ErrorKind {
    /// The system refused a read or a write.
    Io,
    /// Whoever was reading the output has gone.
    ClosedPipe,
    /// The options contradict each other.
    Usage,
    /// A column is missing, or a name fits several.
    Column,
    /// A value does not fit its column's type, or two columns' types do not fit each other.
    Type,
    /// A time does not fit the width of tick that was tried.
    Overflow,
    /// A file breaks the rules of its format.
    Malformed,
    /// One of [`crate::limits`] was exceeded.
    Limit,
    /// A query is wrong.
    Query,
    /// A query may use what was not yet known.
    LookAhead,
    /// A row of a stream came after its watermark.
    Late,
    /// A function of the user's failed. Its own error is the [`Error::cause`].
    Foreign,
    /// Another writer changed a table first, and nothing was written.
    Conflict,
    /// The job lacks permission for what it tried.
    Denied,
    /// The user stopped the job.
    Cancelled,
    /// The input does not suit a strategy that has begun. The job starts again with another.
    Restart,
    /// A fault in thence.
    Internal,
}

/// A line of a text file or a row of any other, counted from 1.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub enum Position {
    Line(u64),
    Row(u64),
    /// A message's offset in a partition, counted from 0.
    Offset(u64),
}

impl Position {
    pub fn number(self) -> u64 {
        let (Self::Line(number) | Self::Row(number) | Self::Offset(number)) = self;
        number
    }

    /// Returns a position of the same kind, at `number`.
    pub fn with(self, number: u64) -> Self {
        match self {
            Self::Line(_) => Self::Line(number),
            Self::Row(_) => Self::Row(number),
            Self::Offset(_) => Self::Offset(number),
        }
    }
}

/// Where an error is, in a file or a query, as far as that is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Place {
    pub file: Option<String>,
    pub position: Option<Position>,
    pub column: Option<String>,
    pub excerpt: Option<Excerpt>,
}

/// Some characters on one line of a query.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Excerpt {
    /// The line's number. Lines and characters count from 1.
    pub line: u64,
    pub characters: Range<usize>,
    /// The whole line.
    pub text: String,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let position = self.position.map(|position| match position {
            Position::Line(line) => format!("line {line}"),
            Position::Row(row) => format!("row {row}"),
            Position::Offset(offset) => format!("offset {offset}"),
        });
        let character =
            self.excerpt.as_ref().map(|excerpt| format!("column {}", excerpt.characters.start));
        let column = character.or(self.column.as_ref().map(|name| format!("column {name:?}")));
        let words: Vec<String> =
            [self.file.clone(), position, column].into_iter().flatten().collect();
        f.write_str(&words.join(", "))
    }
}

#[derive(Clone, Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    /// The exact condition, if callers tell it from others of its kind.
    pub code: Option<ErrorCode>,
    pub message: String,
    pub place: Box<Place>,
    pub help: Option<String>,
    #[serde(skip)]
    pub cause: Option<Arc<dyn Any + Send + Sync>>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { kind, code: None, message, place: Box::default(), help: None, cause: None }
    }

    pub fn coded(mut self, code: impl Into<Option<ErrorCode>>) -> Self {
        self.code = code.into();
        self
    }

    /// Returns the failed system call behind an error from [`Self::io`].
    pub fn io_cause(&self) -> Option<&io::Error> {
        self.cause.as_ref()?.downcast_ref()
    }

    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// Sets the error's file, unless code closer to the fault has already set it.
    pub fn in_file(mut self, file: &str) -> Self {
        self.place.file.get_or_insert_with(|| file.to_owned());
        self
    }

    pub fn at(mut self, position: Position) -> Self {
        self.place.position = Some(position);
        self
    }

    pub fn in_column(mut self, name: &str) -> Self {
        self.place.column = Some(name.to_owned());
        self
    }

    pub fn json(&self) -> serde_json::Value {
        let Self { message, place, help, .. } = self;
        let excerpt = place.excerpt.as_ref();
        let sql = excerpt.map(|excerpt| {
            excerpt
                .text
                .chars()
                .take(excerpt.characters.end - 1)
                .skip(excerpt.characters.start - 1)
                .collect::<String>()
        });
        serde_json::json!({
            "message": message,
            "file": place.file,
            "line": place.position.map(Position::number),
            "column": excerpt.map(|excerpt| excerpt.characters.start),
            "sql": sql,
            "help": help,
        })
    }

    /// The error for a failed system call. `doing` completes its message: "cannot *read the file*".
    pub fn io(doing: &str, error: io::Error) -> Self {
        let closed = error.kind() == io::ErrorKind::BrokenPipe;
        let kind = if closed { ErrorKind::ClosedPipe } else { ErrorKind::Io };
        let failure =
            Self::new(kind, format!("cannot {doing}: {error}")).coded(ErrorCode::of_io(&error));
        Self { cause: Some(Arc::new(error)), ..failure }
    }

    /// The error for a user's file that the decoder of `format` cannot read.
    pub(crate) fn damaged(format: &str, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Malformed, format!("cannot read the file as {format}: {cause}"))
            .coded(ErrorCode::InvalidValue)
            .help("it may be cut short or damaged; export or copy it again")
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        match error {
            ArrowError::IoError(_, cause) => Self::io("write the output", cause),
            error => Self::new(ErrorKind::Internal, error.to_string()),
        }
    }
}

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        match error {
            ParquetError::External(cause) if cause.is::<io::Error>() => {
                let cause = cause.downcast().map_or_else(io::Error::other, |cause| *cause);
                Self { kind: ErrorKind::Io, ..Self::io("write the output", cause) }
            }
            error => Self::new(ErrorKind::Internal, error.to_string()),
        }
    }
}

/// What is wrong with one cell. [`crate::input::Part::locate_error`] adds where it is.
#[derive(Debug)]
pub struct Fault {
    pub row: usize,
    pub error: Error,
}

/// Runs `work`, and turns a panic into its message.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic").to_owned()
    })
}

/// Runs `work`, and turns a panic into an internal error.
pub fn guard<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(work).unwrap_or_else(|text| Err(Error::new(ErrorKind::Internal, text)))
}

/// Runs a library's decoder on a user's file. Decoders may panic on damaged input.
pub(crate) fn decode<T, E: fmt::Display>(
    format: &str,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T> {
    catch_panic(work)
        .map_err(|panic| Error::damaged(format, panic))?
        .map_err(|cause| Error::damaged(format, cause))
}
