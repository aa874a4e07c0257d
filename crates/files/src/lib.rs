//! Users' files in and out, as ordered parts.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod errors;
pub mod input;
pub mod limits;
pub mod nested;
pub mod output;
mod spans;
pub mod text;
mod uuid;

pub use errors::Fault;
