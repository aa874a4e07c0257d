//! The as-of join that keeps every version: with a condition on both sides, several `LATEST BY`
//! columns, or deletions. It is a [`crate::join::Join`] that gives each left row at most one pair.
//!
//! Each left row tries its best candidate, then the next two, the next four and so on, so that the
//! condition is computed on many pairs at once and rarely on many more than it must be.

use std::sync::atomic::Ordering;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::SortOptions;
use thence_error::Result;
use thence_functions::order::comparable;
use thence_join::{AsOfPlan, RightTimes, TimedRows};
use thence_kernels::{Cursor, History, NO_KEY};

use super::Pairs;
use crate::asof::AsOfColumns;
use crate::scan::BATCH_ROWS;
use crate::{Batch, QueryContext};

const MAX_TWINS_TRIED: usize = 2;

/// How an as-of join ranks and withdraws the versions of a key.
pub struct VersionRanking {
    pub times: AsOfColumns,
    /// The right columns that rank rows of the same event.
    pub precedence: Vec<usize>,
    /// The right column that marks a deletion, then those of its subject. Empty if there is none.
    pub deletions: Vec<usize>,
}

/// The right rows of a join, ranked by [`VersionRanking::rank`].
pub struct Ranked {
    plan: AsOfPlan,
    history: History<i128>,
    times: RightTimes<i128>,
}

/// Encodes `arrays` as comparable rows. Returns `None` if there are no arrays.
fn rows_of(arrays: &[ArrayRef]) -> Result<Option<arrow::row::Rows>> {
    let sorted = arrays.iter().map(|array| (array, SortOptions::default()));
    (!arrays.is_empty()).then(|| comparable(sorted)).transpose()
}

/// Takes the key away from each row that is not `valid`, so that it matches nothing.
fn forget(ids: &mut [u32], valid: Option<arrow::buffer::NullBuffer>) {
    valid.iter().for_each(|valid| (!valid.inner()).set_indices().for_each(|row| ids[row] = NO_KEY));
}

impl VersionRanking {
    pub fn rank(
        &self,
        right: &Batch<'_>,
        mut ids: Vec<u32>,
        keys: usize,
        query: &QueryContext,
    ) -> Result<Ranked> {
        let plan = self.times.plan(query.tick_width)?;
        let TimedRows { times, has_known, has_times } =
            self.times.of_right::<i128>(&plan, right)?;
        forget(&mut ids, has_known);
        // A deletion counts even if it lacks what ranks the other rows.
        let timed_ids = if self.deletions.is_empty() { Vec::new() } else { ids.clone() };
        forget(&mut ids, has_times);
        let arrays = right.arrays(self.precedence.iter().copied())?;
        arrays.iter().for_each(|array| forget(&mut ids, array.logical_nulls()));
        let ranks = rows_of(&arrays)?;
        let precedence = |row| ranks.as_ref().map(|ranks| ranks.row(row));
        let mut history = History::new(&plan.timing.rule, &ids, keys, times.versions(), precedence);
        if let [marks, subject @ ..] = &right.arrays(self.deletions.iter().copied())?[..] {
            let marks = marks.as_boolean();
            let subjects = rows_of(subject)?;
            let subject = |row| subjects.as_ref().map(|subjects| subjects.row(row));
            history.withdraw(&timed_ids, times.versions(), subject, |row| marks.value(row));
        }
        Ok(Ranked { plan, history, times })
    }

    /// Pairs each left row with its best match, if it has one. `passes` says which pairs meet the
    /// condition, if there is one.
    pub fn choose(
        &self,
        ranked: &Ranked,
        left: &Batch<'_>,
        mut ids: Vec<u32>,
        passes: impl Fn(&Pairs) -> Result<Option<Vec<bool>>>,
    ) -> Result<Pairs> {
        let Ranked { plan, history, times } = ranked;
        let rule = &plan.timing.rule;
        let (at, valid) = self.times.of_left::<i128>(plan, left)?;
        forget(&mut ids, valid);
        let mut open: Vec<(u32, Cursor<i128>)> =
            (0..).zip(ids.iter().zip(&at).map(|(&id, &at)| history.cursor(rule, id, at))).collect();
        // A row's choice, once it has one, is its right row unless that is past a limit.
        let mut chosen = vec![None; left.rows];
        let mut tries = 1;
        while !open.is_empty() {
            let mut pairs = Pairs::default();
            let mut kept = Vec::new();
            open.retain_mut(|(row, cursor)| {
                let before = kept.len();
                for (other, is_kept) in
                    (0..tries).map_while(|_| history.next(rule, times.versions(), cursor))
                {
                    pairs.extend([(*row, other)]);
                    kept.push(is_kept);
                }
                kept.len() == before + tries
            });
            let passes = passes(&pairs)?;
            for pair in
                (0..kept.len()).filter(|&pair| passes.as_ref().is_none_or(|passes| passes[pair]))
            {
                chosen[pairs.0[pair] as usize].get_or_insert(kept[pair].then_some(pairs.1[pair]));
            }
            open.retain(|(row, _)| chosen[*row as usize].is_none());
            tries = (2 * tries).min(2 * BATCH_ROWS / open.len().max(1)).max(1);
        }
        let chosen = (0u32..).zip(chosen).filter_map(|(row, choice)| Some((row, choice??))).unzip();
        self.look_for_tie(history, &chosen, passes);
        Ok(chosen)
    }

    /// Notes whether a left row could as well have matched a *twin* of its choice: an earlier right
    /// row that ties with it.
    fn look_for_tie(
        &self,
        history: &History<i128>,
        chosen: &Pairs,
        passes: impl Fn(&Pairs) -> Result<Option<Vec<bool>>>,
    ) {
        let twins_of = |(left, right): &Pairs| -> Pairs {
            left.iter()
                .zip(right)
                .filter_map(|(&left, &right)| Some((left, history.twin(right)?)))
                .unzip()
        };
        let has_tie = &self.times.findings.has_tie;
        if has_tie.load(Ordering::Relaxed) {
            return;
        }
        let mut twins = twins_of(chosen);
        // A condition may turn down any number of twins, and a note is not worth trying them all.
        for _ in 0..MAX_TWINS_TRIED {
            if twins.0.is_empty() {
                break;
            }
            // A twin that was never a candidate may be one on which the condition fails.
            if passes(&twins).is_ok_and(|passes| passes.is_none_or(|passes| passes.contains(&true)))
            {
                has_tie.store(true, Ordering::Relaxed);
                break;
            }
            twins = twins_of(&twins);
        }
    }
}
