//! The logical nodes of a stream: a watermark, and a `TRIGGER`. Neither changes a batch's rows.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::Field;
use datafusion_common::{DFSchema, DFSchemaRef};
use datafusion_expr::{Expr, ExprSchemable, Extension, LogicalPlan, UserDefinedLogicalNodeCore};
use thence_error::{Result, query_error};
use thence_functions::MapDataFusionError;
use thence_kernels::Pace;

use super::behind_barrier;

/// The column that `watermark()` stands for. No user can name it.
pub const WATERMARK: &str = "\nwatermark";

/// The node that derives a watermark from a time column. No filter is pushed beneath it, so the
/// watermark moves with every row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Watermarked {
    pub input: LogicalPlan,
    pub schema: DFSchemaRef,
    /// The time that the watermark follows. It must be a column.
    pub time: Expr,
    pub pace: Pace,
    /// Whether the node adds [`WATERMARK`] as a last column.
    pub shows: bool,
    /// Whether the watermark comes from a source's `known` option, and not from a function.
    pub is_declared: bool,
}

impl Watermarked {
    /// Makes the node of a watermark function, which adds no column.
    pub(crate) fn new(input: LogicalPlan, time: Expr, pace: Pace) -> Self {
        Self { schema: input.schema().clone(), input, time, pace, shows: false, is_declared: false }
    }

    pub(crate) fn plan(self) -> Result<LogicalPlan> {
        Ok(behind_barrier(self.settled().map_df_err()?))
    }

    /// Recomputes the schema from the input.
    pub fn settled(mut self) -> datafusion_common::Result<Self> {
        let input_schema = self.input.schema();
        let shown =
            (None, Arc::new(Field::new(WATERMARK, self.time.get_type(input_schema)?, true)));
        let fields = input_schema
            .iter()
            .map(|(table, field)| (table.cloned(), field.clone()))
            .chain(self.shows.then_some(shown));
        self.schema = Arc::new(DFSchema::new_with_metadata(fields.collect(), Default::default())?);
        Ok(self)
    }

    /// Returns the index of the time among the input's columns.
    pub fn column(&self) -> Result<usize> {
        self.input
            .schema()
            .index_of_column(
                self.time.try_as_col().ok_or_else(|| query_error("a watermark is on a column"))?,
            )
            .map_df_err()
    }
}

impl PartialOrd for Watermarked {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl UserDefinedLogicalNodeCore for Watermarked {
    fn name(&self) -> &str {
        "Watermark"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        vec![self.time.clone()]
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Watermark on {}", self.time)
    }

    fn with_exprs_and_inputs(
        &self,
        mut exprs: Vec<Expr>,
        mut inputs: Vec<LogicalPlan>,
    ) -> datafusion_common::Result<Self> {
        Self { input: inputs.remove(0), time: exprs.remove(0), ..self.clone() }.settled()
    }

    fn necessary_children_exprs(&self, output: &[usize]) -> Option<Vec<Vec<usize>>> {
        let width = self.input.schema().fields().len();
        let time = self.column().ok()?;
        Some(vec![(0..width).filter(|index| *index == time || output.contains(index)).collect()])
    }
}

/// When a `GROUP BY` emits its groups. It always does at the end of its input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Hash)]
pub struct Triggers {
    pub on_watermark: bool,
    pub counting: Option<u64>,
}

/// The input of a `GROUP BY` that has a `TRIGGER`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub struct Triggered {
    pub input: LogicalPlan,
    pub triggers: Triggers,
}

impl Triggered {
    pub fn plan(self) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(self) })
    }
}

impl UserDefinedLogicalNodeCore for Triggered {
    fn name(&self) -> &str {
        "Trigger"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.input.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Trigger")
    }

    fn with_exprs_and_inputs(
        &self,
        _: Vec<Expr>,
        mut inputs: Vec<LogicalPlan>,
    ) -> datafusion_common::Result<Self> {
        Ok(Self { input: inputs.remove(0), triggers: self.triggers })
    }

    fn necessary_children_exprs(&self, output: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![output.to_vec()])
    }
}
