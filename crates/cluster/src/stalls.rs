//! Noticing the jobs that Ballista will never finish.
//!
//! After an executor is lost, a stage can be left waiting for an input that no task will make again.
//! Nothing fails, so the job would wait for ever. Its client is told, and starts it anew.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ballista_scheduler::state::SchedulerState;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use thence_files::lock;

use crate::slots::busy;

type State = SchedulerState<LogicalPlanNode, PhysicalPlanNode>;

/// A job has stalled if it is idle at so many looks in a row, a second apart.
const LOOKS: u32 = 3;

/// For each idle job, at how many looks it has been.
#[derive(Clone, Default)]
pub struct Stalls(Arc<Mutex<HashMap<String, u32>>>);

/// All the jobs, if there are executors and none of them has a task.
async fn idle(state: &State) -> Vec<String> {
    let executors = state.executor_manager.get_executors_state().await.unwrap_or_default();
    let jobs = state.task_manager.get_running_job_cache();
    let busy = busy(&jobs).await;
    if executors.is_empty() || executors.iter().any(|own| busy.contains(&own.0.id)) {
        return Vec::new();
    }
    jobs.keys().map(ToString::to_string).collect()
}

impl Stalls {
    /// Never returns.
    pub async fn watch(self, state: Arc<State>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let idle = idle(&state).await;
            let mut looks = lock(&self.0);
            let counted = |id: String| (id.clone(), looks.get(&id).map_or(1, |own| own + 1));
            *looks = idle.into_iter().map(counted).collect();
        }
    }

    pub fn jobs(&self) -> Vec<String> {
        lock(&self.0).iter().filter(|own| *own.1 >= LOOKS).map(|own| own.0.clone()).collect()
    }
}
