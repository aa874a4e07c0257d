//! Our own accumulators, for the aggregates whose results DataFusion's get wrong.
//!
//! Checkpoints hold their states, so each accepts a state in the layout that DataFusion's gives.

use std::cmp::Ordering;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{cast, concat};
use arrow::datatypes::{Float64Type, UInt64Type};
use datafusion_common::{Result, ScalarValue, internal_err};
use datafusion_expr::Accumulator;
use thence_functions::external;
use thence_functions::order::{ASCENDING, canonical, sort_form};
use thence_kernels::sliding::Comoments;

/// Variance and standard deviation, by Welford's method. DataFusion's accumulator multiplies the
/// mean by the count and divides again when it restores a state, so the last digits of a stream
/// would depend on when its checkpoints fell.
#[derive(Debug, Default)]
pub struct Dispersion {
    is_sample: bool,
    is_root: bool,
    count: u64,
    mean: f64,
    squares: f64,
}

impl Dispersion {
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

    /// Returns the statistic for `count` values with this sum of squares about their mean.
    pub fn of(&self, count: u64, squares: f64) -> Option<f64> {
        let freedom = count.checked_sub(self.is_sample.into()).filter(|&freedom| freedom > 0)?;
        let variance = squares / freedom as f64;
        Some(if self.is_root { variance.sqrt() } else { variance })
    }
}

impl Accumulator for Dispersion {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for value in values[0].as_primitive::<Float64Type>().iter().flatten() {
            self.count += 1;
            let before = value - self.mean;
            self.mean += before / self.count as f64;
            self.squares += before * (value - self.mean);
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.of(self.count, self.squares).into())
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
            [1, 2].map(|index| states[index].as_primitive::<Float64Type>().value(0));
        Ok(())
    }
}

/// `min` or `max`, by [SQL's order](thence_functions::order).
#[derive(Debug)]
pub struct Extreme {
    pub wanted: Ordering,
    pub best: ScalarValue,
}

impl Accumulator for Extreme {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        // A running extreme is updated once for each row, so doubles avoid allocating an array.
        if let ScalarValue::Float64(best) = &mut self.best {
            for value in canonical(&values[0]).as_primitive::<Float64Type>().iter().flatten() {
                if best.is_none_or(|best| value.total_cmp(&best) == self.wanted) {
                    *best = Some(value);
                }
            }
            return Ok(());
        }
        let candidates = canonical(&concat(&[
            &self.best.to_array()?,
            &cast(&values[0], &self.best.data_type())?,
        ])?);
        let keys = sort_form(&candidates).map_err(external)?;
        let compare = arrow::array::make_comparator(&keys, &keys, ASCENDING)?;
        let better = |best, row| if compare(row, best) == self.wanted { row } else { best };
        if let Some(row) = (0..keys.len()).filter(|&row| keys.is_valid(row)).reduce(better) {
            self.best = ScalarValue::try_from_array(&candidates, row)?.compacted();
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.best.clone())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.best.clone()])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.best.size()
    }
}

/// Returns the formula of the two-argument statistic called `name`, whose SQL arguments are y and
/// then x.
pub fn of_pairs(name: &str) -> Option<fn(Comoments) -> Option<f64>> {
    fn slope(pairs: Comoments) -> Option<f64> {
        let [x, _] = pairs.spreads();
        (x != 0.0).then(|| pairs.cospread() / x)
    }
    Some(match name {
        "corr" => Comoments::correlation,
        "covar_pop" => |pairs| Some(pairs.cospread() / pairs.count),
        "covar_samp" => |pairs| (pairs.count > 1.0).then(|| pairs.cospread() / (pairs.count - 1.0)),
        "regr_sxx" => |pairs| Some(pairs.spreads()[0]),
        "regr_syy" => |pairs| Some(pairs.spreads()[1]),
        "regr_sxy" => |pairs| Some(pairs.cospread()),
        "regr_slope" => slope,
        "regr_intercept" => |pairs| Some(pairs.means()[1] - slope(pairs)? * pairs.means()[0]),
        "regr_r2" => |pairs| {
            slope(pairs).map(|slope| {
                pairs.correlation().map_or(if slope.is_nan() { slope } else { 1.0 }, |r| r * r)
            })
        },
        _ => return None,
    })
}

/// A running covariance or regression, by Welford's method. Unlike DataFusion's accumulators, it
/// takes up a saved state as it is.
#[derive(Debug)]
pub struct Regression {
    finish: fn(Comoments) -> Option<f64>,
    /// Whether the state leaves out the squares.
    is_covariance: bool,
    count: u64,
    /// These two have x first, and then y.
    means: [f64; 2],
    squares: [f64; 2],
    products: f64,
}

impl Regression {
    pub fn named(name: &str) -> Option<Self> {
        let finish = match name {
            "regr_avgx" => |pairs: Comoments| Some(pairs.means()[0]),
            "regr_avgy" => |pairs: Comoments| Some(pairs.means()[1]),
            "corr" => return None,
            _ => of_pairs(name)?,
        };
        let is_covariance = name.starts_with("covar");
        Some(Self {
            finish,
            is_covariance,
            count: 0,
            means: [0.0; 2],
            squares: [0.0; 2],
            products: 0.0,
        })
    }
}

impl Accumulator for Regression {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let [ys, xs] = [0, 1].map(|argument| values[argument].as_primitive::<Float64Type>());
        for pair in xs.iter().zip(ys).filter_map(|(x, y)| Some([x?, y?])) {
            self.count += 1;
            let before = [0, 1].map(|axis| pair[axis] - self.means[axis]);
            for axis in 0..2 {
                self.means[axis] += before[axis] / self.count as f64;
                self.squares[axis] += before[axis] * (pair[axis] - self.means[axis]);
            }
            self.products += before[0] * (pair[1] - self.means[1]);
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let Self { count, means, squares, products, .. } = *self;
        let pairs =
            Comoments { count: count as f64, pivots: means, sums: [0.0; 2], squares, products };
        Ok((count > 0).then(|| (self.finish)(pairs)).flatten().into())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let Self { means: [x, y], squares: [xx, yy], products, .. } = *self;
        let floats =
            if self.is_covariance { vec![y, x, products] } else { vec![x, y, xx, yy, products] };
        Ok([self.count.into()].into_iter().chain(floats.into_iter().map(Into::into)).collect())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let float = |state: &ArrayRef| state.as_primitive::<Float64Type>().value(0);
        (self.means, self.squares, self.products) =
            match states[1..].iter().map(float).collect::<Vec<_>>()[..] {
                _ if self.count > 0 => {
                    return internal_err!("only a fresh accumulator takes up a state");
                }
                [y, x, products] => ([x, y], [0.0; 2], products),
                [x, y, xx, yy, products] => ([x, y], [xx, yy], products),
                _ => return internal_err!("a saved regression has an unknown layout"),
            };
        self.count = states[0].as_primitive::<UInt64Type>().value(0);
        Ok(())
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}
