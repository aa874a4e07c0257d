//! The as-of rule by a look at all of a key's rows, for a backward join in which keys have few.
//!
//! Sorting ten rows costs more than the two or three left rows of their key would save by it.

use std::hint::select_unpredictable;

use crate::{At, BestMatch, Direction, NO_KEY, Rule, Tick, Versions};

/// The most rows that the left rows may look at, for each right row.
const LOOKS_FOR_EACH_ROW: usize = 12;
const MAX_KEY_ROWS: u32 = 64;

#[derive(Clone, Copy, Default)]
struct Candidate<T> {
    usable: T,
    event: T,
}

/// Each key's right rows, in input order.
pub struct ShortLists<T> {
    /// Key `k` has the entries from `starts[k]` up to `starts[k + 1]`.
    starts: Vec<u32>,
    candidates: Vec<Candidate<T>>,
    rows: Vec<u32>,
}

impl<T: Tick> ShortLists<T> {
    /// Groups the right rows by their `ids`, which are below `keys`. Returns `None` if
    /// [timelines](crate::Timelines) would serve this many `probes` better.
    pub fn new(
        rule: &Rule,
        ids: &[u32],
        keys: usize,
        versions: Versions<'_, T>,
        probes: usize,
    ) -> Option<Self> {
        (rule.direction == Direction::Backward && probes <= LOOKS_FOR_EACH_ROW * keys)
            .then_some(())?;
        let mut starts = vec![0u32; keys + 2];
        ids.iter().for_each(|&id| starts[id as usize + 2] += 1);
        starts.iter().all(|&count| count <= MAX_KEY_ROWS).then_some(())?;
        (2..starts.len()).for_each(|key| starts[key] += starts[key - 1]);
        // Filling a key's rows moves its cursor on to the next key's start.
        let mut candidates = vec![Candidate::default(); ids.len()];
        let mut rows = vec![0; ids.len()];
        for (row, ((&id, &usable), &event)) in
            (0..).zip(ids.iter().zip(versions.usable.0).zip(versions.event.0))
        {
            let cursor = &mut starts[id as usize + 1];
            candidates[*cursor as usize] = Candidate { usable, event };
            rows[*cursor as usize] = row;
            *cursor += 1;
        }
        starts.pop();
        Some(Self { starts, candidates, rows })
    }

    /// As [`crate::Timelines::probe`].
    #[inline]
    pub fn probe(
        &self,
        rule: &Rule,
        versions: Versions<'_, T>,
        ids: &[u32],
        at: At<'_, T>,
        mut chosen: impl FnMut(Option<BestMatch>, usize),
    ) {
        let span = |&id: &u32| match id {
            NO_KEY => 0..0,
            _ => self.starts[id as usize] as usize..self.starts[id as usize + 1] as usize,
        };
        for (span, &at) in ids.iter().map(span).zip(at.0) {
            let best = self.best(rule, versions, span, at);
            chosen(
                best.filter(|best| {
                    !rule.has_limits() || rule.keeps(at, versions.rank(best.row as usize))
                }),
                1,
            );
        }
    }

    #[inline(always)]
    fn best(
        &self,
        rule: &Rule,
        versions: Versions<'_, T>,
        span: std::ops::Range<usize>,
        at: T,
    ) -> Option<BestMatch> {
        let least = T::from(i64::MIN);
        let mut latest = least;
        let mut place = 0;
        let mut is_doubtful = false;
        for (index, candidate) in self.candidates[span.clone()].iter().enumerate() {
            let is_seen = rule.sees(at, candidate.usable);
            is_doubtful |= is_seen & ((candidate.event == latest) | (candidate.event < least));
            let leads = is_seen & (candidate.event > latest);
            latest = select_unpredictable(leads, candidate.event, latest);
            place = select_unpredictable(leads, index, place);
        }
        let rows = &self.rows[span];
        if !is_doubtful {
            return (latest > least).then(|| BestMatch { row: rows[place], tied: false });
        }
        // The events alone do not decide.
        let rank = |row: u32| versions.rank(row as usize);
        let seen =
            rows.iter().copied().filter(|&row| rule.sees(at, versions.usable.0[row as usize]));
        let row = seen.max_by_key(|&row| rank(row))?;
        Some(BestMatch {
            row,
            tied: rows.iter().any(|&other| other < row && rank(other) == rank(row)),
        })
    }
}
