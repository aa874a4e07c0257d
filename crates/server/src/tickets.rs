//! Admits statements, times them, and lets other threads cancel them.
//!
//! A read is *young* for its first `YOUTH` of running. Only a few young reads run at once, and the
//! rest queue in order, so a crowd of small queries leaves cores for writes and maintenance. A read
//! that is no longer young gives up its permit and runs on, so a heavy query holds nobody up.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use thence_error::{Error, ErrorKind, lock};
use thence_runtime::cancellation::cancelled;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::codes::{CANCELLED, coded};
use crate::signal::StopSignal;

pub const YOUTH: Duration = Duration::from_millis(40);

/// Whether a statement may change what other sessions see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StatementIntent {
    Read,
    Write,
}

/// The shared state of one statement, through which other threads time it and cancel it.
#[derive(Default)]
pub struct StatementTicket {
    /// When the statement left the queue.
    started: OnceLock<Instant>,
    timeout: Option<Duration>,
    pub stop: StopSignal,
    reason: Mutex<Option<Error>>,
    /// The statement's permit, while it is a young read.
    permit: Mutex<Option<OwnedSemaphorePermit>>,
}

pub fn cancelled_by_client() -> Error {
    coded(ErrorKind::Cancelled, CANCELLED, "the statement was cancelled")
}

impl StatementTicket {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, ..Self::default() }
    }

    pub fn age(&self) -> Duration {
        self.started.get().map(Instant::elapsed).unwrap_or_default()
    }

    pub fn cancel(&self, reason: Error) {
        lock(&self.reason).get_or_insert(reason);
        self.stop.set();
    }

    /// Returns the error with which the statement was first cancelled.
    pub fn reason(&self) -> Error {
        lock(&self.reason).clone().unwrap_or_else(cancelled)
    }

    /// Gives up the permit when the statement's youth ends, and cancels it at its time limit.
    async fn keep_time(self: Arc<Self>) {
        sleep(YOUTH).await;
        lock(&self.permit).take();
        let Some(limit) = self.timeout else { return };
        sleep(limit.saturating_sub(self.age())).await;
        let message = format!("the statement has run for longer than its time limit of {limit:?}");
        self.cancel(
            coded(ErrorKind::Cancelled, CANCELLED, message)
                .help("the server's is set by --query-timeout"),
        );
    }
}

/// The tickets of the running statements, by the order in which they started.
type Tickets = Arc<Mutex<BTreeMap<u64, Arc<StatementTicket>>>>;

/// The running statements, and the permits for young reads.
pub struct Admission {
    permits: Arc<Semaphore>,
    next_number: AtomicU64,
    tickets: Tickets,
}

/// A guard that counts a statement as running until it is dropped.
pub struct Admitted {
    /// The statement's position among all that the server has started.
    pub number: u64,
    tickets: Tickets,
    timer: JoinHandle<()>,
}

impl Admission {
    pub fn new(workers: usize) -> Self {
        Self {
            permits: Arc::new(Semaphore::new(workers + 1)),
            next_number: 1.into(),
            tickets: Tickets::default(),
        }
    }

    /// Waits for a statement's turn, and starts its clock. A write never waits.
    pub async fn admit(&self, ticket: &Arc<StatementTicket>, intent: StatementIntent) -> Admitted {
        if intent == StatementIntent::Read {
            let permit = self.permits.clone().acquire_owned().await.ok();
            *lock(&ticket.permit) = permit;
        }
        ticket.started.get_or_init(Instant::now);
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        lock(&self.tickets).insert(number, ticket.clone());
        let timer = tokio::spawn(ticket.clone().keep_time());
        Admitted { number, tickets: self.tickets.clone(), timer }
    }

    pub fn running(&self) -> usize {
        lock(&self.tickets).len()
    }

    /// Returns the newest statement that has run for longer than `age`, and is not cancelled.
    pub fn newest_older_than(&self, age: Duration) -> Option<Arc<StatementTicket>> {
        let tickets = lock(&self.tickets);
        tickets.values().rfind(|ticket| !ticket.stop.is_set() && ticket.age() > age).cloned()
    }

    pub fn cancel_all(&self, reason: &Error) {
        lock(&self.tickets).values().for_each(|ticket| ticket.cancel(reason.clone()));
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        self.timer.abort();
        if let Some(ticket) = lock(&self.tickets).remove(&self.number) {
            lock(&ticket.permit).take();
        }
    }
}
