//! Finds the right rows that are *in range* of each left row, without trying every pair.
//!
//! A right row is in range if it has the left row's key and meets every [`Bound`]. A trailing
//! window, a snapshot's lifetimes and an overlap of spells are each a few bounds:
//!
//! ```text
//! known at l.ts, paid in the last week     arrived <= l.ts     paid > l.ts - 7 days
//! the version that was current at l.ts     since <= l.ts       until > l.ts
//! spells that overlap                      since < l.until     until > l.since
//! ```
//!
//! | to find | use | its cost |
//! |---|---|---|
//! | sums, counts and extremes | a [`Cover`] | O(n log n), and a factor of log n for each further bound that moves on its own |
//! | the same, of distinct values | [`RangeSearch::cover_distinct`] | the same |
//! | the k-th value | [`RangeSearch::select`] | a factor of log n more |
//! | the rows themselves | a [`RangeIndex`] | O(log n) for each row that is found |

mod bound;
mod cover;
mod distinct;
mod index;
mod search;
mod select;
mod sorted;
#[cfg(test)]
mod tests;

pub use bound::Bound;
pub use cover::{Cover, NO_RANK};
pub use index::{Lookup, RangeIndex, Wanted};
pub use search::RangeSearch;
pub use select::Selection;
