//! Saving and restoring accumulators, one by one.

use datafusion_common::ScalarValue;
use datafusion_expr::Accumulator;
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use thence_error::Result;
use thence_exec::{accumulator, current_state};
use thence_functions::MapDataFusionError;

pub type Boxed = Box<dyn Accumulator>;

pub fn resumed(function: &AggregateFunctionExpr, state: &[ScalarValue]) -> Result<Boxed> {
    let arrays =
        state.iter().map(|value| value.to_array().map_df_err()).collect::<Result<Vec<_>>>()?;
    let mut fresh = accumulator(function)?;
    fresh.merge_batch(&current_state(function, &arrays)?).map_df_err()?;
    Ok(fresh)
}

/// Returns an accumulator's state. Taking it may empty the accumulator, so the accumulator is
/// replaced by one rebuilt from that state.
pub fn state(
    accumulator: &mut Boxed,
    function: &AggregateFunctionExpr,
) -> Result<Vec<ScalarValue>> {
    let state = accumulator.state().map_df_err()?;
    *accumulator = resumed(function, &state)?;
    Ok(state)
}
