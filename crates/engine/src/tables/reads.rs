//! What a transaction has read, and whether another's commit has since changed it.
//!
//! A read is a snapshot and the filters of a scan. A row keeps its ordinal wherever maintenance
//! puts it, so the read still holds if no row with a later ordinal passes the filters, and as many
//! of the earlier ones do. Only segments that are in one snapshot and not in the other need be
//! scanned.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use datafusion_common::tree_node::TreeNode;
use datafusion_expr::expr_rewriter::unnormalize_col;
use datafusion_expr::{Expr, lit};
use thence_error::{ErrorKind, Result, lock};
use thence_functions::{MapDataFusionError, is_volatile};
use thence_plan::snapshot::Snapshot;
use thence_store::{Manifest, Segment, Table, Tier};

use super::Maintenance;

/// Past this many scans of a table, a transaction is taken to have read all of it.
const MAX_READS: usize = 64;

/// One scan of a table by a transaction.
#[derive(Clone)]
pub(super) struct Read {
    /// The snapshot that was scanned, with committed rows only.
    pub snapshot: Snapshot,
    /// The catalog's sequence from before the snapshot was taken.
    pub sequence: u64,
    /// The scan's filters. With none, it has read every row.
    filters: Vec<Expr>,
    /// Whether a write has followed this read. A write can depend only on what was read before it.
    pub precedes_write: bool,
}

/// A transaction's reads, by the table's folder and oldest first.
pub(super) type Reads = BTreeMap<String, Vec<Read>>;

/// Adds the scans of one snapshot to a transaction's reads.
pub(super) struct Recorder {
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
        let covers = |read: &Read| {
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
        reads.push(Read { snapshot, sequence: self.sequence, filters, precedes_write: false });
    }
}

/// Returns the segments of one manifest that the other lacks. Pieces of the log have no ids, so all
/// of them are included.
fn only_in(manifest: &Manifest, other: &Manifest) -> Vec<Arc<Segment>> {
    let ids: foldhash::HashSet<u64> = other.segments.iter().map(|segment| segment.id).collect();
    let is_absent =
        |segment: &&Arc<Segment>| segment.logged.is_some() || !ids.contains(&segment.id);
    manifest.all().filter(is_absent).cloned().collect()
}

impl Read {
    /// Whether the only commits since have added rows, and had read no table themselves. They
    /// would have been the same had they come after the reader's own commit.
    pub fn can_precede(&self, latest: &Manifest) -> bool {
        let read = &self.snapshot.manifest;
        (read.overwrites, read.dependent_writes) == (latest.overwrites, latest.dependent_writes)
    }

    /// Fails unless the scan would read the same rows now. It then counts as a read of `latest`, so
    /// that the next check looks only at what has come since.
    pub fn check(&mut self, latest: &Manifest, maintenance: &Maintenance) -> Result<()> {
        let read = &self.snapshot.manifest;
        if read.definition.columns != latest.definition.columns {
            return Err(Table::conflict(latest, "has changed the columns that this one read"));
        } else if (read.next_ordinal(), read.overwrites)
            == (latest.next_ordinal(), latest.overwrites)
        {
            return Ok(());
        }
        let is_same = match self.is_same_in(latest, maintenance) {
            Err(error) if matches!(error.kind, ErrorKind::Query | ErrorKind::Type) => false,
            is_same => is_same?,
        };
        if !is_same {
            return Err(Table::conflict(latest, "has changed the rows that this one read"));
        }
        self.snapshot.manifest = Arc::new(latest.clone());
        Ok(())
    }

    fn is_same_in(&self, latest: &Manifest, maintenance: &Maintenance) -> Result<bool> {
        let Snapshot { manifest: read, shape, .. } = &self.snapshot;
        let Some(filter) = self.filters.iter().cloned().reduce(Expr::and) else { return Ok(false) };
        let added = only_in(latest, read);
        // A move may have folded a new row into an old one.
        let settings = &shape.layout.settings;
        let merges =
            settings.rollup.is_some() || settings.time.is_some_and(|time| time.round.is_some());
        if merges && added.iter().any(|segment| segment.tier == Tier::Offline) {
            return Ok(false);
        }
        let count = |segments: &[Arc<Segment>], condition: Expr| {
            maintenance.count(self.snapshot.rows(segments, false)?.filter(condition).map_df_err()?)
        };
        let first_new = read.next_ordinal();
        let is_new = shape.column(shape.layout.ordinal()).gt_eq(lit(first_new as i64));
        let mut newer = added.clone();
        newer.retain(|segment| segment.ordinals().end > first_new);
        Ok(count(&newer, filter.clone().and(is_new))? == 0
            && (read.overwrites == latest.overwrites
                || count(&added, filter.clone())? == count(&only_in(read, latest), filter)?))
    }
}
