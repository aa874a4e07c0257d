//! Logical plans: our own nodes, and those of DataFusion's rules that are safe to run.

mod as_known;
mod asof;
mod build_side;
mod cancellable;
mod carrying;
mod coercion;
mod comparisons;
mod conditions;
mod corrections;
mod correlated;
mod dependent;
mod derived;
mod frames;
mod join_order;
mod lineage;
mod membership;
mod names;
mod positional;
pub mod provenance;
mod pruning;
mod pushdown;
mod range_join;
mod roles;
mod rules;
mod sameness;
mod session_zone;
mod sharing;
mod site;
mod size;
mod sort_keys;
mod sources;
mod strictness;
mod watermarked;
pub mod wide;
mod wide_rules;

use std::sync::Arc;

use arrow::datatypes::FieldRef;
use chrono::{DateTime, Utc};
use datafusion_common::alias::AliasGenerator;
use datafusion_common::config::ConfigOptions;
use datafusion_common::tree_node::TreeNode;
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::registry::{FunctionRegistry, MemoryFunctionRegistry};
use datafusion_expr::{
    Expr, Extension, Limit, LogicalPlan, LogicalPlanBuilder, UserDefinedLogicalNode, col, lit,
};
use datafusion_functions_aggregate::first_last::first_value_udaf;
use datafusion_optimizer::analyzer::resolve_grouping_function::ResolveGroupingFunction;
use datafusion_optimizer::{Analyzer, AnalyzerRule, Optimizer, OptimizerConfig, OptimizerContext};
use thence_error::Result;
use thence_functions::{MapDataFusionError, OPTIONS, types};

pub use self::as_known::AsKnown;
pub use self::asof::{AsOf, Deletions, KeyPair, Mask, key_exprs};
pub use self::build_side::{CONDITION_SHARE, with_smaller_build_side};
pub use self::carrying::{carrying, named};
pub(crate) use self::coercion::{as_decimal, coerce_term, unify, unify_values};
pub use self::conditions::{Comparison, Conditions, RangeBound, SidesRead};
pub use self::correlated::{Correlated, Fed, SideFilter, SideVersions};
pub(crate) use self::dependent::{from_inside, reads_outer_rows};
pub use self::dependent::{groups_shared_rows, is_lateral, isolate_join};
pub use self::lineage::{Lineage, Origin};
pub(crate) use self::names::named_as;
pub use self::positional::Positional;
pub use self::range_join::{Method, RangeJoin, RangeOutput, RowLimit};
pub(crate) use self::roles::{Needed, Roles};
pub use self::sameness::Rows;
pub(crate) use self::session_zone::in_session_zone;
pub use self::site::{Site, SiteMark, What};
pub use self::size::{bytes_read, rows_read};
pub use self::sources::{Series, WorkTable};
pub use self::watermarked::{Triggered, Triggers, WATERMARK, Watermarked};
pub(crate) use crate::placement::DAY_START;
pub use crate::source::KnownTimes;

/// Turns a bound plan into one that can run: strips its sites, settles its types, removes
/// correlation and applies the optimizer's rules.
pub fn optimize(plan: LogicalPlan) -> Result<LogicalPlan> {
    let names = &names::Names::default();
    let plan = Site::strip(plan)
        .and_then(AsOf::lower_masks)
        .and_then(|plan| sort_keys::project_subqueries(plan, names))
        .and_then(dependent::isolate_stream_subqueries)
        .and_then(|plan| AsKnown::lower(plan, names))
        .and_then(derived::use_stored)
        .and_then(|plan| join_order::avoid_cross_products(plan, names))
        .and_then(|plan| dependent::sweep_ranges(plan, names))
        .map_df_err()?;
    if !dependent::has_correlation(&plan) {
        return apply_rules(plan);
    }
    // DataFusion's own decorrelation is faster, where it applies.
    match (!dependent::has_correlated_window(&plan)).then(|| apply_rules(plan.clone())) {
        Some(Ok(optimized)) if dependent::is_decorrelated(&optimized) => Ok(optimized),
        _ => apply_rules(dependent::decorrelate(plan, names).map_df_err()?),
    }
}

/// Removes from an optimized plan the columns that nothing reads.
pub fn pruned(plan: LogicalPlan) -> Result<LogicalPlan> {
    Optimizer::with_rules(vec![rules::pruning()])
        .optimize(plan, &Config(OptimizerContext::new(), MemoryFunctionRegistry::new()), |_, _| {})
        .map_df_err()
}

fn analyzed(plan: LogicalPlan) -> Result<LogicalPlan> {
    let analyzer = Analyzer::with_rules(vec![
        Arc::new(coercion::Coercion),
        Arc::new(ResolveGroupingFunction::new()),
        Arc::new(wide_rules::ImplicitCasts),
        Arc::new(strictness::Strictness),
    ]);
    analyzer.execute_and_check(plan, &OPTIONS, |_, _| {}).map_df_err()
}

/// Analyzes and simplifies an expression over `schema`, so that it can run outside a plan.
pub fn prepared(expr: Expr, schema: &Arc<DFSchema>) -> Result<Expr> {
    let input = LogicalPlan::EmptyRelation(datafusion_expr::EmptyRelation {
        produce_one_row: true,
        schema: schema.clone(),
    });
    let plan = analyzed(
        LogicalPlanBuilder::from(input)
            .project([expr.alias("value")])
            .and_then(LogicalPlanBuilder::build)
            .map_df_err()?,
    )?;
    let simplifier = Optimizer::with_rules(vec![Arc::new(
        datafusion_optimizer::simplify_expressions::SimplifyExpressions::new(),
    )]);
    let plan = simplifier
        .optimize(plan, &Config(OptimizerContext::new(), MemoryFunctionRegistry::new()), |_, _| {})
        .map_df_err()?;
    Ok(plan.expressions().remove(0).unalias())
}

fn apply_rules(plan: LogicalPlan) -> Result<LogicalPlan> {
    let plan = analyzed(membership::keep_nulls(plan).map_df_err()?)?;
    let optimizer = Optimizer::with_rules(rules::for_plan(&plan));
    let mut functions = MemoryFunctionRegistry::new();
    functions.register_udaf(first_value_udaf()).map_df_err()?;
    optimizer.optimize(plan, &Config(OptimizerContext::new(), functions), |_, _| {}).map_df_err()
}

/// Spells out every cast, and changes nothing else.
pub fn coerce(plan: LogicalPlan) -> Result<LogicalPlan> {
    let plan = coercion::Coercion.analyze(plan, &OPTIONS).map_df_err()?;
    wide_rules::ImplicitCasts.analyze(plan, &OPTIONS).map_df_err()
}

/// The value of an expression that reads no column, if it has one.
pub fn folded(expr: &Expr) -> Option<ScalarValue> {
    if let Expr::Literal(value, _) = expr {
        return Some(value.clone());
    } else if expr.any_column_refs() || expr.contains_outer() {
        return None;
    }
    let plan = LogicalPlanBuilder::empty(true).project([expr.clone()]).ok()?.build().ok()?;
    optimize(plan).ok()?.expressions().pop()?.unalias().as_literal().cloned()
}

/// Returns the root of `plan` if it is our extension node of type `T`.
pub fn extension<T: 'static>(plan: &LogicalPlan) -> Option<&T> {
    let LogicalPlan::Extension(extension) = plan else { return None };
    extension.node.as_any().downcast_ref()
}

/// Returns a left time as the query has it, before a stored day was put back at its start.
pub fn as_written(time: &Expr) -> &Expr {
    match time {
        Expr::ScalarFunction(call) if call.name() == DAY_START => &call.args[0],
        time => time,
    }
}

/// Whether `plan` reads a stream, or says when its groups close.
fn is_timed(plan: &LogicalPlan) -> bool {
    let is_timed = |node: &LogicalPlan| {
        Ok(extension::<Watermarked>(node).is_some() || extension::<Triggered>(node).is_some())
    };
    plan.exists(is_timed).unwrap_or(true)
}

/// Whether the root of `expr` runs a subquery.
pub(crate) fn is_subquery(expr: &Expr) -> bool {
    matches!(
        expr,
        Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_) | Expr::SetComparison(_)
    )
}

thread_local! {
    static NOW: std::cell::Cell<Option<DateTime<Utc>>> = const { std::cell::Cell::new(None) };
}

/// Runs `work` with `now()` fixed at `now` in all that it plans, so that a client and its executors
/// agree on the time.
pub fn at_time<T>(now: DateTime<Utc>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outer = NOW.replace(Some(now));
    let result = thence_error::guard(work);
    NOW.set(outer);
    result
}

/// DataFusion's optimizer context, with a registry for the function that `DISTINCT ON` is rewritten
/// to.
struct Config(OptimizerContext, MemoryFunctionRegistry);

impl OptimizerConfig for Config {
    fn query_execution_start_time(&self) -> Option<DateTime<Utc>> {
        NOW.get().or(self.0.query_execution_start_time())
    }

    fn alias_generator(&self) -> &Arc<AliasGenerator> {
        self.0.alias_generator()
    }

    fn options(&self) -> Arc<ConfigOptions> {
        OPTIONS.clone()
    }

    fn function_registry(&self) -> Option<&dyn FunctionRegistry> {
        Some(&self.1)
    }
}

/// Gives a union's columns the types that hold the values of all its sides.
pub(crate) fn coerce_union(plan: LogicalPlan) -> Result<LogicalPlan> {
    let LogicalPlan::Union(union) = plan else { return Ok(plan) };
    coercion::unify_sides(union).and_then(wide_rules::coerce_union).map_df_err()
}

/// Puts one of our nodes behind an optimizer barrier, which is a `LIMIT` with no limit. DataFusion would copy a
/// filter that names no column, such as `random() < 0.1`, into both sides of a join, but no filter
/// passes a `LIMIT`.
fn behind_barrier(node: impl UserDefinedLogicalNode + 'static) -> LogicalPlan {
    barrier(LogicalPlan::Extension(Extension { node: Arc::new(node) }))
}

fn barrier(plan: LogicalPlan) -> LogicalPlan {
    LogicalPlan::Limit(Limit { skip: None, fetch: None, input: Arc::new(plan) })
}

/// The columns of both inputs, any of which may be null.
fn side_by_side([left, right]: &[LogicalPlan; 2]) -> datafusion_common::Result<Arc<DFSchema>> {
    let fields = left.schema().iter().chain(right.schema().iter());
    let fields = fields.map(|(table, field)| {
        (table.cloned(), Arc::new(field.as_ref().clone().with_nullable(true)))
    });
    DFSchema::new_with_metadata(fields.collect(), Default::default()).map(Arc::new)
}

/// Splits column indices of [`side_by_side`] into the column indices of each input.
fn by_side(inputs: &[LogicalPlan; 2], mut indices: Vec<usize>) -> Vec<Vec<usize>> {
    indices.sort_unstable();
    indices.dedup();
    let width = inputs[0].schema().fields().len();
    let right = indices.split_off(indices.partition_point(|&index| index < width));
    vec![indices, right.into_iter().map(|index| index - width).collect()]
}

/// The result of `DESCRIBE`.
pub fn describe(schema: &DFSchema) -> Result<LogicalPlan> {
    let row = |field: &FieldRef| vec![lit(field.name()), lit(types::name(field.data_type()))];
    let values =
        LogicalPlanBuilder::values(schema.fields().iter().map(row).collect()).map_df_err()?;
    let names = [col("column1").alias("column_name"), col("column2").alias("column_type")];
    values.project(names).and_then(LogicalPlanBuilder::build).map_df_err()
}
