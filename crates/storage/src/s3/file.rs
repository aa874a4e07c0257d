//! Reads a remote object as if it were a file. Readers ask for a page or a line at a time, and each
//! request is expensive, so a few runs of bytes are cached, and a run that is read to its end is
//! followed by a longer one.

use std::io;
use std::sync::Mutex;

use bytes::Bytes;
use thence_error::lock;

use super::object::{ObjectVersion, S3Object};

/// The minimum and maximum number of bytes to read ahead.
const MIN_AHEAD: u64 = 64 << 10;
const MAX_AHEAD: u64 = 4 << 20;
/// How many runs of bytes are cached.
const RUNS: usize = 8;

#[derive(Debug)]
pub struct ObjectFile {
    object: S3Object,
    pub version: ObjectVersion,
    /// The cached runs, each with its offset in the object. The most recently used is last.
    runs: Mutex<Vec<(u64, Bytes)>>,
}

impl ObjectFile {
    pub fn new(object: S3Object, version: ObjectVersion) -> Self {
        Self { object, version, runs: Mutex::default() }
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        if offset >= self.version.bytes || buffer.is_empty() {
            return Ok(0);
        }
        let take = |is_wanted: &dyn Fn(std::ops::Range<u64>) -> bool| {
            let mut runs = lock(&self.runs);
            runs.iter()
                .position(|run| is_wanted(run.0..run.0 + run.1.len() as u64))
                .map(|index| runs.remove(index))
        };
        let (start, bytes) = match take(&|range| range.contains(&offset)) {
            Some(run) => run,
            None => {
                let ahead = take(&|range| range.end == offset)
                    .map_or(0, |run| 2 * run.1.len() as u64)
                    .clamp(MIN_AHEAD, MAX_AHEAD);
                // The next page's header follows a page.
                let end = (offset + ahead.max(buffer.len() as u64 + 1_024)).min(self.version.bytes);
                let (bytes, tag) = self.object.read(Some(offset..end), self.version.tag.clone())?;
                // Not every store heeds If-Match.
                if tag.is_some() && self.version.tag.is_some() && tag != self.version.tag {
                    return Err(io::ErrorKind::AlreadyExists.into());
                }
                (offset, bytes)
            }
        };
        let rest = &bytes[(offset - start) as usize..];
        let count = rest.len().min(buffer.len());
        buffer[..count].copy_from_slice(&rest[..count]);
        let mut runs = lock(&self.runs);
        runs.extend((bytes.len() as u64 <= 2 * MAX_AHEAD).then_some((start, bytes)));
        let extra = runs.len().saturating_sub(RUNS);
        runs.drain(..extra);
        Ok(count)
    }
}
