//! The indexes of one segment: how each is built, stored and probed.
//!
//! All of them see a column as [`Value`]s, and a condition as [`Set`]s of those. A stored index is
//! a *body*, read a piece at a time, and a *tail* that says where the pieces are.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod bloom;
mod coder;
mod gaps;
mod keyed_rows;
mod measure;
mod postings;
mod set;
mod star;
mod value;
mod wire;

pub use bloom::{Bloom, BloomBuilder};
pub use coder::{Coded, Coder};
pub use keyed_rows::{KeyedRows, KeyedRowsBuilder, StoredRow, column_of, key_hash, key_hashes};
pub use measure::{Fold, Measure};
pub use postings::Postings;
pub use roaring::RoaringBitmap;
pub use set::{Bounds, Set, Test};
pub use star::{Records, StarTree};
pub use value::{Cells, Value};
pub use wire::{Built, IndexBody};

/// The number of rows in a page of a segment, which is the smallest unit that can be decoded alone.
pub const PAGE_ROWS: usize = 1 << 14;
