//! Users' files in and out as ordered parts, with the worker pool and the spill space between.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod buckets;
pub mod cancellation;
mod error;
mod error_code;
pub mod input;
pub mod limits;
pub mod nested;
pub mod object;
mod object_file;
pub mod output;
mod pool;
mod resources;
mod sandbox;
mod shared_file;
mod spans;
mod spare;
mod stamp;
pub mod text;
mod uuid;

pub use buckets::{BucketSlice, Buckets, Scattered, SpillBudget, batch_bytes, batch_of, record};
pub use error::{Error, ErrorKind, Excerpt, Fault, Place, Position, Result, catch_panic, guard};
pub use error_code::ErrorCode;
pub use pool::{Pool, Task, Tasks, Workers, lock, ready, then};
pub use resources::Resources;
pub use sandbox::Sandbox;
pub use shared_file::spill_error;
pub use spare::Spares;

/// A number that no other call, in any process, is likely to give.
pub fn unique() -> u64 {
    std::hash::BuildHasher::hash_one(
        &std::hash::RandomState::new(),
        (std::process::id(), std::time::SystemTime::now()),
    )
}
