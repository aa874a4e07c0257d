//! A table's tasks on a cluster. Executors only write files, and the planner commits them. So the
//! files of a task that runs twice are merely orphans, which clean-up finds.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use thence_exchange::{Cluster, Delivery, Order, Outbox, Stage, Work, from_json};
use thence_files::Result;
use thence_store::{Drafts, Task};

use super::keeper::Built;
use super::{Keeper, Snapshot};
use crate::cluster::Pinned;
use crate::{Catalog, Session};

#[derive(Serialize, Deserialize)]
struct Brief {
    database: Pinned,
    folder: String,
    /// One for each of the stage's tasks, and when they began.
    tasks: Vec<Task>,
    started: i64,
}

/// What each task has built, with the names of its files.
pub(super) fn elsewhere(
    keeper: &Keeper,
    cluster: &Arc<dyn Cluster>,
    snapshot: &Snapshot,
    (tasks, started): (&[Task], i64),
) -> Result<Vec<(Built, Vec<String>)>> {
    cluster.spread()?;
    let mut more = Vec::new();
    let database =
        Pinned::of(&keeper.database, &*keeper.database.stored()?, [snapshot], &mut more)?;
    let brief =
        Brief { database, folder: keeper.table.folder.clone(), tasks: tasks.to_vec(), started };
    let order = Order::new(
        Work::Upkeep,
        vec![Stage { tasks: tasks.len(), inputs: Vec::new() }],
        &brief,
        more,
    )?;
    Delivery::new(cluster.clone(), order, keeper.pool().cancelled.clone()).said()
}

/// An executor's part.
pub(crate) fn build(task: &thence_exchange::Task<'_>) -> Result<()> {
    let (brief, outbox) = (from_json::<Brief>(&task.order.brief[0])?, Outbox::new(task));
    let catalog =
        Catalog::private(Some(brief.database.open(&task.order.brief, &task.pool.resources)?));
    let keeper = Session::on(task.pool.clone(), Arc::default(), catalog).keeper(&brief.folder)?;
    let drafts = Drafts::new(&keeper.table);
    let built = keeper.build(
        &drafts,
        &keeper.snapshot()?,
        &brief.tasks[task.share.index],
        brief.started,
    )?;
    outbox.finish(&(built, drafts.release()))
}
