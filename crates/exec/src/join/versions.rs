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

/// A left row's best candidate.
#[derive(Clone, Copy)]
pub struct Choice {
    pub row: u32,
    /// Whether it is within the join's limits of age. If not, the left row has no match.
    pub is_kept: bool,
    /// Whether only row order made it the best. That is not looked for once the join has a tie.
    pub is_tied: bool,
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

    /// Finds each left row's best candidate, if it has one. `passes` says which pairs meet the
    /// condition, if there is one.
    pub fn choose(
        &self,
        ranked: &Ranked,
        left: &Batch<'_>,
        mut ids: Vec<u32>,
        passes: impl Fn(&Pairs) -> Result<Option<Vec<bool>>>,
    ) -> Result<Vec<Option<Choice>>> {
        let Ranked { plan, history, times } = ranked;
        let rule = &plan.timing.rule;
        let (at, valid) = self.times.of_left::<i128>(plan, left)?;
        forget(&mut ids, valid);
        let mut open: Vec<(u32, Cursor<i128>)> =
            (0..).zip(ids.iter().zip(&at).map(|(&id, &at)| history.cursor(rule, id, at))).collect();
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
                let choice = Choice { row: pairs.1[pair], is_kept: kept[pair], is_tied: false };
                chosen[pairs.0[pair] as usize].get_or_insert(choice);
            }
            open.retain(|(row, _)| chosen[*row as usize].is_none());
            tries = (2 * tries).min(2 * BATCH_ROWS / open.len().max(1)).max(1);
        }
        if !self.times.findings.has_tie.load(Ordering::Relaxed) {
            mark_ties(history, &mut chosen, passes);
        }
        Ok(chosen)
    }

    /// Turns the final choices into pairs, and notes any tie.
    pub fn pairs(&self, chosen: &[Option<Choice>]) -> Pairs {
        if chosen.iter().flatten().any(|choice| choice.is_kept && choice.is_tied) {
            self.times.findings.has_tie.store(true, Ordering::Relaxed);
        }
        kept_pairs(chosen)
    }
}

fn kept_pairs(chosen: &[Option<Choice>]) -> Pairs {
    let kept = |(row, choice): (u32, &Option<Choice>)| {
        choice.filter(|choice| choice.is_kept).map(|choice| (row, choice.row))
    };
    (0..).zip(chosen).filter_map(kept).unzip()
}

/// Marks each choice whose left row could as well have matched a *twin* of it: an earlier right row
/// that ties with it.
fn mark_ties(
    history: &History<i128>,
    chosen: &mut [Option<Choice>],
    passes: impl Fn(&Pairs) -> Result<Option<Vec<bool>>>,
) {
    let mut twins = kept_pairs(chosen);
    // A condition may turn down any number of twins, and a note is not worth trying them all.
    for _ in 0..MAX_TWINS_TRIED {
        let pairs = twins.0.iter().zip(&twins.1);
        twins = pairs.filter_map(|(&left, &right)| Some((left, history.twin(right)?))).unzip();
        if twins.0.is_empty() {
            break;
        }
        // A twin that was never a candidate may be one on which the condition fails.
        let Ok(passes) = passes(&twins) else { continue };
        for (pair, &left) in twins.0.iter().enumerate() {
            if let Some(choice) = &mut chosen[left as usize] {
                choice.is_tied |= passes.as_ref().is_none_or(|passes| passes[pair]);
            }
        }
    }
}
