//! Arithmetic as DuckDB does it: overflow fails, and division always gives a float.

use std::sync::Arc;

use arrow::array::{ArrowNativeTypeOp, AsArray, Datum, Float64Array};
use arrow::compute::kernels::numeric;
use arrow::compute::{binary, try_binary};
use arrow::datatypes::{
    DataType, Float64Type, Int32Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit,
};
use arrow::error::ArrowError;
use datafusion_expr::{Expr, ScalarUDF};

use crate::MapDataFusionError;
use crate::native::{Literals, Native, all, takes_integer};

/// The name of the function that multiplies an interval by a whole number.
pub const TIMES: &str = "interval_times";

/// The name of the function that wraps the argument of `sum` and `avg` while a query is planned, so
/// that true counts as 1.
pub const SUMMABLE: &str = "summable";

type Kernel = fn(&dyn Datum, &dyn Datum) -> Result<arrow::array::ArrayRef, ArrowError>;

/// Returns a function that displays a call as its operands with `sign` between them.
pub fn between(sign: &'static str) -> impl Fn(&[Expr]) -> String {
    move |operands| {
        let operands: Vec<String> =
            operands.iter().map(|operand| operand.schema_name().to_string()).collect();
        format!("({})", operands.join(&format!(" {sign} ")))
    }
}

pub fn functions() -> Vec<ScalarUDF> {
    let kernels: [(&str, Kernel); 3] =
        [("+", numeric::add), ("-", numeric::sub), ("*", numeric::mul)];
    let checked = kernels.map(|(sign, kernel)| {
        let types =
            |given: &[DataType], _: Literals<'_>| Some((given.to_vec(), given.first()?.clone()));
        Native::new(sign, "numbers", types, move |call| {
            let first = call.arguments[0].clone();
            let rest = &call.arguments[1..];
            rest.iter().try_fold(first, |result, next| kernel(&result, next)).map_df_err()
        })
        .spelled(between(sign))
    });
    let divide = Native::new(
        "/",
        "two numbers",
        |_, _| Some((vec![DataType::Float64; 2], DataType::Float64)),
        |call| {
            let [a, b] = [0, 1].map(|side| call.arguments[side].as_primitive::<Float64Type>());
            let quotients: Float64Array = binary(a, b, |a, b| a / b)?;
            Ok(Arc::new(quotients))
        },
    );
    let times = Native::new(
        TIMES,
        "an interval and a whole number",
        |given, _| {
            let interval = DataType::Interval(IntervalUnit::MonthDayNano);
            matches!(given, [_, count] if takes_integer(count))
                .then(|| (vec![interval.clone(), DataType::Int32], interval))
        },
        |call| {
            let spans = call.arguments[0].as_primitive::<IntervalMonthDayNanoType>();
            let counts = call.arguments[1].as_primitive::<Int32Type>();
            let times = |span: IntervalMonthDayNano, count: i32| {
                span.mul_checked(IntervalMonthDayNano::new(count, count, count.into()))
            };
            Ok(Arc::new(
                try_binary::<_, _, _, IntervalMonthDayNanoType>(spans, counts, times)
                    .map_df_err()?,
            ))
        },
    );
    let summable = Native::new(
        SUMMABLE,
        "one value",
        |given, _| {
            let summed_type = if *given.first()? == DataType::Boolean {
                DataType::Int64
            } else {
                given[0].clone()
            };
            Some((vec![summed_type.clone()], summed_type))
        },
        |call| Ok(call.arguments[0].clone()),
    );
    let summable = summable.spelled(|given| given[0].schema_name().to_string());
    all(checked.into_iter().chain([
        divide.spelled(between("/")),
        times.spelled(between("*")),
        summable,
    ]))
}
