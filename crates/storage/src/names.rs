//! Names for new files, which are unique and say when they were made.

use std::sync::Arc;
use std::time::SystemTime;

/// Returns a number that no other call, in any process, is likely to give.
pub fn random_id() -> u64 {
    getrandom::u64().expect("the system has a source of randomness")
}

/// Gives the current time, in milliseconds from 1970.
pub type Clock = Arc<dyn Fn() -> i64 + Send + Sync>;

pub fn system_clock() -> Clock {
    Arc::new(|| SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64))
}

/// A name that no other file has, and that says when it was made.
pub fn stamped(now: i64) -> String {
    format!("{:012x}-{:016x}", now.max(0), random_id())
}

/// The inverse of [`stamped`], for a name that ends in one, or in one and an extension.
pub fn stamp_of(name: &str) -> Option<i64> {
    let mut parts = name.rsplit('/').next()?.split('.').next()?.rsplit('-');
    let stamp = parts.next().filter(|suffix| suffix.len() == 16).and(parts.next())?;
    i64::from_str_radix(stamp, 16).ok().filter(|_| stamp.len() == 12)
}
