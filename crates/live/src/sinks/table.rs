//! Rows into a table. They are committed with the job's state, so each is there exactly once.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use thence_files::{Result, batch_bytes};
use thence_index::Bounds;
use thence_sql::tables::{Loader, Receipt};
use thence_store::{Mark, Table};

use super::Sink;
use crate::checkpoint::sealed;
use crate::state::{Restoring, Saving};

/// A job that has had no row for this long has caught up with its input.
const CAUGHT_UP: Duration = Duration::from_millis(250);

pub struct TableSink {
    loader: Loader,
    /// What the table knows the job by, unless its input cannot be read again.
    job: Option<String>,
    mark: Option<Mark>,
    rows: Vec<RecordBatch>,
    bytes: usize,
    most_bytes: usize,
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
            most_bytes: (memory / 8).min(128 << 20),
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

    /// Returns whether the job has committed before.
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
        self.bytes >= self.most_bytes
    }

    /// Whether the table still waits for a job that has caught up.
    pub fn has_news(&self) -> bool {
        self.mark.as_ref().is_some_and(|own| own.behind.is_some())
            && self.last_row.elapsed() > CAUGHT_UP
    }

    /// The least time in the rows at hand is about where the slowest partition is.
    fn reached(&self) -> Result<Option<i64>> {
        let Some(time) = self.loader.snapshot.layout().settings.time else { return Ok(None) };
        let least = self
            .rows
            .iter()
            .map(|own| Ok(Bounds::of(own.column(time.column))?.0.whole()))
            .collect::<Result<Vec<_>>>()?;
        Ok(least
            .into_iter()
            .flatten()
            .min()
            .map(|own| own as i64)
            .or(self.mark.as_ref().and_then(|own| own.behind)))
    }

    /// Returns any notice.
    pub fn commit(&mut self, state: Saving, has_ended: bool) -> Result<Option<String>> {
        let state = sealed(state)?;
        let behind = self.reached()?.filter(|_| !has_ended && self.last_row.elapsed() <= CAUGHT_UP);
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
        self.bytes = self.bytes + batch_bytes(&batch);
        self.last_row = Instant::now();
        self.rows.push(batch);
        Ok(())
    }

    /// A job that stops at a late row has committed all that it can go on from, unless it cannot go on at all.
    fn finish(&mut self) -> Result<()> {
        if self.job.is_some() { Ok(()) } else { self.commit(Saving::default(), true).map(drop) }
    }
}
