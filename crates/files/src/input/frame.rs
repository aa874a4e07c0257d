//! Rows that are in memory already. Parts are slices of them, so nothing is copied to read them.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, DictionaryArray, RecordBatch, UInt32Array, UInt64Array,
};
use arrow::compute::{cast, concat, take};
use arrow::datatypes::{DataType, Field, SchemaRef};
use thence_error::{Error, ErrorKind, Position, Result};
use thence_kernels::TextCodes;

use super::reader::{FileScan, Out, PendingRows, Reader, RowFilter, Rows};
use super::{FileColumn, PartSize, Size, plain_type};

/// The bounds on a part's target row count: enough to be worth a task, and at most a row group.
const PART_ROWS: [u64; 2] = [1 << 15, 1 << 19];

/// Record batches in memory, which can be read as a table.
pub struct Frame {
    /// The frame's name in error messages.
    pub name: String,
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
}

impl Frame {
    pub fn rows(&self) -> u64 {
        self.batches.iter().map(|batch| batch.num_rows() as u64).sum()
    }
}

/// Shows the name and the address, which tell frames apart, and leaves out the rows.
impl std::fmt::Debug for Frame {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} at {:p}", self.name, std::ptr::from_ref(self))
    }
}

pub(super) struct FrameReader {
    pub frame: Arc<Frame>,
    /// Whether to add a last column of row numbers, from 0.
    pub is_numbered: bool,
}

impl FrameReader {
    fn number_type(&self) -> DataType {
        if u32::try_from(self.frame.rows()).is_ok() { DataType::UInt32 } else { DataType::UInt64 }
    }
}

impl Reader for FrameReader {
    fn columns(&self) -> Vec<FileColumn> {
        let numbers =
            self.is_numbered.then(|| Arc::new(Field::new("\nrow", self.number_type(), true)));
        self.frame
            .schema
            .fields()
            .iter()
            .cloned()
            .chain(numbers)
            .map(|field| FileColumn::declared(field, None))
            .collect()
    }

    fn size(&self, columns: &[usize]) -> Size {
        let of = |array: &ArrayRef| match array.data_type().primitive_width() {
            Some(width) => width * array.len(),
            // Once plain, each row has an offset and a value of its own.
            None => array.to_data().get_slice_memory_size().unwrap_or(0).max(12 * array.len()),
        };
        let batch = |batch: &RecordBatch| {
            let bytes = columns
                .iter()
                .map(|&column| batch.columns().get(column).map_or(4 * batch.num_rows(), of));
            Size { rows: batch.num_rows() as u64, bytes: bytes.sum::<usize>() as u64 }
        };
        self.frame.batches.iter().map(batch).sum()
    }

    fn scan(&self, columns: Vec<usize>, size: PartSize) -> Result<FileScan<'_>> {
        let whole = self.size(&columns);
        let max_rows =
            whole.rows_in(size).min((whole.rows / 16).clamp(PART_ROWS[0], PART_ROWS[1]) as usize);
        let slices = self.frame.batches.iter().flat_map(move |batch| {
            let rows = batch.num_rows();
            (0..rows)
                .step_by(max_rows)
                .map(move |start| batch.slice(start, max_rows.min(rows - start)))
        });
        let mut slices = slices.peekable();
        let mut first = 0;
        let number_type = self.number_type();
        Ok(Box::new(std::iter::from_fn(move || {
            let mut part = FrameRows {
                slices: vec![slices.next()?],
                first,
                rows: 0,
                number_type: number_type.clone(),
            };
            part.rows = part.slices[0].num_rows();
            // Copying is the lesser cost only for small batches.
            while let Some(next) = slices
                .next_if(|next| part.rows + next.num_rows() <= max_rows.min(PART_ROWS[0] as usize))
            {
                part.rows += next.num_rows();
                part.slices.push(next);
            }
            first += part.rows as u64;
            Some(Ok(Box::new(move || Ok(Box::new(part) as Box<dyn Rows>)) as PendingRows<'_>))
        })))
    }

    fn copy(&self, _: RowFilter<'_>, _: Out<'_>) -> Result<()> {
        Err(Error::new(ErrorKind::Usage, "a frame has no file to copy")
            .help("write it to one first"))
    }
}

struct FrameRows {
    slices: Vec<RecordBatch>,
    first: u64,
    rows: usize,
    number_type: DataType,
}

impl FrameRows {
    fn array(&self, column: usize) -> Result<ArrayRef> {
        let numbers = self.first..self.first + self.rows as u64;
        match &self.slices[..] {
            [first, ..] if column == first.num_columns() => Ok(match self.number_type {
                DataType::UInt32 => {
                    Arc::new(UInt32Array::from_iter_values(numbers.map(|number| number as u32)))
                }
                _ => Arc::new(UInt64Array::from_iter_values(numbers)),
            }),
            [only] => Ok(only.column(column).clone()),
            several => {
                let plain = |slice: &RecordBatch| {
                    cast(slice.column(column), &plain_type(slice.column(column).data_type()))
                };
                let arrays = several.iter().map(plain).collect::<Result<Vec<_>, _>>()?;
                Ok(concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
            }
        }
    }
}

impl Rows for FrameRows {
    fn count(&self) -> usize {
        self.rows
    }

    fn arrays(&self, columns: &[usize]) -> Result<Vec<ArrayRef>> {
        columns.iter().map(|&column| self.array(column)).collect()
    }

    /// Dictionary-encodes a text column whose values repeat. Looking a short text up here is far
    /// quicker than making a key of it.
    fn coded(&self, column: usize) -> Result<Option<ArrayRef>> {
        let array = self.array(column)?;
        if let Some(dictionary) = array.as_any_dictionary_opt() {
            let values = dictionary.values();
            if !values.data_type().is_string() || values.len() > array.len() {
                return Ok(None);
            }
            let codes = cast(dictionary.keys(), &DataType::UInt32)?.as_primitive().clone();
            return Ok(Some(Arc::new(DictionaryArray::<arrow::datatypes::UInt32Type>::try_new(
                codes,
                values.clone(),
            )?)));
        }
        let Some(TextCodes { heads, codes }) = TextCodes::of(&array) else { return Ok(None) };
        let entries = take(&array, &heads, None)?;
        Ok(Some(Arc::new(DictionaryArray::new(codes, entries))))
    }

    fn position(&self, row: usize) -> Position {
        Position::Row(self.first + row as u64 + 1)
    }
}
