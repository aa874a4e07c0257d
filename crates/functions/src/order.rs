//! How values compare. Every comparison, sort, group and join goes by these forms.
//!
//! Arrow compares the bits of a float, and the months, days and clock of an interval one after
//! another. In SQL the two zeros are equal, every NaN is one value above all numbers, intervals go
//! by their length, and a null inside a list or a struct comes last.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, make_array};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{
    DataType, Float32Type, Float64Type, IntervalMonthDayNano, IntervalMonthDayNanoType,
};
use arrow::row::{RowConverter, Rows, SortField};
use thence_error::Result;
use thence_kernels::calendar::DAY;

use crate::MapDataFusionError;
use crate::types::INTERVAL;

pub const ASCENDING: SortOptions = SortOptions { descending: false, nulls_first: false };

/// Whether Arrow would compare values of this type otherwise than SQL does.
pub fn has_sort_form(data_type: &DataType) -> bool {
    data_type.is_floating() || data_type.is_nested() || matches!(data_type, DataType::Interval(_))
}

pub(crate) fn sort_form_type(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Interval(_) => INTERVAL,
        nested if nested.is_nested() => DataType::Binary,
        other => other.clone(),
    }
}

/// Returns the *sort form* of `array`: values that Arrow compares as SQL compares the originals.
pub fn sort_form(array: &ArrayRef) -> Result<ArrayRef> {
    match array.data_type() {
        DataType::Interval(_) => Ok(normal(&cast(array, &INTERVAL)?)),
        nested if nested.is_nested() => {
            let rows = encode(vec![(normal(array), ASCENDING)])?.try_into_binary()?;
            let (offsets, bytes, _) = rows.into_parts();
            Ok(Arc::new(arrow::array::BinaryArray::new(offsets, bytes, array.logical_nulls())))
        }
        _ => Ok(canonical(array)),
    }
}

/// Returns `array` with one sign for zero and one bit pattern for NaN.
pub fn canonical(array: &ArrayRef) -> ArrayRef {
    macro_rules! floats {
        ($type:ty, $nan:expr) => {{
            let floats = array.as_primitive::<$type>();
            let values = floats.values().iter();
            if !values.fold(false, |any, x| any | x.is_nan() | ((*x == 0.0) & x.is_sign_negative()))
            {
                return array.clone();
            }
            Arc::new(floats.unary::<_, $type>(|x| if x.is_nan() { $nan } else { x + 0.0 }))
        }};
    }
    match array.data_type() {
        DataType::Float64 => floats!(Float64Type, f64::NAN),
        DataType::Float32 => floats!(Float32Type, f32::NAN),
        _ => array.clone(),
    }
}

/// An interval's length in nanoseconds, with a month as 30 days.
fn length(span: IntervalMonthDayNano) -> i128 {
    let days = i128::from(span.months) * 30 + i128::from(span.days);
    days * i128::from(DAY) + i128::from(span.nanoseconds)
}

/// Returns the *normal form* of `array`: values of the same type, in which equal values have equal
/// bits.
pub fn normal(array: &ArrayRef) -> ArrayRef {
    if let Some(spans) = array.as_primitive_opt::<IntervalMonthDayNanoType>() {
        return Arc::new(spans.unary::<_, IntervalMonthDayNanoType>(|span| {
            let days = length(span).div_euclid(DAY.into());
            let clock = length(span).rem_euclid(DAY.into());
            let months = days.div_euclid(30).clamp(i32::MIN.into(), i32::MAX.into());
            IntervalMonthDayNano::new(months as i32, (days - months * 30) as i32, clock as i64)
        }));
    } else if !array.data_type().is_nested() {
        return canonical(array);
    }
    let data = array.to_data();
    let children =
        data.child_data().iter().map(|child| normal(&make_array(child.clone())).to_data());
    let children = children.collect();
    make_array(data.into_builder().child_data(children).build().expect("the shape is unchanged"))
}

fn encode(keys: Vec<(ArrayRef, SortOptions)>) -> Result<Rows> {
    let field = |(array, options): (ArrayRef, _)| {
        (SortField::new_with_options(array.data_type().clone(), options), array)
    };
    let (fields, arrays): (Vec<_>, Vec<_>) = keys.into_iter().map(field).unzip();
    RowConverter::new(fields).and_then(|converter| converter.convert_columns(&arrays)).map_df_err()
}

/// Encodes rows as bytes that compare as the rows do.
pub fn comparable<'k>(keys: impl Iterator<Item = (&'k ArrayRef, SortOptions)>) -> Result<Rows> {
    encode(keys.map(|(array, options)| Ok((sort_form(array)?, options))).collect::<Result<_>>()?)
}

/// Encodes one column's values as bytes that compare as they do, with nulls last.
pub fn ascending(values: &ArrayRef) -> Result<Rows> {
    comparable([(values, ASCENDING)].into_iter())
}
