//! Values of any type as text. Times are ISO 8601, and lists and structs are JSON.

use std::io::Write;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, StringBuilder};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Date32Type, Field, FieldRef};
use arrow::datatypes::{Float32Type, Float64Type, Int32Type, Int64Type, UInt32Type};
use arrow::datatypes::{IntervalMonthDayNanoType, IntervalUnit};
use arrow::json::writer::{EncoderOptions, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use thence_kernels::calendar::{DAY, Date, SECOND};
use thence_kernels::{Unit, Zone};

use crate::{Error, ErrorKind, Result};

/// What a cell's text may hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    /// A number or a Boolean.
    Bare,
    /// Text with no separator, quote or backslash.
    Tame,
    Text,
    Json,
}

type Push<'a> = Box<dyn FnMut(usize, &mut Vec<u8>) -> Result<()> + 'a>;

/// Writes the cells of one array.
pub(super) struct Cells<'a> {
    pub shape: Shape,
    nulls: Option<NullBuffer>,
    push: Push<'a>,
}

static JSON: LazyLock<EncoderOptions> =
    LazyLock::new(|| EncoderOptions::default().with_explicit_nulls(true));
static ANY_FIELD: LazyLock<FieldRef> =
    LazyLock::new(|| Arc::new(Field::new("", DataType::Null, true)));

impl<'a> Cells<'a> {
    pub fn new(array: &'a dyn Array) -> Result<Self> {
        let (shape, push) = match array.data_type() {
            DataType::Utf8 => text(array.as_string::<i32>()),
            DataType::LargeUtf8 => text(array.as_string::<i64>()),
            DataType::Int32 => integers::<Int32Type>(array),
            DataType::UInt32 => integers::<UInt32Type>(array),
            DataType::Int64 => integers::<Int64Type>(array),
            DataType::Float32 => {
                let (values, mut buffer) =
                    (array.as_primitive::<Float32Type>().values(), ryu::Buffer::new());
                (
                    Shape::Bare,
                    infallible(move |row, out| out.extend(buffer.format(values[row]).as_bytes())),
                )
            }
            DataType::Float64 => {
                let values = array.as_primitive::<Float64Type>().values();
                (Shape::Bare, infallible(|row, out| push_float(out, values[row])))
            }
            DataType::Interval(_) | DataType::Duration(_) => (Shape::Tame, lengths(array)?),
            DataType::Date32 => {
                let days = array.as_primitive::<Date32Type>();
                (Shape::Tame, infallible(|row, out| push_date(out, days.value(row).into())))
            }
            DataType::Timestamp(unit, zone) => {
                (Shape::Tame, timestamps(array, (*unit).into(), zone.as_deref()))
            }
            nested if nested.is_nested() => {
                let mut encoder = make_encoder(&ANY_FIELD, array, &JSON).map_err(unwritable)?;
                (Shape::Json, infallible(move |row, out| encoder.encode(row, out)))
            }
            other => {
                let formatter =
                    ArrayFormatter::try_new(array, &FormatOptions::new()).map_err(unwritable)?;
                let push: Push = Box::new(move |row, out| {
                    out.extend(
                        formatter.value(row).try_to_string().map_err(unwritable)?.as_bytes(),
                    );
                    Ok(())
                });
                let is_bare = other.is_numeric() || *other == DataType::Boolean;
                (if is_bare { Shape::Bare } else { Shape::Text }, push)
            }
        };
        Ok(Self { shape, nulls: array.logical_nulls(), push })
    }

    /// Appends a cell's text, and returns false if it is null.
    #[inline]
    pub fn push(&mut self, row: usize, out: &mut Vec<u8>) -> Result<bool> {
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return Ok(false);
        }
        (self.push)(row, out).map(|()| true)
    }
}

/// Each value as CSV would show it.
pub fn to_text(array: &dyn Array) -> Result<ArrayRef> {
    let (mut cells, mut builder, mut cell) = (Cells::new(array)?, StringBuilder::new(), Vec::new());
    for row in 0..array.len() {
        cell.clear();
        let present = cells.push(row, &mut cell)?;
        builder.append_option(present.then(|| String::from_utf8_lossy(&cell)));
    }
    Ok(Arc::new(builder.finish()))
}

fn unwritable(cause: arrow::error::ArrowError) -> Error {
    Error::new(ErrorKind::Usage, format!("cannot write a column as text: {cause}"))
        .help("write Parquet or Arrow, or leave the column out with --select")
}

fn infallible<'a>(mut push: impl FnMut(usize, &mut Vec<u8>) + 'a) -> Push<'a> {
    Box::new(move |row, out| {
        push(row, out);
        Ok(())
    })
}

fn text<'a>(array: impl arrow::array::ArrayAccessor<Item = &'a str> + 'a) -> (Shape, Push<'a>) {
    (Shape::Text, infallible(move |row, out| out.extend_from_slice(array.value(row).as_bytes())))
}

fn integers<T: ArrowPrimitiveType<Native: itoa::Integer>>(array: &dyn Array) -> (Shape, Push<'_>) {
    let (values, mut buffer) = (array.as_primitive::<T>().values(), itoa::Buffer::new());
    (
        Shape::Bare,
        infallible(move |row, out| out.extend_from_slice(buffer.format(values[row]).as_bytes())),
    )
}

/// The shortest digits that read back as `value`. Prices and the like have few decimals, and a
/// search for those is much quicker than the general way.
#[inline]
fn push_float(out: &mut Vec<u8>, value: f64) {
    let scaled = (value.abs() * 1e4 + 0.5) as i64;
    if !(1..1_000_000_000_000_000).contains(&scaled) || scaled as f64 / 1e4 != value.abs() {
        return out.extend_from_slice(ryu::Buffer::new().format(value).as_bytes());
    }
    if value < 0.0 {
        out.push(b'-');
    }
    out.extend_from_slice(itoa::Buffer::new().format(scaled / 10_000).as_bytes());
    out.push(b'.');
    push_digits::<4>(out, scaled % 10_000);
    let zeros = [10, 100, 1_000].map(|unit| usize::from(scaled % unit == 0));
    out.truncate(out.len() - zeros.iter().sum::<usize>());
}

/// Lengths of time as DuckDB and PostgreSQL write them: `1 year 2 days 01:30:00`.
fn lengths<'a>(array: &dyn Array) -> Result<Push<'a>> {
    let day = i128::from(DAY);
    let parts: Vec<(i32, i128, i128)> = match array.data_type() {
        DataType::Duration(unit) => {
            let (ticks, unit) = (cast(array, &DataType::Int64)?, Unit::from(*unit).nanos());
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
        let ((months, days, nanos), mut words) = (parts[row], Vec::new());
        for (count, unit) in
            [((months / 12).into(), "year"), ((months % 12).into(), "month"), (days, "day")]
        {
            words.extend(
                (count != 0)
                    .then(|| format!("{count} {unit}{}", if count.abs() == 1 { "" } else { "s" })),
            );
        }
        if nanos != 0 || words.is_empty() {
            let (hour, sign, mut clock) =
                (i128::from(3_600 * SECOND), if nanos < 0 { "-" } else { "" }, Vec::new());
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

fn timestamps<'a>(array: &dyn Array, unit: Unit, zone: Option<&str>) -> Push<'a> {
    let data = array.to_data();
    let ticks = ScalarBuffer::<i64>::new(data.buffers()[0].clone(), data.offset(), data.len());
    let is_zoned = zone.is_some();
    // The instants are right in UTC even if the zone's name is unknown.
    let zone = zone.filter(|name| *name != "UTC").and_then(|name| name.parse::<Zone>().ok());
    let per_day = DAY / unit.nanos();
    infallible(move |row, out| {
        let instant = i128::from(ticks[row]) * i128::from(unit.nanos());
        // An offset is written in minutes, which some from before 1920 are not.
        let minutes =
            zone.map_or(0, |zone| (zone.to_local(instant) - instant) as i64 / (60 * SECOND));
        let nanos = ticks[row].rem_euclid(per_day) * unit.nanos() + minutes * 60 * SECOND;
        push_date(out, ticks[row].div_euclid(per_day) + nanos.div_euclid(DAY));
        push_clock(out, nanos.rem_euclid(DAY));
        if minutes != 0 {
            out.push(if minutes < 0 { b'-' } else { b'+' });
            push_digits::<2>(out, minutes.abs() / 60);
            out.push(b':');
            push_digits::<2>(out, minutes.abs() % 60);
        } else if is_zoned {
            out.push(b'Z');
        }
    })
}

/// Appends nanoseconds from 1970 as a date, with its clock time unless that is midnight.
pub fn push_time(out: &mut Vec<u8>, nanos: i128) {
    push_date(out, nanos.div_euclid(DAY.into()) as i64);
    match nanos.rem_euclid(DAY.into()) {
        0 => {}
        clock => push_clock(out, clock as i64),
    }
}

fn push_date(out: &mut Vec<u8>, days: i64) {
    let Date { year, month, day } = Date::from_days(days);
    match year {
        0..=9_999 => push_digits::<4>(out, year),
        _ => write!(out, "{year:+05}").expect("writing to memory"),
    }
    out.push(b'-');
    push_digits::<2>(out, month.into());
    out.push(b'-');
    push_digits::<2>(out, day.into());
}

fn push_clock(out: &mut Vec<u8>, nanos: i64) {
    let (seconds, fraction) = (nanos / SECOND, nanos % SECOND);
    for (mark, value) in [(b'T', seconds / 3_600), (b':', seconds / 60 % 60), (b':', seconds % 60)]
    {
        out.push(mark);
        push_digits::<2>(out, value);
    }
    if fraction != 0 {
        out.push(b'.');
        push_digits::<9>(out, fraction);
        while out.ends_with(b"000") {
            out.truncate(out.len() - 3);
        }
    }
}

#[inline]
fn push_digits<const N: usize>(out: &mut Vec<u8>, value: i64) {
    let (mut digits, mut rest) = ([0; N], value as u32);
    for digit in digits.iter_mut().rev() {
        (*digit, rest) = (b'0' + (rest % 10) as u8, rest / 10);
    }
    out.extend_from_slice(&digits);
}

#[cfg(test)]
mod tests {
    #[test]
    fn short_floats_have_the_digits_that_ryu_gives() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            let digits = rng.i64(..) >> rng.u32(..64);
            let (value, mut text) = (digits as f64 / 10f64.powi(rng.i32(0..7)), Vec::new());
            super::push_float(&mut text, value);
            assert_eq!(String::from_utf8(text).unwrap(), ryu::Buffer::new().format(value));
        }
    }
}
