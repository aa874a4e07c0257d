//! The client's side of a job: running it, retrying it, and reading its result.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use thence_error::{Error, ErrorCode, ErrorKind, Result, lock};

use crate::{Arrival, Cluster, Inbox, JobSpec, Notes, from_json};

/// The most times that a client runs a job. The scheduler runs lost tasks again, but if a result is
/// lost after the job has ended, the client must run the job again.
const MAX_RUNS: usize = 4;

/// A job for a cluster, which is run again if its result is lost or a task must retry.
pub struct Delivery {
    cluster: Arc<dyn Cluster>,
    cancelled: Arc<AtomicBool>,
    /// The job spec, and how many times it has run.
    job_spec: Mutex<(JobSpec, usize)>,
    check: Box<dyn Fn() -> Result<()> + Send + Sync>,
    pub notes: Notes,
}

impl Delivery {
    /// Prepares a job, without running it.
    pub fn new(cluster: Arc<dyn Cluster>, job_spec: JobSpec, cancelled: Arc<AtomicBool>) -> Self {
        Self {
            cluster,
            cancelled,
            job_spec: Mutex::new((job_spec, 0)),
            check: Box::new(|| Ok(())),
            notes: Notes::default(),
        }
    }

    /// Has `check` say, after each run, whether its result may be used.
    pub fn checked_by(self, check: impl Fn() -> Result<()> + Send + Sync + 'static) -> Self {
        Self { check: Box::new(check), ..self }
    }

    /// Runs the job. If reading its rows ends in a `Restart`, drop them and call this again.
    pub fn run(&self) -> Result<Inbox> {
        let (job_spec, runs) = &mut *lock(&self.job_spec);
        while *runs < MAX_RUNS {
            *runs += 1;
            let result = self.cluster.run(job_spec, &self.cancelled);
            (self.check)()?;
            match result.and_then(|shuffle_reader| Inbox::new(shuffle_reader, &self.notes)) {
                Err(error) if error.code == Some(ErrorCode::RowsWithdrawn) => {
                    job_spec.is_cautious = true
                }
                Err(error) if error.kind == ErrorKind::Restart => {}
                result => return result,
            }
        }
        Err(Error::new(ErrorKind::Io, "cannot fetch the job's result from the executors")
            .help("check that this machine can reach the hosts that they advertise"))
    }

    /// Runs a job that gives no rows, and returns each task's report.
    pub fn said<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        loop {
            match self.run()?.rows(Arrival::InTurn).try_for_each(|batch| batch.map(drop)) {
                Err(error) if error.kind == ErrorKind::Restart => {}
                result => return result.and_then(|()| self.heard()),
            }
        }
    }

    /// Returns each task's report. Call it after the rows have been read.
    pub fn heard<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        self.notes.all().iter().map(|note| from_json(note.report.as_bytes())).collect()
    }
}
