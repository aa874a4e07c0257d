//! The settings under which DataFusion plans and evaluates expressions.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::Operator::{Minus, Plus};
use datafusion_expr::execution_props::ExecutionProps;
use datafusion_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion_expr::{BinaryExpr, Expr, ExprSchemable};
use datafusion_physical_expr::{PhysicalExpr, create_physical_expr};
use thence_error::Result;

use crate::short_decimals::quickened;

use crate::calendar::fixed_ticks;
use crate::{BUILT_IN, EARLIER, LATER, MapDataFusionError, OPTIONS};

pub fn properties() -> ExecutionProps {
    let mut properties = ExecutionProps::new();
    properties.mark_start_execution(OPTIONS.clone());
    properties
}

/// Replaces a timestamp plus or minus a fixed length with our function. Arrow would take each row
/// through a calendar, which costs more than an as-of join of it.
fn without_calendar(term: Expr, schema: &DFSchema) -> Transformed<Expr> {
    if let Expr::BinaryExpr(BinaryExpr { left, op: op @ (Plus | Minus), right }) = &term
        && let Some(ScalarValue::IntervalMonthDayNano(Some(span))) = right.as_literal()
        && let Ok(time @ DataType::Timestamp(..)) = left.get_type(schema)
        && fixed_ticks(*span, &time).is_some()
    {
        let function = &BUILT_IN.scalar[if *op == Plus { LATER } else { EARLIER }];
        return Transformed::yes(function.call(vec![(**left).clone(), (**right).clone()]));
    }
    Transformed::no(term)
}

pub fn physical(expr: &Expr, schema: &DFSchema) -> Result<Arc<dyn PhysicalExpr>> {
    let expr = expr.clone().transform_up(|term| Ok(without_calendar(term, schema))).map_df_err()?;
    create_physical_expr(&expr.data, schema, &properties(), &PhysicalPlanningContext::default())
        .and_then(|planned| {
            let planned = planned.transform_up(|term| Ok(crate::attempts::catching(term)))?.data;
            Ok(planned.transform_up(|term| Ok(quickened(term, schema.as_arrow())))?.data)
        })
        .map_df_err()
}
