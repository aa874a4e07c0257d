//! Type inference for text: counts what a column's cells could be read as.
//!
//! Profiles of separate parts add up to the profile of the whole, so workers make them in parallel
//! and the type does not depend on where the file was cut.

use arrow::datatypes::{DataType, TimeUnit};

use super::number::{is_whole, plain, short_integer, value};
use super::spoiled::is_spoiled;
use super::time::{Clues, parse_with_clues};
use super::{DateOrder, Decimal, Form, Misread, Moment, Numeric, parse_bool, present, trim};

/// The broad type that all of a column's cells share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// No cell has a value, so any type fits.
    Empty,
    Bool,
    Number,
    Time,
    Text,
}

/// A summary of the cells that are numbers under one decimal mark.
#[derive(Clone, Copy, Debug, Default)]
pub struct Numbers {
    pub count: u64,
    /// How many of the numbers also spell a date, such as 20240131.
    pub compact_dates: u64,
    /// The most digits after the mark, not counting trailing zeros.
    pub decimals: u32,
    /// Whether any number is infinite, or too long or too large for exact arithmetic.
    pub unbounded: bool,
    pub beyond_i64: bool,
    beyond_u64: bool,
    /// Whether any number is written with decimals or an exponent.
    fractional: bool,
    /// Whether a float would change the digits of any whole number.
    beyond_float: bool,
}

impl Numbers {
    fn of_whole(whole: i128) -> Self {
        Self {
            count: 1,
            compact_dates: Moment::compact(whole).is_some().into(),
            beyond_i64: i64::try_from(whole).is_err(),
            beyond_u64: u64::try_from(whole).is_err(),
            beyond_float: whole.unsigned_abs() >> 53 != 0 && whole as f64 as i128 != whole,
            ..Self::default()
        }
    }

    fn of(text: &str, decimal: Decimal) -> Option<Self> {
        let plain = plain(text, decimal)?;
        let fractional = !is_whole(&plain);
        let inexact = Self { count: 1, fractional, unbounded: true, ..Self::default() };
        let Numeric::Exact(number) = value(&plain)? else { return Some(inexact) };
        Some(match number.scaled(0) {
            Some(whole) => {
                let numbers = Self::of_whole(whole);
                Self { fractional, beyond_float: numbers.beyond_float && !fractional, ..numbers }
            }
            None if number.exponent() > 0 => inexact,
            None => Self { decimals: number.decimals(), unbounded: false, ..inexact },
        })
    }

    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.compact_dates += other.compact_dates;
        self.decimals = self.decimals.max(other.decimals);
        self.unbounded |= other.unbounded;
        self.beyond_i64 |= other.beyond_i64;
        self.beyond_u64 |= other.beyond_u64;
        self.fractional |= other.fractional;
        self.beyond_float |= other.beyond_float;
    }

    /// The type that keeps every whole number's digits, which may only be text.
    pub fn data_type(&self) -> DataType {
        match self {
            Self { fractional: true, beyond_float: false, .. } => DataType::Float64,
            Self { fractional: false, beyond_i64: false, .. } => DataType::Int64,
            Self { fractional: false, beyond_u64: false, .. } => DataType::UInt64,
            _ => DataType::Utf8,
        }
    }
}

/// A summary of the cells that are times, apart from those that are also numbers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    pub periods: u64,
    pub dates: u64,
    pub locals: u64,
    pub instants: u64,
    /// Whether any date could be read with day and month either way round.
    pub ambiguous: bool,
    pub short_years: bool,
    day_first: u64,
    month_first: u64,
    dotted: bool,
    /// Whether any time needs nanoseconds.
    fine: bool,
    /// Whether any time lies outside the range of 64-bit nanoseconds.
    far: bool,
}

impl Times {
    fn of(text: &str) -> Option<Self> {
        let mut clues = Clues::default();
        let first_try = parse_with_clues(text, None, &mut clues);
        let ambiguous = matches!(first_try, Err(Misread::AmbiguousDate(..)));
        let moment = match first_try {
            Err(Misread::AmbiguousDate(..)) => {
                parse_with_clues(text, Some(DateOrder::Dmy), &mut clues).ok()?
            }
            Err(Misread::NoSuchDay) => {
                parse_with_clues(text, Some(DateOrder::Ymd), &mut clues).ok()?
            }
            result => result.ok()?,
        };
        Some(Self {
            periods: (moment.form == Form::Period).into(),
            dates: (moment.form == Form::Date).into(),
            locals: (moment.form == Form::Local).into(),
            instants: (moment.form == Form::Instant).into(),
            ambiguous,
            short_years: clues.short_year,
            day_first: (clues.order == Some(DateOrder::Dmy)).into(),
            month_first: (clues.order == Some(DateOrder::Mdy)).into(),
            dotted: clues.dotted,
            fine: moment.nanos % 1_000 != 0,
            far: i64::try_from(moment.since_epoch()).is_err(),
        })
    }

    fn add(&mut self, other: Self) {
        self.periods += other.periods;
        self.dates += other.dates;
        self.locals += other.locals;
        self.instants += other.instants;
        self.ambiguous |= other.ambiguous;
        self.short_years |= other.short_years;
        self.day_first += other.day_first;
        self.month_first += other.month_first;
        self.dotted |= other.dotted;
        self.fine |= other.fine;
        self.far |= other.far;
    }

    pub fn count(&self) -> u64 {
        self.periods + self.dates + self.locals + self.instants
    }

    /// The date order that most of the unambiguous cells have. Cells in the other order then fail
    /// to read.
    pub(crate) fn shown_order(&self) -> Option<DateOrder> {
        if self.month_first > self.day_first {
            return Some(DateOrder::Mdy);
        }
        (self.day_first > 0).then_some(DateOrder::Dmy)
    }

    /// The order that the cells show, else the one that their dots imply.
    pub(crate) fn order(&self) -> Option<DateOrder> {
        self.shown_order().or(self.dotted.then_some(DateOrder::Dmy))
    }

    /// Whether days and months cannot be told apart, even with this order.
    pub(crate) fn is_ambiguous(&self, order: Option<DateOrder>) -> bool {
        (self.ambiguous && order.is_none()) || (self.day_first > 0 && self.month_first > 0)
    }

    /// The type that holds all these times unchanged, which may only be text.
    pub fn data_type(&self) -> DataType {
        let zoneless = self.dates + self.locals;
        let unit = if self.fine { TimeUnit::Nanosecond } else { TimeUnit::Microsecond };
        if self.periods > 0 || (self.fine && self.far) || (self.instants > 0 && zoneless > 0) {
            DataType::Utf8
        } else if self.instants > 0 {
            DataType::Timestamp(unit, Some("UTC".into()))
        } else if self.locals > 0 {
            DataType::Timestamp(unit, None)
        } else {
            DataType::Date32
        }
    }
}

/// Counts of what a column's cells could be read as, from which its type follows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Profile {
    /// Cells that are neither empty nor a word for a missing value.
    pub values: u64,
    /// Cells such as `NA`, and empty text that its format keeps apart from a null.
    pub missing_words: u64,
    /// Values such as `#DIV/0!` and `$12`.
    pub(crate) spoiled: u64,
    pub bools: u64,
    pub times: Times,
    point: Numbers,
    comma: Numbers,
    /// Whether any number has a comma in it.
    pub(crate) has_commas: bool,
}

impl Profile {
    pub fn observe(&mut self, cell: &str) {
        let Some(text) = present(cell) else {
            self.missing_words += u64::from(cell.is_empty() || !trim(cell).is_empty());
            return;
        };
        self.values += 1;
        if let Some(integer) = short_integer(text) {
            let numbers = Numbers::of_whole(integer.into());
            self.point.add(numbers);
            self.comma.add(numbers);
            return;
        }
        // Trying a time as a number first would take longer than reading it.
        let may_be_number = super::time::iso_date(text.as_bytes()).is_none();
        let [point, comma] = [Decimal::Point, Decimal::Comma]
            .map(|mark| may_be_number.then(|| Numbers::of(text, mark))?);
        if point.is_some() || comma.is_some() {
            self.point.add(point.unwrap_or_default());
            self.comma.add(comma.unwrap_or_default());
            self.has_commas |= text.contains(',');
        } else if !text.bytes().any(|byte| byte.is_ascii_digit()) {
            self.bools += u64::from(parse_bool(text).is_ok());
            self.spoiled += u64::from(!text.starts_with(char::is_alphabetic) && is_spoiled(text));
        } else if let Some(times) = Times::of(text) {
            self.times.add(times);
        } else {
            self.spoiled += u64::from(is_spoiled(text));
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.values += other.values;
        self.missing_words += other.missing_words;
        self.spoiled += other.spoiled;
        self.bools += other.bools;
        self.times.add(other.times);
        self.point.add(other.point);
        self.comma.add(other.comma);
        self.has_commas |= other.has_commas;
    }

    pub fn numbers(&self, decimal: Option<Decimal>) -> &Numbers {
        if decimal == Some(Decimal::Comma) { &self.comma } else { &self.point }
    }

    /// The mark under which more cells are numbers.
    pub(crate) fn decimal(&self) -> Option<Decimal> {
        match self.point.count.cmp(&self.comma.count) {
            std::cmp::Ordering::Less => Some(Decimal::Comma),
            std::cmp::Ordering::Equal => None,
            std::cmp::Ordering::Greater => Some(Decimal::Point),
        }
    }

    /// The kind of the column, ignoring spoiled cells if all the others are numbers or times.
    pub(crate) fn intended_kind(&self, decimal: Option<Decimal>) -> Kind {
        match (Self { values: self.values - self.spoiled, ..*self }).kind(decimal) {
            kind @ (Kind::Number | Kind::Time) => kind,
            _ => self.kind(decimal),
        }
    }

    /// The kind that fits every cell.
    pub fn kind(&self, decimal: Option<Decimal>) -> Kind {
        let numbers = self.numbers(decimal);
        match self.values {
            0 => Kind::Empty,
            all if all == numbers.count => Kind::Number,
            all if all == self.times.count() + numbers.compact_dates => Kind::Time,
            all if all == self.bools => Kind::Bool,
            _ => Kind::Text,
        }
    }
}
