//! Running a compiled plan, again if one of its assumptions fails.

use std::sync::{Arc, Mutex};

use arrow::array::{ArrayRef, RecordBatch};
use datafusion_expr::LogicalPlan;
use thence_error::{Error, ErrorKind, Result, Retry, lock};
use thence_join::TickWidth;
use thence_runtime::{Pool, Progress, Resources, RetryLog, SpillBudget, then};

use crate::context::{BatchSize, ScanContext};
use crate::decoded::SharedColumns;
use crate::right_sides::shared_rights;
use crate::scan::Scan;
use crate::{AsOfJoin, Batch, Node, QueryContext, Rejected};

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

/// What a run does about rows that fail and assumptions that may.
#[derive(Clone, Copy)]
pub struct RunOptions {
    /// Whether a row that fails is collected as a rejected row, instead of stopping the job.
    pub rejects_bad_rows: bool,
    /// Whether a plan may speculate, and give rows that turn out wrong. If not, a plan that starts
    /// again gives the same rows.
    pub may_retry: bool,
}

impl RunOptions {
    /// A row that fails stops the query, and a plan may speculate.
    pub const STRICT: Self = Self { rejects_bad_rows: false, may_retry: true };
}

/// What the queries of one statement run on.
pub struct Runner {
    pub pool: Arc<Pool>,
    pub progress: Arc<Progress>,
    pub options: RunOptions,
    pub(crate) rejected: Arc<Mutex<Rejected>>,
    pub retries: RetryLog,
    /// The cluster that runs the queries that planning needs, if this runner does not.
    pub remote: Option<Arc<dyn RemoteRunner>>,
}

impl Runner {
    pub fn new(pool: Arc<Pool>, progress: Arc<Progress>, options: RunOptions) -> Self {
        Self {
            pool,
            progress,
            options,
            rejected: Arc::default(),
            retries: RetryLog::default(),
            remote: None,
        }
    }

    /// Returns a runner with the same settings that sends nothing to a cluster.
    pub fn local(&self) -> Self {
        Self::new(self.pool.clone(), self.progress.clone(), self.options)
    }

    pub fn with_remote(&self, remote: Arc<dyn RemoteRunner>) -> Self {
        Self { remote: Some(remote), ..self.local() }
    }

    /// Returns a runner on the same pool, on which a row that fails stops the query.
    pub fn strict(&self) -> Self {
        Self::new(self.pool.clone(), self.progress.clone(), RunOptions::STRICT)
    }

    pub fn take_rejected(&self) -> Rejected {
        std::mem::take(&mut lock(&self.rejected))
    }

    /// Returns the context for one attempt to run `root`, and starts the progress counter.
    pub(crate) fn context(&self, root: &Node, tick_width: TickWidth) -> QueryContext {
        let nodes = root.all();
        let whole = &self.pool.resources;
        let holders = nodes.iter().filter(|node| node.operator.holds_table()).count().max(1);
        let leaves =
            nodes.iter().filter(|node| node.inputs.is_empty()).filter_map(|node| node.size);
        self.progress.start(leaves.map(|size| size.rows).fold(0, u64::saturating_add));
        let scans = nodes.iter().filter_map(|node| node.operator::<Scan>());
        let joins = nodes.iter().filter_map(|node| node.operator::<AsOfJoin>());
        QueryContext {
            shared_rights: shared_rights(joins.filter_map(|join| join.right_side)),
            shared_columns: SharedColumns::new(scans.flat_map(Scan::stored_columns), whole),
            pool: self.pool.clone(),
            progress: self.progress.clone(),
            unwatched: Progress::default(),
            spill_budget: SpillBudget::of(whole),
            share: share(whole, holders),
            tick_width,
            may_retry: self.options.may_retry,
            rejects_bad_rows: self.options.rejects_bad_rows,
            rejected: Arc::default(),
            tallies: Mutex::default(),
        }
    }

    /// Runs `root` into `take`, in large batches. If the plan starts again, so does `take`.
    pub(crate) fn feed<T>(
        &self,
        root: &Node,
        mut take: impl FnMut(&mut dyn Iterator<Item = Result<RecordBatch>>) -> Result<T>,
    ) -> Result<(T, QueryContext)> {
        self.run(root, |root, cx| {
            take(
                &mut cx
                    .workers
                    .run(then(root.scan(cx.with_batches(BatchSize::Large))?, |batch: Batch| {
                        batch.record()
                    })),
            )
        })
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
            let query = self.context(root, TickWidth::after(earlier));
            let taken = self.pool.scope(|workers| {
                take(root, ScanContext { workers, query: &query, batch_size: BatchSize::Small })
            });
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
                    lock(&self.rejected).absorb(std::mem::take(&mut lock(&query.rejected)))?;
                    Ok((taken, query))
                }
            }
        })
    }
}

/// The resources of each of `holders` operators that divide the memory between them.
fn share(whole: &Resources, holders: usize) -> Resources {
    let part_bytes = whole.part_bytes.min(whole.memory / holders / 8);
    Resources { memory: whole.memory / holders, part_bytes, ..whole.clone() }
}
