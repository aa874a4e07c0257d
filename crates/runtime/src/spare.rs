//! Threads that a job has finished with, kept for the next job. Starting them takes longer than a
//! small query.

use std::sync::Mutex;

/// The maximum number of spares that are kept.
const MOST: usize = 64;

/// A cache of idle threads. Each entry has the id of its process, as a fork has none of its
/// parent's threads.
pub struct Spares<T>(Mutex<Vec<(u32, T)>>);

impl<T> Spares<T> {
    pub const fn none() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// Takes the newest spare that `fits`. Never waits for the lock, since a fork may have copied
    /// it while it was held.
    pub fn take(&self, fits: impl Fn(&T) -> bool) -> Option<T> {
        let mut spares = self.0.try_lock().ok()?;
        let process = std::process::id();
        spares.extract_if(.., |entry| entry.0 != process).for_each(std::mem::forget);
        let index = spares.iter().rposition(|entry| fits(&entry.1))?;
        Some(spares.remove(index).1)
    }

    pub fn put(&self, spare: T) {
        if let Ok(mut spares) = self.0.try_lock() {
            let process = std::process::id();
            spares.extract_if(.., |entry| entry.0 != process).for_each(std::mem::forget);
            spares.push((process, spare));
            let extra = spares.len().saturating_sub(MOST);
            spares.drain(..extra);
        }
    }
}
