//! Delivers each row once, to a consumer that cannot take rows back when a job retries.

use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use thence_error::Result;

use super::Receiver;

/// A [`Receiver`] that skips the rows it has already delivered. This relies on a retried job giving
/// the same rows.
pub struct Once<S, A> {
    /// How many rows have been delivered, over all attempts.
    sent: AtomicU64,
    /// How many rows the current attempt has produced.
    seen: AtomicU64,
    start: S,
    add: A,
}

impl<S: Fn(SchemaRef) -> Result<()>, A: Fn(RecordBatch) -> Result<()>> Once<S, A> {
    /// Creates a receiver that treats the first `sent` rows as already delivered.
    pub fn new(sent: u64, start: S, add: A) -> Self {
        Self { sent: sent.into(), seen: 0.into(), start, add }
    }
}

impl<S, A> std::fmt::Debug for Once<S, A> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Once after {:?}", self.sent)
    }
}

impl<S, A> Receiver for Once<S, A>
where
    S: Fn(SchemaRef) -> Result<()> + Send + Sync,
    A: Fn(RecordBatch) -> Result<()> + Send + Sync,
{
    fn start(&self, schema: SchemaRef) -> Result<()> {
        self.seen.store(0, Ordering::Relaxed);
        (self.start)(schema)
    }

    fn add(&self, batch: RecordBatch) -> Result<()> {
        let rows = batch.num_rows();
        let seen = self.seen.fetch_add(rows as u64, Ordering::Relaxed) + rows as u64;
        match seen.saturating_sub(self.sent.fetch_max(seen, Ordering::Relaxed)) as usize {
            0 => Ok(()),
            new => (self.add)(batch.slice(rows - new, new)),
        }
    }
}
