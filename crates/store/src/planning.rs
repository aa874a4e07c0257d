//! Plans a table's next maintenance task. A task is data, so any worker can run it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use thence_error::Result;

use crate::{Layout, Manifest, Segment, Table, TaskKind, Tier};

/// Past either of these, the log's rows go to a file.
const LOG_ROWS: u64 = 1 << 16;
const LOG_BYTES: u64 = 4 << 20;
/// The consuming segment is sealed early if it comes to have this many files.
const MAX_PIECES: usize = 200;
/// A stream that has not committed for this many milliseconds no longer holds a window back.
const PATIENCE: i64 = 3_600_000;

/// One maintenance task: its kind, and the ids of the segments and the ordinals of the log that it
/// reads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MaintenanceTask {
    pub kind: TaskKind,
    pub segments: Vec<u64>,
    pub log: Option<(u64, u64)>,
    /// A move takes the rows before this time, and retention has found them expired.
    pub before: Option<i64>,
}

impl MaintenanceTask {
    fn new<'s>(kind: TaskKind, segments: impl IntoIterator<Item = &'s Arc<Segment>>) -> Self {
        Self {
            kind,
            segments: segments.into_iter().map(|segment| segment.id).collect(),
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

    /// Returns the segments and the pieces of the log that the task reads. Fails with a conflict if
    /// another task has replaced any of them.
    pub fn inputs(&self, manifest: &Manifest) -> Result<Vec<Arc<Segment>>> {
        let ids = foldhash::HashSet::from_iter(&self.segments);
        let segments: Vec<_> =
            manifest.segments.iter().filter(|segment| ids.contains(&segment.id)).cloned().collect();
        if segments.len() < ids.len()
            || self.log.is_some_and(|ordinals| {
                manifest.logged().map(|logged| logged.0) != Some(ordinals.0)
            })
        {
            return Err(Table::conflict(manifest, "has replaced the same segments"));
        }
        Ok([
            segments,
            self.log.map_or(Ok(Vec::new()), |(start, end)| manifest.log_within(start, end))?,
        ]
        .concat())
    }

    pub fn seal(manifest: &Manifest) -> Self {
        Self {
            log: manifest.logged(),
            ..Self::new(
                TaskKind::Seal,
                manifest.segments.iter().filter(|segment| segment.tier == Tier::Consuming),
            )
        }
    }

    /// Returns the seal or spill that a writer should run after its commit, if one is due. `now`
    /// counts milliseconds.
    pub fn after_write(manifest: &Manifest, layout: &Layout, now: i64) -> Option<Self> {
        let oldest = manifest.consuming().map(|segment| segment.created).min()?;
        let (rows, files) = manifest.consuming().fold((0, 0), |(rows, files), segment| {
            (rows + segment.rows, files + segment.files.len())
        });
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
            .fold((0, 0), |(rows, bytes), piece| (rows + piece.rows, bytes + piece.bytes()));
        (!Self::fits_log(rows, bytes) || manifest.log.len() >= MAX_PIECES)
            .then(|| Self { log: manifest.logged(), ..Self::new(TaskKind::Spill, []) })
    }

    /// One task for each segment that lacks a derived column or an index, or has one too many.
    pub fn reloads(manifest: &Manifest, layout: &Layout) -> impl Iterator<Item = Self> {
        let stale = manifest
            .segments
            .iter()
            .filter(|segment| segment.tier != Tier::Consuming && !layout.is_complete(segment));
        stale.map(|segment| Self::new(TaskKind::Reload, [segment]))
    }

    /// Returns a seal if the consuming segment lacks a derived column, which it can store only by
    /// being sealed.
    fn seal_for_columns(manifest: &Manifest, layout: &Layout) -> Option<Self> {
        let lacks = |segment: &Arc<Segment>| !layout.missing_columns(segment).is_empty();
        manifest.consuming().any(lacks).then(|| Self::seal(manifest))
    }

    /// Returns a seal if the consuming segment lacks a derived column or an index.
    pub fn seal_to_store(manifest: &Manifest, layout: &Layout) -> Option<Self> {
        let lacks =
            |segment: &Arc<Segment>| !layout.missing_indexes(segment, Tier::Realtime).is_empty();
        Self::seal_for_columns(manifest, layout)
            .or_else(|| manifest.consuming().any(lacks).then(|| Self::seal(manifest)))
    }

    /// Returns two times: the end of the windows that are due to move, and the end of those of them
    /// that no lagging stream still holds back.
    pub fn movable(
        manifest: &Manifest,
        layout: &Layout,
        until: i64,
        now: i64,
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
            .filter(|mark| mark.at + PATIENCE > now)
            .filter_map(|mark| mark.behind);
        Some((due, behind.map(|reached| time.window(reached.into()).start).fold(due, i128::min)))
    }

    /// Plans a move of the oldest window, and of those after it for as long as they need no further
    /// segment. So each segment is cut once, however many windows it spans.
    fn next_move(manifest: &Manifest, layout: &Layout, until: i64, now: i64) -> Option<Self> {
        let time = layout.settings.time?;
        let (_, end) = Self::movable(manifest, layout, until, now)?;
        let first =
            |segment: &Arc<Segment>| layout.times(segment).map_or(i128::MAX, |range| range.0);
        if manifest.consuming().any(|segment| first(segment) < end) {
            return Some(Self::seal(manifest));
        }
        let due = || {
            manifest
                .segments
                .iter()
                .filter(|segment| segment.tier == Tier::Realtime && first(segment) < end)
        };
        let oldest = time.window(due().map(first).min()?);
        let before = due()
            .map(first)
            .filter(|start| *start >= oldest.end)
            .min()
            .map_or(end, |start| time.window(start).start);
        Some(
            Self::new(TaskKind::Move, due().filter(|segment| first(segment) < oldest.end))
                .until(before),
        )
    }

    fn retention(manifest: &Manifest, layout: &Layout, until: i64) -> Option<Self> {
        let time = layout.settings.time?;
        let end = time.older_than(time.retention?, until);
        let expired = manifest.segments.iter().filter(|segment| {
            segment.tier == Tier::Offline
                && layout.times(segment).is_some_and(|range| range.1 < end)
        });
        Some(Self::new(TaskKind::Retention, expired).until(end))
            .filter(|task| !task.segments.is_empty())
    }

    /// Plans a merge of small neighbouring segments. The result must be half as large again as any
    /// of them, so that no row is written more than a few dozen times.
    fn compaction(manifest: &Manifest, layout: &Layout) -> Option<Self> {
        let max_rows = layout.settings.max_segment_rows;
        let realtime: Vec<_> =
            manifest.segments.iter().filter(|segment| segment.tier == Tier::Realtime).collect();
        (0..realtime.len()).find_map(|start| {
            let mut rows = 0;
            let mut largest = 0;
            let mut length = 0;
            for (index, segment) in realtime[start..].iter().enumerate() {
                (rows, largest) = (rows + segment.rows, largest.max(segment.rows));
                if rows > max_rows {
                    break;
                } else if 2 * rows >= 3 * largest {
                    length = index + 1;
                }
            }
            (length > 1).then(|| {
                Self::new(TaskKind::Compact, realtime[start..start + length].iter().copied())
            })
        })
    }

    /// Returns the first task that was due by `until`. Moves come before compaction and reloads,
    /// whose work they would undo.
    ///
    /// Only a kind that `may_run` is planned.
    pub fn due(
        manifest: &Manifest,
        layout: &Layout,
        until: i64,
        now: i64,
        may_run: impl Fn(TaskKind) -> bool,
    ) -> Option<Self> {
        let has_no_time = layout.settings.time.is_some_and(|time| {
            manifest.all().any(|segment| layout.bounds(segment, time.column).is_none())
        });
        let reload = || Self::reloads(manifest, layout).next();
        let steps: [&dyn Fn() -> Option<Self>; 7] = [
            &|| Self::after_write(manifest, layout, until),
            &|| Self::seal_for_columns(manifest, layout),
            &|| has_no_time.then(reload)?,
            &|| Self::next_move(manifest, layout, until, now),
            &|| Self::retention(manifest, layout, until),
            &|| Self::compaction(manifest, layout),
            &reload,
        ];
        steps.into_iter().find_map(|step| step().filter(|task| may_run(task.kind)))
    }
}
