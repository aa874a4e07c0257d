//! An executor's part: making the client's plan, and running one stage of it.

use std::sync::{Arc, Mutex};

use arrow::array::AsArray;
use arrow::datatypes::UInt64Type;
use chrono::DateTime;
use datafusion_expr::LogicalPlan;
use thence_exchange::{Inbox, Outbox, Task, Work, check_same, from_json};
use thence_files::input::Extent;
use thence_files::{Error, ErrorKind, Result, lock};

use super::brief::Brief;
use super::stages::{Route, Stages};
use super::{Remote, narrowed, settled};
use crate::bind::{self, Environment};
use crate::run::{self, Batch, Engine, KeyColumns, Said};
use crate::{Session, plan};

/// The last job's plan. Its stages come one after another, and planning may have read whole files.
static LATEST: Mutex<Option<(u64, LogicalPlan)>> = Mutex::new(None);

fn planned(brief: &Brief, task: &Task<'_>) -> Result<LogicalPlan> {
    let (catalog, statement, answers) = brief.unpack(&task.order.brief, &task.pool.resources)?;
    let remote =
        Arc::new(Remote { client: None, answers: answers.into(), asked: Mutex::default() });
    let extent = if brief.is_whole { Extent::Whole } else { Extent::Sample };
    let mut environment: Environment =
        Session::on(task.pool.clone(), Arc::default(), catalog).planner(extent)?.0;
    environment.engine = Arc::new(environment.engine.with_remote(remote.clone()));
    let plan = plan::at_time(DateTime::from_timestamp_nanos(brief.now), || {
        let plan = match statement.insert() {
            Some(insert) => {
                plan::optimize(crate::tables::Loader::of(insert, &environment)?.1.plan)?
            }
            None => {
                bind::optimized(statement.planned().expect("the client has asked"), &environment)?.0
            }
        };
        settled(&plan, &environment.engine)
    });
    let plan = lock(&remote.asked).1.take().map_or(plan, Ok)?;
    for (name, ours) in environment.inputs.signatures() {
        brief
            .signatures
            .iter()
            .filter(|own| own.0 == name)
            .try_for_each(|own| check_same(&name, &ours, &own.1))?;
    }
    narrowed(plan, brief.wanted.as_deref())
}

fn query(task: &Task<'_>) -> Result<()> {
    let (brief, mut outbox) = (from_json::<Brief>(&task.order.brief[0])?, Outbox::new(task));
    let known = lock(&LATEST).take().filter(|own| own.0 == task.order.id);
    let plan = known.map_or_else(|| planned(&brief, task), |own| Ok(own.1))?;
    let stages = Stages::of(&plan, (brief.spread, task.share.index), brief.parts.is_some())?;
    if stages.outline() != brief.outline {
        return Err(Error::new(
            ErrorKind::Io,
            "an executor plans the query otherwise than the client",
        )
        .help("give every machine the same files and the same release of thence"));
    }
    let (stage, is_last) = (&stages.all[task.stage], task.stage + 1 == stages.all.len());
    *lock(&LATEST) = (!is_last).then_some((task.order.id, plan));
    for ((_, received), post) in stage.inputs.iter().zip(&task.posts) {
        received.fill(Inbox::new(post.clone(), &outbox.notes)?);
    }
    let (engine, dealer) =
        (Engine::new(task.pool.clone(), Arc::default(), false, true), outbox.dealer);
    if let Some((staging, output)) = brief.parts.as_ref().filter(|_| is_last) {
        let outcome = run::write(&stage.plan, &engine, &output.part(staging, task.share.index))?;
        return outbox.finish(&Said {
            written: outcome.rows.unwrap_or(0),
            notices: outcome.notices,
            ..Said::default()
        });
    }
    let (width, keys) = (
        stage.plan.schema().fields().len(),
        if let Route::ByKey { keys, .. } = &stage.route { &keys[..] } else { &[] },
    );
    let deal = |batch: Batch<'_>, columns: &[usize]| {
        let arrays = (0..width).map(|own| batch.coded(own)).collect::<Result<Vec<_>>>()?;
        match stage.route {
            Route::InTurn | Route::Numbered => dealer.whole(&arrays, batch.rows, Some(0)),
            Route::Everywhere => dealer.whole(&arrays, batch.rows, None),
            Route::Among(own) => {
                let receiver = (own.index * task.share.count + task.share.index)
                    * task.order.receivers(task.stage)
                    / (own.count * task.share.count);
                dealer.whole(&arrays, batch.rows, Some(receiver))
            }
            Route::Back(senders) => dealer.scatter(
                &arrays,
                &dealer.by_number(arrays[width - 1].as_primitive::<UInt64Type>().values(), senders),
                false,
            ),
            Route::ByKey { numbers, nulls_meet, .. } => {
                let batch = batch.with_coded(&arrays);
                let keys = KeyColumns {
                    columns: columns.to_vec(),
                    nulls_match: vec![false; columns.len()],
                }
                .read(&batch)?;
                dealer.scatter(&arrays, &dealer.by_key(&keys, nulls_meet), numbers)
            }
        }
    };
    let said = run::deal(&stage.plan, keys, &engine, &deal, |dealt| match dealt {
        Some(own) => outbox.put(own),
        None => outbox.begin(),
    })?;
    outbox.finish(&said)
}

/// Runs any task of a cluster's job.
pub fn perform(task: &Task<'_>) -> Result<()> {
    task.attempt(|| match task.order.work {
        Work::Query => query(task),
        Work::Join => thence_join::perform(task),
        Work::Upkeep => crate::tables::build(task),
    })
}
