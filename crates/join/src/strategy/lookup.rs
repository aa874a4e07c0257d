//! The lookup strategy: the right side is held in memory and indexed, and each left part looks its
//! rows up.
//!
//! It needs no order of either side. Memory is the right side's, plus the parts in flight.

use std::sync::Arc;

use thence_error::Result;
use thence_files::input::Size;
use thence_files::output::MatchedRows;
use thence_kernels::{At, Tick};
use thence_runtime::{Reservation, Workers, batch_bytes, then};

use super::{LeftRows, Matched, Matcher, Matches, Sides};
use crate::indexed::{INDEX_BYTES, Indexed, match_indices};
use crate::{Counts, SideCounts};

/// The right side may have this many rows however small the left is. One thread builds the index,
/// and searching it misses the cache once it is large.
const FEW_ROWS: u64 = 1 << 20;

pub(super) fn suits([left, right]: [Size; 2], memory: usize) -> bool {
    fits(right, memory) && right.rows <= FEW_ROWS.max(left.rows / 4)
}

/// The bytes that indexing a right side of this size takes.
fn working_bytes(size: Size) -> u64 {
    2 * size.bytes + size.rows * INDEX_BYTES as u64
}

fn fits(size: Size, memory: usize) -> bool {
    // The rows are copied once into a single batch, whose offsets have 31 bits.
    size.bytes < 1 << 30 && size.rows < 1 << 30 && working_bytes(size) <= memory as u64 / 2
}

/// The whole right side, indexed.
struct RightIndex<T: Tick> {
    indexed: Indexed<T>,
    matched_rows: Arc<MatchedRows>,
    counts: SideCounts,
    _memory: Reservation,
}

/// Returns `None` if the right side is larger than it seemed, or other jobs hold the memory.
fn index<'a, T: Tick, S: Sides<'a>>(
    matcher: &Arc<Matcher<'a, S>>,
    workers: Workers<'_, 'a>,
) -> Result<Option<RightIndex<T>>> {
    let mut counts = SideCounts::default();
    let mut batches = Vec::new();
    let mut size = Size::default();
    let mut memory = matcher.context.pool.resources.reservation();
    let shared = matcher.clone();
    let read = move |part| {
        let part = shared.sides.read_right::<T>(&part)?;
        Ok((shared.right.keyed(&part)?, part.counts))
    };
    for part in workers.run(then(matcher.sides.right(workers)?, read)) {
        let (batch, seen) = part?;
        size.rows += batch.num_rows() as u64;
        size.bytes += batch_bytes(&batch) as u64;
        if !fits(size, matcher.context.share.memory)
            || !memory.try_resize(working_bytes(size) as usize)
        {
            return Ok(None);
        }
        matcher.context.progress.advance(seen.rows as usize);
        counts += seen;
        batches.push(batch);
    }
    let indexed = Indexed::<T>::new(&matcher.right, batches, &matcher.rule, usize::MAX)?;
    let matched_rows = matcher.right.matched_rows(&indexed.batch);
    Ok(Some(RightIndex { indexed, matched_rows, counts, _memory: memory }))
}

/// Returns the matches, unless the right side cannot be [indexed](index).
pub(super) fn run<'s, 'a, T: Tick, S: Sides<'a>>(
    matcher: &Arc<Matcher<'a, S>>,
    workers: Workers<'s, 'a>,
) -> Result<Option<Matches<'s, 'a, S>>> {
    let right = matcher.arranged(|| Ok(index::<T, S>(matcher, workers)?.map(Arc::new)))?;
    let Some(right) = Option::clone(&right) else { return Ok(None) };
    matcher.count(Counts { right: right.counts, ..Counts::default() });
    let shared = matcher.clone();
    Ok(Some(then(matcher.sides.left(workers)?, move |part| {
        let LeftRows { keys, at, valid, counts } = shared.sides.read_left::<T>(&part)?;
        let mut counts = Counts { left: counts, ..Counts::default() };
        let matches =
            right.indexed.probe(&shared.rule, &keys, At(&at), valid.as_ref(), &mut counts);
        shared.context.progress.advance(matches.len());
        shared.count(counts);
        let matched_rows = right.matched_rows.clone();
        Ok(Matched { part, matched_rows, row_indices: match_indices(matches) })
    })))
}
