//! Where rows were read, for the few that must be shown in an error or kept as late or rejected.

use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringArray, UInt32Array};
use arrow::compute::take;
use thence_error::{Error, Position, Result};
use thence_exec::RowLocator;
use thence_files::Fault;
use thence_files::output::to_text;

/// The columns that are appended to a late row when it is kept.
pub const EXTRA_COLUMNS: [&str; 3] = ["_file", "_line", "_watermark"];

/// The most characters of a row that a message shows.
const MAX_SHOWN_CHARS: usize = 400;

/// The file, the positions and the original values of one run of a source's rows.
pub struct RowOrigin {
    pub file: String,
    pub first: Position,
    /// Each row's number, unless they count up from the first.
    pub numbers: Option<Vec<u64>>,
    /// The lines as they were read, and the number of the first.
    pub text: Option<(Arc<String>, u64)>,
    pub line_starts: OnceLock<Vec<usize>>,
    pub names: Arc<[String]>,
    pub columns: Vec<ArrayRef>,
}

/// Maps a chunk's rows to their [`RowOrigin`]. Rows that an operator has produced have no origin.
#[derive(Clone, Default)]
pub struct Trace {
    pub origin: Option<Arc<RowOrigin>>,
    /// Each row's index in the origin, or `None` if the chunk has all the origin's rows in order.
    pub rows: Option<UInt32Array>,
}

impl RowOrigin {
    fn position(&self, index: usize) -> Position {
        self.first.with(
            self.numbers
                .as_ref()
                .map_or(self.first.number() + index as u64, |numbers| numbers[index]),
        )
    }
}

impl Trace {
    pub fn origin_index(&self, row: usize) -> usize {
        self.rows.as_ref().map_or(row, |rows| rows.value(row) as usize)
    }

    pub fn take(&self, rows: &UInt32Array) -> Self {
        let indices =
            self.origin.as_ref().map(|_| rows.unary(|row| self.origin_index(row as usize) as u32));
        Self { origin: self.origin.clone(), rows: indices }
    }

    /// Formats a row for a message: its original text, or else the values that were read.
    pub fn shown(&self, row: usize) -> Option<String> {
        let origin = self.origin.as_ref()?;
        let cell = |(name, array): (&String, &ArrayRef)| {
            let text = to_text(&array.slice(self.origin_index(row), 1)).ok()?;
            Some(format!("{name} = {}", text.as_string::<i32>().iter().next()?.unwrap_or("NULL")))
        };
        let values = || {
            origin.names.iter().zip(&origin.columns).filter_map(cell).collect::<Vec<_>>().join(", ")
        };
        let text = self.text(row).map_or_else(values, str::to_owned);
        Some(
            text.chars()
                .take(MAX_SHOWN_CHARS)
                .chain(text.chars().nth(MAX_SHOWN_CHARS).map(|_| '…'))
                .collect(),
        )
    }

    /// Returns the rows' source columns by name, followed by [`EXTRA_COLUMNS`].
    pub fn whole(&self, watermarks: ArrayRef) -> Result<RecordBatch> {
        let indices: UInt32Array =
            (0..watermarks.len()).map(|row| self.origin_index(row) as u32).collect();
        let mut columns: Vec<(&str, ArrayRef)> = Vec::new();
        if let Some(origin) = &self.origin {
            for (name, array) in origin.names.iter().zip(&origin.columns) {
                columns.push((name, take(array, &indices, None)?));
            }
            let lines = indices
                .values()
                .iter()
                .map(|&index| origin.position(index as usize).number() as i64);
            columns.push((
                EXTRA_COLUMNS[0],
                Arc::new(StringArray::from(vec![&*origin.file; indices.len()])),
            ));
            columns.push((EXTRA_COLUMNS[1], Arc::new(Int64Array::from_iter_values(lines))));
        }
        columns.push((EXTRA_COLUMNS[2], watermarks));
        Ok(RecordBatch::try_from_iter(columns)?)
    }
}

impl RowLocator for Trace {
    fn locate_row_error(&self, Fault { row, error }: Fault) -> Error {
        match &self.origin {
            Some(origin) => error.in_file(&origin.file).at(origin.position(self.origin_index(row))),
            None => error,
        }
    }

    fn text(&self, row: usize) -> Option<&str> {
        let origin = self.origin.as_ref()?;
        let (text, first) = origin.text.as_ref()?;
        let starts = origin.line_starts.get_or_init(|| {
            [0].into_iter()
                .chain(memchr::memchr_iter(b'\n', text.as_bytes()).map(|end| end + 1))
                .collect()
        });
        let line = origin.position(self.origin_index(row)).number().checked_sub(*first)?;
        text[*starts.get(line as usize)?..].lines().next()
    }
}
