//! Threads that a job has finished with, kept for the next. Starting them takes longer than a small query.

use std::sync::Mutex;

/// No more than this many wait.
const MOST: usize = 64;

/// Each with the process that it belongs to, as a fork has none of its parent's threads.
pub struct Spares<T>(Mutex<Vec<(u32, T)>>);

impl<T> Spares<T> {
    pub const fn none() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// It never waits, since a fork may have copied the lock while it was held.
    pub fn take(&self, fits: impl Fn(&T) -> bool) -> Option<T> {
        let mut all = self.0.try_lock().ok()?;
        let process = std::process::id();
        all.extract_if(.., |own| own.0 != process).for_each(std::mem::forget);
        let place = all.iter().rposition(|own| fits(&own.1))?;
        Some(all.remove(place).1)
    }

    pub fn put(&self, spare: T) {
        if let Ok(mut all) = self.0.try_lock() {
            let process = std::process::id();
            all.extract_if(.., |own| own.0 != process).for_each(std::mem::forget);
            all.push((process, spare));
            let extra = all.len().saturating_sub(MOST);
            all.drain(..extra);
        }
    }
}
