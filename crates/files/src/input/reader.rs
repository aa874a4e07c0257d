//! What each format provides to a table.

use std::io::Write;
use std::ops::{AddAssign, Range};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::DataType;
use parquet::basic::Compression as Codec;
use parquet::schema::types::TypePtr;
use thence_error::{Error, Message, Position, Result, message};

use super::chunks::TextChunk;
use super::{Encoding, FileColumn};
use crate::output::{ColumnChunk, Lines};
use crate::text::Spelling;

/// How finely to cut a table. A part is no larger, unless one row is.
#[derive(Clone, Copy, Debug)]
pub struct PartSize {
    /// Decoded bytes of a columnar file.
    pub bytes: usize,
    /// Bytes of a text file.
    pub text_bytes: usize,
    pub rows: usize,
}

/// The run at `index`, when a whole is cut into `count` consecutive runs of about equal length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub index: usize,
    pub count: usize,
}

impl Share {
    pub fn of(self, total: u64) -> Range<u64> {
        let edge =
            |index: usize| (u128::from(total) * index as u128).div_ceil(self.count as u128) as u64;
        edge(self.index)..edge(self.index + 1)
    }
}

/// An estimate of a table's size once decoded.
#[derive(Clone, Copy, Debug, Default)]
pub struct Size {
    pub rows: u64,
    pub bytes: u64,
}

impl Size {
    pub fn row_bytes(self) -> usize {
        (self.bytes / self.rows.max(1)).max(1) as usize
    }

    /// Returns how many rows of a table of this size fit in a part.
    pub(super) fn rows_in(self, part: PartSize) -> usize {
        (part.bytes / self.row_bytes()).clamp(1, part.rows)
    }

    /// Returns how many bytes of text, of a table of this size, fit in a part.
    pub(super) fn text_in(self, part: PartSize) -> usize {
        part.text_bytes.min(part.rows.saturating_mul(self.row_bytes()))
    }
}

impl std::iter::Sum for Size {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), |sum, size| Self {
            rows: sum.rows.saturating_add(size.rows),
            bytes: sum.bytes.saturating_add(size.bytes),
        })
    }
}

/// What reading skipped, repaired or guessed after a file was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Tally {
    /// Rows of nothing but separators.
    pub empty_rows: u64,
    pub padded_rows: u64,
    /// The encoding, other than UTF-8, that was guessed for a file that began as ASCII.
    pub guessed_encoding: Option<Encoding>,
}

impl Tally {
    pub fn notices(self, table: &str) -> impl Iterator<Item = Message> {
        let counts = [
            (self.empty_rows, "row(s) of nothing but separators were passed over"),
            (self.padded_rows, "short row(s) were padded with empty cells"),
        ];
        let counts = counts.into_iter().filter(|(count, _)| *count > 0);
        counts
            .map(|(count, what)| Message::from(format!("{count} {what}")))
            .chain(self.guessed_encoding.map(Encoding::notice))
            .map(move |notice| message!("{}: {}", table, notice))
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.empty_rows += other.empty_rows;
        self.padded_rows += other.padded_rows;
        self.guessed_encoding = self.guessed_encoding.or(other.guessed_encoding);
    }
}

/// A rejected row: why it could not be read, and its text.
#[derive(Clone)]
pub struct Unreadable {
    pub error: Error,
    pub text: String,
}

/// Where a text's rows begin, and how they end.
#[derive(Clone, Copy)]
pub(super) struct TextBody {
    /// The byte offset at which the rows begin, and its line number.
    pub start: (usize, u64),
    pub newline: u8,
}

/// Says of each row in turn whether to keep it.
pub type RowFilter<'k> = &'k mut dyn FnMut() -> Result<bool>;

/// Where a copy of a file is written.
pub(super) type Out<'o> = &'o mut (dyn Write + Send);

/// Work that a worker turns into rows.
pub(super) type PendingRows<'a> = Box<dyn FnOnce() -> Result<Box<dyn Rows + 'a>> + Send + 'a>;

pub(super) type FileScan<'a> = Box<dyn Iterator<Item = Result<PendingRows<'a>>> + 'a>;

/// Reads one file, in one format.
pub(super) trait Reader: Send + Sync {
    fn columns(&self) -> Vec<FileColumn>;

    fn size(&self, columns: &[usize]) -> Size;

    /// Cuts the file, the same way each time. The rows need only give `columns`, which ascend.
    fn scan(&self, columns: Vec<usize>, size: PartSize) -> Result<FileScan<'_>>;

    /// Returns the parts of a scan that are estimated to begin in the `wanted` range of rows.
    /// `rows` is the estimated number in the file.
    fn scan_near(
        &self,
        columns: Vec<usize>,
        size: PartSize,
        wanted: Range<u64>,
        rows: u64,
    ) -> Result<FileScan<'_>> {
        let parts = self
            .scan(columns, size)?
            .zip((0u64..).map(move |index| (index * size.rows as u64).min(rows - 1)));
        Ok(Box::new(
            parts
                .take_while(move |part| part.1 < wanted.end)
                .filter(move |part| part.1 >= wanted.start || part.0.is_err())
                .map(|part| part.0),
        ))
    }

    /// Writes the file again, with only the rows to keep.
    fn copy(&self, _keeps: RowFilter<'_>, _out: Out<'_>) -> Result<()> {
        Err(uncopyable())
    }

    /// What separates the cells, in a format that has such a thing.
    fn separator(&self) -> Option<u8> {
        None
    }

    /// Returns where the rows begin, if the file is text that can be read a piece at a time.
    fn body(&self) -> Option<TextBody> {
        None
    }

    /// Parses a chunk of whole rows in this file's dialect. Only for a reader with a
    /// [`Self::body`].
    fn piece(&self, _: TextChunk) -> Result<Box<dyn Rows + '_>> {
        Err(Error::new(thence_error::ErrorKind::Internal, "the format has no pieces"))
    }

    /// Whether each part of a scan of `columns` is one whole Parquet row group.
    fn keeps_groups(&self, _columns: &[usize], _size: PartSize) -> bool {
        false
    }

    /// Returns a column's Parquet type, if `accepts` allows the compression of all its chunks.
    fn stored_as(&self, _column: usize, _accepts: &dyn Fn(Codec) -> bool) -> Option<&TypePtr> {
        None
    }
}

pub(super) fn uncopyable() -> Error {
    Error::new(
        thence_error::ErrorKind::Usage,
        "cannot make a copy of this input that has fewer rows",
    )
    .help("convert it to CSV, JSON Lines or Parquet first, with thence sql -o")
}

/// A run of one file's rows.
pub(super) trait Rows: Send + Sync {
    fn count(&self) -> usize;

    /// Decodes `columns`, which ascend.
    fn arrays(&self, columns: &[usize]) -> Result<Vec<ArrayRef>>;

    /// A column of text as a dictionary, if that is how it is stored.
    fn coded(&self, _column: usize) -> Result<Option<ArrayRef>> {
        Ok(None)
    }

    /// A column of text [converted](crate::text::convert) where it lies, if it can be and no cell fails.
    fn converted(&self, _column: usize, _to: &DataType, _spelling: Spelling) -> Option<ArrayRef> {
        None
    }

    fn position(&self, row: usize) -> Position;

    /// All cells of each row as they stand in the file, if that is how they would be written.
    fn lines(&self, _separator: u8) -> Option<Lines> {
        None
    }

    /// A column's stored bytes, if the rows are one Parquet row group.
    fn chunks(&self, _column: usize) -> Result<Option<Vec<ColumnChunk>>> {
        Ok(None)
    }

    /// A row as it stands in a text file.
    fn text(&self, _row: usize) -> Option<&str> {
        None
    }

    /// All the rows as they stand in a text file, and the line of the first byte.
    fn source(&self) -> Option<(Arc<String>, u64)> {
        None
    }

    fn unreadable(&self) -> &[Unreadable] {
        &[]
    }

    fn tally(&self) -> Tally {
        Tally::default()
    }
}

/// Rows that have been decoded already.
pub(super) struct DecodedRows {
    pub batch: RecordBatch,
    pub columns: Vec<usize>,
    pub first_row: u64,
}

/// Makes a scan of batches that hold `columns` and begin at `first_row` of the file.
pub(super) fn scan_decoded<'a>(
    batches: impl Iterator<Item = Result<RecordBatch>> + 'a,
    columns: Vec<usize>,
    mut first_row: u64,
) -> FileScan<'a> {
    Box::new(batches.map(move |batch| {
        let rows = DecodedRows { batch: batch?, columns: columns.clone(), first_row };
        first_row += rows.count() as u64;
        Ok(Box::new(move || Ok(Box::new(rows) as Box<dyn Rows>)) as PendingRows<'a>)
    }))
}

impl Rows for DecodedRows {
    fn count(&self) -> usize {
        self.batch.num_rows()
    }

    fn arrays(&self, columns: &[usize]) -> Result<Vec<ArrayRef>> {
        let index_of = |column| self.columns.binary_search(column).expect("the scan named it");
        Ok(columns.iter().map(|column| self.batch.column(index_of(column)).clone()).collect())
    }

    fn position(&self, row: usize) -> Position {
        Position::Row(self.first_row + row as u64 + 1)
    }
}
