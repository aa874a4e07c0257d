//! Hiding a finished plan from DataFusion while it plans the query around it.
//!
//! For each column that a `SELECT` names, DataFusion walks the whole plan beneath it, so a chain of
//! steps would take quadratic time. It is therefore given a [sealed] leaf with the plan's columns. The
//! [wrapper](super::query::wrap) around a query only repeats those columns, so from it a
//! [wide](is_wide) plan is [hidden] behind one column.

use std::sync::Arc;

use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{DFSchemaRef, Result};
use datafusion_expr::{
    Expr, Extension, Limit, LogicalPlan, LogicalPlanBuilder, UserDefinedLogicalNodeCore, lit,
};
use sqlparser::ast::{Query, SetExpr, TableFactor};

use super::internal::InternalName;
use crate::logical::extension;
use crate::logical::wide::{is_wide, projection};

/// The name of the one column of a wide relation that is [hidden].
const STAND_IN: &str = "\0wide";

/// Lets the body of a wrapped query be [hidden] from its wrapper.
pub(super) fn allow_hiding(query: &mut Query) {
    if let SetExpr::Select(wrapper) = &mut *query.body
        && let TableFactor::Derived { alias: Some(alias), .. } = &mut wrapper.from[0].relation
        && query.pipe_operators.is_empty()
    {
        alias.name = InternalName::RestoredQuery.at(alias.name.span);
    }
}

/// Hides the body of a query from its wrapper.
pub(super) fn hidden(body: LogicalPlan) -> Result<LogicalPlan> {
    if !is_wide(&body) {
        return Ok(sealed(body));
    }
    projection(vec![lit(true).alias(STAND_IN)], sealed(body).into())
}

/// Undoes [`hidden`], keeping the `LIMIT` and the alias that DataFusion has put around the body.
pub(super) fn restored(plan: LogicalPlan) -> Result<LogicalPlan> {
    if !matches!(&plan.schema().fields()[..], [only] if only.name() == STAND_IN) {
        return unsealed(plan);
    }
    let inside = |input| restored(Arc::unwrap_or_clone(input));
    match plan {
        LogicalPlan::Projection(projection) => inside(projection.input),
        LogicalPlan::Limit(limit) => {
            Ok(LogicalPlan::Limit(Limit { input: inside(limit.input)?.into(), ..limit }))
        }
        LogicalPlan::SubqueryAlias(named) => {
            LogicalPlanBuilder::from(inside(named.input)?).alias(named.alias)?.build()
        }
        other => Ok(other),
    }
}

/// Makes `plan` look like a leaf.
pub(super) fn sealed(plan: LogicalPlan) -> LogicalPlan {
    if plan.inputs().is_empty() {
        return plan;
    }
    LogicalPlan::Extension(Extension { node: Arc::new(Sealed(plan)) })
}

/// Undoes [`sealed`] beneath the nodes that DataFusion has added.
pub(super) fn unsealed(plan: LogicalPlan) -> Result<LogicalPlan> {
    let open = |node: LogicalPlan| {
        Ok(match extension::<Sealed>(&node) {
            Some(Sealed(inside)) => Transformed::new(inside.clone(), true, TreeNodeRecursion::Jump),
            None => Transformed::no(node),
        })
    };
    Ok(plan.transform_down(open)?.data)
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Hash)]
struct Sealed(LogicalPlan);

impl UserDefinedLogicalNodeCore for Sealed {
    fn name(&self) -> &str {
        "Sealed"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        Vec::new()
    }

    fn schema(&self) -> &DFSchemaRef {
        self.0.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Sealed")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, _: Vec<LogicalPlan>) -> Result<Self> {
        Ok(self.clone())
    }
}
