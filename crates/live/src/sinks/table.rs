//! The sink for a table. Rows are committed with the job's state, so each is there exactly once.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use thence_engine::tables::{Loader, Receipt};
use thence_error::Result;
use thence_index::Bounds;
use thence_runtime::batch_bytes;
use thence_store::{Mark, Table};

use super::Sink;
use crate::state::{Restoring, Saving, sealed};

/// A job that has had no row for this long has caught up with its input.
const CAUGHT_UP: Duration = Duration::from_millis(250);

/// Whether more rows may follow a commit.
#[derive(Clone, Copy, PartialEq)]
pub enum InputStatus {
    Open,
    Ended,
}

pub struct TableSink {
    loader: Loader,
    /// The job's key in the table, or `None` if its input cannot be read again.
    job: Option<String>,
    mark: Option<Mark>,
    rows: Vec<RecordBatch>,
    bytes: usize,
    max_bytes: usize,
    last_row: Instant,
}

impl TableSink {
    pub fn new(loader: Loader, memory: usize) -> Self {
        Self {
            loader,
            job: None,
            mark: None,
            rows: Vec::new(),
            bytes: 0,
            max_bytes: (memory / 8).min(128 << 20),
            last_row: Instant::now(),
        }
    }

    pub fn table(&self) -> &Table {
        &self.loader.snapshot.table
    }

    /// The checkpoint folder of a job that was given none.
    pub fn folder(table: &Table, job: &str) -> PathBuf {
        table.label(&format!("streams/{job}")).into()
    }

    /// Sets the job's key, and loads its last commit. Returns whether the job has committed before.
    pub fn claim(&mut self, job: &str) -> Result<bool> {
        (self.job, self.mark) =
            (Some(job.to_owned()), self.loader.snapshot.table.snapshot()?.jobs.get(job).cloned());
        Ok(self.mark.is_some())
    }

    pub fn name(&self) -> &str {
        &self.loader.snapshot.manifest.definition.name
    }

    pub fn state(&self) -> Result<Option<Restoring>> {
        self.mark.as_ref().map(|mark| Restoring::open(&self.table().state_of(mark)?)).transpose()
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= self.max_bytes
    }

    /// Whether the job has caught up although its last commit says that it is behind, so that
    /// another commit is needed.
    pub fn needs_commit(&self) -> bool {
        self.mark.as_ref().is_some_and(|mark| mark.behind.is_some())
            && self.last_row.elapsed() > CAUGHT_UP
    }

    /// Returns the least time in the uncommitted rows, which is about where the slowest partition
    /// is. With no such time, returns the one in the last commit.
    fn reached(&self) -> Result<Option<i64>> {
        let Some(time) = self.loader.snapshot.layout().settings.time else { return Ok(None) };
        let min_times = self
            .rows
            .iter()
            .map(|batch| Ok(Bounds::of(batch.column(time.column))?.0.whole()))
            .collect::<Result<Vec<_>>>()?;
        Ok(min_times
            .into_iter()
            .flatten()
            .min()
            .map(|time| time as i64)
            .or(self.mark.as_ref().and_then(|mark| mark.behind)))
    }

    /// Commits the buffered rows together with `state`, and then tidies the table. Returns any
    /// notice for the user.
    pub fn commit(&mut self, state: Saving, input: InputStatus) -> Result<Option<String>> {
        let state = sealed(state)?;
        let behind = self
            .reached()?
            .filter(|_| input == InputStatus::Open && self.last_row.elapsed() <= CAUGHT_UP);
        let receipt = self.job.as_ref().map(|job| Receipt {
            job,
            before: self.mark.as_ref(),
            state: &state,
            behind,
        });
        self.mark = self.loader.append(std::mem::take(&mut self.rows), receipt)?;
        self.bytes = 0;
        let started = Instant::now();
        let notice = self.loader.tidy();
        self.last_row += started.elapsed();
        Ok(notice)
    }
}

impl Sink for TableSink {
    fn write(&mut self, batch: RecordBatch) -> Result<()> {
        self.bytes += batch_bytes(&batch);
        self.last_row = Instant::now();
        self.rows.push(batch);
        Ok(())
    }

    /// Commits the remaining rows of a job that has no key, and so cannot resume. Any other job,
    /// even one stopped by a late row, has already committed all that it can resume from.
    fn finish(&mut self) -> Result<()> {
        if self.job.is_some() {
            Ok(())
        } else {
            self.commit(Saving::default(), InputStatus::Ended).map(drop)
        }
    }
}
