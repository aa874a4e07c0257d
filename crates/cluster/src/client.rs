//! Sending a job to a scheduler, and waiting for it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ballista_core::serde::protobuf::{CancelJobParams, GetJobStatusParams, job_status};
use datafusion_proto::physical_plan::AsExecutionPlan;
use datafusion_proto::protobuf::PhysicalPlanNode;
use thence_error::{Error, ErrorKind, Result, Retry, lock};
use thence_exchange::{Cluster, JobSpec, MAX_TASKS, Packets, ShuffleReader, Spread};
use thence_runtime::cancellation;
use tokio::runtime::{Handle, Runtime};

use crate::cluster_status::ClusterStatus;
use crate::dial::{Address, Dialer, Link, patiently, rpc};
use crate::fetch::Shuffle;
use crate::leases::{JobLease, STOPPING};
use crate::stage::StageCodec;
use crate::{PATIENCE, cluster_status, runtime, stage};

/// The shortest and the longest interval between polls of the scheduler for a job's status.
const MIN_POLL: Duration = Duration::from_millis(2);
const MAX_POLL: Duration = Duration::from_millis(25);

/// The shared runtime, with the id of the process that started it. A fork has none of its parent's
/// threads, so it needs a new one.
static RUNTIME: Mutex<Option<(u32, &Runtime)>> = Mutex::new(None);
/// The jobs that are running, so that a process that is about to exit can cancel them.
static RUNNING: Mutex<Vec<SubmittedJob>> = Mutex::new(Vec::new());

/// Runs jobs on a scheduler. It starts no threads and opens no connections until a job runs.
pub struct Client {
    scheduler: Address,
    dialer: Dialer,
}

#[derive(Clone)]
struct SubmittedJob {
    id: String,
    scheduler: Link,
    runtime: Handle,
}

impl SubmittedJob {
    /// Cancels the job, and gives its tasks time to stop. The end of its lease would cancel it too,
    /// but an output is deleted only once its tasks have stopped.
    fn cancel(&self) {
        let cancelling = async {
            _ = self
                .scheduler
                .scheduler()
                .cancel_job(CancelJobParams { job_id: self.id.clone() })
                .await;
            tokio::time::sleep(STOPPING).await;
        };
        _ = self.runtime.block_on(async { tokio::time::timeout(PATIENCE / 5, cancelling).await });
    }
}

/// A job's result, which the executors keep until this and all its readers are dropped.
struct Leased {
    result: Shuffle,
    lease: Arc<JobLease>,
}

impl ShuffleReader for Leased {
    fn blocks(&self) -> Vec<u64> {
        self.result.blocks()
    }

    fn open(&self, block: usize) -> Result<Packets> {
        let mut packets = self.result.open(block)?;
        let lease = self.lease.clone();
        Ok(Box::new(std::iter::from_fn(move || {
            let _held = &lease;
            packets.next()
        })))
    }
}

fn shared_runtime() -> Result<&'static Runtime> {
    let mut slot = lock(&RUNTIME);
    match *slot {
        Some((process, runtime)) if process == std::process::id() => Ok(runtime),
        _ => Ok(slot.insert((std::process::id(), Box::leak(Box::new(runtime(2, 8 << 20)?)))).1),
    }
}

impl Client {
    /// Makes a client for `scheduler`, which is `host:port`. The environment names any secret.
    pub fn new(scheduler: &str) -> Result<Self> {
        Ok(Self { scheduler: Address::parse(scheduler)?, dialer: Dialer::from_environment()? })
    }

    /// Cancels every job of this process.
    pub fn abandon_jobs() {
        std::mem::take(&mut *lock(&RUNNING)).iter().for_each(SubmittedJob::cancel);
    }

    async fn cluster_status(&self) -> Result<ClusterStatus> {
        let is_early = |answer: &Result<ClusterStatus>| {
            answer.as_ref().is_ok_and(|cluster_status| cluster_status.executors == 0)
        };
        cluster_status::ask_soon(&self.dialer, &self.scheduler, is_early).await
    }

    fn no_executors(&self) -> Error {
        Error::new(ErrorKind::Io, format!("the scheduler at {} has no executors", self.scheduler))
            .help(format!("start one with thence cluster executor --scheduler {}", self.scheduler))
    }

    fn lost(&self, cause: String) -> Error {
        Error::new(ErrorKind::Io, format!("lost the scheduler at {}: {cause}", self.scheduler))
            .help("start it again, and run the job again")
    }

    async fn failed(&self, text: &str) -> Error {
        if let Some(error) = stage::unwrapped(text) {
            return error;
        }
        match self.cluster_status().await {
            Ok(ClusterStatus { executors: 0, .. }) => self.no_executors(),
            _ => Error::new(ErrorKind::Io, format!("the job failed on the cluster: {text}")),
        }
    }

    async fn submit(&self, job_spec: &JobSpec) -> Result<(SubmittedJob, JobLease)> {
        let mut plan = Vec::new();
        stage::plan(&Arc::new(job_spec.clone()), job_spec.stages.len() - 1)
            .and_then(|root| {
                PhysicalPlanNode::try_from_physical_plan(root, &StageCodec::default())?
                    .try_encode(&mut plan)
            })
            .map_err(|cause| {
                Error::new(ErrorKind::Internal, format!("cannot encode the job: {cause}"))
            })?;
        let scheduler = self.dialer.link(&self.scheduler)?;
        let lease = patiently(JobLease::take(&scheduler, plan))
            .await
            .flatten()
            .map_err(|cause| self.lost(cause))?;
        Ok((SubmittedJob { id: lease.job.clone(), scheduler, runtime: Handle::current() }, lease))
    }

    async fn wait(&self, job: &SubmittedJob, cancelled: &AtomicBool) -> Result<Shuffle> {
        let started = Instant::now();
        let mut counted = Instant::now();
        let mut scheduler = job.scheduler.scheduler();
        while !cancelled.load(Ordering::Relaxed) {
            // A job that no executor has begun would wait for ever.
            if counted.elapsed() > PATIENCE / 2 {
                counted = Instant::now();
                match self.cluster_status().await {
                    Ok(ClusterStatus { executors: 0, .. }) => return Err(self.no_executors()),
                    Ok(cluster_status) if cluster_status.stalled.contains(&job.id) => {
                        return Err(Error::new(ErrorKind::Io, "the job has stalled")
                            .retryable(Retry::LostJob));
                    }
                    _ => {}
                }
            }
            let answer =
                rpc(scheduler.get_job_status(GetJobStatusParams { job_id: job.id.clone() })).await;
            match answer.map_err(|cause| self.lost(cause))?.status.and_then(|status| status.status)
            {
                Some(job_status::Status::Failed(failure)) => {
                    return Err(self.failed(&failure.error).await);
                }
                Some(job_status::Status::Successful(success)) => {
                    let locations = success
                        .partition_location
                        .into_iter()
                        .map(TryInto::try_into)
                        .collect::<Result<_, ballista_core::error::BallistaError>>();
                    return Ok(Shuffle {
                        locations: locations.map_err(|cause| self.lost(cause.to_string()))?,
                        runtime: job.runtime.clone(),
                        dialer: self.dialer.clone(),
                        executor_context: None,
                        lost: Arc::default(),
                    });
                }
                // The job has ended while this process was suspended, or the scheduler has
                // restarted.
                None if started.elapsed() > PATIENCE => {
                    return Err(Error::new(ErrorKind::Io, "the scheduler no longer knows the job")
                        .retryable(Retry::LostJob));
                }
                _ => tokio::time::sleep((started.elapsed() / 20).clamp(MIN_POLL, MAX_POLL)).await,
            }
        }
        Err(cancellation::cancelled())
    }
}

impl Cluster for Client {
    fn spread(&self) -> Result<Spread> {
        match shared_runtime()?.block_on(self.cluster_status())? {
            ClusterStatus { executors: 0, .. } => Err(self.no_executors()),
            ClusterStatus { executors, broadcast, .. } => {
                Ok(Spread { tasks: executors.min(MAX_TASKS), broadcast })
            }
        }
    }

    fn run(
        &self,
        job_spec: &JobSpec,
        cancelled: &Arc<AtomicBool>,
    ) -> Result<Arc<dyn ShuffleReader>> {
        let runtime = shared_runtime()?;
        let started = Instant::now();
        let (job, lease) = runtime.block_on(self.submit(job_spec))?;
        tracing::debug!(job = %job.id, stages = job_spec.stages.len(), "job submitted");
        lock(&RUNNING).push(job.clone());
        let result = runtime.block_on(self.wait(&job, cancelled)).inspect_err(|_| job.cancel());
        let failure = result.as_ref().err().map(|error| error.kind);
        tracing::debug!(job = %job.id, ?failure, elapsed = ?started.elapsed(), "job ended");
        lock(&RUNNING).retain(|other| other.id != job.id);
        Ok(Arc::new(Leased { result: result?, lease: Arc::new(lease) }))
    }
}
