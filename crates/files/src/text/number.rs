//! Parses numbers as people write them: `1234.5`, `1,234.5`, `1.234,5`, `1 234,5`, `(12)`, `1e3`.
//!
//! Digits with a leading zero, such as `007`, are a code and not a number.

use std::borrow::Cow;
use std::ops::Range;

use thence_kernels::Number;

use super::Misread;

/// The mark before the decimals. The other one may set off thousands.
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
pub enum Decimal {
    Point,
    Comma,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Numeric {
    Exact(Number),
    /// An infinity, or a fraction with more digits than a [`Number`] holds.
    Float(f64),
}

impl Numeric {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Exact(number) => number.to_f64(),
            Self::Float(float) => float,
        }
    }
}

/// Parses a trimmed cell as a number. With no `decimal` mark given, a cell whose value depends on
/// the mark is an error.
pub fn parse_number(text: &str, decimal: Option<Decimal>) -> Result<Numeric, Misread> {
    let read = |decimal| value(&plain(text, decimal)?);
    match decimal {
        Some(decimal) => read(decimal).ok_or(Misread::NotNumber),
        None => match (read(Decimal::Point), read(Decimal::Comma)) {
            (Some(point), Some(comma)) if point != comma => Err(Misread::AmbiguousNumber),
            (point, comma) => point.or(comma).ok_or(Misread::NotNumber),
        },
    }
}

/// Reads a trimmed cell whose value is whole, however it is spelled.
#[inline]
pub fn parse_integer(text: &str, decimal: Option<Decimal>) -> Result<i128, Misread> {
    if let Some(integer) = short_integer(text) {
        return Ok(integer.into());
    }
    match parse_number(text, decimal)? {
        Numeric::Exact(number) => number.scaled(0).ok_or(Misread::Misfit),
        Numeric::Float(_) => Err(Misread::Misfit),
    }
}

/// Parses a plain integer of up to 18 digits: the commonest spelling, which no convention changes.
#[inline]
pub(super) fn short_integer(text: &str) -> Option<i64> {
    let digits = text.strip_prefix('-').unwrap_or(text).as_bytes();
    if !(1..=18).contains(&digits.len()) || (digits[0] == b'0' && digits.len() > 1) {
        return None;
    }
    let value = digits.iter().try_fold(0, |value, byte| {
        byte.is_ascii_digit().then(|| value * 10 + i64::from(byte - b'0'))
    })?;
    Some(if digits.len() < text.len() { -value } else { value })
}

/// Returns the digits of a cell such as `-12.50`, and how many are decimals. `None` past 15 digits,
/// and for any other spelling. Within that limit, one division of two exact floats gives the
/// nearest float.
#[inline(always)]
fn short_decimal(cell: &[u8], mark: u8) -> Option<(i64, usize)> {
    let unsigned = cell.strip_prefix(b"-").unwrap_or(cell);
    if unsigned.len() > 15 || matches!(unsigned, [] | [b'0', b'0'..=b'9', ..]) {
        return None;
    }
    let mut digits = 0;
    let mut decimals = 0;
    for (index, &byte) in unsigned.iter().enumerate() {
        match byte.wrapping_sub(b'0') {
            digit @ 0..=9 => digits = digits * 10 + i64::from(digit),
            _ if byte == mark && decimals == 0 && index + 1 < unsigned.len() => {
                decimals = unsigned.len() - index - 1
            }
            _ => return None,
        }
    }
    // Only the slow path keeps the sign of a zero.
    if unsigned.len() < cell.len() {
        (digits != 0).then_some((-digits, decimals))
    } else {
        Some((digits, decimals))
    }
}

/// As [`short_decimal`], for the cell at `span`. One of up to eight bytes is read as a word, with no
/// branch that depends on its length.
#[inline(always)]
pub(super) fn decimal_at(bytes: &[u8], span: Range<usize>, mark: u8) -> Option<(i64, usize)> {
    const EACH: u64 = u64::MAX / 0xff;
    let cell = &bytes[span.clone()];
    let is_negative = cell.first() == Some(&b'-');
    let length = cell.len() - usize::from(is_negative);
    let (Some(&word), 1..=8) = (bytes[..span.end].last_chunk(), length) else {
        return short_decimal(cell, mark);
    };
    let spare = 64 - 8 * length;
    let values = (u64::from_le_bytes(word) ^ (EACH * 0x30)) >> spare;
    let is_code = (length > 1) & (values as u8 == 0) & ((values >> 8) as u8 <= 9);
    let non_digits = |values: u64| (values | values.wrapping_add(EACH * 6)) & (EACH * 0xf0);
    let mut values = values << spare;
    let mut decimals = 0;
    if non_digits(values) != 0 {
        let before = non_digits(values).trailing_zeros() & !7;
        decimals = 7 - before as usize / 8;
        let is_mark = (values >> before) as u8 == mark ^ b'0';
        values = (values & ((1 << before) - 1)) << 8 | values & !0xff << before;
        if !is_mark | (decimals == 0) | (non_digits(values) != 0) {
            return None;
        }
    }
    // Each step joins neighbouring groups of digits.
    let twos = (values * 10 + (values >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (twos * 100 + (twos >> 16)) & 0x0000_ffff_0000_ffff;
    let digits = i64::from((fours * 10_000 + (fours >> 32)) as u32);
    let is_plain = !is_code & !(is_negative & (digits == 0));
    is_plain.then_some((if is_negative { -digits } else { digits }, decimals))
}

/// Parses a number that [`plain`] has respelled.
pub(super) fn value(plain: &str) -> Option<Numeric> {
    match Number::parse(plain) {
        Some(number) if number.exponent().abs() < 290 => Some(Numeric::Exact(number)),
        // A whole number that is too long to hold is a code.
        _ if is_whole(plain) => None,
        _ => plain.parse().ok().map(Numeric::Float),
    }
}

/// Whether a number that [`plain`] has respelled has neither decimals nor an exponent.
pub(super) fn is_whole(plain: &str) -> bool {
    plain.bytes().all(|byte| byte.is_ascii_digit() || matches!(byte, b'-' | b'+'))
}

/// Respells a cell with a leading sign, a decimal point and no grouping.
#[inline]
pub(super) fn plain(text: &str, decimal: Decimal) -> Option<Cow<'_, str>> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let is_simple =
        |byte: &u8| byte.is_ascii_digit() || (*byte == b'.' && decimal == Decimal::Point);
    if unsigned.as_bytes().iter().all(is_simple) {
        return (!is_code(unsigned)).then_some(Cow::Borrowed(text));
    }
    respell(text, decimal).map(Cow::Owned)
}

fn is_code(unsigned: &str) -> bool {
    matches!(unsigned.as_bytes(), [b'0', b'0'..=b'9', ..])
}

fn respell(text: &str, decimal: Decimal) -> Option<String> {
    let negative = (text.strip_prefix(['-', '−']))
        .or_else(|| text.strip_prefix('(')?.strip_suffix(')'))
        .or_else(|| text.strip_suffix('-'));
    let sign = if negative.is_some() { "-" } else { "" };
    let unsigned = negative.or(text.strip_prefix('+')).unwrap_or(text);
    if unsigned.eq_ignore_ascii_case("inf") || unsigned.eq_ignore_ascii_case("infinity") {
        return Some(format!("{sign}inf"));
    }
    let (mark, other) = if decimal == Decimal::Point { ('.', ',') } else { (',', '.') };
    if !unsigned.starts_with(|c: char| c.is_ascii_digit() || c == mark) || is_code(unsigned) {
        return None;
    }
    let (mantissa, exponent) =
        unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let (whole, fraction) =
        mantissa.split_once(mark).map_or((mantissa, None), |(w, f)| (w, Some(f)));
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    if !fraction.is_none_or(is_digits) {
        return None;
    }
    let mut plain = String::with_capacity(text.len() + 1) + sign;
    match whole.chars().find(|c| !c.is_ascii_digit()) {
        None => plain += whole,
        Some(gap) if gap == other || " \u{a0}\u{202f}\u{2009}'’".contains(gap) => {
            let groups: Vec<&str> = whole.split(gap).collect();
            let [first, middle @ .., last] = &groups[..] else { return None };
            // India groups by twos above the thousands.
            let lakhs = gap == ',' && middle.iter().all(|group| group.len() == 2);
            let regular = (1..=3).contains(&first.len())
                && !first.starts_with('0')
                && (lakhs || middle.iter().all(|group| group.len() == 3))
                && last.len() == 3;
            if !regular || !groups.iter().all(|group| is_digits(group)) {
                return None;
            }
            plain.extend(groups);
        }
        Some(_) => return None,
    }
    plain.extend(fraction.into_iter().flat_map(|digits| [".", digits]));
    Some(plain + exponent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_of_digits_reads_as_its_bytes_do() {
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet = b"00011223456789..,-/: \xff";
        for _ in 0..200_000 {
            let bytes: Vec<u8> =
                (0..20).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            let start = random.usize(..10);
            let span = start..start + random.usize(..=10);
            let mark = [b'.', b',', b'0'][random.usize(..3)];
            let cell = &bytes[span.clone()];
            assert_eq!(decimal_at(&bytes, span, mark), short_decimal(cell, mark), "{cell:?}");
        }
    }
}
