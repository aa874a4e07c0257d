//! The time from one moment to another in whole units of the calendar: `age` and `date_sub`.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, IntervalMonthDayNanoArray};
use arrow::datatypes::{DataType, IntervalMonthDayNano};
use datafusion_expr::ScalarUDF;
use thence_error::{Result, query_error};
use thence_kernels::calendar::{DAY, SECOND};

use crate::calendar::month_end;
use crate::clocks::{clocks, date, midnight, month_number, time_type};
use crate::native::{Call, Literals, Native, all, takes_text};
use crate::parts::TimePart;
use crate::types::{INTERVAL, is_zoned};

const NANOS_IN_DAY: i128 = DAY as i128;

/// Returns the time from the start of a clock reading's month, and that month's length.
fn within_month(clock: i128) -> (i128, i128) {
    let day = date(clock);
    let start = midnight(day) - (i128::from(day.day) - 1) * NANOS_IN_DAY;
    (clock - start, midnight(month_end(day)) + NANOS_IN_DAY - start)
}

/// Subtracts field by field. A borrowed month is as long as the month of `from`.
fn age(to: i128, from: i128) -> IntervalMonthDayNano {
    if to < from {
        return age(from, to).wrapping_neg();
    }
    let (start, length) = within_month(from);
    let rest = within_month(to).0 - start;
    let months = month_number(date(to)) - month_number(date(from)) - i64::from(rest < 0);
    let rest = if rest < 0 { rest + length } else { rest };
    IntervalMonthDayNano::new(
        months as i32,
        (rest / NANOS_IN_DAY) as i32,
        (rest % NANOS_IN_DAY) as i64,
    )
}

/// Counts whole months. The last day of a short month completes one that began on a later day.
fn whole_months(from: i128, to: i128) -> i128 {
    if to < from {
        return -whole_months(to, from);
    }
    let (end, length) = within_month(to);
    let start = within_month(from).0;
    let start = start.min(length - NANOS_IN_DAY + start % NANOS_IN_DAY);
    i128::from(month_number(date(to)) - month_number(date(from)) - i64::from(end < start))
}

fn date_sub(call: Call<'_>) -> Result<ArrayRef> {
    use TimePart::*;
    let Some(name) = call.word(0)? else { return Ok(Arc::new(Int64Array::new_null(call.rows))) };
    let (months, nanos) = match TimePart::named(name)? {
        Millennium => (12_000, 0),
        Century => (1_200, 0),
        Decade => (120, 0),
        Year => (12, 0),
        Quarter => (3, 0),
        Month => (1, 0),
        Week => (0, 7 * DAY),
        Day => (0, DAY),
        Hour => (0, 3_600 * SECOND),
        Minute => (0, 60 * SECOND),
        Second => (0, SECOND),
        Millisecond => (0, 1_000_000),
        Microsecond => (0, 1_000),
        _ => {
            return Err(query_error(format!("date_sub cannot count in {name}"))
                .help("name a unit such as 'month'"));
        }
    };
    // Hours are elapsed time, which the clocks of UTC show.
    let reading = |times: &ArrayRef| match times.data_type() {
        DataType::Timestamp(unit, _) if (1..DAY).contains(&nanos) => {
            clocks(&crate::arrays::exactly(
                &(Arc::new(crate::ticks(times)?) as ArrayRef),
                &DataType::Timestamp(*unit, None),
            )?)
        }
        _ => clocks(times),
    };
    let count = |(from, to): (Option<i128>, Option<i128>)| {
        let (from, to) = from.zip(to)?;
        let count = if months > 0 {
            whole_months(from, to) / months
        } else {
            (to - from) / i128::from(nanos)
        };
        i64::try_from(count).ok()
    };
    let pairs = reading(&call.arguments[1])?.zip(reading(&call.arguments[2])?);
    Ok(Arc::new(pairs.map(count).collect::<Int64Array>()))
}

/// The types of two times on one clock. Beside a time with a zone, the other is read in that zone.
fn two_times(one: &DataType, other: &DataType) -> Option<Vec<DataType>> {
    let types = vec![time_type(one)?, time_type(other)?];
    Some(
        types
            .iter()
            .find(|time| is_zoned(time))
            .cloned()
            .map_or(types.clone(), |zoned| vec![zoned; 2]),
    )
}

pub fn functions() -> Vec<ScalarUDF> {
    let age_types = |given: &[DataType], _: Literals<'_>| {
        let [to, from] = given else { return None };
        Some((two_times(to, from)?, INTERVAL))
    };
    let count_types = |given: &[DataType], _: Literals<'_>| {
        let [part, from, to] = given else { return None };
        let types = [vec![DataType::Utf8], two_times(from, to)?].concat();
        takes_text(part).then_some((types, DataType::Int64))
    };
    all([
        Native::new("age", "two times", age_types, |call| {
            let pairs = clocks(&call.arguments[0])?.zip(clocks(&call.arguments[1])?);
            let ages = pairs.map(|(to, from)| Some(age(to?, from?)));
            Ok(Arc::new(ages.collect::<IntervalMonthDayNanoArray>()))
        }),
        Native::new("date_sub", "a unit and two times", count_types, date_sub),
    ])
}
