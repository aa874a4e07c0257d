//! `INSERT OVERWRITE`, which replaces the rows of a period or of the whole table.

use std::ops::Range;
use std::sync::Arc;

use datafusion_expr::{LogicalPlan, lit};
use thence_error::Result;
use thence_exec::Outcome;
use thence_functions::MapDataFusionError;
use thence_plan::snapshot::Snapshot;
use thence_store::{Change, Claim, Drafts, Layout, Manifest, Segment, Table, Tier, Timeline};

use super::maintenance::rows_in;
use super::{Loader, Maintenance};

/// The rows that are overwritten.
#[derive(Clone)]
pub(super) enum Cleared {
    All,
    /// The rows in these ranges of ticks. `clock` has the time column's key, and the nanoseconds in
    /// its tick.
    Periods {
        periods: Vec<Range<i128>>,
        clock: Option<(String, i128)>,
    },
}

fn clock_of(layout: &Layout) -> Option<(String, i128)> {
    layout.settings.time.map(|time| (layout.fields[time.column].key.clone(), time.tick))
}

fn other_time(manifest: &Manifest) -> thence_error::Error {
    Table::conflict(manifest, "has given it another time since a period was overwritten")
}

impl Cleared {
    pub fn of(period: Option<Range<i128>>, layout: &Layout) -> Self {
        period.map_or(Self::All, |period| Self::Periods {
            periods: vec![period],
            clock: clock_of(layout),
        })
    }

    /// Returns the union with what an `earlier` statement has overwritten in the same table.
    pub fn and(self, earlier: Option<Self>, manifest: &Manifest) -> Result<Self> {
        match (earlier, self) {
            (None, cleared) => Ok(cleared),
            (Some(Self::All), _) | (_, Self::All) => Ok(Self::All),
            (
                Some(Self::Periods { periods: first, clock: then }),
                Self::Periods { periods, clock },
            ) => {
                if then != clock {
                    return Err(other_time(manifest));
                }
                let mut merged = [first, periods].concat();
                merged.sort_by_key(|period| period.start);
                merged.dedup_by(|next, last| {
                    let touches = next.start <= last.end;
                    last.end = if touches { last.end.max(next.end) } else { last.end };
                    touches
                });
                Ok(Self::Periods { periods: merged, clock })
            }
        }
    }

    /// Returns the range from the start of the first period to the end of the last, or `None` if
    /// all rows are cleared.
    pub fn extent(&self) -> Option<Range<i128>> {
        let Self::Periods { periods, .. } = self else { return None };
        Some(periods.first()?.start..periods.last()?.end)
    }

    pub fn claim<'l>(&self, layout: &'l Layout) -> Claim<'l> {
        let periods = match self {
            Self::All => None,
            Self::Periods { periods, .. } => Some(periods.clone()),
        };
        Claim { layout, periods, tier: Tier::Consuming }
    }
}

impl Maintenance {
    /// Rewrites some segments without the cleared rows, and returns what is left.
    fn outside(
        &self,
        drafts: &Drafts<'_>,
        snapshot: &Snapshot,
        segments: &[Arc<Segment>],
        cleared: &Cleared,
    ) -> Result<Vec<Segment>> {
        let layout = snapshot.layout();
        let (Cleared::Periods { periods, .. }, Some(time)) = (cleared, layout.settings.time) else {
            return Ok(Vec::new());
        };
        let is_within = |segment: &Arc<Segment>| {
            let has = |period| layout.verdict(segment, time.column, &Timeline::set(period));
            periods.iter().any(|period| has(period) == Some(true))
        };
        if segments.iter().all(is_within) {
            return Ok(Vec::new());
        }
        let mut is_inside = lit(false);
        for period in periods {
            let from_start = !snapshot.time_is_under(period.start)?;
            is_inside = is_inside.or(snapshot.time_is_under(period.end)?.and(from_start));
        }
        let rows = snapshot.rows(segments, false)?.filter(is_inside.is_not_true()).map_df_err()?;
        let like = Segment {
            files: Vec::new(),
            indexes: Vec::new(),
            logged: None,
            ..Segment::clone(&segments[0])
        };
        self.complete(drafts, snapshot, self.write(drafts, snapshot, rows, like)?)
    }

    /// Returns the change that takes the cleared rows out of a snapshot, and the number of those
    /// rows.
    pub(super) fn cut(
        &self,
        drafts: &Drafts<'_>,
        snapshot: &Snapshot,
        cleared: &Cleared,
    ) -> Result<(Change, u64)> {
        let manifest = &snapshot.manifest;
        if matches!(cleared, Cleared::Periods { clock, .. } if *clock != clock_of(snapshot.layout()))
        {
            return Err(other_time(manifest));
        }
        let claim = cleared.claim(snapshot.layout());
        let old: Vec<_> =
            manifest.segments.iter().filter(|segment| claim.covers(segment)).cloned().collect();
        let drained =
            manifest.logged().filter(|_| manifest.log.iter().any(|piece| claim.covers(piece)));
        let log = if drained.is_some() { &manifest.log[..] } else { &[] };
        let removed = old.iter().map(|segment| segment.id).collect();
        let mut change = Change { removed, drained, ..Change::default() };
        for segments in old.chunks(1).chain([log]) {
            change.added.extend(self.outside(drafts, snapshot, segments, cleared)?);
        }
        if !manifest.digests.is_empty() {
            let digests = self.digests_of(snapshot)?;
            let claim = cleared.claim(digests.layout());
            for segments in manifest.digests.chunks(1).filter(|one| claim.covers(&one[0])) {
                change.removed.push(segments[0].id);
                change.digests.extend(self.outside(drafts, &digests, segments, cleared)?);
            }
        }
        let kept: u64 = change.added.iter().map(|segment| segment.rows).sum();
        Ok((change, rows_in(&old) + rows_in(log) - kept))
    }
}

impl Loader {
    pub(crate) fn overwrite(&self, plan: LogicalPlan) -> Result<Outcome> {
        let Self { maintenance, snapshot, period, .. } = self;
        let started = maintenance.now();
        let drafts = Drafts::new(&snapshot.table);
        let (loaded, notices) = self.run(&drafts, plan)?;
        let rows = loaded.rows;
        self.environment.transaction()?.stage(&snapshot.table, drafts, |staged, drafts| {
            staged.clear(period.clone(), rows, started, maintenance, drafts, snapshot)?;
            staged.append(loaded, maintenance, drafts, snapshot)
        })?;
        Ok(Outcome { rows: Some(rows), notices, ..Outcome::default() })
    }
}
