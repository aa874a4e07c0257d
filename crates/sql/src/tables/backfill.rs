//! `INSERT OVERWRITE`: the new rows of a period and the loss of its old ones, in one commit.

use std::sync::Arc;

use datafusion_expr::LogicalPlan;
use thence_files::{ErrorKind, Result};
use thence_store::{Change, Claim, Drafts, Kind, Segment, Tier, Timeline};

use super::insert::Loaded;
use super::keeper::rows_in;
use super::{Loader, Snapshot};
use crate::Outcome;
use crate::error::Ours;

/// The table's own upkeep may replace a segment meanwhile, and then only the cut is made again.
const MOST_TRIES: usize = 5;

impl Loader {
    /// What is left of some segments without the period.
    fn outside(
        &self,
        drafts: &Drafts<'_>,
        snapshot: &Snapshot,
        segments: &[Arc<Segment>],
    ) -> Result<Vec<Segment>> {
        let (Some(period), Some(time)) = (&self.period, snapshot.layout().settings.time) else {
            return Ok(Vec::new());
        };
        if segments.iter().all(|own| {
            snapshot.layout().verdict(own, time.column, &Timeline::set(period)) == Some(true)
        }) {
            return Ok(Vec::new());
        }
        let is_inside =
            snapshot.time_is_under(period.end)?.and(!snapshot.time_is_under(period.start)?);
        let rows = snapshot.rows(segments, false)?.filter(is_inside.is_not_true()).ours()?;
        let like = Segment {
            files: Vec::new(),
            indexes: Vec::new(),
            logged: None,
            ..Segment::clone(&segments[0])
        };
        self.keeper.complete(drafts, snapshot, self.keeper.write(drafts, snapshot, rows, like)?)
    }

    pub(crate) fn overwrite(&self, plan: LogicalPlan) -> Result<Outcome> {
        let (table, started) = (&self.snapshot.table, self.keeper.now());
        let drafts = Drafts::new(table);
        let (Loaded { segments, logged, rows }, mut notices) = self.run(&drafts, plan)?;
        let attempt = || {
            let snapshot = self.keeper.snapshot()?;
            let (manifest, claim) = (
                &snapshot.manifest,
                Claim {
                    layout: snapshot.layout(),
                    periods: self.period.clone().map(|own| vec![own]),
                    tier: Tier::Consuming,
                },
            );
            let old: Vec<_> =
                manifest.segments.iter().filter(|own| claim.covers(own)).cloned().collect();
            let drained =
                manifest.logged().filter(|_| manifest.log.iter().any(|own| claim.covers(own)));
            let (log, mut added) =
                (if drained.is_some() { &manifest.log[..] } else { &[] }, Vec::new());
            for own in old.chunks(1).chain([log]).filter(|own| !own.is_empty()) {
                added.extend(self.outside(&drafts, &snapshot, own)?);
            }
            let mut report = self.keeper.report(Kind::Backfill, started, self.period.clone());
            (report.rows_in, report.rows_out) = (rows, rows);
            report.rows_dropped =
                rows_in(&old) + rows_in(log) - added.iter().map(|own| own.rows).sum::<u64>();
            let removed = old.iter().map(|own| own.id).collect();
            let change = Change {
                removed,
                drained,
                added,
                appended: segments.clone(),
                report: Some(report.into()),
                ..Change::default()
            };
            table.commit(&drafts, (change, logged.clone()), |manifest, change| {
                claim.check(manifest, change).map(|()| true)
            })
        };
        let is_final = |tried: &Result<bool>| {
            !tried.as_ref().is_err_and(|error| error.kind == ErrorKind::Conflict)
        };
        std::iter::repeat_with(attempt)
            .take(MOST_TRIES - 1)
            .find(is_final)
            .unwrap_or_else(attempt)?;
        notices.extend(self.tidy());
        Ok(Outcome { rows: Some(rows), notices, ..Outcome::default() })
    }
}
