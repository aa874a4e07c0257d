//! The functions whose result can be any size, and a check of that size before they run.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, IntervalMonthDayNanoType, IntervalUnit, TimeUnit};
use datafusion_expr::ColumnarValue;
use thence_error::{Error, ErrorKind, Result};

use crate::MapDataFusionError;
use crate::limits::GENERATED_BYTES;

pub const NAMES: [&str; 7] =
    ["repeat", "lpad", "rpad", "range", "generate_series", "array_repeat", "array_resize"];

/// Converts values to floats: whole numbers as they are, and times and intervals as approximate
/// seconds.
fn magnitudes(values: &ArrayRef) -> Option<Vec<f64>> {
    let to = |values: &ArrayRef, data_type| cast(values, &data_type).ok();
    let (numbers, unit) = match values.data_type() {
        whole if whole.is_integer() => (values.clone(), 1.0),
        DataType::Date32 | DataType::Date64 | DataType::Timestamp(..) => (
            to(&to(values, DataType::Timestamp(TimeUnit::Microsecond, None))?, DataType::Int64)?,
            1e-6,
        ),
        DataType::Interval(_) => {
            let spans = to(values, DataType::Interval(IntervalUnit::MonthDayNano))?;
            let spans = spans
                .as_primitive::<IntervalMonthDayNanoType>()
                .iter()
                .map(Option::unwrap_or_default);
            let seconds = spans.map(|span| {
                86_400.0 * (30.0 * f64::from(span.months) + f64::from(span.days))
                    + 1e-9 * span.nanoseconds as f64
            });
            return Some(seconds.collect());
        }
        _ => return None,
    };
    let floats = to(&numbers, DataType::Float64)?;
    Some(
        floats
            .as_primitive::<Float64Type>()
            .iter()
            .map(|number| unit * number.unwrap_or_default())
            .collect(),
    )
}

/// Estimates the size of a call's result, in bytes.
fn size(name: &str, arguments: &[ArrayRef]) -> Option<f64> {
    let numbers = |index: usize| magnitudes(arguments.get(index)?);
    let first = arguments.first()?;
    let counts = || numbers(1).map(|all| all.iter().map(|count| count.max(0.0)).sum::<f64>());
    let item =
        || first.to_data().get_slice_memory_size().unwrap_or(0) as f64 / first.len().max(1) as f64;
    Some(match name {
        "lpad" | "rpad" => counts()?,
        "array_resize" => 8.0 * counts()?,
        "array_repeat" => item() * counts()?,
        "repeat" => {
            let lengths =
                cast(&arrow::compute::kernels::length::length(first).ok()?, &DataType::Float64)
                    .ok()?;
            lengths
                .as_primitive::<Float64Type>()
                .iter()
                .zip(numbers(1)?)
                .map(|(length, count)| length.unwrap_or(0.0) * count.max(0.0))
                .sum()
        }
        _ => {
            let starts = numbers(0)?;
            let ends = numbers(1);
            let steps = numbers(2);
            // Dates with no step go by days.
            let step = if first.data_type().is_temporal() { 86_400.0 } else { 1.0 };
            let length = |(row, start): (usize, &f64)| {
                ends.as_ref().map_or(*start, |ends| ends[row] - start)
                    / steps.as_ref().map_or(step, |steps| steps[row])
            };
            8.0 * starts
                .iter()
                .enumerate()
                .filter(|(row, _)| arguments.iter().all(|argument| argument.is_valid(*row)))
                .map(length)
                .filter(|length| length.is_finite() && *length > 0.0)
                .sum::<f64>()
        }
    })
}

/// Fails if a call of the function `name` would make more than [`GENERATED_BYTES`].
pub fn check_size(name: &str, arguments: &mut [ColumnarValue]) -> Result<()> {
    let bytes = size(name, &ColumnarValue::values_to_arrays(arguments).map_df_err()?);
    if bytes.is_some_and(|bytes| bytes > GENERATED_BYTES as f64) {
        Err(too_much(name))
    } else {
        Ok(())
    }
}

pub fn too_much(name: &str) -> Error {
    let message = format!("{name} would make more than {} MB at once", GENERATED_BYTES >> 20);
    Error::new(ErrorKind::Limit, message)
        .help("ask for less; FROM range(…) gives any number of rows")
}
