//! The one parser for dates and times in text.
//!
//! A cell is a date, then perhaps a clock time, then perhaps an offset. The date is read as up to
//! three fields, numbers or a month's name, and their lengths say which is which. Only `3/4/2024`
//! and its kin need to be told the order.

use thence_kernels::calendar::{DAY, Date, SECOND};

use super::Misread;

pub(super) const MONTH_NAMES: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

/// The months in German, French, Spanish, Italian, Portuguese and Dutch, where English won't do.
const OTHER_MONTH_NAMES: [&str; 12] = [
    "januar janvier enero gennaio janeiro januari jänner",
    "februar février fevrier febrero febbraio fevereiro februari",
    "märz mrz mars marzo março maart mrt",
    "avril abril aprile",
    "mai mayo maggio maio mei",
    "juni juin junio giugno junho",
    "juli juillet julio luglio julho",
    "août aout agosto augustus",
    "septembre septiembre settembre setembro",
    "oktober octobre octubre ottobre outubro",
    "novembre noviembre novembro",
    "dezember décembre decembre diciembre dicembre dezembro",
];

const WEEKDAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    strum::EnumIter,
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum DateOrder {
    Dmy,
    Mdy,
    /// Only `24/01/31` needs this. A year of four digits is found wherever it stands.
    Ymd,
}

/// How precisely a cell gives a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A quarter or a month, which stands for its last day.
    Period,
    Date,
    /// A date and a clock time, in no stated zone.
    Local,
    /// A date, a clock time and an offset.
    Instant,
}

/// A parsed date or time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    pub form: Form,
    /// Days from 1970-01-01.
    pub days: i64,
    /// Nanoseconds from that day's midnight. Any UTC offset has been subtracted, so the time may
    /// lie outside the day.
    pub nanos: i64,
}

impl Moment {
    pub fn date(days: i64) -> Self {
        Self { form: Form::Date, days, nanos: 0 }
    }

    /// The period that a number of four digits names.
    pub fn year(year: i128) -> Option<Self> {
        let end = Date::month_end(
            i64::try_from(year).ok().filter(|year| (1000..=9999).contains(year))?,
            12,
        )?;
        Some(Self { form: Form::Period, days: end.days(), nanos: 0 })
    }

    /// The date that a number such as 20240131 spells.
    pub fn compact(number: i128) -> Option<Self> {
        let number =
            u32::try_from(number).ok().filter(|n| (10_000_000..100_000_000).contains(n))?;
        let date = Date::new((number / 10_000).into(), number / 100 % 100, number % 100)?;
        Some(Self::date(date.days()))
    }

    /// Nanoseconds from 1970.
    #[inline]
    pub fn since_epoch(self) -> i128 {
        i128::from(self.days) * i128::from(DAY) + i128::from(self.nanos)
    }
}

/// What a cell shows of its column's conventions.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Clues {
    /// The only order in which the cell is a date, if just one fits.
    pub order: Option<DateOrder>,
    /// Whether the cell is written like `3.4.2024`, which no country reads month first.
    pub dotted: bool,
    pub short_year: bool,
}

/// Parses a trimmed cell as a date or a time.
#[inline(always)]
pub fn parse_time(text: &str, order: Option<DateOrder>) -> Result<Moment, Misread> {
    parse_with_clues(text, order, &mut Clues::default())
}

#[inline(always)]
pub(super) fn parse_with_clues(
    text: &str,
    order: Option<DateOrder>,
    clues: &mut Clues,
) -> Result<Moment, Misread> {
    match iso_date(text.as_bytes()) {
        Some(date) if text.len() == 10 => Ok(Moment::date(date.days())),
        Some(date) if matches!(text.as_bytes()[10], b'T' | b' ') => {
            iso_clock(&text.as_bytes()[11..], date)
                .map_or_else(|| TimeScanner(&text[10..]).clock(date), Ok)
        }
        _ => TimeScanner(text).moment(order, clues),
    }
}

#[inline(always)]
pub(super) fn iso_date(bytes: &[u8]) -> Option<Date> {
    let &[a, b, c, d, b'-', e, f, b'-', g, h] = bytes.first_chunk()? else { return None };
    let [century, _, year, _, month, _, day, _] = digit_pairs([a, b, c, d, e, f, g, h])?;
    Date::new(i64::from(century) * 100 + i64::from(year), month.into(), day.into())
}

/// Reads a cell that is just an ISO date as days from 1970.
#[inline(always)]
pub fn plain_date(cell: &[u8]) -> Option<i32> {
    /// Each month's length, and the days from 1 March up to it.
    const MONTHS: [(u8, u16); 12] = [
        (31, 306),
        (28, 337),
        (31, 0),
        (30, 31),
        (31, 61),
        (30, 92),
        (31, 122),
        (31, 153),
        (30, 184),
        (31, 214),
        (30, 245),
        (31, 275),
    ];
    /// The days from 1 March of the year -400 to 1970.
    const EPOCH: i32 = 865_565;
    let &[a, b, c, d, b'-', e, f, b'-', g, h] = cell else { return None };
    let [century, _, year, _, month, _, day, _] = digit_pairs([a, b, c, d, e, f, g, h])?;
    let &(length, before) = MONTHS.get(usize::from(month).wrapping_sub(1))?;
    let year = 400 + u32::from(century) * 100 + u32::from(year) - u32::from(month <= 2);
    let days = year * 1_461 / 4 - year / 100 + year / 400 + u32::from(before) + u32::from(day);
    // Only a leap day needs its year looked at.
    (day.wrapping_sub(1) < length || iso_date(cell).is_some()).then_some(days as i32 - 1 - EPOCH)
}

/// Reads the commonest clock time: `09:30:00`, then perhaps a fraction, then perhaps `Z`.
#[inline(always)]
fn iso_clock(bytes: &[u8], date: Date) -> Option<Moment> {
    let (&[a, b, b':', c, d, b':', e, f], rest) = bytes.split_first_chunk()? else { return None };
    let [hour, _, minute, _, second, ..] =
        digit_pairs([a, b, c, d, e, f, b'0', b'0'])?.map(i64::from);
    let (form, rest) = match rest {
        [rest @ .., b'Z'] => (Form::Instant, rest),
        _ => (Form::Local, rest),
    };
    let fraction = match rest {
        [] => 0,
        [b'.', digits @ ..] if (1..=9).contains(&digits.len()) => {
            const SCALES: [i64; 9] =
                [100_000_000, 10_000_000, 1_000_000, 100_000, 10_000, 1_000, 100, 10, 1];
            let value = digits.iter().try_fold(0, |value, byte| {
                byte.is_ascii_digit().then(|| value * 10 + i64::from(byte - b'0'))
            });
            value? * SCALES[digits.len() - 1]
        }
        _ => return None,
    };
    let nanos = ((hour * 60 + minute) * 60 + second) * SECOND + fraction;
    (hour < 24 && minute < 60 && second < 60).then(|| Moment { form, days: date.days(), nanos })
}

/// Returns the value of each pair of digits, at the index of its first. `None` unless all are digits.
#[inline(always)]
fn digit_pairs(bytes: [u8; 8]) -> Option<[u8; 8]> {
    // Checks all eight bytes at once: a byte is a digit if it is below ten without the bits of '0'.
    const EACH: u64 = u64::MAX / 0xff;
    let digits = u64::from_le_bytes(bytes) ^ (EACH * 0x30);
    ((digits | digits.wrapping_add(EACH * 6)) & (EACH * 0xf0) == 0)
        .then(|| (digits * 10 + (digits >> 8)).to_le_bytes())
}

#[derive(Clone, Copy)]
enum DateField {
    /// A value and how many digits spelled it.
    Digits(u32, usize),
    Month(u32),
    Quarter(u32),
}

struct ClockFields {
    hour: u32,
    minute: u32,
    second: Option<u32>,
}

#[derive(Clone, Copy)]
struct TimeScanner<'a>(&'a str);

impl<'a> TimeScanner<'a> {
    fn moment(mut self, order: Option<DateOrder>, clues: &mut Clues) -> Result<Moment, Misread> {
        use DateField::{Digits, Month, Quarter};

        self.skip_weekday();
        let first = self.field().ok_or(Misread::NotTime)?;
        if let Digits(number, 8) = first {
            return self.clock(date((number / 10_000).into(), number / 100 % 100, number % 100)?);
        }
        let mark = self.gap();
        let second = self.field().ok_or(Misread::NotTime)?;
        if self.0.is_empty() {
            let (year, month) = match (first, second) {
                (Digits(year, 4), Quarter(q)) | (Quarter(q), Digits(year, 4)) => (year, q * 3),
                (Digits(year, 4), Month(month)) | (Month(month), Digits(year, 4)) => (year, month),
                (Digits(year, 4), Digits(month, 2)) if mark == "-" => (year, month),
                _ => return Err(Misread::NotTime),
            };
            let end = Date::month_end(year.into(), month).ok_or(Misread::NotTime)?;
            return Ok(Moment { form: Form::Period, days: end.days(), nanos: 0 });
        }
        let second_mark = self.gap();
        let third = self.field().ok_or(Misread::NotTime)?;
        let numeric = matches!((mark, second_mark), ("-", "-") | ("/", "/") | (".", "."))
            || matches!((mark, second_mark), ("年", "月") | ("년", "월"));
        let mut year = |year: u32, digits: usize| {
            clues.short_year = digits == 2;
            // Two digits are read as POSIX reads them.
            i64::from(year)
                + if digits == 4 {
                    0
                } else if year >= 69 {
                    1_900
                } else {
                    2_000
                }
        };
        let date = match (first, second, third) {
            (Digits(y, 4), Digits(m, 1 | 2), Digits(d, 1 | 2)) if numeric => date(y.into(), m, d),
            (Digits(y, 4), Month(m), Digits(d, 1 | 2)) => date(y.into(), m, d),
            (Digits(y, 2), Digits(m, 1 | 2) | Month(m), Digits(d, 1 | 2))
                if numeric && order == Some(DateOrder::Ymd) =>
            {
                date(year(y, 2), m, d)
            }
            (Digits(d, 1 | 2), Month(m), Digits(y, n @ (2 | 4)))
            | (Month(m), Digits(d, 1 | 2), Digits(y, n @ (2 | 4))) => date(year(y, n), m, d),
            // `1.2.10` is a version number, while `01.02.10` is a date.
            (Digits(a, i @ (1 | 2)), Digits(b, j @ (1 | 2)), Digits(y, n @ (2 | 4)))
                if numeric && (mark != "." || n == 4 || i + j == 4) =>
            {
                let year = year(y, n);
                clues.dotted = mark == ".";
                day_and_month(year, a, b, order, clues)
            }
            _ => Err(Misread::NotTime),
        };
        if !self.0.starts_with(".0") {
            self.eat(&["日", "일", "."]);
        }
        // A bad clock time is reported before any error in the date.
        self.clock(date.unwrap_or(Date { year: 1970, month: 1, day: 1 })).and_then(|moment| {
            date?;
            Ok(moment)
        })
    }

    fn skip_weekday(&mut self) {
        let mut ahead = *self;
        let word = ahead.take(char::is_alphabetic);
        if WEEKDAYS.iter().any(|name| abbreviates(word, name)) {
            ahead.gap();
            *self = ahead;
        }
    }

    fn field(&mut self) -> Option<DateField> {
        let digits = self.take(|c| c.is_ascii_digit());
        if !digits.is_empty() {
            self.eat(&["st", "nd", "rd", "th"]);
            return Some(DateField::Digits(digits.parse().ok()?, digits.len()));
        }
        match self.take(char::is_alphabetic) {
            "Q" | "q" => self.number(1, 1).filter(|q| (1..=4).contains(q)).map(DateField::Quarter),
            // A half year, which SDMX calls a semester, ends when a quarter does.
            "H" | "h" | "S" => self
                .number(1, 1)
                .filter(|half| (1..=2).contains(half))
                .map(|half| DateField::Quarter(2 * half)),
            "M" | "m" => self.number(1, 2).map(DateField::Month),
            word => month(word).map(DateField::Month),
        }
    }

    /// Consumes the separator between two fields, and returns it without its spaces.
    fn gap(&mut self) -> &'a str {
        self.take(char::is_whitespace);
        let before = self.0;
        self.eat(&["-", "/", ".", ",", ":", "年", "月", "년", "월"]);
        let mark = &before[..before.len() - self.0.len()];
        self.take(char::is_whitespace);
        mark
    }

    /// Reads all that follows the date.
    fn clock(mut self, date: Date) -> Result<Moment, Misread> {
        if self.0.is_empty() {
            return Ok(Moment::date(date.days()));
        }
        let follows_t = self.eat(&["T", "t"]);
        if !follows_t && self.gap().is_empty() && self.0.is_empty() {
            return Err(Misread::NotTime);
        }
        let ClockFields { hour, minute, second } =
            self.hour_minute_second(follows_t).ok_or(Misread::NotTime)?;
        let fraction = match second {
            Some(_) if self.eat(&[".", ","]) => self.fraction()?,
            _ => 0,
        };
        self.take(char::is_whitespace);
        let hour = match hour {
            1..=12 if self.eat(&["AM", "am", "a.m."]) => hour % 12,
            1..=12 if self.eat(&["PM", "pm", "p.m."]) => hour % 12 + 12,
            _ => hour,
        };
        let within_minute = match i64::from(second.unwrap_or(0)) {
            // A leap second stays in its minute, and so in its day.
            60 => 60 * SECOND - 1,
            second @ ..60 => second * SECOND + fraction,
            _ => return Err(Misread::NotTime),
        };
        let nanos = i64::from(hour * 60 + minute) * 60 * SECOND + within_minute;
        if minute > 59 || nanos > DAY {
            return Err(Misread::NotTime);
        }
        self.take(char::is_whitespace);
        if self.0.is_empty() {
            return Ok(Moment { form: Form::Local, days: date.days(), nanos });
        }
        let offset = self.offset().ok_or(Misread::NotTime)?;
        Ok(Moment { form: Form::Instant, days: date.days(), nanos: nanos - offset * SECOND })
    }

    fn hour_minute_second(&mut self, follows_t: bool) -> Option<ClockFields> {
        let digits = self.take(|c| c.is_ascii_digit());
        let number: u32 = digits.parse().ok()?;
        match digits.len() {
            1 | 2 if self.eat(&[":"]) => {
                let minute = self.number(2, 2)?;
                let second = if self.eat(&[":"]) { Some(self.number(2, 2)?) } else { None };
                Some(ClockFields { hour: number, minute, second })
            }
            // Without the T, `20240131-0001` is more likely an order's number.
            4 if follows_t => {
                Some(ClockFields { hour: number / 100, minute: number % 100, second: None })
            }
            6 if follows_t => Some(ClockFields {
                hour: number / 10_000,
                minute: number / 100 % 100,
                second: Some(number % 100),
            }),
            _ => None,
        }
    }

    fn fraction(&mut self) -> Result<i64, Misread> {
        let digits = self.take(|c| c.is_ascii_digit());
        let (kept, rest) = digits.split_at(digits.len().min(9));
        if rest.bytes().any(|digit| digit != b'0') {
            return Err(Misread::TooFine);
        }
        let value: i64 = kept.parse().map_err(|_| Misread::NotTime)?;
        Ok(value * 10i64.pow(9 - kept.len() as u32))
    }

    /// Parses an offset, as seconds east of UTC. Names such as `CST` are refused, since they mean
    /// different offsets in different places.
    fn offset(&mut self) -> Option<i64> {
        let named = self.eat(&["Z", "z", "UTC", "GMT"]);
        let mut seconds = 0;
        if let Some(sign) = [("+", 1), ("-", -1)].iter().find(|(mark, _)| self.eat(&[mark])) {
            let digits = self.take(|c| c.is_ascii_digit());
            let number: u32 = digits.parse().ok()?;
            let mut part = || if self.eat(&[":"]) { self.number(2, 2) } else { Some(0) };
            let (hours, minutes) = match digits.len() {
                1 | 2 => (number, part()?),
                4 => (number / 100, number % 100),
                _ => return None,
            };
            seconds = sign.1 * i64::from(hours * 3_600 + minutes * 60 + part()?);
            if hours > 23 || minutes > 59 {
                return None;
            }
        } else if !named {
            return None;
        }
        // The offset settles the instant, so a zone's name after it adds nothing.
        let bracketed = self.0.starts_with('[') && self.0.ends_with(']');
        (self.0.is_empty() || bracketed || self.0 == " UTC").then_some(seconds)
    }

    fn number(&mut self, fewest: usize, most: usize) -> Option<u32> {
        let digits = self.take(|c| c.is_ascii_digit());
        (fewest..=most).contains(&digits.len()).then(|| digits.parse().ok())?
    }

    #[inline]
    fn take(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.0.split_at(self.0.find(|c| !belongs(c)).unwrap_or(self.0.len()));
        self.0 = rest;
        taken
    }

    #[inline]
    fn eat(&mut self, choices: &[&str]) -> bool {
        let rest = choices.iter().find_map(|choice| self.0.strip_prefix(choice));
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }
}

fn date(year: i64, month: u32, day: u32) -> Result<Date, Misread> {
    Date::new(year, month, day).ok_or(Misread::NoSuchDay)
}

fn day_and_month(
    year: i64,
    first: u32,
    second: u32,
    order: Option<DateOrder>,
    clues: &mut Clues,
) -> Result<Date, Misread> {
    let dmy = Date::new(year, second, first);
    let mdy = Date::new(year, first, second);
    clues.order = match (dmy, mdy) {
        (None, None) => return Err(Misread::NoSuchDay),
        (Some(_), None) => Some(DateOrder::Dmy),
        (None, Some(_)) => Some(DateOrder::Mdy),
        (Some(_), Some(_)) => None,
    };
    match order.filter(|&order| order != DateOrder::Ymd).or(clues.order) {
        Some(DateOrder::Mdy) => mdy.ok_or(Misread::OtherOrder),
        Some(_) => dmy.ok_or(Misread::OtherOrder),
        None => (dmy.filter(|_| clues.dotted || dmy == mdy))
            .ok_or(Misread::AmbiguousDate(first as u8, second as u8)),
    }
}

fn abbreviates(word: &str, name: &str) -> bool {
    word.len() >= 3 && name.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word))
}

/// The month that a name or its first letters stand for, if they fit just one.
fn month(word: &str) -> Option<u32> {
    if let Some(index) = MONTH_NAMES.iter().position(|name| abbreviates(word, name)) {
        return Some(index as u32 + 1);
    }
    if word.len() > 10 {
        return None;
    }
    let word = word.to_lowercase();
    let fits = |names: &str| names.split(' ').any(|name| abbreviates(&word, name));
    let mut months = (1..).zip(OTHER_MONTH_NAMES).filter(|(_, names)| fits(names));
    months.next().filter(|_| months.next().is_none()).map(|(month, _)| month)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quick_ways_agree_with_the_scanner() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let [month, day, hour, minute, second] =
                [14, 33, 26, 62, 62].map(|end| random.u8(..end));
            let date = format!("{:04}-{month:02}-{day:02}", random.u16(..10_000));
            let scanned = |text| TimeScanner(text).moment(None, &mut Clues::default()).ok();
            let days = scanned(&date).map(|moment| moment.days as i32);
            assert_eq!(plain_date(date.as_bytes()), days, "{date}");
            let fraction = &".1230567890"[..random.usize(..=11)];
            let zone = ["", "Z", "+01:00"][random.usize(..3)];
            let time = format!("{date}T{hour:02}:{minute:02}:{second:02}{fraction}{zone}");
            assert_eq!(parse_time(&time, None).ok(), scanned(&time), "{time}");
        }
    }
}
