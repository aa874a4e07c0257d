//! Aggregates over a frame that moves along rows, in O(1) a row.
//!
//! Nothing is ever subtracted from a running total, since one 1e18, NaN or infinity would then
//! spoil every later frame. Partial aggregates are only merged, by the method of *two stacks*:
//!
//! ```text
//!            start           split          end
//! rows  ─ ─ ─ ┼───────────────┼──────────────┼ ─ ─ ─
//!             front: for each │ back: one partial, to which
//!             row, a partial  │ rows are added as they enter
//!             from it to split│
//! ```
//!
//! A frame is one partial of the front merged with the back. When `start` reaches `split`, the
//! frame's rows become the new front. So each row is merged twice, and a result is made only of
//! the rows in its frame.

use std::ops::Range;

/// An aggregate of numbered rows, whose partial results can be merged.
pub trait Mergeable {
    type Partial: Copy;

    /// The partial of no rows.
    const EMPTY: Self::Partial;

    fn of_row(&self, row: usize) -> Self::Partial;

    /// Merges two partials. All the rows of `earlier` come before those of `later`.
    fn merge(&self, earlier: Self::Partial, later: Self::Partial) -> Self::Partial;
}

/// Gives the partial of each frame in turn. It is quick while neither end of the frames goes back.
pub struct Slider<'a, A: Mergeable> {
    aggregate: &'a A,
    split: usize,
    /// The partial of the `n + 1` rows before the split, at index `n`.
    front: Vec<A::Partial>,
    back: A::Partial,
    back_end: usize,
}

impl<'a, A: Mergeable> Slider<'a, A> {
    /// Creates a slider. `split` is 0, or the [split](Self::split) at which another slider stopped.
    /// That is all the state there is: from the same rows and split come the same results, to the
    /// bit.
    pub fn new(aggregate: &'a A, split: usize) -> Self {
        Self { aggregate, split, front: Vec::new(), back: A::EMPTY, back_end: split }
    }

    pub fn split(&self) -> usize {
        self.split
    }

    #[inline(always)]
    pub fn partial(&mut self, frame: Range<usize>) -> A::Partial {
        let aggregate = self.aggregate;
        if frame.is_empty() {
            return A::EMPTY;
        }
        if frame.start >= self.split || frame.end < self.split {
            self.split = frame.end;
            self.front.clear();
            self.back = A::EMPTY;
            self.back_end = self.split;
        } else if frame.end < self.back_end {
            self.back = A::EMPTY;
            self.back_end = self.split;
        }
        let needed = self.split - frame.start;
        while self.front.len() < needed {
            let row = aggregate.of_row(self.split - 1 - self.front.len());
            self.front.push(aggregate.merge(row, self.front.last().copied().unwrap_or(A::EMPTY)));
        }
        for row in self.back_end..frame.end {
            self.back = aggregate.merge(self.back, aggregate.of_row(row));
        }
        self.back_end = frame.end;
        aggregate.merge(self.front[needed - 1], self.back)
    }
}

/// A sum of floats, which keeps what each addition rounds away.
#[derive(Clone, Copy)]
pub struct FloatSum {
    pub count: u64,
    rounded: f64,
    lost: f64,
}

impl FloatSum {
    pub const EMPTY: Self = Self { count: 0, rounded: 0.0, lost: 0.0 };

    pub fn of(value: f64) -> Self {
        Self { count: 1, rounded: value, lost: 0.0 }
    }

    /// Adds two sums, and finds the rounding error by Knuth's two-sum.
    #[inline]
    pub fn merge(self, later: Self) -> Self {
        let rounded = self.rounded + later.rounded;
        let share = rounded - self.rounded;
        let lost = (self.rounded - (rounded - share)) + (later.rounded - share);
        Self { count: self.count + later.count, rounded, lost: self.lost + later.lost + lost }
    }

    pub fn total(self) -> f64 {
        if self.rounded.is_finite() { self.rounded + self.lost } else { self.rounded }
    }
}

/// Sums of the first three powers of values, measured from the first of them.
///
/// Measured from zero, the squares of large values would swamp their spread. Measured from one of
/// the values, they lose few digits, and equal values have a spread of exactly zero.
#[derive(Clone, Copy, Debug)]
pub struct Moments {
    pub count: f64,
    pivot: f64,
    powers: [f64; 3],
}

/// The distance of a value from itself: zero, or NaN for a value that is not finite.
fn no_distance(value: f64) -> f64 {
    if value.is_finite() { 0.0 } else { f64::NAN }
}

/// A sum of squares that rounding has left a little below zero is zero.
fn not_negative(squares: f64) -> f64 {
    if squares < 0.0 { 0.0 } else { squares }
}

impl Moments {
    pub const EMPTY: Self = Self { count: 0.0, pivot: 0.0, powers: [0.0; 3] };

    pub fn of(value: f64) -> Self {
        Self { count: 1.0, pivot: value, powers: [no_distance(value); 3] }
    }

    /// The moments of `count` values with these sums of powers about their `mean`.
    pub fn about_mean(count: f64, mean: f64, squares: f64, cubes: f64) -> Self {
        Self { count, pivot: mean, powers: [0.0, squares, cubes] }
    }

    #[inline]
    pub fn merge(self, later: Self) -> Self {
        if self.count == 0.0 || later.count == 0.0 {
            return if self.count == 0.0 { later } else { self };
        }
        let gap = later.pivot - self.pivot;
        let count = later.count;
        let [first, second, third] = later.powers;
        let powers = [
            self.powers[0] + (first + count * gap),
            self.powers[1] + (second + gap * (2.0 * first + count * gap)),
            self.powers[2] + (third + gap * (3.0 * second + gap * (3.0 * first + count * gap))),
        ];
        Self { count: self.count + count, pivot: self.pivot, powers }
    }

    /// The sum of squares about the mean.
    pub fn squares(self) -> f64 {
        let [first, second, _] = self.powers;
        if second.is_infinite() {
            second
        } else {
            not_negative(second - first * first / self.count)
        }
    }

    /// The sum of cubes about the mean.
    pub fn cubes(self) -> f64 {
        let [first, second, third] = self.powers;
        let mean = first / self.count;
        third - mean * (3.0 * second - 2.0 * mean * first)
    }

    pub fn mean(self) -> f64 {
        self.pivot + self.powers[0] / self.count
    }

    /// The sample skewness, corrected for bias, if the values have one.
    pub fn skewness(self) -> Option<f64> {
        let n = self.count;
        let squares = self.squares();
        let is_defined = n > 2.0 && (squares > 0.0 || squares.is_nan());
        let bias = (n * (n - 1.0)).sqrt() / (n - 2.0);
        is_defined.then(|| bias * (self.cubes() / n) / (squares / n).powf(1.5))
    }
}

/// [`Moments`] with the sum of the fourth powers too.
#[derive(Clone, Copy)]
pub struct FourMoments {
    lower: Moments,
    fourth: f64,
}

impl FourMoments {
    pub fn of(value: f64) -> Self {
        Self { lower: Moments::of(value), fourth: no_distance(value) }
    }

    /// Merges the moments of two runs of values, neither of which is empty.
    #[inline]
    pub fn merge(self, later: Self) -> Self {
        let gap = later.lower.pivot - self.lower.pivot;
        let [first, second, third] = later.lower.powers;
        let moved =
            4.0 * third + gap * (6.0 * second + gap * (4.0 * first + later.lower.count * gap));
        Self {
            lower: self.lower.merge(later.lower),
            fourth: self.fourth + (later.fourth + gap * moved),
        }
    }

    pub fn count(self) -> f64 {
        self.lower.count
    }

    /// The fourth moment about the mean over the square of the second. `None` unless the values vary.
    pub fn standardized(self) -> Option<f64> {
        let [first, second, third] = self.lower.powers;
        let mean = first / self.count();
        let fourth =
            self.fourth - mean * (4.0 * third - mean * (6.0 * second - 3.0 * mean * first));
        let squares = self.lower.squares();
        (squares != 0.0).then(|| self.count() * fourth / (squares * squares))
    }
}

/// Sums, squares and products of (x, y) pairs, measured from the first pair as in [`Moments`].
#[derive(Clone, Copy)]
pub struct Comoments {
    pub count: f64,
    /// The first pair, from which the sums are measured.
    pub pivots: [f64; 2],
    pub sums: [f64; 2],
    pub squares: [f64; 2],
    pub products: f64,
}

impl Comoments {
    pub const EMPTY: Self =
        Self { count: 0.0, pivots: [0.0; 2], sums: [0.0; 2], squares: [0.0; 2], products: 0.0 };

    pub fn of(x: f64, y: f64) -> Self {
        let sums = [x, y].map(no_distance);
        Self { count: 1.0, pivots: [x, y], sums, squares: sums, products: sums[0] + sums[1] }
    }

    #[inline]
    pub fn merge(self, later: Self) -> Self {
        if self.count == 0.0 || later.count == 0.0 {
            return if self.count == 0.0 { later } else { self };
        }
        let gaps = [0, 1].map(|axis| later.pivots[axis] - self.pivots[axis]);
        let moved = [0, 1].map(|axis| later.sums[axis] + later.count * gaps[axis]);
        let squares = |axis: usize| {
            self.squares[axis]
                + (later.squares[axis] + gaps[axis] * (later.sums[axis] + moved[axis]))
        };
        Self {
            count: self.count + later.count,
            pivots: self.pivots,
            sums: [0, 1].map(|axis| self.sums[axis] + moved[axis]),
            squares: [0, 1].map(squares),
            products: self.products
                + (later.products + gaps[0] * moved[1] + gaps[1] * later.sums[0]),
        }
    }

    /// Adds one pair. This equals merging it, in fewer steps.
    #[inline]
    pub fn add(&mut self, x: f64, y: f64) {
        if self.count == 0.0 {
            self.pivots = [x, y];
        }
        let x = x - self.pivots[0];
        let y = y - self.pivots[1];
        self.count += 1.0;
        self.sums = [self.sums[0] + x, self.sums[1] + y];
        self.squares = [self.squares[0] + x * x, self.squares[1] + y * y];
        self.products += x * y;
    }

    pub fn means(self) -> [f64; 2] {
        [0, 1].map(|axis| self.pivots[axis] + self.sums[axis] / self.count)
    }

    /// The sums of squares about the means.
    pub fn spreads(self) -> [f64; 2] {
        [0, 1].map(|axis| not_negative(self.squares[axis] - self.sums[axis].powi(2) / self.count))
    }

    /// The sum of products about the means.
    pub fn cospread(self) -> f64 {
        self.products - self.sums[0] * self.sums[1] / self.count
    }

    /// The correlation coefficient. `None` unless both x and y vary.
    pub fn correlation(self) -> Option<f64> {
        let [x, y] = self.spreads();
        let is_defined = self.count > 1.0 && x != 0.0 && y != 0.0;
        is_defined.then(|| (self.cospread() / (x.sqrt() * y.sqrt())).clamp(-1.0, 1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An aggregate whose partial is its range of rows, if they were merged in order and none was
    /// left out.
    struct Rows;

    impl Mergeable for Rows {
        type Partial = Option<(usize, usize)>;
        const EMPTY: Self::Partial = None;

        fn of_row(&self, row: usize) -> Self::Partial {
            Some((row, row + 1))
        }

        fn merge(&self, earlier: Self::Partial, later: Self::Partial) -> Self::Partial {
            let Some((earlier, later)) = earlier.zip(later) else { return earlier.or(later) };
            assert_eq!(earlier.1, later.0);
            Some((earlier.0, later.1))
        }
    }

    #[test]
    fn a_result_has_the_rows_of_its_frame_and_no_others() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut slider = Slider::new(&Rows, 0);
        let mut start = 0usize;
        let mut end = 0usize;
        for _ in 0..100_000 {
            start = start.saturating_add_signed(rng.isize(-1..3));
            end = end.saturating_add_signed(rng.isize(-1..3)).clamp(start, start + 20);
            if rng.u8(..) < 8 {
                slider = Slider::new(&Rows, slider.split());
            }
            assert_eq!(slider.partial(start..end), (start < end).then_some((start, end)));
        }
    }

    #[test]
    fn a_large_mean_costs_no_digits() {
        let values = [4.0, 7.0, 13.0, 16.0].map(|value| 1e12 + value);
        let moments = values.map(Moments::of).into_iter().fold(Moments::EMPTY, Moments::merge);
        assert_eq!((moments.squares(), moments.cubes()), (90.0, 0.0));
        let pairs = values.map(|x| Comoments::of(x, -2.0 * x));
        let pairs = pairs[0].merge(pairs[1]).merge(pairs[2].merge(pairs[3]));
        assert_eq!((pairs.spreads(), pairs.cospread()), ([90.0, 360.0], -180.0));
    }

    #[test]
    fn a_sum_keeps_what_large_terms_round_away() {
        let terms = [1e18, 1.0, -1e18, 2.0].map(FloatSum::of);
        assert_eq!(terms.into_iter().fold(FloatSum::EMPTY, FloatSum::merge).total(), 3.0);
    }
}
