//! The kinds of maintenance task, and the record that a run of one leaves in the manifest.

use serde::{Deserialize, Serialize};

/// The kind of a maintenance task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskKind {
    /// Writes the log's rows to a file of the consuming segment.
    Spill,
    Seal,
    Compact,
    Move,
    Reload,
    Retention,
    Backfill,
    Cleanup,
}

impl TaskKind {
    pub fn name(self) -> &'static str {
        ["spill", "seal", "compact", "move", "reload", "retention", "backfill", "cleanup"]
            [self as usize]
    }
}

/// The record of one run of a maintenance task.
#[derive(Clone, Serialize, Deserialize)]
pub struct TaskRecord {
    pub kind: TaskKind,
    pub started: i64,
    pub finished: i64,
    pub rows_in: u64,
    pub rows_out: u64,
    /// The rows dropped by `keep`, retention or a backfill.
    pub rows_dropped: u64,
    /// The range of times that the task covered.
    pub period: Option<(i64, i64)>,
    pub error: Option<String>,
}
