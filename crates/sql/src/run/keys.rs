//! Columns as keys: to look rows up by, and to sort them by.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray, UInt32Array};
use arrow::buffer::NullBuffer;
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, Float32Type, Float64Type, Int64Type, UInt32Type};
use arrow::row::{RowConverter, Rows, SortField};
use thence_files::Result;
use thence_kernels::Keys;

use super::Batch;
use super::batch::Column;
use crate::error::Ours;

/// Which of a batch's columns make its key.
#[derive(Clone, Default)]
pub struct KeyColumns {
    pub columns: Vec<usize>,
    /// For each column, whether a null is a value like any other. If not, such a row has no key.
    pub nulls_match: Vec<bool>,
}

/// A column to sort by.
pub type SortKey = (usize, SortOptions);

/// Zero has one sign and NaN one spelling, which sorts last.
pub fn canonical(array: &ArrayRef) -> ArrayRef {
    match array.data_type() {
        DataType::Float64 => Arc::new(
            array
                .as_primitive::<Float64Type>()
                .unary::<_, Float64Type>(|x| if x.is_nan() { f64::NAN } else { x + 0.0 }),
        ),
        DataType::Float32 => Arc::new(
            array
                .as_primitive::<Float32Type>()
                .unary::<_, Float32Type>(|x| if x.is_nan() { f32::NAN } else { x + 0.0 }),
        ),
        _ => array.clone(),
    }
}

/// Rows as bytes that compare as the rows do.
pub fn comparable<'k>(keys: impl Iterator<Item = (&'k ArrayRef, SortOptions)>) -> Result<Rows> {
    let field = |(array, options): (&ArrayRef, _)| {
        (SortField::new_with_options(array.data_type().clone(), options), canonical(array))
    };
    let (fields, arrays): (Vec<_>, Vec<_>) = keys.map(field).unzip();
    RowConverter::new(fields).and_then(|converter| converter.convert_columns(&arrays)).ours()
}

/// Every row has a key, nulls and all.
pub fn whole(arrays: &[ArrayRef], rows: usize) -> Result<Keys> {
    if arrays.is_empty() { Ok(Keys::constant(rows)) } else { encoded(arrays, None) }
}

fn encoded(arrays: &[ArrayRef], nulls: Option<NullBuffer>) -> Result<Keys> {
    let rows = comparable(arrays.iter().map(|array| (array, SortOptions::default())))?
        .try_into_binary()?;
    let (offsets, bytes, _) =
        cast(&rows, &DataType::LargeBinary)?.as_binary::<i64>().clone().into_parts();
    Ok(Keys::from_array(&LargeBinaryArray::new(offsets, bytes, nulls)))
}

fn is_whole(data_type: &DataType) -> bool {
    (data_type.is_integer() && *data_type != DataType::UInt64)
        || crate::types::is_calendar(data_type)
}

/// Sorted or clustered text repeats for many rows, which then share one entry.
fn of_text(texts: &ArrayRef) -> Result<Keys> {
    let bytes = cast(texts, &DataType::LargeBinary)?;
    let bytes = bytes.as_binary::<i64>();
    let is_new = |row: usize| row == 0 || bytes.value(row) != bytes.value(row - 1);
    if bytes.null_count() > 0 || (0..bytes.len().min(64)).filter(|&row| is_new(row)).count() > 32 {
        return Ok(Keys::from_array(bytes));
    }
    let mut heads = Vec::new();
    let codes = UInt32Array::from_iter_values((0..bytes.len()).map(|row| {
        heads.extend(is_new(row).then(|| bytes.value(row)));
        heads.len() as u32 - 1
    }));
    Ok(Keys::from_array(&LargeBinaryArray::from_vec(heads)).with_codes(codes))
}

impl KeyColumns {
    /// The type of [`Keys::to_array`].
    pub fn data_type(&self, types: &[&DataType]) -> DataType {
        match (&self.columns[..], &self.nulls_match[..]) {
            ([], _) => DataType::Int64,
            (&[only], [false]) if is_whole(types[only]) => DataType::Int64,
            _ => DataType::LargeBinary,
        }
    }

    pub fn read(&self, batch: &Batch<'_>) -> Result<Keys> {
        if let (&[only], [false]) = (&self.columns[..], &self.nulls_match[..]) {
            if let Column::Stored(part, column, _) = &batch.columns[only]
                && let Some(coded) = part.coded(*column)?
            {
                let coded = coded.as_dictionary::<UInt32Type>();
                return Ok(Keys::from_array(&cast(coded.values(), &DataType::LargeBinary)?)
                    .with_codes(coded.keys().clone()));
            }
            let array = batch.array(only)?;
            if array.data_type().is_string() {
                return of_text(&array);
            } else if is_whole(array.data_type()) {
                return Ok(Keys::integers(
                    cast(&array, &DataType::Int64)?.as_primitive::<Int64Type>().clone(),
                ));
            }
        }
        let arrays = batch.arrays(self.columns.iter().copied())?;
        let strict = arrays.iter().zip(&self.nulls_match).filter(|(_, matches)| !**matches);
        match strict.fold(None, |nulls, (array, _)| {
            NullBuffer::union(nulls.as_ref(), array.logical_nulls().as_ref())
        }) {
            None => whole(&arrays, batch.rows),
            nulls => encoded(&arrays, nulls),
        }
    }
}
