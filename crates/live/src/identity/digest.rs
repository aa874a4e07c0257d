//! Recognizing rows that come from no file: those of a table, a frame or a batch query.
//!
//! Every run reads them from the start. A job resumes only if the rows that it skips are exactly
//! those that it took before, so a table may gain rows and be maintained, but not lose or change
//! any.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{filter, is_not_null};
use crc32fast::Hasher;
use thence_error::Result;
use thence_files::output::to_text;

use crate::state::{Restoring, Saving, checkpoint_mismatch};

/// How many rows a job has taken from such a source, and a check on their values.
#[derive(Clone, Default)]
pub struct Taken {
    pub rows: u64,
    /// The [digest](RowDigest) of those rows.
    pub sum: Option<u32>,
    /// The values of the last row, which checkpoint format 1 has instead of a digest.
    pub last: Option<String>,
}

impl Taken {
    pub fn save(&self, saving: &mut Saving) {
        saving.numbers([self.rows as i64].into_iter().chain(self.sum.map(i64::from)));
        saving.texts(&self.last);
    }

    pub fn restore(restoring: &mut Restoring) -> Result<Self> {
        let numbers = restoring.list()?;
        let rows = *numbers.first().ok_or_else(checkpoint_mismatch)? as u64;
        Ok(Self {
            rows,
            sum: numbers.get(1).map(|&sum| sum as u32),
            last: restoring.texts()?.pop(),
        })
    }
}

#[derive(Clone, Default)]
struct ColumnDigest {
    values: Hasher,
    lengths: Hasher,
    nulls: Hasher,
}

/// A checksum of rows that does not depend on how they are batched.
#[derive(Default)]
pub struct RowDigest {
    columns: Vec<ColumnDigest>,
    rows: u64,
}

impl ColumnDigest {
    fn add(&mut self, array: &ArrayRef, first_row: u64) -> Result<()> {
        let mut array = array.clone();
        if let Some(nulls) = array.logical_nulls().filter(|nulls| nulls.null_count() > 0) {
            for row in (!nulls.inner()).set_indices() {
                self.nulls.update(&(first_row + row as u64).to_le_bytes());
            }
            array = filter(&array, &is_not_null(&array)?)?;
        }
        if array.is_empty() {
            return Ok(());
        }
        if let Some(width) = array.data_type().primitive_width() {
            let data = array.to_data();
            self.values.update(&data.buffers()[0][data.offset() * width..][..data.len() * width]);
            return Ok(());
        }
        let texts = if array.as_string_opt::<i32>().is_some() { array } else { to_text(&array)? };
        let texts = texts.as_string::<i32>();
        let offsets = texts.offsets();
        let lengths: Vec<u8> =
            offsets.lengths().flat_map(|length| (length as u32).to_le_bytes()).collect();
        self.lengths.update(&lengths);
        self.values.update(&texts.values()[offsets[0] as usize..offsets[texts.len()] as usize]);
        Ok(())
    }
}

impl RowDigest {
    pub fn add(&mut self, columns: &[ArrayRef], rows: std::ops::Range<usize>) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        self.columns.resize(columns.len(), ColumnDigest::default());
        for (digest, column) in self.columns.iter_mut().zip(columns) {
            digest.add(&column.slice(rows.start, rows.len()), self.rows)?;
        }
        self.rows += rows.len() as u64;
        Ok(())
    }

    pub fn sum(&self) -> u32 {
        let mut combined = Hasher::new();
        for ColumnDigest { values, lengths, nulls } in self.columns.iter().cloned() {
            for hasher in [values, lengths, nulls] {
                combined.update(&hasher.finalize().to_le_bytes());
            }
        }
        combined.finalize()
    }
}
