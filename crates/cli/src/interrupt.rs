//! Ctrl-C, and the signals that ask a process to end.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The flag that a signal sets instead of ending the process. If the flag is already set, or there
/// is none, the process exits.
static CANCELS: Mutex<Option<Arc<AtomicBool>>> = Mutex::new(None);

fn flag() -> MutexGuard<'static, Option<Arc<AtomicBool>>> {
    CANCELS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Installs the signal handler, which abandons cluster jobs and unfinished outputs before it exits.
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

/// Runs `work`, during which the first signal only sets `cancelled`.
pub fn cancels<T>(cancelled: Arc<AtomicBool>, work: impl FnOnce() -> T) -> T {
    *flag() = Some(cancelled);
    let result = work();
    *flag() = None;
    result
}
