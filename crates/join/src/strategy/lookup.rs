//! The right side is held in memory and indexed, and each left part looks its rows up.
//!
//! It needs no order of either side. Memory is the right side's, plus the parts in flight.

use thence_files::input::Size;
use thence_files::output::Writer;
use thence_files::{Pool, Result, batch_bytes};
use thence_kernels::{At, Tick};

use super::Run;
use crate::Counts;
use crate::indexed::{INDEX_BYTES, Indexed, picks};
use crate::plan::Plan;

/// One thread builds the index, and searching it misses the cache once it is large.
const FEW_ROWS: u64 = 1 << 20;

pub(super) fn suits(plan: &Plan<'_>, pool: &Pool) -> bool {
    let right = plan.right.size();
    fits(right, pool) && right.rows <= FEW_ROWS.max(plan.left.size().rows / 4)
}

fn fits(Size { rows, bytes }: Size, pool: &Pool) -> bool {
    // The rows are copied once into a single batch, whose offsets have 31 bits.
    bytes < 1 << 30
        && rows < 1 << 30
        && 2 * bytes + rows * INDEX_BYTES as u64 <= pool.resources.memory as u64 / 2
}

/// `None` if the right side is larger than it seemed.
pub(super) fn run<T: Tick>(run: Run<'_>, writer: &mut Writer) -> Result<Option<Counts>> {
    let Run { plan: Plan { left, right, rule, .. }, pool, progress, encoder } = run;
    let (mut counts, mut batches, mut size) = (Counts::default(), Vec::new(), Size::default());
    let read = |slice| {
        let part = right.read::<T>(slice)?;
        Ok((right.keyed(&part)?, part.counts))
    };
    let loaded = pool.scope(|workers| -> Result<bool> {
        for part in workers.map(right.scan(), read) {
            let (batch, seen) = part?;
            size.rows += batch.num_rows() as u64;
            size.bytes += batch_bytes(&batch) as u64;
            if !fits(size, pool) {
                return Ok(false);
            }
            progress.advance(seen.rows as usize);
            counts.right += seen;
            batches.push(batch);
        }
        Ok(true)
    });
    if !loaded? {
        return Ok(None);
    }

    let indexed = Indexed::<T>::new(right, batches)?;
    let palette = right.palette(&indexed.batch);
    let join = |slice| {
        let rows = left.read::<T>(slice)?;
        let mut counts = Counts { left: rows.counts, ..Counts::default() };
        let matches =
            indexed.probe(rule, (&rows.keys, At(&rows.at)), rows.valid.as_ref(), &mut counts);
        progress.advance(matches.len());
        Ok((left.emit(encoder, &rows.part, &palette, picks(matches))?, counts))
    };
    pool.for_each(left.scan(), join, |(encoded, seen)| {
        counts += seen;
        writer.write(encoded)
    })?;
    Ok(Some(counts))
}
