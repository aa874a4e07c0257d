//! Cuts a merge into steps that workers can sweep: each is one right part, and those rows of one left
//! part that fall within its time.

use std::iter::Fuse;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, UInt32Array};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::{take, take_record_batch};
use thence_error::{Result, Retry};
use thence_kernels::{
    At, Event, KeyTable, Keys, Known, PartMatches, PartSweep, Rule, Tick, Usable, Versions,
};

use crate::right_rows::RightTimes;
use crate::{LeftRows, RightPart, RightSchema, SideCounts};

fn expect_order(is_in_order: bool) -> Result<()> {
    if is_in_order { Ok(()) } else { Err(Retry::MergeFailed.into()) }
}

/// A right part that is in time order, with ids for its own keys.
pub struct RightRun<T: Tick> {
    part: RightPart,
    times: RightTimes<T>,
    table: KeyTable,
    ids: Vec<u32>,
}

impl<T: Tick> RightRun<T> {
    pub fn new(part: RightPart, schema: &RightSchema) -> Result<Arc<Self>> {
        let times = schema.times_of::<T>(&part.batch);
        expect_order(times.usable.is_sorted())?;
        let mut table = KeyTable::default();
        let ids = table.intern(&part.keys);
        Ok(Arc::new(Self { part, times, table, ids }))
    }
}

/// The rows of a left part that can match, which are in time order.
pub struct LeftRun<T: Tick, P> {
    keys: Keys,
    at: ScalarBuffer<T>,
    /// The first of them that is in no step yet.
    next: usize,
    end: LeftEnd<P>,
}

/// What goes with the last step of a left part.
pub struct LeftEnd<P> {
    pub part: P,
    /// Which of its rows the steps have had.
    pub valid: Option<NullBuffer>,
    pub counts: SideCounts,
}

impl<T: Tick, P> LeftRun<T, P> {
    pub fn new(LeftRows { mut keys, mut at, valid, counts }: LeftRows<T>, part: P) -> Result<Self> {
        if let Some(valid) = &valid {
            keys = keys.filter(&BooleanArray::from(valid.inner().clone()))?;
            at = valid.valid_indices().map(|row| at[row]).collect();
        }
        expect_order(at.is_sorted())?;
        Ok(Self { keys, at, next: 0, end: LeftEnd { part, valid, counts } })
    }
}

pub struct Step<T: Tick, P> {
    /// `None` after the end of the right side.
    right: Option<Arc<RightRun<T>>>,
    /// Whether no later step has that right part.
    ends_right: bool,
    /// A left part's keys and times, and which of them the step has.
    left: Option<(Keys, ScalarBuffer<T>, Range<usize>)>,
    left_end: Option<LeftEnd<P>>,
}

/// The result of a [`Step`].
pub struct Swept<T, P> {
    pub matches: PartMatches<T>,
    /// The output columns of the rows that were found, if any were.
    pub found: Option<Vec<ArrayRef>>,
    /// The keys of the open rows, if there are any.
    pub open_keys: Option<Keys>,
    pub leaders: Option<RightPart>,
    pub left_end: Option<LeftEnd<P>>,
}

impl<T: Tick, P> Step<T, P> {
    pub fn sweep(self, rule: &Rule, schema: &RightSchema) -> Result<Swept<T, P>> {
        let Self { right, ends_right, left, left_end } = self;
        let mut sweep = match &right {
            Some(right) => PartSweep::new(&right.ids, right.table.count(), right.times.versions()),
            None => PartSweep::new(
                &[],
                0,
                Versions { known: Known(&[]), event: Event(&[]), usable: Usable(&[]) },
            ),
        };
        let mut swept = Swept {
            matches: PartMatches::default(),
            found: None,
            open_keys: None,
            leaders: None,
            left_end,
        };
        if let Some((keys, at, rows)) = left.filter(|(.., rows)| !rows.is_empty()) {
            let keys = keys.slice(rows.clone())?;
            let ids =
                right.as_ref().map_or_else(|| vec![0; rows.len()], |right| right.table.find(&keys));
            swept.matches = sweep.matches(rule, &ids, At(&at[rows]));
            let open =
                UInt32Array::from_iter_values(swept.matches.open.iter().map(|row| row.index));
            swept.open_keys = (!open.is_empty()).then(|| keys.take(&open)).transpose()?;
        }
        let Some(RightPart { keys, batch, counts }) = right.as_ref().map(|right| &right.part)
        else {
            return Ok(swept);
        };
        if !swept.matches.rows.is_empty() {
            let rows = UInt32Array::from(swept.matches.rows.clone());
            let found = schema.output_of(batch).iter().map(|array| take(array, &rows, None));
            swept.found = Some(found.collect::<Result<_, _>>()?);
        }
        if ends_right {
            let rows = UInt32Array::from(sweep.leaders());
            let batch = take_record_batch(batch, &rows)?;
            swept.leaders = Some(RightPart { keys: keys.take(&rows)?, batch, counts: *counts });
        }
        Ok(swept)
    }
}

/// The steps of a merge, in order.
pub struct Steps<T: Tick, P, L, R> {
    lefts: Fuse<L>,
    rights: Fuse<R>,
    rule: Rule,
    left: Option<LeftRun<T, P>>,
    right: Option<Arc<RightRun<T>>>,
    last_at: Option<T>,
    last_usable: Option<T>,
}

/// Fails unless `times` go on from `last`, which becomes their last.
fn follow<T: Tick>(last: &mut Option<T>, times: &[T]) -> Result<()> {
    let before = *last;
    *last = times.last().copied().or(before);
    expect_order(times.first().is_none_or(|&first| before <= Some(first)))
}

impl<T: Tick, P, L, R> Steps<T, P, L, R>
where
    L: Iterator<Item = Result<LeftRun<T, P>>>,
    R: Iterator<Item = Result<Arc<RightRun<T>>>>,
{
    pub fn new(lefts: L, rights: R, rule: Rule) -> Self {
        Self {
            lefts: lefts.fuse(),
            rights: rights.fuse(),
            rule,
            left: None,
            right: None,
            last_at: None,
            last_usable: None,
        }
    }

    fn step(&mut self) -> Result<Option<Step<T, P>>> {
        if self.left.is_none()
            && let Some(left) = self.lefts.next().transpose()?
        {
            follow(&mut self.last_at, &self.left.insert(left).at)?;
        }
        if self.right.is_none()
            && let Some(right) = self.rights.next().transpose()?
        {
            follow(&mut self.last_usable, &self.right.insert(right).times.usable)?;
        }
        let Some(left) = &mut self.left else {
            // A later right row that is out of order could still change a match.
            let rest =
                |right| Step { right: Some(right), ends_right: true, left: None, left_end: None };
            return Ok(self.right.take().map(rest));
        };
        let is_within = |&at: &T| {
            let right = self.right.as_ref();
            right.is_none_or(|right| {
                right.times.usable.last().is_some_and(|&last| !self.rule.sees(at, last))
            })
        };
        let rows = left.next..left.next + left.at[left.next..].partition_point(is_within);
        left.next = rows.end;
        let ends_right = rows.end < left.at.len();
        let left = Some((left.keys.clone(), left.at.clone(), rows));
        let right = if ends_right { self.right.take() } else { self.right.clone() };
        let left_end = self.left.take_if(|_| !ends_right).map(|left| left.end);
        Ok(Some(Step { right, ends_right, left, left_end }))
    }
}

impl<T: Tick, P, L, R> Iterator for Steps<T, P, L, R>
where
    L: Iterator<Item = Result<LeftRun<T, P>>>,
    R: Iterator<Item = Result<Arc<RightRun<T>>>>,
{
    type Item = Result<Step<T, P>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step().transpose()
    }
}
