//! Our versions of the DataFusion rules that take quadratic time on a [wide](super::wide) node.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::config::ConfigOptions;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DFSchema, Result};
use datafusion_expr::simplify::SimplifyContext;
use datafusion_expr::utils::merge_schema;
use datafusion_expr::{Distinct, Expr, ExprSchemable, LogicalPlan, Union, cast};
use datafusion_optimizer::analyzer::type_coercion::{
    TypeCoercion, TypeCoercionRewriter, coerce_union_schema,
};
use datafusion_optimizer::simplify_expressions::ExprSimplifier;
use datafusion_optimizer::{AnalyzerRule, ApplyOrder, OptimizerConfig, OptimizerRule};

use super::cancellable::SharedRule;
use super::wide::{self, has_wide, is_wide};

type Rewritten = Result<Transformed<LogicalPlan>>;

/// What runs in place of a rule, which it is given in case it has a use for it.
type Substitute = fn(LogicalPlan, &dyn OptimizerRule, &dyn OptimizerConfig) -> Rewritten;

/// Returns `rule`, with `substitute` in its place wherever it would meet a wide node.
pub(super) fn or_if_wide(
    rule: impl OptimizerRule + Send + Sync + 'static,
    substitute: Substitute,
) -> SharedRule {
    Arc::new(Substituted { rule: Arc::new(rule), substitute })
}

#[derive(Debug)]
struct Substituted {
    rule: SharedRule,
    substitute: Substitute,
}

impl OptimizerRule for Substituted {
    fn name(&self) -> &str {
        self.rule.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.rule.apply_order()
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
        // A rule with no order walks the whole plan by itself.
        let meets_wide = if self.apply_order().is_some() { is_wide } else { has_wide };
        if meets_wide(&plan) {
            (self.substitute)(plan, &*self.rule, config)
        } else {
            self.rule.rewrite(plan, config)
        }
    }
}

/// The substitute for a rule that a plan can do without.
pub(super) fn skip(plan: LogicalPlan, _: &dyn OptimizerRule, _: &dyn OptimizerConfig) -> Rewritten {
    Ok(Transformed::no(plan))
}

pub(super) fn simplify(
    plan: LogicalPlan,
    rule: &dyn OptimizerRule,
    config: &dyn OptimizerConfig,
) -> Rewritten {
    let is_long = match &plan {
        LogicalPlan::Projection(_) | LogicalPlan::Window(_) => true,
        LogicalPlan::Aggregate(groups) => !matches!(groups.group_expr[..], [Expr::GroupingSet(_)]),
        _ => false,
    };
    if !is_long {
        return rule.rewrite(plan, config);
    }
    wide::rewrite_exprs(plan, |expr, schema| {
        let context = SimplifyContext::builder()
            .with_schema(Arc::new(schema.clone()))
            .with_config_options(config.options())
            .with_query_execution_start_time(config.query_execution_start_time())
            .build();
        Ok(ExprSimplifier::new(context).simplify_with_cycle_count_transformed(expr)?.0)
    })
}

pub(super) fn group_distinct(
    plan: LogicalPlan,
    rule: &dyn OptimizerRule,
    config: &dyn OptimizerConfig,
) -> Rewritten {
    let LogicalPlan::Distinct(Distinct::All(input)) = plan else {
        return rule.rewrite(plan, config);
    };
    let keys = input.schema().iter().map(Expr::from).collect();
    wide::aggregate(keys, Vec::new(), input).map(Transformed::yes)
}

/// DataFusion's type coercion, which adds the casts that operators and functions need.
#[derive(Debug)]
pub(super) struct ImplicitCasts;

impl AnalyzerRule for ImplicitCasts {
    fn name(&self) -> &str {
        "implicit casts"
    }

    fn analyze(&self, plan: LogicalPlan, options: &ConfigOptions) -> Result<LogicalPlan> {
        if !has_wide(&plan) {
            return TypeCoercion::new().analyze(plan, options);
        }
        Ok(plan.transform_up_with_subqueries(|node| coerce_root(node).map(Transformed::yes))?.data)
    }
}

fn coerce_root(mut plan: LogicalPlan) -> Result<LogicalPlan> {
    match plan {
        LogicalPlan::TableScan(_) => return Ok(plan),
        LogicalPlan::Union(union) => return coerce_union(union),
        LogicalPlan::Filter(ref mut filter) => {
            let predicate = std::mem::take(&mut filter.predicate);
            filter.predicate = predicate.cast_to(&DataType::Boolean, filter.input.schema())?;
        }
        _ => {}
    }
    let coerce =
        |expr: Expr, schema: &DFSchema| expr.rewrite(&mut TypeCoercionRewriter::new(schema));
    let plan = wide::rewrite_exprs(plan, coerce)?.data;
    let schema = merge_schema(&plan.inputs());
    wide::recomputed(TypeCoercionRewriter::new(&schema).coerce_plan(plan)?)
}

/// Casts the columns of a union's sides to the types that DataFusion chooses for them.
pub(super) fn coerce_union(union: Union) -> Result<LogicalPlan> {
    if union.schema.fields().len() <= wide::MAX_NARROW {
        return TypeCoercionRewriter::coerce_union(union);
    }
    let common = coerce_union_schema(&union.inputs)?;
    let types: Vec<_> = common.fields().iter().map(|field| field.data_type()).collect();
    let inputs = union.inputs.into_iter().map(|side| with_types(side, types.iter().copied()));
    let fields = union.schema.iter().zip(common.fields()).map(|((table, named), typed)| {
        (table.cloned(), Arc::new(typed.as_ref().clone().with_name(named.name())))
    });
    let schema = DFSchema::new_with_metadata(fields.collect(), common.metadata().clone())?;
    Ok(LogicalPlan::Union(Union { inputs: inputs.collect::<Result<_>>()?, schema: schema.into() }))
}

/// Casts each column of `plan` to one of `types`, unless all have them already.
fn with_types<'t>(
    plan: Arc<LogicalPlan>,
    types: impl Iterator<Item = &'t DataType>,
) -> Result<Arc<LogicalPlan>> {
    let columns = plan.schema().iter().zip(types).map(|((table, field), data_type)| {
        let column = Expr::from((table, field));
        if field.data_type() == data_type {
            return column;
        }
        cast(column, data_type.clone()).alias_qualified(table.cloned(), field.name())
    });
    let columns: Vec<Expr> = columns.collect();
    if columns.iter().all(|column| column.try_as_col().is_some()) {
        return Ok(plan);
    }
    wide::projection(columns, plan).map(Arc::new)
}
