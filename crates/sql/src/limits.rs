//! The largest queries that are run. Each is far above real use, and is refused as soon as it is met.

/// Tokens in one statement.
pub const TOKENS: usize = 1_000_000;

/// Parentheses, subqueries, views and macros inside one another.
pub const NESTING: usize = 100;

/// Operators inside one another, as in `a + b + c + …`.
pub const EXPRESSION_DEPTH: usize = 1_000;

/// Terms that macros and aliases may add to one expression.
pub const EXPANSION: usize = 200_000;

/// Relations in one statement, counting a view or a `WITH` query each time it is used.
pub const RELATIONS: usize = 2_000;

/// Rounds of one `WITH RECURSIVE`.
pub const ROUNDS: usize = 100_000;

/// Steps in one call of a script.
pub const SCRIPT_STEPS: u64 = 1_000_000;

/// Bytes in a script's string, and items in its array or map.
pub const SCRIPT_VALUE: usize = 1 << 20;

/// Rows that `--rejects` sets aside.
pub const REJECTS: usize = 1_000_000;
