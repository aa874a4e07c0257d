//! Builds the [`Cover`] of the pairs that are in range.
//!
//! If every bound's limits rise or fall along a key's left rows, each right row is seen by one span
//! of them. If every bound's values rise or fall along the right rows, each left row sees one span
//! of those. The data is tested for this, and not the query, so it does not matter how a bound is
//! written.
//!
//! Where neither holds, the right rows are halved by one bound's values, as in a range tree. A left
//! row for which that bound holds throughout a half goes on without it.

use std::ops::Range;

use super::bound::{Bound, all_hold};
use super::cover::{Cover, Spans};
use super::sorted::SortedValues;
use crate::RowsByKey;
use crate::rows_by_key::sort_rows;

/// A cover is handed over once it has this many rows, while they are still in the cache.
const COVER_ROWS: usize = 1 << 13;

/// Up to this many pairs are simply all tried.
const FEW_PAIRS: usize = 512;

/// Both sides' rows by key, and the bounds that a pair of them must meet.
#[derive(Clone, Copy)]
pub struct RangeSearch<'a> {
    pub bounds: &'a [Bound<'a>],
    /// Any order is right, and that of the first bound's limits is fast.
    pub lefts: &'a RowsByKey,
    pub rights: &'a RowsByKey,
}

impl<'a> RangeSearch<'a> {
    /// The left rows and the right rows of each key that has both.
    pub(super) fn keys(self) -> impl Iterator<Item = (&'a [u32], &'a [u32])> {
        let sides = move |key| (self.lefts.of(key), self.rights.of(key));
        let keys = (0..self.lefts.keys()).map(sides);
        keys.filter(|(lefts, rights)| !lefts.is_empty() && !rights.is_empty())
    }

    /// Calls `visit` on covers that together have each pair in range once.
    pub fn cover<E>(self, mut visit: impl FnMut(&Cover) -> Result<(), E>) -> Result<(), E> {
        let mut builder = CoverBuilder::default();
        let visit = &mut |cover: &mut Cover| visit(cover);
        for (lefts, rights) in self.keys() {
            builder.add_key(self.bounds, lefts, rights, visit)?;
        }
        builder.flush(visit)
    }
}

/// What takes each cover when it is full.
pub(super) type Visit<'v, E> = &'v mut dyn FnMut(&mut Cover) -> Result<(), E>;

/// One side of a pair.
#[derive(Clone, Copy)]
pub(super) enum Side {
    Left,
    Right,
}

impl Side {
    fn column<'a>(self, bound: &Bound<'a>) -> &'a [i64] {
        match self {
            Self::Left => bound.limits,
            Self::Right => bound.values,
        }
    }

    /// Whether this side of `bound` only rises, or only falls, along `rows`.
    pub fn is_monotone(self, bound: &Bound<'_>, rows: &[u32]) -> bool {
        let column = self.column(bound);
        let [first, .., last] = *rows else { return true };
        let flip = if column[first as usize] <= column[last as usize] { 0 } else { -1 };
        rows.is_sorted_by_key(|&row| column[row as usize] ^ flip)
    }

    /// The axes of the bounds that are not monotone along `rows`.
    fn loose_axes(self, bounds: &[Bound<'_>], rows: &[u32]) -> Vec<usize> {
        let loose = bounds.iter().filter(|bound| !self.is_monotone(bound, rows));
        let mut axes: Vec<usize> = loose.map(|bound| bound.axis).collect();
        axes.sort_unstable();
        axes.dedup();
        axes
    }
}

impl Spans {
    /// Adds `owners`, each with the span of `members` that are in range of it. The members are of
    /// `side`, there is at least one, and every bound is monotone along them.
    pub(super) fn add_monotone<'b>(
        &mut self,
        bounds: impl IntoIterator<Item = &'b Bound<'b>>,
        owners: &[u32],
        members: &[u32],
        side: Side,
        sorted: &mut SortedValues,
    ) {
        let first = self.members.len() as u32;
        self.members.extend_from_slice(members);
        self.owners.extend_from_slice(owners);
        self.spans.resize(self.owners.len(), first..first + members.len() as u32);
        let spans = &mut self.spans[self.owners.len() - owners.len()..];
        for bound in bounds {
            // With their bits inverted, a limit is at most its value: either side is tested alike.
            let (of_members, of_owners, flip) = match side {
                Side::Left => (bound.limits, bound.values, -1),
                Side::Right => (bound.values, bound.limits, 0),
            };
            let value = |row: u32| of_members[row as usize] ^ flip;
            let query = |index: usize| of_owners[owners[index] as usize] ^ flip;
            if value(members[0]) <= value(members[members.len() - 1]) {
                sorted.fill(members.iter().map(|&row| value(row)), owners.len());
                let end = |span: &mut Range<u32>, count| span.end = span.end.min(first + count);
                sorted.count(spans, query, |item, query| item <= query, end);
            } else {
                // Inverted, the values ascend, and those above a query are the ones below it.
                sorted.fill(members.iter().map(|&row| !value(row)), owners.len());
                let start =
                    |span: &mut Range<u32>, count| span.start = span.start.max(first + count);
                sorted.count(spans, |index| !query(index), |item, query| item < query, start);
            }
        }
        spans.iter_mut().for_each(|span| span.end = span.end.max(span.start));
    }
}

/// Returns roughly the median of `value` over `rows`, from a sample.
pub(super) fn pivot<T: Ord + Copy>(rows: &[u32], value: impl Fn(u32) -> T) -> T {
    const SAMPLE: usize = 15;
    let mut sample: [T; SAMPLE] =
        std::array::from_fn(|index| value(rows[(2 * index + 1) * rows.len() / (2 * SAMPLE)]));
    *sample.select_nth_unstable(SAMPLE / 2).1
}

#[derive(Default)]
pub(super) struct CoverBuilder {
    pub cover: Cover,
    pub sorted: SortedValues,
}

impl CoverBuilder {
    pub fn flush<E>(&mut self, visit: Visit<'_, E>) -> Result<(), E> {
        visit(&mut self.cover)?;
        self.cover.frames.clear();
        self.cover.lifetimes.clear();
        Ok(())
    }

    pub fn flush_if_full<E>(&mut self, visit: Visit<'_, E>) -> Result<(), E> {
        if self.cover.rows() >= COVER_ROWS { self.flush(visit) } else { Ok(()) }
    }

    /// Adds the pairs in range among one key's rows.
    pub fn add_key<E>(
        &mut self,
        bounds: &[Bound<'_>],
        lefts: &[u32],
        rights: &[u32],
        visit: Visit<'_, E>,
    ) -> Result<(), E> {
        if self.add_at_once(bounds, lefts, rights) {
            return self.flush_if_full(visit);
        }
        let mut rights = rights.to_vec();
        sort_rows(&mut rights, bounds[0].values, &mut Vec::new());
        self.divide(bounds, lefts, &rights, visit)
    }

    /// Adds the pairs in range if that takes no dividing, and returns whether it has.
    fn add_at_once(&mut self, bounds: &[Bound<'_>], lefts: &[u32], rights: &[u32]) -> bool {
        let Self { cover: Cover { frames, lifetimes }, sorted } = self;
        if lefts.is_empty() || rights.is_empty() {
            return true;
        } else if bounds.iter().all(|bound| Side::Right.is_monotone(bound, rights)) {
            frames.add_monotone(bounds, lefts, rights, Side::Right, sorted);
        } else if bounds.iter().all(|bound| Side::Left.is_monotone(bound, lefts)) {
            lifetimes.add_monotone(bounds, rights, lefts, Side::Left, sorted);
        } else if lefts.len() * rights.len() <= FEW_PAIRS {
            for &left in lefts {
                frames.add_listed(left, rights.iter().filter(|&&row| all_hold(bounds, left, row)));
            }
        } else {
            return false;
        }
        true
    }

    /// As [`Self::add_key`], but leaves the rows in their order.
    pub fn divide<E>(
        &mut self,
        bounds: &[Bound<'_>],
        lefts: &[u32],
        rights: &[u32],
        visit: Visit<'_, E>,
    ) -> Result<(), E> {
        if self.add_at_once(bounds, lefts, rights) {
            return self.flush_if_full(visit);
        }
        let of_lefts = Side::Left.loose_axes(bounds, lefts);
        let of_rights = Side::Right.loose_axes(bounds, rights);
        let axis = if of_lefts.len() <= of_rights.len() { of_lefts[0] } else { of_rights[0] };
        let (on_axis, others): (Vec<Bound<'_>>, Vec<_>) =
            bounds.iter().partition(|bound| bound.axis == axis);
        let extremes = |bound: &Bound<'_>| {
            let values = rights.iter().map(|&right| bound.values[right as usize]);
            let widen =
                |(least, greatest): (i64, i64), value: i64| (value.min(least), value.max(greatest));
            values.fold((i64::MAX, i64::MIN), widen)
        };
        let extremes: Vec<(i64, i64)> = on_axis.iter().map(extremes).collect();

        let mut see_all = Vec::new();
        let mut see_some = Vec::new();
        for &left in lefts {
            let limits = || on_axis.iter().map(|bound| bound.limits[left as usize]).zip(&extremes);
            if limits().all(|(limit, (_, greatest))| limit >= *greatest) {
                see_all.push(left);
            } else if limits().all(|(limit, (least, _))| limit >= *least) {
                see_some.push(left);
            }
        }
        self.divide(&others, &see_all, rights, visit)?;

        let mut varying = on_axis.iter().zip(&extremes).filter(|(_, (least, most))| least < most);
        let Some((bound, (_, greatest))) = varying.next().filter(|_| !see_some.is_empty()) else {
            return Ok(());
        };
        let value = |right: u32| bound.values[right as usize];
        let pivot = pivot(rights, value).min(greatest - 1);
        let (lower, upper): (Vec<u32>, Vec<u32>) =
            rights.iter().partition(|&&right| value(right) <= pivot);
        self.divide(bounds, &see_some, &lower, visit)?;
        self.divide(bounds, &see_some, &upper, visit)
    }
}

impl Spans {
    /// Adds one owner, with a span of members of its own.
    pub(super) fn add_listed<'m>(&mut self, owner: u32, members: impl Iterator<Item = &'m u32>) {
        let start = self.members.len() as u32;
        self.members.extend(members);
        self.owners.push(owner);
        self.spans.push(start..self.members.len() as u32);
    }
}
