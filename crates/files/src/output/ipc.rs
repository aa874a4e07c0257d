//! Writes Arrow IPC files.
//!
//! The format has no checksum of its own, and the library's zstd frames have none. So the library
//! lays a compressed file out, and each buffer is then made a frame that has one. The lengths and
//! offsets that this changes have a fixed width, and are overwritten where they stand.

use std::collections::BTreeMap;
use std::io::Write;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use arrow::ipc::writer::{FileWriter, IpcWriteOptions};
use arrow::ipc::{Block, Buffer, CompressionType, Message, root_as_footer, root_as_message};
use thence_error::{Error, ErrorKind, Result};
use thence_storage::Destination;

use super::Compression;
use super::checksums::zstd_frame;
use crate::errors::write_error;

/// The library's frames are thrown away, so it should spend no time on them.
const FASTEST_LEVEL: i32 = -999;
const LEVEL: i32 = 3;
const ALIGNMENT: usize = 64;
/// A message begins with a marker and the length of its metadata.
const PREFIX_BYTES: usize = 8;
/// A file ends with its footer's length and `ARROW1`.
const TRAILER_BYTES: usize = 10;

pub(super) enum IpcWriter {
    Plain(FileWriter<Destination>),
    Zstd(ZstdWriter),
}

pub(super) struct ZstdWriter {
    library: FileWriter<Vec<u8>>,
    destination: Destination,
    /// How many bytes the library has written.
    laid_out: usize,
    /// How many bytes the file has.
    written: usize,
    /// Each message's position in the file, keyed by the offset at which the library put it.
    blocks: BTreeMap<i64, Block>,
}

impl IpcWriter {
    pub fn open(
        mut destination: Destination,
        schema: &Schema,
        compression: Option<Compression>,
    ) -> Result<Self> {
        if compression != Some(Compression::Zstd) {
            return Ok(Self::Plain(FileWriter::try_new(destination, schema)?));
        }
        let options = IpcWriteOptions::default()
            .try_with_compression(Some(CompressionType::ZSTD))?
            .try_with_compression_level(Some(FASTEST_LEVEL))?;
        let mut library = FileWriter::try_new_with_options(Vec::new(), schema, options)?;
        let head = std::mem::take(library.get_mut());
        destination.write_all(&head).map_err(write_error)?;
        let blocks = BTreeMap::new();
        Ok(Self::Zstd(ZstdWriter {
            library,
            destination,
            laid_out: head.len(),
            written: head.len(),
            blocks,
        }))
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        match self {
            Self::Plain(writer) => Ok(writer.write(batch)?),
            Self::Zstd(writer) => writer.write(batch),
        }
    }

    pub fn finish(self) -> Result<Destination> {
        match self {
            Self::Plain(writer) => Ok(writer.into_inner()?),
            Self::Zstd(writer) => writer.finish(),
        }
    }
}

fn misread(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Internal, format!("cannot follow an Arrow message: {cause}"))
}

/// Where `part`, which is a slice of `whole`, begins in it.
fn offset_in(whole: &[u8], part: &[u8]) -> usize {
    part.as_ptr().addr() - whole.as_ptr().addr()
}

/// Appends `buffer` to `body`, compressed as a frame with a checksum. An IPC buffer is its length
/// and a frame, or -1 and its raw bytes, or empty.
fn add_checked(buffer: &[u8], body: &mut Vec<u8>) -> std::io::Result<()> {
    let Some((length, stored)) = buffer.split_first_chunk() else { return Ok(()) };
    let decompressed;
    let content = match usize::try_from(i64::from_le_bytes(*length)) {
        Ok(length) => {
            decompressed = zstd::bulk::decompress(stored, length)?;
            &decompressed
        }
        Err(_) => stored,
    };
    body.extend((content.len() as i64).to_le_bytes());
    body.extend(zstd_frame(content, LEVEL)?);
    Ok(())
}

impl ZstdWriter {
    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.library.write(batch)?;
        let messages = std::mem::take(self.library.get_mut());
        let mut rest = &messages[..];
        while !rest.is_empty() {
            let length = self.write_message(rest)?;
            self.laid_out += length;
            rest = &rest[length..];
        }
        Ok(())
    }

    /// Writes the message at the start of `bytes`, and returns its length in `bytes`.
    fn write_message(&mut self, bytes: &[u8]) -> Result<usize> {
        let metadata_length = u32::from_le_bytes([bytes[4], bytes[5], bytes[6], bytes[7]]);
        let (head, old_body) = bytes.split_at(PREFIX_BYTES + metadata_length as usize);
        let message = root_as_message(&head[PREFIX_BYTES..]).map_err(misread)?;
        let buffers = (message.header_as_record_batch())
            .or_else(|| message.header_as_dictionary_batch()?.data())
            .and_then(|batch| batch.buffers())
            .ok_or_else(|| misread("it has no buffers"))?;

        let mut new_head = head.to_vec();
        let mut body = Vec::new();
        for buffer in buffers {
            let start = body.len();
            let old = &old_body[buffer.offset() as usize..][..buffer.length() as usize];
            add_checked(old, &mut body).map_err(write_error)?;
            let moved = Buffer::new(start as i64, (body.len() - start) as i64);
            new_head[offset_in(head, &buffer.0)..][..moved.0.len()].copy_from_slice(&moved.0);
            body.resize(body.len().next_multiple_of(ALIGNMENT), 0);
        }
        // The field is left out if the body is empty, and the new one is empty then too.
        if let field @ 1.. = usize::from(message._tab.vtable().get(Message::VT_BODYLENGTH)) {
            new_head[PREFIX_BYTES + message._tab.loc() + field..][..8]
                .copy_from_slice(&(body.len() as i64).to_le_bytes());
        }

        let block = Block::new(self.written as i64, head.len() as i32, body.len() as i64);
        self.blocks.insert(self.laid_out as i64, block);
        self.written += head.len() + body.len();
        self.destination.write_all(&new_head).map_err(write_error)?;
        self.destination.write_all(&body).map_err(write_error)?;
        Ok(head.len() + message.bodyLength() as usize)
    }

    fn finish(mut self) -> Result<Destination> {
        let tail = self.library.into_inner()?;
        // The footer follows the mark that ends the messages, which is a prefix and no more.
        let footer =
            root_as_footer(&tail[PREFIX_BYTES..tail.len() - TRAILER_BYTES]).map_err(misread)?;
        let mut new_tail = tail.clone();
        for block in footer.recordBatches().into_iter().chain(footer.dictionaries()).flatten() {
            let moved = self.blocks.get(&block.offset()).ok_or_else(|| misread("it has moved"))?;
            new_tail[offset_in(&tail, &block.0)..][..moved.0.len()].copy_from_slice(&moved.0);
        }
        self.destination.write_all(&new_tail).map_err(write_error)?;
        Ok(self.destination)
    }
}
