//! Times as counts from 1970, and back.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use datafusion_expr::ScalarUDF;
use thence_error::{Result, query_error};
use thence_kernels::Unit;
use thence_kernels::calendar::{DAY, SECOND};

use crate::native::{Call, Literals, Native, all, takes_integer};
use crate::types::{TIMESTAMP, is_calendar, tick};
use crate::{ticks, types};

/// Each time as nanoseconds from 1970.
pub fn nanos(times: &ArrayRef) -> Result<impl Iterator<Item = Option<i128>> + use<>> {
    let tick = i128::from(tick(times.data_type()));
    let ticks = ticks(times)?;
    Ok((0..ticks.len())
        .map(move |row| ticks.is_valid(row).then(|| i128::from(ticks.value(row)) * tick)))
}

/// The inverse of [`nanos`]. Times round down to the type's unit.
pub fn times(nanos: impl Iterator<Item = Result<Option<i128>>>, to: &DataType) -> Result<ArrayRef> {
    let tick = tick(to);
    let max_ticks = if *to == DataType::Date32 { i32::MAX.into() } else { i64::MAX };
    let ticks = |nanos: i128| {
        // Dividing 128 bits is slow, and nearly all times fit in 64.
        let ticks = i64::try_from(nanos)
            .map_or_else(|_| nanos.div_euclid(tick.into()), |n| n.div_euclid(tick).into());
        let ticks =
            i64::try_from(ticks).ok().filter(|ticks| (-max_ticks..=max_ticks).contains(ticks));
        ticks
            .ok_or_else(|| query_error(format!("the time is out of range for {}", types::name(to))))
    };
    let ticks = nanos.map(|nanos| nanos?.map(ticks).transpose()).collect::<Result<Int64Array>>()?;
    Ok(cast(&ticks, to)?)
}

fn count(call: &Call<'_>, unit: i64) -> Result<ArrayRef> {
    let tick = tick(call.arguments[0].data_type());
    let ticks = ticks(&call.arguments[0])?;
    Ok(Arc::new(match unit / tick {
        0 => ticks.try_unary::<_, Int64Type, _>(|n| {
            n.checked_mul(tick / unit).ok_or_else(|| query_error("the count is too large"))
        })?,
        ratio => ticks.unary(|n| n.div_euclid(ratio)),
    }))
}

fn moment(call: &Call<'_>, unit: i64) -> Result<ArrayRef> {
    let counts = ticks(&call.arguments[0])?;
    times(
        counts.iter().map(|count| Ok(count.map(|count| i128::from(count) * i128::from(unit)))),
        call.returns,
    )
}

pub fn functions() -> Vec<ScalarUDF> {
    let milli = Unit::Milli.nanos();
    let units = [
        ("nanos", 1),
        ("micros", 1_000),
        ("millis", milli),
        ("seconds", SECOND),
        ("minutes", 60 * SECOND),
        ("hours", 3_600 * SECOND),
        ("days", DAY),
    ];
    let pairs = units.into_iter().flat_map(|(name, unit)| {
        let to = |given: &[DataType], _: Literals<'_>| match given {
            [time] if is_calendar(time) => Some((given.to_vec(), DataType::Int64)),
            [millis] => takes_integer(millis).then(|| (vec![DataType::Int64], DataType::Int64)),
            _ => None,
        };
        let from = move |given: &[DataType], _: Literals<'_>| {
            let returns =
                if unit == 1 { DataType::Timestamp(TimeUnit::Nanosecond, None) } else { TIMESTAMP };
            matches!(given, [n] if takes_integer(n)).then(|| (vec![DataType::Int64], returns))
        };
        [
            Native::new(
                &format!("to_epoch_{name}"),
                "a time, or milliseconds since 1970",
                to,
                move |call| count(&call, unit),
            ),
            Native::new(&format!("from_epoch_{name}"), "a whole number", from, move |call| {
                moment(&call, unit)
            }),
        ]
    });
    // DuckDB's `epoch_ms` converts in either direction, according to its argument's type.
    let either = Native::new(
        "epoch_ms",
        "a time or a whole number",
        |given, _| match given {
            [time] if is_calendar(time) => Some((given.to_vec(), DataType::Int64)),
            [millis] => takes_integer(millis).then(|| (vec![DataType::Int64], TIMESTAMP)),
            _ => None,
        },
        move |call| {
            if call.returns.is_integer() { count(&call, milli) } else { moment(&call, milli) }
        },
    );
    let seconds = Native::new(
        "to_unixtime",
        "a time",
        |given, _| {
            matches!(given, [time] if is_calendar(time)).then(|| (given.to_vec(), DataType::Int64))
        },
        |call| count(&call, SECOND),
    );
    all(pairs.chain([either, seconds.or(datafusion_functions::datetime::to_unixtime())]))
}
