//! Runs a table's maintenance tasks on a cluster. Executors only write files, and the process that
//! planned the tasks commits them. So the files of a task that runs twice are merely orphans, which
//! clean-up finds.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use thence_error::Result;
use thence_exchange::{Cluster, Delivery, JobSpec, Outbox, Stage, Work, from_json};
use thence_plan::snapshot::Snapshot;
use thence_store::{Drafts, Task};

use super::Maintenance;
use super::maintenance::Built;
use crate::catalog::Catalog;
use crate::cluster::Pinned;
use crate::session::Session;

#[derive(Serialize, Deserialize)]
struct MaintenanceSpec {
    database: Pinned,
    folder: String,
    /// One maintenance task for each of the stage's tasks.
    tasks: Vec<Task>,
    /// When the tasks began.
    started: i64,
}

/// Runs tasks on the cluster. Returns what each has built, with the names of its files.
pub(super) fn elsewhere(
    maintenance: &Maintenance,
    cluster: &Arc<dyn Cluster>,
    snapshot: &Snapshot,
    (tasks, started): (&[Task], i64),
) -> Result<Vec<(Built, Vec<String>)>> {
    cluster.spread()?;
    let mut more = Vec::new();
    let database =
        Pinned::of(&maintenance.database, &*maintenance.database.stored()?, [snapshot], &mut more)?;
    let spec = MaintenanceSpec {
        database,
        folder: maintenance.table.folder.clone(),
        tasks: tasks.to_vec(),
        started,
    };
    let job_spec = JobSpec::new(
        Work::Maintenance,
        vec![Stage { tasks: tasks.len(), inputs: Vec::new() }],
        &spec,
        more,
    )?;
    Delivery::new(cluster.clone(), job_spec, maintenance.pool().cancelled.clone()).said()
}

/// Runs one maintenance task on an executor, and sends back what it built.
pub(crate) fn build(task: &thence_exchange::Task<'_>) -> Result<()> {
    let spec = from_json::<MaintenanceSpec>(&task.job_spec.spec[0])?;
    let outbox = Outbox::new(task);
    let catalog =
        Catalog::private(Some(spec.database.open(&task.job_spec.spec, &task.pool.resources)?));
    let maintenance =
        Session::on(task.pool.clone(), Arc::default(), catalog).maintenance(&spec.folder)?;
    let drafts = Drafts::new(&maintenance.table);
    let built = maintenance.build(
        &drafts,
        &maintenance.snapshot()?,
        &spec.tasks[task.share.index],
        spec.started,
    )?;
    outbox.finish(&(built, drafts.release()))
}
