//! Exact sums of one batch by group, in float arithmetic, which is quicker than [`GroupSums`].
//!
//! Each value is split into a multiple of a coarse power of two and a multiple of a fine one. Those
//! powers leave so much room that no sum of a batch's multiples is ever rounded. Only a value that is
//! far smaller than the batch's largest has bits left over, and they take the slower way.

use super::GroupSums;

/// Below this many rows for each group, the bins cost more than they save.
const ROWS_PER_GROUP: usize = 8;

/// Past these powers of two an anchor could overflow, or lose bits.
const POWERS: std::ops::Range<i32> = -800..900;

/// The sums of some values of one batch, on their way to a [`GroupSums`].
pub struct BinnedSums<'a> {
    sums: &'a mut GroupSums,
    /// Adding an anchor and taking it away again rounds a value to a multiple of its bin's power.
    anchors: [f64; 2],
    /// Each group's sum of coarse multiples, and of fine ones.
    bins: Vec<[f64; 2]>,
}

impl<'a> BinnedSums<'a> {
    /// Starts sums to which each of `values` may be added once. `None` if they are too few for
    /// these `groups`, or their largest is extreme or not finite.
    pub fn new(sums: &'a mut GroupSums, values: &[f64], groups: usize) -> Option<Self> {
        if values.len() < ROWS_PER_GROUP * groups.max(1) {
            return None;
        }
        let biased = values.iter().map(|value| (value.to_bits() >> 52) as i16 & 0x7ff).max()?;
        // Every value is less than two to this power.
        let power = Some(i32::from(biased) - 1_022).filter(|power| POWERS.contains(power))?;
        let bin_bits = 51 - values.len().ilog2() as i32;
        let anchors = [1, 2].map(|bin| 1.5 * super::scaled(1.0, power - bin * bin_bits + 52));
        Some(Self { sums, anchors, bins: vec![[0.0; 2]; groups] })
    }

    /// Adds each value to its group, and the results to the [`GroupSums`].
    #[inline]
    pub fn add_all(mut self, terms: impl Iterator<Item = (usize, f64)>) {
        let [coarse_anchor, fine_anchor] = self.anchors;
        let bins = &mut self.bins[..];
        for (group, value) in terms {
            let coarse = (value + coarse_anchor) - coarse_anchor;
            let rest = value - coarse;
            let fine = (rest + fine_anchor) - fine_anchor;
            let [coarse_sum, fine_sum] = bins[group];
            bins[group] = [coarse_sum + coarse, fine_sum + fine];
            if rest != fine {
                add_rarely(self.sums, group, rest - fine);
            }
        }
        for (group, bins) in bins.iter().enumerate() {
            bins.iter().for_each(|&sum| self.sums.add(group, sum));
        }
    }
}

#[cold]
fn add_rarely(sums: &mut GroupSums, group: usize, value: f64) {
    sums.add(group, value);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_left_once_each_value_is_taken_away_again() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..600 {
            let top = random.u64(300..1_900);
            let spread = [0, 3, 30, 299][round % 4];
            let signs = u64::from(round % 3 > 0) << 63;
            // Values with all their bits set come nearest to filling a bin.
            let ones = if round % 5 == 0 { !0 >> 12 } else { 0 };
            let rows = [16, 31, 32, 2_047, 2_048][random.usize(..5)];
            let groups = random.usize(1..3);
            let mut value = || {
                let biased = top - random.u64(..=spread);
                f64::from_bits(random.u64(..) & (signs | !0 >> 12) | ones | biased << 52)
            };
            let values: Vec<f64> = (0..rows).map(|_| value()).collect();
            let terms = || values.iter().enumerate().map(|(row, &value)| (row % groups, value));
            let mut sums = GroupSums::default();
            BinnedSums::new(&mut sums, &values, groups).unwrap().add_all(terms());
            terms().for_each(|(group, value)| sums.add(group, -value));
            let sums = sums.finish(2);
            assert_eq!([sums.float(0), sums.float(1)], [0.0; 2], "round {round}");
        }
    }

    #[test]
    fn extreme_values_are_not_binned() {
        for extreme in [f64::NAN, f64::NEG_INFINITY, f64::MAX, 5e-324] {
            assert!(BinnedSums::new(&mut GroupSums::default(), &[extreme; 64], 1).is_none());
        }
    }
}
