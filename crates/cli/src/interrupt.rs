//! Ctrl-C, and the signals that ask a process to end.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use thence_error::lock;
use tokio_util::sync::CancellationToken;

/// What a signal cancels instead of ending the process.
enum SignalTarget {
    Flag(Arc<AtomicBool>),
    #[cfg_attr(not(any(feature = "cluster", feature = "server")), allow(dead_code))]
    Token(CancellationToken),
}

impl SignalTarget {
    /// Cancels the work, and returns whether it was cancelled already.
    fn cancel(&self) -> bool {
        match self {
            Self::Flag(flag) => flag.swap(true, Ordering::Relaxed),
            Self::Token(token) => {
                let was_cancelled = token.is_cancelled();
                token.cancel();
                was_cancelled
            }
        }
    }
}

/// The work that the next signal cancels. If it is already cancelled, or there is none, the process
/// exits.
static CURRENT: Mutex<Option<SignalTarget>> = Mutex::new(None);

/// Installs the signal handler, which abandons cluster jobs and unfinished outputs before it exits.
pub fn listen() {
    // Without a handler the signal still ends the process, so a failure here changes little.
    _ = ctrlc::set_handler(|| {
        if lock(&CURRENT).as_ref().is_none_or(SignalTarget::cancel) {
            #[cfg(feature = "cluster")]
            thence_cluster::Client::abandon_jobs();
            thence_files::output::abandon_outputs();
            std::process::exit(130);
        }
    });
}

/// Runs `work`, during which the first signal only sets `cancelled`.
pub fn cancels<T>(cancelled: Arc<AtomicBool>, work: impl FnOnce() -> T) -> T {
    during(SignalTarget::Flag(cancelled), work)
}

/// Runs a service, with a token that the first signal cancels.
#[cfg(any(feature = "cluster", feature = "server"))]
pub fn stops<T>(service: impl FnOnce(&CancellationToken) -> T) -> T {
    let stop = CancellationToken::new();
    during(SignalTarget::Token(stop.clone()), || service(&stop))
}

fn during<T>(cancellable: SignalTarget, work: impl FnOnce() -> T) -> T {
    *lock(&CURRENT) = Some(cancellable);
    let result = work();
    *lock(&CURRENT) = None;
    result
}
