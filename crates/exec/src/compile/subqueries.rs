//! Compiling and running a plan whose values another plan needs.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array};
use arrow::compute::concat;
use datafusion_common::ScalarValue;
use datafusion_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use thence_error::Result;
use thence_files::Fault;
use thence_functions::{MapDataFusionError, several_rows};
use thence_join::{Midnights, Side, Timing};
use thence_plan::logical;
use thence_runtime::{Pool, then};

use super::Compiler;
use crate::{Batch, RunOptions, Runner};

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

/// Feeds one side's times to `midnights`, until a known time has a time of day.
pub fn watch_times(
    rows: &LogicalPlan,
    time: &Expr,
    side: Side,
    timing: &Timing,
    midnights: &Midnights,
    pool: &Arc<Pool>,
) -> Result<()> {
    let times = LogicalPlanBuilder::from(rows.clone()).project([time.clone()]).map_df_err()?;
    // A row that cannot be read is for the query itself to report.
    let runner = Runner::new(
        pool.clone(),
        Arc::default(),
        RunOptions { rejects_bad_rows: true, may_retry: true },
    );
    let times = logical::optimize(times.build().map_df_err()?)?;
    let root = Compiler::new(&runner, None).compile(&times)?;
    let watch = runner.feed(&root, |batches| {
        while !midnights.is_settled()
            && let Some(batch) = batches.next()
        {
            let locate_error = |fault: Fault| fault.error;
            let clock = if side == Side::Left { &timing.at } else { &timing.known };
            let (ticks, valid) = clock.ticks::<i128>(batch?.column(0), 0, &locate_error)?;
            match side {
                Side::Left => midnights.see_at(clock, &ticks, valid.as_ref()),
                Side::Right => midnights.see_known(clock, &ticks, valid.as_ref()),
            }
        }
        Ok(())
    });
    watch.map(drop)
}
