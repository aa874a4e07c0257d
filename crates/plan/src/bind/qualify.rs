//! Plans a `QUALIFY` that calls no window function itself, which DataFusion would refuse.
//!
//! During planning, a test of one of the `SELECT` list's window functions is added to the condition
//! with `AND`. That puts the filter after them all, and the test is then taken out again.

use std::ops::ControlFlow;

use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_expr::{BinaryExpr, Filter, LogicalPlan};
use sqlparser::ast::{BinaryOperator, Expr, Function, Query, Visit, Visitor};
use thence_error::Result;
use thence_functions::MapDataFusionError;
use thence_parser::terms;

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

/// Adds a test of a window function in `items` to a condition that calls none. Returns whether it
/// did.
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

/// Removes the test that [`anchor`] added from the plan of the `SELECT`, whose first filter is its
/// `QUALIFY`.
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
