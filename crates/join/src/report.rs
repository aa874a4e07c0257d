//! What a join found: the figures that tell a user whether to trust its result.

use thence_error::Message;
use thence_files::output::Preview;

use crate::{Counts, SideColumn, Strategy};

#[derive(Debug)]
pub struct Report {
    pub counts: Counts,
    /// Guesses and readings that the user should know of.
    pub notices: Vec<Message>,
    pub strategy: Strategy,
    /// Bytes that did not fit in memory.
    pub spilled: u64,
    pub preview: Option<Preview>,
    /// The columns of the joined rows.
    pub columns: Vec<SideColumn>,
}
