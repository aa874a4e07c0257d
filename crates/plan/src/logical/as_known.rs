//! The logical node of `FOR SYSTEM_TIME AS OF`, and the lifetimes that it runs on.
//!
//! A row's *lifetime* starts when it is usable, and ends when a later version or a deletion with
//! its identity is. A snapshot is then a range condition, which a join can serve for every outer
//! row at once:
//!
//! ```text
//! filings FOR SYSTEM_TIME AS OF p.date      since <= p.date AND (until IS NULL OR p.date < until)
//! ```
//!
//! Lifetimes are worked out before any filter or join, as a correction may move a row to another
//! key.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use datafusion_common::tree_node::Transformed;
use datafusion_common::{DFSchemaRef, Result, ScalarValue};
use datafusion_expr::expr::WindowFunction;
use datafusion_expr::{
    Expr, ExprFunctionExt, Extension, LogicalPlan, LogicalPlanBuilder, UserDefinedLogicalNodeCore,
    WindowFrame, WindowFrameBound, WindowFrameUnits, when,
};
use datafusion_functions_aggregate::min_max::min_udaf;

use super::extension;
use super::names::{Names, columns};

/// The rows of a source that were current at `time`, in their order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AsKnown {
    pub input: LogicalPlan,
    /// A constant, or an expression of an outer row.
    pub time: Expr,
    /// The first `time` at which a row is usable.
    pub usable: Expr,
    /// What orders the versions of one identity, before their position does.
    pub known: Expr,
    pub identity: Vec<Expr>,
    /// The test that a row ends the earlier rows with its identity. `None` if no row does.
    pub ends_earlier: Option<Expr>,
    pub is_deletion: Option<Expr>,
}

impl AsKnown {
    pub fn plan(self) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(self) })
    }

    /// The time as the query has it, which is never before the one that is read.
    pub fn written_time(&self) -> &Expr {
        super::as_written(&self.time)
    }

    /// Replaces each snapshot in `plan` with a filter on lifetimes.
    pub(super) fn lower(plan: LogicalPlan, names: &Names) -> Result<LogicalPlan> {
        let lower = |node: LogicalPlan| match extension::<Self>(&node) {
            Some(snapshot) => snapshot.lowered(names).map(Transformed::yes),
            None => Ok(Transformed::no(node)),
        };
        Ok(plan.transform_up_with_subqueries(lower)?.data)
    }

    fn lowered(&self, names: &Names) -> Result<LogicalPlan> {
        let Self { input, time, usable, known, identity, ends_earlier, is_deletion } = self.clone();
        let kept: Vec<Expr> = columns(input.schema()).collect();
        let (usable, since) = names.give(usable, "known since");
        let mut rows =
            LogicalPlanBuilder::from(input).project(kept.iter().cloned().chain([usable]))?;
        let has_begun = since.clone().lt_eq(time.clone());
        let mut tests = Vec::from_iter(is_deletion.map(|test| !test));
        if time.contains_outer() {
            tests.push(has_begun);
        } else {
            rows = rows.filter(has_begun)?;
        }
        if let Some(ends_earlier) = ends_earlier {
            let later_rows = WindowFrame::new_bounds(
                WindowFrameUnits::Rows,
                WindowFrameBound::Following(ScalarValue::UInt64(Some(1))),
                WindowFrameBound::Following(ScalarValue::UInt64(None)),
            );
            // The next version is not always the first to be usable: a bare date waits for its day
            // to end.
            let ends = when(ends_earlier, since).end()?;
            let first_end = Expr::from(WindowFunction::new(min_udaf(), vec![ends]))
                .partition_by(identity)
                .order_by(vec![known.sort(true, false)])
                .window_frame(later_rows)
                .build()?;
            let (first_end, until) = names.give(first_end, "current until");
            rows = rows.window([first_end])?;
            tests.push(until.clone().is_null().or(time.lt(until)));
        }
        if let Some(test) = tests.into_iter().reduce(Expr::and) {
            rows = rows.filter(test)?;
        }
        rows.project(kept)?.build()
    }

    fn exprs_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        [&mut self.time, &mut self.usable, &mut self.known]
            .into_iter()
            .chain(&mut self.identity)
            .chain(&mut self.ends_earlier)
            .chain(&mut self.is_deletion)
    }
}

impl PartialOrd for AsKnown {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl UserDefinedLogicalNodeCore for AsKnown {
    fn name(&self) -> &str {
        "AsKnown"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.input.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        self.clone().exprs_mut().map(std::mem::take).collect()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "As known at {}", self.time)
    }

    fn with_exprs_and_inputs(
        &self,
        exprs: Vec<Expr>,
        mut inputs: Vec<LogicalPlan>,
    ) -> Result<Self> {
        let mut changed = Self { input: inputs.remove(0), ..self.clone() };
        changed.exprs_mut().zip(exprs).for_each(|(expr, new)| *expr = new);
        Ok(changed)
    }
}
