//! Stopping the optimizer, which can take seconds over a very large query.

use std::sync::Arc;

use datafusion_common::Result;
use datafusion_common::tree_node::Transformed;
use datafusion_expr::LogicalPlan;
use datafusion_optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use thence_functions::external;
use thence_runtime::cancellation::check_cancelled;

pub type SharedRule = Arc<dyn OptimizerRule + Send + Sync>;

/// Wraps a rule so that it fails at its next node once the statement is cancelled.
pub fn cancellable(rule: SharedRule) -> SharedRule {
    Arc::new(CancellableRule(rule))
}

#[derive(Debug)]
struct CancellableRule(SharedRule);

impl OptimizerRule for CancellableRule {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.0.apply_order()
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        check_cancelled().map_err(external)?;
        self.0.rewrite(plan, config)
    }
}
