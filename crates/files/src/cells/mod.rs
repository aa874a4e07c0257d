//! Formats values of any type as text. Times are ISO 8601, and lists and structs are JSON.

mod digits;
mod json;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray, StringBuilder};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Float32Type, Float64Type, Int32Type, Int64Type,
    IntervalMonthDayNanoType, IntervalUnit, UInt32Type,
};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use thence_error::{Error, ErrorKind, Result, Setting, message};
use thence_kernels::calendar::{DAY, SECOND};
use thence_kernels::{Unit, Zone};

use self::digits::{push_clock, push_date, push_float, push_integer, push_padded};
use crate::spans::push_span;

pub use self::digits::push_time;
pub(crate) use self::json::{Json, NonFinite, push_string};

/// Which characters a cell's text may hold, and so whether it may need quoting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CellSyntax {
    /// A number or a Boolean.
    Bare,
    /// Text with no separator, quote or backslash.
    Tame,
    Text,
    Json,
}

/// How to append a cell. The common types are told apart by a branch, which is quicker than a
/// dynamic call.
enum CellValues<'a> {
    Integers(&'a [i64]),
    Floats(&'a [f64]),
    Dates(&'a [i32]),
    Text(&'a [i32], &'a [u8]),
    Other(Box<Other<'a>>),
}

pub(crate) type Other<'a> = dyn FnMut(usize, &mut Vec<u8>) -> Result<()> + 'a;

/// Writes the cells of one array.
pub(crate) struct CellWriter<'a> {
    pub shape: CellSyntax,
    nulls: Option<NullBuffer>,
    push: CellValues<'a>,
}

impl<'a> CellWriter<'a> {
    pub fn new(array: &'a dyn Array) -> Result<Self> {
        Self::with(array, NonFinite::Words)
    }

    /// Creates a writer that spells NaN and infinities inside lists, structs and maps as
    /// `non_finite` says.
    pub fn with(array: &'a dyn Array, non_finite: NonFinite) -> Result<Self> {
        if let Some(push) = json::nested(array, non_finite)? {
            let nulls = array.logical_nulls();
            let push = CellValues::Other(push);
            return Ok(Self { shape: CellSyntax::Json, nulls, push });
        }
        let (shape, push) = match array.data_type() {
            DataType::Utf8 => {
                let texts = array.as_string::<i32>();
                (shape_of(texts), CellValues::Text(texts.value_offsets(), texts.value_data()))
            }
            DataType::LargeUtf8 => {
                let texts = array.as_string::<i64>();
                (
                    CellSyntax::Text,
                    infallible(|row, out| out.extend_from_slice(texts.value(row).as_bytes())),
                )
            }
            DataType::Int32 => integers::<Int32Type>(array),
            DataType::UInt32 => integers::<UInt32Type>(array),
            DataType::Int64 => {
                (CellSyntax::Bare, CellValues::Integers(array.as_primitive::<Int64Type>().values()))
            }
            DataType::Float32 => {
                let values = array.as_primitive::<Float32Type>().values();
                let mut buffer = zmij::Buffer::new();
                (
                    CellSyntax::Bare,
                    infallible(move |row, out| out.extend(buffer.format(values[row]).as_bytes())),
                )
            }
            DataType::Float64 => {
                (CellSyntax::Bare, CellValues::Floats(array.as_primitive::<Float64Type>().values()))
            }
            DataType::Interval(_) | DataType::Duration(_) => (CellSyntax::Tame, lengths(array)?),
            DataType::Date32 => {
                (CellSyntax::Tame, CellValues::Dates(array.as_primitive::<Date32Type>().values()))
            }
            DataType::Timestamp(unit, zone) => {
                (CellSyntax::Tame, timestamps(array, (*unit).into(), zone.as_deref()))
            }
            DataType::Dictionary(..) if !array.as_any_dictionary().values().is_empty() => {
                let dictionary = array.as_any_dictionary();
                let keys = dictionary.normalized_keys();
                let mut values = Self::with(dictionary.values(), non_finite)?;
                let shape = values.shape;
                (
                    shape,
                    CellValues::Other(Box::new(move |row, out| {
                        values.push(keys[row], out).map(drop)
                    })),
                )
            }
            other => {
                let formatter =
                    ArrayFormatter::try_new(array, &FormatOptions::new()).map_err(unwritable)?;
                let push: Box<Other> = Box::new(move |row, out| {
                    out.extend(
                        formatter.value(row).try_to_string().map_err(unwritable)?.as_bytes(),
                    );
                    Ok(())
                });
                let is_bare = other.is_numeric() || *other == DataType::Boolean;
                (if is_bare { CellSyntax::Bare } else { CellSyntax::Text }, CellValues::Other(push))
            }
        };
        Ok(Self { shape, nulls: array.logical_nulls(), push })
    }

    /// Appends a cell's text, and returns false if it is null.
    #[inline(always)]
    pub fn push(&mut self, row: usize, out: &mut Vec<u8>) -> Result<bool> {
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return Ok(false);
        }
        match &mut self.push {
            CellValues::Integers(values) => push_integer(out, values[row]),
            CellValues::Floats(values) => push_float(out, values[row]),
            CellValues::Dates(days) => push_date(out, days[row].into()),
            CellValues::Text(ends, bytes) => {
                push_span::<16>(out, bytes, ends[row] as usize, ends[row + 1] as usize)
            }
            CellValues::Other(push) => push(row, out)?,
        }
        Ok(true)
    }
}

/// Converts each value to the text that CSV would show.
pub fn to_text(array: &dyn Array) -> Result<ArrayRef> {
    let mut cells = CellWriter::new(array)?;
    let mut builder = StringBuilder::new();
    let mut cell = Vec::new();
    for row in 0..array.len() {
        cell.clear();
        let present = cells.push(row, &mut cell)?;
        builder.append_option(present.then(|| String::from_utf8_lossy(&cell)));
    }
    Ok(Arc::new(builder.finish()))
}

fn unwritable(cause: arrow::error::ArrowError) -> Error {
    Error::new(ErrorKind::Usage, format!("cannot write a column as text: {cause}"))
        .help(message!("write Parquet or Arrow, or leave the column out with {}", Setting::Select))
}

fn infallible<'a>(mut push: impl FnMut(usize, &mut Vec<u8>) + 'a) -> CellValues<'a> {
    CellValues::Other(Box::new(move |row, out| {
        push(row, out);
        Ok(())
    }))
}

/// Finds the shape of a string array in one pass over its bytes, which saves checking each cell.
/// Empty text needs quotes too.
fn shape_of(texts: &StringArray) -> CellSyntax {
    let ends = texts.value_offsets();
    let bytes = &texts.value_data()[ends[0] as usize..ends[texts.len()] as usize];
    let is_wild = |byte: u8| (byte < b' ') | (byte == b'"') | (byte == b',') | (byte == b'\\');
    let is_empty = |row: usize| ends[row] == ends[row + 1] && texts.is_valid(row);
    let has_wild = bytes.iter().fold(false, |any, &byte| any | is_wild(byte));
    if has_wild || (0..texts.len()).any(is_empty) { CellSyntax::Text } else { CellSyntax::Tame }
}

fn integers<T: ArrowPrimitiveType<Native: Into<i64>>>(
    array: &dyn Array,
) -> (CellSyntax, CellValues<'_>) {
    let values = array.as_primitive::<T>().values();
    (CellSyntax::Bare, infallible(move |row, out| push_integer(out, values[row].into())))
}

/// Formats intervals and durations as DuckDB and PostgreSQL do: `1 year 2 days 01:30:00`.
fn lengths<'a>(array: &dyn Array) -> Result<CellValues<'a>> {
    let day = i128::from(DAY);
    let parts: Vec<(i32, i128, i128)> = match array.data_type() {
        DataType::Duration(unit) => {
            let ticks = cast(array, &DataType::Int64)?;
            let unit = Unit::from(*unit).nanos();
            let nanos = ticks
                .as_primitive::<Int64Type>()
                .values()
                .iter()
                .map(|&n| i128::from(n) * i128::from(unit));
            nanos.map(|nanos| (0, nanos / day, nanos % day)).collect()
        }
        _ => {
            let spans = cast(array, &DataType::Interval(IntervalUnit::MonthDayNano))?;
            let spans = spans.as_primitive::<IntervalMonthDayNanoType>().values().iter();
            spans.map(|span| (span.months, span.days.into(), span.nanoseconds.into())).collect()
        }
    };
    Ok(infallible(move |row, out| {
        let (months, days, nanos) = parts[row];
        let mut words = Vec::new();
        for (count, unit) in
            [((months / 12).into(), "year"), ((months % 12).into(), "month"), (days, "day")]
        {
            words.extend(
                (count != 0)
                    .then(|| format!("{count} {unit}{}", if count.abs() == 1 { "" } else { "s" })),
            );
        }
        if nanos != 0 || words.is_empty() {
            let hour = i128::from(3_600 * SECOND);
            let sign = if nanos < 0 { "-" } else { "" };
            let mut clock = Vec::new();
            push_clock(&mut clock, (nanos.abs() % hour) as i64);
            words.push(format!(
                "{sign}{:02}{}",
                nanos.abs() / hour,
                String::from_utf8_lossy(&clock[3..])
            ));
        }
        out.extend(words.join(" ").as_bytes());
    }))
}

fn timestamps<'a>(array: &dyn Array, unit: Unit, zone: Option<&str>) -> CellValues<'a> {
    let data = array.to_data();
    let ticks = ScalarBuffer::<i64>::new(data.buffers()[0].clone(), data.offset(), data.len());
    let is_zoned = zone.is_some();
    // The instants are right in UTC even if the zone's name is unknown.
    let zone = zone.filter(|name| *name != "UTC").and_then(|name| name.parse::<Zone>().ok());
    let per_day = DAY / unit.nanos();
    infallible(move |row, out| {
        let instant = i128::from(ticks[row]) * i128::from(unit.nanos());
        // An offset is written in whole minutes, though some from before 1920 are not whole.
        let minutes =
            zone.map_or(0, |zone| (zone.to_local(instant) - instant) as i64 / (60 * SECOND));
        let nanos = ticks[row].rem_euclid(per_day) * unit.nanos() + minutes * 60 * SECOND;
        push_date(out, ticks[row].div_euclid(per_day) + nanos.div_euclid(DAY));
        push_clock(out, nanos.rem_euclid(DAY));
        if minutes != 0 {
            out.push(if minutes < 0 { b'-' } else { b'+' });
            push_padded(out, (minutes.abs() / 60) as u64, 2);
            out.push(b':');
            push_padded(out, (minutes.abs() % 60) as u64, 2);
        } else if is_zoned {
            out.push(b'Z');
        }
    })
}
