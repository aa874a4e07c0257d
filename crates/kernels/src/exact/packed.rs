//! An exact sum of floats in one 128-bit integer, for stored aggregates.
//!
//! The low 12 bits are a power of two, and the others a whole number that it multiplies. A sum whose
//! binary digits span more than those 115 places is marked as too wide, and never rounded.

use super::{decompose, raised, scaled};

const POWER_BITS: u32 = 12;
const POWER_MASK: i128 = (1 << POWER_BITS) - 1;
const POWER_BIAS: i32 = 1_075;

/// Takes the place of the power in a sum that is not finite. Its other bits are a float's.
const NOT_FINITE: i128 = POWER_MASK;
const TOO_WIDE: i128 = POWER_MASK - 1;

/// A packed sum. That of no terms is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PackedSum(pub i128);

impl PackedSum {
    #[inline]
    pub fn of(value: f64) -> Self {
        if !value.is_finite() {
            return Self(i128::from(value.to_bits()) << POWER_BITS | NOT_FINITE);
        }
        let (digits, power) = decompose(value);
        Self::pack(digits, (power + POWER_BIAS).into())
    }

    #[inline]
    fn pack(digits: i128, power: i128) -> Self {
        if digits == 0 {
            return Self(0);
        }
        let zeros = digits.trailing_zeros();
        let packed = raised(digits >> zeros, POWER_BITS);
        Self(packed.map_or(TOO_WIDE, |packed| packed | (power + i128::from(zeros))))
    }

    fn power(self) -> i128 {
        self.0 & POWER_MASK
    }

    fn digits(self) -> i128 {
        self.0 >> POWER_BITS
    }

    #[inline]
    pub fn plus(self, other: Self) -> Self {
        let [low, high] = if self.power() <= other.power() { [self, other] } else { [other, self] };
        if low.power() == NOT_FINITE {
            let [one, other] = [low, high].map(|sum| f64::from_bits(sum.digits() as u64));
            return Self::of(one + other);
        } else if low.0 == 0 || high.power() >= TOO_WIDE {
            return high;
        }
        let sum = raised(high.digits(), (high.power() - low.power()) as u32)
            .and_then(|digits| digits.checked_add(low.digits()));
        sum.map_or(Self(TOO_WIDE), |digits| Self::pack(digits, low.power()))
    }

    /// The nearest float, unless the sum is too wide.
    pub fn float(self) -> Option<f64> {
        match self.power() {
            TOO_WIDE => None,
            NOT_FINITE => Some(f64::from_bits(self.digits() as u64)),
            power => Some(scaled(self.digits() as f64, power as i32 - POWER_BIAS)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_floats_add_as_the_hardware_does_or_are_too_wide() {
        let mut random = fastrand::Rng::with_seed(1);
        let specials = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, f64::MAX, 5e-324];
        let pairs = specials.into_iter().flat_map(|one| specials.map(|other| [one, other]));
        let drawn = (0..20_000).map(|_| {
            let near = random.u64(..);
            [near, near ^ random.u64(..) >> random.u32(..12)].map(f64::from_bits)
        });
        for [a, b] in pairs.chain(drawn) {
            match PackedSum::of(a).plus(PackedSum::of(b)).float() {
                Some(sum) => assert_eq!(sum.to_string(), (a + b + 0.0).to_string()),
                None => assert!((a / b).abs().log2().abs() > 60.0, "{a:e} + {b:e}"),
            }
        }
    }
}
