//! The progress of a job.

use std::sync::atomic::{AtomicU64, Ordering};

/// How far a job has come, for another thread to watch.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    /// The fraction done, from 0 to 1. The total is an estimate, and a job that retries goes back
    /// to 0.
    pub fn fraction(&self) -> f64 {
        let done = self.done.load(Ordering::Relaxed);
        let total = self.total.load(Ordering::Relaxed);
        (done as f64 / total.max(1) as f64).min(1.0)
    }

    pub fn start(&self, rows: u64) {
        self.done.store(0, Ordering::Relaxed);
        self.total.store(rows, Ordering::Relaxed);
    }

    pub fn advance(&self, rows: usize) {
        self.done.fetch_add(rows as u64, Ordering::Relaxed);
    }
}
