//! Runs each client's statement on a thread of its own, within the limits of time and memory.
//!
//! A read is *young* for its first `YOUTH` of running. Only a few young reads run at once, and the
//! rest queue in order, so a crowd of small queries leaves cores for writes and maintenance. A read
//! that is no longer young gives up its permit and runs on, so a heavy query holds nobody up.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use thence_engine::{Catalog, Session};
use thence_error::{Error, ErrorKind, Result, guard, lock};
use thence_exec::Outcome;
use thence_files::output::{Once, WriteOptions};
use thence_parser::{Control, Statement};
use thence_runtime::cancellation::Watch;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};

use crate::access::Role;
use crate::codes::{CANCELLED, OUT_OF_MEMORY, READ_ONLY, coded, refuse};
use crate::{Server, TICK, metrics, pipelines};

const YOUTH: Duration = Duration::from_millis(40);
/// Rows go to a client in pieces of at most this many.
const PIECE_ROWS: usize = 8_192;
/// The memory that the process uses with no data in it.
const OVERHEAD: usize = 256 << 20;

/// The shared state of one statement, through which other threads time it and cancel it.
#[derive(Default)]
pub struct Ticket {
    /// When the statement left the queue.
    started: OnceLock<Instant>,
    timeout: Option<Duration>,
    cancelled: Arc<AtomicBool>,
    reason: Mutex<Option<Error>>,
    woken: Notify,
    /// The statement's permit, while it is a young read.
    place: Mutex<Option<OwnedSemaphorePermit>>,
}

pub fn cancelled_by_client() -> Error {
    coded(ErrorKind::Cancelled, CANCELLED, "the statement was cancelled")
}

impl Ticket {
    fn age(&self) -> Duration {
        self.started.get().map(Instant::elapsed).unwrap_or_default()
    }

    pub fn cancel(&self, reason: Error) {
        lock(&self.reason).get_or_insert(reason);
        self.cancelled.store(true, Ordering::Relaxed);
        self.woken.notify_one();
    }

    fn why(&self) -> Error {
        lock(&self.reason).clone().unwrap_or(Error::new(ErrorKind::Cancelled, "cancelled"))
    }
}

/// The running statements, and the permits for young reads.
pub struct Statements {
    places: Arc<Semaphore>,
    count: AtomicU64,
    /// The tickets of the running statements, oldest first.
    tickets: Mutex<BTreeMap<u64, Arc<Ticket>>>,
}

impl Statements {
    pub fn new(workers: usize) -> Self {
        Self {
            places: Arc::new(Semaphore::new(workers + 1)),
            count: 0.into(),
            tickets: Mutex::default(),
        }
    }

    pub fn running(&self) -> usize {
        lock(&self.tickets).len()
    }

    pub fn cancel_all(&self, reason: &Error) {
        lock(&self.tickets).values().for_each(|ticket| ticket.cancel(reason.clone()));
    }
}

/// Enforces the limits for as long as the server runs.
pub async fn watch(server: Arc<Server>) {
    let memory = server.settings.whole.memory;
    let mut last_memory_cancel = Instant::now();
    loop {
        tokio::time::sleep(TICK).await;
        let tickets = lock(&server.statements.tickets);
        let old = || tickets.values().filter(|ticket| ticket.age() > YOUTH);
        for ticket in old() {
            lock(&ticket.place).take();
            if let Some(limit) = ticket.timeout.filter(|limit| ticket.age() > *limit) {
                let message =
                    format!("the statement has run for longer than its time limit of {limit:?}");
                ticket.cancel(
                    coded(ErrorKind::Cancelled, CANCELLED, message)
                        .help("the server's is set by --query-timeout"),
                );
            }
        }
        // The newest heavy statement has the least work to lose. Its memory takes a moment to be
        // freed.
        if let Some(newest) = old()
            .rfind(|ticket| !ticket.cancelled.load(Ordering::Relaxed) && ticket.age() > 10 * YOUTH)
            && last_memory_cancel.elapsed() > 8 * TICK
            && metrics::resident().is_some_and(|resident| resident > memory + OVERHEAD)
        {
            newest.cancel(
                coded(ErrorKind::Limit, OUT_OF_MEMORY, "the server is out of memory")
                    .help("try again, or give it a larger --memory"),
            );
            last_memory_cancel = Instant::now();
        }
    }
}

pub enum Event<T, R> {
    Item(T),
    End(R),
}

/// The channel through which a statement's thread sends output to its client.
pub struct Outlet<T, R> {
    sender: mpsc::Sender<Result<Event<T, R>>>,
    ticket: Arc<Ticket>,
}

impl<T, R> Outlet<T, R> {
    /// Sends an item, and blocks while the client is behind.
    pub fn send(&self, item: T) -> Result<()> {
        let mut room = self.sender.try_reserve().ok();
        while room.is_none()
            && !self.sender.is_closed()
            && !self.ticket.cancelled.load(Ordering::Relaxed)
        {
            room = tokio::runtime::Handle::current().block_on(async {
                tokio::time::timeout(4 * TICK, self.sender.reserve()).await.ok()?.ok()
            });
        }
        room.map(|permit| permit.send(Ok(Event::Item(item)))).ok_or_else(|| self.ticket.why())
    }
}

/// A running statement. Dropping this cancels it.
pub struct Running<T, R> {
    events: mpsc::Receiver<Result<Event<T, R>>>,
    pub ticket: Arc<Ticket>,
    writes: bool,
}

impl<T, R> Drop for Running<T, R> {
    fn drop(&mut self) {
        self.ticket.cancelled.store(true, Ordering::Relaxed);
    }
}

impl<T, R> Running<T, R> {
    /// Waits for the next event. A cancelled read fails at once. A write may have committed, so
    /// only its thread can report its outcome.
    pub async fn next(&mut self) -> Result<Event<T, R>> {
        tokio::select! {
            biased;
            () = self.ticket.woken.notified(), if !self.writes => Err(self.ticket.why()),
            event = self.events.recv() => event.unwrap_or_else(|| Err(self.ticket.why())),
        }
    }

    pub async fn end(&mut self) -> Result<R> {
        loop {
            if let Event::End(result) = self.next().await? {
                return Ok(result);
            }
        }
    }
}

/// One connection's or one request's session.
pub struct Client {
    pub server: Arc<Server>,
    pub role: Role,
    pub catalog: Catalog,
    pub timeout: Option<Duration>,
}

impl Client {
    pub fn new(server: Arc<Server>, role: Role) -> Self {
        let mut catalog = server.catalog();
        catalog.is_private = role == Role::Read;
        Self { role, catalog, timeout: server.settings.timeout, server }
    }

    pub fn may_write(&self) -> Result<()> {
        let refusal = || {
            refuse(READ_ONLY, "this user is read-only")
                .help("it can run queries, and create TEMP views, sources and functions")
        };
        (self.role == Role::Write).then_some(()).ok_or_else(refusal)
    }

    /// Creates the ticket for a statement that has yet to start.
    pub fn ticket(&self) -> Arc<Ticket> {
        Arc::new(Ticket { timeout: self.timeout, ..Ticket::default() })
    }

    pub async fn start<T: Send + 'static, R: Send + 'static>(
        &self,
        writes: bool,
        work: impl FnOnce(Session, Outlet<T, R>) -> Result<R> + Send + 'static,
    ) -> Result<Running<T, R>> {
        self.start_with(self.ticket(), writes, work).await
    }

    pub async fn start_with<T: Send + 'static, R: Send + 'static>(
        &self,
        ticket: Arc<Ticket>,
        writes: bool,
        work: impl FnOnce(Session, Outlet<T, R>) -> Result<R> + Send + 'static,
    ) -> Result<Running<T, R>> {
        let server = self.server.clone();
        let catalog = self.catalog.clone();
        let (sender, events) = mpsc::channel(2);
        let permit = if writes {
            self.may_write().map(|()| None)?
        } else {
            server.statements.places.clone().acquire_owned().await.ok()
        };
        *lock(&ticket.place) = permit;
        ticket.started.get_or_init(Instant::now);
        let number = server.statements.count.fetch_add(1, Ordering::Relaxed);
        lock(&server.statements.tickets).insert(number, ticket.clone());
        let running = Running { events, ticket: ticket.clone(), writes };
        tokio::task::spawn_blocking(move || {
            let _watch = Watch::new(&ticket.cancelled);
            let session =
                server.session(server.settings.each.clone(), ticket.cancelled.clone(), catalog);
            let result =
                guard(|| work(session?, Outlet { sender: sender.clone(), ticket: ticket.clone() }));
            let result = result.map_err(|error| {
                if error.kind == ErrorKind::Cancelled {
                    ticket.why()
                } else {
                    in_server_words(error)
                }
            });
            server.metrics.statement(ticket.age(), result.is_ok());
            lock(&server.statements.tickets).remove(&number);
            lock(&ticket.place).take();
            _ = sender.blocking_send(result.map(Event::End));
        });
        Ok(running)
    }
}

fn in_server_words(error: Error) -> Error {
    let help = error.help.map(|help| {
        help.replace("pass a larger --memory", "give the server a larger --query-memory")
    });
    Error { help, ..error }
}

pub enum ResultPart {
    Columns(SchemaRef),
    Rows(RecordBatch),
}

/// Returns the schema of the result of `EXPLAIN`.
pub fn plan_schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("plan", DataType::Utf8, true)]))
}

/// Runs a statement, and gives `take` any columns, once, and then its rows.
pub fn execute(
    server: &Arc<Server>,
    session: &mut Session,
    statement: &Statement,
    take: impl FnMut(ResultPart) -> Result<()> + Send + 'static,
) -> Result<Outcome> {
    let take = Arc::new(Mutex::new(take));
    let has_started = AtomicBool::new(false);
    let first = take.clone();
    let start = move |schema| {
        if has_started.swap(true, Ordering::Relaxed) {
            Ok(())
        } else {
            lock(&first)(ResultPart::Columns(schema))
        }
    };
    let add = move |batch: RecordBatch| {
        let rows = batch.num_rows();
        let mut take = lock(&take);
        (0..rows).step_by(PIECE_ROWS).try_for_each(|start| {
            take(ResultPart::Rows(batch.slice(start, PIECE_ROWS.min(rows - start))))
        })
    };
    let receiver: Arc<dyn thence_files::output::Receiver> = Arc::new(Once::new(0, start, add));
    session.streams = statement.gives_rows();
    let commits_definitions = statement.control() == Some(&Control::Commit)
        && session.catalog.transaction().is_some_and(|open| open.is_defining());
    let mut outcome = session.execute(statement, &WriteOptions::to_memory(receiver.clone()))?;
    if let Some(text) = outcome.text.take() {
        let lines: ArrayRef = Arc::new(StringArray::from(text.lines().collect::<Vec<_>>()));
        outcome.rows = Some(lines.len() as u64);
        receiver.start(plan_schema())?;
        receiver.add(RecordBatch::try_new(plan_schema(), vec![lines])?)?;
    } else if commits_definitions
        || statement.changes_tables() && !statement.has_query()
        || statement.pipeline().is_some()
    {
        // Once PAUSE or DROP has returned, the pipeline writes no more.
        pipelines::follow(server);
    }
    Ok(outcome)
}

/// Calls `read`, which parses `bytes` bytes of text. If that may take long, the thread's other
/// sockets move to another thread.
pub fn parsed<T>(bytes: usize, read: impl FnOnce() -> T) -> T {
    if bytes < 4_096 { read() } else { tokio::task::block_in_place(read) }
}
