//! The logical node of `POSITIONAL JOIN`.

use std::cmp::Ordering;
use std::fmt;

use datafusion_common::DFSchemaRef;
use datafusion_expr::{Expr, LogicalPlan, UserDefinedLogicalNodeCore};
use thence_functions::MapDataFusionError;

use super::{behind_barrier, by_side, side_by_side};

/// A join that pairs the rows of its two inputs by their position.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Positional {
    pub inputs: [LogicalPlan; 2],
    schema: DFSchemaRef,
}

impl Positional {
    pub fn plan(inputs: [LogicalPlan; 2]) -> thence_error::Result<LogicalPlan> {
        Ok(behind_barrier(Self { schema: side_by_side(&inputs).map_df_err()?, inputs }))
    }
}

impl PartialOrd for Positional {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.inputs.partial_cmp(&other.inputs)
    }
}

impl UserDefinedLogicalNodeCore for Positional {
    fn name(&self) -> &str {
        "PositionalJoin"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.inputs.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Positional join")
    }

    fn with_exprs_and_inputs(
        &self,
        _: Vec<Expr>,
        inputs: Vec<LogicalPlan>,
    ) -> datafusion_common::Result<Self> {
        let inputs = inputs.try_into().expect("rules keep the number of inputs");
        Ok(Self { schema: side_by_side(&inputs)?, inputs })
    }

    fn necessary_children_exprs(&self, output: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(by_side(&self.inputs, output.to_vec()))
    }
}
