//! A stream's latest rows, as a table that is drawn again when they change.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use console::Term;
use thence_error::{Result, lock};
use thence_files::output::{Preview, Receiver, to_text};
use thence_live::RETRACT;

use crate::table;
use crate::terminal::print;

const KEPT_ROWS: usize = 1_000;
/// The least time between two drawings.
const FRAME: Duration = Duration::from_millis(100);

/// A receiver of a stream's output that shows the latest rows on standard output.
#[derive(Debug, Default)]
pub struct Screen {
    rows: Mutex<LatestRows>,
    /// Signalled when the table becomes stale, and when the screen is closed.
    changed: Condvar,
}

#[derive(Debug, Default)]
struct LatestRows {
    names: Vec<String>,
    retracts: bool,
    rows: VecDeque<Vec<Option<String>>>,
    total: u64,
    /// The index of the row that has just been retracted, which is where the next row goes.
    gap: Option<usize>,
    is_stale: bool,
    is_closed: bool,
    /// How many lines are on the terminal.
    lines: usize,
}

impl LatestRows {
    fn wipe(&mut self) {
        _ = Term::stdout().clear_last_lines(std::mem::take(&mut self.lines));
        self.is_stale = !self.names.is_empty();
    }

    fn draw(&mut self) -> Result<()> {
        if !self.is_stale {
            return Ok(());
        }
        // The names, the rule, the count and the cursor take four lines.
        let room = Term::stdout().size_checked().map_or(KEPT_ROWS, |(height, _)| {
            usize::from(height).saturating_sub(5).clamp(1, table::MAX_ROWS)
        });
        let rows = self.rows.iter().skip(self.rows.len().saturating_sub(room)).cloned().collect();
        let text = table::render_as(
            &Preview { names: self.names.clone(), rows, total: self.total },
            "earlier row",
        );
        self.wipe();
        self.lines = text.lines().count();
        self.is_stale = false;
        print(text.as_bytes())
    }
}

impl Screen {
    /// Starts redrawing the table on a terminal. Any other output gets it once, at the end.
    pub fn open() -> Arc<Self> {
        let screen = Arc::new(Self::default());
        if Term::stdout().is_term() {
            let screen = screen.clone();
            std::thread::spawn(move || screen.redraw_until_closed());
        }
        screen
    }

    fn redraw_until_closed(&self) {
        let mut rows = lock(&self.rows);
        loop {
            let stale = self.changed.wait_while(rows, |rows| !rows.is_stale && !rows.is_closed);
            rows = stale.unwrap_or_else(PoisonError::into_inner);
            if rows.is_closed || rows.draw().is_err() {
                return;
            }
            let rested = self.changed.wait_timeout_while(rows, FRAME, |rows| !rows.is_closed);
            rows = rested.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Erases the table and calls `say`, so that the table is next drawn beneath what it prints.
    pub fn beneath(&self, say: impl FnOnce()) {
        let mut shown = lock(&self.rows);
        shown.wipe();
        say();
        self.changed.notify_one();
    }

    /// Draws the table for the last time.
    pub fn close(&self) -> Result<()> {
        let mut rows = lock(&self.rows);
        rows.is_closed = true;
        self.changed.notify_one();
        rows.draw()
    }
}

impl Receiver for Screen {
    fn start(&self, schema: SchemaRef) -> Result<()> {
        let mut shown = lock(&self.rows);
        shown.names = schema.fields().iter().map(|field| field.name().clone()).collect();
        shown.retracts =
            shown.names.len() > 1 && shown.names.pop_if(|name| name == RETRACT).is_some();
        shown.is_stale = true;
        self.changed.notify_one();
        Ok(())
    }

    fn add(&self, mut batch: RecordBatch) -> Result<()> {
        let shown = &mut *lock(&self.rows);
        if !shown.retracts {
            let passed = batch.num_rows().saturating_sub(KEPT_ROWS);
            shown.total += passed as u64;
            batch = batch.slice(passed, batch.num_rows() - passed);
        }
        let texts =
            batch.columns().iter().map(|column| to_text(column)).collect::<Result<Vec<_>>>()?;
        for index in 0..batch.num_rows() {
            let cell = |column: &arrow::array::ArrayRef| {
                column.is_valid(index).then(|| column.as_string::<i32>().value(index).to_owned())
            };
            let mut row: Vec<Option<String>> = texts.iter().map(cell).collect();
            if shown.retracts && row.pop().flatten().is_some_and(|flag| flag == "true") {
                shown.gap = shown
                    .rows
                    .iter()
                    .rposition(|shown_row| *shown_row == row)
                    .inspect(|&index| drop(shown.rows.remove(index)));
                shown.total = shown.total.saturating_sub(1);
            } else {
                shown.rows.insert(shown.gap.take().unwrap_or(shown.rows.len()), row);
                shown.rows.drain(..shown.rows.len().saturating_sub(KEPT_ROWS));
                shown.total += 1;
            }
        }
        shown.is_stale = true;
        self.changed.notify_one();
        Ok(())
    }
}
