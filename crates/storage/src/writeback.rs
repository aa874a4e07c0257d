//! Sends a new file to the disk while it is being made, so that the sync at its end has little to
//! wait for.
//!
//! A file takes one writer at a time, and copying into the page cache costs that writer as much as
//! a fifth of a join. So a thread of its own writes past the cache, which takes almost no processor
//! time. A slow disk gains nothing from that, and the file's next reader would lose, so there the
//! thread goes back to the cache.

use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// The disk is given this many bytes at a time.
const RUN_BYTES: usize = 1 << 20;
/// How many full runs may wait for the disk.
const WAITING_RUNS: usize = 2;
/// Writes past the cache must start at a multiple of the disk's block size, in memory and on disk.
const ALIGNMENT: usize = 4 << 10;
/// A disk is slow once it has fallen behind a gigabyte a second by this much.
const MAX_LAG: Duration = Duration::from_millis(30);

/// A new file that is written from start to end.
pub(crate) struct Writeback {
    run: Run,
    /// `None` after an error.
    writer: Option<Writer>,
}

enum Writer {
    /// No run has been filled. Most files are this small, and need no thread.
    Idle(File),
    Started {
        full: SyncSender<Run>,
        spare: Receiver<Run>,
        thread: JoinHandle<io::Result<File>>,
    },
}

impl Writeback {
    pub fn new(file: File) -> Self {
        Self { run: Run::new(), writer: Some(Writer::Idle(file)) }
    }

    /// Writes the last bytes, and returns the file, which has not been synced.
    pub fn finish(mut self) -> io::Result<File> {
        let mut file = self.writer.take().ok_or_else(failed_before)?.stop()?;
        file.write_all(self.run.bytes())?;
        Ok(file)
    }

    fn send_run(&mut self) -> io::Result<()> {
        let writer = self.writer.take().ok_or_else(failed_before)?.start()?;
        if let Writer::Started { full, spare, .. } = &writer {
            let next = spare.try_recv().unwrap_or_else(|_| Run::new());
            if full.send(std::mem::replace(&mut self.run, next)).is_err() {
                // The thread ends early only on an error.
                return writer.stop().map(drop);
            }
        }
        self.writer = Some(writer);
        Ok(())
    }
}

fn failed_before() -> io::Error {
    io::Error::other("an earlier write has failed")
}

impl Write for Writeback {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.run.bytes().len() == RUN_BYTES {
            self.send_run()?;
        }
        Ok(self.run.append(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Writeback {
    /// Closes the file, as Windows cannot remove it until then.
    fn drop(&mut self) {
        _ = self.writer.take().map(Writer::stop);
    }
}

impl Writer {
    fn start(self) -> io::Result<Self> {
        let Self::Idle(file) = self else { return Ok(self) };
        let (full, runs) = sync_channel::<Run>(WAITING_RUNS);
        let (written, spare) = channel();
        let thread = thread::Builder::new().name("writeback".into()).spawn(move || {
            let mut disk = Disk::new(file);
            for mut run in runs {
                disk.write_all(run.bytes())?;
                run.clear();
                _ = written.send(run);
            }
            disk.use_cache().map(|()| disk.file)
        })?;
        Ok(Self::Started { full, spare, thread })
    }

    /// Waits until every full run has been written.
    fn stop(self) -> io::Result<File> {
        match self {
            Self::Idle(file) => Ok(file),
            Self::Started { full, thread, .. } => {
                drop(full);
                thread.join().unwrap_or_else(|_| Err(failed_before()))
            }
        }
    }
}

/// Up to [`RUN_BYTES`] bytes, at an aligned address.
struct Run {
    buffer: Vec<u8>,
    padding: usize,
}

impl Run {
    fn new() -> Self {
        let mut buffer = Vec::<u8>::with_capacity(ALIGNMENT + RUN_BYTES);
        let padding = buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        buffer.resize(padding, 0);
        Self { buffer, padding }
    }

    fn bytes(&self) -> &[u8] {
        &self.buffer[self.padding..]
    }

    /// Appends as many of `bytes` as fit, and returns their count.
    fn append(&mut self, bytes: &[u8]) -> usize {
        let count = bytes.len().min(RUN_BYTES - self.bytes().len());
        self.buffer.extend_from_slice(&bytes[..count]);
        count
    }

    fn clear(&mut self) {
        self.buffer.truncate(self.padding);
    }
}

/// Writes past the page cache, for as long as the disk allows that and keeps up.
struct Disk {
    file: File,
    written: u64,
    /// How long the writes have taken, while they go past the cache.
    direct_time: Option<Duration>,
}

impl Disk {
    fn new(file: File) -> Self {
        let direct_time = cache::bypass(&file, true).is_ok().then_some(Duration::ZERO);
        Self { file, written: 0, direct_time }
    }

    fn use_cache(&mut self) -> io::Result<()> {
        self.direct_time.take().map_or(Ok(()), |_| cache::bypass(&self.file, false))
    }
}

impl Write for Disk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.direct_time.is_some_and(|time| time > Duration::from_nanos(self.written) + MAX_LAG)
        {
            self.use_cache()?;
        }
        let start = Instant::now();
        let count = match self.file.write(bytes) {
            // The disk has larger blocks, or a limit on the file's size falls within one.
            Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => {
                self.use_cache().and_then(|()| self.file.write(bytes))
            }
            outcome => outcome,
        }?;
        match &mut self.direct_time {
            Some(time) => *time += start.elapsed(),
            None => cache::start_writing(&self.file, self.written, count as u64),
        }
        self.written += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(target_os = "linux")]
mod cache {
    use std::fs::File;

    use rustix::fs::{Advice, OFlags, fadvise, fcntl_setfl};

    pub fn bypass(file: &File, is_direct: bool) -> std::io::Result<()> {
        Ok(fcntl_setfl(file, if is_direct { OFlags::DIRECT } else { OFlags::empty() })?)
    }

    /// On dirty pages, this advice starts their writing and does not wait. Any failure is reported
    /// by the sync.
    pub fn start_writing(file: &File, offset: u64, length: u64) {
        if let Ok(length) = length.try_into() {
            _ = fadvise(file, offset, Some(length), Advice::DontNeed);
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod cache {
    use std::fs::File;

    pub fn bypass(_file: &File, _is_direct: bool) -> std::io::Result<()> {
        Err(std::io::ErrorKind::Unsupported.into())
    }

    pub fn start_writing(_file: &File, _offset: u64, _length: u64) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counting(length: usize) -> Vec<u8> {
        (0..length).map(|index| (index % 251) as u8).collect()
    }

    #[test]
    fn every_byte_arrives_in_order() {
        for length in [0, 1, RUN_BYTES - 1, RUN_BYTES, RUN_BYTES + 1, 7 * RUN_BYTES + 4_097] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let bytes = counting(length);
            let mut writeback = Writeback::new(file.reopen().unwrap());
            bytes.chunks(700_001).for_each(|piece| writeback.write_all(piece).unwrap());
            writeback.finish().unwrap();
            assert!(std::fs::read(file.path()).unwrap() == bytes, "{length} bytes");
        }
    }

    #[test]
    fn a_slow_disk_or_an_unaligned_write_goes_through_the_cache() {
        for (lag, length) in [(MAX_LAG * 2, RUN_BYTES), (Duration::ZERO, 1_001)] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let mut run = Run::new();
            run.append(&counting(length));
            let mut disk = Disk::new(file.reopen().unwrap());
            disk.direct_time = disk.direct_time.map(|_| lag);
            disk.write_all(run.bytes()).unwrap();
            assert!(lag.is_zero() || disk.direct_time.is_none());
            assert!(std::fs::read(file.path()).unwrap() == run.bytes());
        }
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_full_disk_is_reported_and_nothing_is_accepted_afterwards() {
        let full = || Writeback::new(File::options().write(true).open("/dev/full").unwrap());
        let mut writeback = full();
        let error = writeback.write_all(&vec![0; 9 * RUN_BYTES]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        assert!(writeback.finish().is_err());

        let mut writeback = full();
        writeback.write_all(&vec![0; RUN_BYTES + 1]).unwrap();
        assert_eq!(writeback.finish().unwrap_err().kind(), io::ErrorKind::StorageFull);
    }
}
