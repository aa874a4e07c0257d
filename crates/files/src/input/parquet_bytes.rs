//! A [`SharedFile`] as the Parquet library reads it.

use std::io::BufReader;

use bytes::Bytes;
use parquet::errors::Result;
use parquet::file::reader::{ChunkReader, Length};
use thence_storage::SharedFile;

pub(super) struct ParquetBytes(pub SharedFile);

impl Length for ParquetBytes {
    fn len(&self) -> u64 {
        self.0.size()
    }
}

impl ChunkReader for ParquetBytes {
    type T = BufReader<SharedFile>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        // Only page headers are read this way.
        Ok(BufReader::with_capacity(512, self.0.at(start)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        Ok(self.0.read_range(start, length)?.into())
    }
}
