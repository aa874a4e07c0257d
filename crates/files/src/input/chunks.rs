//! Cutting a stream of text into chunks of whole rows, for workers to parse.

use std::io::Read;

use memchr::{memchr_iter, memrchr2};
use thence_error::{Error, ErrorKind, Position, Result};

use super::source::read_error;
use crate::limits::ROW_BYTES;

pub(super) struct TextChunk {
    pub bytes: Vec<u8>,
    pub first_line: u64,
}

/// The byte that ends each line of this text: a line feed, unless it has only carriage returns.
pub(super) fn newline_of(head: &[u8]) -> u8 {
    let count = |byte| memchr_iter(byte, head).count();
    if count(b'\r') > 2 * count(b'\n') { b'\r' } else { b'\n' }
}

pub(super) fn is_line_end(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

/// The length of the whole lines at the start of `bytes`.
pub(super) fn whole_lines(bytes: &[u8]) -> usize {
    memrchr2(b'\n', b'\r', bytes).map_or(0, |end| end + 1)
}

pub(super) fn row_too_long(line: u64) -> Error {
    Error::new(ErrorKind::Limit, format!("a row is longer than {} MB", ROW_BYTES >> 20))
        .at(Position::Line(line))
        .help("look for a quote that is never closed, or for missing line ends")
}

/// Cuts a stream into chunks of about `target` bytes. `whole_rows` gives the length of the whole
/// rows at the start of a text.
pub(super) fn chunks(
    mut stream: Box<dyn Read>,
    target: usize,
    mut line: u64,
    newline: u8,
    whole_rows: impl Fn(&[u8]) -> usize,
) -> impl Iterator<Item = Result<TextChunk>> {
    let mut carried = Some(Vec::new());
    std::iter::from_fn(move || {
        let mut bytes = carried.take()?;
        loop {
            // Doubling keeps the search for a long row's end linear.
            let wanted = target.max(bytes.len()).min(ROW_BYTES + 1 - bytes.len().min(ROW_BYTES));
            bytes.reserve_exact(wanted);
            match stream.by_ref().take(wanted as u64).read_to_end(&mut bytes) {
                Err(cause) => return Some(Err(read_error(cause))),
                Ok(count) if count < wanted => break,
                Ok(_) => {}
            }
            match whole_rows(&bytes) {
                0 if bytes.len() > ROW_BYTES => return Some(Err(row_too_long(line))),
                0 => {}
                length => {
                    carried = Some(bytes.split_off(length));
                    break;
                }
            }
        }
        let first_line = line;
        line += memchr_iter(newline, &bytes).count() as u64;
        (!bytes.is_empty()).then_some(Ok(TextChunk { bytes, first_line }))
    })
}
