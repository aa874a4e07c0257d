//! Reading one time column as ticks on the join's axis.

use arrow::array::{Array, ArrayRef, AsArray, NullBufferBuilder, StringArray};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Date32Type, Decimal128Type, Float32Type, Float64Type};
use thence_error::{Error, ErrorKind, Result, Setting, message};
use thence_files::Fault;
use thence_files::output::to_text;
use thence_files::text::{
    Form, Misread, Moment, Numeric, Spelling, parse_number, parse_time, plain_date, present, quote,
    trim,
};
use thence_kernels::calendar::DAY;
use thence_kernels::{Axis, Disambiguation, Number, Tick, Unit, Zone};

use super::wait::{Precision, day_end};
use crate::Epoch;
use crate::arrays::{is_valid, ticks};

/// 1899-12-30, from which a spreadsheet counts days.
const EXCEL_DAY_ZERO: i64 = -25_569;

/// The forms of time that a column has.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Forms {
    pub dates: bool,
    pub locals: bool,
    pub instants: bool,
}

impl Forms {
    pub fn add(&mut self, form: Form) {
        *match form {
            Form::Period | Form::Date => &mut self.dates,
            Form::Local => &mut self.locals,
            Form::Instant => &mut self.instants,
        } = true;
    }

    pub fn has_clocks(self) -> bool {
        self.locals || self.instants
    }

    pub fn precision(self) -> Precision {
        match (self.dates, self.has_clocks()) {
            (true, false) => Precision::Days,
            (true, true) => Precision::Mixed,
            (false, true) => Precision::Hours,
            (false, false) => Precision::Other,
        }
    }

    #[inline]
    fn has(self, form: Form) -> bool {
        let mut with = self;
        with.add(form);
        with == self
    }
}

/// How a time column's values are interpreted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Meaning {
    Calendar,
    Number,
    /// Numbers such as 20240131.
    CompactDate,
    Epoch(Epoch),
}

/// Converts one time column to ticks: whole numbers on the join's [`Axis`].
pub struct TickReader {
    pub(crate) column: usize,
    pub(super) axis: Axis,
    pub(super) meaning: Meaning,
    pub(super) forms: Forms,
    pub(super) spelling: Spelling,
    pub(super) reading: Disambiguation,
    /// Whether `2024Q1` is a time here.
    pub(super) takes_periods: bool,
    /// The zone that the column's type names, unless that is UTC.
    pub(super) stated_zone: Option<Zone>,
}

/// Ticks, and which rows have one.
pub type Ticks<T> = (ScalarBuffer<T>, Option<NullBuffer>);

/// Why a value has no tick.
enum Refusal {
    Misread(Misread),
    Overflow,
    Period,
    NotCompact,
}

impl TickReader {
    pub(crate) fn reads_compact_dates(&self) -> bool {
        self.meaning == Meaning::CompactDate
    }

    /// Nanoseconds in a tick, if the axis is the calendar.
    pub(crate) fn tick_nanos(&self) -> i128 {
        if let Axis::Calendar { unit, .. } = self.axis { unit.nanos().into() } else { 1 }
    }

    /// The zone in which the column's days begin.
    pub(super) fn day_zone(&self) -> Option<Zone> {
        let Axis::Calendar { zone, .. } = self.axis else { return None };
        self.stated_zone.or(zone)
    }

    /// Whether a tick is the start of a day. For instants, midnight in UTC counts too: dates that
    /// were given a zone on the way here are midnights in UTC, wherever they are from.
    pub(crate) fn is_midnight(&self, tick: i128) -> bool {
        let nanos = tick * self.tick_nanos();
        let zone = self.day_zone();
        day_end(nanos, zone).is_some() || (self.forms.instants && day_end(nanos, None).is_some())
    }

    /// The first valid row whose time is not a midnight.
    pub(crate) fn first_with_hour<T: Tick>(
        &self,
        ticks: &[T],
        valid: Option<&NullBuffer>,
    ) -> Option<usize> {
        // A column of days is read to its end, so each row must cost little.
        const MICROS: i64 = DAY / 1_000;
        let is_utc = self.day_zone().is_none();
        let tick_nanos = self.tick_nanos();
        let mut last = None;
        let mut is_midnight = |tick: T| match (i64::try_from(tick.into()), tick_nanos) {
            (Ok(nanos), 1) if is_utc => nanos % DAY == 0,
            (Ok(micros), 1_000) if is_utc => micros % MICROS == 0,
            _ => last.replace(tick) == Some(tick) || self.is_midnight(tick.into()),
        };
        (0..ticks.len()).find(|&row| is_valid(valid, row) && !is_midnight(ticks[row]))
    }

    /// Whether an array of this type holds 64-bit ticks as it is.
    pub fn is_stored_in(&self, data_type: &DataType) -> bool {
        match (self.axis, data_type) {
            (Axis::Calendar { unit, zone }, DataType::Timestamp(stored, stated)) => {
                unit == Unit::from(*stored) && (zone.is_none() || stated.is_some())
            }
            (Axis::Decimal { scale: 0 }, DataType::Int64) => true,
            _ => false,
        }
    }

    /// Converts `array` to ticks. `days` is added to each bare date, and `locate_error` says which
    /// row is at fault.
    pub fn ticks<T: Tick>(
        &self,
        array: &ArrayRef,
        days: i64,
        locate_error: &dyn Fn(Fault) -> Error,
    ) -> Result<Ticks<T>> {
        let nulls = array.logical_nulls().filter(|nulls| nulls.null_count() > 0);
        if size_of::<T>() == 8 && self.is_stored_in(array.data_type()) {
            return Ok((ticks(array), nulls));
        }
        let read = match (array.data_type(), self.axis) {
            (DataType::Date32, Axis::Calendar { unit: Unit::Day, .. }) => {
                let stored = array.as_primitive::<Date32Type>().values();
                return Ok((
                    stored.iter().map(|&day| T::from(i64::from(day) + days)).collect(),
                    nulls,
                ));
            }
            (DataType::Null, _) => collect(array, |_| Ok(None)),
            (DataType::Date32, _) => {
                let stored = array.as_primitive::<Date32Type>().values();
                collect(array, |row| self.of_moment(Moment::date(stored[row].into()), days))
            }
            (DataType::Timestamp(unit, zone), _) => {
                let stored = ticks::<i64>(array);
                let unit = Unit::from(*unit).nanos();
                let form = if zone.is_some() { Form::Instant } else { Form::Local };
                let per_day = DAY / unit;
                collect(array, |row| {
                    let days = stored[row].div_euclid(per_day);
                    let rest = stored[row].rem_euclid(per_day);
                    self.of_moment(Moment { form, days, nanos: rest * unit }, 0)
                })
            }
            (DataType::Utf8 | DataType::LargeUtf8, _) => {
                let cells = cast(array, &DataType::Utf8)?;
                let cells = cells.as_string::<i32>();
                if let Some(ticks) = self.of_plain_dates(cells, days) {
                    return Ok((ticks, None));
                }
                collect(array, |row| {
                    present(cells.value(row)).map_or(Ok(None), |text| self.of_text(text, days))
                })
            }
            (float, Axis::Float) if float.is_floating() && *float != DataType::Float32 => {
                let floats = cast(array, &DataType::Float64)?;
                let floats = floats.as_primitive::<Float64Type>().values();
                collect(array, |row| Ok(Axis::float_tick(floats[row]).map(i128::from)))
            }
            _ => {
                let number = numbers(array)?;
                collect(array, |row| {
                    number(row).map_or(Ok(None), |number| self.of_number(number, days))
                })
            }
        };
        read.or_else(|(row, refusal)| {
            let text = to_text(&array.slice(row, 1))?;
            Err(locate_error(refusal.fault(row, trim(text.as_string::<i32>().value(0)))))
        })
    }

    /// Reads a column of days, if every cell is a date in the ISO form.
    fn of_plain_dates<T: Tick>(&self, cells: &StringArray, days: i64) -> Option<ScalarBuffer<T>> {
        let is_days = matches!(self.axis, Axis::Calendar { unit: Unit::Day, .. });
        (is_days
            && self.meaning == Meaning::Calendar
            && self.forms.dates
            && cells.null_count() == 0)
            .then_some(())?;
        let mut ticks = vec![T::default(); cells.len()];
        let bytes = cells.value_data();
        for (tick, ends) in ticks.iter_mut().zip(cells.value_offsets().windows(2)) {
            *tick =
                T::from(i64::from(plain_date(&bytes[ends[0] as usize..ends[1] as usize])?) + days);
        }
        Some(ticks.into())
    }

    #[inline(always)]
    fn of_text(&self, text: &str, days: i64) -> Result<Option<i128>, Refusal> {
        let Spelling { date_order, decimal } = self.spelling;
        if self.meaning == Meaning::Calendar {
            return self.of_moment(parse_time(text, date_order).map_err(Refusal::Misread)?, days);
        }
        match parse_number(text, decimal) {
            Ok(number) => self.of_number(number, days),
            Err(_) if self.meaning == Meaning::CompactDate => {
                Err(Refusal::Misread(Misread::NotTime))
            }
            Err(misread) => Err(Refusal::Misread(misread)),
        }
    }

    #[inline(always)]
    fn of_moment(&self, mut moment: Moment, days: i64) -> Result<Option<i128>, Refusal> {
        if moment.form == Form::Period && !self.takes_periods {
            return Err(Refusal::Period);
        }
        let (Axis::Calendar { unit, zone }, true) = (self.axis, self.forms.has(moment.form)) else {
            return Err(Refusal::Misread(Misread::Misfit));
        };
        if moment.form == Form::Date {
            moment.days += days;
        }
        let nanos = match (unit, zone, moment.form) {
            (Unit::Day, ..) => return Ok(Some(moment.days.into())),
            (_, Some(zone), Form::Date | Form::Period) => zone.day_start(moment.since_epoch()),
            (_, Some(zone), Form::Local) => zone.to_instant(moment.since_epoch(), self.reading),
            _ => moment.since_epoch(),
        };
        Ok(Some(match i64::try_from(nanos) {
            _ if unit == Unit::Nano => nanos,
            Ok(nanos) => (nanos / unit.nanos()).into(),
            Err(_) => nanos / i128::from(unit.nanos()),
        }))
    }

    fn of_number(&self, numeric: Numeric, days: i64) -> Result<Option<i128>, Refusal> {
        let misfit = Refusal::Misread(Misread::Misfit);
        let number = match (numeric, self.axis) {
            (Numeric::Exact(number), Axis::Float) if !number.survives_as_float() => {
                return Err(Refusal::Overflow);
            }
            (_, Axis::Float) => return Ok(Axis::float_tick(numeric.to_f64()).map(i128::from)),
            (Numeric::Exact(number), _) => number,
            (Numeric::Float(_), _) => return Err(Refusal::Overflow),
        };
        let moment = match (self.meaning, self.axis) {
            (_, Axis::Decimal { scale }) if number.decimals() > scale => return Err(misfit),
            (_, Axis::Decimal { scale }) => {
                return number.scaled(scale).map(Some).ok_or(Refusal::Overflow);
            }
            (Meaning::Epoch(Epoch::Unix(unit)), Axis::Calendar { unit: axis, .. }) => {
                let nanos = number.scaled(unit.nanos().ilog10());
                let nanos = nanos.ok_or(Refusal::Misread(Misread::TooFine))?;
                if nanos % i128::from(axis.nanos()) != 0 {
                    return Err(misfit);
                }
                let days =
                    i32::try_from(nanos.div_euclid(DAY.into())).map_err(|_| Refusal::Overflow)?;
                Moment {
                    form: Form::Instant,
                    days: days.into(),
                    nanos: nanos.rem_euclid(DAY.into()) as i64,
                }
            }
            (Meaning::Epoch(_), _) => {
                let serial = Some(number.to_f64())
                    .filter(|serial| serial.abs() < 1e8)
                    .ok_or(Refusal::Overflow)?;
                // A spreadsheet keeps milliseconds.
                let nanos = (serial.rem_euclid(1.0) * 86_400e3).round() as i64 * 1_000_000;
                let form = if number.decimals() == 0 { Form::Date } else { Form::Local };
                Moment { form, days: serial.floor() as i64 + EXCEL_DAY_ZERO, nanos }
            }
            _ => {
                let whole = number.scaled(0);
                let year = || whole.filter(|_| self.takes_periods).and_then(Moment::year);
                whole.and_then(Moment::compact).or_else(year).ok_or(Refusal::NotCompact)?
            }
        };
        self.of_moment(moment, days)
    }
}

/// Calls `tick` for each row that is not null.
#[inline]
fn collect<T: Tick>(
    array: &dyn Array,
    tick: impl Fn(usize) -> Result<Option<i128>, Refusal>,
) -> Result<Ticks<T>, (usize, Refusal)> {
    let stored = array.nulls();
    let rows = array.len();
    let mut ticks = Vec::with_capacity(rows);
    let mut nulls = NullBufferBuilder::new(rows);
    for row in 0..rows {
        let is_null = stored.is_some_and(|stored| stored.is_null(row));
        let tick = if is_null { None } else { tick(row).map_err(|refusal| (row, refusal))? };
        nulls.append(tick.is_some());
        ticks.push(T::try_from(tick.unwrap_or(0)).map_err(|_| (row, Refusal::Overflow))?);
    }
    Ok((ticks.into(), nulls.finish()))
}

/// Reads the rows of any array of numbers. NaN is `None`.
pub(crate) fn numbers(array: &ArrayRef) -> Result<Box<dyn Fn(usize) -> Option<Numeric>>> {
    let of_float = |exact: Option<Number>, float: f64| {
        exact.map(Numeric::Exact).or((!float.is_nan()).then_some(Numeric::Float(float)))
    };
    Ok(match array.data_type() {
        DataType::Float32 => {
            let floats = array.as_primitive::<Float32Type>().values().clone();
            Box::new(move |row| of_float(Number::from_float(floats[row]), floats[row].into()))
        }
        float if float.is_floating() => {
            let floats =
                cast(array, &DataType::Float64)?.as_primitive::<Float64Type>().values().clone();
            Box::new(move |row| of_float(Number::from_float(floats[row]), floats[row]))
        }
        other => {
            let scale = match other {
                DataType::Decimal32(_, scale)
                | DataType::Decimal64(_, scale)
                | DataType::Decimal128(_, scale)
                | DataType::Decimal256(_, scale) => (*scale).min(38),
                _ => 0,
            };
            let exact = arrow::compute::CastOptions { safe: false, ..Default::default() };
            let digits =
                arrow::compute::cast_with_options(array, &DataType::Decimal128(38, scale), &exact);
            let digits = digits.map_err(|_| {
                Error::new(ErrorKind::Limit, "a key or a time has more than 38 digits")
                    .help("store it as text")
            })?;
            let digits = digits.as_primitive::<Decimal128Type>().values().clone();
            Box::new(move |row| Some(Numeric::Exact(Number::new(digits[row], -i32::from(scale)))))
        }
    })
}

impl Refusal {
    fn fault(self, row: usize, text: &str) -> Fault {
        let value = quote(text);
        let (kind, message, help) = match self {
            Self::Misread(misread) => return misread.fault(row, text),
            Self::Overflow => {
                let message =
                    format!("the time {value} is too large to compare exactly with the others");
                let error = Error::new(ErrorKind::Overflow, message)
                    .help("correct the value, or leave it empty");
                return Fault { row, error: error.retryable(thence_error::Retry::NarrowTicks) };
            }
            Self::Period => (
                ErrorKind::Type,
                format!("{value} is a period, not the moment at which something was known"),
                message!(
                    "name a period's column with {}, and a column of days or times here",
                    Setting::Event
                ),
            ),
            Self::NotCompact => (
                ErrorKind::Type,
                format!(
                    "cannot read the number {value} as a date, as the other side or a duration's unit asks"
                ),
                message!(
                    "write dates as 2024-01-31 or 20240131; say what a number counts with \
                 {}; or, if all times are plain numbers, give durations no unit",
                    Setting::Epoch.one_of("s|ms|us|ns|excel")
                ),
            ),
        };
        Fault { row, error: Error::new(kind, message).help(help) }
    }
}
