//! Stopping in the middle of a task.
//!
//! The pool checks a job's cancellation flag between tasks. Code that can run long within one, such
//! as a script or a window's frames, is often called through DataFusion, which passes nothing of
//! ours along. So each thread knows the flag of the job that it is working for.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use thence_error::{Error, ErrorKind, Result};

thread_local! {
    static FLAG: RefCell<Option<Arc<AtomicBool>>> = const { RefCell::new(None) };
}

/// A guard that makes [`check_cancelled`] on this thread read a given flag, until it is dropped.
pub struct Watch {
    outer: Option<Arc<AtomicBool>>,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl Watch {
    pub fn new(flag: &Arc<AtomicBool>) -> Self {
        Self { outer: FLAG.replace(Some(flag.clone())), stays_on_its_thread: PhantomData }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        FLAG.set(self.outer.take());
    }
}

/// The error of a job that the user has stopped.
pub fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "cancelled")
}

/// Fails if the job that this thread works for has been cancelled. It is cheap enough for each row.
#[inline]
pub fn check_cancelled() -> Result<()> {
    let is_set =
        FLAG.with_borrow(|flag| flag.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed)));
    if is_set { Err(cancelled()) } else { Ok(()) }
}
