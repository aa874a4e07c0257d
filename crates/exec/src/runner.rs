//! Running a whole plan: for its rows, for one value, or to explain it.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use arrow::array::{ArrayRef, new_empty_array};
use arrow::compute::concat;
use datafusion_common::ScalarValue;
use datafusion_expr::{LogicalPlan, LogicalPlanBuilder};
use thence_error::{Error, ErrorKind, Result, Retry, lock};
use thence_functions::{MapDataFusionError, several_rows, tidy};
use thence_runtime::{Pool, Progress, RetryLog, then};

use crate::job::ScanContext;
use crate::{Batch, Compiler, Node, Outcome, QueryContext, Rejected};

/// The retries for which running a compiled plan again is enough.
const HANDLED_RETRIES: [Retry; 5] = [
    Retry::NarrowTicks,
    Retry::MergeFailed,
    Retry::GroupsOutgrewMemory,
    Retry::OnlyMidnights,
    Retry::LostJob,
];

/// Runs on a cluster the queries whose values another plan needs.
pub trait RemoteRunner: std::any::Any + Send + Sync {
    /// Returns the first column of `plan`.
    fn first_column(&self, plan: &LogicalPlan, runner: &Runner) -> Result<ArrayRef>;
}

/// What the queries of one statement run on.
pub struct Runner {
    pub pool: Arc<Pool>,
    pub progress: Arc<Progress>,
    /// Whether a row that fails is collected as a rejected row, instead of stopping the job.
    pub rejects_bad_rows: bool,
    /// Whether a plan may speculate, and give rows that turn out wrong. If not, a plan that starts
    /// again gives the same rows.
    pub may_retry: bool,
    pub(crate) rejected: Arc<Mutex<Rejected>>,
    pub retries: RetryLog,
    /// The cluster that runs the queries that planning needs, if this runner does not.
    pub remote: Option<Arc<dyn RemoteRunner>>,
}

impl Runner {
    pub fn new(
        pool: Arc<Pool>,
        progress: Arc<Progress>,
        rejects_bad_rows: bool,
        may_retry: bool,
    ) -> Self {
        Self {
            pool,
            progress,
            rejects_bad_rows,
            may_retry,
            rejected: Arc::default(),
            retries: RetryLog::default(),
            remote: None,
        }
    }

    /// Returns a runner with the same settings that sends nothing to a cluster.
    pub fn local(&self) -> Self {
        Self::new(self.pool.clone(), self.progress.clone(), self.rejects_bad_rows, self.may_retry)
    }

    pub fn with_remote(&self, remote: Arc<dyn RemoteRunner>) -> Self {
        Self { remote: Some(remote), ..self.local() }
    }

    /// Returns a runner on the same pool, on which a row that fails stops the job.
    pub fn strict(&self) -> Self {
        Self::new(self.pool.clone(), self.progress.clone(), false, true)
    }

    pub fn take_rejected(&self) -> Rejected {
        std::mem::take(&mut lock(&self.rejected))
    }

    /// Runs a plan, consuming its rows with `take`, and retries until no assumption has failed.
    ///
    /// Operators start on assumptions: that times fit in 64 bits, that inputs are in time order,
    /// that groups fit in memory. When one fails, the rows so far are dropped and the plan runs
    /// again.
    pub fn run<T>(
        &self,
        root: &Node,
        mut take: impl for<'s, 'a> FnMut(&'a Node, ScanContext<'s, 'a>) -> Result<T>,
    ) -> Result<(T, QueryContext)> {
        self.retries.retry(&HANDLED_RETRIES, |earlier| {
            let job = QueryContext::new(self, root, thence_join::TickWidth::after(earlier));
            let taken = self
                .pool
                .scope(|workers| take(root, ScanContext { workers, job: &job, coarse: false }));
            // Every operator must learn of the end, so this does not stop at the first.
            let unconfirmed =
                root.all().into_iter().filter_map(|node| node.operator.finish_run()).last();
            match (taken, unconfirmed) {
                // Rows that were given on a wrong assumption may be what an expression failed on.
                (Ok(_) | Err(Error { kind: ErrorKind::Query, .. }), Some(reason)) => {
                    Err(reason.into())
                }
                (Err(error), _) => Err(error),
                (Ok(taken), None) => {
                    lock(&self.rejected).absorb(std::mem::take(&mut lock(&job.rejected)))?;
                    Ok((taken, job))
                }
            }
        })
    }
}

/// Runs a plan, and returns the first column of its first `max_rows` rows.
pub fn column(plan: &LogicalPlan, runner: &Runner, max_rows: usize) -> Result<ArrayRef> {
    let first = LogicalPlanBuilder::from(plan.clone())
        .limit(0, Some(max_rows))
        .and_then(LogicalPlanBuilder::build)
        .map_df_err()?;
    runner
        .remote
        .as_ref()
        .map_or_else(|| first_column(&first, runner), |remote| remote.first_column(&first, runner))
}

pub fn first_column(plan: &LogicalPlan, runner: &Runner) -> Result<ArrayRef> {
    let root = Compiler::new(runner, None).compile(plan)?;
    let (mut arrays, _) = runner.run(&root, |root, cx| {
        cx.workers
            .run(then(root.scan(cx)?, |batch: Batch| batch.array(0)))
            .collect::<Result<Vec<_>>>()
    })?;
    arrays.push(new_empty_array(&root.outputs[0].data_type));
    Ok(concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
}

/// The one value of a plan, or null if it has no row.
pub fn scalar(plan: &LogicalPlan, runner: &Runner) -> Result<ScalarValue> {
    let values = column(plan, runner, 2)?;
    let data_type = plan.schema().field(0).data_type();
    match values.len() {
        0 => ScalarValue::try_from(data_type).map_df_err(),
        1 => ScalarValue::try_from_array(&values, 0)
            .and_then(|value| value.cast_to(data_type))
            .map_df_err(),
        _ => Err(several_rows()),
    }
}

/// `EXPLAIN`: lists the operators, outermost first. With `analyze` it runs them, and counts each
/// one's rows.
pub fn explain(plan: &LogicalPlan, runner: &Runner, analyze: bool) -> Result<Outcome> {
    let root = Compiler::new(runner, None).compile(plan)?;
    let started = Instant::now();
    let mut footer = String::new();
    if analyze {
        let ((), job) = runner.run(&root, |root, cx| {
            cx.workers
                .run(then(root.scan(cx)?, |batch: Batch| batch.record()))
                .try_for_each(|batch| batch.map(drop))
        })?;
        let seconds = started.elapsed().as_secs_f64();
        let spilled = job.spill_budget.spilled() >> 20;
        footer.extend(
            runner.retries.reasons().iter().map(|reason| format!("started again: {reason}\n")),
        );
        footer += &format!("{seconds:.3} s, {spilled} MB spilled\n");
    }
    Ok(Outcome {
        text: Some([tidy(&root.explain(0, analyze)), footer].concat()),
        notices: root.all().into_iter().flat_map(|node| node.operator.notices()).collect(),
        ..Outcome::default()
    })
}
