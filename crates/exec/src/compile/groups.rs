//! Compiling aggregates and windows.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::expr::{AggregateFunction, NullTreatment, WindowFunction};
use datafusion_expr::utils::grouping_set_to_exprlist;
use datafusion_expr::{
    Expr, ExprSchemable, GroupingSet, LogicalPlan, WindowFunctionDefinition, lit,
};
use thence_error::{Result, query_error};
use thence_functions::{BUILT_IN, MapDataFusionError, WIDENED};
use thence_plan::logical;
use thence_plan::logical::Method;
use thence_plan::logical::wide::ColumnIndex;

use super::ranges::explain_pairs;
use super::{Compiler, index_or_push, lowered, options, texts};
use crate::Node;
use crate::accumulation::Aggregate;
use crate::group::Group;
use crate::node::NodeColumn;
use crate::rows::{Project, RowNumber, Union};
use crate::window::{Argument, Reach, Window, WindowCall, exclusion_in};

/// Casts the argument of an integer `sum` to a decimal. See [`thence_functions::fit_results`].
fn widen(name: &str, arguments: &mut [Expr], schema: &DFSchema) -> Result<()> {
    if name == "sum" && arguments[0].get_type(schema).map_df_err()?.is_integer() {
        arguments[0] = BUILT_IN.scalar[WIDENED].call(vec![arguments[0].clone()]);
    }
    Ok(())
}

/// Returns why the groups of a range join could not be computed by a sweep.
fn why_unswept(plan: &datafusion_expr::Aggregate) -> String {
    let unswept = plan.aggr_expr.iter().find(|expr| match (*expr).clone().unalias_nested().data {
        Expr::AggregateFunction(call) => Method::of(&call, plan.input.schema()).is_none(),
        _ => true,
    });
    unswept.map_or("its keys or its arguments read both sides".to_owned(), |call| {
        format!("{} needs them all", texts([call]))
    })
}

fn partition_keys(call: &WindowFunction) -> Vec<Expr> {
    call.params.partition_by.iter().filter(|key| exclusion_in(key).is_none()).cloned().collect()
}

/// Whether a call has no order, and would have the same results in any.
fn takes_any_order(WindowFunction { fun, params }: &WindowFunction) -> bool {
    let frame = &params.window_frame;
    let is_exact = ["count", "min", "max"].contains(&fun.name())
        || crate::moments::count_sums(fun.name()).is_some();
    is_exact
        && !params.distinct
        && params.order_by.is_empty()
        && frame.start_bound.is_unbounded()
        && frame.end_bound.is_unbounded()
}

impl Compiler<'_> {
    pub(super) fn aggregate(&self, plan: &datafusion_expr::Aggregate) -> Result<Node> {
        let [Expr::GroupingSet(sets)] = &plan.group_expr[..] else {
            return self.summarized(plan, self.group(plan, &plan.group_expr)?);
        };
        let all_keys: Vec<&Expr> = grouping_set_to_exprlist(&plan.group_expr).map_df_err()?;
        let sets: Vec<Vec<Expr>> = match sets.clone() {
            GroupingSet::GroupingSets(sets) => sets,
            GroupingSet::Rollup(keys) => {
                (0..=keys.len()).rev().map(|length| keys[..length].to_vec()).collect()
            }
            GroupingSet::Cube(keys) if keys.len() <= 10 => {
                let subset = |left_out: usize| {
                    keys.iter()
                        .rev()
                        .enumerate()
                        .filter(|(bit, _)| left_out >> bit & 1 == 0)
                        .map(|(_, key)| key.clone())
                        .collect()
                };
                (0..1 << keys.len()).map(subset).collect()
            }
            GroupingSet::Cube(_) => {
                return Err(query_error("a CUBE can have at most 10 keys")
                    .help("list the GROUPING SETS that you need"));
            }
        };

        // Each set is its own GROUP BY, with nulls for the other keys and bits that say which they
        // are.
        let grouped = |set: &Vec<Expr>| {
            let node = self.group(plan, set)?;
            let index_in_set = |key: &&Expr| set.iter().position(|set_key| set_key == *key);
            let bits = all_keys
                .iter()
                .fold(0u64, |bits, key| bits << 1 | u64::from(index_in_set(key).is_none()));
            let width = node.outputs.len();
            let computed = [lit(ScalarValue::Null), lit(bits)]
                .iter()
                .map(|expr| self.expression(expr, &DFSchema::empty()))
                .collect::<Result<_>>()?;
            let picked = all_keys
                .iter()
                .map(|key| index_in_set(key).unwrap_or(width))
                .chain([width + 1])
                .chain(set.len()..width)
                .collect();
            Ok(Project::node(node, computed, picked, String::new()))
        };
        Ok(Node::new(
            "Grouping sets".into(),
            Union,
            sets.iter().map(grouped).collect::<Result<_>>()?,
            NodeColumn::all(&plan.schema),
        ))
    }

    fn group(&self, plan: &datafusion_expr::Aggregate, keys: &[Expr]) -> Result<Node> {
        let schema = plan.input.schema();
        let mut exprs = keys.to_vec();
        let mut aggregates = Vec::new();
        let results = &plan.schema.fields()[plan.schema.fields().len() - plan.aggr_expr.len()..];
        let columns = ColumnIndex::new(schema);
        for (expr, result) in plan.aggr_expr.iter().zip(results) {
            let schema = &*columns.schema_for(expr);
            let Expr::AggregateFunction(AggregateFunction { func, mut params }) =
                self.settled(expr)?.unalias_nested().data
            else {
                return Err(query_error(format!("{} is not an aggregate", texts([expr]))));
            };
            widen(func.name(), &mut params.args, schema)?;
            let is_distinct = std::mem::take(&mut params.distinct);
            let filter = params.filter.take();
            let function = lowered(AggregateFunction { func, params: params.clone() }, schema)?;
            if !function.order_bys().is_empty() && function.fun().name() == "nth_value" {
                return Err(query_error("nth_value takes no ORDER BY here")
                    .help("use list(x ORDER BY y)[n]"));
            }
            let ordering =
                params.order_by.into_iter().take(function.order_bys().len()).map(|key| key.expr);
            let mut add = |expr: Expr| {
                exprs.push(expr);
                Ok((exprs.len() - 1, exprs[exprs.len() - 1].get_type(schema).map_df_err()?))
            };
            let arguments =
                params.args.into_iter().chain(ordering).map(&mut add).collect::<Result<_>>()?;
            let filter = filter.map(|filter| add(*filter)).transpose()?.map(|(index, _)| index);
            let data_type = NodeColumn::new(result.data_type()).data_type;
            let text = texts([expr]);
            aggregates.push(Aggregate {
                function,
                is_distinct,
                arguments,
                filter,
                data_type,
                text,
            });
        }

        // Only these columns go on, since a spill would carry them all.
        let (input, mut columns) = self.with_columns(self.compile(&plan.input)?, schema, &exprs)?;
        let mut kept = columns.clone();
        kept.sort_unstable();
        kept.dedup();
        columns
            .iter_mut()
            .for_each(|column| *column = kept.partition_point(|kept_column| kept_column < column));
        for aggregate in &mut aggregates {
            let indices =
                aggregate.arguments.iter_mut().map(|(index, _)| index).chain(&mut aggregate.filter);
            indices.for_each(|index| *index = columns[*index]);
        }
        let input = Project::pick(input, kept);
        columns.truncate(keys.len());
        let values = aggregates.iter().map(|aggregate| NodeColumn::new(&aggregate.data_type));
        let outputs = columns.iter().map(|&key| input.outputs[key].moved()).chain(values).collect();
        let pairs = if logical::groups_shared_rows(plan) {
            String::new()
        } else {
            explain_pairs(&input, || why_unswept(plan))
        };
        let label = format!("Group by ({}): {}{pairs}", texts(keys), texts(&plan.aggr_expr));
        Ok(Node::new(label, Group::new(columns, aggregates), vec![input], outputs))
    }

    pub(super) fn windows(&self, plan: &datafusion_expr::Window) -> Result<Node> {
        // A window that reads no result of the one beneath it may share its sort.
        let mut exprs = plan.window_expr.clone();
        let mut input = &*plan.input;
        while let LogicalPlan::Window(beneath) = input
            && self.feeds.is_empty()
            && let columns = ColumnIndex::new(beneath.input.schema())
            && exprs
                .iter()
                .flat_map(Expr::column_refs)
                .all(|column| columns.index_of(column).is_some())
        {
            exprs.splice(..0, beneath.window_expr.iter().cloned());
            input = &beneath.input;
        }
        let schema = input.schema();
        let mut node = self.compile(input)?;
        let call =
            |(expr, field): (&Expr, &Arc<Field>)| match self.settled(expr)?.unalias_nested().data {
                Expr::WindowFunction(call) => Ok((*call, NodeColumn::new(field.data_type()))),
                _ => Err(query_error(format!("{} is not a window function", texts([expr])))),
            };
        let mut calls = exprs
            .iter()
            .zip(&plan.schema.fields()[schema.fields().len()..])
            .map(call)
            .collect::<Result<Vec<_>>>()?;
        for index in (0..calls.len()).filter(|_| self.feeds.is_empty()) {
            let call = &calls[index].0;
            let is_ordered_alike = |other: &&WindowFunction| {
                !other.params.order_by.is_empty()
                    && partition_keys(other) == call.params.partition_by
            };
            let nearest = calls[..index]
                .iter()
                .rev()
                .chain(&calls[index..])
                .map(|(other, _)| other)
                .find(is_ordered_alike);
            if let Some(order) =
                nearest.filter(|_| takes_any_order(call)).map(|other| other.params.order_by.clone())
            {
                calls[index].0.params.order_by = order;
            }
        }
        let alike = |(a, _): &(WindowFunction, NodeColumn),
                     (b, _): &(WindowFunction, NodeColumn)| {
            partition_keys(a) == partition_keys(b) && a.params.order_by == b.params.order_by
        };
        for calls in calls.chunk_by(alike) {
            node = self.window(node, schema, calls)?;
        }
        Ok(node)
    }

    /// Compiles window calls that share their partitioning and order. `schema` describes the
    /// leading columns of `input`.
    fn window(
        &self,
        input: Node,
        schema: &DFSchema,
        calls: &[(WindowFunction, NodeColumn)],
    ) -> Result<Node> {
        let partition_by = &partition_keys(&calls[0].0);
        let order_by = &calls[0].0.params.order_by;
        if let [(call, output)] = calls
            && call.fun.name() == "row_number"
            && partition_by.is_empty()
            && order_by.is_empty()
            && self.feeds.is_empty()
        {
            let outputs = input.moved().into_iter().chain([output.clone()]).collect();
            return Ok(Node::new("Number the rows".into(), RowNumber, vec![input], outputs));
        }
        let mut exprs: Vec<Expr> =
            partition_by.iter().chain(order_by.iter().map(|key| &key.expr)).cloned().collect();
        let mut argument = |expr: Expr| match expr {
            Expr::Literal(value, _) => Argument::Constant(value),
            // A stream's checkpoint has a column for each argument, so only batches share them.
            expr if self.feeds.is_empty() && !expr.is_volatile() => {
                Argument::Column(index_or_push(&mut exprs, expr))
            }
            expr => {
                exprs.push(expr);
                Argument::Column(exprs.len() - 1)
            }
        };
        let mut compiled = Vec::new();
        let columns = ColumnIndex::new(schema);
        for (call @ WindowFunction { fun, params }, output) in calls {
            let schema = &*columns.schema_for(&call.clone().into());
            let mut arguments = params.args.clone();
            widen(fun.name(), &mut arguments, schema)?;
            let aggregate = match fun {
                WindowFunctionDefinition::AggregateUDF(function) => {
                    let function = function.clone();
                    let arguments = arguments.clone();
                    let call = AggregateFunction::new_udf(
                        function,
                        arguments,
                        params.distinct,
                        None,
                        Vec::new(),
                        params.null_treatment,
                    );
                    Some(lowered(call, schema)?)
                }
                WindowFunctionDefinition::WindowUDF(_) => None,
            };
            compiled.push(WindowCall {
                name: fun.name().to_owned(),
                text: format!("{}({})", fun.name(), texts(&params.args)),
                arguments: arguments.into_iter().map(&mut argument).collect(),
                filter: params.filter.clone().map(|filter| argument(*filter)),
                ignores_nulls: params.null_treatment == Some(NullTreatment::IgnoreNulls),
                frame: params.window_frame.clone(),
                exclusion: params.partition_by.iter().find_map(exclusion_in),
                reach: Reach::of(call),
                aggregate,
                data_type: output.data_type.clone(),
            });
        }
        let field = |(index, expr): (usize, &Expr)| {
            let data_type = expr.get_type(&*columns.schema_for(expr)).map_df_err()?;
            Ok(Field::new(index.to_string(), data_type, true))
        };
        let narrow =
            Arc::new(Schema::new(exprs.iter().enumerate().map(field).collect::<Result<Vec<_>>>()?));

        let names: Vec<&str> = compiled.iter().map(|call| call.text.as_str()).collect();
        let keys = order_by.iter().map(|key| &key.expr);
        let label = format!(
            "Window over ({}) by ({}): {}{}",
            texts(partition_by),
            texts(keys),
            names.join(", "),
            explain_pairs(&input, || format!("the window of {} needs them all", names[0])),
        );
        let outputs = input
            .moved()
            .into_iter()
            .chain(calls.iter().map(|(_, output)| output.clone()))
            .collect();
        let width = input.outputs.len();
        let (input, columns) = self.with_columns(input, schema, &exprs)?;
        let order = order_by.iter().map(options).collect();
        let operator = Window {
            columns,
            schema: narrow,
            partitions: partition_by.len(),
            order,
            calls: compiled,
            width,
        };
        Ok(Node::new(label, operator, vec![input], outputs))
    }
}
