//! The clauses that several kinds of `CREATE` statement share.

use sqlparser::ast::{Expr, Ident};

/// The names and values in `WITH (…)`.
pub type WithOptions = Vec<(Ident, Expr)>;

/// What a `CREATE` statement does if its name is taken.
#[derive(Clone, Copy, PartialEq)]
pub enum IfTaken {
    Fail,
    /// `OR REPLACE`.
    Replace,
    /// `IF NOT EXISTS`.
    Keep,
}
