//! Each way of searching, against trying every pair.

use std::convert::Infallible;

use super::*;
use crate::{NO_KEY, RowsByKey};

/// Random rows with up to four bounds. Some follow the first bound's columns, and some do not.
struct Case {
    left_keys: Vec<u32>,
    right_keys: Vec<u32>,
    /// Each bound's axis, values and limits.
    columns: Vec<(usize, Vec<i64>, Vec<i64>)>,
    weights: Vec<i64>,
    lefts: RowsByKey,
    rights: RowsByKey,
}

impl Case {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let keys = random.u32(1..4);
        let spread = [3, 40, 1_000][random.usize(..3)];
        let mut ids = |most| -> Vec<u32> {
            let id = |random: &mut fastrand::Rng| {
                if random.u8(..20) == 0 { NO_KEY } else { random.u32(..keys) }
            };
            (0..random.usize(..most)).map(|_| id(&mut random)).collect()
        };
        let left_keys = ids(200);
        let right_keys = ids(400);
        let column = |random: &mut fastrand::Rng, rows: usize| -> Vec<i64> {
            (0..rows).map(|_| random.i64(0..spread)).collect()
        };
        let times = column(&mut random, left_keys.len());
        let mut axes = [(); 3].map(|()| column(&mut random, right_keys.len()));
        if random.bool() {
            axes[0].sort_unstable();
        }
        let mut columns = Vec::new();
        for _ in 0..random.usize(..5) {
            let axis = random.usize(..3);
            let flip = -i64::from(random.bool());
            let limits =
                if random.bool() { times.clone() } else { column(&mut random, times.len()) };
            let shift = random.i64(0..spread / 2) * if flip == 0 { 1 } else { -1 };
            let values = axes[axis].iter().map(|value| value ^ flip).collect();
            columns.push((
                axis,
                values,
                limits.iter().map(|limit| (limit + shift) ^ flip).collect(),
            ));
        }
        let mut lefts = RowsByKey::new(&left_keys, keys as usize);
        lefts.sort_by(&times);
        let rights = RowsByKey::new(&right_keys, keys as usize);
        let weights = column(&mut random, right_keys.len());
        Self { left_keys, right_keys, columns, weights, lefts, rights }
    }

    fn bounds(&self) -> Vec<Bound<'_>> {
        self.columns
            .iter()
            .map(|(axis, values, limits)| Bound { axis: *axis, values, limits })
            .collect()
    }

    fn in_range(&self, left: usize) -> Vec<u32> {
        let key = self.left_keys[left];
        let matches = |&right: &usize| {
            key != NO_KEY
                && self.right_keys[right] == key
                && self.columns.iter().all(|(_, values, limits)| values[right] <= limits[left])
        };
        (0..self.right_keys.len()).filter(matches).map(|right| right as u32).collect()
    }

    fn sorted_weights(&self, left: usize) -> Vec<i64> {
        let mut weights: Vec<i64> =
            self.in_range(left).iter().map(|&right| self.weights[right as usize]).collect();
        weights.sort_unstable();
        weights
    }
}

fn each_case(test: impl Fn(&Case, RangeSearch<'_>, u64)) {
    for seed in 0..300 {
        let case = Case::new(seed);
        test(
            &case,
            RangeSearch { bounds: &case.bounds(), lefts: &case.lefts, rights: &case.rights },
            seed,
        );
    }
}

#[test]
fn a_cover_sums_and_picks_the_rows_in_range() {
    each_case(|case, search, seed| {
        let mut sums = vec![0; case.left_keys.len()];
        let mut least = vec![NO_RANK; sums.len()];
        let Ok(()) = search.cover(|cover| {
            cover.add(|right| case.weights[right] + 1, &mut sums);
            cover.pick(|right| case.weights[right] as u128, &mut least);
            Ok::<_, Infallible>(())
        });
        for left in 0..sums.len() {
            let weights = case.sorted_weights(left);
            assert_eq!(
                sums[left],
                weights.iter().map(|weight| weight + 1).sum::<i64>(),
                "seed {seed}"
            );
            assert_eq!(
                least[left],
                weights.first().map_or(NO_RANK, |&least| least as u128),
                "seed {seed}"
            );
        }
    });
}

#[test]
fn a_distinct_cover_has_each_value_once() {
    each_case(|case, search, seed| {
        let mut sums = vec![0; case.left_keys.len()];
        let Ok(()) = search.cover_distinct(&case.weights, |cover| {
            cover.add(|right| case.weights[right] + 1, &mut sums);
            Ok::<_, Infallible>(())
        });
        for (left, &sum) in sums.iter().enumerate() {
            let mut weights = case.sorted_weights(left);
            weights.dedup();
            assert_eq!(sum, weights.iter().map(|weight| weight + 1).sum::<i64>(), "seed {seed}");
        }
    });
}

#[test]
fn a_selection_finds_the_value_of_its_rank() {
    each_case(|case, search, seed| {
        let ranks = |left: u32| [left % 3, left % 40];
        let wanted = |left| {
            (0..).zip(ranks(left)).map(move |(nth, rank)| Selection {
                left,
                rank,
                slot: 2 * left + nth,
            })
        };
        let mut found = vec![None; 2 * case.left_keys.len()];
        let keep =
            |slot: u32, right: u32| found[slot as usize] = Some(case.weights[right as usize]);
        let Ok(()) = search.select(&case.weights, wanted, keep, || Ok::<_, Infallible>(()));
        for (left, found) in found.chunks(2).enumerate() {
            let weights = case.sorted_weights(left);
            let expected = ranks(left as u32).map(|rank| weights.get(rank as usize).copied());
            assert_eq!(found, expected, "seed {seed}");
        }
    });
}

#[test]
fn an_index_lists_the_rows_in_range() {
    each_case(|case, search, seed| {
        let columns: Vec<&[i64]> = search.bounds.iter().map(|bound| bound.values).collect();
        if columns.is_empty() {
            return;
        }
        let index = RangeIndex::new(case.rights.clone(), &columns);
        for wanted in [Wanted::All, Wanted::First(1), Wanted::First(5), Wanted::Any] {
            let mut lookup = Lookup::new(&index, wanted);
            // In this order, neighbours often have the same rows in range.
            for left in case.lefts.all().iter().map(|&left| left as usize) {
                let limits = search.bounds.iter().map(|bound| bound.limits[left]);
                let found = lookup.find(case.left_keys[left], limits);
                let all = case.in_range(left);
                match wanted {
                    Wanted::All => assert_eq!(found, all, "seed {seed}"),
                    Wanted::First(count) => {
                        assert_eq!(found, &all[..count.min(all.len())], "seed {seed}")
                    }
                    Wanted::Any => {
                        assert_eq!(found.len(), all.len().min(1), "seed {seed}");
                        assert!(found.iter().all(|row| all.contains(row)), "seed {seed}");
                    }
                }
            }
        }
    });
}
