//! Batches of rows, whose columns are materialized only when something reads them.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, NullArray, RecordBatch, UInt32Array, new_empty_array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{FilterBuilder, take};
use arrow::datatypes::{DataType, UInt32Type};
use arrow::error::ArrowError;
use thence_error::{Error, Result};
use thence_files::Fault;
use thence_files::input::Part;
use thence_files::output::MatchedRows;

use crate::decoded::Decoded;

pub use thence_runtime::record;

/// The unit of rows that operators pass to each other.
#[derive(Clone)]
pub struct Batch<'a> {
    pub rows: usize,
    pub columns: Vec<BatchColumn<'a>>,
    pub lineage: Option<RowOrigins<'a>>,
}

/// One column of a [`Batch`], which may not have been decoded or gathered yet.
#[derive(Clone)]
pub enum BatchColumn<'a> {
    Array(ArrayRef),
    /// A whole column of a file's part, and its array once it has been decoded.
    Stored(Arc<Part<'a>>, usize, Arc<Decoded>),
    /// A column of [`MatchedRows`], and the row index into it for each row of the batch. A join's
    /// right side takes this form, and so does dictionary-encoded text.
    Matched(Arc<MatchedRows>, usize, UInt32Array),
}

/// Where in a file the rows came from, so that an error can name its line.
#[derive(Clone)]
pub struct RowOrigins<'a> {
    pub part: Arc<dyn RowLocator + 'a>,
    /// Each row's index in the part, or `None` if the batch has all the part's rows.
    pub rows: Option<UInt32Array>,
}

/// A source of rows that can say where each row was read.
pub trait RowLocator: Send + Sync {
    fn locate_row_error(&self, fault: Fault) -> Error;
    /// A row as it was written, if it is text.
    fn text(&self, row: usize) -> Option<&str>;
}

impl RowLocator for Part<'_> {
    fn locate_row_error(&self, fault: Fault) -> Error {
        Part::locate_row_error(self, fault)
    }

    fn text(&self, row: usize) -> Option<&str> {
        Part::text(self, row)
    }
}

impl BatchColumn<'_> {
    /// Stands for a column that nothing will read.
    pub fn absent(rows: usize) -> Self {
        Self::Array(Arc::new(NullArray::new(rows)))
    }

    /// The inverse of [`Batch::coded`], for a dictionary.
    pub fn of_coded(array: &ArrayRef) -> Option<Self> {
        let coded = array
            .as_dictionary_opt::<UInt32Type>()
            .filter(|dictionary| dictionary.values().data_type().is_string())?;
        Some(Self::Matched(
            MatchedRows::new(vec![coded.values().clone()], coded.values().len()),
            0,
            coded.keys().clone(),
        ))
    }

    pub fn array(&self) -> Result<ArrayRef> {
        Ok(match self {
            Self::Array(array) => array.clone(),
            Self::Matched(matched_rows, column, row_indices) => {
                matched_rows.take(*column..column + 1, row_indices)?.remove(0)
            }
            Self::Stored(part, column, decoded) => decoded.plain(part, *column)?,
        })
    }
}

/// Whether two arrays of row indices share the same buffer.
pub fn same(a: &UInt32Array, b: &UInt32Array) -> bool {
    a.values().ptr_eq(b.values())
}

impl From<RecordBatch> for Batch<'_> {
    fn from(batch: RecordBatch) -> Self {
        Self::new(batch.columns().to_vec(), batch.num_rows())
    }
}

impl<'a> Batch<'a> {
    pub fn new(arrays: Vec<ArrayRef>, rows: usize) -> Self {
        Self { rows, columns: arrays.into_iter().map(BatchColumn::Array).collect(), lineage: None }
    }

    pub fn array(&self, column: usize) -> Result<ArrayRef> {
        self.columns[column].array()
    }

    /// Returns a text column as a dictionary array, if it has a dictionary that is far smaller than
    /// the batch. Returns any other column as a plain array.
    pub fn coded(&self, column: usize) -> Result<ArrayRef> {
        let is_small = |entries: &ArrayRef| {
            entries.data_type().is_string()
                && 8 * entries.len() < self.rows
                && entries.len() <= 1 << 14
        };
        match &self.columns[column] {
            BatchColumn::Stored(part, part_column, decoded)
                if !decoded.has_plain()
                    && let Some(coded) = decoded.coded(part, *part_column)?
                    && is_small(coded.as_any_dictionary().values()) =>
            {
                Ok(coded)
            }
            BatchColumn::Matched(matched_rows, matched_column, row_indices)
                if is_small(&matched_rows.arrays()[*matched_column]) =>
            {
                Ok(Arc::new(arrow::array::DictionaryArray::try_new(
                    row_indices.clone(),
                    matched_rows.arrays()[*matched_column].clone(),
                )?))
            }
            other => other.array(),
        }
    }

    /// Replaces the first columns with `arrays` from [`Self::coded`], so that none is decoded
    /// again.
    pub fn with_coded(mut self, arrays: &[ArrayRef]) -> Self {
        self.columns.iter_mut().zip(arrays).for_each(|(column, array)| {
            *column = BatchColumn::of_coded(array).unwrap_or(BatchColumn::Array(array.clone()))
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

    /// As [`Self::filter`], for a batch with columns of these `types`. If no row is kept, no more of
    /// them is decoded.
    pub fn keep<'t>(
        self,
        keep: BooleanBuffer,
        types: impl Iterator<Item = &'t DataType>,
    ) -> Result<Self> {
        match keep.count_set_bits() {
            0 if self.lineage.is_none() => Ok(Self::new(types.map(new_empty_array).collect(), 0)),
            _ => self.filter(&keep.into()),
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
        let select_indices = |row_indices: &UInt32Array| {
            select(row_indices).map(|row_indices| row_indices.as_primitive().clone())
        };
        // Text that a file has numbered is selected by its numbers.
        let numbered = |(index, column): (usize, &BatchColumn<'a>)| match column {
            BatchColumn::Stored(..) => {
                let array = self.coded(index)?;
                Ok(BatchColumn::of_coded(&array).unwrap_or(BatchColumn::Array(array)))
            }
            other => Ok(other.clone()),
        };
        let given = self.columns.iter().enumerate().map(numbered).collect::<Result<Vec<_>>>()?;
        let mut last: Option<(&UInt32Array, UInt32Array)> = None;
        let mut columns = Vec::with_capacity(self.columns.len());
        for column in &given {
            let BatchColumn::Matched(matched_rows, index, row_indices) = column else {
                let array = column.array()?;
                columns.push(if array.data_type().is_null() {
                    BatchColumn::absent(rows)
                } else {
                    BatchColumn::Array(select(&array)?)
                });
                continue;
            };
            let known =
                last.take().filter(|(before, _)| same(before, row_indices)).map(|(_, after)| after);
            let after = known.map_or_else(|| select_indices(row_indices), Ok)?;
            columns.push(BatchColumn::Matched(matched_rows.clone(), *index, after.clone()));
            last = Some((row_indices, after));
        }
        let lineage = self.lineage.as_ref().map(|RowOrigins { part, rows }| {
            let rows =
                rows.clone().unwrap_or_else(|| UInt32Array::from_iter_values(0..self.rows as u32));
            select_indices(&rows).map(|rows| RowOrigins { part: part.clone(), rows: Some(rows) })
        });
        Ok(Self { rows, columns, lineage: lineage.transpose()? })
    }
}
