//! The server's background maintenance: planning each table's tasks, and running them.
//!
//! One worker only seals, so that a long move never lets a consuming segment outgrow its size. The
//! other takes the tables in turn, a task each. Both have half the cores.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use thence_engine::tables::{Maintenance, PendingTask};
use thence_error::{ErrorKind, Result, guard, lock};
use thence_plan::snapshot::Snapshot;
use thence_store::{Entry, MaintenanceTask, Object, TaskKind};

use crate::codes::{outcome, summary};
use crate::context::{ServerContext, back_off};

const SEAL_EVERY: Duration = Duration::from_millis(500);
/// The shortest pause between two rounds, whatever `--maintain-every` says.
const MIN_PAUSE: Duration = Duration::from_millis(25);
const CLEAN_EVERY: Duration = Duration::from_secs(60);

/// Which tasks a worker takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Duty {
    Other,
    Sealing,
}

/// A kind of task whose last run failed.
struct FailingTask {
    kind: TaskKind,
    /// How many runs in a row have failed.
    failures: u32,
    retry_at: Instant,
}

/// The state of one table's maintenance tasks, shared by the two workers.
#[derive(Default)]
struct Board {
    /// The task that each worker is running, indexed by its [`Duty`].
    running: [Option<TaskKind>; 2],
    /// Reloads that are planned, and have not begun.
    queued: usize,
    failing: Vec<FailingTask>,
    cleaned: Option<Instant>,
}

impl Board {
    fn failures(&self, kind: TaskKind) -> u32 {
        self.failing
            .iter()
            .find(|failure| failure.kind == kind)
            .map_or(0, |failure| failure.failures)
    }

    fn may_run(&self, kind: TaskKind) -> bool {
        !self.running.contains(&Some(kind))
            && self
                .failing
                .iter()
                .all(|failure| failure.kind != kind || failure.retry_at <= Instant::now())
    }
}

/// The maintenance state of all tables.
#[derive(Default)]
pub struct MaintenanceState {
    /// Each table's task state, keyed by the table's folder.
    boards: Mutex<BTreeMap<String, Board>>,
}

impl MaintenanceState {
    /// Runs one worker until the server drains. A task that is cut short has changed nothing.
    pub fn work(&self, context: &ServerContext, duty: Duty) {
        let pause = match duty {
            Duty::Sealing => SEAL_EVERY,
            Duty::Other => context.settings.maintain_every.max(MIN_PAUSE),
        };
        let worker = MaintenanceWorker { context, state: self, duty };
        let mut last_logged = None;
        while !context.draining.is_set() {
            let failure = guard(|| worker.round()).err().map(|error| summary(&error));
            if let Some(message) = failure.as_ref().filter(|_| failure != last_logged) {
                tracing::warn!("{message}");
            }
            last_logged = failure;
            // Tasks fall due as time passes, and as other processes write.
            context.pause(pause, &context.draining);
        }
    }

    fn board<T>(&self, folder: &str, work: impl FnOnce(&mut Board) -> T) -> T {
        work(lock(&self.boards).entry(folder.to_owned()).or_default())
    }

    /// Returns a table's running, retrying and queued tasks.
    pub fn pending(&self, folder: &str) -> Vec<PendingTask> {
        self.board(folder, |board| {
            let waiting = board
                .failing
                .iter()
                .filter(|failure| !board.running.contains(&Some(failure.kind)))
                .map(|failure| (failure.kind, "retrying"));
            let tasks = board
                .running
                .iter()
                .flatten()
                .map(|kind| (*kind, "running"))
                .chain(waiting)
                .chain(std::iter::repeat_n((TaskKind::Reload, "queued"), board.queued));
            tasks
                .map(|(kind, state)| PendingTask {
                    kind: kind.name(),
                    state,
                    failures: board.failures(kind),
                })
                .collect()
        })
    }
}

struct MaintenanceWorker<'s> {
    context: &'s ServerContext,
    state: &'s MaintenanceState,
    duty: Duty,
}

impl MaintenanceWorker<'_> {
    /// Runs one task and records its outcome. A conflict or a cancellation is not a failure.
    fn perform(&self, table: &Entry, kind: TaskKind, work: impl FnOnce() -> Result<()>) {
        let worker = self.duty as usize;
        self.state.board(&table.folder, |board| board.running[worker] = Some(kind));
        let started = Instant::now();
        let result = guard(work);
        let elapsed = started.elapsed();
        tracing::debug!(table = %table.name, kind = %kind.name(), outcome = %outcome(&result), ?elapsed, "maintenance task");
        let result = result.or_else(|error| match error.kind {
            ErrorKind::Conflict | ErrorKind::Cancelled => Ok(()),
            _ => Err(error),
        });
        self.context.metrics.task(kind, &result);
        self.state.board(&table.folder, |board| {
            let failures = board.failures(kind) + 1;
            board.running[worker] = None;
            board.failing.retain(|failure| failure.kind != kind);
            if result.is_err() {
                let retry_at = Instant::now() + back_off(failures);
                board.failing.push(FailingTask { kind, failures, retry_at });
            }
        });
        if let Err(error) = result {
            tracing::warn!("table {}: {}", table.name, summary(&error));
        }
    }

    /// Runs a table's next task, among the rows before `end`. Returns whether there was one.
    fn step(&self, table: &Entry, maintenance: &Maintenance, end: u64) -> Result<bool> {
        let Snapshot { manifest, shape, .. } = maintenance.snapshot()?;
        let now = maintenance.now();
        let manifest = manifest.before(end);
        let layout = &shape.layout;
        let task = self.state.board(&table.folder, |board| {
            if self.duty == Duty::Sealing {
                return MaintenanceTask::after_write(&manifest, layout, now)
                    .filter(|task| task.kind == TaskKind::Seal && board.may_run(task.kind));
            }
            let task =
                MaintenanceTask::due(&manifest, layout, now, now, |kind| board.may_run(kind));
            board.queued = MaintenanceTask::reloads(&manifest, layout).count()
                - usize::from(task.as_ref().is_some_and(|task| task.kind == TaskKind::Reload));
            // What is no longer due is no longer failing.
            board.failing.retain(|failure| {
                task.is_some()
                    || failure.kind == TaskKind::Cleanup
                    || failure.retry_at > Instant::now() - Duration::from_secs(1)
            });
            task
        });
        task.iter().for_each(|task| self.perform(table, task.kind, || maintenance.run(task)));
        Ok(task.is_some())
    }

    /// Runs every task that is due. Rows that arrive meanwhile wait for the next round, so that
    /// this round ends.
    fn round(&self) -> Result<()> {
        let ServerContext { settings, database, draining, .. } = self.context;
        let resources =
            settings.each.within(settings.each.memory, settings.whole.workers.div_ceil(2));
        if self.duty == Duty::Other {
            // If the sweep fails, each table's clean-up reports the failure.
            _ = database.store.sweep();
        }
        let mut catalog = self.context.catalog();
        catalog.cluster.clone_from(&settings.cluster);
        let session = self.context.session(resources, draining.flag(), catalog)?;
        let stored = database.stored()?;
        lock(&self.state.boards).retain(|folder, _| {
            stored.entries.all(Object::Table).any(|table| table.folder == *folder)
        });
        let open = |table: &Entry| {
            session
                .maintenance(&table.folder)
                .and_then(|maintenance| {
                    Ok((maintenance.table.snapshot()?.next_ordinal(), maintenance))
                })
                .ok()
        };
        let mut busy: Vec<_> = stored
            .entries
            .all(Object::Table)
            .filter_map(|table| Some((table, open(table)?, false)))
            .collect();
        while !busy.is_empty() && !draining.is_set() {
            busy.retain_mut(|(table, (end, maintenance), has_worked)| {
                let is_busy = self.step(table, maintenance, *end).unwrap_or(false);
                let needs_cleanup = |board: &mut Board| {
                    board.may_run(TaskKind::Cleanup)
                        && (*has_worked
                            || board
                                .cleaned
                                .is_none_or(|cleaned_at| cleaned_at.elapsed() > CLEAN_EVERY))
                };
                if !is_busy
                    && self.duty == Duty::Other
                    && self.state.board(&table.folder, needs_cleanup)
                {
                    self.perform(table, TaskKind::Cleanup, || {
                        maintenance.clean_up(maintenance.now())
                    });
                    self.state.board(&table.folder, |board| board.cleaned = Some(Instant::now()));
                }
                *has_worked = true;
                is_busy
            });
        }
        Ok(())
    }
}
