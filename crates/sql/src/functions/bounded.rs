//! DataFusion's functions whose result can be any size, each with a look at that size first.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Float64Type};
use datafusion_common::Result as Planned;
use datafusion_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};
use thence_files::{Error, ErrorKind};

use crate::error::external;
use crate::limits::GENERATED_BYTES;

const NAMES: [&str; 7] =
    ["repeat", "lpad", "rpad", "range", "generate_series", "array_repeat", "array_resize"];

#[derive(Debug, PartialEq, Eq, Hash)]
struct Bounded(Arc<ScalarUDF>);

pub fn bounded(function: Arc<ScalarUDF>) -> Arc<ScalarUDF> {
    if NAMES.contains(&function.name()) { Arc::new(Bounded(function).into()) } else { function }
}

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

impl ScalarUDFImpl for Bounded {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn aliases(&self) -> &[String] {
        self.0.aliases()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, given: &[DataType]) -> Planned<Vec<DataType>> {
        self.0.coerce_types(given)
    }

    fn return_type(&self, given: &[DataType]) -> Planned<DataType> {
        self.0.return_type(given)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Planned<FieldRef> {
        self.0.return_field_from_args(arguments)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        if size(self.name(), &ColumnarValue::values_to_arrays(&call.args)?)
            .is_some_and(|own| own > GENERATED_BYTES as f64)
        {
            let message = format!(
                "{} would make more than {} MB at once",
                self.name(),
                GENERATED_BYTES >> 20
            );
            return Err(external(
                Error::new(ErrorKind::Limit, message)
                    .help("ask for less; FROM range(…) gives any number of rows"),
            ));
        }
        self.0.invoke_with_args(call)
    }
}
