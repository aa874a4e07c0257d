//! Limits on the size of a statement. Each is far above real use, and a query is refused as soon as it
//! passes one.

use thence_error::{Error, ErrorKind};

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

/// Columns in a table.
pub const COLUMNS: usize = 4_096;

pub fn too_deep() -> Error {
    Error::new(ErrorKind::Limit, format!("the query is nested more than {NESTING} levels deep"))
        .help("name some of its steps with WITH")
}

pub fn too_many_operators() -> Error {
    let message = format!("an expression is more than {EXPRESSION_DEPTH} operators deep");
    Error::new(ErrorKind::Limit, message).help("use IN (…), or compute it in steps")
}

pub fn too_many_relations() -> Error {
    Error::new(ErrorKind::Limit, format!("the query reads more than {RELATIONS} relations"))
        .help("read many files with a glob, and COPY a step that is used often to a file")
}

/// The windows of a `hop` that one row is in.
pub const OVERLAP: u32 = 100_000;

/// The times that a percentile watermark looks back over.
pub const PERCENTILE_EVENTS: u64 = 10_000_000;
