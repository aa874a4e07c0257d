//! The functions whose result can be any size, and a look at that size before they run.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use datafusion_expr::ColumnarValue;
use thence_files::{Error, ErrorKind, Result};

use crate::error::Ours;
use crate::limits::GENERATED_BYTES;

pub const NAMES: [&str; 7] =
    ["repeat", "lpad", "rpad", "range", "generate_series", "array_repeat", "array_resize"];

/// About how many bytes a call gives.
fn size(name: &str, arguments: &[ArrayRef]) -> Option<f64> {
    let numbers = |place: usize| {
        let own = arguments.get(place).filter(|own| own.data_type().is_integer())?;
        Some(
            cast(own, &DataType::Float64)
                .ok()?
                .as_primitive::<Float64Type>()
                .iter()
                .map(Option::unwrap_or_default)
                .collect::<Vec<_>>(),
        )
    };
    let (first, counts) = (arguments.first()?, || {
        numbers(1).map(|all| all.iter().map(|own| own.max(0.0)).sum::<f64>())
    });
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
            let (starts, ends, steps) = (numbers(0)?, numbers(1), numbers(2));
            let length = |(row, own): (usize, &f64)| {
                ends.as_ref().map_or(*own, |ends| ends[row] - own)
                    / steps.as_ref().map_or(1.0, |steps| steps[row])
            };
            8.0 * starts
                .iter()
                .enumerate()
                .map(length)
                .filter(|own| own.is_finite() && *own > 0.0)
                .sum::<f64>()
        }
    })
}

/// Fails if a call of the function `name` would make too much.
pub fn check_size(name: &str, arguments: &mut [ColumnarValue]) -> Result<()> {
    let bytes = size(name, &ColumnarValue::values_to_arrays(arguments).ours()?);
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
