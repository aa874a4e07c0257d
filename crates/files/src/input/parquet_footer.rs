//! A Parquet file's footer, with the known slips of old writers corrected as other readers do.

use std::sync::Arc;

use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, ParquetMetaData, ParquetMetaDataReader,
};
use thence_storage::SharedFile;

use super::parquet_bytes::ParquetBytes;
use crate::thrift;

/// The length of `PAR1`, with which a file begins.
const MAGIC_BYTES: i64 = 4;

pub(super) fn load(file: &SharedFile) -> Result<ArrowReaderMetadata> {
    let mut metadata = ParquetMetaDataReader::new()
        .parse_and_finish(&ParquetBytes(file.clone()))
        .or_else(|error| without_private_fields(file).ok_or(error))?;
    if chunks(&metadata).any(has_false_dictionary) {
        metadata = map_chunks(metadata, |chunk| {
            let offset = chunk.dictionary_page_offset().filter(|_| !has_false_dictionary(&chunk));
            chunk.into_builder().set_dictionary_page_offset(offset).build()
        })?;
    }
    if omits_dictionary_headers(metadata.file_metadata().created_by()) {
        metadata = with_dictionary_headers(metadata, file)?;
    }
    ArrowReaderMetadata::try_new(Arc::new(with_row_count(metadata)), ArrowReaderOptions::new())
}

fn chunks(metadata: &ParquetMetaData) -> impl Iterator<Item = &ColumnChunkMetaData> {
    metadata.row_groups().iter().flat_map(|group| group.columns())
}

fn map_chunks(
    metadata: ParquetMetaData,
    change: impl Fn(ColumnChunkMetaData) -> Result<ColumnChunkMetaData>,
) -> Result<ParquetMetaData> {
    let mut builder = metadata.into_builder();
    for group in builder.take_row_groups() {
        let mut group = group.into_builder();
        let chunks = group.take_columns().into_iter().map(&change).collect::<Result<_>>()?;
        builder = builder.add_row_group(group.set_column_metadata(chunks).build()?);
    }
    Ok(builder.build())
}

/// The footer's offset and its length.
fn footer_range(file: &SharedFile) -> Option<(u64, usize)> {
    let end = file.size().checked_sub(8)?;
    let tail = file.read_range(end, 8).ok()?;
    let length = u32::from_le_bytes(tail.strip_suffix(b"PAR1")?.try_into().ok()?);
    Some((end.checked_sub(length.into())?, length as usize))
}

/// Parses the footer without its private fields. Some writers gave a column chunk fields of their
/// own, under numbers that the format has since given out. Thrift passes over a field of the wrong
/// type, and the library does not.
fn without_private_fields(file: &SharedFile) -> Option<ParquetMetaData> {
    // FileMetaData.row_groups, RowGroup.columns, ColumnChunk.meta_data, and then the field.
    let keeps = |path: &[i16], wire_type: u8| match path {
        [4, 1, 3, 14] => wire_type == thrift::I64,
        [4, 1, 3, 15] => wire_type == thrift::I32,
        [4, 1, 3, 16 | 17] => wire_type == thrift::STRUCT,
        _ => true,
    };
    let (offset, length) = footer_range(file)?;
    let (footer, _) = thrift::filter_struct(&file.read_range(offset, length).ok()?, &keeps)?;
    ParquetMetaDataReader::decode_metadata(&footer).ok()
}

/// Whether a chunk claims a dictionary page at offset 0, as some writers do when it has none.
fn has_false_dictionary(chunk: &ColumnChunkMetaData) -> bool {
    chunk.dictionary_page_offset().is_some_and(|offset| offset < MAGIC_BYTES)
}

/// Whether the writer is parquet-mr before 1.2.9, which left the header of a dictionary page out of
/// its chunk's length.
fn omits_dictionary_headers(writer: Option<&str>) -> bool {
    let Some(rest) = writer.and_then(|writer| writer.strip_prefix("parquet-mr")) else {
        return false;
    };
    let version = rest.strip_prefix(" version ").unwrap_or_default();
    let numbers = version.split(['.', ' ', '-']).map_while(|number| number.parse::<u32>().ok());
    numbers.lt([1, 2, 9])
}

fn with_dictionary_headers(
    metadata: ParquetMetaData,
    file: &SharedFile,
) -> Result<ParquetMetaData> {
    /// The first bytes of a dictionary page's header, and an upper bound on its length.
    const HEADER: (&[u8], u64) = (&[0x15, 0x04], 100);
    let (footer, _) = footer_range(file).ok_or_else(|| ParquetError::EOF("no footer".into()))?;
    let mut starts: Vec<u64> = chunks(&metadata).map(|chunk| chunk.byte_range().0).collect();
    starts.sort_unstable();
    map_chunks(metadata, |chunk| {
        let (start, length) = chunk.byte_range();
        let next = starts.get(starts.partition_point(|&other| other <= start)).unwrap_or(&footer);
        let gap = next.saturating_sub(start.saturating_add(length));
        // The missing bytes lie between the stated end and whatever comes next.
        let first = file.read_range(start, gap.min(HEADER.1) as usize)?;
        let header = thrift::filter_struct(&first, &|_, _| true);
        let missing = header.filter(|_| first.starts_with(HEADER.0)).map_or(0, |(_, bytes)| bytes);
        chunk.into_builder().set_total_compressed_size(length as i64 + missing as i64).build()
    })
}

/// Sets the file's row count from its row groups. Early versions of parquet-rs left it at 0.
fn with_row_count(metadata: ParquetMetaData) -> ParquetMetaData {
    let counts = metadata.row_groups().iter().map(|group| group.num_rows());
    let rows = counts.fold(0, i64::saturating_add);
    let file = metadata.file_metadata();
    if rows == file.num_rows() {
        return metadata;
    }
    let file = FileMetaData::new(
        file.version(),
        rows,
        file.created_by().map(str::to_owned),
        file.key_value_metadata().cloned(),
        file.schema_descr_ptr(),
        file.column_orders().cloned(),
    );
    ParquetMetaData::new(file, metadata.into_builder().take_row_groups())
}
