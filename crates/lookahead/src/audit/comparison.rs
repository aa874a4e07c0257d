//! Compares two results that are sorted by time, by stepping through both one time after another.

use std::fs::File;
use std::io::BufReader;

use arrow::array::{AsArray, RecordBatch};
use arrow::ipc::reader::FileReader;
use thence_error::Result;
use thence_files::output::to_text;
use thence_functions::types::is_text;

use super::cuts::CutTime;
use super::difference::{Cell, CellRow, Difference, DifferenceCounter};
use super::saved::{AxisTick, NO_TIME, SavedRows, ticks};

/// The number of rows that the fast path tests at once for exact equality.
const STRIDE: usize = 1_024;

/// A read position in a saved result.
struct RowCursor {
    batches: FileReader<BufReader<File>>,
    batch: RecordBatch,
    ticks: Vec<AxisTick>,
    next: usize,
}

impl RowCursor {
    fn new(saved: &SavedRows) -> Result<Self> {
        let batches = saved.batches()?;
        Ok(Self {
            batch: RecordBatch::new_empty(batches.schema()),
            batches,
            ticks: Vec::new(),
            next: 0,
        })
    }

    /// The time of the next row, if there is one.
    fn peek(&mut self) -> Result<Option<AxisTick>> {
        while self.next == self.ticks.len() {
            let Some(batch) = self.batches.next().transpose()? else { return Ok(None) };
            self.ticks = ticks(batch.column(0))?;
            self.batch = batch;
            self.next = 0;
        }
        Ok(Some(self.ticks[self.next]))
    }

    /// Consumes the next rows that have this time. `columns` gives each column's name, and whether
    /// it is text in both results.
    fn take(&mut self, time: AxisTick, columns: &[(String, bool)]) -> Result<Vec<CellRow>> {
        let mut rows: Vec<CellRow> = Vec::new();
        while self.peek()? == Some(time) {
            let start = rows.len();
            let count = self.ticks[self.next..].partition_point(|&tick| tick == time);
            rows.resize_with(start + count, Vec::new);
            for (name, is_text) in columns {
                let texts = self
                    .batch
                    .column_by_name(name)
                    .map(|column| to_text(&column.slice(self.next, count)))
                    .transpose()?;
                let mut texts = texts.iter().flat_map(|texts| texts.as_string::<i32>());
                rows[start..]
                    .iter_mut()
                    .for_each(|row| row.push(Cell::new(texts.next().flatten(), *is_text)));
            }
            self.next += count;
        }
        Ok(rows)
    }
}

/// Returns the number of rows that the first result has up to `cut`, and how the second result,
/// which ends at `cut`, differs from them.
pub fn compare(
    results: [&SavedRows; 2],
    cut: Option<&CutTime>,
) -> Result<(u64, Option<Difference>)> {
    let [mut whole, mut other] = [RowCursor::new(results[0])?, RowCursor::new(results[1])?];
    let schemas = [whole.batch.schema(), other.batch.schema()];
    let mut columns: Vec<(String, bool)> = Vec::new();
    let mut seen = foldhash::HashSet::default();
    for field in schemas
        .iter()
        .flat_map(|schema| &schema.fields()[1..])
        .filter(|field| seen.insert(field.name()))
    {
        let is_text = schemas.iter().all(|schema| {
            schema.field_with_name(field.name()).is_ok_and(|field| is_text(field.data_type()))
        });
        columns.push((field.name().clone(), is_text));
    }
    let mut tally = DifferenceCounter::new(
        columns.iter().map(|(name, _)| name.clone()).collect(),
        cut.map(|cut| cut.text.clone()),
    );
    let mut rows = 0;
    let end = cut.map_or(NO_TIME, |cut| cut.tick);
    loop {
        let times = [whole.peek()?.filter(|&time| time <= end), other.peek()?];
        let Some(time) = times.into_iter().flatten().min() else {
            return Ok((rows as u64, tally.finish()));
        };
        let count = STRIDE.min(whole.ticks.len() - whole.next).min(other.ticks.len() - other.next);
        if count > 0 && whole.batch.slice(whole.next, count) == other.batch.slice(other.next, count)
        {
            whole.next += count;
            other.next += count;
            rows += count;
            continue;
        }
        let sides = [whole.take(time, &columns)?, other.take(time, &columns)?];
        rows += sides[0].len();
        tally.add(sides);
    }
}
