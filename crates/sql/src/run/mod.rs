//! Running a plan: in order, on all cores, in bounded memory.
//!
//! An operator gives its rows as a sequence of *tasks*, each of which makes one [`Batch`]. An
//! operator that works row by row adds its work to the end of each task, so a worker takes a piece
//! of a file through parsing, filters, lookups and encoding while it is in the cache. Whoever needs
//! the batches takes them from the pool in sequence, and that alone keeps the order.
//!
//! An operator that must see all its input holds it in [`thence_files::Buckets`], which spill. If
//! it partitions rows by key, it numbers them first, and a [`sorter`] puts its results back in
//! order.

mod accumulation;
mod accumulators;
mod asof;
mod batch;
mod compile;
mod expression;
mod group;
mod job;
mod join;
mod join_table;
mod keys;
mod node;
mod one_group;
mod pacing;
mod passthrough;
mod piecewise;
mod positional;
mod received;
mod recursion;
mod rejects;
mod rows;
mod scan;
mod sink;
mod sort;
mod sorter;
mod spool;
mod table;
mod unnest;
mod versions;
mod watermark;
mod window;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use arrow::array::{ArrayRef, new_empty_array};
use arrow::compute::concat;
use datafusion_common::ScalarValue;
use datafusion_expr::{LogicalPlan, LogicalPlanBuilder};
pub use thence_files::lock;
use thence_files::{ErrorKind, Pool, Result, then};
use thence_join::Progress;

pub use self::accumulation::{accumulator, current_state, first_appearances, fitted};
pub use self::asof::{AsOf, Times};
pub use self::batch::{Batch, Column, Lineage, Places, record};
pub(crate) use self::compile::Compiler;
pub use self::expression::{Expression, as_expected, exactly, with_types};
pub use self::group::{Group, Groups};
pub use self::job::QueryContext;
use self::job::ScanContext;
pub use self::join::Join;
pub use self::keys::KeyColumns;
pub use self::node::{Node, flatten};
pub use self::passthrough::PassthroughColumns;
pub use self::piecewise::Piecewise;
pub use self::received::{Received, Said};
pub use self::rejects::{Rejected, Rejects};
pub use self::scan::read_part;
pub use self::sink::{feed, partition_rows, write};
pub use self::watermark::{from_ticks, ticks, watermarks};
pub use self::window::{Carry, Sorted, Window, WindowCall};
use crate::Outcome;
use crate::cluster::Remote;
use crate::error::{MapDataFusionError, several_rows, tidy};

/// What the queries of one statement run on.
pub struct Engine {
    pub pool: Arc<Pool>,
    progress: Arc<Progress>,
    /// Whether a row that fails is collected as a rejected row, instead of stopping the job.
    pub rejects_bad_rows: bool,
    /// Whether a plan may speculate, and give rows that turn out wrong. If not, a plan that starts
    /// again gives the same rows.
    pub may_retry: bool,
    rejected: Arc<Mutex<Rejected>>,
    /// The cluster that runs the queries that planning needs, if this engine does not.
    pub(crate) remote: Option<Arc<Remote>>,
}

impl Engine {
    pub fn new(
        pool: Arc<Pool>,
        progress: Arc<Progress>,
        rejects_bad_rows: bool,
        may_retry: bool,
    ) -> Self {
        Self { pool, progress, rejects_bad_rows, may_retry, rejected: Arc::default(), remote: None }
    }

    /// Returns an engine with the same settings that sends nothing to a cluster.
    pub(crate) fn local(&self) -> Self {
        Self::new(self.pool.clone(), self.progress.clone(), self.rejects_bad_rows, self.may_retry)
    }

    pub(crate) fn with_remote(&self, remote: Arc<Remote>) -> Self {
        Self { remote: Some(remote), ..self.local() }
    }

    /// Returns an engine on the same pool, on which a row that fails stops the job.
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
    fn run<T>(
        &self,
        root: &Node,
        mut take: impl for<'s, 'a> FnMut(&'a Node, ScanContext<'s, 'a>) -> Result<T>,
    ) -> Result<(T, QueryContext)> {
        let mut wide = false;
        loop {
            let job = QueryContext::new(self, root, wide);
            let taken = self
                .pool
                .scope(|workers| take(root, ScanContext { workers, job: &job, coarse: false }));
            // Every operator must learn of the end, so this does not stop at the first.
            let must_retry =
                root.all().into_iter().filter(|node| node.operator.must_retry()).count();
            match taken {
                Err(error) if error.kind == ErrorKind::Overflow && !wide => wide = true,
                Err(error) if error.kind == ErrorKind::Restart => {}
                Err(error) if must_retry == 0 || error.kind != ErrorKind::Query => {
                    return Err(error);
                }
                Ok(taken) if must_retry == 0 => {
                    lock(&self.rejected).absorb(std::mem::take(&mut lock(&job.rejected)))?;
                    return Ok((taken, job));
                }
                _ => {}
            }
        }
    }
}

/// Runs a plan, and returns the first column of its first `max_rows` rows.
pub fn column(plan: &LogicalPlan, engine: &Engine, max_rows: usize) -> Result<ArrayRef> {
    let first = LogicalPlanBuilder::from(plan.clone())
        .limit(0, Some(max_rows))
        .and_then(LogicalPlanBuilder::build)
        .map_df_err()?;
    engine
        .remote
        .as_ref()
        .map_or_else(|| first_column(&first, engine), |remote| remote.ask(&first, engine))
}

pub(crate) fn first_column(plan: &LogicalPlan, engine: &Engine) -> Result<ArrayRef> {
    let root = Compiler::new(engine, None).compile(plan)?;
    let (mut arrays, _) = engine.run(&root, |root, cx| {
        cx.workers
            .run(then(root.scan(cx)?, |batch: Batch| batch.array(0)))
            .collect::<Result<Vec<_>>>()
    })?;
    arrays.push(new_empty_array(&root.outputs[0].data_type));
    Ok(concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
}

/// The one value of a plan, or null if it has no row.
pub fn scalar(plan: &LogicalPlan, engine: &Engine) -> Result<ScalarValue> {
    let values = column(plan, engine, 2)?;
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
pub fn explain(plan: &LogicalPlan, engine: &Engine, analyze: bool) -> Result<Outcome> {
    let root = Compiler::new(engine, None).compile(plan)?;
    let started = Instant::now();
    let mut footer = String::new();
    if analyze {
        let ((), job) = engine.run(&root, |root, cx| {
            cx.workers
                .run(then(root.scan(cx)?, |batch: Batch| batch.record()))
                .try_for_each(|batch| batch.map(drop))
        })?;
        let seconds = started.elapsed().as_secs_f64();
        let spilled = job.spill_budget.spilled() >> 20;
        footer = format!("{seconds:.3} s, {spilled} MB spilled\n");
    }
    Ok(Outcome {
        text: Some([tidy(&root.explain(0, analyze)), footer].concat()),
        notices: root.all().into_iter().flat_map(|node| node.operator.notices()).collect(),
        ..Outcome::default()
    })
}
