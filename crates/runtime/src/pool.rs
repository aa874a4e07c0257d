//! The ordered worker pool.
//!
//! The calling thread hands out items and takes results back in the order it gave them, so neither
//! the rows nor the first error depend on timing. Only a few items are in flight at once, which
//! bounds memory and makes a slow consumer slow the producer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, sync_channel};

use rayon::{ScopeFifo, ThreadPool, ThreadPoolBuilder};
use thence_error::{Error, ErrorKind, Result, Setting, guard, message};

use crate::cancellation::{Watch, cancelled, check_cancelled};
use crate::{Resources, Spares};

/// Work for any thread.
pub type Task<'env, T> = Box<dyn FnOnce() -> Result<T> + Send + 'env>;

/// Tasks whose results are wanted in this order.
pub type Tasks<'scope, 'env, T> = Box<dyn Iterator<Item = Result<Task<'env, T>>> + 'scope>;

/// Wraps each item in a task. Whatever [`then`] adds runs on the same worker, while the item is in
/// its cache.
pub fn ready<'scope, 'env, T: Send + 'env>(
    items: impl Iterator<Item = Result<T>> + 'scope,
) -> Tasks<'scope, 'env, T> {
    Box::new(items.map(|item| item.map(|item| Box::new(|| Ok(item)) as Task<'env, T>)))
}

/// Adds `work` to the end of each task.
pub fn then<'scope, 'env: 'scope, A: 'env, B>(
    tasks: Tasks<'scope, 'env, A>,
    work: impl Fn(A) -> Result<B> + Send + Sync + 'env,
) -> Tasks<'scope, 'env, B> {
    let work = Arc::new(work);
    Box::new(tasks.map(move |task| {
        let task = task?;
        let work = work.clone();
        Ok(Box::new(move || work(task()?)) as Task<'env, B>)
    }))
}

static SPARES: Spares<Arc<ThreadPool>> = Spares::none();

pub struct Pool {
    threads: Arc<ThreadPool>,
    /// While this is set, every stage fails at its next item, or its next [`check_cancelled`].
    pub cancelled: Arc<AtomicBool>,
    pub resources: Resources,
}

impl Pool {
    pub fn new(resources: Resources) -> Result<Self> {
        // Arrow recurses once for each level of a nested type.
        let builder = ThreadPoolBuilder::new().num_threads(resources.workers).stack_size(8 << 20);
        let spare = SPARES.take(|threads| threads.current_num_threads() == resources.workers);
        let threads = spare.map_or_else(|| builder.build().map(Arc::new), Ok).map_err(|cause| {
            Error::new(ErrorKind::Io, format!("cannot start the workers: {cause}"))
                .help(message!("pass a lower {}", Setting::Threads))
        })?;
        Ok(Self { threads, cancelled: Arc::default(), resources })
    }

    /// Runs stages that share the workers, and returns once all have stopped.
    pub fn scope<'env, R>(&self, stages: impl FnOnce(Workers<'_, 'env>) -> R) -> R {
        let _watch = Watch::new(&self.cancelled);
        let window = self.resources.workers + 1;
        self.threads
            .in_place_scope_fifo(|scope| stages(Workers { scope, window, stop: &self.cancelled }))
    }

    /// Runs one stage: `work` on the workers, then `consume` on this thread, in order.
    pub fn for_each<A: Send, B: Send>(
        &self,
        items: impl Iterator<Item = Result<A>>,
        work: impl Fn(A) -> Result<B> + Sync,
        mut consume: impl FnMut(B) -> Result<()>,
    ) -> Result<()> {
        self.scope(|workers| workers.map(items, &work).try_for_each(|result| consume(result?)))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        SPARES.put(self.threads.clone());
    }
}

/// A handle for running stages on the pool, within [`Pool::scope`].
#[derive(Clone, Copy)]
pub struct Workers<'scope, 'env> {
    scope: &'scope ScopeFifo<'env>,
    window: usize,
    stop: &'scope Arc<AtomicBool>,
}

impl<'scope, 'env> Workers<'scope, 'env> {
    /// Returns a handle that has fewer items in flight, for a stage that does a small share of the work
    /// on items that are large.
    pub fn narrowed(self) -> Self {
        Self { window: (self.window / 3).max(2), ..self }
    }

    /// Runs the tasks on the workers, and returns their results in order.
    pub fn run<T: Send + 'env>(
        self,
        tasks: Tasks<'scope, 'env, T>,
    ) -> impl Iterator<Item = Result<T>> {
        self.map(tasks, |task| task())
    }

    /// Applies `work` to each item on the workers. Dropping the result cancels what has not begun.
    pub fn map<A: Send + 'env, B: Send + 'env>(
        self,
        items: impl Iterator<Item = Result<A>>,
        work: impl Fn(A) -> Result<B> + Send + Sync + 'env,
    ) -> impl Iterator<Item = Result<B>> {
        let mut items = Some(items.peekable());
        let work = Arc::new(work);
        let mut is_first = true;
        let mut flight = Flight { results: VecDeque::new(), cancelled: Arc::default() };
        std::iter::from_fn(move || {
            if self.stop.load(Ordering::Relaxed) {
                return Some(Err(cancelled()));
            }
            while flight.results.len() < self.window {
                let (sender, receiver) = sync_channel(1);
                match items.as_mut().and_then(Iterator::next) {
                    // A lone item runs on this thread: waking a worker takes longer than the whole
                    // of a small query.
                    Some(Ok(item))
                        if std::mem::take(&mut is_first)
                            && items
                                .as_mut()
                                .is_some_and(|remaining| remaining.peek().is_none()) =>
                    {
                        items = None;
                        return Some(guard(|| work(item)));
                    }
                    Some(Ok(item)) => {
                        let work = work.clone();
                        let cancelled = flight.cancelled.clone();
                        let stop = self.stop.clone();
                        self.scope.spawn_fifo(move |_| {
                            let _watch = Watch::new(&stop);
                            if !cancelled.load(Ordering::Relaxed) {
                                // Nobody receives once an earlier item has failed.
                                let _ = sender
                                    .send(guard(|| check_cancelled().and_then(|()| work(item))));
                            }
                        });
                    }
                    Some(Err(error)) => {
                        items = None;
                        sender.send(Err(error)).expect("the receiver is at hand");
                    }
                    None => {
                        items = None;
                        break;
                    }
                }
                flight.results.push_back(receiver);
            }
            Some(flight.results.pop_front()?.recv().expect("every task answers"))
        })
    }
}

/// The results that are still to come, in order. Dropping it cancels the items not yet begun.
struct Flight<B> {
    results: VecDeque<Receiver<Result<B>>>,
    cancelled: Arc<AtomicBool>,
}

impl<B> Drop for Flight<B> {
    fn drop(&mut self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::AtomicUsize;

    fn pool() -> Pool {
        Pool::new(Resources::new(Some(1 << 30), Some(4), None)).unwrap()
    }

    #[test]
    fn keeps_order_with_few_in_flight() {
        let taken = AtomicUsize::new(0);
        let mut next = 0;
        let items = (0..200).inspect(|_| _ = taken.fetch_add(1, Ordering::Relaxed)).map(Ok);
        let work = |item: usize| {
            std::thread::sleep(std::time::Duration::from_micros(item as u64 % 5 * 100));
            Ok(item)
        };
        let consume = |item| {
            assert_eq!(item, next);
            assert!(taken.load(Ordering::Relaxed) <= item + 5);
            next += 1;
            Ok(())
        };
        pool().for_each(items, work, consume).unwrap();
        assert_eq!(next, 200);
    }

    #[test]
    fn the_first_failure_stops_an_endless_job() {
        let work = |item: u64| if item < 7 { Ok(()) } else { panic!("item {item}") };
        let error = pool().for_each((0..).map(Ok), work, Ok).unwrap_err();
        assert_eq!((error.kind, error.message.as_str()), (ErrorKind::Internal, "item 7"));
    }
}
