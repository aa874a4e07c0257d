//! Variance and standard deviation, with a state that comes back exactly.
//!
//! DataFusion's multiplies the mean by the count and divides again when it takes up a state, so the
//! last digits of a stream would depend on when its checkpoints fell.

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{Float64Type, UInt64Type};
use datafusion_common::{Result, ScalarValue, internal_err};
use datafusion_expr::Accumulator;

/// By Welford's method.
#[derive(Debug, Default)]
pub struct Spread {
    is_sample: bool,
    is_root: bool,
    count: u64,
    mean: f64,
    squares: f64,
}

impl Spread {
    pub fn named(name: &str) -> Option<Self> {
        let (is_sample, is_root) = match name {
            "var" => (true, false),
            "var_pop" => (false, false),
            "stddev" => (true, true),
            "stddev_pop" => (false, true),
            _ => return None,
        };
        Some(Self { is_sample, is_root, ..Self::default() })
    }

    /// Adds the values, or with a `sign` of -1 takes them away.
    fn shift(&mut self, values: &ArrayRef, sign: f64) {
        for value in values.as_primitive::<Float64Type>().iter().flatten() {
            self.count = self.count.wrapping_add_signed(sign as i64);
            let before = sign * (value - self.mean);
            self.mean += before / self.count as f64;
            self.squares += before * (value - self.mean);
            if self.count == 0 {
                (self.mean, self.squares) = (0.0, 0.0);
            }
        }
    }
}

impl Accumulator for Spread {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.shift(&values[0], 1.0);
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.shift(&values[0], -1.0);
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let freedom = self.count.checked_sub(self.is_sample.into()).filter(|&own| own > 0);
        // Taking values away can leave a little less than nothing.
        let squares = if self.count == 1 || self.squares < 0.0 { 0.0 } else { self.squares };
        Ok(freedom
            .map(|own| squares / own as f64)
            .map(|own| if self.is_root { own.sqrt() } else { own })
            .into())
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.count.into(), self.mean.into(), self.squares.into()])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        if self.count > 0 || states[0].len() != 1 {
            return internal_err!("only a fresh accumulator takes up a state");
        }
        self.count = states[0].as_primitive::<UInt64Type>().value(0);
        [self.mean, self.squares] =
            [1, 2].map(|place| states[place].as_primitive::<Float64Type>().value(0));
        Ok(())
    }
}
