//! The errors of reading and writing a format: a damaged file, a bad cell and a failed encoder.

use std::{fmt, io};

use thence_error::{Error, ErrorCode, ErrorKind, Result, catch_panic};

/// What is wrong with one cell. [`crate::input::Part::locate_error`] adds where it is.
#[derive(Debug)]
pub struct Fault {
    pub row: usize,
    pub error: Error,
}

/// The error for a user's file that the decoder of `format` cannot read.
pub(crate) fn damaged(format: &str, cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Malformed, format!("cannot read the file as {format}: {cause}"))
        .coded(ErrorCode::InvalidValue)
        .help("it may be cut short or damaged; export or copy it again")
}

/// Runs a library's decoder on a user's file. Decoders may panic on damaged input.
pub(crate) fn decode<T, E: fmt::Display>(
    format: &str,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T> {
    catch_panic(work)
        .map_err(|panic| damaged(format, panic))?
        .map_err(|cause| damaged(format, cause))
}

pub(crate) fn write_error(cause: io::Error) -> Error {
    Error::io("write the output", cause)
}
