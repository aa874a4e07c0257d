//! Simulated storage and processes, for the tests of other crates.

mod disk;
mod turns;

pub use disk::{Disk, Event, Fault};
pub use turns::Turns;
