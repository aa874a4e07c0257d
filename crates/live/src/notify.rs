//! The callback through which a job shows its notices.

use std::sync::Arc;

use thence_error::Message;

/// Tells the user something at once, from any thread.
pub type Notify = Arc<dyn Fn(Message) + Send + Sync>;
