//! The right sides that several as-of joins of one plan have in common.

use std::sync::{Arc, OnceLock};

use arrow::datatypes::DataType;
use thence_join::{Arrangements, Terms};
use thence_plan::logical::Rows;
use thence_runtime::Buckets;

/// All that decides how a join reads and arranges its right rows.
#[derive(PartialEq)]
pub struct RightSide {
    /// The rows, with their keys and times.
    pub rows: Rows,
    pub nulls_match: Vec<bool>,
    pub payload: Vec<usize>,
    pub terms: Terms,
    /// The type of the left time, which decides the axis.
    pub at: DataType,
}

/// What the joins to one [`RightSide`] share during one run.
#[derive(Default)]
pub struct SharedRight {
    /// The rows, if they are costly to compute again.
    pub spooled: OnceLock<Arc<Buckets>>,
    pub arrangements: Arrangements,
}

/// Makes the state for each right side that several joins have. `sides` has the number of each join's.
pub fn shared_rights(sides: impl Iterator<Item = usize>) -> Vec<Option<SharedRight>> {
    let mut joins = Vec::new();
    for side in sides {
        joins.resize(joins.len().max(side + 1), 0);
        joins[side] += 1;
    }
    joins.into_iter().map(|count| (count > 1).then(SharedRight::default)).collect()
}
