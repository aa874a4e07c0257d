//! Reading one file from the position in its ledger record, and sending the updated record along
//! with the rows.
//!
//! Text resumes at a byte offset. Any other file is read from its start, skipping the rows already
//! taken.

use thence_error::Result;
use thence_files::input::{Growing, Member, Slice};
use thence_runtime::Pool;

use super::decoder::{DecodedChunk, SourceDecoder};
use super::heads::{SAMPLE_BYTES, SETTLED, complete};
use super::inlet::{Bookmark, Outlet};
use super::lines::{Cutter, Offset, WholeLines};
use super::replay::Replay;
use crate::chunk::Chunk;
use crate::identity::{Changes, FileId, Handle, Ledger, Record, changed, raced};
use crate::state::{Restoring, Saving};

/// How much of a text's start is kept, to tell its encoding and to recognize copies of it.
pub const KEPT_HEAD_BYTES: usize = 64 << 10;

impl Bookmark for Ledger {
    type Step = Changes;

    fn advance(&mut self, step: Changes) {
        self.apply(step);
    }

    fn save(&self, saving: &mut Saving) {
        Self::save(self, saving);
    }

    fn restore(restoring: &mut Restoring) -> Result<Self> {
        Self::restore(restoring)
    }
}

/// How far one read of a file got.
#[derive(Clone, Copy, PartialEq)]
pub enum ReadOutcome {
    Drained,
    /// Everything was read except a last line that has no line end.
    MidLine,
    /// The file is not plain text, and is still being written.
    Incomplete,
}

/// The options for one read of a file.
#[derive(Clone, Copy)]
pub struct FileReadOptions<'t> {
    /// The file as the query was planned with it, if it has not changed since.
    pub planned: Option<Member<'t>>,
    /// Whether a file that is not plain text may be half written.
    pub awaits_completion: bool,
    pub takes_last_line: bool,
}

/// The numbers of rows of one file that have been decoded, and rejected.
#[derive(Default)]
struct DecodedCounts {
    rows: u64,
    rejected: u64,
}

/// Reads a source's files, and sends their rows to the job with the changes to the ledger.
pub struct FileReader<'r> {
    decoder: &'r SourceDecoder,
    pool: &'r Pool,
    outlet: Outlet<Ledger>,
    /// The reader's copy of the ledger. It is ahead of the job's copy, which receives each change
    /// together with its rows.
    pub ledger: Ledger,
    /// See [`Ledger::counted`].
    replay: Option<Replay>,
}

impl<'r> FileReader<'r> {
    pub fn new(
        decoder: &'r SourceDecoder,
        pool: &'r Pool,
        outlet: Outlet<Ledger>,
        mut ledger: Ledger,
    ) -> Self {
        let name = &decoder.file.request.path;
        let replay = ledger.counted.take().map(|taken| Replay::new(name, taken, None));
        Self { decoder, pool, outlet, ledger, replay }
    }

    fn send(&mut self, decoded: DecodedChunk) -> Result<()> {
        let new = match &mut self.replay {
            Some(replay) => replay.pass(decoded)?,
            None => Some(decoded),
        };
        new.map_or(Ok(()), |new| self.outlet.send(new, self.ledger.changes()))
    }

    /// Sends any ledger changes that have not been sent with rows.
    pub fn flush(&mut self) -> Result<()> {
        match self.ledger.has_changes() {
            true => self.send(DecodedChunk::of(Chunk::new(Vec::new(), 0))),
            false => Ok(()),
        }
    }

    /// Fails if the files had fewer rows than [`Ledger::counted`]. Call it once every file has been
    /// read to its end.
    pub fn check_caught_up(&self) -> Result<()> {
        self.replay.as_ref().map_or(Ok(()), Replay::finish)
    }

    pub fn read(
        &mut self,
        id: FileId,
        handle: &mut Handle,
        options: FileReadOptions<'_>,
    ) -> Result<ReadOutcome> {
        let record = handle.verify(&self.ledger.records()[&id])?.ok_or_else(raced)?;
        self.ledger.set(id, record.clone());
        if handle.stamp.length == 0 || (record.is_drained && !handle.head.is_empty()) {
            return Ok(ReadOutcome::Drained);
        }
        let is_packed = handle.content.is_compressed();
        if is_packed && options.awaits_completion && !handle.stamp.is_older_than(SETTLED) {
            return Ok(ReadOutcome::Incomplete);
        }
        let label = handle.located.label();
        if handle.head.len() < KEPT_HEAD_BYTES {
            let head = handle.content.read(0, KEPT_HEAD_BYTES);
            handle.head = head.map_err(|error| error.in_file(&label))?;
        }
        if record.is_drained {
            return Ok(ReadOutcome::Drained);
        }
        let is_text = handle.text.is_some()
            || Growing::can_read(&handle.located, &handle.head, &self.decoder.file.request.options);
        if !is_text {
            return self.read_whole(id, handle, options);
        }
        let takes_last_line = options.takes_last_line || !handle.can_grow();
        // A batch converts all of a text that is not UTF-8, and so cannot take it in pieces.
        let is_utf8 = || {
            let error = std::str::from_utf8(&handle.head).err();
            self.decoder.file.request.options.encoding.is_none()
                && error.is_none_or(|error| error.error_len().is_none())
        };
        if let Some(text) = options.planned.filter(|text| text.start().is_some() && is_utf8()) {
            return self.read_text(id, handle, text, takes_last_line);
        }
        let growing = match handle.text.take() {
            Some(growing) => growing,
            None => match self.open_text(handle, takes_last_line)? {
                Some(growing) => growing,
                None if handle.head.trim_ascii().is_empty() => return Ok(ReadOutcome::Drained),
                None => return Ok(ReadOutcome::MidLine),
            },
        };
        let progress = self.read_text(id, handle, growing.member(), takes_last_line);
        handle.text = Some(growing);
        progress
    }

    /// Opens a file as text from its first lines. Returns `None` if it has no whole line yet.
    fn open_text(&self, handle: &Handle, takes_last_line: bool) -> Result<Option<Growing>> {
        let label = handle.located.label();
        let mut head =
            handle.content.read(0, SAMPLE_BYTES).map_err(|error| error.in_file(&label))?;
        if handle.can_grow() {
            head.truncate(handle.stamp.length as usize);
        }
        if head.len() == SAMPLE_BYTES || !takes_last_line {
            head.truncate(Growing::head_length(&head));
        }
        if head.is_empty() && handle.stamp.length > SAMPLE_BYTES as u64 {
            head = handle.content.read(0, thence_files::limits::ROW_BYTES + 1)?;
            let whole = Growing::head_length(&head);
            Growing::check_length(&head[whole..], 1).map_err(|error| error.in_file(&label))?;
            head.truncate(if whole == 0 && takes_last_line { head.len() } else { whole });
        }
        if head.trim_ascii().is_empty() {
            return Ok(None);
        }
        let growing = Growing::open(&handle.located, head, &self.decoder.options(), self.pool)?;
        growing.map(Some).ok_or_else(raced)
    }

    /// Adds a chunk to `tally`, and sends the rows that were not taken before, with the updated
    /// record.
    fn take(
        &mut self,
        id: FileId,
        tally: &mut DecodedCounts,
        decoded: DecodedChunk,
        end: Offset,
    ) -> Result<()> {
        let before = &self.ledger.records()[&id];
        let is_behind = tally.rows < before.rows || tally.rejected < before.rejected;
        let old = before.rows.saturating_sub(tally.rows).min(decoded.chunk.rows as u64) as usize;
        tally.rows += decoded.chunk.rows as u64;
        if !decoded.rejected.is_empty() {
            tally.rejected += decoded.rejected.batch()?.num_rows() as u64;
        }
        if tally.rows < before.rows {
            return Ok(());
        }
        let mut new = decoded;
        if is_behind {
            new.chunk = new.chunk.slice(old..new.chunk.rows)?;
            if tally.rejected <= before.rejected {
                new.rejected = Default::default();
            }
        }
        let record = Record {
            fingerprint: end.fingerprint,
            next_line: end.line,
            rows: tally.rows,
            rejected: tally.rejected.max(before.rejected),
            ..before.clone()
        };
        self.ledger.set(id, record);
        self.send(new)
    }

    fn finish(
        &mut self,
        id: FileId,
        tally: &DecodedCounts,
        end: Offset,
        progress: ReadOutcome,
    ) -> Result<ReadOutcome> {
        let before = &self.ledger.records()[&id];
        if tally.rows < before.rows {
            return Err(changed(&before.path.to_string_lossy()));
        }
        let fingerprint = end.fingerprint;
        let next_line = end.line;
        let is_drained = progress == ReadOutcome::Drained;
        self.ledger.set(id, Record { fingerprint, next_line, is_drained, ..before.clone() });
        Ok(progress)
    }

    fn read_text(
        &mut self,
        id: FileId,
        handle: &mut Handle,
        text: Member<'_>,
        takes_last_line: bool,
    ) -> Result<ReadOutcome> {
        let record = &self.ledger.records()[&id];
        let offset = Offset { fingerprint: record.fingerprint, line: record.next_line };
        let mut tally = match offset.fingerprint.length {
            0 => DecodedCounts::default(),
            _ => DecodedCounts { rows: record.rows, rejected: record.rejected },
        };
        let decoder = self.decoder;
        let pool = self.pool;
        let target_bytes = decoder.part_size().text_bytes;
        let mut cutter = Cutter::new(handle, text, offset, target_bytes, takes_last_line)
            .map_err(|error| error.in_file(&handle.located.label()))?;
        let decode = |WholeLines { bytes, first_line, end }| {
            decoder.read_lines(text, bytes, first_line).map(|decoded| (decoded, end))
        };
        pool.for_each(&mut cutter, decode, |(decoded, end)| {
            self.take(id, &mut tally, decoded, end)
        })?;
        let end = cutter.offset;
        let is_drained = cutter.rest.trim_ascii().is_empty();
        let tail = std::mem::take(&mut cutter.tail);
        drop(cutter);
        handle.tail = Some((end.fingerprint.length, tail));
        let progress = if is_drained { ReadOutcome::Drained } else { ReadOutcome::MidLine };
        self.finish(id, &tally, end, progress)
    }

    fn read_whole(
        &mut self,
        id: FileId,
        handle: &Handle,
        options: FileReadOptions<'_>,
    ) -> Result<ReadOutcome> {
        let decoder = self.decoder;
        let pool = self.pool;
        let opened;
        let member = match options.planned {
            Some(member) => member,
            None => {
                let is_settled = !options.awaits_completion || handle.stamp.is_older_than(SETTLED);
                let table = handle.content.table(&handle.located, &decoder.options(), pool);
                let Some(table) = complete(table, is_settled, &handle.head)? else {
                    return Ok(ReadOutcome::Incomplete);
                };
                opened = table;
                opened.members().next().expect("it is one file")
            }
        };
        let end = Offset { fingerprint: handle.fingerprint_of_all()?, line: 0 };
        let columns: Vec<usize> =
            decoder.column_indices(member.table).into_iter().flatten().collect();
        let decode = |slice: Slice<'_>| decoder.read(member.table, slice.load()?, &|at| at);
        let mut tally = DecodedCounts::default();
        let slices = member.scan(&columns, decoder.part_size())?;
        pool.for_each(slices, decode, |decoded| self.take(id, &mut tally, decoded, end))?;
        self.finish(id, &tally, end, ReadOutcome::Drained)
    }
}
