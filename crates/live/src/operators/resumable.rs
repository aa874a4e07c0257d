//! Saving and restoring accumulators, one by one.

use datafusion_common::ScalarValue;
use datafusion_expr::Accumulator;
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use thence_files::Result;
use thence_sql::MapDataFusionError;
use thence_sql::run::{accumulator, current_state};

pub type Boxed = Box<dyn Accumulator>;

pub fn resumed(function: &AggregateFunctionExpr, state: &[ScalarValue]) -> Result<Boxed> {
    let arrays =
        state.iter().map(|value| value.to_array().map_df_err()).collect::<Result<Vec<_>>>()?;
    let mut fresh = accumulator(function)?;
    fresh.merge_batch(&current_state(function, &arrays)?).map_df_err()?;
    Ok(fresh)
}

/// Asking for a state may empty the accumulator, so a fresh one takes its place.
pub fn state(
    accumulator: &mut Boxed,
    function: &AggregateFunctionExpr,
) -> Result<Vec<ScalarValue>> {
    let state = accumulator.state().map_df_err()?;
    *accumulator = resumed(function, &state)?;
    Ok(state)
}
