//! Turns columns into keys, to look rows up by and to sort them by.

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray, UInt32Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::{SortOptions, cast, take};
use arrow::datatypes::{DataType, Int64Type, UInt32Type};
use thence_error::Result;
use thence_functions::order::comparable;
use thence_kernels::{KeyTable, Keys, NO_KEY, TextCodes};

use crate::Batch;
use crate::batch::BatchColumn;

/// Which of a batch's columns make its key.
#[derive(Clone, Default)]
pub struct KeyColumns {
    pub columns: Vec<usize>,
    /// For each column, whether a null is a value like any other. If not, such a row has no key.
    pub nulls_match: Vec<bool>,
}

/// A column to sort by.
pub type SortKey = (usize, SortOptions);

/// Encodes a key for every row, treating null as a value like any other.
pub fn whole(arrays: &[ArrayRef], rows: usize) -> Result<Keys> {
    if arrays.is_empty() { Ok(Keys::constant(rows)) } else { encoded(arrays, None) }
}

/// As [`whole`], and quicker for one column of whole numbers. See [`Keys::integers_or_null`].
pub fn of_groups(arrays: &[ArrayRef], rows: usize) -> Result<Keys> {
    match arrays {
        [only] if is_whole(only.data_type()) => {
            Ok(Keys::integers_or_null(cast(only, &DataType::Int64)?.as_primitive().clone()))
        }
        _ => whole(arrays, rows),
    }
}

fn encoded(arrays: &[ArrayRef], nulls: Option<NullBuffer>) -> Result<Keys> {
    let rows = comparable(arrays.iter().map(|array| (array, SortOptions::default())))?
        .try_into_binary()?;
    let (offsets, bytes, _) =
        cast(&rows, &DataType::LargeBinary)?.as_binary::<i64>().clone().into_parts();
    Ok(Keys::from_array(&LargeBinaryArray::new(offsets, bytes, nulls)))
}

pub fn is_whole(data_type: &DataType) -> bool {
    (data_type.is_integer() && *data_type != DataType::UInt64)
        || thence_functions::types::is_calendar(data_type)
}

/// Makes keys from text. Rows that repeat a text share its entry.
fn of_text(texts: &ArrayRef) -> Result<Keys> {
    let Some(TextCodes { heads, codes }) = TextCodes::of(texts) else {
        return Ok(Keys::from_array(&cast(texts, &DataType::LargeBinary)?));
    };
    let entries = cast(&take(texts, &heads, None)?, &DataType::LargeBinary)?;
    Ok(Keys::from_array(&entries).with_codes(codes))
}

/// Returns an integer code for each row of a column, and a count that every code is below. Equal
/// values may have several codes.
fn codes(batch: &Batch<'_>, column: usize, max_codes: usize) -> Result<(Vec<u32>, usize)> {
    let with_nulls = |mut codes: Vec<u32>, count: usize, nulls: Option<NullBuffer>| {
        nulls.iter().for_each(|validity| {
            (!validity.inner()).set_indices().for_each(|row| codes[row] = count as u32)
        });
        Ok((codes, count + 1))
    };
    if let BatchColumn::Matched(matched_rows, matched_column, row_indices) = &batch.columns[column]
        && let count = matched_rows.arrays()[*matched_column].len()
        && count <= max_codes
    {
        return with_nulls(row_indices.values().to_vec(), count, row_indices.nulls().cloned());
    }
    let keys = KeyColumns { columns: vec![column], nulls_match: vec![false] }.read(batch)?;
    if let Some(entries) = keys.shared_entries().filter(|_| keys.entry_count() <= max_codes) {
        return with_nulls(entries.values().to_vec(), keys.entry_count(), entries.nulls().cloned());
    }
    if let Some(numbers) = keys.as_integers()
        && let Some((min, max)) = arrow::compute::min(numbers).zip(arrow::compute::max(numbers))
        && max.abs_diff(min) < max_codes as u64
    {
        let codes = numbers.values().iter().map(|number| number.wrapping_sub(min) as u32).collect();
        return with_nulls(codes, (max - min) as usize + 1, numbers.nulls().cloned());
    }
    let mut table = KeyTable::default();
    let mut codes = table.intern(&keys);
    codes.iter_mut().for_each(|code| *code = (*code).min(table.count() as u32));
    Ok((codes, table.count() + 1))
}

/// Returns each row's group by these columns, numbered in order of appearance, and each group's
/// first row. Two groups may have equal keys. Rows that are not `marked` have the number after the
/// last group's.
pub fn distinct(
    batch: &Batch<'_>,
    columns: &[usize],
    marked: Option<&BooleanBuffer>,
) -> Result<(Vec<u32>, UInt32Array)> {
    let max_codes = (2 * batch.rows).max(1_024);
    let (mut groups, mut count) = columns.first().map_or_else(
        || Ok((vec![0; batch.rows], 1)),
        |&first_column| codes(batch, first_column, max_codes),
    )?;
    if columns.is_empty() && marked.is_none() {
        return Ok((groups, (0..batch.rows.min(1) as u32).collect()));
    }
    for &column in columns.iter().skip(1) {
        let (column_codes, span) = codes(batch, column, max_codes)?;
        if count * span <= max_codes {
            groups
                .iter_mut()
                .zip(column_codes)
                .for_each(|(group, code)| *group = *group * span as u32 + code);
            count *= span;
        } else {
            let mut table = KeyTable::default();
            let pairs = groups
                .iter()
                .zip(column_codes)
                .map(|(&group, code)| i64::from(group) * span as i64 + i64::from(code));
            groups =
                table.intern(&Keys::integers(arrow::array::Int64Array::from_iter_values(pairs)));
            count = table.count();
        }
    }
    let unmarked = marked.map(|mask| !mask);
    unmarked.iter().flat_map(BooleanBuffer::set_indices).for_each(|row| groups[row] = count as u32);
    let mut renumbered = vec![NO_KEY; count + 1];
    let mut heads = Vec::new();
    renumbered[count] = 0;
    for (row, group) in (0..).zip(&mut groups) {
        let new_id = &mut renumbered[*group as usize];
        if *new_id == NO_KEY {
            *new_id = heads.len() as u32;
            heads.push(row);
        }
        *group = *new_id;
    }
    unmarked
        .iter()
        .flat_map(BooleanBuffer::set_indices)
        .for_each(|row| groups[row] = heads.len() as u32);
    Ok((groups, heads.into()))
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
            if let BatchColumn::Stored(part, column, decoded) = &batch.columns[only]
                && let Some(coded) = decoded.coded(part, *column)?
            {
                let coded = coded.as_dictionary::<UInt32Type>();
                return Ok(Keys::from_array(&cast(coded.values(), &DataType::LargeBinary)?)
                    .with_codes(coded.keys().clone()));
            }
            if let BatchColumn::Matched(matched_rows, column, row_indices) = &batch.columns[only]
                && let entries = &matched_rows.arrays()[*column]
                && entries.data_type().is_string()
                && entries.null_count() == 0
                && entries.len() <= batch.rows
            {
                return Ok(Keys::from_array(&cast(entries, &DataType::LargeBinary)?)
                    .with_codes(row_indices.clone()));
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
