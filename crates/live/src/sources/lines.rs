//! Cutting a file's text into runs of whole rows, starting from a saved offset.

use std::io::{Read, Take};

use thence_error::{Error, ErrorKind, Position, Result, message};
use thence_files::input::{Content, Growing, Member};

use super::decoder::{DecodedChunk, SourceDecoder};
use crate::identity::{Fingerprint, Handle, TAIL_BYTES, raced, start_again};

/// How far a text has been read.
#[derive(Clone, Copy, Default)]
pub struct Offset {
    pub fingerprint: Fingerprint,
    /// The number of the next line.
    pub line: u64,
}

/// A run of whole rows, and the offset just after them.
pub struct WholeLines {
    pub bytes: Vec<u8>,
    pub first_line: u64,
    pub end: Offset,
}

impl SourceDecoder {
    pub fn read_lines(
        &self,
        text: Member<'_>,
        bytes: Vec<u8>,
        first_line: u64,
    ) -> Result<DecodedChunk> {
        let same = |position: Position| position;
        let part = text.part(bytes, first_line).map_err(|error| self.explain(error, &same))?;
        self.read(text.table, part, &same)
    }
}

/// An iterator over a file's [`WholeLines`]. It reads no further than the length in its
/// handle's stamp.
pub struct Cutter<'c> {
    handle: &'c Handle,
    text: Member<'c>,
    stream: Take<Box<dyn Read>>,
    target_bytes: usize,
    takes_last_line: bool,
    is_over: bool,
    pub offset: Offset,
    /// The bytes just before the offset.
    pub tail: Vec<u8>,
    /// The bytes after the offset that are not yet a whole row.
    pub rest: Vec<u8>,
}

fn is_line_end(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

impl<'c> Cutter<'c> {
    /// With `takes_last_line`, a last line that has no end is taken as whole.
    pub fn new(
        handle: &'c Handle,
        text: Member<'c>,
        mut offset: Offset,
        target_bytes: usize,
        takes_last_line: bool,
    ) -> Result<Self> {
        let is_new = offset.fingerprint.length == 0;
        let (header_bytes, first_line) = text.start().expect("it is text");
        let tail_bytes = offset.fingerprint.length.min(TAIL_BYTES as u64);
        let start = offset.fingerprint.length - tail_bytes;
        let end = if handle.can_grow() { handle.stamp.length } else { u64::MAX };
        let mut stream = handle.content.stream(start)?.take(end.saturating_sub(start));
        let mut tail = Vec::new();
        let wanted = if is_new { header_bytes as u64 } else { tail_bytes };
        stream.by_ref().take(wanted).read_to_end(&mut tail).map_err(Content::error)?;
        if (tail.len() as u64) < wanted && handle.can_grow() {
            return Err(raced());
        }
        if is_new {
            offset.fingerprint.extend(&tail);
            offset.line = first_line;
        }
        let rest = Vec::new();
        Ok(Self {
            handle,
            text,
            stream,
            target_bytes,
            takes_last_line,
            is_over: false,
            offset,
            tail,
            rest,
        })
    }

    /// Fails if the file was cut or rewritten while the last bytes were being read.
    fn check_intact(&self) -> Result<()> {
        if !self.handle.can_grow() {
            return Ok(());
        }
        let start = self.offset.fingerprint.length - self.tail.len() as u64;
        let is_short = self.is_over && self.stream.limit() > 0;
        let is_intact = !is_short && self.handle.content.read(start, self.tail.len())? == self.tail;
        if is_intact { Ok(()) } else { Err(raced()) }
    }

    fn check_line_start(&self) -> Result<()> {
        let was_unended = self.tail.last().is_some_and(|byte| !is_line_end(byte));
        let is_continued = self.rest.first().is_some_and(|byte| !is_line_end(byte));
        if !was_unended || !is_continued || self.tail == "\u{feff}".as_bytes() {
            return Ok(());
        }
        let message = "this line had no end when it was taken as a whole row, and has since grown";
        Err(Error::new(ErrorKind::Usage, message).at(Position::Line(self.offset.line)).help(
            message!(
                "to keep the row as it was taken, remove what was added to the line; or {}",
                start_again()
            ),
        ))
    }

    fn cut(&mut self) -> Result<Option<WholeLines>> {
        while !self.is_over {
            // Doubling keeps the search for a long row's end linear.
            let wanted = self.target_bytes.max(self.rest.len()) as u64;
            self.rest.reserve_exact(wanted.min(self.stream.limit()) as usize);
            let read = self.stream.by_ref().take(wanted).read_to_end(&mut self.rest);
            self.is_over = (read.map_err(Content::error)? as u64) < wanted;
            self.check_intact()?;
            self.check_line_start()?;
            let length = match self.is_over && self.takes_last_line {
                true => self.rest.len(),
                false => self.text.whole_rows(&self.rest),
            };
            if length == 0 {
                Growing::check_length(&self.rest, self.offset.line)?;
                continue;
            }
            let rest = self.rest.split_off(length);
            let bytes = std::mem::replace(&mut self.rest, rest);
            let first_line = self.offset.line;
            self.offset.fingerprint.extend(&bytes);
            self.offset.line += self.text.lines(&bytes);
            self.tail.extend(&bytes[length.saturating_sub(TAIL_BYTES)..]);
            self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
            return Ok(Some(WholeLines { bytes, first_line, end: self.offset }));
        }
        Ok(None)
    }
}

impl Iterator for Cutter<'_> {
    type Item = Result<WholeLines>;

    fn next(&mut self) -> Option<Result<WholeLines>> {
        let lines = self.cut().map_err(|error| error.in_file(&self.handle.located.label()));
        self.is_over |= lines.is_err();
        lines.transpose()
    }
}
