//! A job's result at the client.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use thence_files::{Error, ErrorKind, Result, lock};

use crate::{Arrival, Cluster, Inbox, JobSpec, Notes, from_json};

pub(crate) const RETRY_NEEDED: &str = "a task has sent rows that it must take back";
/// The scheduler runs lost tasks again, but a result that is lost after the job has ended is the client's to mend.
const MAX_RUNS: usize = 4;

pub struct Delivery {
    cluster: Arc<dyn Cluster>,
    cancelled: Arc<AtomicBool>,
    /// The job, and how often it has run.
    job_spec: Mutex<(JobSpec, usize)>,
    check: Box<dyn Fn() -> Result<()> + Send + Sync>,
    pub notes: Notes,
}

impl Delivery {
    /// Nothing runs yet.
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
                Err(error) if error.message == RETRY_NEEDED => job_spec.is_cautious = true,
                Err(error) if error.kind == ErrorKind::Restart => {}
                result => return result,
            }
        }
        Err(Error::new(ErrorKind::Io, "cannot fetch the job's result from the executors")
            .help("check that this machine can reach the hosts that they advertise"))
    }

    /// Runs a job that gives no rows, and returns what each task has said.
    pub fn said<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        loop {
            match self.run()?.rows(Arrival::InTurn).try_for_each(|own| own.map(drop)) {
                Err(error) if error.kind == ErrorKind::Restart => {}
                result => return result.and_then(|()| self.heard()),
            }
        }
    }

    /// What each task has said, once the rows have been read.
    pub fn heard<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        self.notes.all().iter().map(|own| from_json(own.said.as_bytes())).collect()
    }
}
