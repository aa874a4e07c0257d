//! A table as one statement sees it.

mod times;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion_common::tree_node::TreeNode;
use datafusion_expr::{
    Expr, LogicalPlanBuilder, TableProviderFilterPushDown, TableScan, TableSource,
};
use thence_error::Result;
use thence_files::input::Share;
use thence_functions::MapDataFusionError;
use thence_storage::Lease;
use thence_store::{Layout, Manifest, Segment, Table};

use crate::shape::Shape;

/// What a transaction is told of each scan of a snapshot.
pub trait ScanRecorder: Send + Sync {
    /// Records that the rows that pass `filters` have been read.
    fn note(&self, filters: &[Expr]);
}

/// A table at one manifest, with its bound definition. It is the source of a scan in a plan.
#[derive(Clone)]
pub struct Snapshot {
    pub table: Arc<Table>,
    pub manifest: Arc<Manifest>,
    pub shape: Arc<Shape>,
    /// If it is set, the only segments to scan. The scan then has a last column of
    /// ordinals.
    only: Option<Arc<[Arc<Segment>]>>,
    /// Whether rows come in order of their ordinals, and not as they are stored.
    pub is_ordered: bool,
    pub uses_indexes: bool,
    /// Whether a stream goes on to read the rows that are committed later.
    pub is_followed: bool,
    pub(crate) takes_filters: bool,
    /// Keeps the files of a table that a query scans, even if it is dropped.
    _lease: Option<Arc<Lease>>,
    /// Records each scan, if the statement is in a transaction.
    pub recorder: Option<Arc<dyn ScanRecorder>>,
}

impl Snapshot {
    /// Whether scans of the two give the same rows in the same order.
    pub(crate) fn has_same_rows(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.manifest, &other.manifest)
            && [self, other].iter().all(|snapshot| snapshot.only.is_none() && snapshot.is_ordered)
    }

    /// Makes a snapshot whose scans take filters, and use no index.
    pub fn new(table: Arc<Table>, manifest: Arc<Manifest>, shape: Arc<Shape>) -> Self {
        Self {
            table,
            manifest,
            shape,
            only: None,
            is_ordered: true,
            uses_indexes: false,
            is_followed: false,
            takes_filters: true,
            _lease: None,
            recorder: None,
        }
    }

    /// Takes a lease on the table, so that a plan can scan the snapshot.
    pub fn leased(self) -> Result<Self> {
        Ok(Self { _lease: Some(self.table.lease()?), ..self })
    }

    /// Tells any transaction that it has read the rows that pass these filters.
    pub fn note_scan(&self, filters: &[Expr]) {
        self.recorder.iter().for_each(|recorder| recorder.note(filters));
    }

    /// Returns a snapshot of another manifest, with the same columns.
    pub fn with(&self, manifest: Arc<Manifest>) -> Self {
        Self { manifest, ..self.clone() }
    }

    pub fn of(scan: &TableScan) -> Option<&Self> {
        (scan.source.as_ref() as &dyn std::any::Any).downcast_ref()
    }

    pub fn layout(&self) -> &Layout {
        &self.shape.layout
    }

    /// Returns the segments to scan, in order of their first ordinals.
    pub fn segments(&self) -> Vec<Arc<Segment>> {
        let mut segments: Vec<_> = self
            .only
            .as_ref()
            .map_or_else(|| self.manifest.all().cloned().collect(), |only| only.to_vec());
        segments.sort_by_key(|segment| segment.ordinals().start);
        segments
    }

    /// Returns one share of the snapshot, as a contiguous run of rows. It is cut only where no
    /// segment's ordinals span the cut.
    pub fn share(&self, share: Share) -> Self {
        let segments = self.segments();
        let mut ids = foldhash::HashSet::default();
        let wanted = share.of(segments.iter().map(|segment| segment.rows).sum());
        let mut before = 0;
        let mut start = 0;
        let mut end = 0;
        for segment in &segments {
            start = if segment.ordinals().start >= end { before } else { start };
            before += segment.rows;
            end = end.max(segment.ordinals().end);
            ids.extend(wanted.contains(&start).then_some(Arc::as_ptr(segment)));
        }
        let mut manifest = Manifest::clone(&self.manifest);
        [&mut manifest.segments, &mut manifest.log]
            .into_iter()
            .for_each(|list| list.retain(|segment| ids.contains(&Arc::as_ptr(segment))));
        Self { manifest: Arc::new(manifest), ..self.clone() }
    }

    /// Returns a scan of some segments' rows, with their ordinals, in the order that they are stored.
    pub fn rows(&self, segments: &[Arc<Segment>]) -> Result<LogicalPlanBuilder> {
        Self { is_ordered: false, ..self.clone() }.scan_of(segments)
    }

    /// As [`Self::rows`], in order of their ordinals.
    pub fn ordered_rows(&self, segments: &[Arc<Segment>]) -> Result<LogicalPlanBuilder> {
        Self { is_ordered: true, ..self.clone() }.scan_of(segments)
    }

    /// Returns the snapshot with a last column of ordinals.
    pub fn with_ordinals(&self) -> Self {
        Self { only: Some(self.segments().into()), ..self.clone() }
    }

    /// Returns the segments of a later `manifest` that have rows from the ordinal `first` on, with a
    /// last column of ordinals.
    pub fn since(&self, manifest: Arc<Manifest>, first: u64) -> Self {
        let new =
            manifest.all().filter(|segment| segment.ordinals().end > first).cloned().collect();
        Self { only: Some(new), ..self.with(manifest) }
    }

    fn scan_of(self, segments: &[Arc<Segment>]) -> Result<LogicalPlanBuilder> {
        let source =
            Self { only: Some(segments.into()), uses_indexes: false, takes_filters: true, ..self };
        LogicalPlanBuilder::scan("rows", Arc::new(source), None).map_df_err()
    }
}

impl TableSource for Snapshot {
    fn schema(&self) -> SchemaRef {
        self.shape.schemas[usize::from(self.only.is_some())].clone()
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> datafusion_common::Result<Vec<TableProviderFilterPushDown>> {
        let is_nested = |term: &Expr| {
            Ok(matches!(
                term,
                Expr::ScalarSubquery(_)
                    | Expr::InSubquery(_)
                    | Expr::Exists(_)
                    | Expr::OuterReferenceColumn(..)
            ))
        };
        let support = |filter: &&Expr| match self.takes_filters && !filter.exists(is_nested)? {
            true => Ok(TableProviderFilterPushDown::Exact),
            false => Ok(TableProviderFilterPushDown::Unsupported),
        };
        filters.iter().map(support).collect()
    }
}
