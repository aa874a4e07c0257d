//! What a statement is bound against, and the values that binding asks the engine for.

use std::sync::Arc;

use arrow::array::ArrayRef;
use datafusion_common::ScalarValue;
use datafusion_expr::{Expr, LogicalPlan};
use thence_error::Result;
use thence_files::input::Frame;
use thence_functions::Caller;
use thence_join::{Midnights, Side, Timing};
use thence_parser::ScriptText;
use thence_runtime::Pool;

use crate::definitions::Definitions;
use crate::inputs::Inputs;
use crate::snapshot::Snapshot;
use crate::source::Cut;

/// Runs the plans, and reads the tables, whose results shape another plan.
pub trait Evaluator: Send + Sync {
    /// Returns the first column of a plan's first `max_rows` rows, as `PIVOT` needs for its columns.
    fn column(&self, plan: &LogicalPlan, max_rows: usize) -> Result<ArrayRef>;

    /// Returns the one value of a plan, or null if it has no row.
    fn scalar(&self, plan: &LogicalPlan) -> Result<ScalarValue>;

    /// Feeds one side's times to `midnights`, until a known time has a time of day.
    fn watch_times(
        &self,
        rows: &LogicalPlan,
        time: &Expr,
        side: Side,
        timing: &Timing,
        midnights: &Midnights,
    ) -> Result<()>;

    /// Returns the table in `folder` as the statement sees it, which is the same at each call.
    fn snapshot(&self, folder: &str) -> Result<Snapshot>;

    /// As [`Self::snapshot`], for a table whose rows the plan will read.
    fn scanned_snapshot(&self, folder: &str) -> Result<Snapshot>;

    /// Returns the rows of `system.<name>`, and any notices for the user.
    fn system_table(&self, name: &str) -> Result<(Frame, Vec<String>)>;
}

/// What a statement can refer to.
#[derive(Clone)]
pub struct BindEnvironment {
    pub definitions: Definitions,
    pub inputs: Arc<Inputs>,
    pub evaluator: Arc<dyn Evaluator>,
    /// The workers that open files and infer their types.
    pub pool: Arc<Pool>,
    /// Whether a row that fails is collected as a rejected row, instead of stopping the job.
    pub rejects_bad_rows: bool,
    /// The script that the statement is in.
    pub text: Arc<ScriptText>,
    pub caller: Option<Caller>,
    pub cut: Option<Cut>,
    /// Whether the plan will be read by someone who needs all its [sites](crate::logical::Site).
    pub inspects: bool,
}
