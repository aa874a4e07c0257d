//! Giving each executor one task at a time.
//!
//! Ballista counts an executor's free slots up and down, and does not give back those of a stage that
//! it starts again. A cluster that had lost one executor could then never use the others. So who is
//! free is read from the jobs each time, and Ballista's round robin deals to those.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ballista_core::JobId;
use ballista_core::error::BallistaError;
use ballista_core::serde::protobuf::AvailableVcores;
use ballista_core::serde::scheduler::{ExecutorData, ExecutorMetadata};
use ballista_scheduler::cluster::memory::InMemoryClusterState;
use ballista_scheduler::cluster::{BoundTask, ClusterState, DistributionPolicy};
use ballista_scheduler::config::TaskDistributionPolicy;
use ballista_scheduler::state::task_manager::JobInfoCache;
use datafusion::error::Result;

type Jobs = Arc<HashMap<JobId, JobInfoCache>>;

#[derive(Debug)]
pub struct OneEach;

/// The ids of the executors that have a task.
pub async fn busy(jobs: &Jobs) -> HashSet<String> {
    let mut ids = HashSet::new();
    for job in jobs.values() {
        let tasks = job.execution_graph.read().await.running_tasks();
        ids.extend(tasks.into_iter().map(|own| own.executor_id));
    }
    ids
}

async fn assign_tasks(free: Vec<String>, jobs: Jobs) -> Result<Vec<BoundTask>, BallistaError> {
    let state = InMemoryClusterState::default();
    for id in free {
        let slots = ExecutorData { executor_id: id.clone(), total_vcores: 1, available_vcores: 1 };
        // Only its id is looked at.
        let executor = ExecutorMetadata {
            id,
            host: String::new(),
            port: 0,
            grpc_port: 0,
            specification: Default::default(),
            os_info: Default::default(),
        };
        state.register_executor(executor, slots).await?;
    }
    state.bind_schedulable_tasks(TaskDistributionPolicy::RoundRobin, jobs, None).await
}

#[async_trait::async_trait]
impl DistributionPolicy for OneEach {
    async fn bind_tasks(
        &self,
        mut living: Vec<&mut AvailableVcores>,
        jobs: Jobs,
    ) -> Result<Vec<BoundTask>> {
        let busy = busy(&jobs).await;
        // Ballista offers only those whose count is above zero.
        living.iter_mut().for_each(|own| own.vcores = 1);
        let free = living.iter().map(|own| own.executor_id.clone()).filter(|id| !busy.contains(id));
        assign_tasks(free.collect(), jobs).await.map_err(BallistaError::into_datafusion)
    }

    fn name(&self) -> &str {
        "one each"
    }
}
