//! Durations as users write them: `500ms`, `1h30m`, `3mo`, or a bare number.

use std::fmt;
use std::str::FromStr;

use crate::calendar::{DAY, SECOND};
use crate::{Number, SharedDays};

/// The longest span: far above real use, and low enough that no sum of a time and a span overflows.
const MAX_YEARS: i128 = 100_000;

const HOUR: i64 = 3_600 * SECOND;

/// Each unit with its months and nanoseconds.
const UNITS: [(&str, i64, i64); 10] = [
    ("ns", 0, 1),
    ("us", 0, 1_000),
    ("ms", 0, 1_000_000),
    ("s", 0, SECOND),
    ("m", 0, 60 * SECOND),
    ("h", 0, HOUR),
    ("d", 0, DAY),
    ("w", 0, 7 * DAY),
    ("mo", 1, 0),
    ("y", 12, 0),
];

/// A length of time. It is never negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Span {
    /// Calendar months, then a fixed length.
    Calendar { months: i64, nanos: i128 },
    /// A length on an axis of plain numbers.
    Number(Number),
    /// A count of business days, which only a source's delay can be. It keeps the time of day.
    BusinessDays(u16, SharedDays),
}

impl Span {
    /// Whether the span only makes sense among numbers. Zero makes sense anywhere.
    pub fn is_bare(self) -> bool {
        matches!(self, Self::Number(number) if number.digits() != 0)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Number(number) => number.fmt(f),
            Self::BusinessDays(count, _) => write!(f, "{count}bd"),
            Self::Calendar { months, nanos: 0 } => write!(f, "{months}mo"),
            Self::Calendar { months, nanos } => {
                let divides =
                    |(_, _, length): &&(_, _, i64)| *length > 0 && nanos % i128::from(*length) == 0;
                let (name, _, length) = UNITS.iter().rfind(divides).expect("a nanosecond does");
                if months > 0 {
                    write!(f, "{months}mo")?;
                }
                write!(f, "{}{name}", nanos / i128::from(*length))
            }
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SpanError {
    #[error("write a duration as 500ms, 30s, 30m, 2h, 1d, 1w, 3mo, 1y, or a bare number")]
    Spelling,
    #[error("a duration cannot be negative")]
    Negative,
    #[error("use whole months and years, and nothing finer than a nanosecond")]
    Fraction,
    #[error("a duration can be at most {MAX_YEARS} years")]
    TooLong,
}

impl FromStr for Span {
    type Err = SpanError;

    fn from_str(text: &str) -> Result<Self, SpanError> {
        let mut rest = text.trim();
        if rest.starts_with('-') {
            return Err(SpanError::Negative);
        }
        if let Some(number) = Number::parse(rest) {
            return Ok(Self::Number(number));
        }
        let mut months = 0;
        let mut nanos = 0;
        loop {
            let (count, tail) = split(rest, |c| c.is_ascii_digit() || c == '.');
            let (unit, tail) = split(tail, char::is_alphabetic);
            let count = Number::parse(count).ok_or(SpanError::Spelling)?;
            let (_, unit_months, unit_nanos) =
                UNITS.iter().find(|(name, ..)| *name == unit).ok_or(SpanError::Spelling)?;
            months += multiply(count, *unit_months, MAX_YEARS * 12)?;
            nanos += multiply(count, *unit_nanos, MAX_YEARS * 366 * i128::from(DAY))?;
            if tail.is_empty() {
                return Ok(Self::Calendar { months: months as i64, nanos });
            }
            rest = tail;
        }
    }
}

fn split(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    let (head, tail) = text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()));
    (head, tail.trim_start())
}

fn multiply(count: Number, unit: i64, limit: i128) -> Result<i128, SpanError> {
    let digits = count.digits().checked_mul(unit.into()).ok_or(SpanError::TooLong)?;
    let product = Number::new(digits, count.exponent());
    if product.decimals() > 0 {
        return Err(SpanError::Fraction);
    }
    product.scaled(0).filter(|&product| product <= limit).ok_or(SpanError::TooLong)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_units_and_sums() {
        let span = |months, nanos: i64| Ok(Span::Calendar { months, nanos: nanos.into() });
        assert_eq!("500ms".parse(), span(0, 500_000_000));
        assert_eq!("1h30m".parse(), span(0, 5_400 * SECOND));
        assert_eq!("1.5h".parse(), span(0, 5_400 * SECOND));
        assert_eq!("1y 3mo 1d".parse(), span(15, DAY));
        assert_eq!("2.5".parse(), Ok(Span::Number(Number::new(25, -1))));
    }

    #[test]
    fn refuses_the_rest() {
        assert_eq!("-1d".parse::<Span>(), Err(SpanError::Negative));
        assert_eq!("1.5mo".parse::<Span>(), Err(SpanError::Fraction));
        assert_eq!("99999999999y".parse::<Span>(), Err(SpanError::TooLong));
        // A capital M is months to some tools and minutes to others.
        for text in ["", "d", "3M", "1d2", "1 fortnight"] {
            assert_eq!(text.parse::<Span>(), Err(SpanError::Spelling), "{text}");
        }
    }
}
