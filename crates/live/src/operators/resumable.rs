//! Saving and restoring accumulators, one by one.

use arrow::array::ArrayRef;
use datafusion_common::ScalarValue;
use datafusion_expr::Accumulator;
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use thence_error::Result;
use thence_exec::{Aggregate, accumulator, current_state};
use thence_functions::MapDataFusionError;

pub type Boxed = Box<dyn Accumulator>;

pub fn resumed(function: &AggregateFunctionExpr, state: &[ScalarValue]) -> Result<Boxed> {
    from_row(function, &current_state(function, &arrays(state)?)?, 0)
}

/// As [`resumed`], for an aggregate of a group.
pub fn of_group(aggregate: &Aggregate, state: &[ScalarValue]) -> Result<Boxed> {
    let mut fresh = aggregate.accumulator()?;
    fresh.merge_batch(&aggregate.current_state(&arrays(state)?)?).map_df_err()?;
    Ok(fresh)
}

fn arrays(state: &[ScalarValue]) -> Result<Vec<ArrayRef>> {
    state.iter().map(|value| value.to_array().map_df_err()).collect()
}

/// Returns the accumulator whose state is one `row` of `states`, which have the current types.
pub fn from_row(
    function: &AggregateFunctionExpr,
    states: &[ArrayRef],
    row: usize,
) -> Result<Boxed> {
    let state: Vec<ArrayRef> = states.iter().map(|column| column.slice(row, 1)).collect();
    let mut fresh = accumulator(function)?;
    fresh.merge_batch(&state).map_df_err()?;
    Ok(fresh)
}

/// Returns an accumulator's state. Taking it may empty the accumulator, so the accumulator is
/// replaced by the one that `resume` makes of that state.
pub fn state(
    accumulator: &mut Boxed,
    resume: impl FnOnce(&[ScalarValue]) -> Result<Boxed>,
) -> Result<Vec<ScalarValue>> {
    let state = accumulator.state().map_df_err()?;
    *accumulator = resume(&state)?;
    Ok(state)
}
