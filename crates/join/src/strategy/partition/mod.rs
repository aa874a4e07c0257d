//! The partition strategy: both sides are partitioned into buckets by key, and each bucket is
//! joined alone.
//!
//! ```text
//! right parts ─ partition by key ─┐
//!                                 ├─ index and probe each bucket ─ matches by left part ───┐
//! left parts ── partition by key ─┘                                                        │
//! left parts, read again ────────────────────────────── each beside its matches ─ output ◄─┘
//! ```
//!
//! Of the left side only the key, the time and the row's position are partitioned. A bucket is
//! small enough to index within the cache, which makes this the fast way for shuffled input as well
//! as the way that spills. It needs no order of either side. Memory is a spill budget for the
//! buckets, plus one bucket or part for each worker. A bucket that is too large is
//! [split].

mod split;

use arrow::array::RecordBatch;
use thence_error::Result;
use thence_kernels::{At, Rule, Tick};
use thence_runtime::{Buckets, Pool, Progress, Scattered, SpillBudget, Task, Workers, batch_bytes};

use super::by_part::MatchesByPart;
use super::probes::{Probes, numbered};
use super::{MatchContext, Matcher, Matches, Sides};
use crate::indexed::{Indexed, UNMATCHED};
use crate::{Counts, RightSchema, SideCounts};

/// A bucket of this size is indexed and searched mostly within the cache.
const BUCKET_BYTES: usize = 3 << 19;

/// Both sides' rows, partitioned in the same way.
struct PartitionedSides<'p> {
    pub left: &'p Buckets,
    pub right: &'p Buckets,
}

/// The right side, partitioned into `count` buckets.
struct PartitionedRight {
    buckets: Buckets,
    count: usize,
    counts: SideCounts,
}

/// The state that the joins of all buckets share.
struct Joiner<'j, 'a> {
    pub right: &'j RightSchema,
    pub pool: &'a Pool,
    pub spill_budget: &'a SpillBudget,
    /// The most bytes of one side that a worker holds at once.
    pub limit: usize,
    rule: &'j Rule,
    progress: &'a Progress,
    right_row_bytes: usize,
    matches: MatchesByPart,
}

pub(super) fn run<'s, 'a, T: Tick, S: Sides<'a>>(
    matcher: &Matcher<'a, S>,
    workers: Workers<'s, 'a>,
) -> Result<Matches<'s, 'a, S>> {
    let Matcher { sides, rule, right, context, .. } = matcher;
    let MatchContext { pool, spill_budget, progress, .. } = context;
    let limit = matcher.context.share.part_bytes.min(64 << 20);
    let size = sides.sizes()[1];
    let matches = MatchesByPart::new(spill_budget);
    let right_row_bytes = size.row_bytes();
    let joiner =
        Joiner { right, pool, spill_budget, limit, rule, progress, right_row_bytes, matches };

    // More buckets mean smaller fragments, so go past 512 only to keep the buckets within the
    // limit.
    let bytes = size.bytes as usize;
    let count = (bytes / BUCKET_BYTES).min(512).max((bytes / limit.div_ceil(2)).min(1_024));
    let count = count.max(2 * pool.resources.workers);
    let right_rows = matcher.arranged(|| partition_right::<T, S>(matcher, workers, count))?;
    let count = right_rows.count;
    let (left_rows, left_counts) = partition_left::<T, S>(matcher, workers, count)?;
    let mut counts = Counts { left: left_counts, right: right_rows.counts, ..Counts::default() };
    let partitioned = PartitionedSides { left: &left_rows, right: &right_rows.buckets };

    let wanted = (0..count).filter(|&bucket| partitioned.left.size(bucket).0 > 0);
    let (large, small): (Vec<_>, Vec<_>) =
        wanted.partition(|&bucket| partitioned.right.size(bucket).1 > limit);
    counts += joiner.join_all::<T>(&partitioned, small, |_| Vec::new())?;
    for bucket in large {
        counts += split::join::<T>(&joiner, &partitioned, bucket)?;
    }
    matcher.count(counts);
    joiner.matches.beside_left(matcher, workers)
}

fn partition_right<'a, T: Tick, S: Sides<'a>>(
    Matcher { sides, right, context, .. }: &Matcher<'a, S>,
    workers: Workers<'_, 'a>,
    count: usize,
) -> Result<PartitionedRight> {
    let buckets = Buckets::new(context.spill_budget);
    let scatter = |task: Task<'a, S::Part>| {
        let part = sides.read_right::<T>(&task()?)?;
        Ok((buckets.scatter(&right.keyed(&part)?, &part.keys.buckets(count, 0))?, part.counts))
    };
    let counts = gather(sides.right(workers)?, scatter, &buckets, context)?;
    Ok(PartitionedRight { buckets, count, counts })
}

fn partition_left<'a, T: Tick, S: Sides<'a>>(
    Matcher { sides, context, .. }: &Matcher<'a, S>,
    workers: Workers<'_, 'a>,
    count: usize,
) -> Result<(Buckets, SideCounts)> {
    let buckets = Buckets::new(context.spill_budget);
    let scatter = |(index, task): (usize, Task<'a, S::Part>)| {
        let rows = sides.read_left::<T>(&task()?)?;
        Probes::scatter(index, rows, &buckets, |keys| keys.buckets(count, 0))
    };
    let counts = gather(numbered(sides.left(workers)?), scatter, &buckets, context)?;
    Ok((buckets, counts))
}

/// Has workers `scatter` each part, and adds the rows to `buckets` in order.
fn gather<P: Send>(
    parts: impl Iterator<Item = Result<P>>,
    scatter: impl Fn(P) -> Result<(Scattered, SideCounts)> + Sync,
    buckets: &Buckets,
    context: &MatchContext<'_>,
) -> Result<SideCounts> {
    let mut counts = SideCounts::default();
    context.pool.for_each(parts, scatter, |(scattered, seen)| {
        context.progress.advance(seen.rows as usize);
        counts += seen;
        buckets.add(scattered);
        Ok(())
    })?;
    Ok(counts)
}

impl Joiner<'_, '_> {
    /// Joins `buckets`, each with any right rows that it `borrows` from others.
    pub fn join_all<T: Tick>(
        &self,
        partitioned: &PartitionedSides<'_>,
        buckets: Vec<usize>,
        borrows: impl Fn(usize) -> Vec<RecordBatch> + Sync,
    ) -> Result<Counts> {
        let join = |bucket| {
            let indexed = self.index::<T>(borrows(bucket), partitioned, bucket)?;
            let mut counts = Counts::default();
            for batch in partitioned.left.read(bucket, self.probe_bytes()) {
                self.matches.add(self.probe(&indexed, Probes::of(&batch?), &mut counts)?);
            }
            self.progress.advance(partitioned.right.size(bucket).0);
            Ok(counts)
        };
        let mut counts = Counts::default();
        self.pool.for_each(buckets.into_iter().map(Ok), join, |seen| {
            counts += seen;
            Ok(())
        })?;
        Ok(counts)
    }

    /// How many bytes of left rows to probe at once, so that their matches stay within the limit. A
    /// left row is about 24 bytes.
    fn probe_bytes(&self) -> usize {
        self.limit / 2 / self.right_row_bytes.div_ceil(24)
    }

    /// Indexes `batches` and a bucket's right rows. A bucket can still be too large if many rows
    /// have one key and time, so rows that can never be chosen are dropped as it is read.
    fn index<T: Tick>(
        &self,
        mut batches: Vec<RecordBatch>,
        partitioned: &PartitionedSides<'_>,
        bucket: usize,
    ) -> Result<Indexed<T>> {
        let mut bytes = 0;
        let mut max_bytes = self.limit;
        for batch in partitioned.right.read(bucket, self.limit) {
            let batch = batch?;
            if bytes >= max_bytes / 2 {
                batches = vec![Indexed::<T>::survivors(self.right, batches)?];
                bytes = batch_bytes(&batches[0]);
                max_bytes = max_bytes.max(4 * bytes);
            }
            bytes += batch_bytes(&batch);
            batches.push(batch);
        }
        Indexed::new(self.right, batches, self.rule, partitioned.left.size(bucket).0)
    }

    fn probe<T: Tick>(
        &self,
        indexed: &Indexed<T>,
        probes: Probes<T>,
        counts: &mut Counts,
    ) -> Result<Scattered> {
        let Self { rule, right, .. } = self;
        let matches = indexed.probe(rule, &probes.keys, At(&probes.at), None, counts);
        let matched = matches.into_iter().enumerate().filter(|&(_, choice)| choice != UNMATCHED);
        let matched = matched.map(|(probe, choice)| (probes.origin(probe), choice));
        self.matches.scatter(right, &indexed.batch, matched)
    }
}
