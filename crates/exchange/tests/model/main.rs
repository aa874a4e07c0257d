//! Rows that go through shuffles, compared with what one machine would give.

mod network;
mod order;
mod packing;
mod retries;

/// Returns the seeds of a test's random cases. `THENCE_CASES` sets how many there are.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("THENCE_CASES").map_or(100, |cases| cases.parse().unwrap())
}
