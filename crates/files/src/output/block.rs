//! Output rows in whichever form is cheapest to write.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use arrow::array::{ArrayRef, UInt32Array};
use arrow::compute::take;
use thence_error::Result;

use super::ColumnChunk;
use super::rendered::Rendered;

/// A run of rows, as groups of neighbouring columns.
pub struct Block {
    pub rows: usize,
    pub groups: Vec<Columns>,
}

pub enum Columns {
    Arrays(Vec<ArrayRef>),
    /// Each output row is the row of `matched_rows` whose index is in `row_indices`, limited to
    /// `columns`. A null index gives nulls.
    Matched {
        matched_rows: Arc<MatchedRows>,
        columns: Range<usize>,
        row_indices: UInt32Array,
    },
    /// Rows that are already text. Only for delimited output.
    Lines(Lines),
    /// Only for Parquet: the leaves of a column that is [`super::OutputColumn::copied`].
    Chunks(Vec<ColumnChunk>),
}

/// Rows that output rows refer to by index, perhaps many times each and in many blocks.
pub struct MatchedRows {
    pub(super) arrays: Vec<ArrayRef>,
    pub(super) rows: usize,
    /// A cache of the rows as text, for each range of columns that has been written.
    pub(super) rendered: Mutex<Vec<(Range<usize>, Arc<Rendered>)>>,
}

impl MatchedRows {
    pub fn new(arrays: Vec<ArrayRef>, rows: usize) -> Arc<Self> {
        Arc::new(Self { arrays, rows, rendered: Mutex::default() })
    }

    pub fn arrays(&self) -> &[ArrayRef] {
        &self.arrays
    }

    pub fn take(&self, columns: Range<usize>, row_indices: &UInt32Array) -> Result<Vec<ArrayRef>> {
        self.arrays[columns].iter().map(|array| pick(array, row_indices)).collect()
    }
}

pub(super) fn pick(array: &ArrayRef, row_indices: &UInt32Array) -> Result<ArrayRef> {
    if array.is_empty() {
        return Ok(arrow::array::new_null_array(array.data_type(), row_indices.len()));
    }
    Ok(take(array, row_indices, None)?)
}

/// Rows of delimited text, each a span of `text` without its line end.
pub struct Lines {
    pub(crate) text: Arc<String>,
    pub(crate) spans: Vec<(u32, u32)>,
}

impl Lines {
    /// Keeps the rows for which `keep` is true.
    pub fn filter(mut self, mut keep: impl Iterator<Item = bool>) -> Self {
        self.spans.retain(|_| keep.next() == Some(true));
        self
    }
}

impl Columns {
    pub(super) fn into_arrays(self) -> Result<Vec<ArrayRef>> {
        match self {
            Self::Arrays(arrays) => Ok(arrays),
            Self::Matched { matched_rows, columns, row_indices } => {
                matched_rows.take(columns, &row_indices)
            }
            Self::Lines(_) | Self::Chunks(_) => {
                unreachable!("these come only for their own format")
            }
        }
    }
}

impl Block {
    pub(super) fn into_arrays(self) -> Result<Vec<ArrayRef>> {
        let groups = self.groups.into_iter().map(Columns::into_arrays);
        Ok(groups.collect::<Result<Vec<_>>>()?.concat())
    }
}
