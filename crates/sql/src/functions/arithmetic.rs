//! Whole-number arithmetic that fails on overflow, and division that always gives a float.

use std::sync::Arc;

use arrow::array::{AsArray, Datum, Float64Array};
use arrow::compute::binary;
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Float64Type};
use arrow::error::ArrowError;
use datafusion_expr::{Expr, ScalarUDF};

use super::native::{Literals, Native, all};
use crate::error::Ours;

type Kernel = fn(&dyn Datum, &dyn Datum) -> Result<arrow::array::ArrayRef, ArrowError>;

fn between(sign: &'static str) -> impl Fn(&[Expr]) -> String {
    move |operands| format!("({} {sign} {})", operands[0].schema_name(), operands[1].schema_name())
}

pub fn functions() -> Vec<ScalarUDF> {
    let kernels: [(&str, Kernel); 3] =
        [("+", numeric::add), ("-", numeric::sub), ("*", numeric::mul)];
    let checked = kernels.map(|(sign, kernel)| {
        let types =
            |given: &[DataType], _: Literals<'_>| Some((given.to_vec(), given.first()?.clone()));
        Native::new(sign, "two numbers", types, move |call| {
            kernel(&call.arguments[0], &call.arguments[1]).ours()
        })
        .spelled(between(sign))
    });
    let divide = Native::new(
        "/",
        "two numbers",
        |_, _| Some((vec![DataType::Float64; 2], DataType::Float64)),
        |call| {
            let [a, b] = [0, 1].map(|side| call.arguments[side].as_primitive::<Float64Type>());
            // The processor's own NaN is negative, and would compare as less than any number.
            let quotients: Float64Array =
                binary(a, b, |a, b| if (a / b).is_nan() { f64::NAN } else { a / b })?;
            Ok(Arc::new(quotients))
        },
    );
    all(checked.into_iter().chain([divide.spelled(between("/"))]))
}
