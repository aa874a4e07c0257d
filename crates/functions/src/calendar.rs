//! Moving times by months, days and zones. A time that has a zone goes by that zone's calendar.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, IntervalMonthDayNanoArray, ListArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{
    DataType, Field, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, TimeUnit,
};
use datafusion_expr::ScalarUDF;
use datafusion_functions_nested::range::{gen_series_udf, range_udf};
use thence_error::{Result, query_error};
use thence_kernels::calendar::{DAY, Date};
use thence_kernels::{Disambiguation, Zone};

use crate::bounded::too_much;
use crate::clocks::{clocks, date, from_clocks, midnight, time_type};
use crate::epochs::{nanos, times};
use crate::limits::GENERATED_BYTES;
use crate::native::{Call, Literals, Native, all, for_each_row, takes_integer};
use crate::types::{INTERVAL, is_calendar, zone_of};
use crate::{exactly, ticks, types};

/// The names of the functions that add an interval to a timestamp, and subtract one from it.
pub const LATER: &str = "later by";
pub const EARLIER: &str = "earlier by";

pub(crate) fn month_end(date: Date) -> Date {
    Date::month_end(date.year, date.month).expect("the month exists")
}

/// `instant + sign * span`. Months and days move the local clock, and the rest is elapsed time.
pub fn shifted(instant: i128, span: IntervalMonthDayNano, sign: i64, zone: Option<Zone>) -> i128 {
    let mut clock = zone.map_or(instant, |zone| zone.to_local(instant));
    if span.months != 0 {
        clock +=
            midnight(date(clock).add_months(sign * i64::from(span.months))) - midnight(date(clock));
    }
    clock += i128::from(sign * i64::from(span.days)) * i128::from(DAY);
    zone.map_or(clock, |zone| zone.instant_from(clock, instant))
        + i128::from(sign) * i128::from(span.nanoseconds)
}

/// The length of `span` in ticks of the type `time`, if that is whole and the same at every time.
pub(crate) fn fixed_ticks(span: IntervalMonthDayNano, time: &DataType) -> Option<i64> {
    let is_fixed = span.months == 0 && (span.days == 0 || zone_of(time).is_none());
    let length = i128::from(span.days) * i128::from(DAY) + i128::from(span.nanoseconds);
    let tick = i128::from(types::tick(time));
    (is_fixed && length % tick == 0).then(|| (length / tick).try_into().ok())?
}

/// Moves timestamps by one interval with a plain addition. Returns `None` if that would not do.
fn by_fixed_length(
    instants: &ArrayRef,
    spans: &IntervalMonthDayNanoArray,
    sign: i64,
) -> Result<Option<ArrayRef>> {
    let only = spans.iter().next().flatten().filter(|_| spans.len() == 1);
    let step = only.and_then(|span| fixed_ticks(span, instants.data_type())?.checked_mul(sign));
    let Some(step) = step else { return Ok(None) };
    let given = ticks(instants)?;
    let overflows = |any, tick: &i64| any | tick.overflowing_add(step).1;
    if given.values().iter().fold(false, overflows) {
        return Ok(None);
    }
    let moved: ArrayRef = Arc::new(given.unary::<_, Int64Type>(|tick| tick + step));
    exactly(&moved, instants.data_type()).map(Some)
}

fn shift(name: &str, sign: i64) -> Native {
    let types =
        |given: &[DataType], _: Literals<'_>| Some((given.to_vec(), given.first()?.clone()));
    let run = move |call: Call<'_>| {
        let zone = zone_of(call.returns);
        let spans = call.arguments[1].as_primitive::<IntervalMonthDayNanoType>();
        if let Some(moved) = by_fixed_length(&call.arguments[0], spans, sign)? {
            return Ok(moved);
        }
        let pairs = nanos(&call.arguments[0])?.zip(for_each_row(spans));
        let moved = pairs.map(|(time, span)| {
            Ok(time.zip(span).map(|(time, span)| shifted(time, span, sign, zone)))
        });
        times(moved, call.returns)
    };
    let sign = if sign < 0 { '-' } else { '+' };
    Native::new(name, "a time and an interval", types, run).with_constant(1).spelled(move |given| {
        let operands: Vec<String> =
            given.iter().map(|term| term.schema_name().to_string()).collect();
        operands.join(&format!(" {sign} "))
    })
}

/// Makes `range` or `generate_series`, which list the times from a start to an end. `range` stops
/// before the end.
fn series(name: &'static str) -> Native {
    let types = |given: &[DataType], _: Literals<'_>| {
        let [start, end, DataType::Interval(_)] = given else { return None };
        let time = types::common([&time_type(start)?, &time_type(end)?]).filter(is_calendar)?;
        Some((vec![time.clone(), time.clone(), INTERVAL], DataType::new_list(time, true)))
    };
    let run = move |call: Call<'_>| {
        let time = call.arguments[0].data_type();
        let zone = zone_of(time);
        let mut instants = Vec::new();
        let mut lengths = Vec::new();
        let ends = nanos(&call.arguments[0])?.zip(nanos(&call.arguments[1])?);
        for ((start, end), step) in
            ends.zip(call.arguments[2].as_primitive::<IntervalMonthDayNanoType>())
        {
            let before = instants.len();
            if let Some(((mut next, end), step)) = start.zip(end).zip(step) {
                let sign = direction(step, time)?;
                while (end - next).signum() == sign || (next == end && name != "range") {
                    if instants.len() > GENERATED_BYTES / 16 {
                        return Err(too_much(name));
                    }
                    instants.push(next);
                    next = shifted(next, step, 1, zone);
                }
            }
            lengths.push(instants.len() - before);
        }
        let nulls = call.arguments.iter().fold(None, |nulls, array| {
            NullBuffer::union(nulls.as_ref(), array.logical_nulls().as_ref())
        });
        let items = times(instants.into_iter().map(|time| Ok(Some(time))), time)?;
        let field = Arc::new(Field::new_list_field(time.clone(), true));
        Ok(Arc::new(ListArray::try_new(field, OffsetBuffer::from_lengths(lengths), items, nulls)?)
            as ArrayRef)
    };
    Native::new(name, "two times and an interval, or whole numbers", types, run)
}

/// Returns 1 if the steps of a series go up, and -1 if they go down.
fn direction(step: IntervalMonthDayNano, time: &DataType) -> Result<i128> {
    let signs = [step.months.into(), step.days.into(), step.nanoseconds].map(i64::signum);
    if signs.contains(&1) == signs.contains(&-1) {
        return Err(query_error("the step of a series must go one way"));
    } else if *time == DataType::Date32 && step.nanoseconds % DAY != 0 {
        return Err(
            query_error("a series of dates goes by whole days").help("cast its start to TIMESTAMP")
        );
    }
    Ok(if signs.contains(&1) { 1 } else { -1 })
}

/// Adds months to times. A month's last day goes to a month's last day, so that period ends stay
/// period ends.
fn add_months(call: Call<'_>) -> Result<ArrayRef> {
    let moved = |(clock, months): (i128, i64)| {
        if months.abs() > 1_200_000 {
            return Err(query_error("the time is out of range"));
        }
        let from = date(clock);
        let to = date(clock).add_months(months);
        Ok(clock - midnight(from)
            + midnight(if from == month_end(from) { month_end(to) } else { to }))
    };
    let pairs = clocks(&call.arguments[0])?.zip(call.arguments[1].as_primitive::<Int64Type>());
    from_clocks(
        pairs.map(|(clock, months)| clock.zip(months).map(moved).transpose()),
        Disambiguation::Earlier,
        call.returns,
    )
}

/// `t AT TIME ZONE z`: a clock's reading to an instant, or an instant to a clock's reading.
fn timezone(call: Call<'_>) -> Result<ArrayRef> {
    let mut known: Option<(&str, Zone)> = None;
    let mut moved = |(name, time)| {
        let zone = match known {
            Some((last, zone)) if last == name => zone,
            _ => str::parse(name).map_err(|cause| {
                query_error(format!("'{name}' is not a zone")).help(format!("{cause}"))
            })?,
        };
        known = Some((name, zone));
        Ok(match (call.arguments[1].data_type(), call.returns) {
            (DataType::Date32, _) => zone.day_start(time),
            (_, DataType::Timestamp(_, None)) => zone.to_local(time),
            _ => zone.to_instant(time, Disambiguation::Later),
        })
    };
    let pairs = call.arguments[0].as_string::<i32>().iter().zip(nanos(&call.arguments[1])?);
    times(pairs.map(|(zone, time)| zone.zip(time).map(&mut moved).transpose()), call.returns)
}

pub fn functions() -> Vec<ScalarUDF> {
    use DataType::{Date32, Int64, Timestamp, Utf8};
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
            "to_local_time",
            "a timestamp",
            |given, _| match given {
                [time @ Timestamp(unit, _)] => Some((vec![time.clone()], Timestamp(*unit, None))),
                [other] => Some((vec![time_type(other)?], types::TIMESTAMP)),
                _ => None,
            },
            |call| times(clocks(&call.arguments[0])?.map(Ok), call.returns),
        ),
        shift(LATER, 1),
        shift(EARLIER, -1),
        series("range").or(range_udf()),
        series("generate_series").or(gen_series_udf()),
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
