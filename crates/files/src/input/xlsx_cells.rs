//! A workbook's cells as text that reads back as the same values, and the column that their types
//! make.

use std::fmt::{self, Write};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, IntervalMonthDayNanoArray};
use arrow::datatypes::{DataType, Field, IntervalMonthDayNano, IntervalUnit};
use calamine::{DataRef, ExcelDateTime};
use thence_kernels::calendar::Date;

use super::{FileColumn, Typing};
use crate::text::{Decimal, Profile, present};

const DAY_MILLIS: i64 = 86_400_000;

/// The day from which a workbook counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DateSystem {
    From1900,
    From1904,
}

impl DateSystem {
    /// The day of a serial number. `None` outside the years 1 to 9999, and for 29 February 1900,
    /// which Excel has and the calendar lacks.
    fn date(self, serial: i64) -> Option<Date> {
        let day_zero = match (self, serial) {
            (Self::From1904, _) => Date { year: 1904, month: 1, day: 1 },
            (_, 60) => return None,
            (_, 1..60) => Date { year: 1899, month: 12, day: 31 },
            _ => Date { year: 1899, month: 12, day: 30 },
        };
        Some(Date::from_days(day_zero.days() + serial))
            .filter(|date| (1..=9999).contains(&date.year))
    }
}

/// Converts a serial time to milliseconds. Rounding comes before any split into days and hours, so
/// that 0.999999999999999 is one day.
fn millis(time: &ExcelDateTime) -> i64 {
    (time.as_f64() * DAY_MILLIS as f64).round() as i64
}

/// What has been seen of a column's cells, which decides how they are written as text.
#[derive(Clone, Default)]
pub(super) struct ColumnStyle {
    /// Whether any cell has a time of day. A sheet has one type for dates and times, so midnight is
    /// written as a date unless this is set.
    has_clocks: bool,
    has_dates: bool,
    has_fractions: bool,
    /// The cells of text that have a comma or a point, which may mark decimals.
    marked: Profile,
}

impl ColumnStyle {
    pub fn observe(&mut self, value: &DataRef) {
        match value {
            DataRef::Float(number) => self.has_fractions |= number.fract() != 0.0,
            DataRef::DateTime(time) if !time.is_duration() => {
                self.has_clocks |= millis(time) % DAY_MILLIS != 0;
                self.has_dates |= !(0.0..1.0).contains(&time.as_f64());
            }
            _ => {
                if let Some(text) = text_of(value).filter(|text| text.contains([',', '.'])) {
                    self.marked.observe(text);
                }
            }
        }
    }

    /// Returns the decimal mark with which to write the column's numbers: that of any numbers typed
    /// as text beside them.
    pub fn decimal(&self, given: Option<Decimal>) -> Option<Decimal> {
        let has_text_numbers = self.marked.numbers(Some(Decimal::Comma)).count > 0;
        let mark = given.or(self.marked.decimal()).filter(|_| has_text_numbers);
        self.has_fractions.then(|| mark.unwrap_or(Decimal::Point))
    }

    pub fn spell(
        &self,
        value: &DataRef,
        dates: DateSystem,
        given: Option<Decimal>,
        text: &mut String,
    ) -> fmt::Result {
        match value {
            DataRef::Int(value) => write!(text, "{value}"),
            DataRef::Float(value) => self.spell_number(*value, given, text),
            DataRef::Bool(value) => write!(text, "{value}"),
            DataRef::Error(value) => write!(text, "{value}"),
            DataRef::SharedString(value) => text.write_str(value),
            DataRef::String(value) | DataRef::DateTimeIso(value) | DataRef::DurationIso(value) => {
                text.write_str(value)
            }
            DataRef::Empty => Ok(()),
            DataRef::DateTime(time) => self.spell_time(time, dates, text),
        }
    }

    fn spell_number(&self, number: f64, given: Option<Decimal>, text: &mut String) -> fmt::Result {
        // Without an exponent, more digits than its column's type holds would be read as a code.
        let exact_bits = if self.has_fractions { 53 } else { 63 };
        if number.abs() < 2f64.powi(exact_bits) {
            write!(text, "{number}")?;
        } else {
            write!(text, "{number:e}")?;
        }
        if self.decimal(given) == Some(Decimal::Comma) {
            *text = text.replace('.', ",");
        }
        Ok(())
    }

    fn spell_time(
        &self,
        time: &ExcelDateTime,
        dates: DateSystem,
        text: &mut String,
    ) -> fmt::Result {
        let millis = millis(time);
        let serial = millis.div_euclid(DAY_MILLIS);
        let clock = millis.rem_euclid(DAY_MILLIS);
        let has_day_zero = dates == DateSystem::From1904 && self.has_dates;
        if time.is_duration() {
            return spell_clock(millis, text);
        } else if (0.0..1.0).contains(&time.as_f64()) && !has_day_zero {
            return spell_clock(clock, text);
        }
        let Some(Date { year, month, day }) = dates.date(serial) else {
            // A spreadsheet shows this too, for a number that is no date.
            return text.write_str("########");
        };
        write!(text, "{year:04}-{month:02}-{day:02}")?;
        if self.has_clocks {
            text.push('T');
            spell_clock(clock, text)?;
        }
        Ok(())
    }
}

fn text_of<'a>(value: &'a DataRef) -> Option<&'a str> {
    match value {
        DataRef::SharedString(text) => Some(text),
        DataRef::String(text) => Some(text),
        _ => None,
    }
}

fn spell_clock(millis: i64, text: &mut String) -> fmt::Result {
    let sign = if millis < 0 { "-" } else { "" };
    let seconds = millis.unsigned_abs() / 1_000;
    let fraction = millis.unsigned_abs() % 1_000;
    write!(text, "{sign}{:02}:{:02}:{:02}", seconds / 3_600, seconds / 60 % 60, seconds % 60)?;
    if fraction > 0 { write!(text, ".{fraction:03}") } else { Ok(()) }
}

/// Reads back a column of durations. Its other cells are words for a missing value.
pub(super) fn durations(cells: &ArrayRef) -> ArrayRef {
    let duration = |cell: &str| {
        let unsigned = cell.trim_start_matches('-');
        let (clock, fraction) = unsigned.split_once('.').unwrap_or((unsigned, "0"));
        let mut parts = clock.split(':').map(|part| part.parse::<i64>().ok());
        let seconds = parts.try_fold(0, |seconds, part| Some(seconds * 60 + part?))?;
        let nanos = (seconds * 1_000 + fraction.parse::<i64>().ok()?) * 1_000_000;
        Some(IntervalMonthDayNano::new(0, 0, if cell.starts_with('-') { -nanos } else { nanos }))
    };
    let cells = cells.as_string::<i32>().iter();
    Arc::new(cells.map(|cell| duration(cell?)).collect::<IntervalMonthDayNanoArray>())
}

/// Where in the sheet's text a column's last cell of each type begins. The header is found only
/// later, and the cells down to it do not count.
#[derive(Clone, Copy, Default)]
pub(super) struct LastCells {
    any: Option<usize>,
    text: Option<usize>,
    duration: Option<usize>,
    other: Option<usize>,
}

impl LastCells {
    pub fn observe(&mut self, value: &DataRef, text: &str, offset: usize) {
        self.any = Some(offset);
        let fits = |time| millis(time).checked_mul(1_000_000).is_some();
        let last = match value {
            DataRef::DateTime(time) if time.is_duration() && fits(time) => &mut self.duration,
            _ if present(text).is_none() => return,
            DataRef::SharedString(_) | DataRef::String(_) | DataRef::Error(_) => &mut self.text,
            _ => &mut self.other,
        };
        *last = Some(offset);
    }

    /// Returns the column that the cells from offset `start` on make.
    pub fn column(self, name: &str, start: usize) -> FileColumn {
        let has = |last: Option<usize>| last >= Some(start);
        match (has(self.text), has(self.duration), has(self.other)) {
            (true, false, false) => FileColumn::text(name, Typing::TextOrTimes),
            (false, true, false) => {
                let interval = DataType::Interval(IntervalUnit::MonthDayNano);
                FileColumn::declared(Arc::new(Field::new(name, interval, true)), None)
            }
            _ => {
                FileColumn { is_blank: !has(self.any), ..FileColumn::text(name, Typing::Inferred) }
            }
        }
    }
}
