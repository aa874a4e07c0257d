//! `date_trunc`, `time_bucket` and `date_bin`, which give the start of the bucket that holds a
//! time. A bucket never holds a time after its start plus its width, and a later time never has an
//! earlier bucket.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, new_null_array};
use arrow::datatypes::{DataType, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType};
use datafusion_expr::ScalarUDF;
use datafusion_functions::datetime;
use thence_error::{Result, query_error};
use thence_kernels::calendar::DAY;

use crate::clocks::{clocks, date, midnight, month_number, time_type};
use crate::epochs::{nanos, times};
use crate::native::{
    Call, CallTypes, Literals, Native, all, for_each_row, takes_integer, takes_text,
};
use crate::parts::TimePart;
use crate::types::{INTERVAL, TIMESTAMP, tick, zone_of};
use crate::widths::BucketWidth;
use crate::{exactly, ticks};

/// 2000-01-03, a Monday, from which DuckDB counts buckets. Those of months count from the 1st.
const MONDAY: i128 = 10_959 * DAY as i128;

fn starts(
    values: &ArrayRef,
    width: BucketWidth,
    origin: i128,
    returns: &DataType,
) -> Result<ArrayRef> {
    let zone = zone_of(returns);
    let tick = i128::from(tick(returns));
    // Most buckets are a whole number of the column's own ticks, which is far quicker to count in.
    if let (None, BucketWidth::Clock(length) | BucketWidth::Elapsed(length)) = (zone, width)
        && length % tick == 0
        && origin % tick == 0
        && let (Ok(length), Ok(phase)) =
            (i64::try_from(length / tick), i64::try_from(origin.rem_euclid(length) / tick))
    {
        let start = |ticks: i64| ticks.saturating_sub(ticks.wrapping_sub(phase).rem_euclid(length));
        return exactly(
            &(Arc::new(ticks(values)?.unary::<_, Int64Type>(start)) as ArrayRef),
            returns,
        );
    }
    times(nanos(values)?.map(|time| Ok(time.map(|time| width.start(time, origin, zone)))), returns)
}

fn date_trunc(call: Call<'_>) -> Result<ArrayRef> {
    let Some(name) = call.word(0)? else { return Ok(new_null_array(call.returns, call.rows)) };
    starts(&call.arguments[1], TimePart::named(name)?.width()?, MONDAY, call.returns)
}

fn time_bucket(call: Call<'_>) -> Result<ArrayRef> {
    if let Some(widths) = call.arguments[0].as_primitive_opt::<Int64Type>() {
        let start = |(time, width): (i64, i64)| {
            let start = (width > 0).then(|| time.checked_sub(time.rem_euclid(width))).flatten();
            start.ok_or_else(|| query_error("a bucket's width must be positive"))
        };
        let pairs = call.integers(1).iter().zip(for_each_row(widths));
        let starts = pairs.map(|(time, width)| time.zip(width).map(start).transpose());
        return Ok(Arc::new(starts.collect::<Result<Int64Array>>()?));
    }
    let widths = call.arguments[0].as_primitive::<IntervalMonthDayNanoType>();
    if let ([_, values], 1, 0) = (call.arguments, widths.len(), widths.null_count()) {
        return starts(values, BucketWidth::of(widths.value(0))?, MONDAY, call.returns);
    }
    let zone = zone_of(call.returns);
    let mut origins = call.arguments.get(2).map(clocks).transpose()?;
    let pairs = nanos(&call.arguments[1])?.zip(for_each_row(widths));
    let starts = pairs.map(|(time, width)| {
        let origin = origins.as_mut().map_or(Some(MONDAY), |origins| origins.next().flatten());
        let start = |((time, width), origin)| Ok(BucketWidth::of(width)?.start(time, origin, zone));
        time.zip(width).zip(origin).map(start).transpose()
    });
    times(starts, call.returns)
}

/// Buckets of elapsed time, or of months, that count from an origin whatever the clocks do.
fn date_bin(call: Call<'_>) -> Result<ArrayRef> {
    let widths = call.arguments[0].as_primitive::<IntervalMonthDayNanoType>();
    let mut origins = call.arguments.get(2).map(nanos).transpose()?;
    let pairs = nanos(&call.arguments[1])?.zip(for_each_row(widths));
    let start = |((time, width), origin): ((i128, IntervalMonthDayNano), i128)| {
        let BucketWidth::Months(months) = BucketWidth::of(width)? else {
            return Ok(BucketWidth::of(width)?.edge(time, origin));
        };
        let moved = |count: i64| {
            origin - midnight(date(origin)) + midnight(date(origin).add_months(count * months))
        };
        let count = (month_number(date(time)) - month_number(date(origin))).div_euclid(months);
        Ok(if moved(count) > time { moved(count - 1) } else { moved(count) })
    };
    let starts = pairs.map(|(time, width)| {
        let origin = origins.as_mut().map_or(Some(0), |origins| origins.next().flatten());
        time.zip(width).zip(origin).map(start).transpose()
    });
    times(starts, call.returns)
}

fn bucket_types(given: &[DataType], _: Literals<'_>) -> Option<CallTypes> {
    match given {
        [width, time] if width.is_integer() && takes_integer(time) => {
            Some((vec![DataType::Int64; 2], DataType::Int64))
        }
        [width, rest @ ..]
            if (matches!(width, DataType::Interval(_)) || takes_text(width))
                && matches!(rest.len(), 1 | 2) =>
        {
            let has_hours = rest.iter().any(|time| matches!(time, DataType::Timestamp(..)));
            let time = if has_hours { with_hours } else { time_type };
            let rest = rest.iter().map(time).collect::<Option<Vec<_>>>()?;
            Some(([&[INTERVAL], &rest[..]].concat(), rest[0].clone()))
        }
        _ => None,
    }
}

/// Returns an argument's [`time_type`], except that a date becomes a timestamp.
fn with_hours(time: &DataType) -> Option<DataType> {
    time_type(time).map(|time| if time == DataType::Date32 { TIMESTAMP } else { time })
}

pub fn functions() -> Vec<ScalarUDF> {
    let trunc_types = |given: &[DataType], _: Literals<'_>| match given {
        [part, time] if takes_text(part) => {
            Some((vec![DataType::Utf8, with_hours(time)?], with_hours(time)?))
        }
        _ => None,
    };
    let bin_types = |given: &[DataType], literals: Literals<'_>| {
        let (mut wanted, _) = bucket_types(given, literals)?;
        wanted[1] = with_hours(&wanted[1])?;
        Some((wanted.clone(), wanted.remove(1)))
    };
    all([
        Native::new("date_trunc", "a part such as 'day', and a time", trunc_types, date_trunc)
            .with_constant(0)
            .or(datetime::date_trunc()),
        Native::new(
            "time_bucket",
            "an interval, a time and perhaps an origin, or two whole numbers",
            bucket_types,
            time_bucket,
        )
        .with_constant(0),
        Native::new("date_bin", "an interval, a time and perhaps an origin", bin_types, date_bin)
            .with_constant(0)
            .or(datetime::date_bin()),
    ])
}
