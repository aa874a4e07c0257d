//! Writes rows, in any format, to a file that appears whole or not at all.
//!
//! Workers turn [`Block`]s into bytes with an [`Encoder`], and one [`Writer`] takes those in order.

mod block;
mod cells;
mod checksums;
mod delimited;
mod digits;
mod hybrid;
mod ipc;
mod json;
mod jsonl;
mod once;
mod options;
mod parquet;
mod parquet_numbers;
mod parts;
mod preview;
mod sink;

pub use self::parquet::{Chunk, write_row_group};
pub use block::{Block, Columns, Lines, MatchedRows};
pub use cells::to_text;
pub use checksums::zstd_frame;
pub(crate) use delimited::push_cell;
pub use digits::push_time;
pub use once::Once;
pub use options::{Compression, OutputColumn, OutputFormat, Receiver, Target, WriteOptions};
pub use preview::Preview;
pub use sink::{Encoded, Encoder, Writer, open, text};

pub use thence_storage::{OutputFolder, Scratch, abandon_outputs, reader_has_gone};
