//! Converts cells of text to the type in which a column is read.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, NullArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use thence_error::{Error, ErrorKind, Result};
use thence_files::Fault;
use thence_files::text::{
    Decimal, Misread, Numeric, Spelling, convert, parse_number, present, quote, trim,
};
use thence_functions::ticks;
use thence_functions::types::{is_zoned, tick};
use thence_join::day_end;
use thence_plan::file_table::ColumnReading;
use thence_plan::placement::{Placement, bare_date};

/// More than any decimal type has. A smaller number is left to a float.
const MAX_DECIMALS: u32 = 100;

pub fn typed(cells: &ArrayRef, reading: &ColumnReading) -> Result<ArrayRef> {
    let cells = cast(cells, &DataType::Utf8)?;
    let cells = cells.as_string::<i32>();
    let spelling = reading.spelling.unwrap_or_default();
    let to = &reading.data_type;
    let converted = match to {
        DataType::Null => match cells.iter().flatten().find(|cell| !trim(cell).is_empty()) {
            Some(cell) => Err(Misread::Misfit.fault(0, cell)),
            None => Ok(Arc::new(NullArray::new(cells.len())) as ArrayRef),
        },
        DataType::Utf8 => Ok(plain_numbers(cells, spelling.decimal)),
        _ => convert(cells, to, spelling),
    };
    let values = match converted {
        Err(_) if reading.is_lenient && matches!(to, DataType::Timestamp(..)) => {
            let times = in_utc(cells, to, spelling).map_err(|fault| fault.error)?;
            let placement = Placement { zone: reading.zone, ends_days: false };
            placement.adjust(&times, cells, spelling.date_order)?
        }
        converted => converted.map_err(|fault| fault.error)?,
    };
    if reading.is_waited_for {
        check_days(&values, cells, reading)?;
    }
    with_days_ended(values, cells, reading)
}

/// See [`Placement::ends_days`].
pub fn with_days_ended(
    times: ArrayRef,
    cells: &StringArray,
    reading: &ColumnReading,
) -> Result<ArrayRef> {
    let order = reading.spelling.and_then(|spelling| spelling.date_order);
    if !reading.ends_days || !cells.iter().flatten().any(|cell| bare_date(cell, order).is_some()) {
        return Ok(times);
    }
    Placement { zone: reading.zone, ends_days: true }.adjust(&times, cells, order)
}

/// Parses timestamps of which some may have a zone, and some none.
fn in_utc(cells: &StringArray, to: &DataType, spelling: Spelling) -> Result<ArrayRef, Fault> {
    let DataType::Timestamp(unit, zone) = to else { return convert(cells, to, spelling) };
    let other = DataType::Timestamp(*unit, zone.is_none().then(|| "UTC".into()));
    let failure = |cause| Fault { row: 0, error: Error::from(cause) };
    convert(cells, to, spelling).or_else(|fault| match convert(cells, &other, spelling) {
        Ok(times) => cast(&times, to).map_err(failure),
        Err(_) if cells.len() == 1 => Err(fault),
        Err(_) => {
            let middle = cells.len() / 2;
            let first = in_utc(&cells.slice(0, middle), to, spelling)?;
            let second = in_utc(&cells.slice(middle, cells.len() - middle), to, spelling)?;
            arrow::compute::concat(&[&first, &second]).map_err(failure)
        }
    })
}

/// Respells numbers as a cast reads them, keeping every digit: `1.234,50` becomes `1234.5`.
fn plain_numbers(cells: &StringArray, decimal: Option<Decimal>) -> ArrayRef {
    let is_plain = |cell: &str| {
        cell.bytes().all(|byte| {
            byte.is_ascii_digit()
                || byte == b'-'
                || (byte == b'.' && decimal == Some(Decimal::Point))
        })
    };
    if cells.iter().flatten().all(is_plain) {
        return Arc::new(cells.clone());
    }
    let plain = |cell: &str| {
        let cell = present(cell)?;
        Some(match parse_number(cell, decimal) {
            Ok(Numeric::Exact(number)) if (1..=MAX_DECIMALS).contains(&number.decimals()) => {
                let sign = if number.digits() < 0 { "-" } else { "" };
                let decimals = number.decimals() as usize;
                let digits = format!("{:0>1$}", number.digits().unsigned_abs(), decimals + 1);
                let (whole, fraction) = digits.split_at(digits.len() - decimals);
                format!("{sign}{whole}.{fraction}")
            }
            Ok(Numeric::Exact(number)) => number.to_string(),
            // The later cast either accepts the cell, or names it in an error.
            _ => cell.to_owned(),
        })
    };
    Arc::new(cells.iter().map(|cell| plain(cell?)).collect::<StringArray>())
}

/// The next-day rule knows a bare date among timestamps by its being a midnight, in a column that
/// was seen to have such dates. This fails at a cell that the rule would mistake.
fn check_days(times: &ArrayRef, cells: &StringArray, reading: &ColumnReading) -> Result<()> {
    let order = reading.spelling.and_then(|spelling| spelling.date_order);
    let is_date = |cell: &str| bare_date(cell, order).is_some();
    let message = if reading.has_bare_dates {
        let to = times.data_type();
        let stored = ticks(times)?;
        let is_midnight = |time: i64| {
            let nanos = i128::from(time) * i128::from(tick(to));
            day_end(nanos, reading.zone.filter(|_| is_zoned(to))).is_some()
        };
        let rows = cells.iter().zip(&stored).filter_map(|(cell, time)| cell.zip(time));
        let found = rows.filter(|(_, time)| is_midnight(*time)).find(|(cell, _)| !is_date(cell));
        found.map(|(cell, _)| {
            format!(
                "the known times mix dates that have no hour with timestamps, so the midnight {} could be either",
                quote(cell)
            )
        })
    } else {
        cells.iter().flatten().find(|cell| is_date(cell)).map(|cell| {
            format!("the known time {} has no hour, where the first rows' had one", quote(cell))
        })
    };
    message.map_or(Ok(()), |message| {
        Err(Error::new(ErrorKind::Type, message).help(
            "give every known time its hour; or declare the source with delay = '1d' to wait a day \
             for every row, or with delay = '0s' if a date means its midnight",
        ))
    })
}
