//! The settings under which DataFusion plans and evaluates expressions.

use std::sync::{Arc, LazyLock};

use datafusion_common::DFSchema;
use datafusion_common::config::ConfigOptions;
use datafusion_expr::Expr;
use datafusion_expr::execution_props::ExecutionProps;
use datafusion_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion_physical_expr::{PhysicalExpr, create_physical_expr};
use thence_error::Result;

use crate::MapDataFusionError;

pub static OPTIONS: LazyLock<Arc<ConfigOptions>> = LazyLock::new(|| {
    let mut options = ConfigOptions::new();
    options.sql_parser.enable_ident_normalization = false;
    options.sql_parser.enable_subquery_sort_elimination = false;
    options.sql_parser.map_string_types_to_utf8view = false;
    options.sql_parser.default_null_ordering = "nulls_last".to_owned();
    Arc::new(options)
});

pub fn properties() -> ExecutionProps {
    let mut properties = ExecutionProps::new();
    properties.mark_start_execution(OPTIONS.clone());
    properties
}

pub fn physical(expr: &Expr, schema: &DFSchema) -> Result<Arc<dyn PhysicalExpr>> {
    create_physical_expr(expr, schema, &properties(), &PhysicalPlanningContext::default())
        .map_df_err()
}
