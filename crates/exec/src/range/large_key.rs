//! Searches one key whose rows do not fit in memory.
//!
//! Both sides are sorted by the first bound and cut into pieces. By the extremes of its bounds, a
//! right piece is out of a left piece's range, wholly within it, or partly within it. Only the last
//! kind is read, so a long window costs no more than a short one.
//!
//! A quantile or a distinct aggregate needs all its rows at once. If the pieces that a left piece
//! can see do not fit, it goes through all the right rows in order of value instead.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{SortOptions, concat_batches, is_not_null, take_record_batch};
use thence_error::Result;
use thence_functions::order::ascending;
use thence_join::Side;
use thence_plan::logical::Method;
use thence_runtime::{BucketSlice, Buckets, then};

use super::call::RangeCall;
use super::partial::{Partial, Usage};
use super::partitioning::Partitioned;
use super::window::{
    BoundOrdinals, RangeSides, RangeWindow, RangeWindows, Results, WindowSearch, arrays,
};
use crate::node::Batches;
use crate::ordinals::BoundScale;
use crate::sorter::Sorter;
use crate::spool::Spool;
use crate::{Batch, QueryContext, ordinals, spool};

/// The most right pieces that a holistic call reads as one batch.
const MAX_JOINED_PIECES: usize = 4;

/// Rows in order of one column, cut into pieces that can be read in any order.
struct Pieces {
    rows: Arc<Buckets>,
    slices: Vec<BucketSlice>,
}

/// How much of a right piece the rows of a left piece have in range.
#[derive(Clone, Copy, PartialEq)]
enum Overlap {
    None,
    Some,
    All,
}

/// Both sides of the key, and what is known of their pieces without reading them.
struct LargeKey<'k> {
    windows: &'k RangeWindows,
    lefts: Pieces,
    rights: Pieces,
    /// Each bound's values and limits in the [extreme rows](extremes) of each piece.
    extremes: Vec<BoundOrdinals>,
    /// For each right piece and each window, the partials of all its rows.
    totals: Vec<Vec<Vec<Partial>>>,
    /// For each call that needs them, by its output: the right rows that count, in order of value.
    by_value: Vec<(usize, Pieces)>,
}

impl Pieces {
    fn sorted<'a>(
        batches: Batches<'_, 'a>,
        column: usize,
        query: &'a QueryContext,
    ) -> Result<Self> {
        let rows = then(batches, |batch: Batch<'a>| batch.record());
        let sorted = Sorter::of(rows, query, vec![(column, SortOptions::default())])?.finish()?;
        let Spool(rows) = Spool::new(then(sorted, |rows| Ok(rows.into())), query)?;
        let slices = rows.pieces(0, query.share.memory / (32 * query.share.workers));
        Ok(Self { rows, slices })
    }

    fn load(&self, piece: usize) -> Result<RecordBatch> {
        self.rows.load(&self.slices[piece])
    }

    fn all(&self) -> impl Iterator<Item = Result<RecordBatch>> {
        (0..self.slices.len()).map(|piece| self.load(piece))
    }

    /// Returns what `read` makes of each piece.
    fn map<T: Send>(
        &self,
        query: &QueryContext,
        read: impl Fn(RecordBatch) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        let keep = |found| {
            all.push(found);
            Ok(())
        };
        query.pool.for_each(
            (0..self.slices.len()).map(Ok),
            |piece| read(self.load(piece)?),
            keep,
        )?;
        Ok(all)
    }
}

/// Returns two of `rows` for each bound: those in which this side of it is least and greatest.
fn extremes(windows: &RangeWindows, rows: &RecordBatch, side: Side) -> Result<RecordBatch> {
    let mut chosen = Vec::new();
    for bound in &windows.bounds {
        // The left side's limits have the order that its values would under the opposite comparison.
        let mut comparison = bound.comparison;
        comparison.is_upper ^= side == Side::Left;
        let operand = if side == Side::Left { &bound.left } else { &bound.right };
        let (_, values) = BoundScale::of(comparison, &arrays(operand, rows)?)?;
        let all = 0..values.len() as u32;
        chosen.extend(all.clone().min_by_key(|&row| values[row as usize]));
        chosen.extend(all.max_by_key(|&row| values[row as usize]));
    }
    Ok(take_record_batch(rows, &UInt32Array::from(chosen))?)
}

fn joined(batches: &[RecordBatch]) -> Result<RecordBatch> {
    Ok(concat_batches(batches[0].schema_ref(), batches)?)
}

/// Searches a bucket of one key, and calls `send` with each piece of left rows and its results.
pub fn search<'a>(
    windows: &'a RangeWindows,
    sides: &Partitioned,
    bucket: usize,
    send: &(impl Fn(&RecordBatch, Results) -> Result<()> + Sync),
    query: &'a QueryContext,
) -> Result<()> {
    let (left_order, right_order) =
        windows.bounds.first().map_or((0, 0), |first| (first.left.value, first.right.value));
    let lefts = Pieces::sorted(sides.batches(0, bucket, query), left_order, query)?;
    let rights =
        Pieces::sorted(spool::numbered(sides.batches(1, bucket, query)), right_order, query)?;
    let left_extremes = lefts.map(query, |rows| extremes(windows, &rows, Side::Left))?;
    let summarize = |rows: RecordBatch| {
        let all = WindowSearch::of_all(&rows);
        let totals = windows
            .windows
            .iter()
            .map(|window| all.partials(window, position(&rows), Usage::Merged));
        Ok((extremes(windows, &rows, Side::Right)?, totals.collect::<Result<Vec<_>>>()?))
    };
    let (right_extremes, totals): (Vec<_>, Vec<_>) =
        rights.map(query, summarize)?.into_iter().unzip();
    let extremes = windows.ordinals(&joined(&left_extremes)?, &joined(&right_extremes)?)?;
    let mut key = LargeKey { windows, lefts, rights, extremes, totals, by_value: Vec::new() };

    for window in &windows.windows {
        let fits = |left: usize| key.seen(window, left).len() <= MAX_JOINED_PIECES;
        if (0..key.lefts.slices.len()).all(fits) {
            continue;
        }
        for call in window.calls.iter().filter(|call| call.is_holistic()) {
            let counted = |batch: Batch<'a>| match call.counted(&batch.record()?)? {
                Some(counted) => batch.filter(&BooleanArray::from(counted.into_inner())),
                None => Ok(batch),
            };
            let batches = then(sides.batches(1, bucket, query), counted);
            key.by_value.push((call.output, Pieces::sorted(batches, call.column(), query)?));
        }
    }
    let search = |piece: usize| {
        let left = key.lefts.load(piece)?;
        send(&left, windows.gathered(|index, _| key.results(index, piece, &left))?)
    };
    query.pool.for_each((0..key.lefts.slices.len()).map(Ok), search, Ok)
}

/// The column of the sorted right rows that has their order in the input.
fn position(right: &RecordBatch) -> Option<usize> {
    Some(right.num_columns() - 1)
}

fn merge(all: &mut Option<Vec<Partial>>, more: Vec<Partial>) -> Result<()> {
    match all {
        Some(all) => {
            all.iter_mut().zip(&more).try_for_each(|(partial, more)| partial.merge(more))?
        }
        None => *all = Some(more),
    }
    Ok(())
}

impl LargeKey<'_> {
    fn overlap(&self, window: &RangeWindow, left: usize, right: usize) -> Overlap {
        let rows = 2 * self.windows.bounds.len();
        let mut overlap = Overlap::All;
        for &bound in &window.bounds {
            let BoundOrdinals { values, limits } = &self.extremes[bound];
            let values = &values[right * rows + 2 * bound..][..2];
            let limits = &limits[left * rows + 2 * bound..][..2];
            if values.iter().min() > limits.iter().max() {
                return Overlap::None;
            } else if values.iter().max() > limits.iter().min() {
                overlap = Overlap::Some;
            }
        }
        overlap
    }

    /// The right pieces of which a left piece may have some rows in range.
    fn seen(&self, window: &RangeWindow, left: usize) -> Vec<usize> {
        (0..self.rights.slices.len())
            .filter(|&right| self.overlap(window, left, right) != Overlap::None)
            .collect()
    }

    /// Returns what `work` makes of the search of `right` for `left`.
    fn searching<T>(
        &self,
        window: &RangeWindow,
        left: &RecordBatch,
        right: &RecordBatch,
        work: impl FnOnce(WindowSearch<'_>) -> Result<T>,
    ) -> Result<T> {
        work(RangeSides::new(self.windows, left, right)?.search(window)?)
    }

    /// The results of the window at `index` for `left`, which are the rows of a left `piece`.
    fn results(&self, index: usize, piece: usize, left: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let window = &self.windows.windows[index];
        let seen = self.seen(window, piece);
        let mut partials = None;
        let mut of_all = None;
        for &right in seen.iter().filter(|_| !window.calls.iter().all(RangeCall::is_holistic)) {
            if self.overlap(window, piece, right) == Overlap::All {
                merge(&mut of_all, self.totals[right][index].clone())?;
            } else {
                let right = self.rights.load(right)?;
                let partial = |search: WindowSearch<'_>| {
                    search.partials(window, position(&right), Usage::Merged)
                };
                merge(&mut partials, self.searching(window, left, &right, partial)?)?;
            }
        }
        if let Some(of_all) = of_all {
            let open = window.open_rows(left)?;
            merge(
                &mut partials,
                of_all.iter().map(|partial| partial.spread(&open)).collect::<Result<_>>()?,
            )?;
        }

        let mut partials = partials.into_iter().flatten();
        let result = |call: &RangeCall| {
            if seen.is_empty() {
                return nothing(call, left);
            } else if !call.is_holistic() {
                return partials.next().expect("it has one for each").finish(call);
            } else if seen.len() <= MAX_JOINED_PIECES {
                let pieces = seen.iter().map(|&right| self.rights.load(right));
                let right = joined(&pieces.collect::<Result<Vec<_>>>()?)?;
                return self.searching(window, left, &right, |search| search.holistic(call));
            }
            let (_, pieces) = self
                .by_value
                .iter()
                .find(|(output, _)| *output == call.output)
                .expect("they have been sorted");
            match call.method {
                _ if pieces.slices.is_empty() => nothing(call, left),
                Method::Quantile => self.quantile(window, call, left, pieces),
                _ => self.distinct(window, call, left, pieces),
            }
        };
        window.calls.iter().map(result).collect()
    }

    /// Counts each left row's rows, and then counts through the `pieces` again to those it wants.
    fn quantile(
        &self,
        window: &RangeWindow,
        call: &RangeCall,
        left: &RecordBatch,
        pieces: &Pieces,
    ) -> Result<ArrayRef> {
        let add = |all: &mut [i64], more: &[i64]| {
            all.iter_mut().zip(more).for_each(|(all, more)| *all += more)
        };
        let mut counts = vec![0; left.num_rows()];
        for right in pieces.all() {
            add(&mut counts, &self.searching(window, left, &right?, |search| search.counts())?);
        }
        let quantile = call.quantile()?;
        let mut before = vec![0; counts.len()];
        let mut neighbours: Option<ArrayRef> = None;
        for right in pieces.all() {
            let found = self.searching(window, left, &right?, |search| {
                let here = search.counts()?;
                let within = |left: usize, rank: usize| {
                    let rank = rank as i64 - before[left];
                    (0..here[left]).contains(&rank).then_some(rank as u32)
                };
                let ranks = |left: usize| {
                    quantile
                        .ranks(counts[left] as usize)
                        .map_or([None; 2], |ranks| ranks.map(|rank| within(left, rank)))
                };
                let found = search.select(call, ranks)?;
                add(&mut before, &here);
                Ok(found)
            })?;
            neighbours = Some(match neighbours {
                Some(earlier) => zip(&is_not_null(&found)?, &found, &earlier)?,
                None => found,
            });
        }
        call.of_neighbours(&counts, &neighbours.expect("there is a piece"))
    }

    /// Adds up the `pieces`. A value that runs on from one into the next counts in the later only for
    /// the left rows that have not yet seen it.
    fn distinct(
        &self,
        window: &RangeWindow,
        call: &RangeCall,
        left: &RecordBatch,
        pieces: &Pieces,
    ) -> Result<ArrayRef> {
        let mut total = None;
        let mut last_value = Vec::new();
        let mut has_seen = vec![false; left.num_rows()];
        for right in pieces.all() {
            let right = right?;
            let values = right.column(call.column());
            let encoded = |row: usize| {
                Ok::<_, thence_error::Error>(
                    ascending(&values.slice(row, 1))?.row(0).data().to_vec(),
                )
            };
            if encoded(0)? != std::mem::replace(&mut last_value, encoded(values.len() - 1)?) {
                has_seen.fill(false);
            }
            let ids = ordinals::identities(values)?;
            let (first, last) = (ids[0], ids[ids.len() - 1]);
            self.searching(window, left, &right, |search| {
                let among = |is_kept: &dyn Fn(i64) -> bool| {
                    let mut search = search.clone();
                    search.keep_rights(|right| is_kept(ids[right]));
                    search
                };
                let mut of_first = among(&|id| id == first);
                of_first.keep_lefts(|left| !has_seen[left]);
                merge(&mut total, vec![of_first.distinct(call, &ids)?])?;
                merge(&mut total, vec![among(&|id| id != first).distinct(call, &ids)?])?;
                for (has_seen, count) in has_seen.iter_mut().zip(among(&|id| id == last).counts()?)
                {
                    *has_seen = count > 0 || (*has_seen && first == last);
                }
                Ok(())
            })?;
        }
        total.expect("there is a piece").remove(0).finish(call)
    }
}

/// A call's results for left rows that have no right rows.
fn nothing(call: &RangeCall, left: &RecordBatch) -> Result<ArrayRef> {
    Ok(arrow::compute::take(
        &call.of_nothing()?,
        &UInt32Array::from(vec![0; left.num_rows()]),
        None,
    )?)
}
