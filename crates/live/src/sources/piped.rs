//! The source for text that arrives on a pipe. Only whole rows are taken.

use std::sync::Arc;

use thence_error::{Result, lock};
use thence_files::input::{Growing, Located};
use thence_runtime::Pool;

use super::decoder::SourceDecoder;
use super::heads::{Heads, pipe_path};
use super::inlet::{Bookmark, Outlet, PullMode};
use super::lines::Offset;
use super::pipe::PipeReader;
use super::{Waker, inlet};
use crate::identity::{Fingerprint, changed, first_format_marks};
use crate::operators::Lane;
use crate::state::{CheckpointVersion, Restoring, Saving};

impl Bookmark for Offset {
    type Step = Self;

    fn advance(&mut self, step: Self) {
        *self = step;
    }

    fn save(&self, saving: &mut Saving) {
        let Fingerprint { length, head, sum } = self.fingerprint;
        saving.numbers([length as i64, head.into(), sum.map_or(-1, i64::from), self.line as i64]);
    }

    fn restore(restoring: &mut Restoring) -> Result<Self> {
        if restoring.version == CheckpointVersion::First {
            let record = first_format_marks(restoring)?.pop().unwrap_or_default().1;
            return Ok(Self { fingerprint: record.fingerprint, line: record.next_line });
        }
        let [length, head, sum, line] = restoring.numbers()?;
        let fingerprint =
            Fingerprint { length: length as u64, head: head as u32, sum: sum.try_into().ok() };
        Ok(Self { fingerprint, line: line as u64 })
    }
}

struct Piped {
    decoder: SourceDecoder,
    pool: Arc<Pool>,
    located: Located,
    reader: PipeReader,
    is_open: bool,
    growing: Option<Growing>,
    offset: Offset,
    /// The bytes after the offset.
    rest: Vec<u8>,
}

impl Piped {
    fn fill(&mut self) -> Result<()> {
        self.is_open = self.reader.read(self.decoder.part_size().text_bytes, &mut self.rest)?;
        Ok(())
    }

    fn pass(&mut self, count: usize) -> Vec<u8> {
        let rest = self.rest.split_off(count);
        let passed = std::mem::replace(&mut self.rest, rest);
        self.offset.fingerprint.extend(&passed);
        passed
    }

    /// Opens the pipe's text for parsing, using its first `length` bytes as the sample.
    fn open(&self, length: usize) -> Result<Growing> {
        let head = self.rest[..length].to_vec();
        Growing::open(&self.located, head, &self.decoder.options(), &self.pool)?
            .ok_or_else(|| changed(&self.located.label()))
    }

    /// Skips the bytes that an earlier run read, if the pipe begins as it did then. Returns whether
    /// it does.
    fn resume(&mut self, before: Offset) -> Result<bool> {
        while self.is_open && self.rest.len() < before.fingerprint.head_length() {
            self.fill()?;
        }
        if !before.fingerprint.fits_head(&self.rest) {
            return Ok(false);
        }
        let whole = Growing::head_length(&self.rest);
        self.growing = Some(self.open(if whole > 0 { whole } else { self.rest.len() })?);
        loop {
            let left = before.fingerprint.length - self.offset.fingerprint.length;
            self.pass(left.min(self.rest.len() as u64) as usize);
            if self.offset.fingerprint.length == before.fingerprint.length || !self.is_open {
                break;
            }
            self.fill()?;
        }
        self.offset.line = before.line;
        match before.fingerprint.admits(&self.offset.fingerprint) {
            true => Ok(true),
            false => Err(changed(&self.located.label())),
        }
    }

    /// Sends the whole rows in the buffer, or all of the buffer once the pipe is closed.
    fn give(&mut self, outlet: &Outlet<Offset>) -> Result<()> {
        let growing = match self.growing.take() {
            Some(growing) => growing,
            None => {
                let length =
                    if self.is_open { Growing::head_length(&self.rest) } else { self.rest.len() };
                if self.rest[..length].trim_ascii().is_empty() {
                    return Growing::check_length(&self.rest, 1);
                }
                let growing = self.open(length)?;
                self.pass(growing.start.0);
                self.offset.line = growing.start.1;
                growing
            }
        };
        let line = self.offset.line;
        let length = if self.is_open { growing.whole_rows(&self.rest) } else { self.rest.len() };
        if length == 0 {
            Growing::check_length(&self.rest, line)
                .map_err(|error| error.in_file(&self.located.label()))?;
        } else {
            let bytes = self.pass(length);
            self.offset.line += growing.member().lines(&bytes);
            outlet.send(self.decoder.read_lines(growing.member(), bytes, line)?, self.offset)?;
        }
        self.growing = Some(growing);
        Ok(())
    }
}

pub fn piped(decoder: SourceDecoder, heads: &Heads, pool: Arc<Pool>, waker: &Waker) -> Lane {
    let path = pipe_path(&decoder.file.request.path).unwrap_or("-").to_owned();
    let reader = lock(&heads.pipes)[&path].add_reader();
    let notify = heads.notify.clone();
    inlet::lane(waker, PullMode::NonBlocking, move |before: Offset, outlet| {
        let mut piped = Piped {
            decoder,
            pool,
            located: Located::alone(&path),
            reader,
            is_open: true,
            growing: None,
            offset: Offset::default(),
            rest: Vec::new(),
        };
        piped.fill()?;
        // A pipe that begins as before is being played again, and any other goes on from there.
        if before.fingerprint.length > 0 && !piped.resume(before)? && !piped.rest.is_empty() {
            notify(
                format!(
                    "{} does not begin as it did before the checkpoint, so all its rows are new",
                    piped.located.label()
                )
                .into(),
            );
        }
        while piped.is_open {
            piped.give(&outlet)?;
            piped.fill()?;
        }
        piped.give(&outlet)
    })
}
