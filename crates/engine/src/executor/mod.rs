//! The tasks that a cluster's executor runs.

mod maintenance;
mod query;

use thence_error::Result;
use thence_exchange::{StageTask, Work};

/// Runs any task of a cluster's job.
pub fn perform(task: &StageTask<'_>) -> Result<()> {
    task.attempt(|| match task.job_spec.work {
        Work::Query => query::run(task),
        Work::Join => thence_join::perform(task),
        Work::Maintenance => maintenance::run(task),
    })
}
