//! Months, buckets and zones. A time that has a zone goes by that zone's calendar.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array};
use arrow::datatypes::{
    DataType, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit, TimeUnit,
};
use datafusion_expr::ScalarUDF;
use thence_files::Result;
use thence_kernels::calendar::{DAY, Date, SECOND};
use thence_kernels::{Reading, Zone};

use super::epochs::{nanos, times};
use super::native::{Call, Native, all, takes_integer, takes_text};
use crate::error::wrong;
use crate::types::{TIMESTAMP, is_calendar};

/// 2000-01-03, a Monday, from which DuckDB counts buckets. Those of months count from the 1st.
const ORIGIN: i128 = 10_959 * DAY as i128;

fn date(nanos: i128) -> Date {
    Date::from_days(nanos.div_euclid(DAY.into()) as i64)
}

fn midnight(date: Date) -> i128 {
    i128::from(date.days()) * i128::from(DAY)
}

fn month_number(nanos: i128) -> i64 {
    date(nanos).year * 12 + i64::from(date(nanos).month) - 1
}

fn month_end(date: Date) -> Date {
    Date::month_end(date.year, date.month).expect("the month exists")
}

fn zone_of(data_type: &DataType) -> Option<Zone> {
    match data_type {
        DataType::Timestamp(_, Some(name)) if &**name != "UTC" => name.parse().ok(),
        _ => None,
    }
}

/// What the local clock shows at each time.
fn clocks(array: &ArrayRef) -> Result<impl Iterator<Item = Option<i128>> + use<>> {
    let zone = zone_of(array.data_type());
    Ok(nanos(array)?
        .map(move |time| Some(zone.map_or(time?, |zone| zone.to_local(time.unwrap_or(0))))))
}

/// The inverse of [`clocks`].
fn from_clocks(
    clocks: impl Iterator<Item = Result<Option<i128>>>,
    to: &DataType,
) -> Result<ArrayRef> {
    let zone = zone_of(to);
    let instant = |clock| zone.map_or(clock, |zone| zone.to_instant(clock, Reading::Earlier));
    times(clocks.map(|clock| Ok(clock?.map(instant))), to)
}

/// The type in which an argument is a time. Text is read as a timestamp.
fn time_type(given: &DataType) -> Option<DataType> {
    if is_calendar(given) { Some(given.clone()) } else { takes_text(given).then_some(TIMESTAMP) }
}

/// A month's last day goes to a month's last day, so that period ends stay period ends.
fn add_months(call: Call<'_>) -> Result<ArrayRef> {
    let moved = |(clock, months): (i128, i64)| {
        if months.abs() > 1_200_000 {
            return Err(wrong("the time is out of range"));
        }
        let (from, to) = (date(clock), date(clock).add_months(months));
        Ok(clock - midnight(from)
            + midnight(if from == month_end(from) { month_end(to) } else { to }))
    };
    let pairs = clocks(&call.arguments[0])?.zip(call.arguments[1].as_primitive::<Int64Type>());
    from_clocks(pairs.map(|(clock, months)| clock.zip(months).map(moved).transpose()), call.returns)
}

fn bucket(width: IntervalMonthDayNano, time: i128, origin: i128) -> Result<i128> {
    let fixed = i128::from(width.days) * i128::from(DAY) + i128::from(width.nanoseconds);
    match (i64::from(width.months), fixed) {
        (0, 1..) => Ok(time - (time - origin).rem_euclid(fixed)),
        (months @ 1.., 0) => {
            let past = (month_number(time) - month_number(origin)).rem_euclid(months);
            Ok(midnight(Date { day: 1, ..date(time) }.add_months(-past)))
        }
        _ => Err(wrong("a bucket's width must be positive, and either all months or none")),
    }
}

fn time_bucket(call: Call<'_>) -> Result<ArrayRef> {
    if let Some(widths) = call.arguments[0].as_primitive_opt::<Int64Type>() {
        let start = |(width, time): (i64, i64)| {
            let start = (width > 0).then(|| time.checked_sub(time.rem_euclid(width))).flatten();
            start.ok_or_else(|| wrong("a bucket's width must be positive"))
        };
        let pairs = widths.iter().zip(call.arguments[1].as_primitive::<Int64Type>());
        return Ok(Arc::new(
            pairs
                .map(|(width, time)| width.zip(time).map(start).transpose())
                .collect::<Result<Int64Array>>()?,
        ));
    }
    let mut origins = call.arguments.get(2).map(clocks).transpose()?;
    let pairs = call.arguments[0]
        .as_primitive::<IntervalMonthDayNanoType>()
        .iter()
        .zip(clocks(&call.arguments[1])?);
    let starts = pairs.map(|(width, time)| {
        let origin = origins.as_mut().map_or(Some(ORIGIN), |origins| origins.next().flatten());
        width
            .zip(time)
            .zip(origin)
            .map(|((width, time), origin)| bucket(width, time, origin))
            .transpose()
    });
    from_clocks(starts, call.returns)
}

/// How many of a part's boundaries lie between two times.
fn difference(part: &str, from: i128, to: i128) -> Result<i64> {
    let months =
        |length: i64| month_number(to).div_euclid(length) - month_number(from).div_euclid(length);
    let fixed =
        |length: i64| (to.div_euclid(length.into()) - from.div_euclid(length.into())) as i64;
    Ok(match part.to_ascii_lowercase().trim_end_matches('s') {
        "year" => months(12),
        "quarter" => months(3),
        "month" => months(1),
        "week" => fixed(DAY) / 7,
        "day" => fixed(DAY),
        "hour" => fixed(3_600 * SECOND),
        "minute" => fixed(60 * SECOND),
        "second" => fixed(SECOND),
        "millisecond" => fixed(1_000_000),
        "microsecond" => fixed(1_000),
        _ => {
            return Err(wrong(format!("'{part}' is not a part of a time"))
                .help("name one from 'year' down to 'microsecond'"));
        }
    })
}

fn date_diff(call: Call<'_>) -> Result<ArrayRef> {
    let rows = call.arguments[0]
        .as_string::<i32>()
        .iter()
        .zip(clocks(&call.arguments[1])?.zip(clocks(&call.arguments[2])?));
    let counts = rows.map(|(part, (from, to))| {
        part.zip(from.zip(to)).map(|(part, (from, to))| difference(part, from, to)).transpose()
    });
    Ok(Arc::new(counts.collect::<Result<Int64Array>>()?))
}

/// `t AT TIME ZONE z`: a clock's reading to an instant, or an instant to a clock's reading.
fn timezone(call: Call<'_>) -> Result<ArrayRef> {
    let mut known: Option<(&str, Zone)> = None;
    let mut moved = |(name, time)| {
        let zone = match known {
            Some((last, zone)) if last == name => zone,
            _ => str::parse(name).map_err(|cause| {
                wrong(format!("'{name}' is not a zone")).help(format!("{cause}"))
            })?,
        };
        known = Some((name, zone));
        Ok(match (call.arguments[1].data_type(), call.returns) {
            (DataType::Date32, _) => zone.day_start(time),
            (_, DataType::Timestamp(_, None)) => zone.to_local(time),
            _ => zone.to_instant(time, Reading::Later),
        })
    };
    let pairs = call.arguments[0].as_string::<i32>().iter().zip(nanos(&call.arguments[1])?);
    times(pairs.map(|(zone, time)| zone.zip(time).map(&mut moved).transpose()), call.returns)
}

pub fn functions() -> Vec<ScalarUDF> {
    use DataType::{Date32, Int64, Interval, Timestamp, Utf8};
    all([
        Native::new(
            "add_months",
            "a time and a whole number",
            |given, _| match given {
                [time, months] if takes_integer(months) => {
                    Some((vec![time_type(time)?, Int64], time_type(time)?))
                }
                _ => None,
            },
            add_months,
        ),
        Native::new(
            "last_day",
            "a time",
            |given, _| {
                if let [time] = given { Some((vec![time_type(time)?], Date32)) } else { None }
            },
            |call| {
                times(
                    clocks(&call.arguments[0])?
                        .map(|clock| Ok(clock.map(|c| midnight(month_end(date(c)))))),
                    &Date32,
                )
            },
        ),
        Native::new(
            "time_bucket",
            "an interval, a time and perhaps an origin, or two whole numbers",
            |given, _| match given {
                [width, time] if width.is_integer() && takes_integer(time) => {
                    Some((vec![Int64; 2], Int64))
                }
                [width, rest @ ..]
                    if (matches!(width, Interval(_)) || takes_text(width))
                        && matches!(rest.len(), 1 | 2) =>
                {
                    let rest = rest.iter().map(time_type).collect::<Option<Vec<_>>>()?;
                    Some((
                        [&[Interval(IntervalUnit::MonthDayNano)], &rest[..]].concat(),
                        rest[0].clone(),
                    ))
                }
                _ => None,
            },
            time_bucket,
        ),
        Native::new(
            "date_diff",
            "a part such as 'day', and two times",
            |given, _| match given {
                [part, from, to] if takes_text(part) => {
                    Some((vec![Utf8, time_type(from)?, time_type(to)?], Int64))
                }
                _ => None,
            },
            date_diff,
        ),
        Native::new(
            "timezone",
            "a zone's name and a time",
            |given, _| {
                let [_, time] = given else { return None };
                let returns = match time_type(time)? {
                    Timestamp(unit, Some(_)) => Timestamp(unit, None),
                    Timestamp(unit, None) => Timestamp(unit, Some("UTC".into())),
                    _ => Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
                };
                Some((vec![Utf8, time_type(time)?], returns))
            },
            timezone,
        ),
    ])
}
