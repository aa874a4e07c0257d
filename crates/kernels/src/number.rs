//! Exact decimal numbers, so that `7` equals `7.0` and 64-bit integers keep every digit.

use std::fmt;

/// `digits * 10^exponent`. The digits never end in zero, so equal numbers have equal fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Number {
    digits: i128,
    exponent: i32,
}

impl Number {
    #[inline]
    pub fn new(mut digits: i128, mut exponent: i32) -> Self {
        // Dividing 128 bits is slow, and nearly all numbers fit in 64.
        if let Ok(mut small) = i64::try_from(digits) {
            while small != 0 && small % 10 == 0 {
                small = small / 10;
                exponent = exponent + 1;
            }
            return Self { digits: small.into(), exponent: if small == 0 { 0 } else { exponent } };
        }
        while digits % 10 == 0 {
            digits = digits / 10;
            exponent = exponent + 1;
        }
        Self { digits, exponent }
    }

    /// Reads `-12.5` or `1e3`. `None` for anything else, and past 38 digits.
    pub fn parse(text: &str) -> Option<Self> {
        let (text, exponent) = match text.bytes().position(|byte| byte | 0x20 == b'e') {
            Some(at) => (&text[..at], text[at + 1..].parse::<i16>().ok()?),
            None => (text, 0),
        };
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let mut digits = 0u128;
        let mut seen = 0;
        let mut point = None;
        for byte in unsigned.bytes() {
            match byte {
                b'0'..=b'9' if digits < 10u128.pow(37) => {
                    digits = digits * 10 + u128::from(byte - b'0');
                    seen += 1;
                }
                b'.' if point.is_none() => point = Some(seen),
                _ => return None,
            }
        }
        let sign = if text.starts_with('-') { -1 } else { 1 };
        let decimals = seen - point.unwrap_or(seen);
        (seen > 0).then(|| Self::new(sign * digits as i128, i32::from(exponent) - decimals))
    }

    /// A whole float exactly, and any other as the shortest decimal that reads back as it.
    /// `None` for NaN and the infinities.
    pub fn from_float<F: Into<f64> + fmt::LowerExp + Copy>(float: F) -> Option<Self> {
        let wide: f64 = float.into();
        if wide.fract() == 0.0 && wide.abs() < 1e20 {
            return Some(Self::new(wide as i128, 0));
        }
        Self::parse(&format!("{float:e}"))
    }

    pub fn digits(self) -> i128 {
        self.digits
    }

    pub fn exponent(self) -> i32 {
        self.exponent
    }

    /// How many digits follow the decimal point.
    pub fn decimals(self) -> u32 {
        self.exponent.min(0).unsigned_abs()
    }

    /// `self * 10^scale`, if that is whole and fits.
    #[inline]
    pub fn scaled(self, scale: u32) -> Option<i128> {
        match u32::try_from(self.exponent + scale as i32).ok()? {
            0 => Some(self.digits),
            zeros => self.digits.checked_mul(10i128.checked_pow(zeros)?),
        }
    }

    /// The nearest float.
    pub fn to_f64(self) -> f64 {
        // One operation on two exact floats rounds correctly.
        if self.digits.unsigned_abs() < 1 << 53 && self.exponent.abs() <= 18 {
            let digits = self.digits as i64 as f64;
            let power = 10i64.pow(self.exponent.unsigned_abs()) as f64;
            return if self.exponent < 0 { digits / power } else { digits * power };
        }
        format!("{}e{}", self.digits, self.exponent).parse().expect("this spells a float")
    }

    /// Whether a float holds this number without changing a whole digit.
    pub fn survives_as_float(self) -> bool {
        match self.scaled(0) {
            Some(whole) if whole.unsigned_abs() >> 53 != 0 && whole.unsigned_abs() >> 64 == 0 => {
                self.to_f64() as i128 == whole
            }
            _ => true,
        }
    }
}

impl std::ops::Neg for Number {
    type Output = Self;

    fn neg(self) -> Self {
        Self { digits: -self.digits, ..self }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.scaled(0) {
            Some(whole) => write!(f, "{whole}"),
            None => write!(f, "{}", self.to_f64()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_number_are_equal() {
        for text in ["7", "7.0", "+7.000", "0.7e1", "700E-2"] {
            assert_eq!(Number::parse(text), Some(Number::new(7, 0)), "{text}");
        }
        assert_eq!(Number::parse("-0.0"), Number::parse("0"));
        assert_eq!(Number::from_float(0.1f32), Number::parse("0.1"));
        assert_eq!(Number::from_float(2f64.powi(63)), Some(Number::new(1 << 63, 0)));
        assert_ne!(Number::parse("9007199254740993"), Number::parse("9007199254740992"));
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", ".", "-", "1e", "e1", "1.2.3", "1 2", "NaN", &"9".repeat(39)] {
            assert_eq!(Number::parse(text), None, "{text}");
        }
    }

    #[test]
    fn floats_round_trip() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let cents = rng.i64(-1_000_000..1_000_000) as f64 / 100.0;
            for float in [f64::from_bits(rng.u64(..)), cents] {
                let back = Number::from_float(float).map(Number::to_f64);
                assert_eq!(back, float.is_finite().then_some(float));
            }
        }
    }
}
