//! What a job runs on: the ordered worker pool, memory, spill files, cancellation and progress.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod buckets;
pub mod cancellation;
pub mod logging;
mod memory;
mod pool;
mod progress;
pub mod quantities;
mod resources;
mod retry;
mod spare;

pub use buckets::{BucketSlice, Buckets, Scattered, SpillBudget, batch_bytes, batch_of, record};
pub use memory::{CacheSlot, MemoryPool, Reservation, resident_bytes};
pub use pool::{Pool, Task, Tasks, Workers, ready, then};
pub use progress::{PairsTried, Progress};
pub use resources::Resources;
pub use retry::{RetryLog, retry};
pub use spare::Spares;

/// The stack size of a thread that runs queries. A query's tree is walked by recursion, in frames
/// that are far larger when not optimized. Only the pages that are used take any memory.
pub const STACK_BYTES: usize = if cfg!(debug_assertions) { 1 << 30 } else { 256 << 20 };
