//! Sending a job to a scheduler, and waiting for it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ballista_core::serde::protobuf::execute_query_params::Query;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{
    CancelJobParams, CleanJobDataParams, ExecuteQueryParams, GetJobStatusParams, KeyValuePair,
    execute_query_result, job_status,
};
use datafusion_proto::physical_plan::AsExecutionPlan;
use datafusion_proto::protobuf::PhysicalPlanNode;
use thence_exchange::{Cluster, MOST_TASKS, Order, Packets, Post, Spread};
use thence_files::{Error, ErrorKind, Result, lock};
use tokio::runtime::{Handle, Runtime};
use tonic::transport::{Channel, Endpoint};

use crate::fetch::Shuffle;
use crate::stage::{self, Codec};
use crate::{Census, MESSAGE_BYTES, PATIENCE, census_soon, runtime, unreachable};

/// A job is asked after at first this often, and at last this seldom.
const POLL: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(25)];

const NO_EXECUTORS: &str = "has no executors";

/// The process that has it, as a fork has none of its parent's threads.
static RUNTIME: Mutex<Option<(u32, &Runtime)>> = Mutex::new(None);
/// The jobs that have not been cleaned up, for a process that is about to exit.
static OPEN: Mutex<Vec<Job>> = Mutex::new(Vec::new());

/// Nothing is started or reached until a job runs.
pub struct Client {
    scheduler: String,
}

#[derive(Clone)]
struct Job {
    id: String,
    grpc: SchedulerGrpcClient<Channel>,
    runtime: Handle,
}

impl Job {
    /// Stops it, and has the executors delete its files.
    fn close(mut self, is_running: bool) {
        self.runtime.clone().block_on(async {
            let calls = async {
                if is_running {
                    _ = self.grpc.cancel_job(CancelJobParams { job_id: self.id.clone() }).await;
                    // Its tasks must have stopped writing.
                    tokio::time::sleep(8 * POLL[1]).await;
                }
                self.grpc
                    .clean_job_data(CleanJobDataParams {
                        job_id: self.id.clone(),
                        remove_stage_ids: Vec::new(),
                    })
                    .await
            };
            _ = tokio::time::timeout(PATIENCE / 5, calls).await;
        });
    }
}

/// A job, which is closed when its result is dropped.
struct Opened {
    job: Job,
    result: Option<Shuffle>,
}

impl Drop for Opened {
    fn drop(&mut self) {
        lock(&OPEN).retain(|own| own.id != self.job.id);
        self.job.clone().close(self.result.is_none());
    }
}

impl Post for Opened {
    fn bundles(&self) -> Vec<u64> {
        self.result.as_ref().map(Post::bundles).unwrap_or_default()
    }

    fn open(&self, bundle: usize) -> Result<Packets> {
        self.result.as_ref().expect("it has a bundle").open(bundle)
    }
}

impl Client {
    /// `scheduler` is `host:port`.
    pub fn new(scheduler: &str) -> Result<Self> {
        let scheduler =
            scheduler.trim().trim_start_matches("http://").trim_end_matches('/').to_owned();
        match scheduler
            .rsplit_once(':')
            .is_some_and(|own| !own.0.is_empty() && own.1.parse::<u16>().is_ok())
        {
            true => Ok(Self { scheduler }),
            false => Err(Error::new(
                ErrorKind::Usage,
                format!("{scheduler:?} is not a scheduler's address"),
            )
            .help("write a host and a port, such as 127.0.0.1:50050")),
        }
    }

    /// Cancels every job of this process.
    pub fn abandon_jobs() {
        std::mem::take(&mut *lock(&OPEN)).into_iter().for_each(|own| own.close(true));
    }

    /// It fails if there are no executors.
    fn census(&self) -> Result<Census> {
        match census_soon(&self.scheduler, |own| matches!(own, Ok(own) if own.executors == 0))? {
            own if own.executors > 0 => Ok(own),
            _ => Err(Error::new(
                ErrorKind::Io,
                format!("the scheduler at {} {NO_EXECUTORS}", self.scheduler),
            )
            .help(format!(
                "start one with thence cluster executor --scheduler {}",
                self.scheduler
            ))),
        }
    }

    fn lost(&self, cause: tonic::Status) -> Error {
        Error::new(
            ErrorKind::Io,
            format!("lost the scheduler at {}: {}", self.scheduler, cause.message()),
        )
        .help("start it again, and run the job again")
    }

    fn failed(&self, text: &str) -> Error {
        let lacks_executors =
            || self.spread().err().filter(|_| text.to_lowercase().contains("executor"));
        stage::unwrapped(text).or_else(lacks_executors).unwrap_or_else(|| {
            Error::new(ErrorKind::Io, format!("the job failed on the cluster: {text}"))
        })
    }

    /// Compression pays only on a real network.
    fn settings(&self) -> Vec<KeyValuePair> {
        let is_local = self.scheduler.starts_with("127.")
            || self.scheduler.starts_with("localhost:")
            || self.scheduler.starts_with("[::1]");
        let all = [
            ("ballista.planner.adaptive.enabled", "false"),
            ("ballista.scheduler.max_partitions_per_task", "1"),
            ("ballista.shuffle.compression.codec", if is_local { "none" } else { "lz4" }),
        ];
        all.map(|(key, value)| KeyValuePair { key: key.to_owned(), value: Some(value.to_owned()) })
            .into()
    }

    async fn submit(&self, order: &Order) -> Result<Job> {
        let mut plan = Vec::new();
        stage::plan(&Arc::new(order.clone()), order.stages.len() - 1)
            .and_then(|own| {
                PhysicalPlanNode::try_from_physical_plan(own, &Codec::default())?
                    .try_encode(&mut plan)
            })
            .map_err(|cause| self.failed(&cause.to_string()))?;
        let endpoint = Endpoint::from_shared(format!("http://{}", self.scheduler))
            .map_err(|cause| unreachable(&self.scheduler, cause))?;
        let channel = endpoint
            .connect_timeout(PATIENCE / 2)
            .timeout(2 * PATIENCE)
            .connect()
            .await
            .map_err(|cause| unreachable(&self.scheduler, cause))?;
        let mut grpc = SchedulerGrpcClient::new(channel)
            .max_decoding_message_size(MESSAGE_BYTES)
            .max_encoding_message_size(MESSAGE_BYTES);
        let query = ExecuteQueryParams {
            session_id: "thence".to_owned(),
            settings: self.settings(),
            operation_id: order.id.to_string(),
            query: Some(Query::PhysicalPlan(plan)),
        };
        let mut request = tonic::Request::new(query);
        ballista_core::version::insert_version_header(request.metadata_mut());
        match grpc
            .execute_query(request)
            .await
            .map_err(|cause| self.lost(cause))?
            .into_inner()
            .result
        {
            Some(execute_query_result::Result::Success(own)) => {
                Ok(Job { id: own.job_id, grpc, runtime: Handle::current() })
            }
            other => Err(self.failed(&format!("{other:?}"))),
        }
    }

    async fn wait(&self, mut job: Job, cancelled: &AtomicBool) -> Result<Shuffle> {
        let (started, mut counted) = (Instant::now(), Instant::now());
        while !cancelled.load(Ordering::Relaxed) {
            // A job that no executor has begun would wait for ever.
            if counted.elapsed() > PATIENCE / 2 {
                counted = Instant::now();
                match self.census() {
                    Err(error) if error.message.ends_with(NO_EXECUTORS) => return Err(error),
                    Ok(own) if own.stalled.contains(&job.id) => {
                        return Err(Error::new(ErrorKind::Restart, "the job has stalled"));
                    }
                    _ => {}
                }
            }
            let asked = job
                .grpc
                .get_job_status(GetJobStatusParams { job_id: job.id.clone() })
                .await
                .map_err(|cause| self.lost(cause))?;
            match asked.into_inner().status.and_then(|own| own.status) {
                Some(job_status::Status::Failed(own)) => return Err(self.failed(&own.error)),
                Some(job_status::Status::Successful(own)) => {
                    let locations = own
                        .partition_location
                        .into_iter()
                        .map(TryInto::try_into)
                        .collect::<Result<_, ballista_core::error::BallistaError>>();
                    return Ok(Shuffle {
                        locations: locations.map_err(|own| self.failed(&own.to_string()))?,
                        runtime: job.runtime,
                        home: None,
                        lost: Arc::default(),
                    });
                }
                None if started.elapsed() > PATIENCE => {
                    return Err(self.lost(tonic::Status::not_found("it no longer knows the job")));
                }
                _ => tokio::time::sleep((started.elapsed() / 20).clamp(POLL[0], POLL[1])).await,
            }
        }
        Err(Error::new(ErrorKind::Cancelled, "cancelled"))
    }
}

impl Cluster for Client {
    fn spread(&self) -> Result<Spread> {
        let Census { executors, broadcast, .. } = self.census()?;
        Ok(Spread { tasks: executors.min(MOST_TASKS), broadcast })
    }

    fn run(&self, order: &Order, cancelled: &Arc<AtomicBool>) -> Result<Arc<dyn Post>> {
        let handle = match &mut *lock(&RUNTIME) {
            Some((process, own)) if *process == std::process::id() => own.handle(),
            slot => slot
                .insert((std::process::id(), Box::leak(Box::new(runtime(2, 8 << 20)?))))
                .1
                .handle(),
        };
        let mut opened = Opened { job: handle.block_on(self.submit(order))?, result: None };
        lock(&OPEN).push(opened.job.clone());
        opened.result = Some(handle.block_on(self.wait(opened.job.clone(), cancelled))?);
        Ok(Arc::new(opened))
    }
}
