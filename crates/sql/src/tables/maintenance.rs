//! The worker that runs a table's tasks, and the loops of `MAINTAIN` and `RELOAD` around it.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, Int64Type};
use datafusion_expr::{Expr, LogicalPlanBuilder, lit};
use datafusion_functions_aggregate::expr_fn::count;
use thence_files::{Error, ErrorKind, Pool, Result};
use thence_store::{
    Change, Claim, Drafts, Field, Kind, Label, Report, Segment, Table, Task, Tier, Writer,
};

use super::{Database, Snapshot};
use crate::bind::Environment;
use crate::error::MapDataFusionError;
use crate::{plan, run};

/// A task that loses a race is planned again, but not for ever.
const MAX_CONFLICTS: usize = 20;

pub struct Maintenance {
    pub table: Arc<Table>,
    pub(super) database: Arc<Database>,
    pub(super) environment: Environment,
}

/// A statement that runs a table's tasks.
#[derive(Clone, Copy)]
pub(super) enum Upkeep {
    Reload,
    /// With any `UNTIL`, in milliseconds.
    Maintain(Option<i64>),
}

/// A task's work, before it is committed.
#[derive(Default)]
pub(super) struct Made {
    /// What it read, besides the task's own segments.
    pub also: Vec<Arc<Segment>>,
    pub segments: Vec<Segment>,
    pub digests: Vec<Segment>,
    /// The ids of the digests that those replace, or that have expired.
    pub old_digests: Vec<u64>,
    pub dropped: u64,
    /// The windows whose offline segments it has replaced.
    pub windows: Vec<Range<i128>>,
}

/// The same as a change, which holds only if no other has touched these windows.
#[derive(serde::Serialize, serde::Deserialize)]
pub(super) struct Built(Change, Vec<Range<i128>>);

pub(super) fn rows_in(segments: &[Arc<Segment>]) -> u64 {
    segments.iter().map(|own| own.rows).sum()
}

impl Maintenance {
    pub(crate) fn new(table: Arc<Table>, environment: &Environment) -> Result<Self> {
        // No row that has been committed may be set aside.
        let engine = Arc::new(environment.engine.strict());
        let mut environment = Environment { engine, ..environment.clone() };
        environment.catalog.lease = None;
        Ok(Self { table, database: environment.catalog.database()?.clone(), environment })
    }

    /// What has been committed, whatever transaction is open.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let stored = self.database.stored()?;
        stored.snapshot(self.table.clone(), self.table.snapshot()?, &self.environment)
    }

    /// The values of a plan's one column of whole numbers.
    pub(super) fn numbers(&self, rows: LogicalPlanBuilder) -> Result<Vec<i64>> {
        let plan = plan::optimize(rows.build().map_df_err()?)?;
        let values = run::column(&plan, &self.environment.engine, usize::MAX >> 1)?;
        let numbers = run::exactly(&values, &DataType::Int64)?;
        Ok(numbers.as_primitive::<Int64Type>().values()[..values.len()].to_vec())
    }

    pub(super) fn count(&self, rows: LogicalPlanBuilder) -> Result<u64> {
        Ok(self.numbers(rows.aggregate(Vec::<Expr>::new(), [count(lit(1))]).map_df_err()?)?[0]
            as u64)
    }

    pub fn now(&self) -> i64 {
        self.table.store.now()
    }

    pub(super) fn pool(&self) -> &Pool {
        &self.environment.engine.pool
    }

    pub(super) fn writer<'d>(
        &self,
        drafts: &'d Drafts<'d>,
        fields: Vec<Field>,
        like: Segment,
        segment_rows: u64,
    ) -> Writer<'d> {
        Writer {
            drafts,
            fields,
            like,
            segment_rows,
            group_bytes: self.pool().resources.part_bytes.div_ceil(2),
        }
    }

    /// Rows with all the fields, as segments.
    pub(super) fn write(
        &self,
        drafts: &Drafts<'_>,
        snapshot: &Snapshot,
        rows: LogicalPlanBuilder,
        like: Segment,
    ) -> Result<Vec<Segment>> {
        let layout = snapshot.layout();
        let label = Label { window: 0, partition: like.partition.clone() };
        self.store(
            rows,
            self.writer(drafts, layout.fields.clone(), like, u32::MAX.into()),
            |batch| Ok(vec![(label.clone(), batch)]),
        )
    }

    /// `labelled` cuts a batch into runs that belong in one segment.
    pub(super) fn store(
        &self,
        rows: LogicalPlanBuilder,
        writer: Writer<'_>,
        labelled: impl Fn(arrow::array::RecordBatch) -> Result<Vec<(Label, arrow::array::RecordBatch)>>,
    ) -> Result<Vec<Segment>> {
        let plan = plan::optimize(rows.build().map_df_err()?)?;
        let written = run::feed(&plan, &self.environment.engine, |batches| {
            writer.write(self.pool(), run::flatten(batches.map(|own| labelled(own?))))
        });
        Ok(written?.0)
    }

    /// The same rows in this tier, sorted as it wants.
    pub(super) fn rewrite(
        &self,
        drafts: &Drafts<'_>,
        snapshot: &Snapshot,
        segments: &[Arc<Segment>],
        tier: Tier,
    ) -> Result<Vec<Segment>> {
        let layout = snapshot.layout();
        let created = segments.iter().map(|own| own.created).min().unwrap_or(0);
        let order = layout.order(tier);
        let partition = segments.first().and_then(|own| own.partition.clone());
        let like = Segment {
            tier,
            created,
            sorted_by: layout.keys(&order),
            partition,
            ..Segment::default()
        };
        let rows = snapshot.rows(segments, order.is_empty())?;
        let keys = order
            .iter()
            .chain([&layout.ordinal()])
            .map(|&own| snapshot.shape.column(own).sort(true, false))
            .collect::<Vec<_>>();
        self.write(
            drafts,
            snapshot,
            if order.is_empty() { rows } else { rows.sort(keys).map_df_err()? },
            like,
        )
    }

    /// Gives segments the order, the derived columns and the indexes that they lack.
    pub(super) fn complete(
        &self,
        drafts: &Drafts<'_>,
        snapshot: &Snapshot,
        segments: Vec<Segment>,
    ) -> Result<Vec<Segment>> {
        let layout = snapshot.layout();
        let mut done = Vec::new();
        for mut segment in segments {
            let missing = layout.missing_columns(&segment);
            if !layout.is_sorted(&segment) {
                done.extend(self.rewrite(
                    drafts,
                    snapshot,
                    &[Arc::new(segment.clone())],
                    segment.tier,
                )?);
                continue;
            } else if !missing.is_empty() {
                let rows = snapshot
                    .rows(&[Arc::new(segment.clone())], false)?
                    .project(missing.iter().map(|&own| snapshot.shape.column(own)))
                    .map_df_err()?;
                let writer = self.writer(
                    drafts,
                    missing.iter().map(|&own| layout.fields[own].clone()).collect(),
                    Segment::default(),
                    u64::MAX,
                );
                segment.files.extend(
                    self.store(rows, writer, |batch| Ok(vec![(Label::default(), batch)]))?
                        .into_iter()
                        .flat_map(|own| own.files),
                );
            }
            done.push(layout.trimmed(&segment));
        }
        let lacking = done.iter().enumerate().flat_map(|(place, own)| {
            layout.missing_indexes(own, own.tier).into_iter().map(move |wanted| Ok((place, wanted)))
        });
        let mut built = Vec::new();
        let build = |(place, wanted)| {
            Ok((place, self.table.write_index(drafts, layout, &done[place], wanted)?))
        };
        self.pool().for_each(lacking, build, |own| {
            built.push(own);
            Ok(())
        })?;
        built.into_iter().for_each(|(place, index): (usize, _)| done[place].indexes.push(index));
        Ok(done)
    }

    pub(super) fn report(&self, kind: Kind, started: i64, period: Option<Range<i128>>) -> Report {
        let period = period.map(|own| {
            [own.start, own.end]
                .map(|own| own.clamp(i64::MIN.into(), i64::MAX.into()) as i64)
                .into()
        });
        Report {
            kind,
            started,
            finished: self.now(),
            rows_in: 0,
            rows_out: 0,
            rows_dropped: 0,
            period,
            error: None,
        }
    }

    pub(super) fn build(
        &self,
        drafts: &Drafts<'_>,
        snapshot: &Snapshot,
        task: &Task,
        started: i64,
    ) -> Result<Built> {
        let layout = snapshot.layout();
        let mut inputs = task.inputs(&snapshot.manifest)?;
        let plain = |segments| Made { segments, ..Made::default() };
        let Made { also, segments, digests, old_digests, dropped, windows } = match task.kind {
            Kind::Spill => plain(self.rewrite(drafts, snapshot, &inputs, Tier::Consuming)?),
            Kind::Seal | Kind::Compact => {
                plain(self.rewrite(drafts, snapshot, &inputs, Tier::Realtime)?)
            }
            Kind::Reload => plain(inputs.iter().map(|own| Segment::clone(own)).collect()),
            Kind::Move => {
                self.moved(drafts, snapshot, &inputs, task.before.unwrap_or(i64::MIN).into())?
            }
            Kind::Retention => Made {
                dropped: rows_in(&inputs),
                old_digests: self
                    .digests_before(snapshot, task.before.unwrap_or(i64::MIN).into())?,
                ..Made::default()
            },
            Kind::Backfill | Kind::Cleanup => {
                return Err(Error::new(ErrorKind::Internal, "no such task is planned"));
            }
        };
        let added = self.complete(drafts, snapshot, segments)?;
        inputs.extend(also);

        let times = || inputs.iter().filter_map(|own| layout.times(own));
        let period = match (
            windows.first().zip(windows.last()),
            layout.settings.time.filter(|_| task.kind == Kind::Retention),
        ) {
            (Some((first, last)), _) => Some(first.start..last.end),
            (_, time) => times().map(|own| own.0).min().zip(times().map(|own| own.1).max()).map(
                |(least, most)| {
                    time.map_or(least..most, |own| own.window(least).start..own.window(most).end)
                },
            ),
        };
        let report = Report {
            rows_in: rows_in(&inputs),
            rows_out: added.iter().map(|own| own.rows).sum(),
            rows_dropped: dropped,
            ..self.report(task.kind, started, period)
        };
        let files = inputs.iter().filter(|segment| segment.logged.is_none());
        let change = Change {
            removed: files.map(|segment| segment.id).chain(old_digests).collect(),
            digests,
            drained: task.log,
            added,
            boundary: report.period.filter(|_| !windows.is_empty()).map(|own| own.1),
            report: (task.kind != Kind::Spill).then(|| report.into()),
            ..Change::default()
        };
        Ok(Built(change, windows))
    }

    /// A spill is a few rows of the log, and retention writes nothing, so those stay here.
    fn cluster_for(&self, task: &Task) -> Option<&Arc<dyn thence_exchange::Cluster>> {
        self.environment
            .catalog
            .cluster
            .as_ref()
            .filter(|_| ![Kind::Spill, Kind::Retention].contains(&task.kind))
    }

    /// Builds tasks that need no segment in common, and commits each.
    fn perform(&self, tasks: &[Task], started: i64) -> Result<()> {
        let snapshot = self.snapshot()?;
        let drafts = Drafts::new(&self.table);
        let mut all = Vec::new();
        match self.cluster_for(&tasks[0]) {
            Some(cluster) => {
                for (built, names) in
                    super::building::elsewhere(self, cluster, &snapshot, (tasks, started))?
                {
                    drafts.adopt(names);
                    all.push(built);
                }
            }
            None => {
                all = tasks
                    .iter()
                    .map(|own| self.build(&drafts, &snapshot, own, started))
                    .collect::<Result<_>>()?
            }
        }
        all.into_iter().try_for_each(|Built(change, windows)| {
            let claim =
                Claim { layout: snapshot.layout(), periods: Some(windows), tier: Tier::Offline };
            self.table
                .commit(&drafts, (change, None), |manifest, change| {
                    claim.check(manifest, change).map(|()| true)
                })
                .map(drop)
        })
    }

    fn record(&self, report: Report) -> Result<()> {
        let change = Change { report: Some(report.into()), ..Change::default() };
        self.table.commit(&Drafts::new(&self.table), (change, None), |_, _| Ok(true)).map(drop)
    }

    /// Runs a task and commits it, or records why it failed.
    pub fn run(&self, task: &Task) -> Result<()> {
        // Writers spill the log more often than a long seal could finish, so that takes only files.
        if task.kind == Kind::Seal && task.log.is_some() && !task.segments.is_empty() {
            match self.run(&Task { kind: Kind::Spill, segments: Vec::new(), ..task.clone() }) {
                Err(error) if error.kind != ErrorKind::Conflict => return Err(error),
                _ => {}
            }
            let files = Task { log: None, ..Task::seal(&*self.table.snapshot()?) };
            return if files.segments.is_empty() { Ok(()) } else { self.run(&files) };
        }
        self.run_together(std::slice::from_ref(task))
    }

    fn run_together(&self, tasks: &[Task]) -> Result<()> {
        let task = &tasks[0];
        let started = self.now();
        let advise = |error: Error| {
            match error.kind {
            ErrorKind::Query | ErrorKind::Type => Error { message: format!("a {} failed: {}", task.kind.name(), error.message), ..error }
                .help("no row is lost; change the column or the option with ALTER TABLE, and run it again"),
            _ => error,
        }
        };
        self.perform(tasks, started).map_err(advise).inspect_err(|error| {
            if ![ErrorKind::Conflict, ErrorKind::Cancelled].contains(&error.kind) {
                let place =
                    error.place.file.as_ref().map_or(String::new(), |own| format!(" ({own})"));
                _ = self.record(Report {
                    error: Some(format!("{}{place}", error.message)),
                    ..self.report(task.kind, started, None)
                });
            }
        })
    }

    /// Runs what `next` plans, until it plans nothing.
    fn drain(&self, mut next: impl FnMut(&Snapshot) -> Vec<Task>) -> Result<()> {
        let mut conflicts = 0;
        loop {
            let tasks = next(&self.snapshot()?);
            let width = tasks
                .first()
                .and_then(|own| self.cluster_for(own))
                .map_or(Ok(1), |own| own.spread().map(|own| own.tasks))?;
            let mut runs = tasks
                .chunk_by(|one, other| [one.kind, other.kind] == [Kind::Reload; 2])
                .flat_map(|own| own.chunks(width));
            match runs.try_for_each(|own| {
                if let [task] = own { self.run(task) } else { self.run_together(own) }
            }) {
                _ if tasks.is_empty() => return Ok(()),
                Err(error) if error.kind == ErrorKind::Conflict && conflicts < MAX_CONFLICTS => {
                    conflicts += 1
                }
                result => result?,
            }
        }
    }

    /// Spills the log and seals, if either is due. The rows are safe whatever comes of it, so a
    /// failure is only a notice.
    pub(super) fn tidy(&self) -> Option<String> {
        let is_fault =
            |error: &Error| ![ErrorKind::Conflict, ErrorKind::Cancelled].contains(&error.kind);
        let error = self.after_write().err().filter(is_fault)?;
        Some(format!("the rows are committed, but could not be sealed: {}", error.message))
    }

    /// Returns any notices.
    pub(super) fn keep_up(&self, upkeep: Upkeep) -> Result<Vec<String>> {
        match upkeep {
            Upkeep::Reload => self.reload(),
            Upkeep::Maintain(until) => self.maintain(until),
        }
    }

    /// A server's workers do the sealing, so that no write waits for it.
    fn after_write(&self) -> Result<()> {
        let snapshot = self.snapshot()?;
        let plan = if self.database.watch.get().is_some() {
            |own: &_, _: &_, _| Task::spill(own)
        } else {
            Task::after_write
        };
        plan(&snapshot.manifest, snapshot.layout(), self.now()).map_or(Ok(()), |own| self.run(&own))
    }

    /// Returns what it found damaged.
    pub fn reload(&self) -> Result<Vec<String>> {
        let snapshot = self.snapshot()?;
        let mut notices = Vec::new();
        let indexes = snapshot.manifest.segments.iter().flat_map(|own| &own.indexes).map(Ok);
        let mut damaged = Vec::new();
        let verify = |index| Ok(self.table.verify(index).err().map(|error| (index, error)));
        self.pool().for_each(indexes, verify, |own| {
            damaged.extend(own);
            Ok(())
        })?;
        for (index, error) in damaged {
            self.table.forget(index)?;
            notices.push(format!(
                "{}: {}; it is an index, and has been built again",
                error.place, error.message
            ));
        }
        self.drain(|Snapshot { manifest, shape, .. }| {
            let manifest = &manifest.before(snapshot.manifest.next_ordinal());
            let seal = Task::seal_to_store(manifest, &shape.layout, true);
            seal.into_iter().chain(Task::reloads(manifest, &shape.layout)).collect()
        })?;
        Ok(notices)
    }

    pub fn clean_up(&self, until: i64) -> Result<()> {
        let started = self.now();
        self.database.store.clean_up(until)?;
        match self.table.clean_up(self.snapshot()?.layout().settings.grace, until)? {
            0 => Ok(()),
            _ => self.record(self.report(Kind::Cleanup, started, None)),
        }
    }

    /// Runs all that was due by `until`, which counts milliseconds and is never later than now.
    pub fn maintain(&self, until: Option<i64>) -> Result<Vec<String>> {
        let now = self.now();
        let first = self.table.snapshot()?.next_ordinal();
        let until = until.map_or(now, |own| own.min(now));
        self.drain(|Snapshot { manifest, shape, .. }| {
            // A busy stream of old rows would otherwise keep it going for ever.
            let earlier = manifest.before(first);
            match Task::due(&earlier, &shape.layout, (until, now), |_| true) {
                Some(task) if task.kind == Kind::Reload => {
                    Task::reloads(&earlier, &shape.layout).collect()
                }
                task => Vec::from_iter(task),
            }
        })?;
        self.clean_up(if until < now { until } else { self.now() })?;

        let snapshot = self.snapshot()?;
        let layout = snapshot.layout();
        let mut notices = Vec::new();
        if let Some((due, free)) = Task::movable(&snapshot.manifest, layout, (until, now))
            && snapshot.manifest.all().any(|own| {
                own.tier != Tier::Offline
                    && layout.times(own).is_some_and(|own| own.0 < due && own.1 >= free)
            })
            && free < due
        {
            notices.push(format!(
                "the windows from {} wait for a stream that is still catching up",
                snapshot.time_as_text(free)?
            ));
        }
        Ok(notices)
    }
}
