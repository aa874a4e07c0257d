//! Planning each table's tasks, and running them.
//!
//! One worker only seals, so that a long move never lets a consuming segment outgrow its size. The
//! other takes the tables in turn, a task each. Both have half the cores.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use thence_files::{ErrorKind, Result, guard, lock};
use thence_sql::tables::{Maintenance, Snapshot};
use thence_store::{Entry, Kind, Object, Task};

use crate::{Server, TICK, back_off, summary};

const SEAL_EVERY: Duration = Duration::from_millis(500);
const CLEAN_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Board {
    /// By each worker.
    running: [Option<Kind>; 2],
    /// Reloads that are planned, and have not begun.
    queued: usize,
    /// How often each has failed in a row, and when it may be tried again.
    failing: Vec<(Kind, u32, Instant)>,
    cleaned: Option<Instant>,
}

impl Board {
    fn failures(&self, kind: Kind) -> u32 {
        self.failing.iter().find(|own| own.0 == kind).map_or(0, |own| own.1)
    }

    fn may_run(&self, kind: Kind) -> bool {
        !self.running.contains(&Some(kind))
            && self.failing.iter().all(|own| own.0 != kind || own.2 <= Instant::now())
    }
}

#[derive(Default)]
pub struct Upkeep {
    /// By the table's folder.
    boards: Mutex<BTreeMap<String, Board>>,
    stopped: Arc<AtomicBool>,
}

impl Upkeep {
    /// A task that is cut short has changed nothing.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
    }

    fn board<T>(&self, folder: &str, work: impl FnOnce(&mut Board) -> T) -> T {
        work(lock(&self.boards).entry(folder.to_owned()).or_default())
    }

    /// See [`thence_sql::tables::Watch::tasks`].
    pub fn pending(&self, folder: &str) -> Vec<(&'static str, &'static str, u32)> {
        self.board(folder, |board| {
            let waiting = board
                .failing
                .iter()
                .filter(|own| !board.running.contains(&Some(own.0)))
                .map(|own| (own.0, "retrying"));
            let all = board
                .running
                .iter()
                .flatten()
                .map(|own| (*own, "running"))
                .chain(waiting)
                .chain(std::iter::repeat_n((Kind::Reload, "queued"), board.queued));
            all.map(|(kind, state)| (kind.name(), state, board.failures(kind))).collect()
        })
    }
}

struct Worker<'s> {
    server: &'s Server,
    seals: bool,
}

impl Worker<'_> {
    fn perform(&self, table: &Entry, kind: Kind, work: impl FnOnce() -> Result<()>) {
        let Server { upkeep, metrics, settings, .. } = self.server;
        let lane = usize::from(self.seals);
        upkeep.board(&table.folder, |board| board.running[lane] = Some(kind));
        let error = guard(work)
            .err()
            .filter(|own| ![ErrorKind::Conflict, ErrorKind::Cancelled].contains(&own.kind));
        metrics.task(kind.name(), error.is_none());
        upkeep.board(&table.folder, |board| {
            let failures = board.failures(kind) + 1;
            board.running[lane] = None;
            board.failing.retain(|own| own.0 != kind);
            board.failing.extend(
                error.as_ref().map(|_| (kind, failures, Instant::now() + back_off(failures))),
            );
        });
        error
            .iter()
            .for_each(|own| (settings.log)(&format!("table {}: {}", table.name, summary(own))));
    }

    /// Runs a table's next task, among the rows before `end`. Returns whether there was one.
    fn step(&self, table: &Entry, maintenance: &Maintenance, end: u64) -> Result<bool> {
        let Snapshot { manifest, shape, .. } = maintenance.snapshot()?;
        let now = maintenance.now();
        let manifest = manifest.before(end);
        let layout = &shape.layout;
        let task = self.server.upkeep.board(&table.folder, |board| {
            if self.seals {
                return Task::after_write(&manifest, layout, now)
                    .filter(|own| own.kind == Kind::Seal && board.may_run(own.kind));
            }
            let task = Task::due(&manifest, layout, (now, now), |kind| board.may_run(kind));
            board.queued = Task::reloads(&manifest, layout).count()
                - usize::from(task.as_ref().is_some_and(|own| own.kind == Kind::Reload));
            // What is no longer due is no longer failing.
            board.failing.retain(|own| {
                task.is_some()
                    || own.0 == Kind::Cleanup
                    || own.2 > Instant::now() - Duration::from_secs(1)
            });
            task
        });
        task.iter().for_each(|own| self.perform(table, own.kind, || maintenance.run(own)));
        Ok(task.is_some())
    }

    /// All that is due. Rows that come meanwhile wait for the next round, so that it ends.
    fn round(&self) -> Result<()> {
        let Server { settings, upkeep, database, .. } = self.server;
        let resources =
            settings.each.within(settings.each.memory, settings.whole.workers.div_ceil(2));
        if !self.seals {
            // Each table's clean-up reports a failure of this.
            _ = database.store.sweep();
        }
        let mut catalog = self.server.catalog();
        catalog.cluster.clone_from(&settings.cluster);
        let session = self.server.session(resources, upkeep.stopped.clone(), catalog)?;
        let stored = database.stored()?;
        lock(&upkeep.boards)
            .retain(|folder, _| stored.entries.all(Object::Table).any(|own| own.folder == *folder));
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
            .filter_map(|own| Some((own, open(own)?, false)))
            .collect();
        while !busy.is_empty() && !upkeep.stopped.load(Ordering::Relaxed) {
            busy.retain_mut(|(table, (end, maintenance), has_worked)| {
                let is_busy = self.step(table, maintenance, *end).unwrap_or(false);
                let is_untidy = |board: &mut Board| {
                    board.may_run(Kind::Cleanup)
                        && (*has_worked
                            || board.cleaned.is_none_or(|own| own.elapsed() > CLEAN_EVERY))
                };
                if !is_busy && !self.seals && upkeep.board(&table.folder, is_untidy) {
                    self.perform(table, Kind::Cleanup, || maintenance.clean_up(maintenance.now()));
                    upkeep.board(&table.folder, |board| board.cleaned = Some(Instant::now()));
                }
                *has_worked = true;
                is_busy
            });
        }
        Ok(())
    }
}

/// Goes on until upkeep is stopped.
pub fn work(server: &Server, seals: bool) {
    let pause = if seals { SEAL_EVERY } else { server.settings.maintain_every.max(TICK) };
    let mut said = None;
    let is_stopped = || server.upkeep.stopped.load(Ordering::Relaxed);
    while !is_stopped() {
        let trouble = guard(|| Worker { server, seals }.round()).err().map(|own| summary(&own));
        trouble.iter().filter(|_| trouble != said).for_each(|own| (server.settings.log)(own));
        let next = Instant::now() + pause;
        while Instant::now() < next && !is_stopped() {
            std::thread::sleep(TICK);
        }
        said = trouble;
    }
}
