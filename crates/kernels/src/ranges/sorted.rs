//! Many searches of one ascending list of values.
//!
//! The span from the least value to the greatest is cut into equal *slots*, and a directory gives the
//! first value of each. A search then takes only as many steps as the fullest slot needs. Times are
//! spread evenly enough for that to be two or three, however long the list is. At worst it is a
//! plain binary search.

use std::hint::select_unpredictable;

/// How many binary searches take their steps in turn, so that none waits for another's loads.
const LANES: usize = 8;

/// A shorter list is searched as quickly without a directory.
const FEWEST_FOR_DIRECTORY: usize = 64;

#[derive(Default)]
pub(super) struct SortedValues {
    values: Vec<i64>,
    /// For each slot, an index from which `width` values take in all of the slot's.
    starts: Vec<u32>,
    width: usize,
    /// A slot spans two to this power.
    shift: u32,
}

impl SortedValues {
    /// Takes at least one value, in ascending order, and prepares for this many `searches`.
    pub fn fill(&mut self, values: impl Iterator<Item = i64>, searches: usize) {
        self.values.clear();
        self.values.extend(values);
        let Self { values, starts, .. } = self;
        let count = values.len();
        starts.clear();
        self.width = count;
        if count < FEWEST_FOR_DIRECTORY || searches < count / 2 {
            return;
        }
        let least = values[0];
        let span = values[count - 1].abs_diff(least);
        let shift = (u64::BITS - span.leading_zeros()).saturating_sub(count.ilog2() + 1);
        starts.resize((span >> shift) as usize + 1, 0);
        values.iter().for_each(|value| starts[(value.abs_diff(least) >> shift) as usize] += 1);
        let width = starts.iter().copied().fold(1, u32::max);
        let mut before = 0;
        for start in starts {
            before += std::mem::replace(start, before.min(count as u32 - width));
        }
        self.width = width as usize;
        self.shift = shift;
    }

    /// Calls `take` on each target, with the number of values that pass its query. A value must pass
    /// if it is below the query, and fail if it is above.
    #[inline]
    pub fn count<T>(
        &self,
        targets: &mut [T],
        query: impl Fn(usize) -> i64,
        passes: impl Fn(i64, i64) -> bool,
        take: impl Fn(&mut T, u32),
    ) {
        let Self { values, starts, width, shift } = self;
        let least = values[0];
        let start = |query: i64| {
            let slot = query.max(least).abs_diff(least) >> shift;
            starts[slot.min(starts.len() as u64 - 1) as usize] as usize
        };
        for (chunk, targets) in targets.chunks_mut(LANES).enumerate() {
            let queries: [i64; LANES] =
                std::array::from_fn(|lane| query(chunk * LANES + lane.min(targets.len() - 1)));
            let mut bases = if starts.is_empty() { [0; LANES] } else { queries.map(start) };
            let mut size = *width;
            while size > 1 {
                let half = size / 2;
                for (base, query) in bases.iter_mut().zip(queries) {
                    let middle = *base + half;
                    *base = select_unpredictable(passes(values[middle], query), middle, *base);
                }
                size -= half;
            }
            for ((target, base), query) in targets.iter_mut().zip(bases).zip(queries) {
                take(target, base as u32 + u32::from(passes(values[base], query)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::SortedValues;

    #[test]
    fn counts_agree_with_a_binary_search_however_the_values_are_spread() {
        let spreads: [fn(i64) -> i64; 5] = [
            |index| index * 7 - 300,
            |index| index / 40,
            |index| index.pow(7),
            |_| 5,
            |index| [i64::MIN, index, i64::MAX][index as usize / 70],
        ];
        for spread in spreads {
            let values: Vec<i64> = (0..200).map(spread).collect();
            let near = |value: &i64| [-1, 0, 1].map(|step| value.saturating_add(step));
            let queries: Vec<i64> =
                values.iter().flat_map(near).chain([i64::MIN, i64::MAX]).collect();
            let mut sorted = SortedValues::default();
            sorted.fill(values.iter().copied(), queries.len());
            for passes in [|value, query| value < query, |value: i64, query: i64| value <= query] {
                let mut counts = vec![0; queries.len()];
                sorted.count(&mut counts, |index| queries[index], passes, |to, count| *to = count);
                let expected =
                    |&query| values.partition_point(|&value| passes(value, query)) as u32;
                assert_eq!(counts, queries.iter().map(expected).collect::<Vec<_>>());
            }
        }
    }
}
