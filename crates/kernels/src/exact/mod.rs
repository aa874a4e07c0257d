//! Sums that are exact, and so have the same bits in any order and after any subtraction.
//!
//! A number is cut into *digits* of 96 bits at fixed places, and each place is summed by itself in
//! 128 bits. A result is rounded once, at the end. Prices and whole numbers need one place, so their
//! sum costs no more than that of integers. NaNs and infinities are counted, in places of their own.

mod binned;
mod groups;
mod packed;

use num_bigint::{BigInt, Sign};

pub use self::binned::BinnedSums;
pub use self::groups::GroupSums;
pub use self::packed::PackedSum;

const DIGIT_BITS: i32 = 96;

/// The most digits that can be added without overflow.
pub const MAX_TERMS: i64 = (1 << (127 - DIGIT_BITS)) - 1;

/// The place of the digit that holds all of a float from 2^-12 up to 2^32.
const FLOAT_PLACE: i32 = -64;

/// The places that count the values which are not finite.
const NANS: i32 = i32::MIN;
const INFINITIES: i32 = i32::MIN + 1;
const NEGATIVE_INFINITIES: i32 = i32::MIN + 2;

/// A column of exact numbers.
#[derive(Clone)]
pub struct ExactColumn {
    rows: usize,
    /// Each place in use, as a power of two, with each row's digit there.
    places: Vec<(i32, Vec<i128>)>,
}

/// An exact number: `digits` times two to the power `exponent`.
#[derive(Clone)]
pub struct Dyadic {
    digits: BigInt,
    exponent: i32,
}

/// Splits a finite float into a whole number and a power of two.
#[inline]
fn decompose(value: f64) -> (i128, i32) {
    let bits = value.to_bits();
    let biased = (bits >> 52 & 0x7ff) as i32;
    let magnitude = i128::from(bits & ((1 << 52) - 1) | u64::from(biased > 0) << 52);
    (if value.is_sign_negative() { -magnitude } else { magnitude }, biased.max(1) - 1_075)
}

/// The place that counts a value which is not finite.
fn place_of_special(value: f64) -> i32 {
    let infinity = if value > 0.0 { INFINITIES } else { NEGATIVE_INFINITIES };
    if value.is_nan() { NANS } else { infinity }
}

/// Multiplies by a power of two, which may itself be too large or too small for a float.
fn scaled(mut value: f64, mut exponent: i32) -> f64 {
    while exponent != 0 {
        let step = exponent.clamp(-1_000, 1_000);
        value *= f64::from_bits(((1_023 + step) as u64) << 52);
        exponent -= step;
    }
    value
}

/// Shifts `digits` to the left, unless some would be lost.
#[inline]
fn raised(digits: i128, shift: u32) -> Option<i128> {
    digits.checked_shl(shift).filter(|raised| raised >> shift == digits)
}

impl ExactColumn {
    pub fn zeros(rows: usize) -> Self {
        Self { rows, places: Vec::new() }
    }

    pub fn of_integers(values: impl ExactSizeIterator<Item = i128>) -> Self {
        let mut column = Self::zeros(values.len());
        let digit = |(row, value): (usize, i128)| {
            if value.unsigned_abs() >> DIGIT_BITS == 0 {
                return value;
            }
            column.add_at(row, value, 0, 0);
            0
        };
        let units = values.enumerate().map(digit).collect();
        column.with_digits(0, units)
    }

    pub fn of_floats(values: impl ExactSizeIterator<Item = f64>) -> Self {
        let mut column = Self::zeros(values.len());
        let digit = |(row, value): (usize, f64)| {
            let (whole, exponent) = decompose(value);
            let shift = exponent - FLOAT_PLACE;
            if (0..=DIGIT_BITS - 53).contains(&shift) {
                return whole << shift;
            } else if value.is_finite() {
                column.add_at(row, whole, exponent, FLOAT_PLACE);
            } else {
                column.digits_at(place_of_special(value))[row] = 1;
            }
            0
        };
        let digits = values.enumerate().map(digit).collect();
        column.with_digits(FLOAT_PLACE, digits)
    }

    /// The products of each row's two or three factors. One that is not finite makes a NaN.
    pub fn of_products<const N: usize>(rows: impl ExactSizeIterator<Item = [f64; N]>) -> Self {
        let mut column = Self::zeros(rows.len());
        let origin = N as i32 * FLOAT_PLACE;
        for (row, factors) in rows.enumerate() {
            if !factors.iter().all(|factor| factor.is_finite()) {
                column.digits_at(NANS)[row] = 1;
                continue;
            }
            let factors = factors.map(decompose);
            let exponent = factors.iter().map(|(_, exponent)| exponent).sum();
            let product = factors[0].0 * factors[1].0;
            let Some(&(third, _)) = factors.get(2) else {
                column.add_at(row, product, exponent, origin);
                continue;
            };
            column.add_at(row, (product >> 53) * third, exponent + 53, origin);
            column.add_at(row, (product & ((1 << 53) - 1)) * third, exponent, origin);
        }
        column
    }

    fn with_digits(mut self, place: i32, mut digits: Vec<i128>) -> Self {
        if let Some(index) = self.places.iter().position(|(other, _)| *other == place) {
            let (_, more) = self.places.swap_remove(index);
            digits.iter_mut().zip(more).for_each(|(digit, more)| *digit += more);
        }
        self.places.push((place, digits));
        self
    }

    /// Adds `whole` times two to the power `exponent`, at places that are counted from `origin`.
    fn add_at(&mut self, row: usize, whole: i128, exponent: i32, origin: i32) {
        let mut shift = (exponent - origin).rem_euclid(DIGIT_BITS);
        let mut place = exponent - shift;
        let mut rest = whole.unsigned_abs();
        while rest != 0 {
            let digit = (rest << shift & ((1 << DIGIT_BITS) - 1)) as i128;
            if digit != 0 {
                self.digits_at(place)[row] += digit * whole.signum();
            }
            rest >>= DIGIT_BITS - shift;
            shift = 0;
            place += DIGIT_BITS;
        }
    }

    pub fn places(&self) -> impl Iterator<Item = (i32, &[i128])> {
        self.places.iter().map(|(place, digits)| (*place, &digits[..]))
    }

    /// Each row's digit at a place, which is brought into use if it is not.
    pub fn digits_at(&mut self, place: i32) -> &mut [i128] {
        let index =
            self.places.iter().position(|(other, _)| *other == place).unwrap_or_else(|| {
                self.places.push((place, vec![0; self.rows]));
                self.places.len() - 1
            });
        &mut self.places[index].1
    }

    /// Adds each row of `other` to the same row here.
    pub fn add(&mut self, other: &Self) {
        for (place, more) in other.places() {
            let digits = self.digits_at(place).iter_mut();
            digits.zip(more).for_each(|(digit, more)| *digit = digit.wrapping_add(*more));
        }
    }

    fn terms(&self, row: usize) -> impl Iterator<Item = (i32, i128)> {
        self.places()
            .map(move |(place, digits)| (place, digits[row]))
            .filter(|(_, digit)| *digit != 0)
    }

    /// A row's number, or `None` if it is not finite.
    pub fn get(&self, row: usize) -> Option<Dyadic> {
        let mut terms = self.terms(row).map(|(exponent, digit)| {
            (exponent > NEGATIVE_INFINITIES).then(|| Dyadic { digits: digit.into(), exponent })
        });
        let first = terms.next().unwrap_or(Some(Dyadic::from(0)))?;
        terms.try_fold(first, |sum, term| Some(sum.plus(term?)))
    }

    /// The float nearest to a row's number.
    #[inline]
    pub fn float(&self, row: usize) -> f64 {
        match self.narrow(row) {
            Some((place, digits)) => scaled(digits as f64, place),
            None => self.get(row).map_or_else(|| self.not_finite(row), |number| number.float()),
        }
    }

    /// A row's number as a place and one digit, if it is finite and 128 bits hold it.
    #[inline]
    fn narrow(&self, row: usize) -> Option<(i32, i128)> {
        let mut terms = self.terms(row).map(|term| (term.0 > NEGATIVE_INFINITIES).then_some(term));
        let first = terms.next().unwrap_or(Some((0, 0)))?;
        terms.try_fold(first, |sum, term| {
            let (low, high) = (sum.min(term?), sum.max(term?));
            let raised = raised(high.1, high.0.abs_diff(low.0))?;
            Some((low.0, raised.checked_add(low.1)?))
        })
    }

    fn not_finite(&self, row: usize) -> f64 {
        let value = |(place, _)| match place {
            NANS => f64::NAN,
            INFINITIES => f64::INFINITY,
            NEGATIVE_INFINITIES => f64::NEG_INFINITY,
            _ => 0.0,
        };
        self.terms(row).map(value).sum()
    }

    /// A row's number in a column [of integers](Self::of_integers), if it fits.
    #[inline]
    pub fn integer(&self, row: usize) -> Option<i128> {
        match &self.places[..] {
            [(0, digits)] => Some(digits[row]),
            _ => {
                self.get(row).and_then(|number| (number.digits << number.exponent).try_into().ok())
            }
        }
    }
}

impl From<i64> for Dyadic {
    fn from(whole: i64) -> Self {
        Self { digits: whole.into(), exponent: 0 }
    }
}

impl Dyadic {
    pub fn plus(self, other: Self) -> Self {
        let (low, high) =
            if self.exponent <= other.exponent { (self, other) } else { (other, self) };
        Self { digits: (high.digits << (high.exponent - low.exponent)) + low.digits, ..low }
    }

    pub fn minus(self, other: Self) -> Self {
        self.plus(Self { digits: -other.digits, ..other })
    }

    pub fn times(&self, other: &Self) -> Self {
        Self { digits: &self.digits * &other.digits, exponent: self.exponent + other.exponent }
    }

    /// The nearest float.
    pub fn float(&self) -> f64 {
        let magnitude = self.digits.magnitude();
        let dropped = magnitude.bits().saturating_sub(64);
        // The last bit kept says whether any that are dropped is set, which is all that rounding needs.
        let is_inexact = magnitude.trailing_zeros().is_some_and(|zeros| zeros < dropped);
        let kept = (magnitude >> dropped).iter_u64_digits().next().unwrap_or(0);
        let value = scaled((kept | u64::from(is_inexact)) as f64, self.exponent + dropped as i32);
        if self.digits.sign() == Sign::Minus { -value } else { value }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn total(column: &ExactColumn) -> ExactColumn {
        let mut total = ExactColumn::zeros(1);
        column.places().for_each(|(place, digits)| total.digits_at(place)[0] = digits.iter().sum());
        total
    }

    fn sum(values: &[f64]) -> f64 {
        total(&ExactColumn::of_floats(values.iter().copied())).float(0)
    }

    /// The hardware rounds the sum or the product of two floats correctly, so it is the model.
    #[test]
    fn two_floats_add_and_multiply_as_the_hardware_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let near = random.u64(..);
            let [a, b] = [near, near ^ random.u64(..) >> random.u32(..12)].map(f64::from_bits);
            assert_eq!(sum(&[a, b]).to_string(), (a + b + 0.0).to_string(), "{a:e} + {b:e}");
            if (a * b).is_normal() {
                assert_eq!(ExactColumn::of_products([[a, b]].into_iter()).float(0), a * b);
                let cube = ExactColumn::of_products([[a, b, -1.0]].into_iter());
                assert_eq!(cube.float(0), -a * b);
            }
        }
    }

    #[test]
    fn a_large_value_hides_no_small_one() {
        assert_eq!(sum(&[1e300, 0.1, 5e-324, -1e300]), 0.1);
        assert_eq!(sum(&[f64::MAX, f64::MAX, -f64::MAX]), f64::MAX);
        assert_eq!(sum(&[0.1; 10]), 1.0);
        assert_eq!(sum(&[1.0, f64::NEG_INFINITY]), f64::NEG_INFINITY);
        assert!(sum(&[f64::INFINITY, f64::NEG_INFINITY]).is_nan());
    }

    #[test]
    fn integers_overflow_only_in_the_end() {
        let sum =
            |values: &[i128]| total(&ExactColumn::of_integers(values.iter().copied())).integer(0);
        assert_eq!(sum(&[i128::MAX, i128::MAX, -i128::MAX, -7]), Some(i128::MAX - 7));
        assert_eq!(sum(&[i128::MAX, 1]), None);
    }
}
