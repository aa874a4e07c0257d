//! Sends a file to the disk while it is being written, so that the sync at its end has little to
//! wait for.

use std::fs::File;
use std::io::{self, Write};

/// The disk is asked to start on each run of this many bytes.
const RUN_BYTES: u64 = 4 << 20;

/// A new file that is written from start to end.
pub(crate) struct EarlyWriteback {
    file: File,
    written: u64,
    /// How many bytes the disk has been asked to take.
    started: u64,
}

impl EarlyWriteback {
    pub fn new(file: File) -> Self {
        Self { file, written: 0, started: 0 }
    }

    pub fn into_file(self) -> File {
        self.file
    }
}

impl Write for EarlyWriteback {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.file.write(bytes)?;
        self.written += count as u64;
        let waiting = (self.written - self.started) / RUN_BYTES * RUN_BYTES;
        if waiting > 0 {
            // On dirty pages, this advice starts their writing and does not wait. Any failure is
            // reported by the sync.
            #[cfg(target_os = "linux")]
            let _ = rustix::fs::fadvise(
                &self.file,
                self.started,
                waiting.try_into().ok(),
                rustix::fs::Advice::DontNeed,
            );
            self.started += waiting;
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
