//! Checksums of the bytes at the start of a file, which are extended as more are read or written.

use std::io::{self, Read};

/// A mismatch within this many bytes is found without reading the rest.
pub const HEAD_BYTES: usize = 4 << 10;

/// The length and the checksums of a prefix of a file.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Fingerprint {
    pub length: u64,
    /// The CRC-32 of the first [`HEAD_BYTES`].
    pub head: u32,
    /// The CRC-32 of all `length` bytes. Checkpoints of format 1 have none.
    pub sum: Option<u32>,
}

impl Default for Fingerprint {
    fn default() -> Self {
        Self { length: 0, head: 0, sum: Some(0) }
    }
}

fn extended(sum: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(sum);
    hasher.update(bytes);
    hasher.finalize()
}

impl Fingerprint {
    /// Fingerprints the first `max_bytes` of a stream, or all of it if it is shorter.
    pub fn of(stream: impl Read, max_bytes: u64) -> io::Result<Self> {
        let mut fingerprint = Self::default();
        let mut stream = stream.take(max_bytes);
        let mut buffer = vec![0; max_bytes.min(128 << 10) as usize];
        loop {
            match stream.read(&mut buffer) {
                Ok(0) => return Ok(fingerprint),
                Ok(count) => fingerprint.extend(&buffer[..count]),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        let room = HEAD_BYTES - self.head_length();
        self.head = extended(self.head, &bytes[..bytes.len().min(room)]);
        self.sum = self.sum.map(|sum| extended(sum, bytes));
        self.length += bytes.len() as u64;
    }

    pub fn head_length(&self) -> usize {
        self.length.min(HEAD_BYTES as u64) as usize
    }

    /// Whether content that begins with `head` could have this fingerprint.
    pub fn fits_head(&self, head: &[u8]) -> bool {
        head.get(..self.head_length()).is_some_and(|head| crc32fast::hash(head) == self.head)
    }

    /// Whether `other` covers the same bytes. If this one has no `sum`, only the lengths are
    /// compared.
    pub fn admits(&self, other: &Self) -> bool {
        self.length == other.length && self.sum.is_none_or(|_| self == other)
    }
}
