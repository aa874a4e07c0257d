//! Four ways to bring matching rows together. All give the same rows in the same order.

mod arrangement;
mod by_part;
mod lookup;
mod merge;
mod partition;
mod probes;
mod reverse;

use std::any::Any;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use arrow::array::UInt32Array;
use arrow::buffer::{NullBuffer, ScalarBuffer};
use thence_error::{Result, lock};
use thence_files::input::Size;
use thence_files::output::MatchedRows;
use thence_kernels::{Direction, Keys, Rule, Tick};
use thence_runtime::{Pool, Progress, Resources, SpillBudget, Tasks, Workers};

use crate::{AsOfPlan, Counts, Findings, RightPart, RightSchema, SideCounts, TickWidth, Timing};

pub use self::arrangement::Arrangements;

/// The join strategies, in the order in which each falls back to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// The right side is small: index it, and stream the left.
    Lookup,
    /// Both sides are in time order: stream both.
    Merge,
    /// The left side is much the smaller: index its keys and times, and stream the right.
    ReverseLookup,
    /// Any size, any order: partition both sides into buckets by key.
    Partition,
}

/// A join's two inputs. Each may be scanned more than once, and must be cut the same way each time.
pub trait Sides<'a>: Send + Sync + 'a {
    /// A run of either side's rows.
    type Part: Send + 'a;

    /// The estimated sizes of the left side and of the right.
    fn sizes(&self) -> [Size; 2];
    fn left<'s>(&self, workers: Workers<'s, 'a>) -> Result<Tasks<'s, 'a, Self::Part>>;
    fn right<'s>(&self, workers: Workers<'s, 'a>) -> Result<Tasks<'s, 'a, Self::Part>>;
    /// Called before the left side is scanned more than once.
    fn repeat_left(&self, _workers: Workers<'_, 'a>) -> Result<()> {
        Ok(())
    }
    fn rows(part: &Self::Part) -> usize;
    fn read_left<T: Tick>(&self, part: &Self::Part) -> Result<LeftRows<T>>;
    fn read_right<T: Tick>(&self, part: &Self::Part) -> Result<RightPart>;
}

/// The keys and times of a left part, which are all that matching needs of it.
pub struct LeftRows<T: Tick> {
    pub keys: Keys,
    pub at: ScalarBuffer<T>,
    /// The rows that can match: they have both a key and a time.
    pub valid: Option<NullBuffer>,
    pub counts: SideCounts,
}

/// A left part, some right rows, and which of them each left row gets.
pub struct Matched<P> {
    pub part: P,
    pub matched_rows: Arc<MatchedRows>,
    pub row_indices: UInt32Array,
}

type Matches<'s, 'a, S> = Tasks<'s, 'a, Matched<<S as Sides<'a>>::Part>>;

/// What one run of a join may use.
#[derive(Clone, Copy)]
pub struct MatchContext<'a> {
    pub pool: &'a Pool,
    pub spill_budget: &'a SpillBudget,
    pub progress: &'a Progress,
    /// The part of the pool's resources that this join may use.
    pub share: &'a Resources,
    /// The strategy to try first, in place of the one that the sizes suggest.
    pub preferred: Option<Strategy>,
    /// Whether the caller can take back rows, as it must if a merge fails.
    pub may_merge: bool,
    /// Set if other joins have the same right side.
    pub arrangements: Option<&'a Arrangements>,
}

/// One run of a join.
pub struct Matcher<'a, S> {
    sides: S,
    rule: Rule,
    width: TickWidth,
    right: RightSchema,
    findings: Arc<Findings>,
    context: MatchContext<'a>,
    counts: Mutex<Counts>,
}

impl<'a, S: Sides<'a>> Matcher<'a, S> {
    pub fn new(
        sides: S,
        plan: &AsOfPlan,
        right: RightSchema,
        context: MatchContext<'a>,
    ) -> Arc<Self> {
        let Timing { rule, width, .. } = plan.timing;
        let findings = plan.findings.clone();
        Arc::new(Self { sides, rule, width, right, findings, context, counts: Mutex::default() })
    }

    /// Returns each left part's matches, by the first strategy that suits the input.
    ///
    /// A merge's matches hold only once they have all been taken, so the caller must end each
    /// attempt with [`Findings::finish_attempt`].
    pub fn matches<'s>(
        self: &Arc<Self>,
        workers: Workers<'s, 'a>,
    ) -> Result<(Strategy, Matches<'s, 'a, S>)> {
        let findings = self.findings.clone();
        // A merge that was given up may have seen ties among rows that did not win in the end.
        findings.has_tie.store(false, Ordering::Relaxed);
        let (strategy, mut matches) = match self.width {
            TickWidth::Narrow => self.start::<i64>(workers)?,
            TickWidth::Wide => self.start::<i128>(workers)?,
        };
        findings.is_merging.store(strategy == Strategy::Merge, Ordering::Relaxed);
        if strategy != Strategy::Merge {
            return Ok((strategy, matches));
        }
        // If an earlier scan stopped short, its assumption of sorted input stays unconfirmed.
        let mut is_sure = !findings.is_unconfirmed.swap(true, Ordering::Relaxed);
        let confirmed = std::iter::from_fn(move || {
            let next = matches.next();
            match next {
                None if is_sure => findings.is_unconfirmed.store(false, Ordering::Relaxed),
                Some(Err(_)) => is_sure = false,
                _ => {}
            }
            next
        });
        Ok((strategy, Box::new(confirmed)))
    }

    fn start<'s, T: Tick>(
        self: &Arc<Self>,
        workers: Workers<'s, 'a>,
    ) -> Result<(Strategy, Matches<'s, 'a, S>)> {
        let MatchContext { progress, share, preferred, may_merge, .. } = self.context;
        let must_not_merge = self.findings.must_not_merge.load(Ordering::Relaxed);
        let sizes = self.sides.sizes();
        let rows = sizes[0].rows.saturating_add(sizes[1].rows);
        // A merge is tried only once a lookup has been ruled out.
        if !must_not_merge
            && preferred
                .map_or(lookup::suits(sizes, share.memory), |first| first == Strategy::Lookup)
        {
            progress.start(rows);
            if let Some(matches) = lookup::run::<T, S>(self, workers)? {
                return Ok((Strategy::Lookup, matches));
            }
        }
        self.sides.repeat_left(workers)?;
        if self.rule.direction == Direction::Backward && preferred != Some(Strategy::Partition) {
            let first_task = self.sides.left(workers)?.next();
            let first_rows =
                first_task.map(|task| self.sides.read_left::<T>(&task?()?)).transpose()?;
            let prefers_reverse = preferred == Some(Strategy::ReverseLookup);
            let is_in_order = first_rows.as_ref().is_none_or(merge::is_in_order);
            if may_merge && !must_not_merge && !prefers_reverse && is_in_order {
                progress.start(rows);
                if let Some(matches) = merge::run::<T, S>(self, workers)? {
                    return Ok((Strategy::Merge, matches));
                }
            }
            let suits =
                |first: LeftRows<T>| reverse::suits(self.sides.sizes(), &first.keys, share.memory);
            if prefers_reverse || first_rows.is_some_and(suits) {
                progress.start(rows);
                if let Some(matches) = reverse::run::<T, S>(self, workers)? {
                    return Ok((Strategy::ReverseLookup, matches));
                }
            }
        }
        progress.start(rows.saturating_mul(2));
        Ok((Strategy::Partition, partition::run::<T, S>(self, workers)?))
    }

    /// Returns the right side as `make` arranges it, or as another join has already.
    fn arranged<A: Any + Send + Sync>(&self, make: impl FnOnce() -> Result<A>) -> Result<Arc<A>> {
        Arrangements::get_or_make(self.context.arrangements, &self.findings, make)
    }

    /// The counts so far, which are complete once all the matches have been taken.
    pub fn counts(&self) -> Counts {
        lock(&self.counts).clone()
    }

    fn count(&self, more: Counts) {
        if more.tied > 0 {
            self.findings.has_tie.store(true, Ordering::Relaxed);
        }
        *lock(&self.counts) += more;
    }
}
