//! Times and other values out of text.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use chrono::format::{Item, Parsed, StrftimeItems};
use datafusion_expr::ScalarUDF;
use regex::Regex;
use thence_files::Result;
use thence_files::text::{parse_time, present, quote, trim};
use thence_kernels::calendar::SECOND;

use super::epochs::times;
use super::native::{Call, Literals, Native, all, takes_integer, takes_text};
use crate::error::wrong;
use crate::types::{self, TIMESTAMP, timestamptz};

/// A pattern is nearly always the same in every row, so the last one is kept compiled.
fn compiled<'a, 'p, T>(
    last: &'a mut Option<(&'p str, T)>,
    pattern: &'p str,
    compile: impl Fn(&str) -> Result<T>,
) -> Result<&'a T> {
    if last.as_ref().is_none_or(|(own, _)| *own != pattern) {
        *last = Some((pattern, compile(pattern)?));
    }
    Ok(&last.as_ref().expect("set above").1)
}

/// What the pattern leaves out is the start of the day, the month or the year.
fn parse(text: &str, items: &[Item<'_>]) -> Option<i128> {
    let mut parsed = Parsed::new();
    chrono::format::parse(&mut parsed, trim(text), items.iter()).ok()?;
    // Setting a field that the text has set to something else fails, and changes nothing.
    if parsed.timestamp().is_none() {
        if parsed.hour_mod_12().is_none() {
            _ = parsed.set_hour(0);
        }
        _ = parsed.set_minute(0);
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

fn strptime(name: &str, tries: bool) -> Native {
    let run = move |call: Call<'_>| {
        let mut last = None;
        let mut read = |(text, pattern)| {
            let items = compiled(&mut last, pattern, |pattern| {
                let items = StrftimeItems::new(&pattern.replace(".%f", "%.f").replace("%z", "%#z"))
                    .parse_to_owned();
                items.map_err(|_| {
                    wrong(format!("{} is not a format", quote(pattern)))
                        .help("write one such as '%d/%m/%Y %H:%M'")
                })
            })?;
            match parse(text, items) {
                None if !tries => Err(wrong(format!(
                    "cannot read {} in the format {}",
                    quote(text),
                    quote(pattern)
                ))
                .help("try_strptime gives a null instead")),
                time => Ok(time),
            }
        };
        let [texts, patterns] = [0, 1].map(|place| call.arguments[place].as_string::<i32>());
        times(
            texts
                .iter()
                .zip(patterns)
                .map(|(text, pattern)| text.zip(pattern).map_or(Ok(None), &mut read)),
            call.returns,
        )
    };
    Native::new(
        name,
        "text and a format",
        |given, literals| {
            let is_zoned =
                matches!(literals, [_, Some(pattern)] if pattern.to_string().contains("%z"));
            let fits = matches!(given, [text, pattern] if (takes_text(text) || text.is_integer()) && takes_text(pattern));
            fits.then(|| {
                (vec![DataType::Utf8; 2], if is_zoned { timestamptz() } else { TIMESTAMP })
            })
        },
        run,
    )
}

fn regexp_extract(call: Call<'_>) -> Result<ArrayRef> {
    let [texts, patterns] = [0, 1].map(|place| call.arguments[place].as_string::<i32>());
    let mut last = None;
    let mut extract = |((text, pattern), group): ((_, _), i64)| {
        let pattern = compiled(&mut last, pattern, |pattern| {
            Regex::new(pattern).map_err(|cause| wrong(cause.to_string()))
        })?;
        Ok(pattern
            .captures(text)
            .and_then(|found| found.get(group as usize))
            .map_or("", |found| found.as_str()))
    };
    let rows = texts.iter().zip(patterns).zip(call.arguments[2].as_primitive::<Int64Type>());
    let found = rows
        .map(|((text, pattern), group)| text.zip(pattern).zip(group).map(&mut extract).transpose());
    Ok(Arc::new(found.collect::<Result<StringArray>>()?))
}

/// The last day of `2024Q1` or `2024-01`, as `thence join` reads an event.
fn period_end(call: Call<'_>) -> Result<ArrayRef> {
    let read = |text| {
        let moment = parse_time(text, None).ok().filter(|moment| moment.nanos == 0);
        moment.map(|moment| moment.since_epoch()).ok_or_else(|| {
            wrong(format!("{} is text, and not a date or a period such as 2024Q1", quote(text)))
                .help("cast it to a time or a number, or use strptime")
        })
    };
    let texts = call.arguments[0].as_string::<i32>().iter();
    times(texts.map(|text| text.and_then(present).map(read).transpose()), call.returns)
}

/// The characters of a text, or the items of a list.
fn length(name: &str) -> Native {
    let types = |given: &[DataType], _: Literals<'_>| {
        match given {
            [
                DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _),
            ] => Some(DataType::List(item.clone())),
            [text] => takes_text(text).then_some(DataType::Utf8),
            _ => None,
        }
        .map(|own| (vec![own], DataType::Int64))
    };
    Native::new(name, "text or a list", types, |call| {
        Ok(match call.arguments[0].as_string_opt::<i32>() {
            Some(texts) => Arc::new(
                texts.iter().map(|text| Some(text?.chars().count() as i64)).collect::<Int64Array>(),
            ),
            None => cast(
                &arrow::compute::kernels::length::length(&call.arguments[0])?,
                &DataType::Int64,
            )?,
        })
    })
}

pub fn functions() -> Vec<ScalarUDF> {
    use DataType::{Date32, Int64, Utf8};
    all([
        strptime("strptime", false),
        strptime("try_strptime", true),
        Native::new(
            "regexp_extract",
            "text, a pattern and perhaps a group's number",
            |given, _| {
                matches!(given, [text, _, group] if takes_text(text) && takes_integer(group))
                    .then(|| (vec![Utf8, Utf8, Int64], Utf8))
            },
            regexp_extract,
        ),
        Native::new(
            "period_end",
            "text",
            |given, _| matches!(given, [text] if takes_text(text)).then(|| (vec![Utf8], Date32)),
            period_end,
        ),
        length("length"),
        length("len"),
        Native::new(
            "typeof",
            "one value",
            |given, _| (given.len() == 1).then(|| (given.to_vec(), Utf8)),
            |call| {
                Ok(Arc::new(StringArray::new_repeated(
                    types::name(call.arguments[0].data_type()),
                    call.rows,
                )))
            },
        ),
    ])
}
