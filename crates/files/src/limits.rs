//! The largest inputs that are read. Each limit is far above real use, and an input is refused as
//! soon as it passes one.

/// The most bytes in one row of a text file, quoted line breaks included.
pub const ROW_BYTES: usize = 32 << 20;

/// The most columns in one table. A spreadsheet has at most 16,384.
pub const COLUMNS: usize = 20_000;

/// The most levels of lists and structs inside one another.
pub const NESTING: usize = 32;

use thence_error::{Error, ErrorKind, Result};

pub(crate) fn check_columns(count: usize) -> Result<()> {
    if count <= COLUMNS {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Limit, format!("there are more than {COLUMNS} columns"))
        .help("check the separator and the line ends, or keep fewer columns"))
}

pub(crate) fn check_nesting(depth: usize) -> Result<()> {
    if depth <= NESTING {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Limit, format!("a value is nested more than {NESTING} levels deep"))
        .help("flatten the value, or store it as text"))
}
