//! A table as one statement sees it.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion_common::tree_node::TreeNode;
use datafusion_expr::{
    Expr, LogicalPlanBuilder, TableProviderFilterPushDown, TableScan, TableSource,
};
use thence_files::Result;
use thence_files::input::Share;
use thence_store::{Layout, Lease, Manifest, Segment, Table};

use super::Shape;
use super::reads::Recorder;
use crate::bind::Environment;
use crate::error::MapDataFusionError;

#[derive(Clone)]
pub struct Snapshot {
    pub table: Arc<Table>,
    pub manifest: Arc<Manifest>,
    pub shape: Arc<Shape>,
    /// For a task: only these segments, with a last column of ordinals.
    only: Option<Arc<[Arc<Segment>]>>,
    /// Whether rows come in order of their ordinals, and not as they are stored.
    pub is_ordered: bool,
    pub uses_indexes: bool,
    takes_filters: bool,
    /// Keeps the files of a table that a query scans, even if it is dropped.
    _lease: Option<Arc<Lease>>,
    /// In a transaction, what is told of each scan.
    pub(super) recorder: Option<Arc<Recorder>>,
}

impl Snapshot {
    pub(super) fn new(
        table: Arc<Table>,
        manifest: Arc<Manifest>,
        shape: Arc<Shape>,
        uses_indexes: bool,
        takes_filters: bool,
    ) -> Self {
        Self {
            table,
            manifest,
            shape,
            only: None,
            is_ordered: true,
            uses_indexes,
            takes_filters,
            _lease: None,
            recorder: None,
        }
    }

    /// The latest rows that have been committed, with any definition that the statement's
    /// transaction has given the table.
    pub(super) fn for_writing(table: Arc<Table>, environment: &Environment) -> Result<Self> {
        let manifest = environment.catalog.manifest(&table)?;
        environment.stored()?.snapshot(table, manifest, environment)
    }

    /// The same, after the transaction's own writes.
    pub(crate) fn for_reading(table: Arc<Table>, environment: &Environment) -> Result<Self> {
        match environment.catalog.transaction() {
            Some(transaction) => transaction.snapshot(table, environment),
            None => Self::for_writing(table, environment),
        }
    }

    /// The same, to stand in a plan.
    pub(crate) fn scanned(self, environment: &Environment) -> Result<Self> {
        // Executors do not say what they have read.
        if environment.engine.remote.is_some() {
            self.note_scan(&[]);
        }
        Ok(Self { _lease: Some(self.table.lease()?), ..self })
    }

    /// Tells any transaction that it has read the rows that pass these filters.
    pub(crate) fn note_scan(&self, filters: &[Expr]) {
        self.recorder.iter().for_each(|recorder| recorder.note(filters));
    }

    /// Other rows with the same columns.
    pub(super) fn with(&self, manifest: Arc<Manifest>) -> Self {
        Self { manifest, ..self.clone() }
    }

    pub fn of(scan: &TableScan) -> Option<&Self> {
        (scan.source.as_ref() as &dyn std::any::Any).downcast_ref()
    }

    pub fn layout(&self) -> &Layout {
        &self.shape.layout
    }

    /// By their first ordinals.
    pub fn segments(&self) -> Vec<Arc<Segment>> {
        let mut all: Vec<_> = self
            .only
            .as_ref()
            .map_or_else(|| self.manifest.all().cloned().collect(), |own| own.to_vec());
        all.sort_by_key(|own| own.ordinals().start);
        all
    }

    /// One run of its rows. It is cut only where no segment's ordinals span the cut.
    pub fn share(&self, share: Share) -> Self {
        let all = self.segments();
        let mut ids = foldhash::HashSet::default();
        let wanted = share.of(all.iter().map(|own| own.rows).sum());
        let mut before = 0;
        let mut start = 0;
        let mut end = 0;
        for own in &all {
            start = if own.ordinals().start >= end { before } else { start };
            before = before + own.rows;
            end = end.max(own.ordinals().end);
            ids.extend(wanted.contains(&start).then_some(Arc::as_ptr(own)));
        }
        let mut manifest = Manifest::clone(&self.manifest);
        [&mut manifest.segments, &mut manifest.log]
            .into_iter()
            .for_each(|own| own.retain(|own| ids.contains(&Arc::as_ptr(own))));
        Self { manifest: Arc::new(manifest), ..self.clone() }
    }

    /// The rows of some segments, with their ordinals.
    pub(super) fn rows(
        &self,
        segments: &[Arc<Segment>],
        is_ordered: bool,
    ) -> Result<LogicalPlanBuilder> {
        let source = Self {
            only: Some(segments.into()),
            is_ordered,
            uses_indexes: false,
            takes_filters: true,
            ..self.clone()
        };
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
