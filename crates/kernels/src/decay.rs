//! Means and deviations whose weights fall exponentially with age.

/// Weighted sums of some values, as they stand at the position of the last. A position is a count
/// of rows, or a time.
#[derive(Clone, Copy, Debug)]
pub struct Decayed {
    pub position: i64,
    pub weights: f64,
    /// The sum of the products of each two different weights. It measures how many values count.
    pub pairs: f64,
    pub mean: f64,
    /// The weighted sum of squares about the mean.
    pub squares: f64,
}

/// How quickly weights fall.
#[derive(Clone, Copy, Debug)]
pub enum Decay {
    /// Each step keeps this share of a weight.
    PerRow(f64),
    /// A weight halves in this many ticks.
    HalfLife(f64),
}

impl Decay {
    /// Merges the sums of earlier values with those of later ones.
    #[inline]
    pub fn merge(self, earlier: Decayed, later: Decayed) -> Decayed {
        let kept = match (self, later.position.abs_diff(earlier.position)) {
            (Self::PerRow(share), 1) => share,
            (Self::PerRow(share), steps) => share.powf(steps as f64),
            (Self::HalfLife(ticks), age) => (-(age as f64) / ticks).exp2(),
        };
        let old = earlier.weights * kept;
        if old == 0.0 {
            return later;
        }
        let weights = old + later.weights;
        let gap = later.mean - earlier.mean;
        let share = later.weights / weights;
        Decayed {
            position: later.position,
            weights,
            pairs: earlier.pairs * kept * kept + later.pairs + old * later.weights,
            mean: if gap.is_finite() {
                earlier.mean + gap * share
            } else {
                earlier.mean + later.mean
            },
            squares: earlier.squares * kept + later.squares + gap * gap * old * share,
        }
    }
}

impl Decayed {
    pub fn of(value: f64, position: i64) -> Self {
        Self { position, weights: 1.0, pairs: 0.0, mean: value, squares: 0.0 }
    }

    /// The standard deviation, corrected for bias. One value has none.
    pub fn deviation(self) -> Option<f64> {
        (self.pairs > 0.0).then(|| (self.squares * self.weights / (2.0 * self.pairs)).sqrt())
    }
}
