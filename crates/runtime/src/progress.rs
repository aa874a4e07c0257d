//! The progress of a job.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use thence_error::lock;

/// How far a job has come, for another thread to watch.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
    /// Each join that tries pairs which its query does not keep: why it does, and how far it has come.
    joins: Mutex<Vec<(String, PairsTried)>>,
}

/// Some of the work of a join that goes through pairs of rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct PairsTried {
    pub rows: u64,
    pub pairs: u64,
    /// The part of all the join's work that this is.
    pub share: f64,
}

/// A join with this many pairs in all, and this many for each left row, is what takes a job's time.
const MANY_PAIRS: u64 = 1_000_000;
const MANY_PAIRS_PER_ROW: u64 = 50;

impl Progress {
    /// The fraction done, from 0 to 1. The total is an estimate, and a job that retries goes back
    /// to 0.
    pub fn fraction(&self) -> f64 {
        if let Some((_, tried)) = self.slow_join() {
            return tried.share.min(1.0);
        }
        let done = self.done.load(Ordering::Relaxed);
        let total = self.total.load(Ordering::Relaxed);
        (done as f64 / total.max(1) as f64).min(1.0)
    }

    pub fn start(&self, rows: u64) {
        self.done.store(0, Ordering::Relaxed);
        self.total.store(rows, Ordering::Relaxed);
        lock(&self.joins).clear();
    }

    /// Records more work of the join that goes through pairs for this `reason`.
    pub fn advance_pairs(&self, reason: &str, more: PairsTried) {
        let mut joins = lock(&self.joins);
        match joins.iter_mut().find(|(other, _)| other == reason) {
            Some((_, tried)) => {
                tried.rows += more.rows;
                tried.pairs += more.pairs;
                tried.share += more.share;
            }
            None => joins.push((reason.to_owned(), more)),
        }
    }

    fn slow_join(&self) -> Option<(String, PairsTried)> {
        let joins = lock(&self.joins);
        let most = joins.iter().max_by_key(|(_, tried)| tried.pairs);
        most.filter(|(_, tried)| tried.pairs >= MANY_PAIRS.max(MANY_PAIRS_PER_ROW * tried.rows))
            .cloned()
    }

    /// Says why the job is slow and how far it has come, if a join's pairs are the cause.
    pub fn why_slow(&self) -> Option<String> {
        let (reason, tried) = self.slow_join()?;
        let millions = tried.pairs / 1_000_000;
        Some(format!(
            "this query {reason}: {millions} million pairs so far, about {:.1}% of them",
            100.0 * tried.share.min(1.0)
        ))
    }

    pub fn advance(&self, rows: usize) {
        self.done.fetch_add(rows as u64, Ordering::Relaxed);
    }
}
