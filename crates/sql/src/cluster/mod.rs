//! SQL on a cluster.
//!
//! A plan has closures and open files in it, so it is not sent. The client sends a [brief](brief)
//! with all that planning depends on, each executor makes the same plan, and each cuts it into the
//! same [stages](stages). A task then runs its stage with the operators that one machine uses.
//!
//! Planning may itself need rows: a `PIVOT`'s columns, or a subquery's value. Each such *question*
//! is a job of its own, and its answer goes in the briefs of the later ones.

mod groups;
mod spec;
mod stages;
mod task;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use arrow::array::ArrayRef;
use chrono::{DateTime, Utc};
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_expr::{LogicalPlan, Projection};
use thence_exchange::{Arrival, Cluster, Delivery, JobSpec, Work};
use thence_files::output::{Parts, WriteOptions};
use thence_files::{Error, ErrorKind, Result, lock};

pub use self::spec::Pinned;
use self::spec::QuerySpec;
use self::stages::{Distribution, Stages};
pub use self::task::perform;
use crate::error::{MapDataFusionError, external};
use crate::inputs::Inputs;
use crate::run::{self, Engine, PassthroughColumns, Received, Said};
use crate::{Catalog, Outcome, bind, plan};

/// What a statement's client knows.
pub struct Client {
    pub cluster: Arc<dyn Cluster>,
    pub catalog: Catalog,
    pub inputs: Arc<Inputs>,
    pub sql: String,
    /// The folded names that it may use.
    pub names: std::collections::BTreeSet<String>,
    pub now: DateTime<Utc>,
}

/// One statement's dealings with a cluster.
pub struct Remote {
    /// An executor has none.
    client: Option<Client>,
    answers: Mutex<Vec<ArrayRef>>,
    /// How many questions have been asked, and on an executor the first that has no answer.
    asked: Mutex<(usize, Option<LogicalPlan>)>,
}

/// A plan with the values of its subqueries in their places, so that no task runs them again.
fn settled(plan: &LogicalPlan, engine: &Engine) -> Result<LogicalPlan> {
    let compiler = run::Compiler::new(engine, None);
    let settle = |node: LogicalPlan| match node {
        LogicalPlan::RecursiveQuery(_) => {
            Ok(Transformed::new(node, false, TreeNodeRecursion::Jump))
        }
        _ => node.map_expressions(|own| {
            compiler
                .settled(&own)
                .map(|new| Transformed::new_transformed(new.clone(), new != own))
                .map_err(external)
        }),
    };
    Ok(plan.clone().transform_down(settle).map_df_err()?.data)
}

/// With only the columns at these places.
fn narrowed(plan: LogicalPlan, wanted: Option<&[usize]>) -> Result<LogicalPlan> {
    let Some(wanted) = wanted else { return Ok(plan) };
    let columns = wanted.iter().map(|own| stages::column(plan.schema(), *own)).collect();
    plan::pruned(LogicalPlan::Projection(Projection::try_new(columns, plan.into()).map_df_err()?))
}

impl Remote {
    pub fn new(client: Client) -> Self {
        Self { client: Some(client), answers: Mutex::default(), asked: Mutex::default() }
    }

    /// Called each time that the statement is planned.
    pub fn begin(&self) {
        (*lock(&self.answers), *lock(&self.asked)) = Default::default();
    }

    /// The first column of a plan. One that reads no table runs here.
    pub fn ask(&self, plan: &LogicalPlan, engine: &Engine) -> Result<ArrayRef> {
        let plan = settled(plan, engine)?;
        if !plan.exists(|own| Ok(matches!(own, LogicalPlan::TableScan(_)))).map_df_err()? {
            return run::first_column(&plan, &engine.local());
        }
        let number = lock(&self.asked).0;
        if self.client.is_some() {
            let answer =
                run::first_column(&self.submit(&plan, engine, None, None)?.0, &engine.local())?;
            lock(&self.answers).push(answer);
        }
        let answer = lock(&self.answers).get(number).cloned();
        *lock(&self.asked) = (number + 1, answer.is_none().then_some(plan));
        answer.ok_or_else(|| Error::new(ErrorKind::Cancelled, "this is the job's own question"))
    }

    /// A plan with no subqueries, as one that reads its result from the cluster. Also its stages, as text.
    fn submit(
        &self,
        plan: &LogicalPlan,
        engine: &Engine,
        parts: Option<(PathBuf, WriteOptions)>,
        wanted: Option<Vec<usize>>,
    ) -> Result<(LogicalPlan, Arc<Delivery>, Stages)> {
        let client = self.client.as_ref().expect("only a client submits");
        let plan = &narrowed(plan.clone(), wanted.as_deref())?;
        // It fails here if it would on one machine, and says what one machine would write.
        let local = run::Compiler::new(&engine.local(), None).compile(plan)?;
        let spread = client.cluster.spread()?;
        let stages = Stages::of(plan, (spread, 0), parts.is_some())?;
        let (spec, more) =
            QuerySpec::of(client, &lock(&self.answers), (spread, stages.outline()), parts, wanted)?;
        let job_spec = JobSpec::new(Work::Query, stages.shapes(), &spec, more)?;
        // Executors open the files for themselves, so only the client can tell that all saw one version.
        let tables = client.inputs.tables();
        let delivery =
            Delivery::new(client.cluster.clone(), job_spec, engine.pool.cancelled.clone())
                .checked_by(move || tables.iter().try_for_each(|table| table.check_unchanged()));
        let delivery = Arc::new(delivery);
        let arrival = if stages.last().distribution == Distribution::Numbered {
            Arrival::Merged
        } else {
            Arrival::InTurn
        };
        let result = Received::result(plan.schema(), &local, arrival, delivery.clone());
        Ok((stages::leaf(Arc::new(result), plan.schema())?, delivery, stages))
    }
}

/// Writes an optimized plan's rows. Executors write a folder's parts themselves.
pub fn write(plan: &LogicalPlan, engine: &Engine, output: &WriteOptions) -> Result<Outcome> {
    let Some(remote) = &engine.remote else { return run::write(plan, engine, output) };
    let plan = settled(plan, engine)?;
    let parts = output.folder().map(Parts::new).transpose()?;
    if parts.is_none()
        && let Some(beside) = PassthroughColumns::of(&plan, &engine.local(), output)?
    {
        let rest = remote.submit(&plan, engine, None, Some(beside.wanted()))?.0;
        return beside.write([&plan, &rest], &engine.local(), output);
    }
    let (result, delivery, _) = remote.submit(
        &plan,
        engine,
        parts.as_ref().map(|own| (own.staging().to_owned(), output.clone())),
        None,
    )?;
    let Some(parts) = parts else { return run::write(&result, &engine.local(), output) };
    let said = Said::sum(delivery.said()?);
    parts.commit().map(|()| Outcome {
        rows: Some(said.written),
        notices: said.into_notices(),
        ..Outcome::default()
    })
}

/// The same rows, from any cluster. The plan need not be optimized, and the new one can be.
pub fn fetched(plan: LogicalPlan, engine: &Engine) -> Result<LogicalPlan> {
    let Some(remote) = engine.remote.as_ref().filter(|own| own.client.is_some()) else {
        return Ok(plan);
    };
    let (LogicalPlan::TableScan(result), ..) =
        remote.submit(&settled(&plan::optimize(plan)?, engine)?, engine, None, None)?
    else {
        unreachable!("a leaf is a scan")
    };
    bind::scan("result", result.source)
}

/// Each stage's operators. To `analyze` is to run them, and say what each task did.
pub fn explain(plan: &LogicalPlan, engine: &Engine, analyze: bool) -> Result<Outcome> {
    let Some(remote) = &engine.remote else { return run::explain(plan, engine, analyze) };
    let (result, delivery, stages) = remote.submit(&settled(plan, engine)?, engine, None, None)?;
    let mut text = String::new();
    let outcome = run::explain(&result, &engine.local(), analyze)?;
    for (number, stage) in stages.all.iter().enumerate().rev() {
        text += &format!("Stage {number}: {} task(s), {}\n", stage.tasks, stage.distribution);
        text += &run::Compiler::new(&engine.local(), None).compile(&stage.plan)?.explain(1, false);
        for own in delivery.notes.all().iter().filter(|own| own.stage == number) {
            text += &format!(
                "  [task {} on {}: {:.3} s, {} rows and {} bytes sent]\n",
                own.task, own.executor, own.seconds, own.rows, own.bytes
            );
        }
    }
    Ok(Outcome { text: Some(crate::tidy(&text)), ..outcome })
}
