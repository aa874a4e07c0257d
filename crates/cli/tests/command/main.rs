//! The `thence` command, run as a user runs it.

mod errors;
mod folder;
mod formats;
#[cfg(unix)]
mod lookahead;
#[cfg(unix)]
mod manual;
mod parquet_types;
#[cfg(unix)]
mod process;
mod spellings;
mod sql;
mod times;
