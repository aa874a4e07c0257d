//! The `ContextProvider` that gives DataFusion's planner our functions, options and hooks.

use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion_common::config::ConfigOptions;
use datafusion_common::{DFSchema, TableReference, plan_err};
use datafusion_expr::planner::{
    ContextProvider, ExprPlanner, RelationPlanner, RelationPlannerContext, TypePlanner,
};
use datafusion_expr::{
    AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, ScalarUDF, TableSource, WindowUDF,
};
use datafusion_sql::planner::{PlannerContext, SqlToRel, object_name_to_table_reference};
use sqlparser::ast;
use sqlparser::ast::{Query, Statement, TableFactor};
use thence_error::Result;
use thence_functions::types::Types;
use thence_functions::{BUILT_IN, MapDataFusionError};
use thence_parser::terms;

use super::operators::Operators;
use super::{BindEnvironment, BinderState, Hook, hiding, query};
use crate::logical::WorkTable;

static PLANNERS: LazyLock<Vec<Arc<dyn ExprPlanner>>> = LazyLock::new(|| {
    vec![
        Arc::new(Operators),
        Arc::new(datafusion_functions::core::planner::CoreFunctionPlanner::default()),
        Arc::new(datafusion_functions_nested::planner::NestedFunctionPlanner),
        Arc::new(datafusion_functions::unicode::planner::UnicodeFunctionPlanner),
        Arc::new(datafusion_functions_aggregate::planner::AggregateFunctionPlanner),
        Arc::new(datafusion_functions_window::planner::WindowFunctionPlanner),
    ]
});

pub(super) struct Provider {
    state: Option<Arc<BinderState>>,
    hooks: Vec<Arc<dyn RelationPlanner>>,
}

impl Provider {
    pub fn new(state: Arc<BinderState>) -> Self {
        Self { hooks: vec![Arc::new(Hook(state.clone()))], state: Some(state) }
    }

    /// Plans a query that sees no `WITH` but its own.
    pub fn plan(&self, query: Query) -> Result<LogicalPlan> {
        self.plan_with_placeholders(query, &[])
    }

    /// As [`Self::plan`], with the type of each of the query's placeholders.
    pub fn plan_with_placeholders(
        &self,
        mut query: Query,
        types: &[Option<DataType>],
    ) -> Result<LogicalPlan> {
        query::wrap(&mut query)?;
        hiding::allow_hiding(&mut query);
        let field = |data_type: &DataType| Arc::new(Field::new("", data_type.clone(), false));
        let fields = types.iter().map(|data_type| data_type.as_ref().map(field));
        let mut context = PlannerContext::new().with_prepare_param_data_types(fields.collect());
        let statement = Statement::Query(Box::new(query));
        let plan = SqlToRel::new(self).sql_statement_to_plan_with_context(statement, &mut context);
        plan.and_then(hiding::restored).map_df_err()
    }
}

/// The planning context for a binder that DataFusion has not called.
impl RelationPlannerContext for Provider {
    fn context_provider(&self) -> &dyn ContextProvider {
        self
    }

    fn plan(&mut self, relation: TableFactor) -> datafusion_common::Result<LogicalPlan> {
        let query = Box::new(terms::query(terms::all_of(relation)));
        SqlToRel::new(self).sql_statement_to_plan(Statement::Query(query))
    }

    fn sql_to_expr(
        &mut self,
        expr: ast::Expr,
        schema: &DFSchema,
    ) -> datafusion_common::Result<Expr> {
        SqlToRel::new(self).sql_to_expr(expr, schema, &mut PlannerContext::new())
    }

    fn sql_expr_to_logical_expr(
        &mut self,
        expr: ast::Expr,
        schema: &DFSchema,
    ) -> datafusion_common::Result<Expr> {
        self.sql_to_expr(expr, schema)
    }

    fn normalize_ident(&self, ident: ast::Ident) -> String {
        ident.value
    }

    fn object_name_to_table_reference(
        &self,
        name: ast::ObjectName,
    ) -> datafusion_common::Result<TableReference> {
        object_name_to_table_reference(name, false)
    }
}

/// Returns the Arrow type for a parsed SQL type.
pub fn data_type(named: ast::DataType) -> Result<DataType> {
    let planned = SqlToRel::new(&Provider { state: None, hooks: Vec::new() }).sql_to_expr(
        terms::cast(terms::null(), named),
        &DFSchema::empty(),
        &mut PlannerContext::new(),
    );
    datafusion_expr::ExprSchemable::get_type(&planned.map_df_err()?, &DFSchema::empty())
        .map_df_err()
}

type SourceResult = datafusion_common::Result<Arc<dyn TableSource>>;

impl ContextProvider for Provider {
    /// Always fails, since the binder finds files and views itself.
    fn get_table_source(&self, name: TableReference) -> SourceResult {
        plan_err!("there is no table {name}")
    }

    fn create_cte_work_table(&self, name: &str, schema: SchemaRef) -> SourceResult {
        Ok(Arc::new(WorkTable::new(name, &schema)))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &PLANNERS
    }

    fn get_relation_planners(&self) -> &[Arc<dyn RelationPlanner>] {
        &self.hooks
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(Types))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        let BindEnvironment { definitions, caller, .. } = &self.state.as_ref()?.environment;
        let foreign = definitions.foreign.get(name).zip(caller.clone());
        let foreign = foreign.map(|(function, caller)| {
            Arc::new(thence_functions::foreign(function.clone(), caller))
        });
        foreign.or_else(|| {
            BUILT_IN.scalar.get(name).or_else(|| definitions.scripts.get(name)).cloned()
        })
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        BUILT_IN.higher_order.get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        BUILT_IN.aggregate.get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        BUILT_IN.window.get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        &thence_functions::OPTIONS
    }

    // These serve DataFusion's suggestions, and the binder makes its own.
    fn udf_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udaf_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udwf_names(&self) -> Vec<String> {
        Vec::new()
    }
}
