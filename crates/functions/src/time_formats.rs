//! Times from text and to text, by formats such as `%d/%m/%Y`.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringBuilder};
use arrow::datatypes::{DataType, Float64Type};
use chrono::format::{Item, Parsed, StrftimeItems};
use chrono::{DateTime, FixedOffset};
use datafusion_expr::ScalarUDF;
use datafusion_functions::datetime;
use thence_error::{ErrorCode, Result, query_error};
use thence_files::text::{Moment, parse_time, present, quote, trim};
use thence_kernels::calendar::SECOND;

use crate::OPTIONS;
use crate::casts::OnFailure;
use crate::clocks::{floor_div, time_type};
use crate::epochs::{nanos, times};
use crate::native::{Call, Literals, Native, all, compiled, for_each_row, takes, takes_text};
use crate::types::{TIMESTAMP, is_calendar, timestamptz, zone_of};

/// Whose meaning the letters of a format have. DataFusion's functions have chrono's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Letters {
    DuckDb,
    Chrono,
}

/// Rewrites a format, replacing each `%` letter for which `spelling` has a replacement.
fn respelled(format: &str, spelling: impl Fn(char) -> Option<String>) -> String {
    let mut spelled = String::new();
    let mut characters = format.chars();
    while let Some(character) = characters.next() {
        match (character == '%').then(|| characters.next()).flatten() {
            Some(letter) => spelled += &spelling(letter).unwrap_or(format!("%{letter}")),
            None => spelled.push(character),
        }
    }
    spelled
}

/// Returns chrono's spelling of a letter that DuckDB and chrono read and write differently.
fn in_chrono(letter: char) -> Option<String> {
    let spelling = match letter {
        'c' => "%Y-%m-%d %H:%M:%S",
        'x' => "%Y-%m-%d",
        'g' => "%3f",
        'f' => "%6f",
        'n' => "%9f",
        _ => return None,
    };
    Some(spelling.to_owned())
}

fn items(format: &str, written: &str) -> Result<Vec<Item<'static>>> {
    let items = StrftimeItems::new(format).parse_to_owned().ok();
    // Other databases' patterns, such as YYYY-MM, would be copied as they are.
    items.filter(|_| written.contains('%') || written.is_empty()).ok_or_else(|| {
        query_error(format!("{} is not a format", quote(written)))
            .help("write one as for strftime, such as '%d/%m/%Y %H:%M'")
    })
}

/// Parses a time as nanoseconds from 1970. What the format leaves out is the start of the day, the
/// month or the year. Two-digit years are 1969 to 2068, and with no year it is 1900.
fn parse(text: &str, items: &[Item<'_>]) -> Option<i128> {
    let mut parsed = Parsed::new();
    chrono::format::parse(&mut parsed, trim(text), items.iter()).ok()?;
    // Setting a field that the text has set to something else fails, and changes nothing.
    if parsed.timestamp().is_none() {
        if parsed.hour_mod_12().is_none() {
            _ = parsed.set_hour(0);
        }
        _ = parsed.set_minute(0);
        match parsed.year_mod_100() {
            Some(69) => _ = parsed.set_year_div_100(19),
            None if parsed.isoyear().is_none() => _ = parsed.set_year(1900),
            _ => {}
        }
        if parsed.to_naive_date().is_err() {
            _ = (
                parsed.set_month(parsed.quarter().map_or(1, |quarter| i64::from(quarter) * 3 - 2)),
                parsed.set_day(1),
            );
        }
    }
    let offset = parsed.offset().unwrap_or(0);
    let time = parsed.to_naive_datetime_with_offset(offset).ok()?.and_utc();
    Some(
        i128::from(time.timestamp() - i64::from(offset)) * i128::from(SECOND)
            + i128::from(time.timestamp_subsec_nanos()),
    )
}

/// Parses each text by its format.
fn read(call: Call<'_>, letters: Letters, on_failure: OnFailure) -> Result<ArrayRef> {
    let mut last = None;
    let mut read = |(text, format)| {
        let items = compiled(&mut last, format, |written: &str| {
            let mut format = written.replace(".%f", "%.f");
            if letters == Letters::DuckDb {
                format = respelled(&format.replace(".%g", "%.f").replace(".%n", "%.f"), in_chrono);
            }
            items(&respelled(&format, |letter| (letter == 'z').then(|| "%#z".to_owned())), written)
        })?;
        match parse(text, items) {
            None if on_failure == OnFailure::Fail => Err(query_error(format!(
                "cannot read {} in the format {}",
                quote(text),
                quote(format)
            ))
            .coded(ErrorCode::InvalidValue)
            .help("try_strptime gives a null instead")),
            time => Ok(time),
        }
    };
    let pairs = call.texts(0).iter().zip(call.texts(1));
    times(pairs.map(|(text, format)| text.zip(format).map_or(Ok(None), &mut read)), call.returns)
}

fn strptime(name: &str, on_failure: OnFailure) -> Native {
    let types = |given: &[DataType], literals: Literals<'_>| {
        let is_zoned = matches!(literals, [_, Some(format)] if format.to_string().contains("%z"));
        let fits = matches!(given, [text, format] if (takes_text(text) || text.is_integer()) && takes_text(format));
        fits.then(|| (vec![DataType::Utf8; 2], if is_zoned { timestamptz() } else { TIMESTAMP }))
    };
    Native::new(name, "text and a format", types, move |call| {
        read(call, Letters::DuckDb, on_failure)
    })
}

fn write(call: Call<'_>, letters: Letters) -> Result<ArrayRef> {
    let time = call.arguments[0].data_type();
    let formats = call.texts(1);
    let zone = zone_of(time);
    let mut last = None;
    let mut texts = StringBuilder::new();
    let zone_name = if let DataType::Timestamp(_, Some(name)) = time { &**name } else { "" };
    let formats = for_each_row(formats);
    for (instant, format) in nanos(&call.arguments[0])?.zip(formats) {
        let Some((instant, format)) = instant.zip(format) else {
            texts.append_null();
            continue;
        };
        let east =
            zone.map_or(0, |zone| ((zone.to_local(instant) - instant) as i64 / SECOND) as i32);
        let items = compiled(&mut last, (format, east), |(written, east): (&str, i32)| {
            let spelling = |letter| match letter {
                'Z' => Some(zone_name.to_owned()),
                _ if letters == Letters::Chrono => None,
                'z' => Some(if east % 3_600 == 0 { "%:::z" } else { "%:z" }.to_owned()),
                other => in_chrono(other),
            };
            items(&respelled(written, spelling), written)
        })?;
        let seconds = floor_div(instant, SECOND.into());
        let fraction = (instant - seconds * i128::from(SECOND)) as u32;
        let moment = i64::try_from(seconds)
            .ok()
            .and_then(|seconds| DateTime::from_timestamp(seconds, fraction));
        let (moment, offset) = moment
            .zip(FixedOffset::east_opt(east))
            .ok_or_else(|| query_error("the time is out of range"))?;
        write!(texts, "{}", moment.with_timezone(&offset).format_with_items(items.iter()))
            .map_err(|_| {
                query_error(format!("cannot write a time in the format {}", quote(format)))
            })?;
        texts.append_value("");
    }
    Ok(Arc::new(texts.finish()))
}

fn writer(name: &str, letters: Letters) -> Native {
    let types = |given: &[DataType], _: Literals<'_>| match given {
        [time, format] if takes_text(format) => {
            Some((vec![time_type(time)?, DataType::Utf8], DataType::Utf8))
        }
        _ => None,
    };
    Native::new(name, "a time and a format", types, move |call| write(call, letters))
        .with_constant(1)
}

/// The last day of `2024Q1` or `2024-01`, as `thence join` reads an event.
fn period_end(call: Call<'_>) -> Result<ArrayRef> {
    let read = |text: &str| {
        let year = || Moment::year(text.parse().ok()?);
        let moment = parse_time(text, None).ok().filter(|moment| moment.nanos == 0).or_else(year);
        moment.map(|moment| moment.since_epoch()).ok_or_else(|| {
            query_error(format!(
                "{} is text, and not a date or a period such as 2024Q1",
                quote(text)
            ))
            .help("cast it to a time or a number, or use strptime")
        })
    };
    let texts = call.arguments[0].as_string::<i32>().iter();
    times(texts.map(|text| text.and_then(present).map(read).transpose()), call.returns)
}

/// Makes `to_timestamp`, which turns seconds since 1970 into an instant, or parses text by a
/// format.
fn to_timestamp() -> Native {
    let types = |given: &[DataType], literals: Literals<'_>| match given {
        [seconds] if seconds.is_numeric() => Some((vec![DataType::Float64], timestamptz())),
        _ => takes(
            &[DataType::Utf8, DataType::Utf8],
            2,
            DataType::Timestamp(arrow::datatypes::TimeUnit::Nanosecond, None),
        )(given, literals),
    };
    Native::new("to_timestamp", "seconds, or text and a format", types, |call| {
        let Some(seconds) = call.arguments[0].as_primitive_opt::<Float64Type>() else {
            return read(call, Letters::Chrono, OnFailure::Fail);
        };
        let instant = |seconds: f64| match seconds.is_finite() {
            true => Ok((seconds.trunc() as i128)
                .saturating_mul(SECOND.into())
                .saturating_add((seconds.fract() * 1e6).round() as i128 * 1_000)),
            false => Err(query_error("the time is out of range")),
        };
        times(seconds.iter().map(|seconds| seconds.map(instant).transpose()), call.returns)
    })
}

pub fn functions() -> Vec<ScalarUDF> {
    use DataType::{Date32, Utf8};
    let date_types = |given: &[DataType], literals: Literals<'_>| match given {
        [time] if is_calendar(time) => Some((vec![Date32], Date32)),
        _ => takes(&[Utf8, Utf8], 2, Date32)(given, literals),
    };
    let to_date = |call: Call<'_>| match call.arguments {
        [date] => Ok(date.clone()),
        _ => read(call, Letters::Chrono, OnFailure::Fail),
    };
    let period_types = |given: &[DataType], _: Literals<'_>| {
        matches!(given, [period] if takes_text(period) || period.is_integer())
            .then(|| (vec![Utf8], Date32))
    };
    all([
        strptime("strptime", OnFailure::Fail),
        strptime("try_strptime", OnFailure::Null),
        writer("strftime", Letters::DuckDb),
        writer("to_char", Letters::Chrono).or(datetime::to_char()),
        Native::new("to_date", "a time, or text and a format", date_types, to_date)
            .or(datetime::to_date()),
        to_timestamp().or(datetime::to_timestamp(&OPTIONS)),
        Native::new("period_end", "text or a year", period_types, period_end),
    ])
}
