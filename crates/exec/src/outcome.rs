//! The result of a statement.

use thence_error::Message;
use thence_files::output::Preview;

/// What a statement has to show, beyond the rows that it wrote.
#[derive(Default)]
pub struct Outcome {
    /// How many rows it wrote, if it ran a query.
    pub rows: Option<u64>,
    pub preview: Option<Preview>,
    /// A plan, from `EXPLAIN`.
    pub text: Option<String>,
    pub notices: Vec<Message>,
}

impl Outcome {
    /// Appends notices that name no setting.
    pub fn add_notices(&mut self, notices: impl IntoIterator<Item = String>) {
        self.notices.extend(notices.into_iter().map(Message::from));
    }
}
