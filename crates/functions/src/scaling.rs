//! An interval times a fraction, or over a number.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, IntervalMonthDayNanoArray};
use arrow::datatypes::{DataType, Float64Type, IntervalMonthDayNano, IntervalMonthDayNanoType};
use datafusion_expr::{Expr, ScalarUDF};
use thence_error::{Error, Result, query_error};
use thence_kernels::calendar::DAY;

use crate::native::{Call, Literals, Native, all, takes_number};
use crate::types::{INTERVAL, is_length};
use crate::{exactly, ticks};

pub const INTERVAL_TIMES: &str = "interval times";
pub const INTERVAL_OVER: &str = "interval over";

/// Applies a row's number to one field of its interval.
type Scale = fn(f64, f64) -> f64;

fn out_of_range() -> Error {
    query_error("the interval is out of range").help("check for a division by zero")
}

fn whole<T: TryFrom<i128>>(count: f64) -> Result<T> {
    let count = Some(count).filter(|count| count.is_finite()).ok_or_else(out_of_range)?;
    T::try_from(count as i128).map_err(|_| out_of_range())
}

/// A fraction of a month goes to the days, at 30 to the month, and a fraction of a day to the
/// microseconds.
fn scaled(span: IntervalMonthDayNano, scale: impl Fn(f64) -> f64) -> Result<IntervalMonthDayNano> {
    let months = scale(span.months.into());
    // A third of a month is ten days, and not a hair less.
    let spare_days = months.fract() * 30.0;
    let spare_days = Some(spare_days.round())
        .filter(|days| (days - spare_days).abs() < 1e-12)
        .unwrap_or(spare_days);
    let days = scale(span.days.into());
    let spare = days.fract() + spare_days.fract();
    let micros = (scale(span.nanoseconds as f64) + spare.fract() * DAY as f64) / 1e3;
    Ok(IntervalMonthDayNano::new(
        whole(months)?,
        whole(days.trunc() + spare_days.trunc() + spare.trunc())?,
        whole::<i64>(micros.round())?.checked_mul(1_000).ok_or_else(out_of_range)?,
    ))
}

fn run(call: Call<'_>, scale: Scale) -> Result<ArrayRef> {
    let numbers = call.arguments[1].as_primitive::<Float64Type>();
    if let Some(spans) = call.arguments[0].as_primitive_opt::<IntervalMonthDayNanoType>() {
        let one = |(span, number)| scaled(span, |field| scale(field, number));
        let spans =
            spans.iter().zip(numbers).map(|(span, number)| span.zip(number).map(one).transpose());
        return Ok(Arc::new(spans.collect::<Result<IntervalMonthDayNanoArray>>()?));
    }
    let one = |(ticks, number): (i64, f64)| whole::<i64>(scale(ticks as f64, number).round());
    let elapsed = ticks(&call.arguments[0])?;
    let elapsed =
        elapsed.iter().zip(numbers).map(|(ticks, number)| ticks.zip(number).map(one).transpose());
    exactly(&(Arc::new(elapsed.collect::<Result<Int64Array>>()?) as ArrayRef), call.returns)
}

pub fn functions() -> Vec<ScalarUDF> {
    let types = |given: &[DataType], _: Literals<'_>| {
        let [span, number] = given else { return None };
        let kept = if let DataType::Duration(_) = span { span.clone() } else { INTERVAL };
        (is_length(span) && takes_number(number))
            .then(|| (vec![kept.clone(), DataType::Float64], kept))
    };
    let function = |name, sign: &'static str, scale: Scale| {
        let spell = move |given: &[Expr]| {
            format!("{} {sign} {}", given[0].schema_name(), given[1].schema_name())
        };
        Native::new(name, "an interval and a number", types, move |call| run(call, scale))
            .spelled(spell)
    };
    all([
        function(INTERVAL_TIMES, "*", |field, number| field * number),
        function(INTERVAL_OVER, "/", |field, number| field / number),
    ])
}
