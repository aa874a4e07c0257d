//! The as-of rule by merging, for a backward join of two sides in time order.
//!
//! Time sweeps forward. Right rows are admitted as they become usable, and each key holds only its
//! best row so far, which is the answer for any left row that comes before the next admission.
//!
//! The invariant: a key's held row outranks every other admitted row of that key. Memory is
//! proportional to the keys, however many rows pass.

use crate::rule::Rank;
use crate::{At, NO_KEY, Rule, Tick, Versions};

/// Where the caller keeps a right row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Held {
    pub batch: u16,
    pub row: u32,
}

/// Right rows in order of usable time, of which those before `next.row` have been admitted.
pub struct Incoming<'a, T> {
    pub ids: &'a [u32],
    pub versions: Versions<'a, T>,
    pub next: &'a mut Held,
}

/// A key's best right row so far. It takes 32 bytes with 64-bit ticks, so that two share a cache
/// line.
#[derive(Clone, Copy, Default)]
struct BestRow<T> {
    rank: Rank<T>,
    row: u32,
    batch: u16,
    tied: bool,
    present: bool,
}

/// The state of a merge: the best admitted right row of each key.
#[derive(Default)]
pub struct Sweep<T> {
    best: Vec<BestRow<T>>,
}

impl<T: Tick> Sweep<T> {
    /// Makes room for ids below `keys`.
    pub fn grow(&mut self, keys: usize) {
        self.best.resize(keys, BestRow::default());
    }

    /// Matches left rows, which are in time order apart from those of [`NO_KEY`]. `chosen` gets
    /// each one's match, and whether only row order decided it.
    ///
    /// It stops short at a row that sees all of `incoming`, since that row may see the next right
    /// rows too. An `incoming` of `None` says that there are no more right rows.
    #[inline]
    pub fn advance(
        &mut self,
        rule: &Rule,
        mut incoming: Option<Incoming<'_, T>>,
        ids: &[u32],
        at: At<'_, T>,
        mut chosen: impl FnMut(Option<(Held, bool)>),
    ) {
        for (&id, &at) in ids.iter().zip(at.0) {
            if id == NO_KEY {
                chosen(None);
                continue;
            }
            if let Some(incoming) = &mut incoming {
                self.admit(incoming, |usable| rule.sees(at, usable));
                if incoming.next.row as usize == incoming.ids.len() {
                    return;
                }
            }
            let best =
                self.best(id).filter(|&(rank, ..)| !rule.has_limits() || rule.keeps(at, rank));
            chosen(best.map(|(_, held, is_tied)| (held, is_tied)));
        }
    }

    /// Admits rows for as long as they are `due`.
    #[inline(always)]
    pub fn admit(&mut self, incoming: &mut Incoming<'_, T>, due: impl Fn(T) -> bool) {
        let Incoming { ids, versions, next } = incoming;
        let best = &mut self.best[..];
        let batch = next.batch;
        let from = next.row as usize;
        let rows = (next.row..).zip(ids[from..].iter().zip(&versions.usable.0[from..]));
        let rows = rows.take_while(|(_, (_, usable))| due(**usable));
        let mut count = 0;
        if versions.has_one_time() {
            // Then each row outranks all before it, which spares the join's hottest comparison.
            for (row, (&id, &time)) in rows {
                let best = &mut best[id as usize];
                let tied = best.present & (best.rank.usable == time);
                *best = BestRow { rank: Rank::at(time), row, batch, tied, present: true };
                count += 1;
            }
        } else {
            for (row, (&id, _)) in rows {
                let best = &mut best[id as usize];
                let rank = versions.rank(row as usize);
                if !best.present || rank >= best.rank {
                    let tied = best.present && rank == best.rank;
                    *best = BestRow { rank, row, batch, tied, present: true };
                }
                count += 1;
            }
        }
        next.row += count;
    }

    /// The rank of a key's best row, where it is, and whether only row order decided it.
    #[inline]
    pub(crate) fn best(&self, id: u32) -> Option<(Rank<T>, Held, bool)> {
        let BestRow { rank, row, batch, tied, present } = self.best[id as usize];
        present.then_some((rank, Held { batch, row }, tied))
    }

    /// Whether any row of this key has been admitted.
    pub fn has(&self, id: u32) -> bool {
        self.best[id as usize].present
    }

    /// Moves all held rows into batch 0. Returns where they were, in their new order.
    pub fn pack_all(&mut self) -> Vec<Held> {
        let mut sources = Vec::new();
        for best in self.best.iter_mut().filter(|best| best.present) {
            sources.push(Held { batch: best.batch, row: best.row });
            best.batch = 0;
            best.row = sources.len() as u32 - 1;
        }
        sources
    }

    pub fn memory(&self) -> usize {
        self.best.capacity() * size_of::<BestRow<T>>()
    }
}
