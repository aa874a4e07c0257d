//! Functions of numbers. DataFusion's compute a FLOAT in 32 bits, take whole numbers through
//! floats, and are simplified by laws that nulls and infinities break.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array};
use arrow::compute::{binary, cast, try_binary};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use arrow::error::ArrowError;
use datafusion_expr::ScalarUDF;
use datafusion_functions::math;
use thence_error::Result;

use crate::native::{
    Call, CallTypes, Literals, Native, all, for_each_row, takes_integer, takes_number,
};
use crate::{MapDataFusionError, exactly};

fn floats<'a>(call: &Call<'a>, index: usize) -> &'a Float64Array {
    call.arguments[index].as_primitive()
}

fn of_floats(counts: &'static [usize]) -> impl Fn(&[DataType], Literals<'_>) -> Option<CallTypes> {
    move |given, _| {
        let fits = counts.contains(&given.len()) && given.iter().all(takes_number);
        fits.then(|| (vec![DataType::Float64; given.len()], DataType::Float64))
    }
}

fn unary(name: &str, function: fn(f64) -> f64) -> Native {
    Native::new(name, "a number", of_floats(&[1]), move |call| {
        Ok(Arc::new(floats(&call, 0).unary::<_, Float64Type>(function)))
    })
}

fn of_pairs(call: &Call<'_>, function: fn(f64, f64) -> f64) -> Result<ArrayRef> {
    Ok(Arc::new(binary::<_, _, _, Float64Type>(floats(call, 0), floats(call, 1), function)?))
}

/// Returns a function that rounds a float to `places` decimal places, using `whole` to round to an
/// integer. A float that has no such digits is unchanged.
fn to_places(places: i64, whole: impl Fn(f64) -> f64) -> impl Fn(f64) -> f64 {
    let scale = 10f64.powi(places.unsigned_abs().min(400) as i32);
    move |number| {
        let rounded =
            if places < 0 { whole(number / scale) * scale } else { whole(number * scale) / scale };
        match rounded.is_finite() {
            true => rounded,
            false if places < 0 && number.is_finite() => 0.0,
            false => number,
        }
    }
}

/// Makes `round` of floats, or `trunc` of floats and whole numbers.
fn rounding(
    name: &'static str,
    whole: impl Fn(f64) -> f64 + Copy + Send + Sync + 'static,
) -> Native {
    let types = move |given: &[DataType], _: Literals<'_>| {
        let (number, places) = given.split_first()?;
        let is_ours = number.is_floating() || (number.is_integer() && name == "trunc");
        let fits = is_ours && places.len() <= 1 && places.iter().all(takes_integer);
        fits.then(|| ([number.clone(), DataType::Int64][..given.len()].to_vec(), number.clone()))
    };
    Native::new(name, "a number, and perhaps its decimal places", types, move |call| {
        let places =
            if call.arguments.len() > 1 { call.integers(1).clone() } else { vec![0].into() };
        let constant = places.iter().next().flatten().filter(|_| places.len() == 1);
        let each = || Int64Array::from_iter(for_each_row(&places).take(call.rows));
        if call.returns.is_floating() {
            let numbers = cast(&call.arguments[0], &DataType::Float64)?;
            let numbers = numbers.as_primitive::<Float64Type>();
            let rounded: Float64Array = match constant {
                Some(places) => numbers.unary(to_places(places, whole)),
                None => {
                    binary(numbers, &each(), |number, places| to_places(places, whole)(number))?
                }
            };
            return Ok(cast(&rounded, call.returns)?);
        }
        let numbers = cast(&call.arguments[0], &DataType::Decimal128(38, 0))?;
        let cut = |number: i128, places: i64| {
            number - number % 10i128.pow(places.clamp(-30, 0).unsigned_abs() as u32)
        };
        let cut = binary::<_, _, _, Decimal128Type>(
            numbers.as_primitive::<Decimal128Type>(),
            &each(),
            cut,
        )?;
        exactly(
            &(Arc::new(cut.with_data_type(DataType::Decimal128(38, 0))) as ArrayRef),
            call.returns,
        )
    })
}

/// Makes the operator `<<`, which fails if it would lose bits, or `>>`.
fn shift(sign: &'static str) -> Native {
    let shifted = move |number: i64, bits: i64| match (sign, u32::try_from(bits)) {
        (">>", Ok(bits @ ..64)) => Ok(number >> bits),
        (">>", _) => Ok(0),
        (_, Ok(_)) if number == 0 => Ok(0),
        (_, Ok(bits)) if number > 0 && bits < number.leading_zeros() => Ok(number << bits),
        _ => Err(ArrowError::ArithmeticOverflow(String::new())),
    };
    let types =
        |given: &[DataType], _: Literals<'_>| Some((given.to_vec(), given.first()?.clone()));
    Native::new(sign, "whole numbers", types, move |call| {
        let [numbers, bits] = [0, 1].map(|index| exactly(&call.arguments[index], &DataType::Int64));
        let numbers = numbers?;
        let bits = bits?;
        let result = try_binary::<_, _, _, Int64Type>(
            numbers.as_primitive::<Int64Type>(),
            bits.as_primitive::<Int64Type>(),
            shifted,
        );
        exactly(&(Arc::new(result.map_df_err()?) as ArrayRef), call.returns)
    })
    .spelled(crate::arithmetic::between(sign))
}

pub fn functions() -> Vec<ScalarUDF> {
    let log =
        Native::new("log", "a number, perhaps after a base", of_floats(&[1, 2]), |call| match call
            .arguments
        {
            [_] => Ok(Arc::new(floats(&call, 0).unary::<_, Float64Type>(f64::log10))),
            _ => of_pairs(&call, |base, number| number.log10() / base.log10()),
        });
    let power =
        Native::new("power", "two numbers", of_floats(&[2]), |call| of_pairs(&call, f64::powf));
    all([
        unary("exp", f64::exp),
        unary("sinh", f64::sinh),
        unary("cosh", f64::cosh),
        unary("ln", f64::ln),
        unary("log2", f64::log2),
        unary("log10", f64::log10),
        log,
        power,
        rounding("round", f64::round).with_constant(1).or(math::round()),
        rounding("trunc", f64::trunc).with_constant(1).or(math::trunc()),
        shift("<<"),
        shift(">>"),
    ])
}
