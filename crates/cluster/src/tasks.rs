//! What a scheduler asks of an executor: to run tasks, to stop them, and to delete their files.
//!
//! Ballista has such a service, but serves it only on a port that it opens itself, to anyone.

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ballista_core::error::BallistaError;
use ballista_core::serde::protobuf::executor_grpc_server::ExecutorGrpc;
use ballista_core::serde::protobuf::{
    CancelTasksParams, CancelTasksResult, LaunchMultiTaskParams, LaunchMultiTaskResult,
    LaunchTaskParams, LaunchTaskResult, MultiTaskDefinition, RemoveJobDataParams,
    RemoveJobDataResult, StopExecutorParams, StopExecutorResult, SuccessfulTask, TaskStatus,
    UpdateTaskStatusParams, task_status,
};
use ballista_core::serde::scheduler::from_proto::get_task_definition_vec;
use ballista_core::serde::scheduler::{TaskDefinition, TaskKey};
use ballista_core::serde::{BallistaCodec, BallistaLogicalExtensionCodec};
use ballista_core::utils::default_config_producer;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use futures::future::{AbortHandle, Abortable};
use thence_error::lock;
use tokio::sync::Notify;
use tonic::{Request, Response, Status};

use crate::dial::{Link, rpc};
use crate::engine::ExecutorContext;
use crate::fetch::is_job_id;
use crate::stage::StageCodec;
use crate::{HEARTBEAT, MISSED_HEARTBEATS};

/// A task can arrive after the word that its job has ended, so this many such jobs are remembered.
const ENDED_JOBS: usize = 1_024;

#[derive(Default)]
struct TaskTable {
    running: HashMap<TaskKey, AbortHandle>,
    ended_jobs: VecDeque<String>,
}

/// An executor's gRPC service, which runs and cancels tasks for the scheduler.
#[derive(Clone)]
pub struct TaskService {
    executor_context: Arc<ExecutorContext>,
    scheduler: Link,
    state: Arc<Mutex<TaskTable>>,
    /// Notified when the scheduler tells this executor to stop.
    pub dismissed: Arc<Notify>,
}

fn decode(tasks: MultiTaskDefinition) -> Result<Vec<TaskDefinition>, BallistaError> {
    let codec = BallistaCodec::<LogicalPlanNode, PhysicalPlanNode>::new(
        Arc::new(BallistaLogicalExtensionCodec::default()),
        Arc::new(StageCodec::default()),
    );
    // A stage calls none of DataFusion's functions by name, and uses nothing of its runtime.
    let runtime = Arc::new(|_: &_| Ok(Arc::default()));
    get_task_definition_vec(
        tasks,
        runtime,
        default_config_producer(),
        HashMap::new(),
        HashMap::new(),
        HashMap::new(),
        HashMap::new(),
        codec,
    )
}

impl TaskService {
    pub fn new(executor_context: ExecutorContext, scheduler: Link) -> Self {
        Self {
            executor_context: Arc::new(executor_context),
            scheduler,
            state: Arc::default(),
            dismissed: Arc::default(),
        }
    }

    fn launch(&self, task: TaskDefinition) {
        let key =
            TaskKey { job_id: task.job_id.clone(), stage_id: task.stage_id, task_id: task.task_id };
        let (handle, registration) = AbortHandle::new_pair();
        let mut state = lock(&self.state);
        if state.ended_jobs.iter().any(|job| job == key.job_id.as_str()) {
            handle.abort();
        }
        state.running.insert(key.clone(), handle);
        let tasks = self.clone();
        tokio::spawn(async move {
            tracing::trace!(job = %task.job_id, stage = task.stage_id, task = task.task_id, "task starts");
            let started = Instant::now();
            let start_exec_time = ballista_scheduler::scheduler_server::timestamp_millis();
            let result = Abortable::new(tasks.executor_context.run(&task), registration).await;
            lock(&tasks.state).running.remove(&key);
            let outcome = match &result {
                Ok(Ok(_)) => "ok",
                Ok(Err(_)) => "error",
                Err(_) => "cancelled",
            };
            tracing::debug!(job = %task.job_id, stage = task.stage_id, task = task.task_id, %outcome, elapsed = ?started.elapsed(), "task");
            let status = match result {
                Ok(Ok(partitions)) => task_status::Status::Successful(SuccessfulTask {
                    executor_id: tasks.executor_context.id.clone(),
                    partitions,
                    ..SuccessfulTask::default()
                }),
                Ok(Err(cause)) => task_status::Status::Failed(BallistaError::from(cause).into()),
                Err(_) => task_status::Status::Failed(BallistaError::Cancelled.into()),
            };
            let status = TaskStatus {
                task_id: task.task_id as u32,
                job_id: task.job_id.into(),
                stage_id: task.stage_id as u32,
                stage_attempt_num: task.stage_attempt_num as u32,
                launch_time: task.launch_time,
                start_exec_time,
                end_exec_time: ballista_scheduler::scheduler_server::timestamp_millis(),
                metrics: Vec::new(),
                status: Some(status),
            };
            tasks.report(status).await;
        });
    }

    async fn report(&self, status: TaskStatus) {
        let update = UpdateTaskStatusParams {
            executor_id: self.executor_context.id.clone(),
            task_status: vec![status],
        };
        for _ in 0..MISSED_HEARTBEATS {
            if rpc(self.scheduler.scheduler().update_task_status(update.clone())).await.is_ok() {
                return;
            }
            tokio::time::sleep(HEARTBEAT).await;
        }
    }
}

#[async_trait::async_trait]
impl ExecutorGrpc for TaskService {
    async fn launch_task(
        &self,
        _: Request<LaunchTaskParams>,
    ) -> tonic::Result<Response<LaunchTaskResult>> {
        Err(Status::unimplemented("the scheduler sends tasks only by launch_multi_task"))
    }

    async fn launch_multi_task(
        &self,
        request: Request<LaunchMultiTaskParams>,
    ) -> tonic::Result<Response<LaunchMultiTaskResult>> {
        let mut failed_jobs = Vec::new();
        for tasks in request.into_inner().multi_tasks {
            let job = tasks.job_id.clone();
            match decode(tasks) {
                Ok(tasks) if is_job_id(&job) => {
                    tasks.into_iter().for_each(|task| self.launch(task))
                }
                _ => failed_jobs.push(job),
            }
        }
        Ok(Response::new(LaunchMultiTaskResult { failed_jobs }))
    }

    async fn stop_executor(
        &self,
        request: Request<StopExecutorParams>,
    ) -> tonic::Result<Response<StopExecutorResult>> {
        if request.into_inner().executor_id == self.executor_context.id {
            self.dismissed.notify_one();
        }
        Ok(Response::new(StopExecutorResult {}))
    }

    async fn cancel_tasks(
        &self,
        request: Request<CancelTasksParams>,
    ) -> tonic::Result<Response<CancelTasksResult>> {
        for task in request.into_inner().task_infos {
            let key = TaskKey {
                job_id: task.job_id.into(),
                stage_id: task.stage_id as usize,
                task_id: task.task_id as usize,
            };
            if let Some(handle) = lock(&self.state).running.get(&key) {
                handle.abort();
            }
        }
        Ok(Response::new(CancelTasksResult { cancelled: true }))
    }

    /// Deletes the shuffle files of some stages. If none is named, the whole job has ended.
    async fn remove_job_data(
        &self,
        request: Request<RemoveJobDataParams>,
    ) -> tonic::Result<Response<RemoveJobDataResult>> {
        let RemoveJobDataParams { job_id, remove_stage_ids } = request.into_inner();
        if !is_job_id(&job_id) {
            return Err(Status::invalid_argument("this is not the id of a job"));
        }
        let job_folder = Path::new(&self.executor_context.folder).join(&job_id);
        let mut folders: Vec<_> =
            remove_stage_ids.iter().map(|stage| job_folder.join(stage.to_string())).collect();
        if folders.is_empty() {
            folders.push(job_folder);
            let mut state = lock(&self.state);
            let of_job = state.running.iter().filter(|(key, _)| key.job_id.as_str() == job_id);
            of_job.for_each(|(_, handle)| handle.abort());
            state.ended_jobs.push_front(job_id);
            state.ended_jobs.truncate(ENDED_JOBS);
        }
        for folder in folders {
            // The folder is missing if this executor ran none of those tasks.
            _ = tokio::fs::remove_dir_all(folder).await;
        }
        Ok(Response::new(RemoveJobDataResult {}))
    }
}
