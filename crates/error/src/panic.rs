//! Turning a panic into an error, so that one failed task does not end the process.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Error, ErrorKind, Result};

thread_local! {
    /// The source location of this thread's latest panic, which the panic's payload lacks.
    static PLACE: Cell<Option<String>> = const { Cell::new(None) };
}

/// Makes [`guard`] say where a panic happened. A panic then prints nothing by itself, unless
/// `RUST_BACKTRACE` asks for a trace, since it comes back as an error that is reported once.
pub fn record_panic_places() {
    let print = std::panic::take_hook();
    let wants_trace = std::env::var_os("RUST_BACKTRACE").is_some_and(|level| level != "0");
    std::panic::set_hook(Box::new(move |panic| {
        let place = panic.location().map(ToString::to_string);
        tracing::debug!(place, "panic: {}", panic.payload_as_str().unwrap_or_default());
        PLACE.set(place);
        if wants_trace {
            print(panic);
        }
    }));
}

/// Runs `work`, and turns a panic into its message.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic").to_owned()
    })
}

/// Runs `work`, and turns a panic into an internal error.
pub fn guard<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(work).unwrap_or_else(|text| {
        let place = PLACE.take().map(|place| format!(" (at {place})")).unwrap_or_default();
        // Many of Arrow's builders report this limit by a panic, which has nothing but its words.
        if text.contains("offset overflow") {
            return Err(Error::column_too_large());
        }
        Err(Error::new(ErrorKind::Internal, text + &place))
    })
}

/// Locks a mutex and ignores poisoning. A panic in a worker is reported as an error, so nothing
/// goes on to use what it left half done.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_reports_its_place() {
        record_panic_places();
        let line = line!() + 1;
        let error = guard::<()>(|| panic!("no such row")).unwrap_err();
        assert_eq!(error.kind, ErrorKind::Internal);
        assert!(error.message.starts_with(&format!("no such row (at {}:{line}:", file!())));
    }
}
