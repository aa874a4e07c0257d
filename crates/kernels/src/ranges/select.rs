//! Finds the k-th value in each left row's range, for medians and quantiles.
//!
//! The right rows are halved by value. A count of each left row's rows in the lower half says which
//! half has its k-th, and all the left rows go down together.

use super::bound::{Bound, all_hold};
use super::cover::Cover;
use super::search::{CoverBuilder, RangeSearch, pivot};
use crate::rows_by_key::sort_rows;

/// Among this many right rows or fewer, the k-th is found by trying them in order.
const FEW_ROWS: usize = 48;

/// A request for one right row of a left row.
#[derive(Clone, Copy)]
pub struct Selection {
    pub left: u32,
    /// How many rows in range come before it, in order of value.
    pub rank: u32,
    /// The caller's name for the request.
    pub slot: u32,
}

struct Selector<'a, E> {
    bounds: &'a [Bound<'a>],
    values: &'a [i64],
    builder: CoverBuilder,
    counts: Vec<u32>,
    found: &'a mut dyn FnMut(u32, u32),
    check: &'a dyn Fn() -> Result<(), E>,
}

impl RangeSearch<'_> {
    /// Calls `found` with the slot and the right row of each selection that `wanted` gives for a left
    /// row, unless its range has too few rows. `check` is called often, and may stop the search.
    pub fn select<E, Wanted: IntoIterator<Item = Selection>>(
        self,
        values: &[i64],
        wanted: impl Fn(u32) -> Wanted,
        mut found: impl FnMut(u32, u32),
        check: impl Fn() -> Result<(), E>,
    ) -> Result<(), E> {
        let left_rows = self.lefts.all().iter().max().map_or(0, |&last| last as usize + 1);
        let mut selector = Selector {
            bounds: self.bounds,
            values,
            builder: CoverBuilder::default(),
            counts: vec![0; left_rows],
            found: &mut found,
            check: &check,
        };
        for (lefts, rights) in self.keys() {
            let mut rights = rights.to_vec();
            if let Some(first) = self.bounds.first() {
                sort_rows(&mut rights, first.values, &mut Vec::new());
            }
            selector.select(lefts.iter().flat_map(|&left| wanted(left)).collect(), rights)?;
        }
        Ok(())
    }
}

impl<E> Selector<'_, E> {
    /// Answers `selections`, in which those of one left row are neighbours.
    fn select(&mut self, selections: Vec<Selection>, mut rights: Vec<u32>) -> Result<(), E> {
        if selections.is_empty() {
            return Ok(());
        }
        let Self { bounds, values, builder, counts, check, .. } = self;
        if rights.len() <= FEW_ROWS {
            rights.sort_unstable_by_key(|&right| values[right as usize]);
            for Selection { left, rank, slot } in selections {
                let mut in_range = rights.iter().filter(|&&right| all_hold(bounds, left, right));
                in_range.nth(rank as usize).into_iter().for_each(|&row| (self.found)(slot, row));
            }
            return Ok(());
        }
        // No two rows have the same key, so there are rows on both sides of the pivot.
        let key = |right: u32| (values[right as usize], right);
        let pivot = pivot(&rights, key);
        let (lower, upper): (Vec<u32>, Vec<u32>) =
            rights.into_iter().partition(|&right| key(right) <= pivot);

        let mut lefts: Vec<u32> = selections.iter().map(|selection| selection.left).collect();
        lefts.dedup();
        lefts.iter().for_each(|&left| counts[left as usize] = 0);
        let count = &mut |cover: &mut Cover| {
            cover.add(|_| 1, counts);
            check()
        };
        builder.divide(bounds, &lefts, &lower, count)?;
        builder.flush(count)?;
        drop(lefts);

        let count = |selection: &Selection| counts[selection.left as usize];
        let (in_lower, mut in_upper): (Vec<_>, Vec<_>) =
            selections.into_iter().partition(|selection| selection.rank < count(selection));
        in_upper.iter_mut().for_each(|selection| selection.rank -= count(selection));
        self.select(in_lower, lower)?;
        self.select(in_upper, upper)
    }
}
