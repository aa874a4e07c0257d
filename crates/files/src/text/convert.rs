//! Converts columns of text to the type that their profile gave.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, PrimitiveArray, StringArray};
use arrow::array::{NullBufferBuilder, make_array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{ArrowPrimitiveType, DataType, Date32Type, Float64Type, Int64Type};
use arrow::datatypes::{TimeUnit, UInt64Type};
use thence_kernels::calendar::DAY;

use super::number::{decimal_at, is_whole, plain};
use super::time::plain_date;
use super::{DateOrder, Decimal, Form, Misread, Moment, Numeric, Spelling};
use super::{parse_bool, parse_integer, parse_number, parse_time, present};
use crate::Fault;

const TENS: [f64; 15] =
    [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14];

/// A column of text cells, each of which is a span of some bytes.
pub trait Cells {
    fn bytes(&self) -> &[u8];
    fn spans(&self) -> impl ExactSizeIterator<Item = Range<usize>>;
    fn text(&self, row: usize) -> &str;
    fn nulls(&self) -> Option<&NullBuffer>;
    fn to_array(&self) -> ArrayRef;
}

impl Cells for StringArray {
    fn bytes(&self) -> &[u8] {
        self.value_data()
    }

    fn spans(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.value_offsets().windows(2).map(|ends| ends[0] as usize..ends[1] as usize)
    }

    fn text(&self, row: usize) -> &str {
        self.value(row)
    }

    fn nulls(&self) -> Option<&NullBuffer> {
        Array::nulls(self)
    }

    fn to_array(&self) -> ArrayRef {
        Arc::new(self.clone())
    }
}

/// Parses `cells` as the type `to`. Fails at the first cell that, had it been profiled, would have
/// given the column another type.
pub fn convert(cells: &impl Cells, to: &DataType, spelling: Spelling) -> Result<ArrayRef, Fault> {
    let Spelling { date_order, decimal } = spelling;
    // `0` never matches as a decimal mark, so with no mark settled only whole numbers take the fast
    // path.
    let mark = decimal.map_or(b'0', |decimal| if decimal == Decimal::Point { b'.' } else { b',' });
    let bytes = cells.bytes();
    let short_integer = |span| decimal_at(bytes, span, b'0').map(|(digits, _)| digits);
    let short_float = |span| {
        decimal_at(bytes, span, mark).map(|(digits, decimals)| digits as f64 / TENS[decimals])
    };
    let short_date = |span: Range<usize>| plain_date(&bytes[span]);
    match to {
        DataType::Boolean => {
            let (values, nulls) = read(cells, |_| None, parse_bool)?;
            Ok(Arc::new(BooleanArray::new(values.into(), nulls)))
        }
        DataType::Int64 => {
            primitive::<Int64Type>(cells, short_integer, |text| integer(text, decimal))
        }
        DataType::UInt64 => primitive::<UInt64Type>(cells, |_| None, |text| integer(text, decimal)),
        DataType::Float64 => {
            primitive::<Float64Type>(cells, short_float, |text| float(text, decimal))
        }
        DataType::Date32 => primitive::<Date32Type>(cells, short_date, |text| {
            match parse_time(text, date_order).or_else(|misread| compact(text, decimal, misread))? {
                Moment { form: Form::Date, days, .. } => Ok(days as i32),
                _ => Err(Misread::Misfit),
            }
        }),
        DataType::Timestamp(unit, zone) => {
            let has_zone = zone.is_some();
            // A division by a constant is several times as fast.
            let ticks = match unit {
                TimeUnit::Second => timestamps::<1_000_000_000>(cells, date_order, has_zone),
                TimeUnit::Millisecond => timestamps::<1_000_000>(cells, date_order, has_zone),
                TimeUnit::Microsecond => timestamps::<1_000>(cells, date_order, has_zone),
                TimeUnit::Nanosecond => timestamps::<1>(cells, date_order, has_zone),
            }?;
            let data = ticks.to_data().into_builder().data_type(to.clone());
            Ok(make_array(data.build().expect("timestamps are laid out as integers")))
        }
        _ => Ok(cells.to_array()),
    }
}

/// Reads times as ticks of `NANOS` nanoseconds.
fn timestamps<const NANOS: i64>(
    cells: &impl Cells,
    date_order: Option<DateOrder>,
    has_zone: bool,
) -> Result<ArrayRef, Fault> {
    let parse = |text: &str| {
        let Moment { form, days, nanos } = parse_time(text, date_order)?;
        let fits = form != Form::Period && (form == Form::Instant) == has_zone;
        let ticks = i128::from(days) * i128::from(DAY / NANOS) + i128::from(nanos / NANOS);
        ticks.try_into().ok().filter(|_| fits && nanos % NANOS == 0).ok_or(Misread::Misfit)
    };
    primitive::<Int64Type>(cells, |_| None, parse)
}

#[inline]
fn integer<N: TryFrom<i128>>(text: &str, decimal: Option<Decimal>) -> Result<N, Misread> {
    let value = parse_integer(text, decimal)?;
    // `7.0` makes its column one of floats.
    let mark = decimal.unwrap_or(Decimal::Point);
    let whole = is_whole(text) || plain(text, mark).is_some_and(|plain| is_whole(&plain));
    value.try_into().ok().filter(|_| whole).ok_or(Misread::Misfit)
}

#[inline]
fn float(text: &str, decimal: Option<Decimal>) -> Result<f64, Misread> {
    if let Some(decimal) = decimal.filter(|_| text.len() <= 15) {
        return plain(text, decimal).and_then(|plain| plain.parse().ok()).ok_or(Misread::NotNumber);
    }
    match parse_number(text, decimal)? {
        Numeric::Exact(number) if is_whole(text) && !number.survives_as_float() => {
            Err(Misread::Misfit)
        }
        numeric => Ok(numeric.to_f64()),
    }
}

/// Reads a number such as 20240131 as a date. A spreadsheet may have saved it as `20240131.0`.
fn compact(text: &str, decimal: Option<Decimal>, misread: Misread) -> Result<Moment, Misread> {
    parse_integer(text, decimal).ok().and_then(Moment::compact).ok_or(misread)
}

fn primitive<T: ArrowPrimitiveType>(
    cells: &impl Cells,
    short: impl Fn(Range<usize>) -> Option<T::Native>,
    parse: impl Fn(&str) -> Result<T::Native, Misread>,
) -> Result<ArrayRef, Fault> {
    let (values, nulls) = read(cells, short, parse)?;
    Ok(Arc::new(PrimitiveArray::<T>::new(values.into(), nulls)))
}

/// Parses every cell, and returns the values and their nulls. `short` reads the commonest spelling
/// quickly, and leaves any other to `parse`.
#[inline(never)]
fn read<V: Default + Clone>(
    cells: &impl Cells,
    short: impl Fn(Range<usize>) -> Option<V>,
    parse: impl Fn(&str) -> Result<V, Misread>,
) -> Result<(Vec<V>, Option<NullBuffer>), Fault> {
    let mut values = vec![V::default(); cells.spans().len()];
    let mut missing = Vec::new();
    let nulls = cells.nulls();
    for (row, (value, span)) in values.iter_mut().zip(cells.spans()).enumerate() {
        if nulls.is_some_and(|nulls| nulls.is_null(row)) {
            continue;
        }
        match short(span) {
            Some(read) => *value = read,
            None => match present(cells.text(row)) {
                Some(text) => *value = parse(text).map_err(|misread| misread.fault(row, text))?,
                None => missing.push(row),
            },
        }
    }
    let mut missing_nulls = NullBufferBuilder::new_with_len(values.len());
    missing.into_iter().for_each(|row| missing_nulls.set_bit(row, false));
    Ok((values, NullBuffer::union(nulls, missing_nulls.finish().as_ref())))
}
