//! The seeds of a test's random cases.

use std::ops::Range;

/// Returns `usual` seeds from 0. `THENCE_CASES` sets another count, and `THENCE_SEED` another start.
pub fn seeds(usual: u64) -> Range<u64> {
    let number =
        |name: &str| Some(std::env::var(name).ok()?.parse::<u64>().expect("it is a number"));
    let first = number("THENCE_SEED").unwrap_or(0);
    first..first + number("THENCE_CASES").unwrap_or(usual)
}
