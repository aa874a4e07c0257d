//! One message from a task: rows as an Arrow stream, or a note as JSON, and then a trailer.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::Buffer;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use thence_error::Result;
use thence_runtime::{batch_bytes, record};

use crate::narrow::{Recipe, narrow};
use crate::{from_json, garbled, to_json};

/// A packet's metadata. It is at the end, so that the rows stay aligned and can be read in place.
#[derive(Clone, Copy, Default)]
pub struct Trailer {
    pub sender: u32,
    /// How many rows the packet has. With none, it holds notes or an error.
    pub rows: u32,
    /// How many rows the sender had before the batch that these came from.
    pub before: u64,
    /// What the rows take up in memory.
    pub bytes: u64,
}

/// The value of [`Trailer::before`] in a packet that holds the error that ended its sender.
pub const FAILED: u64 = u64::MAX;
/// The key, in the schema's metadata, of the recipes that widen the narrowed columns.
const RECIPES: &str = "recipes";
const TRAILER_BYTES: usize = 24;

impl Trailer {
    pub fn append(self, packet: &mut Vec<u8>) {
        packet.extend(
            self.sender
                .to_le_bytes()
                .into_iter()
                .chain(self.rows.to_le_bytes())
                .chain(self.before.to_le_bytes())
                .chain(self.bytes.to_le_bytes()),
        );
    }

    fn read(packet: &[u8]) -> Option<Self> {
        let (rest, bytes) = packet.split_last_chunk()?;
        let fields = u128::from_le_bytes(*rest.last_chunk()?);
        Some(Self {
            sender: fields as u32,
            rows: (fields >> 32) as u32,
            before: (fields >> 64) as u64,
            bytes: u64::from_le_bytes(*bytes),
        })
    }

    /// Splits a packet into its trailer and its body.
    pub fn of(packet: &Buffer) -> Result<(Self, Buffer)> {
        let trailer = Self::read(packet).ok_or_else(|| garbled("it is cut short"))?;
        Ok((trailer, packet.slice_with_length(0, packet.len() - TRAILER_BYTES)))
    }
}

/// Returns how many bytes a packet's rows take up in memory, once decoded.
pub fn opened_bytes(packet: &[u8]) -> u64 {
    Trailer::read(packet).map_or(0, |trailer| trailer.bytes)
}

/// Rows as a packet's body, with a trailer that has only `rows` and `bytes` set so far.
#[derive(Clone)]
pub struct EncodedRows {
    pub trailer: Trailer,
    pub body: Vec<u8>,
}

pub fn encode(mut arrays: Vec<ArrayRef>, rows: usize) -> Result<EncodedRows> {
    let bytes = batch_bytes(&record(arrays.clone(), rows)?) as u64;
    let narrowed = |array: &mut ArrayRef| {
        narrow(array).map(|(recipe, steps)| {
            *array = steps;
            recipe
        })
    };
    let recipes = to_json(&arrays.iter_mut().map(narrowed).collect::<Vec<_>>())?;
    let recipes = HashMap::from([(RECIPES.to_owned(), String::from_utf8_lossy(&recipes).into())]);
    let batch = record(arrays, rows)?;
    let schema = Arc::unwrap_or_clone(batch.schema()).with_metadata(recipes);
    let room = batch_bytes(&batch) + batch.num_columns() * (640 + rows / 8) + 1_024;
    let mut writer = StreamWriter::try_new(Vec::with_capacity(room), &schema)?;
    writer.write(&batch)?;
    let trailer = Trailer { rows: rows as u32, bytes, ..Trailer::default() };
    Ok(EncodedRows { trailer, body: writer.into_inner()? })
}

/// A packet's columns as they were sent, some of them narrowed.
pub struct PackedColumns {
    batch: RecordBatch,
    recipes: Vec<Option<Recipe>>,
}

impl PackedColumns {
    pub fn read(mut body: Buffer) -> Result<Self> {
        let batch: Option<RecordBatch> = StreamDecoder::new().decode(&mut body).map_err(garbled)?;
        let batch = batch.ok_or_else(|| garbled("it has no rows"))?;
        let recipes = batch.schema_ref().metadata.get(RECIPES).map_or("", String::as_str);
        Ok(Self { recipes: from_json(recipes.as_bytes())?, batch })
    }

    pub fn count(&self) -> usize {
        self.recipes.len().min(self.batch.num_columns())
    }

    /// Returns a column as it was before it was sent.
    pub fn unpack(&self, column: usize) -> Result<ArrayRef> {
        let array = self.batch.column(column);
        self.recipes[column]
            .as_ref()
            .map_or_else(|| Ok(array.clone()), |recipe| recipe.widen(array))
    }
}
