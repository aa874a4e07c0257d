//! A job lasts for as long as its client's request does.
//!
//! The answer to the request that submits a job gives its id, and then never ends. A client that is
//! slow, or even suspended, keeps it open at no cost. When the client is done or dies, its kernel
//! closes the connection, and the job is cancelled and its files are deleted. A client whose
//! machine has gone is noticed by TCP's keep-alive.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use axum::body::Body;
use ballista_core::JobId;
use ballista_core::serde::protobuf::execute_query_params::Query;
use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpc;
use ballista_core::serde::protobuf::{
    ExecuteQueryParams, KeyValuePair, execute_query_result, job_status,
};
use ballista_scheduler::scheduler_server::SchedulerServer;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use http_body_util::BodyExt;

use crate::dial::Link;
use crate::{MESSAGE_BYTES, PATIENCE};

pub const PATH: &str = "/thence/jobs";
/// A cancelled job's tasks have stopped writing after this long.
pub const STOPPING: Duration = Duration::from_millis(200);

/// A job's id, or why the scheduler has not taken it. It is sent as a line of JSON.
type Submission = Result<String, String>;

/// The client's end of a lease: the open response that keeps a job alive. Dropping it ends the job.
pub struct JobLease {
    pub job: String,
    _answer: std::sync::Mutex<tonic::body::Body>,
}

impl JobLease {
    /// Submits an encoded plan.
    pub async fn take(scheduler: &Link, plan: Vec<u8>) -> Result<Self, String> {
        let mut answer = scheduler.post(PATH, plan).await?;
        let mut line = Vec::new();
        while !line.ends_with(b"\n") {
            let frame = answer.frame().await.ok_or("its answer is cut short")?;
            line.extend(
                frame
                    .map_err(|status| status.message().to_owned())?
                    .into_data()
                    .unwrap_or_default(),
            );
        }
        let receipt: Submission =
            serde_json::from_slice(&line).map_err(|cause| cause.to_string())?;
        Ok(Self { job: receipt?, _answer: answer.into() })
    }
}

/// The scheduler's end of the leases, which submits jobs and ends them when their clients go.
#[derive(Clone)]
pub struct Leases {
    pub server: SchedulerServer<LogicalPlanNode, PhysicalPlanNode>,
    /// Whether shuffles are compressed, which pays only on a real network.
    pub compresses: bool,
}

impl Leases {
    /// Submits `plan`, and returns the response body whose closing ends the job.
    pub fn grant(self, plan: Body) -> Body {
        let (sender, mut receiver) = tokio::sync::mpsc::channel::<Result<String, Infallible>>(1);
        // This outlives the request, so no job is submitted and then forgotten.
        tokio::spawn(async move {
            let receipt = self.submit(plan).await;
            let submitted = Instant::now();
            _ = sender.send(Ok(format!("{}\n", serde_json::json!(receipt)))).await;
            if let Ok(job) = receipt {
                tracing::debug!(%job, "job submitted");
                sender.closed().await;
                self.end(job.into(), submitted).await;
            }
        });
        Body::from_stream(futures::stream::poll_fn(move |context| receiver.poll_recv(context)))
    }

    async fn submit(&self, plan: Body) -> Submission {
        let plan =
            axum::body::to_bytes(plan, MESSAGE_BYTES).await.map_err(|cause| cause.to_string())?;
        let settings = [
            ("ballista.planner.adaptive.enabled", "false"),
            ("ballista.scheduler.max_partitions_per_task", "1"),
            ("ballista.shuffle.compression.codec", if self.compresses { "lz4" } else { "none" }),
        ];
        let mut request = tonic::Request::new(ExecuteQueryParams {
            session_id: "thence".to_owned(),
            settings: settings
                .map(|(key, value)| KeyValuePair {
                    key: key.to_owned(),
                    value: Some(value.to_owned()),
                })
                .into(),
            operation_id: String::new(),
            query: Some(Query::PhysicalPlan(plan.into())),
        });
        ballista_core::version::insert_version_header(request.metadata_mut());
        let answer = self
            .server
            .execute_query(request)
            .await
            .map_err(|status| status.message().to_owned())?;
        match answer.into_inner().result {
            Some(execute_query_result::Result::Success(success)) => Ok(success.job_id),
            _ => Err("it cannot read the job".to_owned()),
        }
    }

    /// Cancels a job and deletes its files. Ballista cannot cancel a job that it has yet to plan,
    /// so this asks until the job has ended, and each time gives its tasks [`STOPPING`] to stop.
    async fn end(&self, job: JobId, submitted: Instant) {
        let state = &self.server.state;
        let outcome = loop {
            let status = state.task_manager.get_job_status(&job).await.ok().flatten();
            match status.and_then(|status| status.status) {
                Some(job_status::Status::Successful(_)) => break "ok",
                Some(job_status::Status::Failed(_)) => break "failed or cancelled",
                // Ballista forgets a job a minute after its end.
                None if submitted.elapsed() > PATIENCE => break "forgotten",
                _ => _ = self.server.cancel_job(job.clone()).await,
            }
            tokio::time::sleep(STOPPING).await;
        };
        tracing::debug!(%job, outcome, elapsed = ?submitted.elapsed(), "job ended");
        state.executor_manager.clean_up_job_data(job);
    }
}
