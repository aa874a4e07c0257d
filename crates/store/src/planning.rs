//! What a table's upkeep has to do next. A task is data, so any worker can run it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use thence_files::Result;

use crate::{Layout, Manifest, Segment, Table, Tier};

/// Past either of these, the log's rows go to a file.
const LOG_ROWS: u64 = 1 << 16;
const LOG_BYTES: u64 = 4 << 20;
/// The consuming segment is sealed early if it comes to have this many files.
const MAX_PIECES: usize = 200;
/// A stream that has not committed for this many milliseconds no longer holds a window back.
const PATIENCE: i64 = 3_600_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// From the log to a file of the consuming segment.
    Spill,
    Seal,
    Compact,
    Move,
    Reload,
    Retention,
    Backfill,
    Cleanup,
}

impl Kind {
    pub fn name(self) -> &'static str {
        ["spill", "seal", "compact", "move", "reload", "retention", "backfill", "cleanup"]
            [self as usize]
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub kind: Kind,
    pub segments: Vec<u64>,
    pub log: Option<(u64, u64)>,
    /// A move takes the rows before this time, and retention has found them expired.
    pub before: Option<i64>,
}

impl Task {
    fn new<'s>(kind: Kind, segments: impl IntoIterator<Item = &'s Arc<Segment>>) -> Self {
        Self {
            kind,
            segments: segments.into_iter().map(|own| own.id).collect(),
            log: None,
            before: None,
        }
    }

    fn until(self, time: i128) -> Self {
        Self { before: Some(time.clamp(i64::MIN.into(), i64::MAX.into()) as i64), ..self }
    }

    /// Whether a write of this size goes to the log.
    pub fn fits_log(rows: u64, bytes: u64) -> bool {
        rows < LOG_ROWS && bytes < LOG_BYTES
    }

    /// What it reads. It fails if another task has been there first.
    pub fn inputs(&self, manifest: &Manifest) -> Result<Vec<Arc<Segment>>> {
        let ids = foldhash::HashSet::from_iter(&self.segments);
        let found: Vec<_> =
            manifest.segments.iter().filter(|own| ids.contains(&own.id)).cloned().collect();
        if found.len() < ids.len()
            || self.log.is_some_and(|own| manifest.logged().map(|all| all.0) != Some(own.0))
        {
            return Err(Table::conflict(manifest, "has replaced the same segments"));
        }
        Ok([found, self.log.map_or(Ok(Vec::new()), |own| manifest.log_within(own))?].concat())
    }

    pub fn seal(manifest: &Manifest) -> Self {
        Self {
            log: manifest.logged(),
            ..Self::new(
                Kind::Seal,
                manifest.segments.iter().filter(|own| own.tier == Tier::Consuming),
            )
        }
    }

    /// What a writer does after its commit. `now` counts milliseconds.
    pub fn after_write(manifest: &Manifest, layout: &Layout, now: i64) -> Option<Self> {
        let oldest = manifest.consuming().map(|own| own.created).min()?;
        let (rows, files) = manifest
            .consuming()
            .fold((0, 0), |(rows, files), own| (rows + own.rows, files + own.files.len()));
        if rows >= layout.settings.flush_rows
            || files >= MAX_PIECES
            || oldest + layout.settings.flush_after <= now
        {
            return Some(Self::seal(manifest));
        }
        Self::spill(manifest)
    }

    pub fn spill(manifest: &Manifest) -> Option<Self> {
        let (rows, bytes) = manifest
            .log
            .iter()
            .fold((0, 0), |(rows, bytes), own| (rows + own.rows, bytes + own.bytes()));
        (!Self::fits_log(rows, bytes) || manifest.log.len() >= MAX_PIECES)
            .then(|| Self { log: manifest.logged(), ..Self::new(Kind::Spill, []) })
    }

    /// One task for each segment that lacks a derived column or an index, or has one too many.
    pub fn reloads(manifest: &Manifest, layout: &Layout) -> impl Iterator<Item = Self> {
        let stale = manifest
            .segments
            .iter()
            .filter(|own| own.tier != Tier::Consuming && !layout.is_complete(own));
        stale.map(|own| Self::new(Kind::Reload, [own]))
    }

    /// The consuming segment can store a column or an index only by being sealed.
    pub fn seal_to_store(manifest: &Manifest, layout: &Layout, with_indexes: bool) -> Option<Self> {
        let lacks = |own: &Arc<Segment>| {
            !layout.missing_columns(own).is_empty()
                || (with_indexes && !layout.missing_indexes(own, Tier::Realtime).is_empty())
        };
        manifest.consuming().any(lacks).then(|| Self::seal(manifest))
    }

    /// Where the windows end that are due to move, and where those end that no stream still holds.
    pub fn movable(
        manifest: &Manifest,
        layout: &Layout,
        (until, now): (i64, i64),
    ) -> Option<(i128, i128)> {
        let time = layout.settings.time?;
        let due = time
            .retention
            .into_iter()
            .chain([time.buffer])
            .map(|age| time.older_than(age, until))
            .max()?;
        let behind = manifest
            .jobs
            .values()
            .filter(|own| own.at + PATIENCE > now)
            .filter_map(|own| own.behind);
        Some((due, behind.map(|own| time.window(own.into()).start).fold(due, i128::min)))
    }

    /// The oldest window, and those after it for as long as they need no further segment. So each
    /// segment is cut once, however many windows it spans.
    fn next_move(manifest: &Manifest, layout: &Layout, times: (i64, i64)) -> Option<Self> {
        let time = layout.settings.time?;
        let (_, end) = Self::movable(manifest, layout, times)?;
        let first = |own: &Arc<Segment>| layout.times(own).map_or(i128::MAX, |own| own.0);
        if manifest.consuming().any(|own| first(own) < end) {
            return Some(Self::seal(manifest));
        }
        let due = || {
            manifest.segments.iter().filter(|own| own.tier == Tier::Realtime && first(own) < end)
        };
        let oldest = time.window(due().map(first).min()?);
        let before = due()
            .map(first)
            .filter(|own| *own >= oldest.end)
            .min()
            .map_or(end, |own| time.window(own).start);
        Some(Self::new(Kind::Move, due().filter(|own| first(own) < oldest.end)).until(before))
    }

    fn retention(manifest: &Manifest, layout: &Layout, until: i64) -> Option<Self> {
        let time = layout.settings.time?;
        let end = time.older_than(time.retention?, until);
        let expired = manifest.segments.iter().filter(|own| {
            own.tier == Tier::Offline && layout.times(own).is_some_and(|own| own.1 < end)
        });
        Some(Self::new(Kind::Retention, expired).until(end)).filter(|own| !own.segments.is_empty())
    }

    /// Small neighbours that make a segment half as large again as any of them, so that no row is
    /// written more than a few dozen times.
    fn compaction(manifest: &Manifest, layout: &Layout) -> Option<Self> {
        let most = layout.settings.max_segment_rows;
        let realtime: Vec<_> =
            manifest.segments.iter().filter(|own| own.tier == Tier::Realtime).collect();
        (0..realtime.len()).find_map(|start| {
            let mut rows = 0;
            let mut largest = 0;
            let mut length = 0;
            for (place, own) in realtime[start..].iter().enumerate() {
                (rows, largest) = (rows + own.rows, largest.max(own.rows));
                if rows > most {
                    break;
                } else if 2 * rows >= 3 * largest {
                    length = place + 1;
                }
            }
            (length > 1)
                .then(|| Self::new(Kind::Compact, realtime[start..start + length].iter().copied()))
        })
    }

    /// The first of all that was due by `until`. Moves come before compaction and reloads, whose work they would undo.
    ///
    /// Only a kind that `may_run` is planned.
    pub fn due(
        manifest: &Manifest,
        layout: &Layout,
        (until, now): (i64, i64),
        may_run: impl Fn(Kind) -> bool,
    ) -> Option<Self> {
        let has_no_time = layout.settings.time.is_some_and(|time| {
            manifest.all().any(|own| layout.bounds(own, time.column).is_none())
        });
        let reload = || Self::reloads(manifest, layout).next();
        let steps: [&dyn Fn() -> Option<Self>; 7] = [
            &|| Self::after_write(manifest, layout, until),
            &|| Self::seal_to_store(manifest, layout, false),
            &|| has_no_time.then(reload)?,
            &|| Self::next_move(manifest, layout, (until, now)),
            &|| Self::retention(manifest, layout, until),
            &|| Self::compaction(manifest, layout),
            &reload,
        ];
        steps.into_iter().find_map(|step| step().filter(|own| may_run(own.kind)))
    }
}
