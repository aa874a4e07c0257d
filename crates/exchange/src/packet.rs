//! One message from a task: rows as an Arrow stream, or a note as JSON, and then a trailer.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::Buffer;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use thence_files::{Result, batch_bytes, record};

use crate::garbled;

/// At the end, so that the rows stay aligned, and can be read where they lie.
#[derive(Clone, Copy, Default)]
pub struct Trailer {
    pub sender: u32,
    /// With none, the packet is a note.
    pub rows: u32,
    /// How many rows the sender had before the batch that these came from.
    pub before: u64,
}

/// In `before`, with no rows: the packet is the error that ended its sender.
pub const FAILED: u64 = u64::MAX;
const TRAILER_BYTES: usize = 16;

impl Trailer {
    pub fn append(self, packet: &mut Vec<u8>) {
        packet.extend(
            self.sender
                .to_le_bytes()
                .into_iter()
                .chain(self.rows.to_le_bytes())
                .chain(self.before.to_le_bytes()),
        );
    }

    /// The trailer, and what is before it.
    pub fn of(packet: &Buffer) -> Result<(Self, Buffer)> {
        let (body, own) =
            packet.split_last_chunk::<TRAILER_BYTES>().ok_or_else(|| garbled("it is cut short"))?;
        let all = u128::from_le_bytes(*own);
        Ok((
            Self { sender: all as u32, rows: (all >> 32) as u32, before: (all >> 64) as u64 },
            packet.slice_with_length(0, body.len()),
        ))
    }
}

pub fn encode(arrays: Vec<ArrayRef>, rows: usize) -> Result<Vec<u8>> {
    let batch = record(arrays, rows)?;
    let room = batch_bytes(&batch) + batch.num_columns() * (512 + rows / 8) + 1_024;
    let mut writer = StreamWriter::try_new(Vec::with_capacity(room), batch.schema_ref())?;
    writer.write(&batch)?;
    Ok(writer.into_inner()?)
}

pub fn decode(mut body: Buffer) -> Result<RecordBatch> {
    StreamDecoder::new()
        .decode(&mut body)
        .map_err(garbled)?
        .ok_or_else(|| garbled("it has no rows"))
}
