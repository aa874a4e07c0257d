//! One part of a merge by itself, so that the parts can be swept in parallel.
//!
//! A part of the right side meets the left rows that see all earlier parts, but not all of it. Most of
//! those find their match in the part. The others stay *open*, until the [`Sweep`] of the earlier
//! parts settles them. That sweep needs only each part's *leaders*: the best row of each key.
//!
//! ```text
//! right   a1 b2 a3 | c4 a5 c6      the leaders of the first part are b2 and a3
//! left             |   c4 a4 b6    c4 is settled by the second part, and a4 and b6 stay open
//! ```

use crate::rule::Rank;
use crate::{At, Held, Rule, Sweep, Tick, Versions};

/// Stands for no row.
pub const NO_ROW: u32 = u32::MAX;

/// The state of the sweep of one right part, which is in order of usable time.
pub struct PartSweep<'a, T> {
    ids: &'a [u32],
    versions: Versions<'a, T>,
    /// The first row that has not been admitted.
    next: usize,
    /// For each key, its best row so far and the one that was best before. The last is for no key.
    best: Vec<[u32; 2]>,
}

/// A left row whose match may be in an earlier part.
pub struct OpenRow<T> {
    /// Its index among the left rows.
    pub index: u32,
    at: T,
    /// The rank of its best row in the part, and whether that has a twin.
    found: Option<(Rank<T>, bool)>,
}

/// What some left rows find in a part.
#[derive(Default)]
pub struct PartMatches<T> {
    /// The rows of the part that they find.
    pub rows: Vec<u32>,
    /// For each left row, an index into `rows`, or [`NO_ROW`].
    pub matches: Vec<u32>,
    pub open: Vec<OpenRow<T>>,
    /// How many of the rows that are not open had a tie.
    pub tied: u64,
}

/// Where an open row's match is.
pub enum MatchSource {
    Part,
    Earlier(Held),
}

impl<'a, T: Tick> PartSweep<'a, T> {
    /// `ids` gives each row's key, below `keys`.
    pub fn new(ids: &'a [u32], keys: usize, versions: Versions<'a, T>) -> Self {
        Self { ids, versions, next: 0, best: vec![[NO_ROW; 2]; keys + 1] }
    }

    /// Admits rows for as long as they are `due`.
    #[inline(always)]
    fn admit(&mut self, has_one_time: bool, due: impl Fn(T) -> bool) {
        let Self { ids, versions, best, .. } = self;
        let usable = &versions.usable.0[..ids.len()];
        let mut row = self.next;
        while row < ids.len() && due(usable[row]) {
            let best = &mut best[ids[row] as usize];
            // With one time, each row outranks all before it.
            if has_one_time
                || best[0] == NO_ROW
                || versions.rank(row) >= versions.rank(best[0] as usize)
            {
                *best = [row as u32, best[0]];
            }
            row += 1;
        }
        self.next = row;
    }

    #[inline(always)]
    fn is_tie(&self, has_one_time: bool, [row, before]: [u32; 2]) -> bool {
        let usable = self.versions.usable.0;
        usable.get(before as usize) == Some(&usable[row as usize])
            && (has_one_time
                || self.versions.rank(before as usize) == self.versions.rank(row as usize))
    }

    /// Matches left rows that are in time order. An id that is too large is of no key of the part.
    pub fn matches(&mut self, rule: &Rule, ids: &[u32], at: At<'_, T>) -> PartMatches<T> {
        match self.versions.has_one_time() {
            true => self.matches_with::<true>(rule, ids, at),
            false => self.matches_with::<false>(rule, ids, at),
        }
    }

    fn matches_with<const HAS_ONE_TIME: bool>(
        &mut self,
        rule: &Rule,
        ids: &[u32],
        at: At<'_, T>,
    ) -> PartMatches<T> {
        let mut rows = Vec::with_capacity(ids.len());
        let mut matches = vec![NO_ROW; ids.len()];
        let mut open = Vec::new();
        let mut tied = 0;
        let usable = self.versions.usable.0;
        let no_key = self.best.len() - 1;
        for (index, ((&id, &at), found)) in (0..).zip(ids.iter().zip(at.0).zip(&mut matches)) {
            self.admit(HAS_ONE_TIME, |usable| rule.sees(at, usable));
            let best @ [row, _] = self.best[no_key.min(id as usize)];
            if row == NO_ROW {
                open.push(OpenRow { index, at, found: None });
                continue;
            }
            let is_tied = self.is_tie(HAS_ONE_TIME, best);
            // An earlier part may have a later event, or a twin of this part's first rows.
            if !HAS_ONE_TIME || usable[row as usize] == usable[0] {
                let found = Some((self.versions.rank(row as usize), is_tied));
                open.push(OpenRow { index, at, found });
            } else if rule.has_limits() && !rule.keeps(at, self.versions.rank(row as usize)) {
                continue;
            } else {
                tied += u64::from(is_tied);
            }
            if rows.last() != Some(&row) {
                rows.push(row);
            }
            *found = rows.len() as u32 - 1;
        }
        PartMatches { rows, matches, open, tied }
    }

    /// Returns the part's leaders in order, each with any twin, so that ties are still counted.
    pub fn leaders(mut self) -> Vec<u32> {
        match self.versions.has_one_time() {
            true => self.admit(true, |_| true),
            false => self.admit(false, |_| true),
        }
        let mut rows = Vec::with_capacity(self.best.len());
        for &best in self.best.iter().filter(|best| best[0] != NO_ROW) {
            rows.extend(&best[..1 + usize::from(self.is_tie(false, best))]);
        }
        rows.sort_unstable();
        rows
    }
}

impl<T: Tick> OpenRow<T> {
    /// Returns where the row's match is, and whether only row order decided it. `earlier` has admitted
    /// the parts before its own, and knows its key as `id`.
    #[inline]
    pub fn settle(&self, rule: &Rule, earlier: &Sweep<T>, id: u32) -> Option<(MatchSource, bool)> {
        let (rank, source, is_tied) = match (self.found, earlier.best(id)) {
            (Some((rank, is_tied)), held) if held.is_none_or(|(other, ..)| rank >= other) => {
                (rank, MatchSource::Part, is_tied || held.is_some_and(|(other, ..)| rank == other))
            }
            (_, held) => {
                held.map(|(rank, held, is_tied)| (rank, MatchSource::Earlier(held), is_tied))?
            }
        };
        (!rule.has_limits() || rule.keeps(self.at, rank)).then_some((source, is_tied))
    }
}
