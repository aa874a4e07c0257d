//! Adds checksums to compressed output. The Parquet and Arrow libraries verify checksums but write
//! none, so they are added to the bytes that the libraries have encoded.

use std::io;

use bytes::Bytes;
use parquet::file::metadata::ColumnChunkMetaData;
use thence_error::Result;

use crate::thrift::{I32, filter_struct};

/// Compresses `bytes` as one zstd frame, which ends in a checksum of its content.
pub fn zstd_frame(bytes: &[u8], level: i32) -> io::Result<Vec<u8>> {
    let mut compressor = zstd::bulk::Compressor::new(level)?;
    compressor.include_checksum(true)?;
    compressor.compress(bytes)
}

/// In Thrift's compact protocol, the header byte of a 32-bit field whose id is one more than the
/// previous field's.
const NEXT_I32: u8 = 1 << 4 | I32;

/// The layout of a Parquet page header. Its fields are the page's type, its two sizes, any CRC, and
/// then the rest.
struct PageHeader {
    length: usize,
    /// Where the CRC is, or would be.
    crc_at: usize,
    body_length: usize,
}

impl PageHeader {
    /// Parses the header at the start of `bytes`. `None` unless it is encoded in the usual way.
    fn at_start_of(bytes: &[u8]) -> Option<Self> {
        let (_, length) = filter_struct(bytes, &|_, _| false)?;
        let mut rest = &bytes[..length];
        let mut zigzag = 0;
        for _ in 0..3 {
            let field = rest.strip_prefix(&[NEXT_I32])?;
            let last = field.iter().take(5).position(|byte| byte & 0x80 == 0)?;
            zigzag =
                field[..=last].iter().rfold(0, |value, byte| value << 7 | u64::from(byte & 0x7f));
            rest = &field[last + 1..];
        }
        let body_length = usize::try_from(zigzag >> 1).ok()?;
        (rest.first()? >> 4 > 0).then_some(Self {
            length,
            crc_at: length - rest.len(),
            body_length,
        })
    }
}

/// Returns the column chunk with a CRC in each page, and the new offset of the page at
/// `data_offset`. `None` if the chunk needs no CRCs, or is another writer's and cannot be parsed.
fn add_page_crcs(chunk: &[u8], data_offset: usize) -> Option<(Vec<u8>, usize)> {
    let mut out = Vec::new();
    let mut new_data_offset = None;
    let mut rest = chunk;
    while !rest.is_empty() {
        if chunk.len() - rest.len() == data_offset {
            new_data_offset = Some(out.len());
        }
        let PageHeader { length, crc_at, body_length } = PageHeader::at_start_of(rest)?;
        let (page, later) = rest.split_at_checked(length.checked_add(body_length)?)?;
        if page[crc_at] >> 4 == 1 {
            return None;
        }
        let crc = crc32fast::hash(&page[length..]) as i32;

        out.reserve(rest.len() + 64);
        out.extend_from_slice(&page[..crc_at]);
        out.push(NEXT_I32);
        let mut zigzag = (crc << 1 ^ crc >> 31) as u32;
        while zigzag >= 0x80 {
            out.push(zigzag as u8 | 0x80);
            zigzag >>= 7;
        }
        out.push(zigzag as u8);
        // Field ids are stored as deltas, and the next one now counts from the CRC's.
        out.push(page[crc_at] - (1 << 4));
        out.extend_from_slice(&page[crc_at + 1..]);
        rest = later;
    }
    Some((out, new_data_offset?))
}

/// Adds a CRC to each page of a column chunk, and updates its metadata. The metadata's offsets
/// count from the start of `bytes`.
pub(super) fn with_page_crcs(
    bytes: Bytes,
    metadata: ColumnChunkMetaData,
) -> Result<(Bytes, ColumnChunkMetaData)> {
    let Some((checked, data_offset)) = add_page_crcs(&bytes, metadata.data_page_offset() as usize)
    else {
        return Ok((bytes, metadata));
    };
    let uncompressed = metadata.uncompressed_size() + (checked.len() - bytes.len()) as i64;
    let metadata = (metadata.into_builder())
        .set_data_page_offset(data_offset as i64)
        .set_total_compressed_size(checked.len() as i64)
        .set_total_uncompressed_size(uncompressed)
        .build()?;
    Ok((checked.into(), metadata))
}
