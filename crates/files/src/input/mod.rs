//! Any input as a [`Table`]: named columns, read as ordered [`Part`]s, as often as needed.
//!
//! Text formats give columns of text, exactly as typed. A [`Survey`] says what types they have.

#[cfg(feature = "formats")]
mod avro;
mod batches;
mod binary;
mod chunks;
mod column;
mod content;
mod copying;
mod csv;
#[cfg(feature = "delta")]
mod delta;
mod detection;
mod encoding;
mod frame;
mod growing;
mod ipc;
mod json_document;
mod json_line;
mod json_shape;
mod jsonl;
mod locate;
mod opening;
mod options;
mod parquet;
mod parquet_bytes;
mod parquet_footer;
mod parquet_pages;
mod part;
mod path_time;
mod reader;
#[cfg(feature = "formats")]
mod sas;
mod snappy;
mod source;
#[cfg(feature = "formats")]
mod stata;
mod subset;
mod survey;
mod table;
mod upload;
mod western;
mod xlsx;
mod xlsx_cells;
mod zip;

pub use self::path_time::PATH_TIME;
pub use batches::{BatchSource, ColumnTest, PendingBatch, PendingBatches};
pub use column::{FileColumn, Typing};
pub use content::Content;
pub use frame::Frame;
pub use growing::{Growing, Member};
pub use locate::{Located, covers, is_private, listed};
pub use options::{DeltaOptions, Encoding, ReadOptions, absence_column, separator};
pub use part::{Part, Slice};
pub use reader::{PartSize, Share, Size, Tally, Unreadable};
pub use survey::{Extent, Survey};
pub use table::Table;
pub use upload::Upload;

pub use crate::conform::{conform, plain_type};
pub use crate::format::Format;
pub use crate::names::{find_column, fold_name};
