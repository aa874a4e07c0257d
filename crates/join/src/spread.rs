//! Runs a file-to-file join on a cluster.
//!
//! Executors find each left row's match, and only the match's right columns come back. Whoever
//! writes the output reads the left side for itself, as one machine does, so the bytes are the
//! same.
//!
//! ```text
//! a small right side     each task matches its share of the left to all the right
//! a large one            0 right by key ─┐
//!                        1 left by key ──┴─ 2 match ─ the client, or 3, which writes parts
//! ```

use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array};
use arrow::buffer::NullBuffer;
use arrow::compute::{concat_batches, nullif};
use arrow::datatypes::UInt64Type;
use serde::{Deserialize, Serialize};
use thence_error::{Error, ErrorKind, Result, Retry};
use thence_exchange::{
    Arrival, Cluster, Delivery, Inbox, JobSpec, NullKeys, Outbox, PackedRows, RowIndices, Spread,
    Stage, StageTask, Work, check_same, from_json, unshippable,
};
use thence_files::input::{Extent, Part, Share, Size, Survey, Table};
use thence_files::output;
use thence_files::output::{MatchedRows, OutputFolder, Preview, Target, WriteOptions};
use thence_kernels::{Keys, Tick};
use thence_runtime::{Pool, Progress, SpillBudget, Tasks, Workers, ready, retry, then};

use crate::arrays::{ticks, ticks_array};
use crate::local::{each_match, open_both};
use crate::plan::{JoinColumns, Plan};
use crate::{
    Counts, JoinOptions, LeftRows, Matched, Report, RightPart, Sides, Strategy, TickWidth,
};

/// What an executor needs to make the same plan as the client.
#[derive(Serialize, Deserialize)]
struct JoinSpec {
    options: JoinOptions,
    signatures: [String; 2],
    is_whole: bool,
    width: TickWidth,
    /// Where executors write parts, if they do.
    staging: Option<PathBuf>,
}

pub(crate) fn check_shippable(options: &JoinOptions) -> Result<()> {
    match [&options.left, &options.right]
        .into_iter()
        .find(|input| input.frame.is_some() || thence_files::input::is_private(&input.path))
    {
        Some(input) if input.frame.is_some() => Err(unshippable("a frame", "write it to a file")),
        Some(input) => Err(unshippable(
            "standard input or a pipe",
            "save it to a file that the executors can read",
        )
        .in_file(&input.path.to_string_lossy())),
        None => Ok(()),
    }
}

/// Runs the client's side of a cluster join. `extent` is that of the plan's surveys.
pub(crate) fn join(
    plan: &Plan<'_>,
    tables: [&Table; 2],
    extent: Extent,
    cluster: &Arc<dyn Cluster>,
    pool: &Pool,
    progress: &Progress,
) -> Result<Report> {
    let Spread { tasks, broadcast } = cluster.spread()?;
    let mut options = plan.options.clone();
    let parts = options.output.folder().as_ref().map(OutputFolder::new).transpose()?;
    let is_keyed = !options.by.is_empty() && plan.right.size().bytes > broadcast;
    let inputs = if is_keyed {
        [vec![], vec![], vec![0, 1], vec![2]][..3 + usize::from(parts.is_some())].to_vec()
    } else {
        vec![vec![]]
    };
    options.output.target = Target::Stdout;

    let spec = JoinSpec {
        options,
        signatures: tables.map(Table::signature),
        is_whole: extent == Extent::Whole,
        width: plan.as_of.timing.width,
        staging: parts.as_ref().map(|parts| parts.staging().name().to_owned()),
    };
    let job_spec = JobSpec::new(
        Work::Join,
        inputs.into_iter().map(|inputs| Stage { tasks, inputs }).collect(),
        &spec,
        Vec::new(),
    )?;
    let delivery = Delivery::new(cluster.clone(), job_spec, pool.cancelled.clone());
    let mut preview = None;
    // Each executor opens the files for itself, and cannot tell a later version from a copy.
    let check_inputs = || tables.into_iter().try_for_each(Table::check_unchanged);
    let task_counts = match parts {
        Some(parts) => {
            let task_counts = delivery.run_for_reports::<Counts>();
            check_inputs()?;
            task_counts.and_then(|task_counts| parts.commit().map(|()| task_counts))?
        }
        None => retry(&[Retry::LostJob], |_| {
            let inbox = delivery.run();
            check_inputs()?;
            let matches = inbox?.rows(if is_keyed { Arrival::Merged } else { Arrival::InTurn });
            preview = write(plan, matches, &plan.options.output, pool, progress)?;
            delivery.reports()
        })?,
    };
    let mut counts = Counts::default();
    let strategy = if is_keyed { Strategy::Partition } else { Strategy::Lookup };
    task_counts.into_iter().for_each(|of_task| counts += of_task);
    Ok(Report {
        counts,
        notices: plan.notices.clone(),
        strategy,
        spilled: 0,
        preview,
        columns: Vec::new(),
    })
}

/// Writes the left rows beside their `matches`, whose columns are the right columns and then a flag
/// for whether the row matched.
fn write(
    plan: &Plan<'_>,
    matches: impl Iterator<Item = Result<PackedRows>>,
    output: &WriteOptions,
    pool: &Pool,
    progress: &Progress,
) -> Result<Option<Preview>> {
    let (encoder, mut writer) = output::open(output, &plan.columns, &pool.resources.temp_dir)?;
    let changed = || {
        Error::new(ErrorKind::Io, "the left side has changed during the join").help("run it again")
    };
    let emit = |(part, batches): (Part<'_>, Vec<RecordBatch>)| {
        progress.advance(part.rows());
        let Some(first) = batches.first() else {
            return plan.left.emit(
                &encoder,
                Matched {
                    part,
                    matched_rows: plan.right.schema.no_matched_rows(),
                    row_indices: UInt32Array::new_null(0),
                },
            );
        };
        let mut arrays = concat_batches(first.schema_ref(), &batches)?.columns().to_vec();
        let match_nulls = arrays
            .pop()
            .map(|is_matched| NullBuffer::new(is_matched.as_boolean().values().clone()))
            .filter(|nulls| nulls.null_count() > 0);
        let matched_rows = MatchedRows::new(arrays, part.rows());
        let row_indices = UInt32Array::new((0..part.rows() as u32).collect(), match_nulls);
        plan.left.emit(&encoder, Matched { part, matched_rows, row_indices })
    };
    progress.start(plan.left.size().rows);
    pool.scope(|workers| {
        let mut matches = workers.map(matches, PackedRows::unpack);
        let mut rest = None::<RecordBatch>;
        let paired = workers.run(plan.left(workers)?).map(|part| {
            let part = part?;
            let mut batches = Vec::new();
            let mut wanted = part.rows();
            while wanted > 0 {
                let batch =
                    rest.take().map(Ok).or_else(|| matches.next()).ok_or_else(changed)??;
                let count = wanted.min(batch.num_rows());
                rest = (count < batch.num_rows())
                    .then(|| batch.slice(count, batch.num_rows() - count));
                wanted -= count;
                batches.push(batch.slice(0, count));
            }
            Ok((part, batches))
        });
        workers.map(paired, &emit).try_for_each(|encoded| writer.write(encoded?))?;
        if rest.or(matches.next().transpose()?).is_some() { Err(changed()) } else { Ok(()) }
    })?;
    writer.finish()
}

/// Both sides as they arrive from the shuffle: right rows with their keys last, and left rows as
/// their keys, times and row numbers.
struct ShuffledSides<'a> {
    inboxes: &'a [Inbox],
    plan: &'a Plan<'a>,
}

impl<'a> Sides<'a> for ShuffledSides<'a> {
    type Part = RecordBatch;

    fn sizes(&self) -> [Size; 2] {
        [self.inboxes[1].size, self.inboxes[0].size]
    }

    fn left<'s>(&self, _: Workers<'s, 'a>) -> Result<Tasks<'s, 'a, RecordBatch>> {
        Ok(then(ready(self.inboxes[1].rows(Arrival::Numbered(0))), PackedRows::unpack))
    }

    fn right<'s>(&self, _: Workers<'s, 'a>) -> Result<Tasks<'s, 'a, RecordBatch>> {
        Ok(then(ready(self.inboxes[0].rows(Arrival::InTurn)), PackedRows::unpack))
    }

    fn rows(part: &RecordBatch) -> usize {
        part.num_rows()
    }

    fn read_left<T: Tick>(&self, part: &RecordBatch) -> Result<LeftRows<T>> {
        let keys = Keys::from_array(part.column(0));
        let at = part.column(1);
        let valid = at.nulls().filter(|nulls| nulls.null_count() > 0).cloned();
        let at = ticks(at);
        self.plan.as_of.observe_left(&at, valid.as_ref());
        Ok(LeftRows { keys, at, valid, counts: Default::default() })
    }

    fn read_right<T: Tick>(&self, part: &RecordBatch) -> Result<RightPart> {
        let schema = &self.plan.right.schema;
        let part = schema.unkeyed(part)?;
        self.plan.as_of.observe_right(&schema.times_of::<T>(&part.batch).known, None);
        Ok(part)
    }
}

/// Returns each left row's right columns, and then a flag for whether it matched.
fn matched_rows<P>(
    Matched { matched_rows, row_indices, .. }: &Matched<P>,
) -> Result<Vec<ArrayRef>> {
    let is_matched: ArrayRef = Arc::new(arrow::compute::is_not_null(row_indices)?);
    Ok([matched_rows.take(0..matched_rows.arrays().len(), row_indices)?, vec![is_matched]].concat())
}

fn run<T: Tick>(plan: &Plan<'_>, spec: &JoinSpec, task: &StageTask<'_>) -> Result<()> {
    let mut outbox = Outbox::new(task);
    let mut counts = Counts::default();
    let pool = &*task.pool;
    let progress = &Progress::default();
    let partitioner = outbox.partitioner;
    let is_keyed = task.job_spec.stages.len() > 1;
    let inboxes = task
        .shuffle_readers
        .iter()
        .map(|reader| Inbox::new(reader.clone(), &outbox.notes))
        .collect::<Result<Vec<_>>>()?;
    let part =
        spec.staging.as_ref().map(|staging| spec.options.output.part(staging, task.share.index));
    let mut send = |partitioned: Option<_>| match partitioned {
        Some(partitioned) => outbox.put(partitioned),
        None => outbox.begin(),
    };
    match (task.stage, &part) {
        (0, Some(part)) if !is_keyed => {
            counts = crate::local::write(plan, part, pool, progress)?.counts
        }
        (0, None) if !is_keyed => {
            let partition_rows = |matched: Matched<_>| {
                partitioner.whole(&matched_rows(&matched)?, matched.row_indices.len(), Some(0))
            };
            counts = each_match(
                plan,
                || plan,
                pool,
                &SpillBudget::of(&pool.resources),
                progress,
                &partition_rows,
                send,
            )?
            .counts;
        }
        (0 | 1, _) => pool.scope(|workers| {
            let partition_rows = |part: Part<'_>| {
                let mut part_counts = Counts::default();
                if task.stage == 0 {
                    let RightPart { keys, batch, counts } =
                        plan.right.read::<T>(&part, &plan.as_of)?;
                    part_counts.right = counts;
                    return Ok((
                        part_counts,
                        partitioner.scatter(
                            &[batch.columns(), &[keys.to_coded()?]].concat(),
                            &partitioner.by_key(&keys, NullKeys::Anywhere),
                            RowIndices::Omitted,
                        )?,
                    ));
                }
                let LeftRows { keys, at, valid, counts } =
                    plan.left.read::<T>(&part, &plan.as_of)?;
                let at = valid.map_or(Ok(ticks_array(at.clone())), |valid| {
                    nullif(&ticks_array(at), &BooleanArray::from(!valid.inner()))
                })?;
                part_counts.left = counts;
                Ok((
                    part_counts,
                    partitioner.scatter(
                        &[keys.to_coded()?, at],
                        &partitioner.by_key(&keys, NullKeys::Anywhere),
                        RowIndices::Appended,
                    )?,
                ))
            };
            let parts = if task.stage == 0 { plan.right(workers) } else { plan.left(workers) }?;
            workers.run(then(parts, partition_rows)).try_for_each(|result| {
                result.and_then(|(part_counts, partitioned)| {
                    send(Some(partitioned)).map(|()| counts += part_counts)
                })
            })
        })?,
        (2, _) => {
            let partition_rows = |matched: Matched<RecordBatch>| {
                let numbers = matched.part.column(2);
                let arrays = matched_rows(&matched)?;
                let arrays = [arrays, vec![numbers.clone()]].concat();
                match part {
                    Some(_) => partitioner.scatter(
                        &arrays,
                        &partitioner.by_number(
                            numbers.as_primitive::<UInt64Type>().values(),
                            task.share.count,
                        ),
                        RowIndices::Omitted,
                    ),
                    None => partitioner.whole(&arrays, numbers.len(), Some(0)),
                }
            };
            let match_counts = each_match(
                plan,
                || ShuffledSides { inboxes: &inboxes, plan },
                pool,
                &SpillBudget::of(&pool.resources),
                progress,
                &partition_rows,
                send,
            )?
            .counts;
            counts = Counts { left: Default::default(), right: Default::default(), ..match_counts };
        }
        _ => part.iter().try_for_each(|output| {
            write(plan, inboxes[0].rows(Arrival::Merged), output, pool, progress).map(drop)
        })?,
    }
    if !is_keyed && task.share.index > 0 {
        counts.right = Default::default();
    }
    outbox.finish(&counts)
}

/// Runs one task of a cluster join, on an executor.
pub fn perform(task: &StageTask<'_>) -> Result<()> {
    let mut spec: JoinSpec = from_json(&task.job_spec.spec[0])?;
    spec.options.resources = task.pool.resources.clone();
    let [left, right] = open_both(&spec.options, &task.pool)?;
    [&left, &right]
        .iter()
        .zip(&spec.signatures)
        .try_for_each(|(table, theirs)| check_same(table.name(), &table.signature(), theirs))?;
    let join_columns = JoinColumns::find(&spec.options, &left, &right)?;
    let extent = if spec.is_whole { Extent::Whole } else { Extent::Sample };
    let surveys = [
        Survey::new(&left, &join_columns.left_columns(), extent, &task.pool)?,
        Survey::new(&right, &join_columns.right_columns(), extent, &task.pool)?,
    ];
    let mut plan = Plan::new(&spec.options, &join_columns, &surveys, extent, spec.width)?;
    let shares: [Option<Share>; 2] =
        [Some(task.share), Some(task.share).filter(|_| task.job_spec.stages.len() > 1)];
    plan.share(shares);
    match spec.width {
        TickWidth::Narrow => run::<i64>(&plan, &spec, task),
        TickWidth::Wide => run::<i128>(&plan, &spec, task),
    }
}
