//! Noticing the jobs that Ballista will never finish.
//!
//! After an executor is lost, a stage can be left waiting for an input that no task will make
//! again. Nothing fails, so the job would wait for ever. Its client is told, and restarts it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ballista_scheduler::state::SchedulerState;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use thence_error::lock;

use crate::slots::busy;

type BallistaState = SchedulerState<LogicalPlanNode, PhysicalPlanNode>;

/// A job has stalled if it is idle at this many checks in a row, a second apart.
const IDLE_CHECKS: u32 = 3;

/// For each idle job, the number of checks in a row at which it has been idle.
#[derive(Clone, Default)]
pub struct Stalls(Arc<Mutex<HashMap<String, u32>>>);

/// Returns the ids of all running jobs if there are executors and none has a task, or else none.
async fn idle(state: &BallistaState) -> Vec<String> {
    let executors = state.executor_manager.get_executors_state().await.unwrap_or_default();
    let jobs = state.task_manager.get_running_job_cache();
    let busy = busy(&jobs).await;
    if executors.is_empty() || executors.iter().any(|executor| busy.contains(&executor.0.id)) {
        return Vec::new();
    }
    jobs.keys().map(ToString::to_string).collect()
}

impl Stalls {
    /// Checks for idle jobs once a second, and never returns. A stall is the absence of events, so
    /// only a timer can notice one.
    pub async fn watch(self, state: Arc<BallistaState>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.record(idle(&state).await);
        }
    }

    /// Counts one check, at which the jobs with these ids were idle.
    pub fn record(&self, idle: Vec<String>) {
        let mut checks = lock(&self.0);
        let counted = |id: String| {
            let count = checks.get(&id).map_or(1, |count| count + 1);
            if count == IDLE_CHECKS {
                tracing::debug!(job = %id, "job stalled");
            }
            (id, count)
        };
        *checks = idle.into_iter().map(counted).collect();
    }

    /// Returns the ids of the jobs that have stalled.
    pub fn jobs(&self) -> Vec<String> {
        lock(&self.0)
            .iter()
            .filter(|entry| *entry.1 >= IDLE_CHECKS)
            .map(|entry| entry.0.clone())
            .collect()
    }
}
