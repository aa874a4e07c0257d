//! What a transaction has read: for each scan, a snapshot and the scan's filters.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use datafusion_common::tree_node::TreeNode;
use datafusion_expr::Expr;
use datafusion_expr::expr_rewriter::unnormalize_col;
use thence_error::lock;
use thence_functions::is_volatile;
use thence_plan::snapshot::Snapshot;

/// Past this many scans of a table, a transaction is taken to have read all of it.
const MAX_READS: usize = 64;

/// One scan of a table by a transaction.
#[derive(Clone)]
pub(crate) struct TableRead {
    /// The snapshot that was scanned, with committed rows only.
    pub snapshot: Snapshot,
    /// The catalog's sequence from before the snapshot was taken.
    pub sequence: u64,
    /// The scan's filters. With none, it has read every row.
    pub filters: Vec<Expr>,
    /// Whether a write has followed this read. A write can depend only on what was read before it.
    pub precedes_write: bool,
}

/// A transaction's reads, by the table's folder and oldest first.
pub(crate) type Reads = BTreeMap<String, Vec<TableRead>>;

/// Adds the scans of one snapshot to a transaction's reads.
pub(crate) struct Recorder {
    pub reads: Arc<Mutex<Reads>>,
    pub snapshot: Snapshot,
    pub sequence: u64,
    /// The names of functions that only the running statement can call.
    pub foreign: Vec<String>,
}

impl thence_plan::snapshot::ScanRecorder for Recorder {
    fn note(&self, filters: &[Expr]) {
        let varies = |term: &Expr| {
            let Expr::ScalarFunction(call) = term else { return Ok(false) };
            Ok(is_volatile(&call.func) || self.foreign.iter().any(|name| name == call.name()))
        };
        let repeatable = filters.iter().filter(|filter| !filter.exists(varies).unwrap_or(true));
        let filters: Vec<Expr> = repeatable.cloned().map(unnormalize_col).collect();

        let mut by_table = lock(&self.reads);
        let reads = by_table.entry(self.snapshot.table.folder.clone()).or_default();
        let covers = |read: &TableRead| {
            read.filters.is_empty()
                || (read.filters == filters
                    && Arc::ptr_eq(&read.snapshot.manifest, &self.snapshot.manifest))
        };
        if reads.iter().any(covers) {
            return;
        } else if reads.len() >= MAX_READS {
            reads.truncate(1);
            return reads[0].filters.clear();
        }
        let snapshot = self.snapshot.clone();
        reads.push(TableRead { snapshot, sequence: self.sequence, filters, precedes_write: false });
    }
}
