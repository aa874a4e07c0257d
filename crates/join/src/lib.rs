//! The file-to-file as-of join: plans it, picks a strategy, and reports.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod indexed;
mod job;
mod options;
mod plan;
mod report;
mod strategy;

pub use job::join;
pub use options::{Epoch, Input, JoinOptions, KeyPair};
pub use report::{Counts, Lacking, Progress, Report, SideCounts};
pub use strategy::Strategy;
