//! What operators keep in a checkpoint: batches of rows, read back in the order they were written.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Int64Type};
use datafusion_common::ScalarValue;
use thence_error::{Error, ErrorKind, Result, Setting, message};
use thence_exec::{record, with_types};
use thence_functions::MapDataFusionError;
use thence_store::envelope::{Envelope, decode_all, encode};

pub const ENVELOPE: Envelope = Envelope {
    kind: "checkpoint",
    version: "2",
    cure: "put back a copy, or start afresh with an empty folder",
};

/// A state that is being written, as a sequence of batches.
#[derive(Default)]
pub struct Saving(pub Vec<RecordBatch>);

/// The format version of a checkpoint.
#[derive(Clone, Copy, PartialEq)]
pub enum CheckpointVersion {
    /// Format 1 identifies files by path, has no checksum of outputs, and does not describe its
    /// job.
    First,
    Second,
}

/// A cursor over a saved state. Its methods read what those of [`Saving`] wrote, in the same order.
#[derive(Clone)]
pub struct Restoring {
    batches: std::vec::IntoIter<RecordBatch>,
    pub version: CheckpointVersion,
}

/// Returns the error for a saved state whose layout is not what the job expects.
pub fn checkpoint_mismatch() -> Error {
    Error::new(
        ErrorKind::Usage,
        "the checkpoint does not fit the job: a source's columns or their types have changed, or whether it is followed",
    )
    .help(message!("undo that change, or start afresh with an empty {} folder", Setting::Checkpoint))
}

impl Saving {
    fn array(&mut self, array: ArrayRef) {
        self.0.push(record(vec![array.clone()], array.len()).expect("one column has one length"));
    }

    pub fn numbers(&mut self, numbers: impl IntoIterator<Item = i64>) {
        self.array(Arc::new(Int64Array::from(numbers.into_iter().collect::<Vec<_>>())));
    }

    pub fn texts<T: AsRef<str>>(&mut self, texts: impl IntoIterator<Item = T>) {
        self.array(Arc::new(texts.into_iter().map(Some).collect::<StringArray>()));
    }

    /// Saves `bytes` with zstd, for long, repetitive lists that are saved whole at each checkpoint.
    pub fn compressed(&mut self, bytes: &[u8]) {
        let frame = zstd::bulk::compress(bytes, 1).expect("there is room for any bytes");
        self.array(Arc::new(BinaryArray::from_iter_values([frame])));
    }

    pub fn batches(&mut self, batches: impl IntoIterator<Item = RecordBatch>) {
        let batches: Vec<RecordBatch> = batches.into_iter().collect();
        self.numbers([batches.len() as i64]);
        self.0.extend(batches);
    }

    /// Saves rows of scalars. All the rows must have the same types.
    pub fn values<'v>(
        &mut self,
        rows: impl IntoIterator<Item = &'v Vec<ScalarValue>>,
    ) -> Result<()> {
        self.0.push(table(&rows.into_iter().collect::<Vec<_>>())?);
        Ok(())
    }
}

/// Encodes a state as the bytes of a checkpoint file.
pub fn sealed(Saving(batches): Saving) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    batches.iter().try_for_each(|batch| encode(batch, &mut body)).map(|()| ENVELOPE.seal(&body))
}

pub fn table(rows: &[impl AsRef<[ScalarValue]>]) -> Result<RecordBatch> {
    let column = |index: usize| {
        ScalarValue::iter_to_array(rows.iter().map(|row| row.as_ref()[index].clone())).map_df_err()
    };
    let width = rows.first().map_or(0, |row| row.as_ref().len());
    record((0..width).map(column).collect::<Result<_>>()?, rows.len())
}

pub fn row(arrays: &[ArrayRef], row: usize) -> Result<Vec<ScalarValue>> {
    arrays
        .iter()
        .map(|array| Ok(ScalarValue::try_from_array(array, row).map_df_err()?.compacted()))
        .collect()
}

impl Restoring {
    /// Decodes the contents of a checkpoint file.
    pub fn open(bytes: &[u8]) -> Result<Self> {
        let (number, body) = ENVELOPE.open_with_version(bytes)?;
        let version =
            if number == 1 { CheckpointVersion::First } else { CheckpointVersion::Second };
        Ok(Self { batches: decode_all(body)?.into_iter(), version })
    }

    fn with(&self, batches: Vec<RecordBatch>) -> Self {
        Self { batches: batches.into_iter(), version: self.version }
    }

    /// Reads the next `count` batches as a separate state.
    pub fn section(&mut self, count: usize) -> Result<Self> {
        let batches = (0..count).map(|_| self.next()).collect::<Result<_>>()?;
        Ok(self.with(batches))
    }

    pub fn last(&self, count: usize) -> Self {
        let batches = self.batches.as_slice();
        self.with(batches[batches.len().saturating_sub(count)..].to_vec())
    }

    /// Returns a source's state without its first batch, which says whether the source had ended.
    pub fn past_end_flag(&self) -> Self {
        self.last(self.batches.len().saturating_sub(1))
    }

    pub fn is_empty(&self) -> bool {
        self.batches.len() == 0
    }

    pub fn has_texts_next(&self) -> bool {
        let next = self.batches.as_slice().first().and_then(|batch| batch.columns().first());
        next.is_some_and(|column| *column.data_type() == DataType::Utf8)
    }

    fn next(&mut self) -> Result<RecordBatch> {
        self.batches.next().ok_or_else(checkpoint_mismatch)
    }

    fn array(&mut self, data_type: DataType) -> Result<ArrayRef> {
        self.next()?
            .columns()
            .first()
            .filter(|column| *column.data_type() == data_type)
            .cloned()
            .ok_or_else(checkpoint_mismatch)
    }

    pub fn list(&mut self) -> Result<Vec<i64>> {
        Ok(self.array(DataType::Int64)?.as_primitive::<Int64Type>().values().to_vec())
    }

    pub fn numbers<const COUNT: usize>(&mut self) -> Result<[i64; COUNT]> {
        self.list()?.try_into().map_err(|_| checkpoint_mismatch())
    }

    pub fn texts(&mut self) -> Result<Vec<String>> {
        Ok(self
            .array(DataType::Utf8)?
            .as_string::<i32>()
            .iter()
            .flatten()
            .map(str::to_owned)
            .collect())
    }

    pub fn compressed(&mut self) -> Result<Vec<u8>> {
        let array = self.array(DataType::Binary)?;
        let frame =
            array.as_binary::<i32>().iter().flatten().next().ok_or_else(checkpoint_mismatch)?;
        zstd::decode_all(frame).map_err(|_| checkpoint_mismatch())
    }

    pub fn batches(&mut self) -> Result<Vec<RecordBatch>> {
        (0..self.numbers::<1>()?[0]).map(|_| self.next()).collect()
    }

    pub fn values(&mut self) -> Result<Vec<Vec<ScalarValue>>> {
        self.values_in([])
    }

    /// Reads rows of scalars, converting the leading values of each row to `types`, which the job
    /// has now. An earlier release may have computed them in other types.
    pub fn values_in<'t>(
        &mut self,
        types: impl IntoIterator<Item = &'t DataType>,
    ) -> Result<Vec<Vec<ScalarValue>>> {
        let batch = with_types(&self.next()?, types)?;
        (0..batch.num_rows()).map(|index| row(batch.columns(), index)).collect()
    }
}
