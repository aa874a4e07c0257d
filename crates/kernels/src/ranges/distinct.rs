//! Covers in which each left row has one right row for each distinct value in its range.

use std::collections::BTreeSet;
use std::ops::Range;

use super::bound::Bound;
use super::cover::{Cover, Spans};
use super::index::{Lookup, RangeIndex, Wanted};
use super::search::{CoverBuilder, RangeSearch, Side, Visit};
use crate::rows_by_key::sort_rows;

/// The position before the first, which stands for no row.
const NONE: i64 = -1;

/// One key's rows, and the value of each right row.
#[derive(Clone, Copy)]
struct KeyRows<'a> {
    lefts: &'a [u32],
    rights: &'a [u32],
    values: &'a [i64],
}

/// Stretches of the right rows' lifetimes, through each of which the *previous* row stays the same:
/// the nearest live row of equal value before it in the list.
#[derive(Default)]
struct Stretches {
    starts: Vec<i64>,
    ends: Vec<i64>,
    positions: Vec<i64>,
    previous: Vec<i64>,
}

impl RangeSearch<'_> {
    /// As [`Self::cover`], but of the rows in a left row's range that have equal `values`, only one
    /// is paired with it.
    pub fn cover_distinct<E>(
        self,
        values: &[i64],
        mut visit: impl FnMut(&Cover) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut builder = CoverBuilder::default();
        let visit = &mut |cover: &mut Cover| visit(cover);
        let mut index = None;
        for key in 0..self.lefts.keys() {
            let rows = KeyRows { lefts: self.lefts.of(key), rights: self.rights.of(key), values };
            if rows.lefts.is_empty() || rows.rights.is_empty() {
                continue;
            }
            let (steady, loose): (Vec<Bound<'_>>, Vec<_>) =
                self.bounds.iter().partition(|bound| Side::Left.is_monotone(bound, rows.lefts));
            let Some(first_loose) = loose.first() else {
                rows.add_unions(&steady, &mut builder);
                builder.flush_if_full(visit)?;
                continue;
            };
            let mut rights = rows.rights.to_vec();
            sort_rows(&mut rights, first_loose.values, &mut Vec::new());
            if loose.iter().all(|bound| Side::Right.is_monotone(bound, &rights)) {
                KeyRows { rights: &rights, ..rows }.cover_firsts(&steady, &loose, visit)?;
                continue;
            }
            // Two right columns have bounds that move on their own, so the rows are listed.
            let index = index.get_or_insert_with(|| {
                let columns: Vec<&[i64]> = self.bounds.iter().map(|bound| bound.values).collect();
                RangeIndex::new(self.rights.clone(), &columns)
            });
            let mut lookup = Lookup::new(index, Wanted::All);
            for &left in rows.lefts {
                let limits = self.bounds.iter().map(|bound| bound.limits[left as usize]);
                let mut found = lookup.find(key as u32, limits).to_vec();
                found.sort_unstable_by_key(|&right| values[right as usize]);
                found.dedup_by_key(|right| values[*right as usize]);
                builder.cover.frames.add_listed(left, found.iter());
                builder.flush_if_full(visit)?;
            }
        }
        builder.flush(visit)
    }
}

impl KeyRows<'_> {
    /// Adds each right row's lifetime, less what earlier rows of its value have covered.
    fn add_unions(self, bounds: &[Bound<'_>], builder: &mut CoverBuilder) {
        let lifetimes = &mut builder.cover.lifetimes;
        let first = lifetimes.owners.len();
        lifetimes.add_monotone(bounds, self.rights, self.lefts, Side::Left, &mut builder.sorted);
        let spans = &mut lifetimes.spans[first..];
        let seen = (0u32..).zip(&*spans).filter(|(_, span)| !span.is_empty());
        let mut order: Vec<(i64, u32, u32)> = seen
            .map(|(index, span)| {
                (self.values[self.rights[index as usize] as usize], span.start, index)
            })
            .collect();
        order.sort_unstable_by_key(|&(value, start, _)| (value, start));
        for alike in order.chunk_by(|one, other| one.0 == other.0) {
            let mut covered = 0;
            for &(_, _, index) in alike {
                let span = &mut spans[index as usize];
                *span = span.start.max(covered)..span.end.max(covered);
                covered = span.end;
            }
        }
    }

    /// Covers the first live row of each value in each frame. The `steady` bounds give the right
    /// rows their lifetimes, and the `loose` ones give the left rows their frames. A row is the
    /// first if its previous row lies before the frame, and that is one more bound.
    fn cover_firsts<E>(
        self,
        steady: &[Bound<'_>],
        loose: &[Bound<'_>],
        visit: Visit<'_, E>,
    ) -> Result<(), E> {
        let mut builder = CoverBuilder::default();
        let mut lifetimes = Spans::default();
        lifetimes.add_monotone(steady, self.rights, self.lefts, Side::Left, &mut builder.sorted);
        let mut frames = Spans::default();
        frames.add_monotone(loose, self.lefts, self.rights, Side::Right, &mut builder.sorted);
        let latest_start = frames.spans.iter().map(|frame| frame.start).max().unwrap_or(0);
        let stretches = self.stretches(&lifetimes.spans, latest_start.into());

        let inverted = |column: &[i64]| -> Vec<i64> { column.iter().map(|value| !value).collect() };
        let times: Vec<i64> = (0..self.lefts.len() as i64).collect();
        let next_times: Vec<i64> = times.iter().map(|time| !(time + 1)).collect();
        let of_frames =
            |end: fn(&Range<u32>) -> i64| frames.spans.iter().map(end).collect::<Vec<_>>();
        let lasts = of_frames(|frame| i64::from(frame.end) - 1);
        let starts = of_frames(|frame| !i64::from(frame.start));
        let befores = of_frames(|frame| i64::from(frame.start) - 1);
        let ends = inverted(&stretches.ends);
        let positions = inverted(&stretches.positions);
        let bounds = [
            Bound { axis: 0, values: &stretches.starts, limits: &times },
            Bound { axis: 1, values: &ends, limits: &next_times },
            Bound { axis: 2, values: &stretches.positions, limits: &lasts },
            Bound { axis: 2, values: &positions, limits: &starts },
            Bound { axis: 3, values: &stretches.previous, limits: &befores },
        ];
        let rights: Vec<u32> =
            stretches.positions.iter().map(|&position| self.rights[position as usize]).collect();
        let renamed = &mut |cover: &mut Cover| {
            cover.rename(self.lefts, &rights);
            visit(cover)
        };
        let all = |count: usize| (0..count as u32).collect::<Vec<_>>();
        builder.add_key(&bounds, &all(times.len()), &all(rights.len()), renamed)?;
        builder.flush(renamed)
    }

    /// Sweeps the `lifetimes` in order. A stretch whose previous row is at `latest_start` or after
    /// is first in no frame, and is left out.
    fn stretches(self, lifetimes: &[Range<u32>], latest_start: i64) -> Stretches {
        let seen = (0u32..).zip(lifetimes).filter(|(_, lifetime)| !lifetime.is_empty());
        let mut events: Vec<(u32, u32)> = seen
            .flat_map(|(position, lifetime)| [(lifetime.start, position), (lifetime.end, position)])
            .collect();
        events.sort_unstable();

        let mut stretches = Stretches::default();
        // For each live row: when its stretch began, and its previous row.
        let mut open = vec![(0, NONE); lifetimes.len()];
        let mut close = |position: u32, (since, previous): (u32, i64), time: u32| {
            if since < time && previous < latest_start {
                stretches.starts.push(since.into());
                stretches.ends.push(time.into());
                stretches.positions.push(position.into());
                stretches.previous.push(previous);
            }
        };
        let mut live = BTreeSet::new();
        for (time, position) in events {
            let value = self.values[self.rights[position as usize] as usize];
            let row = (value, position);
            let alike = |&(other, at): &(i64, u32)| (other == value).then_some(at);
            let has_left = live.remove(&row);
            let next = live.range(row..).next().and_then(alike);
            let before_next = if has_left {
                close(position, open[position as usize], time);
                open[position as usize].1
            } else {
                let previous = live.range(..row).next_back().and_then(alike);
                open[position as usize] = (time, previous.map_or(NONE, i64::from));
                live.insert(row);
                position.into()
            };
            if let Some(next) = next {
                close(next, std::mem::replace(&mut open[next as usize], (time, before_next)), time);
            }
        }
        stretches
    }
}
