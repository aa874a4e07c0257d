//! The one driver that starts work again, for the reasons in [`Retry`].

use std::sync::Mutex;

use thence_error::{Result, Retry, lock};

/// Runs `attempt` until it ends in anything but an error that asks for one of the `handled`
/// retries. `attempt` gets the reasons for which the earlier attempts failed, oldest first.
///
/// Once a reason has reached its [limit](Retry::limit), its error is final, and no outer driver
/// retries it. An error with any other reason is left for an outer driver.
pub fn retry<T>(handled: &[Retry], mut attempt: impl FnMut(&[Retry]) -> Result<T>) -> Result<T> {
    let mut earlier = Vec::new();
    loop {
        let mut error = match attempt(&earlier) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let Some(reason) = error.retry.filter(|reason| handled.contains(reason)) else {
            return Err(error);
        };
        if earlier.iter().filter(|other| **other == reason).count() >= reason.limit() {
            error.retry = None;
            return Err(error);
        }
        tracing::debug!("starting again: {reason}");
        earlier.push(reason);
    }
}

/// The retries of one statement, which `EXPLAIN ANALYZE` shows.
#[derive(Default)]
pub struct RetryLog(Mutex<Vec<Retry>>);

impl RetryLog {
    /// Calls [`retry`], and records the reason for each new attempt before it begins.
    pub fn retry<T>(
        &self,
        handled: &[Retry],
        mut attempt: impl FnMut(&[Retry]) -> Result<T>,
    ) -> Result<T> {
        retry(handled, |earlier| {
            lock(&self.0).extend(earlier.last());
            attempt(earlier)
        })
    }

    pub fn reasons(&self) -> Vec<Retry> {
        lock(&self.0).clone()
    }
}

#[cfg(test)]
mod tests {
    use thence_error::{Error, ErrorKind};

    use super::*;

    #[test]
    fn each_attempt_learns_why_the_earlier_ones_failed() {
        let log = RetryLog::default();
        let reasons = [Retry::MergeFailed, Retry::NarrowTicks, Retry::MergeFailed];
        let attempt = |earlier: &[Retry]| match reasons.get(earlier.len()) {
            Some(&reason) => Err(reason.into()),
            None => Ok(earlier.to_vec()),
        };
        assert_eq!(log.retry(&reasons, attempt).unwrap(), reasons);
        assert_eq!(log.reasons(), reasons);
    }

    #[test]
    fn nested_drivers_do_not_multiply_a_limit() {
        let mut attempts = 0;
        let mut lose = |_: &[Retry]| {
            attempts += 1;
            Err::<(), _>(Error::new(ErrorKind::Io, "no route").retryable(Retry::LostJob))
        };
        let error = retry(&[Retry::LostJob], |_| retry(&[Retry::LostJob], &mut lose)).unwrap_err();
        assert_eq!((attempts, error.kind, error.retry), (4, ErrorKind::Io, None));
    }

    #[test]
    fn a_reason_that_is_not_handled_passes_through() {
        let error = retry::<()>(&[Retry::LostJob], |_| Err(Retry::TornRead.into())).unwrap_err();
        assert_eq!(error.retry, Some(Retry::TornRead));
    }
}
