//! Ctrl-C, and the signals that ask a process to end.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// What a signal sets in place of ending the process, unless it is set already.
static CANCELS: Mutex<Option<Arc<AtomicBool>>> = Mutex::new(None);

fn flag() -> MutexGuard<'static, Option<Arc<AtomicBool>>> {
    CANCELS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn listen() {
    // Without a handler the signal still ends the process, so a failure here changes little.
    _ = ctrlc::set_handler(|| {
        if flag().as_ref().is_none_or(|cancelled| cancelled.swap(true, Ordering::Relaxed)) {
            thence_cluster::Client::abandon_jobs();
            thence_files::output::abandon_outputs();
            std::process::exit(130);
        }
    });
}

/// During `work`, the first signal only sets `cancelled`.
pub fn cancels<T>(cancelled: Arc<AtomicBool>, work: impl FnOnce() -> T) -> T {
    *flag() = Some(cancelled);
    let result = work();
    *flag() = None;
    result
}
