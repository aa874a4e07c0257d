//! Adds rows to a transaction's [staged writes](StagedWrites), and puts them on top of a table's.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use thence_error::{Result, lock};
use thence_plan::snapshot::Snapshot;
use thence_store::{Change, Drafts, MaintenanceTask, Manifest, TaskKind, TaskRecord, Tier};

use super::insert::Loaded;
use super::maintenance::Maintenance;
use crate::transaction::{Cleared, StagedWrites};

impl StagedWrites {
    fn apply(
        &mut self,
        change: Change,
        rows: Option<RecordBatch>,
        maintenance: &Maintenance,
    ) -> Result<()> {
        self.rows = Arc::new(self.rows.with(Change { at: maintenance.now(), ..change }, rows)?);
        Ok(())
    }

    fn spill(
        &mut self,
        maintenance: &Maintenance,
        drafts: &Drafts<'_>,
        snapshot: &Snapshot,
    ) -> Result<()> {
        let added = maintenance.rewrite(drafts, snapshot, &self.rows.log, Tier::Consuming)?;
        self.apply(
            Change { drained: self.rows.logged(), added, ..Change::default() },
            None,
            maintenance,
        )
    }

    pub(super) fn append(
        &mut self,
        Loaded { segments, logged, .. }: Loaded,
        maintenance: &Maintenance,
        drafts: &Drafts<'_>,
        snapshot: &Snapshot,
    ) -> Result<()> {
        let log = self.rows.log.last().and_then(|piece| piece.logged.as_ref());
        if let Some((last, _)) = log
            && (logged.as_ref().is_none_or(|rows| rows.schema() != last.schema())
                || MaintenanceTask::spill(&self.rows).is_some())
        {
            self.spill(maintenance, drafts, snapshot)?;
        }
        self.apply(Change { appended: segments, ..Change::default() }, logged, maintenance)
    }

    /// Takes out the rows of a period, or all, to make way for `rows` others.
    pub(super) fn clear(
        &mut self,
        period: Option<Range<i128>>,
        rows: u64,
        started: i64,
        maintenance: &Maintenance,
        drafts: &Drafts<'_>,
        snapshot: &Snapshot,
    ) -> Result<()> {
        let cleared = Cleared::of(period, snapshot.layout());
        let (cut, _) = maintenance.cut(drafts, &snapshot.with(self.rows.clone()), &cleared)?;
        self.apply(cut, None, maintenance)?;
        let cleared = cleared.and(self.cleared.take(), &snapshot.manifest)?;
        let earlier = self.report.take();
        let started = earlier.as_ref().map_or(started, |report| report.started);
        let rows = rows + earlier.map_or(0, |report| report.rows_in);
        let report = maintenance.report(TaskKind::Backfill, started, cleared.extent());
        self.report = Some(TaskRecord { rows_in: rows, rows_out: rows, ..report });
        self.cleared = Some(cleared);
        self.last_remainder = Arc::default();
        Ok(())
    }

    /// Returns the manifest of `snapshot` with the staged writes on top. `committed` is the
    /// manifest that the snapshot was made from.
    pub(super) fn view(
        &self,
        committed: &Arc<Manifest>,
        maintenance: &Maintenance,
        drafts: &Drafts<'_>,
        snapshot: &Snapshot,
    ) -> Result<Arc<Manifest>> {
        let mut last = lock(&self.last_remainder);
        let remainder = match (&self.cleared, &*last) {
            (None, _) => &snapshot.manifest,
            (_, Some((from, remainder))) if Arc::ptr_eq(from, committed) => remainder,
            (Some(cleared), _) => {
                let (cut, _) = maintenance.cut(drafts, snapshot, cleared)?;
                &last.insert((committed.clone(), Arc::new(snapshot.manifest.with(cut, None)?))).1
            }
        };
        let (appended, rows) = self.rows.as_appended()?;
        remainder.with(Change { at: maintenance.now(), ..appended }, rows).map(Arc::new)
    }

    /// Returns all the staged writes as one change. `latest` gives the table, if rows must be taken
    /// out of it.
    pub(super) fn change(
        &self,
        maintenance: &Maintenance,
        drafts: &Drafts<'_>,
        latest: Option<&Snapshot>,
    ) -> Result<(Change, Option<RecordBatch>)> {
        let (Change { appended, .. }, rows) = self.rows.as_appended()?;
        let (cut, rows_dropped) = match self.cleared.as_ref().zip(latest) {
            Some((cleared, latest)) => maintenance.cut(drafts, latest, cleared)?,
            None => (Change::default(), 0),
        };
        let finish =
            |report| Arc::new(TaskRecord { rows_dropped, finished: maintenance.now(), ..report });
        let change = Change {
            definition: self.redefinition.as_ref().map(|redefinition| redefinition.after.clone()),
            appended,
            overwrites: self.cleared.is_some(),
            report: self.report.clone().map(finish),
            request: self.request.clone(),
            ..cut
        };
        Ok((change, rows))
    }
}
