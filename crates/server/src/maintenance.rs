//! The server's background maintenance: planning each table's tasks, and running them.
//!
//! One worker only seals, so that a long move never lets a consuming segment outgrow its size. The
//! other takes the tables in turn, a task each. Both have half the cores.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use thence_engine::tables::Maintenance;
use thence_error::{ErrorKind, Result, guard, lock};
use thence_plan::snapshot::Snapshot;
use thence_store::{Entry, Kind, Object, Task};

use crate::{Server, TICK, back_off, summary};

const SEAL_EVERY: Duration = Duration::from_millis(500);
const CLEAN_EVERY: Duration = Duration::from_secs(60);

/// The state of one table's maintenance tasks, shared by the two workers.
#[derive(Default)]
struct Board {
    /// The task that each worker is running. The worker that seals is at index 1.
    running: [Option<Kind>; 2],
    /// Reloads that are planned, and have not begun.
    queued: usize,
    /// Each kind of task that is failing, its consecutive failures, and when it may be tried again.
    failing: Vec<(Kind, u32, Instant)>,
    cleaned: Option<Instant>,
}

impl Board {
    fn failures(&self, kind: Kind) -> u32 {
        self.failing.iter().find(|failure| failure.0 == kind).map_or(0, |failure| failure.1)
    }

    fn may_run(&self, kind: Kind) -> bool {
        !self.running.contains(&Some(kind))
            && self.failing.iter().all(|failure| failure.0 != kind || failure.2 <= Instant::now())
    }
}

/// The maintenance state of all tables, and the flag that stops the workers.
#[derive(Default)]
pub struct MaintenanceState {
    /// Each table's task state, keyed by the table's folder.
    boards: Mutex<BTreeMap<String, Board>>,
    stopped: Arc<AtomicBool>,
}

impl MaintenanceState {
    /// Tells the workers to stop. A task that is cut short has changed nothing.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
    }

    fn board<T>(&self, folder: &str, work: impl FnOnce(&mut Board) -> T) -> T {
        work(lock(&self.boards).entry(folder.to_owned()).or_default())
    }

    /// Returns the kind, state and failure count of a table's running, retrying and queued tasks.
    /// See [`thence_engine::tables::Watch::tasks`].
    pub fn pending(&self, folder: &str) -> Vec<(&'static str, &'static str, u32)> {
        self.board(folder, |board| {
            let waiting = board
                .failing
                .iter()
                .filter(|failure| !board.running.contains(&Some(failure.0)))
                .map(|failure| (failure.0, "retrying"));
            let tasks = board
                .running
                .iter()
                .flatten()
                .map(|kind| (*kind, "running"))
                .chain(waiting)
                .chain(std::iter::repeat_n((Kind::Reload, "queued"), board.queued));
            tasks.map(|(kind, state)| (kind.name(), state, board.failures(kind))).collect()
        })
    }
}

struct Worker<'s> {
    server: &'s Server,
    seals: bool,
}

impl Worker<'_> {
    /// Runs one task and records its outcome. A conflict or a cancellation is not a failure.
    fn perform(&self, table: &Entry, kind: Kind, work: impl FnOnce() -> Result<()>) {
        let Server { maintenance_state, metrics, .. } = self.server;
        let worker = usize::from(self.seals);
        maintenance_state.board(&table.folder, |board| board.running[worker] = Some(kind));
        let error = guard(work)
            .err()
            .filter(|error| ![ErrorKind::Conflict, ErrorKind::Cancelled].contains(&error.kind));
        metrics.task(kind.name(), error.is_none());
        maintenance_state.board(&table.folder, |board| {
            let failures = board.failures(kind) + 1;
            board.running[worker] = None;
            board.failing.retain(|failure| failure.0 != kind);
            board.failing.extend(
                error.as_ref().map(|_| (kind, failures, Instant::now() + back_off(failures))),
            );
        });
        error.iter().for_each(|error| tracing::warn!("table {}: {}", table.name, summary(error)));
    }

    /// Runs a table's next task, among the rows before `end`. Returns whether there was one.
    fn step(&self, table: &Entry, maintenance: &Maintenance, end: u64) -> Result<bool> {
        let Snapshot { manifest, shape, .. } = maintenance.snapshot()?;
        let now = maintenance.now();
        let manifest = manifest.before(end);
        let layout = &shape.layout;
        let task = self.server.maintenance_state.board(&table.folder, |board| {
            if self.seals {
                return Task::after_write(&manifest, layout, now)
                    .filter(|task| task.kind == Kind::Seal && board.may_run(task.kind));
            }
            let task = Task::due(&manifest, layout, (now, now), |kind| board.may_run(kind));
            board.queued = Task::reloads(&manifest, layout).count()
                - usize::from(task.as_ref().is_some_and(|task| task.kind == Kind::Reload));
            // What is no longer due is no longer failing.
            board.failing.retain(|failure| {
                task.is_some()
                    || failure.0 == Kind::Cleanup
                    || failure.2 > Instant::now() - Duration::from_secs(1)
            });
            task
        });
        task.iter().for_each(|task| self.perform(table, task.kind, || maintenance.run(task)));
        Ok(task.is_some())
    }

    /// Runs every task that is due. Rows that arrive meanwhile wait for the next round, so that
    /// this round ends.
    fn round(&self) -> Result<()> {
        let Server { settings, maintenance_state, database, .. } = self.server;
        let resources =
            settings.each.within(settings.each.memory, settings.whole.workers.div_ceil(2));
        if !self.seals {
            // If the sweep fails, each table's clean-up reports the failure.
            _ = database.store.sweep();
        }
        let mut catalog = self.server.catalog();
        catalog.cluster.clone_from(&settings.cluster);
        let session = self.server.session(resources, maintenance_state.stopped.clone(), catalog)?;
        let stored = database.stored()?;
        lock(&maintenance_state.boards).retain(|folder, _| {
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
        while !busy.is_empty() && !maintenance_state.stopped.load(Ordering::Relaxed) {
            busy.retain_mut(|(table, (end, maintenance), has_worked)| {
                let is_busy = self.step(table, maintenance, *end).unwrap_or(false);
                let needs_cleanup = |board: &mut Board| {
                    board.may_run(Kind::Cleanup)
                        && (*has_worked
                            || board
                                .cleaned
                                .is_none_or(|cleaned_at| cleaned_at.elapsed() > CLEAN_EVERY))
                };
                if !is_busy && !self.seals && maintenance_state.board(&table.folder, needs_cleanup)
                {
                    self.perform(table, Kind::Cleanup, || maintenance.clean_up(maintenance.now()));
                    maintenance_state
                        .board(&table.folder, |board| board.cleaned = Some(Instant::now()));
                }
                *has_worked = true;
                is_busy
            });
        }
        Ok(())
    }
}

/// Runs one worker until maintenance is stopped. `seals` selects the worker that only seals.
pub fn work(server: &Server, seals: bool) {
    let pause = if seals { SEAL_EVERY } else { server.settings.maintain_every.max(TICK) };
    let mut last_logged = None;
    let is_stopped = || server.maintenance_state.stopped.load(Ordering::Relaxed);
    while !is_stopped() {
        let failure = guard(|| Worker { server, seals }.round()).err().map(|error| summary(&error));
        failure
            .iter()
            .filter(|_| failure != last_logged)
            .for_each(|message| tracing::warn!("{message}"));
        let next = Instant::now() + pause;
        while Instant::now() < next && !is_stopped() {
            std::thread::sleep(TICK);
        }
        last_logged = failure;
    }
}
