//! Cuts aggregates and windows into stages. A group's row number is that of its first row.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_expr::expr::AggregateFunction;
use datafusion_expr::{Aggregate, Expr, ExprSchemable, LogicalPlan, Window, cast, col};
use thence_error::Result;
use thence_exchange::NullKeys;
use thence_functions::{BUILT_IN, MapDataFusionError, PARTIAL_SUM, SUM_OF_PARTIALS};

use super::stages::{
    PartialStage, Stages, column, has_table, last_column, number_last, numbered, project,
    with_number,
};

fn call(name: &str, argument: Expr, filter: Option<Box<Expr>>) -> Expr {
    Expr::AggregateFunction(AggregateFunction::new_udf(
        BUILT_IN.aggregate[name].clone(),
        vec![argument],
        false,
        filter,
        Vec::new(),
        None,
    ))
}

fn grouped(input: LogicalPlan, keys: Vec<Expr>, aggregates: Vec<Expr>) -> Result<LogicalPlan> {
    Aggregate::try_new(Arc::new(input), keys, aggregates).map(LogicalPlan::Aggregate).map_df_err()
}

/// Aggregates split into a partial and a final step, so that only each task's totals are sent.
#[derive(Default)]
struct Steps {
    first: Vec<Expr>,
    second: Vec<Expr>,
    results: Vec<Expr>,
}

impl Steps {
    fn add(
        &mut self,
        first: &str,
        second: &str,
        argument: Expr,
        filter: Option<Box<Expr>>,
    ) -> Expr {
        let name = format!("part {}", self.first.len());
        self.first.push(call(first, argument, filter).alias(&name));
        self.second.push(
            call(second, Expr::Column(name.as_str().into()), None)
                .alias(format!("whole {}", self.second.len())),
        );
        col(datafusion_common::Column::from_name(format!("whole {}", self.second.len() - 1)))
    }

    /// Splits a node's aggregates. Returns `None` unless every one of them can be split.
    fn of(plan: &Aggregate) -> Option<Self> {
        let mut steps = Self::default();
        for (expr, field) in
            plan.aggr_expr.iter().zip(&plan.schema.fields()[plan.group_expr.len()..])
        {
            let Expr::AggregateFunction(AggregateFunction { func, params }) =
                expr.clone().unalias_nested().data
            else {
                return None;
            };
            let [argument] = &params.args[..] else { return None };
            if params.distinct || !params.order_by.is_empty() {
                return None;
            }
            let argument_type = argument.get_type(plan.input.schema()).ok()?;
            let mut add = |first, second, operand: &Expr| {
                steps.add(first, second, operand.clone(), params.filter.clone())
            };
            let result = match func.name() {
                "count" => add("count", "sum", argument),
                name @ ("min" | "max") => add(name, name, argument),
                // A partial sum may overflow where the whole does not, so it is widened. A table's
                // is not, since a star-tree holds only the plain sum.
                "sum" if argument_type.is_integer() && !has_table(&plan.input) => {
                    add("sum", "sum", &cast(argument.clone(), DataType::Decimal128(20, 0)))
                }
                "sum" if argument_type.is_floating() => add(PARTIAL_SUM, SUM_OF_PARTIALS, argument),
                "sum" if argument_type.is_numeric() => add("sum", "sum", argument),
                "avg" if argument_type == DataType::Float64 && !argument.is_volatile() => {
                    add(PARTIAL_SUM, SUM_OF_PARTIALS, argument)
                        / cast(add("count", "sum", argument), DataType::Float64)
                }
                _ => return None,
            };
            steps.results.push(
                thence_functions::fitted(
                    field.data_type(),
                    expr.clone().unalias().schema_name().to_string(),
                )
                .call(vec![result]),
            );
        }
        Some(steps)
    }
}

impl Stages {
    pub(super) fn aggregate(
        &mut self,
        node: &LogicalPlan,
        plan: &Aggregate,
    ) -> Result<PartialStage> {
        let input = self.ordered(&plan.input)?;
        let keys = plan.group_expr.clone();
        let is_plain =
            input.tasks > 1 && !keys.iter().any(|key| matches!(key, Expr::GroupingSet(_)));
        let first_row_number = |piece: &PartialStage| {
            call("min", last_column(&piece.plan), None).alias("(row number)")
        };
        let Some(Steps { first, mut second, results }) =
            is_plain.then(|| Steps::of(plan)).flatten()
        else {
            if !is_plain || keys.is_empty() || keys.iter().any(Expr::is_volatile) {
                return self.gathered(node, vec![input]);
            }
            let sent = self.by_key(input, keys.clone(), NullKeys::Together)?;
            let aggregates = [plan.aggr_expr.clone(), vec![first_row_number(&sent)]].concat();
            let whole = Aggregate::try_new_with_schema(
                Arc::new(sent.plan.clone()),
                keys,
                aggregates,
                numbered(&plan.schema)?,
            )
            .map_df_err()?;
            return Ok(sent.with(LogicalPlan::Aggregate(whole)));
        };
        let partial = grouped(
            input.plan.clone(),
            keys.iter()
                .enumerate()
                .map(|(index, key)| key.clone().unalias().alias(format!("key {index}")))
                .collect(),
            first,
        )?;
        let schema = partial.schema().clone();
        let input = input.with(partial);
        let keys: Vec<Expr> = (0..keys.len()).map(|index| column(&schema, index)).collect();
        let sent = if keys.is_empty() {
            self.in_one(input, &schema)?
        } else {
            self.by_key(input, keys.clone(), NullKeys::Together)?
        };
        second.extend(sent.numbered.map(|_| first_row_number(&sent)));
        let whole = grouped(sent.plan.clone(), keys.clone(), second)?;
        let exprs = keys
            .into_iter()
            .chain(results)
            .chain(sent.numbered.map(|_| last_column(&whole)))
            .collect();
        let schema =
            if sent.numbered.is_some() { numbered(&plan.schema)? } else { plan.schema.clone() };
        Ok(sent.with(project(whole, exprs, schema)?))
    }

    /// Distributes a window node by the keys that all its functions have in `PARTITION BY`.
    pub(super) fn window(&mut self, node: &LogicalPlan, plan: &Window) -> Result<PartialStage> {
        let partition = |expr: &Expr| {
            if let Expr::WindowFunction(call) = expr.clone().unalias_nested().data {
                call.params.partition_by
            } else {
                Vec::new()
            }
        };
        let input = self.ordered(&plan.input)?;
        let partitions = plan.window_expr.iter().map(partition).collect::<Vec<_>>();
        let keys: Vec<Expr> = partitions[0]
            .iter()
            .filter(|key| {
                !key.is_volatile()
                    && partitions.iter().all(|partition_keys| partition_keys.contains(key))
            })
            .cloned()
            .collect();
        if keys.is_empty() || input.tasks == 1 {
            return self.gathered(node, vec![input]);
        }
        let sent = self.by_key(input, keys, NullKeys::Together)?;
        let width = plan.input.schema().fields().len();
        let window = Window {
            input: Arc::new(sent.plan.clone()),
            window_expr: plan.window_expr.clone(),
            schema: with_number(&plan.schema, width, "number")?,
        };
        let number = last_column(&sent.plan);
        Ok(sent.with(number_last(LogicalPlan::Window(window), width, number, &plan.schema)?))
    }
}
