//! A job on its own thread, and the Python thread that waits for it.
//!
//! The waiting thread holds no GIL. It wakes to look for Ctrl-C, to show progress, and to make any
//! call of Python that the job needs. So a user's function always runs on the user's own thread,
//! where Ctrl-C can stop it, and no worker ever waits for the GIL.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use pyo3::prelude::*;
use thence_error::{Error, ErrorKind, Result, guard};
use thence_runtime::cancellation::cancelled;
use thence_runtime::{Pool, Progress, Resources, STACK_BYTES, Spares};

use crate::errors::{Raise, to_engine_error};

const TICK: Duration = Duration::from_millis(50);

/// An optional Python callback, which is called with the fraction of a job that is done, and with
/// the reason why it is slow, if there is one.
pub type ProgressCallback<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// A message from a job to the waiting thread.
pub enum JobEvent {
    Call(Box<dyn FnOnce(Python<'_>) + Send>),
    Schema(SchemaRef),
    Batch(RecordBatch),
    /// The job is over, and its thread has the result.
    End,
}

/// The channel from a job to the waiting thread.
#[derive(Clone, Debug)]
pub struct JobChannel(SyncSender<JobEvent>);

/// What a job runs on.
pub struct JobContext {
    pub pool: Arc<Pool>,
    pub progress: Arc<Progress>,
    pub channel: JobChannel,
}

impl JobChannel {
    /// Sends an event, and blocks while the waiting thread is behind.
    pub fn send(&self, event: JobEvent) -> Result<()> {
        self.0.send(event).map_err(|_| cancelled())
    }

    /// Runs `work` on the waiting thread, with the GIL, and returns its result.
    pub fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(Python<'_>) -> PyResult<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = sync_channel(1);
        self.send(JobEvent::Call(Box::new(move |py| {
            _ = reply.send(guard(|| work(py).map_err(to_engine_error)))
        })))?;
        answer.recv().map_err(|_| cancelled())?
    }
}

type ThreadJob = Box<dyn FnOnce() + Send>;

static SPARES: Spares<SyncSender<(ThreadJob, Thread)>> = Spares::none();

/// A handle to a thread that runs one job after another. The thread ends when this is dropped.
struct Thread(SyncSender<(ThreadJob, Thread)>);

fn spawn(work: ThreadJob) -> Result<()> {
    let start = || {
        let (sender, jobs) = sync_channel::<(ThreadJob, Thread)>(1);
        let serve = move || {
            jobs.into_iter().for_each(|(work, Thread(sender))| {
                work();
                SPARES.put(sender);
            })
        };
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(serve).map(|_| sender)
    };
    let thread = SPARES
        .take(|_| true)
        .map_or_else(start, Ok)
        .map_err(|cause| Error::io("start a thread", cause))?;
    thread
        .send((work, Thread(thread.clone())))
        .map_err(|_| Error::new(ErrorKind::Internal, "a thread has ended"))
}

/// A running job. Dropping this cancels the job, and does not wait for it.
pub struct RunningJob<T> {
    events: Option<Receiver<JobEvent>>,
    result: Option<Receiver<Result<T>>>,
    cancelled: Arc<AtomicBool>,
    progress: Arc<Progress>,
    ticked: Instant,
}

impl<T> Drop for RunningJob<T> {
    fn drop(&mut self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }
}

impl<T: Send + 'static> RunningJob<T> {
    pub fn start(
        resources: Resources,
        work: impl FnOnce(JobContext) -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        // Not on import, since the `thence` command of the package starts the log with its flags.
        static LOG: OnceLock<Result<()>> = OnceLock::new();
        LOG.get_or_init(|| thence_runtime::logging::start(0)).clone()?;
        let pool = Arc::new(Pool::new(resources)?);
        let progress = Arc::<Progress>::default();
        let (channel, events) = sync_channel(3);
        let cancelled = pool.cancelled.clone();
        let context =
            JobContext { pool, progress: progress.clone(), channel: JobChannel(channel.clone()) };
        let (reply, result) = sync_channel(1);
        spawn(Box::new(move || {
            _ = reply.send(guard(|| work(context)));
            _ = channel.send(JobEvent::End);
        }))?;
        Ok(Self {
            events: Some(events),
            result: Some(result),
            cancelled,
            progress,
            ticked: Instant::now(),
        })
    }

    /// Returns the next event, if one comes within a tick.
    pub fn poll(&mut self) -> Option<JobEvent> {
        match self.events.as_ref().map(|events| events.recv_timeout(TICK)) {
            Some(Ok(event)) => Some(event),
            Some(Err(RecvTimeoutError::Timeout)) => None,
            _ => Some(JobEvent::End),
        }
    }

    /// Serves the job's calls until some other event comes, and returns that. `watch` is called
    /// periodically with the fraction that is done.
    pub fn next(&mut self, py: Python<'_>, watch: ProgressCallback<'_, '_>) -> PyResult<JobEvent> {
        loop {
            let event = py.detach(|| self.poll());
            let mut looked = py.check_signals();
            if let (Ok(()), Some(watch), true) = (&looked, watch, self.ticked.elapsed() >= 2 * TICK)
            {
                self.ticked = Instant::now();
                looked =
                    watch.call1((self.progress.fraction(), self.progress.why_slow())).map(drop);
            }
            match (looked, event) {
                (Err(interruption), event) => {
                    drop(event);
                    self.cancelled.store(true, Ordering::Relaxed);
                    // Wait for the job to stop, so that it leaves no file behind.
                    _ = py.detach(|| self.finish());
                    return Err(interruption);
                }
                (_, Some(JobEvent::Call(call))) => call(py),
                (_, Some(event)) => return Ok(event),
                (_, None) => {}
            }
        }
    }

    /// Waits for the job's result, which only the first call gets.
    pub fn finish(&mut self) -> Option<Result<T>> {
        self.events = None;
        Some(
            self.result
                .take()?
                .recv()
                .unwrap_or_else(|_| Err(Error::new(ErrorKind::Internal, "the job panicked"))),
        )
    }
}

/// Runs a job to its end.
pub fn run<T: Send + 'static>(
    py: Python<'_>,
    resources: Resources,
    watch: ProgressCallback<'_, '_>,
    work: impl FnOnce(JobContext) -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let mut running = RunningJob::start(resources, work).raise()?;
    while !matches!(running.next(py, watch)?, JobEvent::End) {}
    py.detach(|| running.finish()).expect("it has not been asked before").raise()
}
