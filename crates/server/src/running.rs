//! Runs each client's statement on a thread of its own, within the limits of time and memory.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use thence_engine::{Catalog, Session};
use thence_error::{ErrorKind, Mention, Result, Setting, guard, lock};
use thence_exec::Outcome;
use thence_files::output::{Once, WriteOptions};
use thence_parser::{Control, Statement};
use thence_runtime::cancellation::Watch;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::access::Role;
use crate::codes::{OUT_OF_MEMORY, READ_ONLY, coded, outcome, refuse};
use crate::server::Server;
use crate::tickets::{StatementIntent, StatementTicket, YOUTH};

/// Rows go to a client in pieces of at most this many.
const PIECE_ROWS: usize = 8_192;
/// The memory that the process uses with no data in it.
const OVERHEAD: usize = 256 << 20;

/// Cancels the newest heavy statement, which has the least work to lose, whenever the process is
/// over its memory limit. This is the last resort, for what the memory pool cannot count: the values
/// that an expression makes within one batch. The system gives no notice of it, so this polls.
pub async fn watch_memory(server: Arc<Server>) {
    let limit = server.context.settings.whole.memory + OVERHEAD;
    loop {
        tokio::time::sleep(Duration::from_millis(25)).await;
        if let Some(newest) = server.admission.newest_older_than(10 * YOUTH)
            && thence_runtime::resident_bytes().is_some_and(|resident| resident > limit)
        {
            newest.cancel(
                coded(ErrorKind::Limit, OUT_OF_MEMORY, "the server is out of memory")
                    .help("try again, or give it a larger --memory"),
            );
            // Its memory takes a moment to be freed.
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

pub enum StatementEvent<T, R> {
    Item(T),
    End(R),
}

/// The channel through which a statement's thread sends output to its client.
pub struct ResultSender<T, R> {
    sender: mpsc::Sender<Result<StatementEvent<T, R>>>,
    ticket: Arc<StatementTicket>,
    runtime: Handle,
}

impl<T, R> ResultSender<T, R> {
    /// Sends an item, and blocks while the client is behind.
    pub fn send(&self, item: T) -> Result<()> {
        let wait = async {
            tokio::select! {
                permit = self.sender.reserve() => permit.ok(),
                () = self.ticket.stop.wait() => None,
            }
        };
        let permit = self.sender.try_reserve().ok().or_else(|| self.runtime.block_on(wait));
        permit.ok_or_else(|| self.ticket.reason())?.send(Ok(StatementEvent::Item(item)));
        Ok(())
    }
}

/// A running statement. Dropping this cancels it.
pub struct RunningStatement<T, R> {
    events: mpsc::Receiver<Result<StatementEvent<T, R>>>,
    pub ticket: Arc<StatementTicket>,
    intent: StatementIntent,
}

impl<T, R> Drop for RunningStatement<T, R> {
    fn drop(&mut self) {
        self.ticket.stop.set();
    }
}

impl<T, R> RunningStatement<T, R> {
    /// Waits for the next event. A cancelled read fails at once. A write may have committed, so
    /// only its thread can report its outcome.
    pub async fn next(&mut self) -> Result<StatementEvent<T, R>> {
        tokio::select! {
            biased;
            () = self.ticket.stop.wait(), if self.intent == StatementIntent::Read => Err(self.ticket.reason()),
            event = self.events.recv() => event.unwrap_or_else(|| Err(self.ticket.reason())),
        }
    }

    pub async fn end(&mut self) -> Result<R> {
        loop {
            if let StatementEvent::End(result) = self.next().await? {
                return Ok(result);
            }
        }
    }
}

/// Returns whether any of `statements` writes, in a session that has `catalog`.
pub fn intent_of<'s>(
    catalog: &Catalog,
    statements: impl IntoIterator<Item = &'s Statement>,
) -> StatementIntent {
    let mut statements = statements.into_iter();
    if statements.all(|statement| catalog.is_only_read_by(statement)) {
        StatementIntent::Read
    } else {
        StatementIntent::Write
    }
}

/// One connection's or one request's session.
pub struct ClientSession {
    pub server: Arc<Server>,
    pub role: Role,
    pub catalog: Catalog,
    pub timeout: Option<Duration>,
}

impl ClientSession {
    pub fn new(server: Arc<Server>, role: Role) -> Self {
        let mut catalog = server.context.catalog();
        catalog.is_private = role == Role::Read;
        catalog.pipeline_check = Some(server.clone());
        Self { role, catalog, timeout: server.context.settings.timeout, server }
    }

    pub fn may_write(&self) -> Result<()> {
        if self.role == Role::Write {
            return Ok(());
        }
        Err(refuse(READ_ONLY, "this user is read-only")
            .help("it can run queries, and create TEMP views, sources and functions"))
    }

    /// Creates the ticket for a statement that has yet to start.
    pub fn ticket(&self) -> Arc<StatementTicket> {
        Arc::new(StatementTicket::new(self.timeout))
    }

    pub async fn start<T: Send + 'static, R: Send + 'static>(
        &self,
        intent: StatementIntent,
        work: impl FnOnce(Session, ResultSender<T, R>) -> Result<R> + Send + 'static,
    ) -> Result<RunningStatement<T, R>> {
        self.start_with(self.ticket(), intent, work).await
    }

    pub async fn start_with<T: Send + 'static, R: Send + 'static>(
        &self,
        ticket: Arc<StatementTicket>,
        intent: StatementIntent,
        work: impl FnOnce(Session, ResultSender<T, R>) -> Result<R> + Send + 'static,
    ) -> Result<RunningStatement<T, R>> {
        if intent == StatementIntent::Write {
            self.may_write()?;
        }
        let admitted = self.server.admission.admit(&ticket, intent).await;
        let context = self.server.context.clone();
        let catalog = self.catalog.clone();
        let (sender, events) = mpsc::channel(2);
        let running = RunningStatement { events, ticket: ticket.clone(), intent };
        let runtime = context.runtime.clone();
        let result_sender =
            ResultSender { sender: sender.clone(), ticket: ticket.clone(), runtime };
        tokio::task::spawn_blocking(move || {
            let _watch = Watch::new(&ticket.stop.flag());
            let session =
                context.session(context.settings.each.clone(), ticket.stop.flag(), catalog);
            let result = guard(|| work(session?, result_sender));
            let result = result.map_err(|error| {
                if error.kind == ErrorKind::Cancelled {
                    ticket.reason()
                } else {
                    error.spelled(in_server_words)
                }
            });
            let elapsed = ticket.age();
            context.metrics.statement(elapsed, &result);
            let number = admitted.number;
            tracing::debug!(number, ?intent, outcome = %outcome(&result), ?elapsed, "statement");
            drop(admitted);
            _ = sender.blocking_send(result.map(StatementEvent::End));
        });
        Ok(running)
    }
}

/// Spells a setting for a client, whose statement has the memory that the server gives it.
fn in_server_words(mention: &Mention) -> Option<String> {
    (*mention == Setting::Memory.raised())
        .then(|| "give the server a larger --query-memory".to_owned())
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
    server: &Server,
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
        server.pipelines.follow();
    }
    Ok(outcome)
}

/// Calls `read`, which parses `bytes` bytes of text. If that may take long, the thread's other
/// sockets move to another thread.
pub fn parsed<T>(bytes: usize, read: impl FnOnce() -> T) -> T {
    if bytes < 4_096 { read() } else { tokio::task::block_in_place(read) }
}
