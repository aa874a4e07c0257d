//! `fill`: linear interpolation over a window's order.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array};
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::{DataType, Float64Type};
use thence_error::{Result, query_error};
use thence_functions::types::is_calendar;
use thence_functions::{exactly, ticks};

use super::frames::Sorted;

/// A column of numbers or times. Whole numbers keep their digits, so that the gaps between large
/// ones are exact.
enum Scale {
    Whole(Int64Array),
    Floats(Float64Array),
}

impl Scale {
    fn of(values: &ArrayRef) -> Result<Self> {
        let data_type = values.data_type();
        if is_calendar(data_type) || data_type.is_signed_integer() {
            return ticks(values).map(Self::Whole);
        }
        Ok(Self::Floats(exactly(values, &DataType::Float64)?.as_primitive::<Float64Type>().clone()))
    }

    fn is_finite(&self, row: usize) -> bool {
        match self {
            Self::Whole(values) => values.is_valid(row),
            Self::Floats(values) => values.is_valid(row) && values.value(row).is_finite(),
        }
    }

    fn gap(&self, from: usize, to: usize) -> f64 {
        match self {
            Self::Whole(values) => {
                (i128::from(values.value(to)) - i128::from(values.value(from))) as f64
            }
            Self::Floats(values) => values.value(to) - values.value(from),
        }
    }
}

/// The window's order, and the values.
fn scales(values: &ArrayRef, sorted: &Sorted<'_>) -> Result<[Scale; 2]> {
    let is_measured = |key: &&ArrayRef| {
        key.data_type().is_numeric() || is_calendar(key.data_type()) || key.data_type().is_null()
    };
    let Some(key) = sorted.only_key().filter(is_measured) else {
        return Err(query_error("fill needs a window that is ordered by one number or time"));
    };
    Ok([Scale::of(key)?, Scale::of(values)?])
}

/// The rows through which a line can be drawn.
pub fn points(values: &ArrayRef, sorted: &Sorted<'_>) -> Result<Vec<usize>> {
    let [xs, ys] = scales(values, sorted)?;
    Ok((0..values.len()).filter(|&row| xs.is_finite(row) && ys.is_finite(row)).collect())
}

/// Gives each null in `values` its place on the line through the values on either side of it, or at
/// an end through the two nearest. A partition with one value has it throughout.
pub fn fill(values: &ArrayRef, sorted: &Sorted<'_>) -> Result<ArrayRef> {
    let [xs, ys] = scales(values, sorted)?;
    let nulls = values.logical_nulls();
    // For each row to be filled: the row that it is measured from, and how far its value is from that.
    let mut steps = vec![None; values.len()];
    for partition in &sorted.partitions {
        let placed = || partition.clone().filter(|&row| xs.is_finite(row));
        let known: Vec<usize> = placed().filter(|&row| ys.is_finite(row)).collect();
        for row in placed().filter(|&row| nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))) {
            let before = known.partition_point(|&other| other < row).saturating_sub(1);
            let nearest = &known[before.min(known.len().saturating_sub(2))..];
            steps[row] = match *nearest {
                [from, to, ..] if xs.gap(from, to) != 0.0 => {
                    Some((from, ys.gap(from, to) * (xs.gap(from, row) / xs.gap(from, to))))
                }
                [from, ..] => Some((from, 0.0)),
                [] => None,
            };
        }
    }
    let filled: ArrayRef = match &ys {
        Scale::Whole(ys) => {
            let value =
                |(from, step): (usize, f64)| ys.value(from).checked_add(step.round() as i64);
            Arc::new(steps.iter().map(|step| step.and_then(value)).collect::<Int64Array>())
        }
        Scale::Floats(ys) => {
            let is_whole = values.data_type().is_integer();
            let value = |(from, step): (usize, f64)| {
                ys.value(from) + if is_whole { step.round() } else { step }
            };
            Arc::new(steps.iter().map(|step| step.map(value)).collect::<Float64Array>())
        }
    };
    let is_filled = BooleanArray::from_iter(steps.iter().map(|step| Some(step.is_some())));
    Ok(zip(&is_filled, &arrow::compute::cast(&filled, values.data_type())?, values)?)
}
