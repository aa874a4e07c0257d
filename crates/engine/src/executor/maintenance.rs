//! An executor's part of a table's maintenance: writing one task's files.

use std::sync::Arc;

use thence_error::Result;
use thence_exchange::{Outbox, StageTask, from_json};
use thence_store::Drafts;

use crate::catalog::Catalog;
use crate::cluster::MaintenanceSpec;
use crate::session::Session;

/// Runs one maintenance task on an executor, and sends back what it built.
pub(super) fn run(task: &StageTask<'_>) -> Result<()> {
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
