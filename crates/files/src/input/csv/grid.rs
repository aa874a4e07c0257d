//! Where the cells and rows of delimited text lie.
//!
//! A quote opens a cell only at its start, after any spaces. Inside, `""` is one quote, and
//! separators and line ends are text. Any other quote is an ordinary character. A row ends at a
//! line feed, a carriage return, or both.

use std::borrow::Cow;
use std::ops::Range;

use memchr::{memchr, memchr2};
use wide::u8x16;

use crate::input::chunks::whole_lines;

#[derive(Clone, Copy)]
pub(super) struct GridRow {
    /// The byte offset at which the row's text begins.
    pub start: u32,
    /// The index of the row's first cell in [`Grid::ends`].
    first: u32,
    pub cells: u32,
}

/// The offsets of the rows and cells in a piece of delimited text.
#[derive(Default)]
pub(super) struct Grid {
    /// The rows in order. Empty lines have no row.
    pub rows: Vec<GridRow>,
    /// Where each cell ends. The next one begins a byte later.
    ends: Vec<u32>,
    pub has_quotes: bool,
    /// The offset of a quote that swallows lines and is not properly closed. The rows stop before
    /// it.
    pub runaway_quote: Option<usize>,
}

impl Grid {
    pub fn new(text: &[u8], separator: u8) -> Self {
        let mut grid = Self::default();
        grid.ends.reserve(text.len() / 6);
        grid.rows.reserve(text.len() / 24);
        let mut start = 0;
        let mut first = 0;
        let mut block = 0;
        'blocks: while block < text.len() {
            let mut marks = special_bytes(&text[block..], separator);
            while marks != 0 {
                let at = block + marks.trailing_zeros() as usize;
                marks &= marks - 1;
                if text[at] == separator {
                    grid.ends.push(at as u32);
                } else if text[at] != b'"' {
                    grid.end_row(start, at, &mut first);
                    start = at + 1;
                } else {
                    grid.has_quotes = true;
                    if opens_cell(text, at, separator) {
                        let close = closing_quote(text, at);
                        let Some(close) = close.filter(|&c| !runs_away(text, at, c, separator))
                        else {
                            grid.runaway_quote = Some(at);
                            return grid;
                        };
                        if close - block >= 63 {
                            block = close + 1;
                            continue 'blocks;
                        }
                        marks &= u64::MAX << (close - block + 1);
                    }
                }
            }
            block += 64;
        }
        grid.end_row(start, text.len(), &mut first);
        grid
    }

    #[inline]
    fn end_row(&mut self, start: usize, end: usize, first: &mut u32) {
        if end > start {
            self.ends.push(end as u32);
            let next = self.ends.len() as u32;
            self.rows.push(GridRow { start: start as u32, first: *first, cells: next - *first });
            *first = next;
        }
    }

    #[inline]
    pub fn end(&self, row: GridRow, cell: usize) -> u32 {
        self.ends[row.first as usize + cell]
    }

    /// Where one of a row's cells lies, with any quotes.
    #[inline(always)]
    pub fn span(&self, row: GridRow, cell: usize) -> Range<usize> {
        let start = if cell == 0 { row.start } else { self.end(row, cell - 1) + 1 };
        start as usize..self.end(row, cell) as usize
    }

    /// The [span](Self::span) of one cell in each row, which all have it.
    #[inline(always)]
    pub fn spans(&self, cell: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
        let ends = &self.ends[..];
        self.rows.iter().map(move |row| {
            let index = row.first as usize + cell;
            let start = if cell == 0 { row.start } else { ends[index - 1] + 1 };
            start as usize..ends[index] as usize
        })
    }

    /// A cell's value, without its quotes. It is empty past the row's end.
    #[inline]
    pub fn cell<'a>(&self, text: &'a str, row: GridRow, cell: usize) -> Cow<'a, str> {
        if cell >= row.cells as usize {
            return Cow::Borrowed("");
        }
        let raw = &text[self.span(row, cell)];
        if self.has_quotes { unquote(raw) } else { Cow::Borrowed(raw) }
    }
}

/// The length of the whole rows at the start of `text`.
pub fn whole_rows(text: &[u8], separator: u8) -> usize {
    let mut length = 0;
    let mut from = 0;
    let mut outside = from;
    loop {
        let quote = memchr(b'"', &text[from..]).map(|at| from + at);
        if let Some(stray) = quote.filter(|&at| !opens_cell(text, at, separator)) {
            from = stray + 1;
            continue;
        }
        match whole_lines(&text[outside..quote.unwrap_or(text.len())]) {
            0 => {}
            lines => length = outside + lines,
        }
        match quote.and_then(|open| closing_quote(text, open)) {
            Some(close) => (from, outside) = (close + 1, close + 1),
            None => return length,
        }
    }
}

/// A bit for each separator, line end and quote among the first 64 bytes.
#[inline]
fn special_bytes(text: &[u8], separator: u8) -> u64 {
    let block = text.first_chunk::<64>().copied().unwrap_or_else(|| {
        let mut padded = [b'x'; 64];
        padded[..text.len()].copy_from_slice(text);
        padded
    });
    let lanes = block.as_chunks::<16>().0.iter().enumerate();
    lanes.fold(0, |marks, (lane, &bytes)| {
        let is = |byte| u8x16::from(bytes).simd_eq(u8x16::splat(byte));
        let found = is(separator) | is(b'\n') | is(b'\r') | is(b'"');
        marks | u64::from(found.to_bitmask()) << (16 * lane)
    })
}

fn ends_cell(byte: u8, separator: u8) -> bool {
    byte == separator || byte == b'\n' || byte == b'\r'
}

#[inline]
fn opens_cell(text: &[u8], quote: usize, separator: u8) -> bool {
    let before = text[..quote].iter().rfind(|&&byte| byte != b' ' || byte == separator);
    before.is_none_or(|&byte| ends_cell(byte, separator))
}

#[inline]
fn closing_quote(text: &[u8], open: usize) -> Option<usize> {
    let mut from = open + 1;
    loop {
        let quote = from + memchr(b'"', &text[from..])?;
        if text.get(quote + 1) != Some(&b'"') {
            return Some(quote);
        }
        from = quote + 2;
    }
}

/// Whether a quoted run spans lines and is followed by more text in its cell. `"Big" Al` is
/// harmless, but over several lines the same shape has swallowed rows.
#[inline]
fn runs_away(text: &[u8], open: usize, close: usize, separator: u8) -> bool {
    let after = text[close + 1..].iter().find(|&&byte| byte != b' ' || byte == separator);
    after.is_some_and(|&byte| !ends_cell(byte, separator))
        && memchr2(b'\n', b'\r', &text[open..close]).is_some()
}

fn unquote(raw: &str) -> Cow<'_, str> {
    let quoted = raw.trim_matches(' ');
    if !quoted.starts_with('"') || closing_quote(quoted.as_bytes(), 0) != Some(quoted.len() - 1) {
        return Cow::Borrowed(raw);
    }
    let inner = &quoted[1..quoted.len() - 1];
    if inner.contains('"') { Cow::Owned(inner.replace("\"\"", "\"")) } else { Cow::Borrowed(inner) }
}
