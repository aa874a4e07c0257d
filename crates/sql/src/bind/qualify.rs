//! A `QUALIFY` that calls no window function itself, which DataFusion would refuse.
//!
//! While it is planned, it is joined to a test of one of the `SELECT` list's window functions. That
//! places it after them all, and the test is then taken out again.

use std::ops::ControlFlow;

use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_expr::{BinaryExpr, Filter, LogicalPlan};
use sqlparser::ast::{BinaryOperator, Expr, Function, Query, Visit, Visitor};
use thence_files::Result;

use crate::error::MapDataFusionError;
use crate::syntax::terms;

/// Finds a call of a window function that is not in a subquery.
struct FirstWindow {
    queries: usize,
}

impl Visitor for FirstWindow {
    type Break = Box<Expr>;

    fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<Self::Break> {
        self.queries += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<Self::Break> {
        self.queries -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Self::Break> {
        match expr {
            Expr::Function(Function { over: Some(_), .. }) if self.queries == 0 => {
                ControlFlow::Break(expr.clone().into())
            }
            _ => ControlFlow::Continue(()),
        }
    }
}

fn first_window(expr: &Expr) -> Option<Box<Expr>> {
    expr.visit(&mut FirstWindow { queries: 0 }).break_value()
}

/// Joins the test to a condition that needs it, and returns whether it did.
pub(super) fn anchor<'e>(condition: &mut Expr, mut items: impl Iterator<Item = &'e Expr>) -> bool {
    let Some(window) = items.find_map(first_window).filter(|_| first_window(condition).is_none())
    else {
        return false;
    };
    let left = Box::new(Expr::Nested(terms::take(condition).into()));
    *condition =
        Expr::BinaryOp { left, op: BinaryOperator::And, right: Expr::IsNull(window).into() };
    true
}

/// Takes the test out of the plan of the `SELECT`, whose first filter is its `QUALIFY`.
pub(super) fn release(plan: LogicalPlan) -> Result<LogicalPlan> {
    let released = plan.transform_down(|plan| match plan {
        LogicalPlan::Filter(Filter {
            predicate: datafusion_expr::Expr::BinaryExpr(BinaryExpr { left, .. }),
            input,
            ..
        }) => {
            let filter = LogicalPlan::Filter(Filter::try_new(*left, input)?);
            Ok(Transformed::new(filter, true, TreeNodeRecursion::Stop))
        }
        other => Ok(Transformed::no(other)),
    });
    Ok(released.map_df_err()?.data)
}
