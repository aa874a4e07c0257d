//! Rows that are all there already: a table's, or those of a batch query.

use std::sync::{Arc, Mutex};

use datafusion_expr::LogicalPlan;
use thence_files::input::{Slice, Table};
use thence_files::output::{Once, WriteOptions};
use thence_files::{Pool, Result};
use thence_sql::Planner;
use thence_sql::run::lock;

use super::decoder::{Decoded, Decoder};
use super::inlet::{self, Bookmark, Outlet};
use super::{Bell, changed};
use crate::chunk::Chunk;
use crate::operators::Lane;
use crate::state::{Restoring, Saving};

#[derive(Clone, Default)]
struct Taken {
    rows: u64,
    /// The last of them, by which a changed input is noticed.
    last: Option<String>,
}

impl Bookmark for Taken {
    type Step = Self;

    fn advance(&mut self, step: Self) {
        *self = step;
    }

    fn save(&self, saving: &mut Saving) {
        saving.numbers([self.rows as i64]);
        saving.texts(&self.last);
    }

    fn restore(restoring: &mut Restoring) -> Result<Self> {
        Ok(Self { rows: restoring.numbers::<1>()?[0] as u64, last: restoring.texts()?.pop() })
    }
}

/// A row's values that the query reads.
fn spelled(chunk: &Chunk, row: usize) -> Result<String> {
    Ok(format!(
        "{:?}",
        crate::state::row(&chunk.columns, row)?.iter().map(ToString::to_string).collect::<Vec<_>>()
    ))
}

/// Gives `each` a table's rows after the first `skip`, with how many have then been read, and once
/// the last row that was passed over. Returns how many there are.
pub fn read(
    table: &Table,
    (decoder, pool): (&Decoder, &Pool),
    skip: u64,
    mut each: impl FnMut(Decoded, u64, Option<String>) -> Result<()>,
) -> Result<u64> {
    let (columns, mut count): (Vec<usize>, u64) =
        (decoder.places(table).into_iter().flatten().collect(), 0);
    let decode = |slice: Slice<'_>| decoder.read(table, slice.load()?, &|own| own);
    pool.for_each(table.scan(&columns, decoder.part_size()), decode, |mut decoded| {
        let (before, rows) = (count, decoded.chunk.rows);
        count += rows as u64;
        if before >= skip {
            return each(decoded, count, None);
        } else if count < skip {
            return Ok(());
        }
        let start = (skip - before) as usize;
        let passed = spelled(&decoded.chunk, start - 1)?;
        decoded = Decoded::of(decoded.chunk.slice(start..rows)?);
        each(decoded, count, Some(passed))
    })?;
    if count < skip { Err(changed(table.name())) } else { Ok(count) }
}

pub fn replayed(decoder: Decoder, pool: Arc<Pool>, bell: &Bell) -> Lane {
    inlet::lane(bell, true, move |mut taken: Taken, outlet| {
        let (table, skip) = (decoder.file.table.clone(), taken.rows);
        let each = |decoded: Decoded, rows, passed: Option<String>| {
            if passed.is_some() && passed != taken.last {
                return Err(changed(table.name()));
            }
            if let Some(last) = decoded.chunk.rows.checked_sub(1) {
                taken.last = Some(spelled(&decoded.chunk, last)?);
            }
            outlet.send(decoded, Taken { rows, last: taken.last.clone() })
        };
        read(&table, (&decoder, &pool), skip, each).map(drop)
    })
}

/// `plan` has been optimized.
pub fn computed(plan: LogicalPlan, planner: Planner, bell: &Bell) -> Lane {
    inlet::lane(bell, false, move |taken: Taken, outlet: Outlet<Taken>| {
        let rows = Mutex::new(taken.rows);
        let receiver = Once::new(
            taken.rows,
            |_| Ok(()),
            move |batch| {
                *lock(&rows) += batch.num_rows() as u64;
                outlet
                    .send(Decoded::of(Chunk::of(&batch)), Taken { rows: *lock(&rows), last: None })
            },
        );
        planner.write_optimized(&plan, &WriteOptions::to_memory(Arc::new(receiver))).map(drop)
    })
}
