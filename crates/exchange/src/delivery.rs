//! The client's side of a job: running it, retrying it, and reading its result.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use thence_error::{Result, Retry, lock};
use thence_runtime::retry;

use crate::{Arrival, Cluster, Inbox, JobSpec, Notes, from_json};

/// A job for a cluster, which is run again if its result is lost or a task must retry.
pub struct Delivery {
    cluster: Arc<dyn Cluster>,
    cancelled: Arc<AtomicBool>,
    job_spec: Mutex<JobSpec>,
    check: Box<dyn Fn() -> Result<()> + Send + Sync>,
    pub notes: Notes,
}

impl Delivery {
    /// Prepares a job, without running it.
    pub fn new(cluster: Arc<dyn Cluster>, job_spec: JobSpec, cancelled: Arc<AtomicBool>) -> Self {
        Self {
            cluster,
            cancelled,
            job_spec: Mutex::new(job_spec),
            check: Box::new(|| Ok(())),
            notes: Notes::default(),
        }
    }

    /// Has `check` say, after each run, whether its result may be used.
    pub fn checked_by(self, check: impl Fn() -> Result<()> + Send + Sync + 'static) -> Self {
        Self { check: Box::new(check), ..self }
    }

    /// Runs the job. If reading its rows ends in [`Retry::LostJob`], drop them and call this again.
    pub fn run(&self) -> Result<Inbox> {
        let mut job_spec = lock(&self.job_spec);
        retry(&[Retry::LostJob, Retry::RowsWithdrawn], |earlier| {
            job_spec.is_cautious |= earlier.contains(&Retry::RowsWithdrawn);
            let result = self.cluster.run(&job_spec, &self.cancelled);
            (self.check)()?;
            Inbox::new(result?, &self.notes)
        })
    }

    /// Runs a job that gives no rows, and returns each task's report.
    pub fn run_for_reports<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        retry(&[Retry::LostJob], |_| {
            self.run()?.rows(Arrival::InTurn).try_for_each(|batch| batch.map(drop))?;
            self.reports()
        })
    }

    /// Returns each task's report. Call it after the rows have been read.
    pub fn reports<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        self.notes.all().iter().map(|note| from_json(note.report.as_bytes())).collect()
    }
}
