//! The bytes of one open file or object, decompressed. They stay readable whatever becomes of its
//! name.

use std::io;
use std::io::Read;
use std::path::Path;

use thence_error::{Error, Result};
use thence_runtime::Pool;
use thence_storage::{Location, SharedFile};

use super::locate::partitions;
use super::source::{ByteSource, read_error};
use super::{Located, ReadOptions, Table};

pub struct Content(ByteSource);

impl Content {
    pub fn new(stored: SharedFile) -> Result<Self> {
        ByteSource::temporary(stored).sniffed().map(Self)
    }

    pub fn is_compressed(&self) -> bool {
        self.0.is_compressed()
    }

    /// Streams the content from `offset`. Compressed content is decompressed from its start,
    /// however large the offset.
    pub fn stream(&self, offset: u64) -> Result<Box<dyn Read>> {
        if !self.is_compressed() {
            return Ok(Box::new(self.0.file()?.at(offset)));
        }
        let mut stream = self.0.stream()?;
        io::copy(&mut stream.by_ref().take(offset), &mut io::sink()).map_err(read_error)?;
        Ok(stream)
    }

    /// Reads `length` bytes at `offset`, or fewer if the content ends first.
    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.stream(offset)?.take(length as u64).read_to_end(&mut bytes).map_err(read_error)?;
        Ok(bytes)
    }

    /// Explains a failure of a [stream](Self::stream).
    pub fn error(cause: io::Error) -> Error {
        read_error(cause)
    }

    pub fn table(&self, located: &Located, options: &ReadOptions, pool: &Pool) -> Result<Table> {
        Table::of_one(located, Self::new(self.0.file()?)?.0, options, pool)
    }
}

impl Located {
    /// Locates `path`, with the partition values of the folders between `root` and it.
    pub fn under(root: &Path, path: &Path) -> Self {
        Self { location: Location::new(path), partitions: partitions(root, path) }
    }
}
