//! The dialect by example, and tables against models. `THENCE_CASES` runs more random cases.

mod client;
mod disk;
mod indexes;
mod model;
mod simulation;
mod slt;
