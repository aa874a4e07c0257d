//! Saving and restoring DataFusion's accumulators, one by one.

use datafusion_common::ScalarValue;
use datafusion_expr::Accumulator;
use thence_files::Result;
use thence_sql::Ours;

pub type Boxed = Box<dyn Accumulator>;

pub fn resumed(mut fresh: Boxed, state: &[ScalarValue]) -> Result<Boxed> {
    let arrays = state.iter().map(|value| value.to_array().ours()).collect::<Result<Vec<_>>>()?;
    fresh.merge_batch(&arrays).ours()?;
    Ok(fresh)
}

/// Asking for a state may empty the accumulator, so a fresh one takes its place.
pub fn state(accumulator: &mut Boxed, fresh: Boxed) -> Result<Vec<ScalarValue>> {
    let state = accumulator.state().ours()?;
    *accumulator = resumed(fresh, &state)?;
    Ok(state)
}
