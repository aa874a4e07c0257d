//! What a job reports of its progress.

/// A job's row counts, summed over all its runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct StreamReport {
    pub read: u64,
    pub written: u64,
    pub late: u64,
    pub rejected: u64,
    /// True if the input has ended, and false if the job was stopped first.
    pub has_ended: bool,
}
