//! Bytes that a client has sent, which are read as a file is.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use super::source::Source;
use super::{Located, ReadOptions, Table};
use crate::shared_file::{SharedFile, spill_error};
use crate::{Error, ErrorKind, Pool, Result};

/// Compressed text may unpack to this many times its limit.
const EXPANSION: u64 = 16;

#[derive(Clone, Debug)]
pub struct Upload {
    file: SharedFile,
    temp_dir: PathBuf,
    bytes: u64,
    limit: u64,
}

impl Upload {
    pub fn new(temp_dir: &Path, limit: u64) -> Result<Self> {
        Ok(Self {
            file: SharedFile::temporary(temp_dir)?,
            temp_dir: temp_dir.to_owned(),
            bytes: 0,
            limit,
        })
    }

    pub fn add(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes += bytes.len() as u64;
        self.file.write_all(bytes).map_err(|cause| spill_error(&self.temp_dir, cause))
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// The same, decompressed.
    pub fn unpacked(self) -> Result<Self> {
        let source = Source::temporary(self.file.at(0)).sniffed()?;
        let most = EXPANSION * self.limit;
        if !source.is_compressed() {
            return Ok(self);
        }
        let file = Source::copy(source.stream()?.take(most + 1), &self.temp_dir)?.file()?;
        if parquet::file::reader::Length::len(&file) > most {
            return Err(Error::new(
                ErrorKind::Limit,
                format!("the body unpacks to more than {most} bytes"),
            )
            .help("send it in parts"));
        }
        Ok(Self { file, ..self })
    }

    pub fn table(&self, name: &str, options: &ReadOptions, pool: &Pool) -> Result<Table> {
        Table::of_one(&Located::alone(name), Source::temporary(self.file.at(0)), options, pool)
    }
}
