//! Sends a table's maintenance tasks to a cluster. Executors only write files, and the process that
//! planned the tasks commits them. So the files of a task that runs twice are merely orphans, which
//! clean-up finds.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use thence_error::Result;
use thence_exchange::{Cluster, Delivery, JobSpec, Stage, Work};
use thence_plan::snapshot::Snapshot;
use thence_runtime::Pool;
use thence_store::MaintenanceTask;

use super::spec::PinnedDatabase;
use crate::database::Database;

#[derive(Serialize, Deserialize)]
pub struct MaintenanceSpec {
    pub database: PinnedDatabase,
    pub folder: String,
    /// One maintenance task for each of the stage's tasks.
    pub tasks: Vec<MaintenanceTask>,
    /// When the tasks began.
    pub started: i64,
}

/// Makes a job of some tasks of the table in `snapshot`. It stops if `pool` is cancelled.
pub fn submit_maintenance(
    cluster: &Arc<dyn Cluster>,
    database: &Database,
    snapshot: &Snapshot,
    tasks: &[MaintenanceTask],
    started: i64,
    pool: &Pool,
) -> Result<Delivery> {
    cluster.spread()?;
    let mut attachments = Vec::new();
    let spec = MaintenanceSpec {
        database: PinnedDatabase::of(database, &*database.stored()?, [snapshot], &mut attachments)?,
        folder: snapshot.table.folder.clone(),
        tasks: tasks.to_vec(),
        started,
    };
    let stages = vec![Stage { tasks: tasks.len(), inputs: Vec::new() }];
    let job_spec = JobSpec::new(Work::Maintenance, stages, &spec, attachments)?;
    Ok(Delivery::new(cluster.clone(), job_spec, pool.cancelled.clone()))
}
