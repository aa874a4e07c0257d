//! The result of a statement.

use thence_files::output::Preview;

/// What a statement has to show, beyond the rows that it wrote.
#[derive(Default)]
pub struct Outcome {
    /// How many rows it wrote, if it ran a query.
    pub rows: Option<u64>,
    pub preview: Option<Preview>,
    /// A plan, from `EXPLAIN`.
    pub text: Option<String>,
    pub notices: Vec<String>,
}
