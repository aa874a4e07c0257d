//! What a transaction has written to one table, and has yet to commit.
//!
//! Its new rows are a small table of their own, whose ordinals count from 0. So they can be put
//! after whatever the table holds by the time of a read, or of the commit.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use thence_error::{Result, lock};
use thence_plan::snapshot::Snapshot;
use thence_store::{Change, Definition, Drafts, Kind, Manifest, Report, Table, Task, Tier};

use super::Maintenance;
use super::backfill::Cleared;
use super::insert::Loaded;

#[derive(Clone)]
pub(super) struct Redefinition {
    /// The committed definition that `after` was made from.
    pub before: Arc<Definition>,
    pub after: Arc<Definition>,
}

/// A committed manifest, and the same without the rows that are overwritten.
type Remainder = (Arc<Manifest>, Arc<Manifest>);

#[derive(Clone)]
pub(super) struct Staged {
    pub table: Arc<Table>,
    pub redefinition: Option<Redefinition>,
    /// The committed rows that the transaction overwrites.
    pub cleared: Option<Cleared>,
    report: Option<Report>,
    /// The new rows. This manifest's log follows its segments, and has one set of columns.
    rows: Arc<Manifest>,
    /// As in [`Manifest::requests`].
    pub request: Option<(Arc<str>, u64)>,
    last_remainder: Arc<Mutex<Option<Remainder>>>,
}

impl Staged {
    pub fn new(table: Arc<Table>) -> Self {
        Self {
            table,
            redefinition: None,
            cleared: None,
            report: None,
            rows: Arc::default(),
            request: None,
            last_remainder: Arc::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.redefinition.is_none() && self.cleared.is_none() && !self.has_rows()
    }

    pub fn has_rows(&self) -> bool {
        self.rows.all().next().is_some()
    }

    /// Whether no committed row is left in the table.
    pub fn hides_all(&self) -> bool {
        matches!(self.cleared, Some(Cleared::All))
    }

    /// Stages a new definition. `before` is the definition as the transaction saw it.
    pub fn redefine(&mut self, before: Arc<Definition>, after: Definition) {
        let before = self.redefinition.take().map_or(before, |earlier| earlier.before);
        self.redefinition = Some(Redefinition { before, after: Arc::new(after) });
        self.last_remainder = Arc::default();
    }

    /// Returns a committed manifest with any staged definition in place of its own.
    pub fn defined(&self, mut manifest: Arc<Manifest>) -> Arc<Manifest> {
        if let Some(Redefinition { after, .. }) = &self.redefinition {
            Arc::make_mut(&mut manifest).definition = after.clone();
        }
        manifest
    }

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

    pub fn append(
        &mut self,
        Loaded { segments, logged, .. }: Loaded,
        maintenance: &Maintenance,
        drafts: &Drafts<'_>,
        snapshot: &Snapshot,
    ) -> Result<()> {
        let log = self.rows.log.last().and_then(|piece| piece.logged.as_ref());
        if let Some((last, _)) = log
            && (logged.as_ref().is_none_or(|rows| rows.schema() != last.schema())
                || Task::spill(&self.rows).is_some())
        {
            self.spill(maintenance, drafts, snapshot)?;
        }
        self.apply(Change { appended: segments, ..Change::default() }, logged, maintenance)
    }

    /// Takes out the rows of a period, or all, to make way for `rows` others.
    pub fn clear(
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
        let report = maintenance.report(Kind::Backfill, started, cleared.extent());
        self.report = Some(Report { rows_in: rows, rows_out: rows, ..report });
        self.cleared = Some(cleared);
        self.last_remainder = Arc::default();
        Ok(())
    }

    /// Returns the manifest of `snapshot` with the staged writes on top. `committed` is the
    /// manifest that the snapshot was made from.
    pub fn view(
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
    pub fn change(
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
            |report| Arc::new(Report { rows_dropped, finished: maintenance.now(), ..report });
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
