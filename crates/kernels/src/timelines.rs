//! The as-of rule by search, for rows in any order.
//!
//! Each key's right rows are sorted by the time they become usable, and only those that outrank
//! all before them are kept. What remains is a timeline of winners:
//!
//! ```text
//! usable   Nov 1   Feb 1   Mar 1   Apr 1
//! event     Q3      Q4      Q3      Q4
//! kept      yes     yes     no      yes
//! ```
//!
//! The invariant: within a timeline both the usable time and the rank strictly increase, so the
//! join on two times is one binary search.
//!
//! Dropping the outranked rows is right only while a winner cannot be withdrawn or filtered out
//! later. [`crate::History`] keeps every version.

use std::cmp::Ordering;

use crate::rule::Rank;
use crate::{At, Direction, NO_KEY, Rule, Tick, Versions};

/// The right row chosen for a left row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BestMatch {
    pub row: u32,
    /// Whether an earlier row has the same key and times, so that only row order decided.
    pub tied: bool,
}

const NO_TWIN: u32 = u32::MAX;

/// Right rows grouped by key, then in order of usable time and row.
struct SortedRows<T> {
    /// Key `k` has the rows from `starts[k]` up to `starts[k + 1]`.
    starts: Vec<u32>,
    rows: Vec<(T, u32)>,
}

impl<T: Tick> SortedRows<T> {
    fn new(ids: &[u32], keys: usize, usable: &[T]) -> Self {
        let mut starts = vec![0u32; keys + 2];
        for &id in ids {
            starts[id as usize + 2] += 1;
        }
        for key in 2..starts.len() {
            starts[key] += starts[key - 1];
        }
        // Filling a key's rows moves its cursor on to the next key's start.
        let mut rows = vec![(T::default(), 0); ids.len()];
        for (row, (&id, &time)) in ids.iter().zip(usable).enumerate() {
            let cursor = &mut starts[id as usize + 1];
            rows[*cursor as usize] = (time, row as u32);
            *cursor += 1;
        }
        starts.pop();
        for range in starts.windows(2) {
            rows[range[0] as usize..range[1] as usize].sort_by_key(|&(time, _)| time);
        }
        Self { starts, rows }
    }
}

/// For each key, the right rows that win at some time.
pub struct Timelines<T> {
    starts: Vec<u32>,
    usable: Vec<T>,
    /// Each winner's row, and the last earlier row of the same rank, or [`NO_TWIN`].
    winners: Vec<(u32, u32)>,
}

impl<T: Tick> Timelines<T> {
    /// Builds the timelines. `ids` gives each right row's key, below `keys`.
    pub fn new(ids: &[u32], keys: usize, versions: Versions<'_, T>) -> Self {
        let sorted = SortedRows::new(ids, keys, versions.usable.0);
        let mut starts = Vec::with_capacity(keys + 1);
        let mut usable = Vec::with_capacity(ids.len());
        let mut winners: Vec<(u32, u32)> = Vec::with_capacity(ids.len());
        starts.push(0);
        for range in sorted.starts.windows(2) {
            let mut best: Option<(Rank<T>, T)> = None;
            for &(time, row) in &sorted.rows[range[0] as usize..range[1] as usize] {
                let rank = versions.rank(row as usize);
                let mut twin = NO_TWIN;
                match best {
                    // A restatement of an older period can never win, so it is not kept.
                    Some((top, _)) if rank < top => continue,
                    Some((top, since)) if since == time => {
                        usable.pop();
                        let (displaced, _) = winners.pop().expect("the best row was pushed");
                        twin = if rank == top { displaced } else { NO_TWIN };
                    }
                    _ => {}
                }
                best = Some((rank, time));
                usable.push(time);
                winners.push((row, twin));
            }
            starts.push(usable.len() as u32);
        }
        Self { starts, usable, winners }
    }

    /// The rows, in order, from which the same timelines would be built.
    pub fn survivors(&self) -> Vec<u32> {
        let pairs = self.winners.iter().flat_map(|&(row, twin)| [row, twin]);
        let mut rows: Vec<u32> = pairs.filter(|&row| row != NO_TWIN).collect();
        rows.sort_unstable();
        rows
    }

    /// Calls `chosen` with each choice in order, and how many left rows in a row make it.
    /// `versions` are those given to `new`.
    #[inline]
    pub fn probe(
        &self,
        rule: &Rule,
        versions: Versions<'_, T>,
        ids: &[u32],
        at: At<'_, T>,
        mut chosen: impl FnMut(Option<BestMatch>, usize),
    ) {
        let mut seen = 0;
        let mut next = 0;
        let ats = &at.0[..ids.len()];
        let repeats = rule.direction == Direction::Backward && !rule.has_limits();
        while let Some((&id, &at)) = ids.get(next).zip(ats.get(next)) {
            next += 1;
            if id == NO_KEY {
                chosen(None, 1);
                continue;
            }
            let start = self.starts[id as usize] as usize;
            let times = &self.usable[start..self.starts[id as usize + 1] as usize];
            // Left rows in order mostly stand where the one before them stood.
            let stands = seen <= times.len()
                && (seen == 0 || rule.sees(at, times[seen - 1]))
                && (seen == times.len() || !rule.sees(at, times[seen]));
            if !stands {
                seen = times.partition_point(|&usable| rule.sees(at, usable));
            }
            let index = match rule.direction {
                Direction::Backward => seen.checked_sub(1),
                _ => look_ahead(rule, times, at, seen),
            };
            let kept = index.map(|index| self.winners[start + index]).filter(|&(row, _)| {
                !rule.has_limits() || rule.keeps(at, versions.rank(row as usize))
            });
            let mut count = 1;
            if repeats && ids.get(next) == Some(&id) {
                // Any time from this one until the next winner's makes the same choice.
                let until = times.get(seen).copied().unwrap_or(T::from(i64::MAX));
                let rest = ids[next..].iter().zip(&ats[next..]);
                count += rest
                    .take_while(|&(&other, &time)| (other == id) & (at <= time) & (time < until))
                    .count();
                next += count - 1;
            }
            chosen(kept.map(|(row, twin)| BestMatch { row, tied: twin != NO_TWIN }), count);
        }
    }
}

/// Returns the index of the forward or nearest match in `times`, of which a backward look sees the
/// first `seen`.
fn look_ahead<T: Tick>(rule: &Rule, times: &[T], at: T, seen: usize) -> Option<usize> {
    let earlier = seen.checked_sub(1);
    let later = (seen.saturating_sub(1)..times.len()).find(|&i| rule.foresees(at, times[i]));
    match (rule.direction, earlier, later) {
        (Direction::Forward, ..) => later,
        (_, Some(e), Some(l)) => {
            let nearer =
                rule.axis.is_nearer_to_earlier(times[e].into(), at.into(), times[l].into());
            if nearer { earlier } else { later }
        }
        _ => earlier.or(later),
    }
}

/// The rows, in order, that stand for a stretch of time when seen from outside it: each key's best
/// row, which wins afterwards, and its earliest, which a forward look finds. Each comes with its
/// twin, so that ties are still counted. Rows of [`NO_KEY`] are passed over.
pub fn edges<T: Tick>(ids: &[u32], keys: usize, versions: Versions<'_, T>) -> Vec<u32> {
    fn contend(edge: &mut [u32; 2], row: usize, against: impl Fn(usize) -> Ordering) {
        match (edge[0] != NO_TWIN).then(|| against(edge[0] as usize)) {
            None | Some(Ordering::Greater) => *edge = [row as u32, NO_TWIN],
            Some(Ordering::Equal) => *edge = [row as u32, edge[0]],
            Some(Ordering::Less) => {}
        }
    }
    let usable = versions.usable.0;
    let mut edges = vec![[[NO_TWIN; 2]; 2]; keys];
    for (row, &id) in ids.iter().enumerate().filter(|(_, id)| **id != NO_KEY) {
        let [best, earliest] = &mut edges[id as usize];
        contend(best, row, |other| versions.rank(row).cmp(&versions.rank(other)));
        contend(earliest, row, |other| usable[other].cmp(&usable[row]));
    }
    let mut rows: Vec<u32> = edges.into_iter().flatten().flatten().collect();
    rows.retain(|&row| row != NO_TWIN);
    rows.sort_unstable();
    rows.dedup();
    rows
}
