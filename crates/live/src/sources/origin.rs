//! Where rows were read, for the few that must be shown or set aside.

use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringArray, UInt32Array};
use arrow::compute::take;
use thence_files::output::to_text;
use thence_files::{Error, Fault, Position, Result};
use thence_sql::run::Places;

/// What a late row is kept with, after its own columns.
pub const EXTRA_COLUMNS: [&str; 3] = ["_file", "_line", "_watermark"];

/// The most characters of a row that a message shows.
const SHOWN: usize = 400;

/// One run of a source's rows.
pub struct Origin {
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

/// Some of an origin's rows. With no origin, they have come from an operator.
#[derive(Clone, Default)]
pub struct Trace {
    pub origin: Option<Arc<Origin>>,
    /// Each row's place there, unless they are all there.
    pub rows: Option<UInt32Array>,
}

impl Origin {
    fn position(&self, place: usize) -> Position {
        self.first.with(
            self.numbers.as_ref().map_or(self.first.number() + place as u64, |all| all[place]),
        )
    }
}

impl Trace {
    pub fn place(&self, row: usize) -> usize {
        self.rows.as_ref().map_or(row, |rows| rows.value(row) as usize)
    }

    pub fn take(&self, rows: &UInt32Array) -> Self {
        let places =
            self.origin.as_ref().map(|_| rows.unary(|row| self.place(row as usize) as u32));
        Self { origin: self.origin.clone(), rows: places }
    }

    /// A row as it was read, or else the values that were.
    pub fn shown(&self, row: usize) -> Option<String> {
        let origin = self.origin.as_ref()?;
        let cell = |(name, array): (&String, &ArrayRef)| {
            let text = to_text(&array.slice(self.place(row), 1)).ok()?;
            Some(format!("{name} = {}", text.as_string::<i32>().iter().next()?.unwrap_or("NULL")))
        };
        let values = || {
            origin.names.iter().zip(&origin.columns).filter_map(cell).collect::<Vec<_>>().join(", ")
        };
        let text = self.text(row).map_or_else(values, str::to_owned);
        Some(text.chars().take(SHOWN).chain(text.chars().nth(SHOWN).map(|_| '…')).collect())
    }

    /// The rows' own columns by name, and then [`EXTRA_COLUMNS`].
    pub fn whole(&self, watermarks: ArrayRef) -> Result<RecordBatch> {
        let places: UInt32Array = (0..watermarks.len()).map(|row| self.place(row) as u32).collect();
        let mut columns: Vec<(&str, ArrayRef)> = Vec::new();
        if let Some(origin) = &self.origin {
            for (name, array) in origin.names.iter().zip(&origin.columns) {
                columns.push((name, take(array, &places, None)?));
            }
            let lines = places
                .values()
                .iter()
                .map(|&place| origin.position(place as usize).number() as i64);
            columns.push((
                EXTRA_COLUMNS[0],
                Arc::new(StringArray::from(vec![&*origin.file; places.len()])),
            ));
            columns.push((EXTRA_COLUMNS[1], Arc::new(Int64Array::from_iter_values(lines))));
        }
        columns.push((EXTRA_COLUMNS[2], watermarks));
        Ok(RecordBatch::try_from_iter(columns)?)
    }
}

impl Places for Trace {
    fn locate_row_error(&self, Fault { row, error }: Fault) -> Error {
        match &self.origin {
            Some(origin) => error.in_file(&origin.file).at(origin.position(self.place(row))),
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
        let line = origin.position(self.place(row)).number().checked_sub(*first)?;
        text[*starts.get(line as usize)?..].lines().next()
    }
}
