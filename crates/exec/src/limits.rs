//! Limits on a running query. Each is far above real use, and a query is refused as soon as it
//! passes one.

/// Rounds of one `WITH RECURSIVE`.
pub const ROUNDS: usize = 100_000;

/// Rejected rows that `--rejects` keeps.
pub const REJECTS: usize = 1_000_000;
