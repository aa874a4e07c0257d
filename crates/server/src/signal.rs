//! A request to stop, which the engine can test and a task can wait for.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio_util::sync::CancellationToken;

/// A cancellation token, paired with the plain flag that the engine's loops read.
#[derive(Clone, Default)]
pub struct StopSignal {
    flag: Arc<AtomicBool>,
    token: CancellationToken,
}

impl StopSignal {
    pub fn set(&self) {
        self.flag.store(true, Ordering::Relaxed);
        self.token.cancel();
    }

    pub fn is_set(&self) -> bool {
        self.flag.load(Ordering::Relaxed)
    }

    /// Completes once the signal is set.
    pub async fn wait(&self) {
        self.token.cancelled().await
    }

    /// Returns the flag, for the engine to read.
    pub fn flag(&self) -> Arc<AtomicBool> {
        self.flag.clone()
    }
}
