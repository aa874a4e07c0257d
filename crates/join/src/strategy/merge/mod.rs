//! The merge strategy: both sides stream past in time order, and each key holds its best right row
//! so far.
//!
//! ```text
//! workers       decode both sides        sweep each step                 assemble a left part's matches
//!                        └──────────────┐   ┌──────┴───────────────────┐   ┌──┘
//! this thread           cut them into steps by time        settle the open rows, and admit the leaders
//! ```
//!
//! So this thread's work follows the keys of each part, and not its rows; [`PartSweep`] has the terms.
//! Order is verified on every row, to the end of both sides. Memory is one right row for each key, plus
//! the parts in flight.
//!
//! [`PartSweep`]: thence_kernels::PartSweep

mod held;
mod steps;

use std::sync::Arc;

use arrow::array::Array;
use arrow::compute::concat;
use thence_error::{Result, Retry};
use thence_files::output::MatchedRows;
use thence_kernels::Tick;
use thence_runtime::{Workers, ready, then};

use self::held::{HeldRows, Settled};
use self::steps::{LeftEnd, LeftRun, RightRun, Step, Steps};
use super::{LeftRows, Matched, Matcher, Matches, Sides};
use crate::Counts;
use crate::arrays::is_valid;
use crate::indexed::{UNMATCHED, match_indices};

/// Starts the merge, and returns the matches. `None` if the first rows are out of order. If later
/// ones are, or there are too many keys to hold, the matches end in [`Retry::MergeFailed`].
pub(super) fn run<'s, 'a, T: Tick, S: Sides<'a>>(
    matcher: &Arc<Matcher<'a, S>>,
    workers: Workers<'s, 'a>,
) -> Result<Option<Matches<'s, 'a, S>>> {
    let shared = matcher.clone();
    let read = move |part| RightRun::<T>::new(shared.sides.read_right::<T>(&part)?, &shared.right);
    let rights = workers.run(then(matcher.sides.right(workers)?, read));
    let shared = matcher.clone();
    let read = move |part| LeftRun::new(shared.sides.read_left::<T>(&part)?, part);
    let lefts = workers.run(then(matcher.sides.left(workers)?, read));

    let shared = matcher.clone();
    let sweep = move |step: Step<T, S::Part>| step.sweep(&shared.rule, &shared.right);
    let mut swept = workers.narrowed().map(Steps::new(lefts, rights, matcher.rule), sweep);
    let mut held = Some(HeldRows::<T, S>::new(matcher.clone()));
    let mut next_part = move || {
        let mut pieces = Vec::new();
        while let Some(state) = &mut held {
            let Some(step) = swept.next().transpose()? else {
                held.take().into_iter().for_each(HeldRows::finish);
                break;
            };
            let (piece, end) = state.settle(step)?;
            pieces.extend(Some(piece).filter(|piece| !piece.matches.is_empty()));
            if let Some(end) = end {
                return Ok(Some((pieces, end)));
            }
        }
        Ok::<_, thence_error::Error>(None)
    };
    let first = match next_part() {
        Err(error) if error.retry == Some(Retry::MergeFailed) => return Ok(None),
        first => first.transpose(),
    };
    let parts = first.into_iter().chain(std::iter::from_fn(move || next_part().transpose()));
    let shared = matcher.clone();
    Ok(Some(then(ready(parts), move |(pieces, end)| assemble(&shared, pieces, end))))
}

/// Whether some left rows are in time order. Asking this of the first part saves starting a merge
/// on most shuffled inputs.
pub(super) fn is_in_order<T: Tick>(LeftRows { at, valid, .. }: &LeftRows<T>) -> bool {
    (0..at.len()).filter(|&row| is_valid(valid.as_ref(), row)).map(|row| at[row]).is_sorted()
}

/// Puts together the matches of one left part.
fn assemble<'a, S: Sides<'a>>(
    matcher: &Matcher<'a, S>,
    pieces: Vec<Settled>,
    LeftEnd { part, valid, counts }: LeftEnd<S::Part>,
) -> Result<Matched<S::Part>> {
    let mut matches = Vec::with_capacity(S::rows(&part));
    let mut rows = 0;
    for piece in &pieces {
        // An addition that saturates leaves a row unmatched.
        matches.extend(piece.matches.iter().map(|index| index.saturating_add(rows)));
        rows += piece.count as u32;
    }
    if let Some(valid) = valid {
        let mut of_valid = matches.into_iter();
        let next =
            |is_valid: bool| of_valid.by_ref().take(is_valid.into()).next().unwrap_or(UNMATCHED);
        matches = valid.iter().map(next).collect();
    }
    let row_indices = match_indices(matches);
    let matched = (row_indices.len() - row_indices.null_count()) as u64;
    matcher.count(Counts { left: counts, matched, ..Counts::default() });
    matcher.context.progress.advance(row_indices.len());

    let groups: Vec<_> = pieces.iter().flat_map(|piece| &piece.groups).collect();
    let Some(first) = groups.first() else {
        return Ok(Matched { part, matched_rows: matcher.right.no_matched_rows(), row_indices });
    };
    let column =
        |index: usize| concat(&groups.iter().map(|group| &*group[index]).collect::<Vec<_>>());
    let columns = (0..first.len()).map(column).collect::<Result<_, _>>()?;
    Ok(Matched { part, matched_rows: MatchedRows::new(columns, rows as usize), row_indices })
}
