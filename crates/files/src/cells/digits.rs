//! Formats numbers, dates and clock times as text. This is most of the work of writing CSV, so the
//! common cases put eight digits in a word at once, and copy blocks of fixed length.

use std::io::Write;

use thence_kernels::calendar::{DAY, Date, SECOND};

const ZEROS: u64 = u64::from_ne_bytes([b'0'; 8]);
const EIGHT_DIGITS: u64 = 100_000_000;

/// A byte for each digit of each number below 10^4, with the first digit in the lowest byte.
static FOUR_DIGITS: [u32; 10_000] = {
    let mut table = [0; 10_000];
    let mut value = 0;
    while value < 10_000 {
        table[value as usize] = (value / 1_000)
            | (value / 100 % 10) << 8
            | (value / 10 % 10) << 16
            | (value % 10) << 24;
        value += 1;
    }
    table
};

/// As [`FOUR_DIGITS`], for a number below 10^8.
#[inline(always)]
fn digits(value: u64) -> u64 {
    let four = |value: u32| u64::from(FOUR_DIGITS[value as usize]);
    four(value as u32 / 10_000) | four(value as u32 % 10_000) << 32
}

/// Appends the first `count` of a word's digits.
#[inline(always)]
fn push_word(out: &mut Vec<u8>, digits: u64, count: u32) {
    let length = out.len() + count as usize;
    out.extend_from_slice(&(digits | ZEROS).to_le_bytes());
    out.truncate(length);
}

/// Appends a number that has at most `count` digits, with zeros before it.
#[inline(always)]
pub(super) fn push_padded(out: &mut Vec<u8>, value: u64, count: u32) {
    push_word(out, digits(value) >> (64 - 8 * count), count);
}

#[inline(always)]
fn push_unsigned(out: &mut Vec<u8>, value: u64) {
    if value >= EIGHT_DIGITS {
        return push_long(out, value);
    }
    let digits = digits(value);
    let zeros = (digits | 1 << 56).trailing_zeros() / 8;
    push_word(out, digits >> (8 * zeros), 8 - zeros);
}

fn push_long(out: &mut Vec<u8>, value: u64) {
    push_unsigned(out, value / EIGHT_DIGITS);
    push_padded(out, value % EIGHT_DIGITS, 8);
}

#[inline(always)]
pub(super) fn push_integer(out: &mut Vec<u8>, value: i64) {
    if value < 0 {
        out.push(b'-');
    }
    push_unsigned(out, value.unsigned_abs());
}

/// Appends the shortest digits that read back as `value`. Prices and the like have few decimals,
/// and trying four decimals first is much quicker than the general algorithm.
#[inline(always)]
pub(super) fn push_float(out: &mut Vec<u8>, value: f64) {
    let scaled = (value.abs() * 1e4 + 0.5) as i64;
    if !(1..1_000_000_000_000_000).contains(&scaled) || scaled as f64 / 1e4 != value.abs() {
        return out.extend_from_slice(zmij::Buffer::new().format(value).as_bytes());
    }
    if value < 0.0 {
        out.push(b'-');
    }
    push_unsigned(out, scaled as u64 / 10_000);
    out.push(b'.');
    let decimals = u64::from(FOUR_DIGITS[scaled as usize % 10_000]);
    push_word(out, decimals, 8 - (decimals | 1).leading_zeros() / 8);
}

#[inline(always)]
pub(super) fn push_date(out: &mut Vec<u8>, days: i64) {
    let Date { year, month, day } = Date::from_days(days);
    if !(0..=9_999).contains(&year) {
        return write!(out, "{year:+05}-{month:02}-{day:02}").expect("writing to memory");
    }
    let number = year as u64 * 10_000 + u64::from(month * 100 + day);
    let [a, b, c, d, e, f, g, h] = (digits(number) | ZEROS).to_le_bytes();
    out.extend_from_slice(&[a, b, c, d, b'-', e, f, b'-', g, h]);
}

/// Appends `T` and a time of day, with 0, 3, 6 or 9 decimals as needed.
pub(super) fn push_clock(out: &mut Vec<u8>, nanos: i64) {
    let seconds = (nanos / SECOND) as u64;
    let fraction = (nanos % SECOND) as u64;
    let number = seconds / 3_600 * 10_000 + seconds / 60 % 60 * 100 + seconds % 60;
    let [_, _, a, b, c, d, e, f] = (digits(number) | ZEROS).to_le_bytes();
    out.extend_from_slice(&[b'T', a, b, b':', c, d, b':', e, f]);
    if fraction != 0 {
        out.extend_from_slice(&[b'.', b'0' + (fraction / EIGHT_DIGITS) as u8]);
        let spare = 3
            * (u32::from(fraction.is_multiple_of(1_000))
                + u32::from(fraction.is_multiple_of(1_000_000)));
        push_word(out, digits(fraction % EIGHT_DIGITS), 8 - spare);
    }
}

/// Appends nanoseconds from 1970 as a date, with its clock time unless that is midnight.
pub fn push_time(out: &mut Vec<u8>, nanos: i128) {
    push_date(out, nanos.div_euclid(DAY.into()) as i64);
    match nanos.rem_euclid(DAY.into()) {
        0 => {}
        clock => push_clock(out, clock as i64),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(push: impl FnOnce(&mut Vec<u8>)) -> String {
        let mut out = Vec::new();
        push(&mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn agrees_with_the_libraries() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            let whole = rng.i64(..) >> rng.u32(..64);
            assert_eq!(text(|out| push_integer(out, whole)), whole.to_string());
            let float = whole as f64 / 10f64.powi(rng.i32(0..7));
            assert_eq!(text(|out| push_float(out, float)), zmij::Buffer::new().format(float));
            let nanos = whole / 1_000 * [1, 1_000][rng.usize(..2)];
            let time = chrono::DateTime::from_timestamp_nanos(nanos).format("%FT%T%.f").to_string();
            assert_eq!(
                text(|out| push_time(out, nanos.into())),
                time.trim_end_matches("T00:00:00")
            );
        }
    }
}
