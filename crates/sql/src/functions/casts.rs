//! The casts in which Arrow's way is not DuckDB's, or not that of thence's own reader.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, StringArray};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{CastOptions, cast_with_options, is_not_null};
use arrow::datatypes::{DataType, Float64Type};
use datafusion_expr::{Cast, Expr, ScalarUDF};
use thence_files::Result;
use thence_files::output::to_text;
use thence_files::text::{Form, parse_time, present, quote, trim};
use thence_kernels::calendar::DAY;

use super::epochs::{nanos, times};
use super::native::{Call, Native};
use crate::error::{Ours, wrong};
use crate::types::{self, is_calendar, is_text};

/// DataFusion tells expressions apart by their names, and names a cast as what is inside it. So
/// while a query is planned, each of its casts stands inside this function, which has a full name.
pub const IDENTITY: &str = "identity";

pub fn identity() -> Arc<ScalarUDF> {
    let same = Native::new(
        IDENTITY,
        "one value",
        |given, _| Some((given.to_vec(), given.first()?.clone())),
        |call| Ok(call.arguments[0].clone()),
    );
    Arc::new(
        same.spelled(|arguments| match &arguments[0] {
            Expr::Cast(Cast { expr, field }) => {
                format!("CAST({} AS {})", expr.schema_name(), types::name(field.data_type()))
            }
            other => other.schema_name().to_string(),
        })
        .into(),
    )
}

/// Gives a null for each value that it cannot convert.
type Conversion = fn(&ArrayRef, &DataType) -> Result<ArrayRef>;

/// Our function for a cast, unless Arrow's will do. One that `tries` gives nulls for its failures.
pub fn cast(from: &DataType, to: &DataType, tries: bool) -> Option<Arc<ScalarUDF>> {
    let convert: Conversion = match from {
        _ if is_text(from) && is_calendar(to) => text_to_time,
        _ if is_text(from) && to.is_numeric() => text_to_number,
        _ if is_text(from) && matches!(to, DataType::Interval(_)) => text_to_interval,
        _ if (from.is_floating() || from.is_decimal()) && to.is_integer() => rounded,
        DataType::Timestamp(..) if is_text(to) => time_to_text,
        DataType::Timestamp(_, None)
            if matches!(to, DataType::Date32 | DataType::Timestamp(_, None)) =>
        {
            |from, to| times(nanos(from)?.map(Ok), to)
        }
        _ => return None,
    };
    let (keyword, returns) = (if tries { "TRY_CAST" } else { "CAST" }, to.clone());
    let run = move |call: Call<'_>| {
        let converted = convert(&call.arguments[0], call.returns)?;
        if !tries && converted.null_count() > call.arguments[0].null_count() {
            check(&call.arguments[0], &converted)?;
        }
        Ok(converted)
    };
    let function = Native::new(
        &format!("{keyword} {to}"),
        "one value",
        move |given, _| Some((given.to_vec(), returns.clone())),
        run,
    );
    let to = types::name(to);
    Some(Arc::new(
        function
            .spelled(move |given| format!("{keyword}({} AS {to})", given[0].schema_name()))
            .into(),
    ))
}

/// The cast of an aggregate's total to its type. `text` is the aggregate.
pub fn fitted(to: &DataType, text: String) -> ScalarUDF {
    let (returns, shown) = (thence_files::input::plain_type(to), text.clone());
    let run = move |call: Call<'_>| crate::run::fitted(&call.arguments[0], call.returns, &text);
    Native::new(
        &format!("fitted {shown}"),
        "one value",
        move |given, _| Some((given.to_vec(), returns.clone())),
        run,
    )
    .spelled(move |_| shown.clone())
    .into()
}

/// Fails at the first value that was lost. Words such as `NA` are missing, as in a file.
fn check(given: &ArrayRef, converted: &ArrayRef) -> Result<()> {
    let texts = to_text(given)?;
    let lost =
        texts.as_string::<i32>().iter().enumerate().filter(|(row, _)| converted.is_null(*row));
    let Some(text) = lost
        .filter_map(|(_, text)| text)
        .find(|text| !is_text(given.data_type()) || present(text).is_some())
    else {
        return Ok(());
    };
    Err(match parse_time(trim(text), None) {
        Err(misread) if is_calendar(converted.data_type()) => {
            wrong(misread.fault(0, text).error.message)
                .help("give its format, as in strptime(x, '%d/%m/%Y'), or use TRY_CAST")
        }
        _ => {
            wrong(format!("cannot cast {} to {}", quote(text), types::name(converted.data_type())))
                .help("TRY_CAST gives a null instead, and --rejects FILE sets the row aside")
        }
    })
}

fn or_null(array: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    cast_with_options(array, to, &CastOptions { safe: true, ..CastOptions::default() }).ours()
}

fn text_to_time(texts: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let texts = or_null(texts, &DataType::Utf8)?;
    let zone = if let DataType::Timestamp(_, Some(zone)) = to {
        zone.parse::<thence_kernels::Zone>().ok()
    } else {
        None
    };
    let read = |text| {
        let moment =
            parse_time(present(text)?, None).ok().filter(|moment| moment.form != Form::Period)?;
        Some(match zone {
            _ if *to == DataType::Date32 => i128::from(moment.days) * i128::from(DAY),
            Some(zone) if moment.form != Form::Instant => {
                zone.to_instant(moment.since_epoch(), thence_kernels::Reading::Later)
            }
            _ => moment.since_epoch(),
        })
    };
    times(texts.as_string::<i32>().iter().map(|text| Ok(text.and_then(read))), to)
}

/// An interval's text, with any `01:30:00` in it as words, which is all that Arrow reads.
pub fn in_words(text: &str) -> String {
    let word = |word: &str| {
        let sign = if word.starts_with('-') { "-" } else { "" };
        let parts =
            word.trim_start_matches(['-', '+']).splitn(3, ':').zip(["hours", "minutes", "seconds"]);
        if word.contains(':') {
            parts.map(|(count, unit)| format!("{sign}{count} {unit}")).collect::<Vec<_>>().join(" ")
        } else {
            word.to_owned()
        }
    };
    text.split_whitespace().map(word).collect::<Vec<_>>().join(" ")
}

fn text_to_interval(texts: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let texts = or_null(texts, &DataType::Utf8)?;
    or_null(
        &texts.as_string::<i32>().iter().map(|own| own.map(in_words)).collect::<StringArray>(),
        to,
    )
}

fn text_to_number(texts: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let quick = or_null(texts, to)?;
    if quick.null_count() == texts.null_count() {
        return Ok(quick);
    }
    let texts = or_null(texts, &DataType::Utf8)?;
    let trimmed: StringArray = texts.as_string::<i32>().iter().map(|text| text.map(trim)).collect();
    let exact = or_null(&trimmed, to)?;
    if !to.is_integer() {
        return Ok(exact);
    }
    // Past 2^53 a float would change the digits.
    let floats = or_null(&trimmed, &DataType::Float64)?;
    let floats = floats
        .as_primitive::<Float64Type>()
        .unary_opt::<_, Float64Type>(|x| (x.abs() < 9e15).then(|| x.round()));
    let is_exact: BooleanArray = is_not_null(&exact)?;
    Ok(zip(&is_exact, &exact, &or_null(&floats, to)?)?)
}

/// A float goes to the even neighbour, and a decimal away from zero.
fn rounded(numbers: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    if numbers.data_type().is_decimal() {
        return or_null(&or_null(numbers, &DataType::Decimal128(38, 0))?, to);
    }
    let floats = or_null(numbers, &DataType::Float64)?;
    or_null(&floats.as_primitive::<Float64Type>().unary::<_, Float64Type>(f64::round_ties_even), to)
}

fn time_to_text(times: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let texts = to_text(times)?;
    let spaced: StringArray =
        texts.as_string::<i32>().iter().map(|text| Some(text?.replace('T', " "))).collect();
    or_null(&spaced, to)
}
