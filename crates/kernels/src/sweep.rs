//! The as-of rule by merging, for a backward join of two sides in time order.
//!
//! Time sweeps forward. Right rows are admitted as they become usable, and each key holds only its
//! best row so far, which is the answer for any left row that comes before the next admission.
//!
//! The invariant: a key's held row outranks every other admitted row of that key. Memory is
//! proportional to the keys, however many rows pass.

use crate::rule::Rank;
use crate::{NO_KEY, Rule, Tick, Versions};

/// Where the caller keeps a right row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Held {
    pub batch: u32,
    pub row: u32,
}

#[derive(Clone, Copy)]
struct Best<T> {
    rank: Rank<T>,
    held: Held,
    tied: bool,
}

#[derive(Default)]
pub struct Sweep<T> {
    best: Vec<Option<Best<T>>>,
    /// The keys whose best row is in the batch being admitted.
    fresh: Vec<u32>,
}

impl<T: Tick> Sweep<T> {
    /// Makes room for ids below `keys`.
    pub fn grow(&mut self, keys: usize) {
        self.best.resize(keys, None);
    }

    /// Admits the rows of `batch` from `row` on that a left row at `until` sees, or all of them.
    /// Returns the first row not admitted.
    #[inline]
    pub fn admit(
        &mut self,
        rule: &Rule,
        (ids, versions): (&[u32], Versions<'_, T>),
        Held { batch, row }: Held,
        until: Option<T>,
    ) -> u32 {
        let mut row = row as usize;
        while row < ids.len() && until.is_none_or(|at| rule.sees(at, versions.usable.0[row])) {
            let (rank, held) = (versions.rank(row), Held { batch, row: row as u32 });
            let best = &mut self.best[ids[row] as usize];
            if best.as_ref().is_none_or(|best| rank >= best.rank) {
                if best.as_ref().is_none_or(|best| best.held.batch != batch) {
                    self.fresh.push(ids[row]);
                }
                let tied = best.as_ref().is_some_and(|best| rank == best.rank);
                *best = Some(Best { rank, held, tied });
            }
            row += 1;
        }
        row as u32
    }

    /// A left row's match, and whether only row order decided it. Every right row that `at` sees,
    /// and no other, must have been admitted.
    #[inline]
    pub fn choose(&self, rule: &Rule, id: u32, at: T) -> Option<(Held, bool)> {
        let best = (id != NO_KEY).then(|| self.best[id as usize].as_ref())??;
        (!rule.has_limits() || rule.keeps(at, best.rank)).then_some((best.held, best.tied))
    }

    /// Whether any row of this key has been admitted.
    pub fn has(&self, id: u32) -> bool {
        self.best[id as usize].is_some()
    }

    /// Moves the held rows of the batch just admitted into `batch`, so that the rest of it can be
    /// dropped. Returns where they were, in their new order.
    pub fn move_fresh(&mut self, batch: u32) -> Vec<Held> {
        let fresh = std::mem::take(&mut self.fresh);
        self.relocate(fresh.into_iter().map(|id| id as usize), batch)
    }

    /// As [`Sweep::move_fresh`], for all held rows.
    pub fn move_all(&mut self, batch: u32) -> Vec<Held> {
        self.fresh.clear();
        self.relocate(0..self.best.len(), batch)
    }

    pub fn memory(&self) -> usize {
        self.best.capacity() * size_of::<Option<Best<T>>>() + self.fresh.capacity() * 4
    }

    fn relocate(&mut self, ids: impl Iterator<Item = usize>, batch: u32) -> Vec<Held> {
        let mut sources = Vec::new();
        for id in ids {
            if let Some(best) = &mut self.best[id] {
                let target = Held { batch, row: sources.len() as u32 };
                sources.push(std::mem::replace(&mut best.held, target));
            }
        }
        sources
    }
}
