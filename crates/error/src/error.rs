//! Errors that say what went wrong, where, and what to do next.

use std::any::Any;
use std::io;
use std::sync::Arc;

use arrow_schema::ArrowError;

use crate::{ErrorCode, Mention, Message, Place, Position, Retry};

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
    /// A stated limit of size, nesting or rate was exceeded.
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
    /// A fault in thence.
    Internal,
}

#[derive(Clone, Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    /// The exact condition, if callers tell it from others of its kind.
    pub code: Option<ErrorCode>,
    /// Why another attempt may succeed. If none is made, the error is reported as it is.
    pub retry: Option<Retry>,
    pub message: Message,
    pub place: Box<Place>,
    pub help: Option<Message>,
    #[serde(skip)]
    pub cause: Option<Arc<dyn Any + Send + Sync>>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<Message>) -> Self {
        let message = message.into();
        Self {
            kind,
            code: None,
            retry: None,
            message,
            place: Box::default(),
            help: None,
            cause: None,
        }
    }

    pub fn coded(mut self, code: impl Into<Option<ErrorCode>>) -> Self {
        self.code = code.into();
        self
    }

    pub fn retryable(mut self, reason: Retry) -> Self {
        self.retry = Some(reason);
        self
    }

    /// Returns the failed system call behind an error from [`Self::io`].
    pub fn io_cause(&self) -> Option<&io::Error> {
        self.cause.as_ref()?.downcast_ref()
    }

    pub fn help(mut self, help: impl Into<Message>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// Adds a line to the cure.
    pub fn more_help(mut self, line: impl Into<Message>) -> Self {
        match self.help.take() {
            Some(help) => self.help(crate::message!("{}\n{}", help, line.into())),
            None => self.help(line),
        }
    }

    /// Spells the settings in the message and the cure. See [`Message::spelled`].
    pub fn spelled(self, spell: impl Fn(&Mention) -> Option<String>) -> Self {
        let help = self.help.map(|help| help.spelled(&spell));
        Self { message: self.message.spelled(&spell), help, ..self }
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
            "message": message.as_str(),
            "file": place.file,
            "line": place.position.map(Position::number),
            "column": excerpt.map(|excerpt| excerpt.characters.start),
            "sql": sql,
            "help": help.as_deref(),
        })
    }

    /// The error for a failed system call. `doing` completes its message: "cannot *read the file*".
    pub fn io(doing: &str, error: io::Error) -> Self {
        let closed = error.kind() == io::ErrorKind::BrokenPipe;
        let kind = if closed { ErrorKind::ClosedPipe } else { ErrorKind::Io };
        let failure =
            Self::new(kind, format!("cannot {doing}: {error}")).coded(ErrorCode::of_io(&error));
        // An error of ours keeps its cure when it passes through `Read` or `Write`.
        let help = error.get_ref().and_then(|inner| inner.downcast_ref::<Self>()?.help.clone());
        Self { help, cause: Some(Arc::new(error)), ..failure }
    }

    /// The error for a column that Arrow's 32-bit offsets cannot address.
    pub fn column_too_large() -> Self {
        Self::new(ErrorKind::Limit, "one column would hold more than 2 GB for one batch of rows")
            .help("make its values shorter, or take fewer rows at a time")
    }
}

/// The error that asks for another attempt, where nothing is wrong with the job or its input.
impl From<Retry> for Error {
    fn from(reason: Retry) -> Self {
        Self::new(ErrorKind::Internal, reason.to_string()).retryable(reason)
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        match error {
            ArrowError::IoError(_, cause) => Self::io("write the output", cause),
            ArrowError::OffsetOverflowError(_) => Self::column_too_large(),
            error => Self::new(ErrorKind::Internal, error.to_string()),
        }
    }
}

#[cfg(feature = "parquet")]
impl From<parquet::errors::ParquetError> for Error {
    fn from(error: parquet::errors::ParquetError) -> Self {
        match error {
            parquet::errors::ParquetError::External(cause) if cause.is::<io::Error>() => {
                let cause = cause.downcast().map_or_else(io::Error::other, |cause| *cause);
                Self { kind: ErrorKind::Io, ..Self::io("write the output", cause) }
            }
            error => Self::new(ErrorKind::Internal, error.to_string()),
        }
    }
}

/// The error for a query that is wrong.
pub fn query_error(message: impl Into<Message>) -> Error {
    Error::new(ErrorKind::Query, message)
}

/// The error for something that this build leaves out. `what` completes "this build has no".
pub fn missing_feature(what: &str, feature: &str) -> Error {
    Error::new(ErrorKind::Usage, format!("this build of thence has no {what}"))
        .coded(ErrorCode::Unsupported)
        .help(format!(
            "build it with --features {feature}, or without --no-default-features to have everything"
        ))
}
