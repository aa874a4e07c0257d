//! A run of rows, whose columns are made only when something reads them.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, NullArray, RecordBatch, UInt32Array};
use arrow::compute::{FilterBuilder, take};
use arrow::datatypes::UInt32Type;
use arrow::error::ArrowError;
use thence_files::input::Part;
use thence_files::output::MatchedRows;
pub use thence_files::record;
use thence_files::{Error, Fault, Result};

#[derive(Clone)]
pub struct Batch<'a> {
    pub rows: usize,
    pub columns: Vec<Column<'a>>,
    pub lineage: Option<Lineage<'a>>,
}

#[derive(Clone)]
pub enum Column<'a> {
    Array(ArrayRef),
    /// A whole column of a file's part, and its array once it has been decoded.
    Stored(Arc<Part<'a>>, usize, Arc<OnceLock<ArrayRef>>),
    /// For each row, a row of one of a palette's columns. This is a join's right side.
    Picked(Arc<MatchedRows>, usize, UInt32Array),
}

/// Where in a file the rows came from, so that an error can name its line.
#[derive(Clone)]
pub struct Lineage<'a> {
    pub part: Arc<dyn Places + 'a>,
    /// Each row's place in the part, unless they are all there.
    pub rows: Option<UInt32Array>,
}

/// Rows that know where they were read.
pub trait Places: Send + Sync {
    fn locate_row_error(&self, fault: Fault) -> Error;
    /// A row as it was written, if it is text.
    fn text(&self, row: usize) -> Option<&str>;
}

impl Places for Part<'_> {
    fn locate_row_error(&self, fault: Fault) -> Error {
        Part::locate_row_error(self, fault)
    }

    fn text(&self, row: usize) -> Option<&str> {
        Part::text(self, row)
    }
}

impl Column<'_> {
    /// Stands for a column that nothing will read.
    pub fn absent(rows: usize) -> Self {
        Self::Array(Arc::new(NullArray::new(rows)))
    }

    /// The inverse of [`Batch::coded`], for a dictionary.
    pub fn of_coded(array: &ArrayRef) -> Option<Self> {
        let coded = array
            .as_dictionary_opt::<UInt32Type>()
            .filter(|own| own.values().data_type().is_string())?;
        Some(Self::Picked(
            MatchedRows::new(vec![coded.values().clone()], coded.values().len()),
            0,
            coded.keys().clone(),
        ))
    }

    pub fn array(&self) -> Result<ArrayRef> {
        Ok(match self {
            Self::Array(array) => array.clone(),
            Self::Picked(matched_rows, column, picks) => {
                matched_rows.take(*column..column + 1, picks)?.remove(0)
            }
            Self::Stored(part, column, decoded) => match decoded.get() {
                Some(array) => array.clone(),
                None => {
                    let array = part.arrays(&[*column])?.remove(0);
                    decoded.get_or_init(|| array).clone()
                }
            },
        })
    }
}

/// Whether two columns of picks are one and the same.
pub fn same(a: &UInt32Array, b: &UInt32Array) -> bool {
    a.values().ptr_eq(b.values())
}

impl From<RecordBatch> for Batch<'_> {
    fn from(batch: RecordBatch) -> Self {
        Self::new(batch.columns().to_vec(), batch.num_rows())
    }
}

impl Batch<'_> {
    pub fn new(arrays: Vec<ArrayRef>, rows: usize) -> Self {
        Self { rows, columns: arrays.into_iter().map(Column::Array).collect(), lineage: None }
    }

    pub fn array(&self, column: usize) -> Result<ArrayRef> {
        self.columns[column].array()
    }

    /// A column of text as a dictionary, if it has one that is far smaller, and any other as it is.
    pub fn coded(&self, column: usize) -> Result<ArrayRef> {
        let is_small = |entries: &ArrayRef| {
            entries.data_type().is_string()
                && 8 * entries.len() < self.rows
                && entries.len() <= 1 << 14
        };
        match &self.columns[column] {
            Column::Stored(part, own, decoded)
                if decoded.get().is_none()
                    && let Some(coded) = part.coded(*own)? =>
            {
                let entries = coded.as_any_dictionary().values();
                Ok(if is_small(entries) {
                    coded.clone()
                } else {
                    arrow::compute::cast(&coded, entries.data_type())?
                })
            }
            Column::Picked(matched_rows, own, picks) if is_small(&matched_rows.arrays()[*own]) => {
                Ok(Arc::new(arrow::array::DictionaryArray::try_new(
                    picks.clone(),
                    matched_rows.arrays()[*own].clone(),
                )?))
            }
            other => other.array(),
        }
    }

    /// With its first columns as [`Self::coded`] has made them, so that none is decoded again.
    pub fn with_coded(mut self, arrays: &[ArrayRef]) -> Self {
        self.columns.iter_mut().zip(arrays).for_each(|(own, array)| {
            *own = Column::of_coded(array).unwrap_or(Column::Array(array.clone()))
        });
        self
    }

    pub fn arrays(&self, columns: impl IntoIterator<Item = usize>) -> Result<Vec<ArrayRef>> {
        columns.into_iter().map(|column| self.array(column)).collect()
    }

    pub fn record(&self) -> Result<RecordBatch> {
        record(self.arrays(0..self.columns.len())?, self.rows)
    }

    /// The rows for which `keep` is true.
    pub fn filter(self, keep: &BooleanArray) -> Result<Self> {
        let keep = FilterBuilder::new(keep).optimize().build();
        if keep.count() == self.rows {
            Ok(self)
        } else {
            self.select(keep.count(), |array| keep.filter(array))
        }
    }

    pub fn take(self, rows: &UInt32Array) -> Result<Self> {
        let is_all =
            rows.len() == self.rows && rows.values().iter().copied().eq(0..self.rows as u32);
        if is_all { Ok(self) } else { self.select(rows.len(), |array| take(array, rows, None)) }
    }

    pub fn slice(&self, rows: Range<usize>) -> Result<Self> {
        if rows.len() == self.rows {
            return Ok(self.clone());
        }
        self.select(rows.len(), |array| Ok(array.slice(rows.start, rows.len())))
    }

    fn select(
        &self,
        rows: usize,
        select: impl Fn(&dyn Array) -> Result<ArrayRef, ArrowError>,
    ) -> Result<Self> {
        let places =
            |places: &UInt32Array| select(places).map(|places| places.as_primitive().clone());
        let mut last: Option<(&UInt32Array, UInt32Array)> = None;
        let mut columns = Vec::with_capacity(self.columns.len());
        for column in &self.columns {
            let Column::Picked(matched_rows, index, picks) = column else {
                let array = column.array()?;
                columns.push(if array.data_type().is_null() {
                    Column::absent(rows)
                } else {
                    Column::Array(select(&array)?)
                });
                continue;
            };
            let known =
                last.take().filter(|(before, _)| same(before, picks)).map(|(_, after)| after);
            let after = known.map_or_else(|| places(picks), Ok)?;
            columns.push(Column::Picked(matched_rows.clone(), *index, after.clone()));
            last = Some((picks, after));
        }
        let lineage = self.lineage.as_ref().map(|Lineage { part, rows }| {
            let rows =
                rows.clone().unwrap_or_else(|| UInt32Array::from_iter_values(0..self.rows as u32));
            places(&rows).map(|rows| Lineage { part: part.clone(), rows: Some(rows) })
        });
        Ok(Self { rows, columns, lineage: lineage.transpose()? })
    }
}
