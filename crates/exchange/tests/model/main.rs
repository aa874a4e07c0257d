//! Rows that go through shuffles, compared with what one machine would give.

mod network;
mod order;
mod packing;
mod retries;

/// Returns the seeds of a test's random cases.
fn seeds() -> std::ops::Range<u64> {
    thence_simulation::seeds(100)
}
