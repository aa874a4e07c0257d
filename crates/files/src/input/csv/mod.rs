//! The one reader for CSV and its kin. Cells come out as text, exactly as typed.

mod dialect;
mod grid;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use arrow::array::{ArrayRef, StringArray};
use arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType;
use memchr::memchr_iter;
use thence_error::{Error, ErrorKind, Message, Position, Result, Setting, message};

use self::dialect::Dialect;
use self::grid::{Grid, GridRow};
use super::chunks::{TextChunk, chunks};
use super::copying::copy_lines;
use super::encoding::TextSource;
use super::reader::{FileScan, Out, PendingRows, Reader, RowFilter, Rows, TextBody};
use super::source::ByteSource;
use super::xlsx_cells::durations;
use super::{FileColumn, PartSize, ReadOptions, Size, Tally, Typing, Unreadable};
use crate::output::Lines;
use crate::spans::push_span;
use crate::text::{Cells, Spelling, convert, quote, trim};

pub(super) use self::grid::whole_rows;

pub(super) struct CsvReader {
    text: TextSource,
    dialect: Dialect,
    /// The columns. A workbook, whose sheet is read as CSV, replaces them with typed ones.
    pub columns: Vec<FileColumn>,
    pad_rows: bool,
    rejects_bad_rows: bool,
    length: u64,
    /// The offset in the stored text at which the header ends.
    stored_data_start: usize,
}

impl CsvReader {
    pub fn open(
        source: ByteSource,
        options: &ReadOptions,
        notices: &mut Vec<Message>,
    ) -> Result<Self> {
        let length = source.estimated_length()?;
        let text = TextSource::new(source, options, notices)?;
        let dialect = Dialect::sniff(&text, options, notices)?;
        // The header is not among the rows, and has a `?` for each byte that could not be decoded.
        if dialect.names.iter().any(|name| name.contains('?')) {
            text.check_start(dialect.data_start.0)?;
        }
        Ok(Self {
            columns: dialect
                .names
                .iter()
                .map(|name| FileColumn::text(name, Typing::Inferred))
                .collect(),
            stored_data_start: text.stored_offset(dialect.data_start.0)?,
            text,
            dialect,
            pad_rows: options.pad_rows,
            rejects_bad_rows: options.rejects_bad_rows,
            length,
        })
    }

    pub fn names(&self) -> &[String] {
        &self.dialect.names
    }

    /// The byte at which the header ends.
    pub fn data_start(&self) -> usize {
        self.dialect.data_start.0
    }

    fn parse(&self, chunk: TextChunk) -> Result<CsvRows<'_>> {
        let first_line = chunk.first_line;
        let text = self.text.check(chunk)?;
        let grid = Grid::new(text.as_bytes(), self.dialect.separator);
        let tally = Tally { guessed_encoding: self.text.late_guess(), ..Tally::default() };
        let dialect = &self.dialect;
        let text = Arc::new(text);
        let unreadable = Vec::new();
        let counted = Mutex::default();
        let mut rows = CsvRows {
            dialect,
            columns: &self.columns,
            text,
            grid,
            first_line,
            counted,
            tally,
            unreadable,
        };
        rows.keep_data(self)?;
        match rows.grid.runaway_quote {
            Some(at) => Err(runaway_quote(rows.line_at(at))),
            None => Ok(rows),
        }
    }
}

impl Reader for CsvReader {
    fn columns(&self) -> Vec<FileColumn> {
        self.columns.clone()
    }

    fn size(&self, columns: &[usize]) -> Size {
        let rows = self.length / self.dialect.row_bytes as u64;
        let share = self.length * columns.len() as u64 / self.names().len() as u64;
        Size { rows, bytes: share + rows * 4 * columns.len() as u64 }
    }

    fn scan(&self, _columns: Vec<usize>, size: PartSize) -> Result<FileScan<'_>> {
        let Dialect { separator, newline, data_start: (offset, line), row_bytes, .. } =
            self.dialect;
        let target = Size { rows: 1, bytes: row_bytes as u64 }.text_in(size);
        let stream = self.text.stream(offset)?;
        let chunks = chunks(stream, target, line, newline, move |text| whole_rows(text, separator));
        Ok(Box::new(chunks.map(move |chunk| {
            let chunk = chunk?;
            Ok(Box::new(move || Ok(Box::new(self.parse(chunk)?) as Box<dyn Rows>)) as PendingRows)
        })))
    }

    fn copy(&self, keeps: RowFilter<'_>, out: Out<'_>) -> Result<()> {
        copy_lines(self, &self.text, self.dialect.newline, keeps, out)
    }

    fn body(&self) -> Option<TextBody> {
        let Dialect { data_start: (_, line), newline, .. } = self.dialect;
        Some(TextBody { start: (self.stored_data_start, line), newline })
    }

    fn piece(&self, chunk: TextChunk) -> Result<Box<dyn Rows + '_>> {
        Ok(Box::new(self.parse(self.text.decode(chunk)?)?))
    }

    fn separator(&self) -> Option<u8> {
        Some(self.dialect.separator)
    }
}

fn runaway_quote(line: u64) -> Error {
    Error::new(ErrorKind::Malformed, "a quote opens a cell here and is not closed at its end")
        .at(Position::Line(line))
        .help("close the quote, and write any quote inside the cell twice")
}

struct CsvRows<'a> {
    dialect: &'a Dialect,
    columns: &'a [FileColumn],
    text: Arc<String>,
    grid: Grid,
    first_line: u64,
    /// The last offset whose line was asked for, and the count of line ends before it.
    counted: Mutex<(usize, u64)>,
    tally: Tally,
    unreadable: Vec<Unreadable>,
}

impl CsvRows<'_> {
    /// Drops blank rows, and checks that the others fit the header.
    fn keep_data(&mut self, reader: &CsvReader) -> Result<()> {
        let width = self.dialect.names.len();
        let mut rows = std::mem::take(&mut self.grid.rows);
        let mut kept = 0;
        for index in 0..rows.len() {
            let row = rows[index];
            let cells = row.cells as usize;
            if cells != width || !self.text.as_bytes()[row.start as usize].is_ascii_alphanumeric() {
                let is_filled =
                    |&cell: &usize| !trim(&self.grid.cell(&self.text, row, cell)).is_empty();
                // In a file of one column, `""` is how a row with no value is written.
                let is_null = width == 1 && self.text[row.start as usize..].starts_with("\"\"");
                if !is_null && !(0..cells).any(|cell| is_filled(&cell)) {
                    self.tally.empty_rows += u64::from(cells > 1);
                    continue;
                }
                if (cells < width && !reader.pad_rows)
                    || (width..cells).any(|cell| is_filled(&cell))
                {
                    let error = self.ragged(row);
                    if !reader.rejects_bad_rows {
                        return Err(error);
                    }
                    self.unreadable.push(Unreadable { error, text: self.row_text(row).to_owned() });
                    continue;
                }
                self.tally.padded_rows += u64::from(cells < width);
            }
            rows[kept] = row;
            kept += 1;
        }
        rows.truncate(kept);
        self.grid.rows = rows;
        Ok(())
    }

    fn ragged(&self, row: GridRow) -> Error {
        let cells = row.cells as usize;
        let names = &self.dialect.names;
        let text = self.row_text(row);
        let message =
            format!("the header has {} columns, but {} has {cells}", names.len(), quote(text));
        let error = Error::new(ErrorKind::Malformed, message);
        let error = error.at(Position::Line(self.line_at(row.start as usize)));
        match names.get(cells) {
            Some(missing) => error.in_column(missing).help(message!(
                "remove the line if it is a note or was cut short; \
                 pass {} if rows leave out their empty last cells",
                Setting::PadRows
            )),
            None => error.help(message!(
                "put quotes round any cell that contains {}, and give every column a name; \
                 {} and {} say where the cells and the header are",
                format!("{:?}", char::from(self.dialect.separator)),
                Setting::Separator,
                Setting::SkipRows
            )),
        }
    }

    fn row_text(&self, row: GridRow) -> &str {
        &self.text[row.start as usize..self.grid.end(row, row.cells as usize - 1) as usize]
    }

    fn line_at(&self, at: usize) -> u64 {
        let mut counted = thence_error::lock(&self.counted);
        let (from, before) = if counted.0 <= at { *counted } else { (0, 0) };
        let more = memchr_iter(self.dialect.newline, &self.text.as_bytes()[from..at]).count();
        *counted = (at, before + more as u64);
        self.first_line + counted.1
    }

    /// Whether each cell's value is exactly its span of the text.
    fn is_bare(&self) -> bool {
        !self.dialect.spaced && !self.grid.has_quotes && self.tally.padded_rows == 0
    }

    /// Returns one column's cells as text. An empty cell is null.
    fn array(&self, column: usize) -> ArrayRef {
        let rows = &self.grid.rows;
        let text = self.text.as_bytes();
        let mut bytes = Vec::with_capacity(text.len() / self.dialect.names.len() * 3 / 2);
        let mut ends = vec![0; rows.len() + 1];
        if self.is_bare() {
            for (Range { start, end }, length) in self.grid.spans(column).zip(&mut ends[1..]) {
                push_span::<16>(&mut bytes, text, start, end);
                *length = bytes.len() as i32;
            }
        } else {
            for (&row, length) in rows.iter().zip(&mut ends[1..]) {
                let cell = self.grid.cell(&self.text, row, column);
                let cell = if self.dialect.spaced { cell.trim_start_matches(' ') } else { &cell };
                bytes.extend_from_slice(cell.as_bytes());
                *length = bytes.len() as i32;
            }
        }
        let filled = BooleanBuffer::collect_bool(rows.len(), |row| ends[row] != ends[row + 1]);
        let nulls = Some(NullBuffer::new(filled)).filter(|nulls| nulls.null_count() > 0);
        Arc::new(StringArray::new(OffsetBuffer::new(ends.into()), bytes.into(), nulls))
    }
}

/// One column of rows that are [bare](CsvRows::is_bare).
struct BareCells<'r> {
    rows: &'r CsvRows<'r>,
    column: usize,
}

impl Cells for BareCells<'_> {
    fn bytes(&self) -> &[u8] {
        self.rows.text.as_bytes()
    }

    fn spans(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.rows.grid.spans(self.column)
    }

    fn text(&self, row: usize) -> &str {
        let CsvRows { text, grid, .. } = self.rows;
        &text[grid.span(grid.rows[row], self.column)]
    }

    fn nulls(&self) -> Option<&NullBuffer> {
        None
    }

    fn to_array(&self) -> ArrayRef {
        self.rows.array(self.column)
    }
}

impl Rows for CsvRows<'_> {
    fn count(&self) -> usize {
        self.grid.rows.len()
    }

    fn arrays(&self, columns: &[usize]) -> Result<Vec<ArrayRef>> {
        let array = |&column: &usize| {
            let cells = self.array(column);
            if self.columns[column].is_text() { cells } else { durations(&cells) }
        };
        Ok(columns.iter().map(array).collect())
    }

    fn converted(&self, column: usize, to: &DataType, spelling: Spelling) -> Option<ArrayRef> {
        let is_at_hand = self.is_bare() && self.columns[column].is_text();
        is_at_hand.then(|| convert(&BareCells { rows: self, column }, to, spelling).ok())?
    }

    fn position(&self, row: usize) -> Position {
        Position::Line(self.line_at(self.grid.rows[row].start as usize))
    }

    fn lines(&self, separator: u8) -> Option<Lines> {
        let names = &self.dialect.names;
        (separator == self.dialect.separator && self.is_bare()).then(|| {
            let span = |&row: &GridRow| (row.start, self.grid.end(row, names.len() - 1));
            Lines { text: self.text.clone(), spans: self.grid.rows.iter().map(span).collect() }
        })
    }

    fn text(&self, row: usize) -> Option<&str> {
        Some(self.row_text(self.grid.rows[row]))
    }

    fn source(&self) -> Option<(Arc<String>, u64)> {
        (self.dialect.newline == b'\n').then(|| (self.text.clone(), self.first_line))
    }

    fn unreadable(&self) -> &[Unreadable] {
        &self.unreadable
    }

    fn tally(&self) -> Tally {
        self.tally
    }
}
