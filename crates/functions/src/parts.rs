//! The parts of times and intervals, such as the month: taking one out, and counting its edges.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{
    DataType, Float64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, TimeUnit,
};
use datafusion_expr::ScalarUDF;
use thence_error::{Result, query_error};
use thence_kernels::Zone;
use thence_kernels::calendar::{DAY, Date, SECOND};

use crate::clocks::{date, floor_div, local_ticks, month_number, time_type};
use crate::epochs::nanos;
use crate::native::{Call, Literals, Native, all, compiled, for_each_row, takes_text};
use crate::ticks;
use crate::types::{INTERVAL, is_length, is_zoned, tick, zone_of};
use crate::widths::BucketWidth;

const MINUTE: i64 = 60 * SECOND;
const HOUR: i64 = 60 * MINUTE;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TimePart {
    Millennium,
    Century,
    Decade,
    Year,
    IsoYear,
    Quarter,
    Month,
    Week,
    Day,
    DayOfWeek,
    IsoDayOfWeek,
    DayOfYear,
    Hour,
    Minute,
    Second,
    Millisecond,
    Microsecond,
    Nanosecond,
    Epoch,
}

impl TimePart {
    pub fn named(name: &str) -> Result<Self> {
        let folded = name.to_ascii_lowercase();
        let singular = folded.strip_suffix('s').filter(|rest| rest.len() > 1).unwrap_or(&folded);
        Ok(match singular {
            "millennium" | "millennia" => Self::Millennium,
            "century" | "centurie" => Self::Century,
            "decade" => Self::Decade,
            "year" | "yr" | "y" => Self::Year,
            "isoyear" => Self::IsoYear,
            "quarter" | "qtr" => Self::Quarter,
            "month" | "mon" => Self::Month,
            "week" | "weekofyear" | "w" => Self::Week,
            "day" | "dayofmonth" | "d" => Self::Day,
            "dow" | "dayofweek" | "weekday" => Self::DayOfWeek,
            "isodow" => Self::IsoDayOfWeek,
            "doy" | "dayofyear" => Self::DayOfYear,
            "hour" | "hr" | "h" => Self::Hour,
            "minute" | "min" | "m" => Self::Minute,
            "second" | "sec" | "s" => Self::Second,
            "millisecond" | "msec" | "ms" => Self::Millisecond,
            "microsecond" | "usec" | "us" => Self::Microsecond,
            "nanosecond" | "nsec" | "ns" => Self::Nanosecond,
            "epoch" => Self::Epoch,
            _ => {
                return Err(query_error(format!("'{name}' is not a part of a time")).help(
                    "name one from 'millennium' down to 'nanosecond', or 'dow', 'doy' or 'epoch'",
                ));
            }
        })
    }

    /// How long the part lasts, if it is a stretch of time.
    pub fn width(self) -> Result<BucketWidth> {
        let elapsed = |nanos: i64| BucketWidth::Elapsed(nanos.into());
        Ok(match self {
            Self::Millennium => BucketWidth::Months(12_000),
            Self::Century => BucketWidth::Months(1_200),
            Self::Decade => BucketWidth::Months(120),
            Self::Year => BucketWidth::Months(12),
            Self::Quarter => BucketWidth::Months(3),
            Self::Month => BucketWidth::Months(1),
            Self::Week => BucketWidth::Clock(i128::from(7 * DAY)),
            Self::Day => BucketWidth::Clock(DAY.into()),
            Self::Hour => elapsed(HOUR),
            Self::Minute => elapsed(MINUTE),
            Self::Second => elapsed(SECOND),
            Self::Millisecond => elapsed(1_000_000),
            Self::Microsecond => elapsed(1_000),
            Self::Nanosecond => elapsed(1),
            _ => {
                return Err(query_error("this part of a time has no length")
                    .help("name one from 'millennium' down to 'nanosecond'"));
            }
        })
    }

    /// Extracts this part from a time of day, or from an interval's clock. A part of a second
    /// includes the seconds.
    fn of_clock(self, nanos: i64) -> Option<i64> {
        Some(match self {
            Self::Hour => nanos / HOUR,
            Self::Minute => nanos % HOUR / MINUTE,
            Self::Second => nanos % MINUTE / SECOND,
            Self::Millisecond => nanos % MINUTE / 1_000_000,
            Self::Microsecond => nanos % MINUTE / 1_000,
            Self::Nanosecond => nanos % MINUTE,
            _ => return None,
        })
    }

    /// The part of a day that is counted from 1970.
    #[inline]
    fn of_day(self, days: i64) -> i64 {
        let since_monday = (days + 3).rem_euclid(7);
        let of_year = |days| days - Date { month: 1, day: 1, ..Date::from_days(days) }.days();
        // A week belongs to the year of its Thursday.
        let thursday = days - since_monday + 3;
        let era = |length: i64| match Date::from_days(days).year {
            year @ 1.. => (year - 1) / length + 1,
            year => year / length - 1,
        };
        match self {
            Self::Millennium => era(1_000),
            Self::Century => era(100),
            Self::Decade => Date::from_days(days).year / 10,
            Self::Year => Date::from_days(days).year,
            Self::IsoYear => Date::from_days(thursday).year,
            Self::Quarter => Date::from_days(days).month.div_ceil(3).into(),
            Self::Month => Date::from_days(days).month.into(),
            Self::Week => of_year(thursday) / 7 + 1,
            Self::DayOfWeek => (since_monday + 1) % 7,
            Self::IsoDayOfWeek => since_monday + 1,
            Self::DayOfYear => of_year(days) + 1,
            _ => Date::from_days(days).day.into(),
        }
    }

    fn of_interval(self, span: IntervalMonthDayNano) -> Result<i64> {
        let months = i64::from(span.months);
        Ok(match (self, self.of_clock(span.nanoseconds), self.width()) {
            (_, Some(part), _) => part,
            (Self::Day, ..) => span.days.into(),
            (Self::Week, ..) => (span.days / 7).into(),
            (Self::Month, ..) => months % 12,
            (Self::Quarter, ..) => months % 12 / 3 + 1,
            (_, _, Ok(BucketWidth::Months(length))) => months / length,
            _ => return Err(query_error("an interval has no such part")),
        })
    }
}

/// An interval in seconds. As in DuckDB, a year is 365¼ days, and each further month 30.
fn seconds(span: IntervalMonthDayNano) -> f64 {
    let days = f64::from(span.months / 12) * 365.25
        + f64::from(span.months % 12 * 30)
        + f64::from(span.days);
    days * 86_400.0 + span.nanoseconds as f64 / 1e9
}

fn date_part(call: Call<'_>) -> Result<ArrayRef> {
    let Some(name) = call.word(0)? else { return Ok(new_null_array(call.returns, call.rows)) };
    let part = TimePart::named(name)?;
    let values = &call.arguments[1];
    let parts: Int64Array =
        if let Some(spans) = values.as_primitive_opt::<IntervalMonthDayNanoType>() {
            if part == TimePart::Epoch {
                return Ok(Arc::new(spans.unary::<_, Float64Type>(seconds)));
            }
            spans.try_unary(|span| part.of_interval(span))?
        } else {
            let is_time_of_day = matches!(values.data_type(), DataType::Time64(_));
            let tick = if is_time_of_day { 1 } else { tick(values.data_type()) };
            let per_day = DAY / tick;
            if part == TimePart::Epoch {
                let ticks = ticks(values)?;
                let per_second = SECOND / tick;
                let seconds: Float64Array = match per_second {
                    0 => ticks.unary(|days| days as f64 * 86_400.0),
                    _ => ticks.unary(|ticks| ticks as f64 / per_second as f64),
                };
                return Ok(Arc::new(seconds));
            } else if part.of_clock(0).is_some() {
                local_ticks(values)?
                    .unary(|ticks| part.of_clock(ticks.rem_euclid(per_day) * tick).unwrap_or(0))
            } else if is_time_of_day {
                return Err(query_error(format!("a time of day has no {name}")));
            } else {
                local_ticks(values)?.unary(|ticks| part.of_day(ticks.div_euclid(per_day)))
            }
        };
    Ok(cast(&parts, call.returns)?)
}

fn date_part_types(
    given: &[DataType],
    literals: Literals<'_>,
) -> Option<(Vec<DataType>, DataType)> {
    let [part, value] = given else { return None };
    let value = match value {
        DataType::Time32(_) | DataType::Time64(_) => DataType::Time64(TimeUnit::Nanosecond),
        length if is_length(length) => INTERVAL,
        other => time_type(other)?,
    };
    let name = literals.first().copied().flatten().and_then(|name| name.try_as_str()?);
    let returns = match name.map(TimePart::named) {
        Some(Ok(TimePart::Epoch)) | None => DataType::Float64,
        Some(Ok(TimePart::Nanosecond)) => DataType::Int64,
        Some(_) => DataType::Int32,
    };
    takes_text(part).then(|| (vec![DataType::Utf8, value], returns))
}

/// How many edges of a part lie between two instants. Hours and less are elapsed time.
fn difference(width: BucketWidth, instants: [i128; 2], zones: [Option<Zone>; 2]) -> i64 {
    let clocks =
        [0, 1].map(|end| zones[end].map_or(instants[end], |zone| zone.to_local(instants[end])));
    let [from, to] = match width {
        BucketWidth::Months(length) => {
            clocks.map(|clock| month_number(date(clock)).div_euclid(length))
        }
        BucketWidth::Clock(length) => {
            let [from, to] = clocks.map(|clock| floor_div(clock, DAY.into()) as i64);
            [0, (to - from) / (length / i128::from(DAY)) as i64]
        }
        BucketWidth::Elapsed(length) => {
            let [from, to] = [0, 1]
                .map(|end| instants[end] - clocks[end] + floor_div(clocks[end], length) * length);
            [0, ((to - from) / length).clamp(i64::MIN.into(), i64::MAX.into()) as i64]
        }
    };
    to - from
}

fn date_diff(call: Call<'_>) -> Result<ArrayRef> {
    let zones = [1, 2].map(|index| zone_of(call.arguments[index].data_type()));
    let mut last = None;
    let names = call.texts(0);
    let parts = for_each_row(names);
    let rows = nanos(&call.arguments[1])?.zip(nanos(&call.arguments[2])?).zip(parts);
    let mut count = |((from, to), part)| {
        let width = compiled(&mut last, part, |part| TimePart::named(part)?.width())?;
        Ok(difference(*width, [from, to], zones))
    };
    let counts = rows.map(|((from, to), part)| from.zip(to).zip(part).map(&mut count).transpose());
    Ok(Arc::new(counts.collect::<Result<Int64Array>>()?))
}

/// Returns the type in which `time` is compared with `other`. A time with no zone is taken to be in
/// the other's zone.
fn beside(time: DataType, other: &DataType) -> DataType {
    match (&time, other) {
        (DataType::Timestamp(unit, None), DataType::Timestamp(_, zone)) => {
            DataType::Timestamp(*unit, zone.clone())
        }
        (DataType::Date32, DataType::Timestamp(_, zone)) if is_zoned(other) => {
            DataType::Timestamp(TimeUnit::Microsecond, zone.clone())
        }
        _ => time,
    }
}

pub fn functions() -> Vec<ScalarUDF> {
    let diff_types = |given: &[DataType], _: Literals<'_>| match given {
        [part, from, to] if takes_text(part) => {
            let times = [beside(time_type(from)?, to), beside(time_type(to)?, from)];
            Some(([&[DataType::Utf8], &times[..]].concat(), DataType::Int64))
        }
        _ => None,
    };
    all([
        Native::new(
            "date_part",
            "a part such as 'day', and a time or an interval",
            date_part_types,
            date_part,
        )
        .with_constant(0),
        Native::new("date_diff", "a part such as 'day', and two times", diff_types, date_diff)
            .with_constant(0),
    ])
}
