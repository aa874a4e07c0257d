//! An executor's part: making the client's plan, and running one stage of it.

use std::sync::{Arc, Mutex};

use arrow::array::AsArray;
use arrow::datatypes::UInt64Type;
use chrono::DateTime;
use datafusion_expr::LogicalPlan;
use thence_error::{Error, ErrorCode, ErrorKind, Result, lock};
use thence_exchange::{Inbox, Outbox, RowIndices, StageTask, check_same, from_json};
use thence_exec::{Batch, KeyColumns, RunOptions, Runner, TaskReport};
use thence_files::input::Extent;
use thence_plan::logical;

use crate::cluster::{Distribution, QuerySpec, Remote, Stages, Unpacked, narrowed, settled};
use crate::environment::Environment;
use crate::session::Session;

/// The id and the plan of the latest job. The plan is cached because the job's stages come one
/// after another, and planning may have read whole files.
static LATEST: Mutex<Option<(u64, LogicalPlan)>> = Mutex::new(None);

/// Makes the client's plan, or the plan of its first unanswered question. Fails if an input differs
/// from the client's.
fn planned(spec: &QuerySpec, task: &StageTask<'_>) -> Result<LogicalPlan> {
    let Unpacked { catalog, statement, answers } =
        spec.unpack(&task.job_spec.spec, &task.pool.resources)?;
    let remote = Arc::new(Remote::on_executor(answers));
    let extent = if spec.is_whole { Extent::Whole } else { Extent::Sample };
    let mut environment: Environment =
        Session::on(task.pool.clone(), Arc::default(), catalog).planner(extent)?.0;
    environment.runner = Arc::new(environment.runner.with_remote(remote.clone()));
    let plan = logical::at_time(DateTime::from_timestamp_nanos(spec.now), || {
        let plan = match statement.insert() {
            Some(insert) => {
                logical::optimize(crate::tables::Loader::of(insert, &environment)?.1.plan)?
            }
            None => environment.optimized(statement.planned().expect("the client has asked"))?.0,
        };
        settled(&plan, &environment.runner)
    });
    let plan = remote.take_unanswered().map_or(plan, Ok)?;
    for (name, ours) in environment.inputs.signatures() {
        spec.signatures
            .iter()
            .filter(|signature| signature.0 == name)
            .try_for_each(|signature| check_same(&name, &ours, &signature.1))?;
    }
    narrowed(plan, spec.wanted.as_deref())
}

/// Runs one task of a query.
pub(super) fn run(task: &StageTask<'_>) -> Result<()> {
    let spec = from_json::<QuerySpec>(&task.job_spec.spec[0])?;
    let mut outbox = Outbox::new(task);
    let cached = lock(&LATEST).take().filter(|cached| cached.0 == task.job_spec.id);
    let plan = cached.map_or_else(|| planned(&spec, task), |cached| Ok(cached.1))?;
    let stages = Stages::of(&plan, spec.spread, task.share.index, spec.parts.is_some())?;
    if stages.outline() != spec.outline {
        return Err(Error::new(
            ErrorKind::Io,
            "an executor plans the query otherwise than the client",
        )
        .coded(ErrorCode::InputsDiffer)
        .help("give every machine the same files and the same release of thence"));
    }
    let stage = &stages.all[task.stage];
    let is_last = task.stage + 1 == stages.all.len();
    *lock(&LATEST) = (!is_last).then_some((task.job_spec.id, plan));
    for ((_, received), shuffle_reader) in stage.inputs.iter().zip(&task.shuffle_readers) {
        received.fill(Inbox::new(shuffle_reader.clone(), &outbox.notes)?);
    }
    let runner = Runner::new(task.pool.clone(), Arc::default(), RunOptions::STRICT);
    let partitioner = outbox.partitioner;
    if let Some((staging, output)) = spec.parts.as_ref().filter(|_| is_last) {
        let outcome =
            thence_exec::write(&stage.plan, &runner, &output.part(staging, task.share.index))?;
        return outbox.finish(&TaskReport {
            written: outcome.rows.unwrap_or(0),
            notices: outcome.notices,
            ..TaskReport::default()
        });
    }
    let width = stage.plan.schema().fields().len();
    let keys =
        if let Distribution::ByKey { keys, .. } = &stage.distribution { &keys[..] } else { &[] };
    let partition_rows = |batch: Batch<'_>, columns: &[usize]| {
        let arrays = (0..width).map(|index| batch.coded(index)).collect::<Result<Vec<_>>>()?;
        match stage.distribution {
            Distribution::InTurn | Distribution::Numbered => {
                partitioner.whole(&arrays, batch.rows, Some(0))
            }
            Distribution::Everywhere => partitioner.whole(&arrays, batch.rows, None),
            Distribution::Among(union_share) => {
                let receiver = (union_share.index * task.share.count + task.share.index)
                    * task.job_spec.receivers(task.stage)
                    / (union_share.count * task.share.count);
                partitioner.whole(&arrays, batch.rows, Some(receiver))
            }
            Distribution::Back(senders) => partitioner.scatter(
                &arrays,
                &partitioner
                    .by_number(arrays[width - 1].as_primitive::<UInt64Type>().values(), senders),
                RowIndices::Omitted,
            ),
            Distribution::ByKey { numbers, null_keys, .. } => {
                let batch = batch.with_coded(&arrays);
                let keys = KeyColumns {
                    columns: columns.to_vec(),
                    nulls_match: vec![false; columns.len()],
                }
                .read(&batch)?;
                let row_indices = if numbers { RowIndices::Appended } else { RowIndices::Omitted };
                partitioner.scatter(&arrays, &partitioner.by_key(&keys, null_keys), row_indices)
            }
        }
    };
    let report =
        thence_exec::partition_rows(&stage.plan, keys, &runner, &partition_rows, |partitioned| {
            match partitioned {
                Some(partitioned) => outbox.put(partitioned),
                None => outbox.begin(),
            }
        })?;
    outbox.finish(&report)
}
