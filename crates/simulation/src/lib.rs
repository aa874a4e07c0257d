//! Simulated storage and processes, and seeds, for the tests of other crates.

mod disk;
mod seeds;
mod turns;

pub use disk::{Disk, DiskEvent, DiskFault};
pub use seeds::seeds;
pub use turns::Turns;
