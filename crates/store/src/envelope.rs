//! The wrapping of every small stored file: the line `thence KIND VERSION`, a CRC-32 of the rest,
//! and the rest. Rows in one are batches, each as its length and an Arrow IPC stream. Numbers are
//! little-endian.

use std::io;
use std::io::Read;

use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use thence_error::{Error, ErrorKind, Result};

/// The header of one kind of stored file.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub kind: &'static str,
    /// The format version that is written. It and every earlier version are read.
    pub version: &'static str,
    /// The help text of the error for a damaged file.
    pub cure: &'static str,
}

impl Envelope {
    pub fn seal(self, body: &[u8]) -> Vec<u8> {
        let line = format!("thence {} {}\n", self.kind, self.version);
        [line.as_bytes(), &crc32fast::hash(body).to_le_bytes(), body].concat()
    }

    pub fn damaged(self) -> Error {
        Error::new(ErrorKind::Malformed, format!("the {} is damaged", self.kind)).help(self.cure)
    }

    pub fn open(self, bytes: &[u8]) -> Result<&[u8]> {
        self.open_with_version(bytes).map(|(_, body)| body)
    }

    pub fn open_with_version(self, bytes: &[u8]) -> Result<(u32, &[u8])> {
        let Self { kind, version, .. } = self;
        let rest = bytes
            .strip_prefix(format!("thence {kind} ").as_bytes())
            .ok_or_else(|| self.damaged())?;
        let end =
            rest.iter().take(8).position(|&byte| byte == b'\n').ok_or_else(|| self.damaged())?;
        let found = std::str::from_utf8(&rest[..end]).ok().and_then(|text| text.parse().ok());
        let Some(found) = found.filter(|found| (1..=version.parse().unwrap_or(0)).contains(found))
        else {
            let message = format!(
                "the {kind} has format version {}, and this release reads {version}",
                rest[..end].escape_ascii()
            );
            return Err(Error::new(ErrorKind::Malformed, message)
                .help("use the release that wrote it, or a later one"));
        };
        match rest[end + 1..].split_first_chunk() {
            Some((sum, body)) if u32::from_le_bytes(*sum) == crc32fast::hash(body) => {
                Ok((found, body))
            }
            _ => Err(self.damaged()),
        }
    }
}

pub fn encode(batch: &RecordBatch, bytes: &mut Vec<u8>) -> Result<()> {
    let start = bytes.len();
    bytes.extend([0; 8]);
    let mut writer = StreamWriter::try_new(&mut *bytes, batch.schema_ref())?;
    writer.write(batch)?;
    writer.finish()?;
    let length = (bytes.len() - start - 8) as u64;
    bytes[start..start + 8].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

/// Reads the next batch that [`encode`] wrote, or returns `None` if there are no more.
pub fn decode(bytes: &mut impl Read) -> Result<Option<RecordBatch>> {
    let mut length = [0; 8];
    if bytes.read_exact(&mut length).is_err() {
        return Ok(None);
    }
    let mut stream = bytes.take(u64::from_le_bytes(length));
    let batch = StreamReader::try_new(&mut stream, None)?.next().transpose()?;
    io::copy(&mut stream, &mut io::sink()).map_err(|cause| Error::io("read stored rows", cause))?;
    Ok(batch)
}

pub fn decode_all(mut bytes: &[u8]) -> Result<Vec<RecordBatch>> {
    std::iter::from_fn(|| decode(&mut bytes).transpose()).collect()
}
