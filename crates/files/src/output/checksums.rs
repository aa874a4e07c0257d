//! Checksums on all that is written compressed. The Parquet and Arrow libraries verify them, but
//! write none, so they are added to what those have encoded.

use std::io;

use bytes::Bytes;
use parquet::file::metadata::ColumnChunkMetaData;

use crate::Result;
use crate::input::thrift::{I32, filter_struct};

/// One zstd frame, which ends in a checksum of its content.
pub fn zstd_frame(bytes: &[u8], level: i32) -> io::Result<Vec<u8>> {
    let mut compressor = zstd::bulk::Compressor::new(level)?;
    compressor.include_checksum(true)?;
    compressor.compress(bytes)
}

/// In Thrift's compact protocol, the byte before a 32-bit field whose number follows the last one's.
const NEXT_I32: u8 = 1 << 4 | I32;

/// A Parquet page header. Its fields are the page's type, its two sizes, any CRC, and then the rest.
struct PageHeader {
    length: usize,
    /// Where the CRC is, or would be.
    crc_at: usize,
    body_length: usize,
}

impl PageHeader {
    /// `None` unless it is spelled in the usual way.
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

/// A column chunk with a CRC in each page, and where the page at `data_offset` now is. `None` if it
/// needs none, or is another writer's that cannot be followed.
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
        let mut crc = flate2::Crc::new();
        crc.update(&page[length..]);
        let crc = crc.sum() as i32;

        out.reserve(rest.len() + 64);
        out.extend_from_slice(&page[..crc_at]);
        out.push(NEXT_I32);
        let mut zigzag = (crc << 1 ^ crc >> 31) as u32;
        while zigzag >= 0x80 {
            out.push(zigzag as u8 | 0x80);
            zigzag >>= 7;
        }
        out.push(zigzag as u8);
        // The next field's number is a step from the CRC's now.
        out.push(page[crc_at] - (1 << 4));
        out.extend_from_slice(&page[crc_at + 1..]);
        rest = later;
    }
    Some((out, new_data_offset?))
}

/// A column chunk with a CRC in each page. Its metadata's offsets count from the start of its bytes.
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
