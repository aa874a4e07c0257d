//! A Parquet column chunk that is ready to be written, whether it was copied or encoded.

use std::io;

use bytes::Bytes;
use parquet::arrow::arrow_writer::ArrowColumnChunk;
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::page_index::offset_index::OffsetIndexMetaData;
use parquet::file::writer::SerializedFileWriter;
use thence_error::Result;

use super::checksums::with_page_crcs;

/// One leaf column of one row group.
pub struct ColumnChunk(Box<ChunkData>);

enum ChunkData {
    /// The metadata's offsets count from the start of the bytes.
    Bytes(Bytes, ColumnCloseResult),
    Library(ArrowColumnChunk),
}

impl ColumnChunk {
    /// Wraps a chunk of another file. `bytes` are the byte range that its metadata gives.
    pub(crate) fn copied(
        bytes: Bytes,
        metadata: &ColumnChunkMetaData,
        rows: usize,
    ) -> Result<Self, ParquetError> {
        let start = metadata.byte_range().0 as i64;
        let builder = (metadata.clone().into_builder())
            .set_dictionary_page_offset(
                metadata.dictionary_page_offset().map(|offset| offset - start),
            )
            .set_data_page_offset(metadata.data_page_offset() - start);
        Ok(Self::new(bytes, builder.build()?, rows, None))
    }

    pub(super) fn new(
        bytes: Bytes,
        metadata: ColumnChunkMetaData,
        rows: usize,
        offset_index: Option<OffsetIndexMetaData>,
    ) -> Self {
        let bytes_written = bytes.len() as u64;
        let rows_written = rows as u64;
        let bloom_filter = None;
        let column_index = None;
        let close = ColumnCloseResult {
            bytes_written,
            rows_written,
            metadata,
            bloom_filter,
            column_index,
            offset_index,
        };
        Self(Box::new(ChunkData::Bytes(bytes, close)))
    }

    /// Adds a CRC to each page, if the chunk's bytes are at hand and it has no offset index.
    pub(super) fn checked(self) -> Result<Self> {
        match *self.0 {
            ChunkData::Bytes(bytes, close) if close.offset_index.is_none() => {
                let (bytes, metadata) = with_page_crcs(bytes, close.metadata)?;
                Ok(Self::new(bytes, metadata, close.rows_written as usize, None))
            }
            stored => Ok(Self(Box::new(stored))),
        }
    }
}

impl From<ArrowColumnChunk> for ColumnChunk {
    fn from(chunk: ArrowColumnChunk) -> Self {
        Self(Box::new(ChunkData::Library(chunk)))
    }
}

pub fn write_row_group(
    writer: &mut SerializedFileWriter<impl io::Write + Send>,
    chunks: Vec<ColumnChunk>,
) -> Result<()> {
    let mut group = writer.next_row_group()?;
    for chunk in chunks {
        match *chunk.0 {
            ChunkData::Bytes(bytes, close) => group.append_column(&bytes, close)?,
            ChunkData::Library(chunk) => chunk.append_to_row_group(&mut group)?,
        }
    }
    group.close()?;
    Ok(())
}
