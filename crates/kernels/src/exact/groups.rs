//! Exact running sums for many groups, to which a float is added in one step.
//!
//! A float is a whole number of 53 bits times a power of two. It is added at the nearest lower
//! *place*, of which there is one for every 32 powers. That leaves room in 128 bits for 2^41 terms,
//! and ordinary data uses only two or three places.

use super::{ExactColumn, NEGATIVE_INFINITIES, decompose, place_of_special};

const PLACE_BITS: i32 = 32;

/// The lowest place, which is below the product of any four floats.
const ORIGIN: i32 = -135 * PLACE_BITS;

#[derive(Clone, Debug, Default)]
pub struct GroupSums {
    /// The number of the first of `places`, counted from [`ORIGIN`].
    first: usize,
    /// Each group's digit at each place. Those that are left out at the end are zero.
    places: Vec<Vec<i128>>,
    /// The sum of each group's terms that are not finite.
    specials: Vec<f64>,
}

/// Multiplies two numbers of up to 53 bits, and returns the high and the low 53 bits.
#[inline]
fn halves(one: i64, other: i64) -> [i64; 2] {
    let product = i128::from(one) * i128::from(other);
    [(product >> 53) as i64, product as i64 & ((1 << 53) - 1)]
}

impl GroupSums {
    #[inline]
    pub fn add(&mut self, group: usize, value: f64) {
        if !value.is_finite() {
            return self.add_special(group, value);
        }
        let (whole, exponent) = decompose(value);
        self.add_term(group, whole as i64, exponent);
    }

    /// Adds the product of two floats. One that is not finite makes a NaN.
    #[inline]
    pub fn add_pair(&mut self, group: usize, one: f64, other: f64) {
        if !one.is_finite() || !other.is_finite() {
            return self.add_special(group, f64::NAN);
        }
        let [one, other] = [one, other].map(decompose);
        let [high, low] = halves(one.0 as i64, other.0 as i64);
        self.add_term(group, high, one.1 + other.1 + 53);
        self.add_term(group, low, one.1 + other.1);
    }

    /// As [`Self::add_pair`], for one to four factors.
    pub fn add_product(&mut self, group: usize, factors: &[f64]) {
        if !factors.iter().all(|factor| factor.is_finite()) {
            return self.add_special(group, f64::NAN);
        }
        let (whole, exponent) = decompose(factors[0]);
        self.add_multiple(group, whole as i64, exponent, &factors[1..]);
    }

    fn add_multiple(&mut self, group: usize, whole: i64, exponent: i32, factors: &[f64]) {
        let Some((&factor, rest)) = factors.split_first() else {
            return self.add_term(group, whole, exponent);
        };
        let (other, scale) = decompose(factor);
        let [high, low] = halves(whole, other as i64);
        self.add_multiple(group, high, exponent + scale + 53, rest);
        self.add_multiple(group, low, exponent + scale, rest);
    }

    #[inline]
    fn add_term(&mut self, group: usize, whole: i64, exponent: i32) {
        let height = (exponent - ORIGIN) as usize;
        // A zero has the lowest exponent of all, but needs no place of its own.
        let place = if whole == 0 { self.first } else { height / PLACE_BITS as usize };
        let digit = i128::from(whole) * i128::from(1i64 << (height % PLACE_BITS as usize));
        self.add_digit(group, place, digit);
    }

    #[inline]
    fn add_digit(&mut self, group: usize, place: usize, digit: i128) {
        let digits = self.places.get_mut(place.wrapping_sub(self.first));
        match digits.and_then(|digits| digits.get_mut(group)) {
            Some(sum) => *sum = sum.wrapping_add(digit),
            None => self.start_digit(group, place, digit),
        }
    }

    #[cold]
    fn start_digit(&mut self, group: usize, place: usize, digit: i128) {
        if digit == 0 {
            return;
        } else if self.places.is_empty() {
            self.first = place;
        }
        let lower = self.first.saturating_sub(place);
        self.places.splice(..0, std::iter::repeat_n(Vec::new(), lower));
        self.first -= lower;
        let index = place - self.first;
        self.places.resize(self.places.len().max(index + 1), Vec::new());
        // New groups mostly come in order, so make room for the next ones too.
        self.places[index].resize(group + 1 + group / 8, 0);
        self.places[index][group] = digit;
    }

    #[cold]
    fn add_special(&mut self, group: usize, value: f64) {
        self.specials.resize(self.specials.len().max(group + 1), 0.0);
        self.specials[group] += value;
    }

    pub fn bytes(&self) -> usize {
        let digits: usize = self.places.iter().map(Vec::capacity).sum();
        16 * digits + 24 * self.places.capacity() + 8 * self.specials.capacity()
    }

    /// Appends one group's sum to `bytes`. Checkpoints hold this form: the sum of the terms that are
    /// not finite, a count of places, and each place's power of two and digit.
    pub fn save(&self, group: usize, bytes: &mut Vec<u8>) {
        let digit = |(place, digits): (usize, &Vec<i128>)| {
            digits.get(group).filter(|digit| **digit != 0).map(|digit| (power(place), *digit))
        };
        let terms = (self.first..).zip(&self.places).filter_map(digit);
        save(self.specials.get(group).copied().unwrap_or(0.0), terms, bytes);
    }

    /// Takes a [saved](Self::save) sum from the front of `bytes`, and adds it to a group. Returns
    /// `None` if the bytes are not one.
    pub fn merge(&mut self, group: usize, bytes: &mut &[u8]) -> Option<()> {
        fn next<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
            bytes.split_off(..N)?.try_into().ok()
        }
        let special = f64::from_le_bytes(next(bytes)?);
        if special != 0.0 {
            self.add_special(group, special);
        }
        for _ in 0..u16::from_le_bytes(next(bytes)?) {
            let place = (i32::from(i16::from_le_bytes(next(bytes)?)) - ORIGIN) / PLACE_BITS;
            self.add_digit(group, place.try_into().ok()?, i128::from_le_bytes(next(bytes)?));
        }
        Some(())
    }

    /// Returns the sums of the first `groups` groups.
    pub fn finish(self, groups: usize) -> ExactColumn {
        let mut column = ExactColumn::zeros(groups);
        for (place, mut digits) in (self.first..).zip(self.places) {
            if !digits.is_empty() {
                digits.resize(groups, 0);
                column.places.push((power(place), digits));
            }
        }
        for (group, &special) in self.specials.iter().enumerate().filter(|(_, sum)| **sum != 0.0) {
            column.digits_at(place_of_special(special))[group] = 1;
        }
        column
    }
}

impl ExactColumn {
    /// Appends a row's sum [of floats](Self::of_floats) to `bytes`, as [`GroupSums::save`] does.
    pub fn save(&self, row: usize, bytes: &mut Vec<u8>) {
        // Half a digit leaves room to add many.
        let halves = |(power, digit): (i32, i128)| {
            [(power, i128::from(digit as u64)), (power + 64, digit >> 64)]
        };
        let finite = self.terms(row).filter(|(power, _)| *power > NEGATIVE_INFINITIES);
        save(self.not_finite(row), finite.flat_map(halves).filter(|(_, digit)| *digit != 0), bytes);
    }
}

fn save(special: f64, terms: impl Iterator<Item = (i32, i128)>, bytes: &mut Vec<u8>) {
    bytes.extend(special.to_le_bytes());
    let start = bytes.len();
    let mut count = 0u16;
    bytes.extend(count.to_le_bytes());
    for (power, digit) in terms {
        bytes.extend((power as i16).to_le_bytes());
        bytes.extend(digit.to_le_bytes());
        count += 1;
    }
    bytes[start..start + 2].copy_from_slice(&count.to_le_bytes());
}

fn power(place: usize) -> i32 {
    const { assert!(ORIGIN > NEGATIVE_INFINITIES) };
    ORIGIN + place as i32 * PLACE_BITS
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hardware rounds the sum or the product of two floats correctly, so it is the model.
    #[test]
    fn two_floats_add_and_multiply_as_the_hardware_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let near = random.u64(..);
            let [a, b] = [near, near ^ random.u64(..) >> random.u32(..12)].map(f64::from_bits);
            let [mut sums, mut other] = [(); 2].map(|()| GroupSums::default());
            let mut saved = Vec::new();
            other.add(5, b);
            other.save(5, &mut saved);
            sums.add(0, a);
            sums.merge(0, &mut &saved[..]).unwrap();
            sums.add_pair(1, a, b);
            sums.add_product(2, &[a, -1.0, b, 1.0]);
            let sums = sums.finish(4);
            assert_eq!(sums.float(0).to_string(), (a + b + 0.0).to_string(), "{a:e} + {b:e}");
            if (a * b).is_normal() {
                assert_eq!([1, 2, 3].map(|group| sums.float(group)), [a * b, -a * b, 0.0]);
            }
        }
    }
}
