//! Traces columns down a plan to where they come from, and carries extra columns back up.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion_common::DFSchema;
use datafusion_expr::logical_plan::builder::unnest_with_options;
use datafusion_expr::utils::grouping_set_to_exprlist;
use datafusion_expr::{Aggregate, Distinct, DistinctOn, Expr, LogicalPlan, Projection, Subquery};
use thence_error::Result;
use thence_functions::MapDataFusionError;

use super::{Site, What};
use crate::file_table::hidden_name;
use crate::source::{Declared, Source};

/// A column of one of a node's [inputs].
#[derive(Clone, Copy)]
pub struct InputColumn {
    pub input: usize,
    pub column: usize,
}

/// Returns a node's inputs. Unlike [`LogicalPlan::inputs`], it includes the query of a `LATERAL`.
pub fn inputs(plan: &LogicalPlan) -> Vec<&LogicalPlan> {
    match plan {
        LogicalPlan::Subquery(subquery) => vec![&subquery.subquery],
        _ => plan.inputs(),
    }
}

pub fn column_at(schema: &DFSchema, column: usize) -> Expr {
    Expr::Column(schema.qualified_field(column).into())
}

/// Returns the indices of the columns that an expression reads.
pub(crate) fn columns_read(expr: &Expr, schema: &DFSchema) -> BTreeSet<usize> {
    let columns = expr.column_refs().into_iter();
    columns.filter_map(|column| schema.maybe_index_of_column(column)).collect()
}

/// Returns the source that the root of `plan` marks, if that source declares its times.
pub(crate) fn declared_source(plan: &LogicalPlan) -> Option<(&Arc<Source>, &Declared)> {
    let What::Source(source) = &Site::of(plan)?.mark.what else { return None };
    Some((source, source.times.as_ref()?))
}

/// Returns how a node computes one of its columns: an input's index, and an expression of that
/// input's columns. A union has one definition for each side, and a leaf has none.
pub fn definitions(plan: &LogicalPlan, column: usize) -> Vec<(usize, Expr)> {
    let children = inputs(plan);
    let only = |expr: Option<&Expr>| {
        expr.map(|expr| (0, expr.clone().unalias_nested().data)).into_iter().collect()
    };
    let passed = |input: usize, column| (input, column_at(children[input].schema(), column));
    match plan {
        LogicalPlan::Projection(projection) => only(projection.expr.get(column)),
        LogicalPlan::Distinct(Distinct::On(distinct)) => only(distinct.select_expr.get(column)),
        LogicalPlan::Aggregate(aggregate) => {
            let keys = grouping_set_to_exprlist(&aggregate.group_expr).unwrap_or_default();
            let first_call = plan.schema().fields().len() - aggregate.aggr_expr.len();
            let call = column.checked_sub(first_call).map(|call| &aggregate.aggr_expr[call]);
            only(call.or(keys.get(column).copied()))
        }
        LogicalPlan::Window(window) if column >= window.input.schema().fields().len() => {
            only(window.window_expr.get(column - window.input.schema().fields().len()))
        }
        LogicalPlan::Unnest(unnest) => vec![passed(0, unnest.dependency_indices[column])],
        LogicalPlan::Union(_) => (0..children.len()).map(|input| passed(input, column)).collect(),
        LogicalPlan::RecursiveQuery(_) => Vec::new(),
        // Any other node outputs its inputs' columns side by side, possibly cut short or followed
        // by more.
        _ => {
            let mut rest = column;
            for (input, node) in children.iter().enumerate() {
                match rest.checked_sub(node.schema().fields().len()) {
                    Some(beyond) => rest = beyond,
                    None => return vec![passed(input, rest)],
                }
            }
            Vec::new()
        }
    }
}

/// Follows `expr` down through renamings. Each result is a computed expression, or a column of a
/// leaf or of a declared source, paired with the plan whose columns it reads.
pub fn resolved<'p>(plan: &'p LogicalPlan, expr: &Expr) -> Vec<(&'p LogicalPlan, Expr)> {
    let column = expr.try_as_col().and_then(|column| plan.schema().maybe_index_of_column(column));
    let column_definitions = column
        .filter(|_| declared_source(plan).is_none())
        .map_or(Vec::new(), |column| definitions(plan, column));
    if column_definitions.is_empty() {
        return vec![(plan, expr.clone())];
    }
    column_definitions
        .iter()
        .flat_map(|(input, expr)| resolved(inputs(plan)[*input], expr))
        .collect()
}

/// The path from the root of a plan down to one use of a declared source.
pub struct Route<'p> {
    /// The input to take at each node.
    pub path: Vec<usize>,
    /// The source's rows.
    pub rows: &'p LogicalPlan,
    pub source: &'p Arc<Source>,
    pub declared: &'p Declared,
}

/// The declared sources from whose known times an expression is computed, from left to right.
pub fn routes_to_known<'p>(plan: &'p LogicalPlan, expr: &Expr) -> Vec<Route<'p>> {
    routes(plan, &columns_read(expr, plan.schema()))
}

fn routes<'p>(plan: &'p LogicalPlan, columns: &BTreeSet<usize>) -> Vec<Route<'p>> {
    if let Some((source, declared)) = declared_source(plan) {
        let is_known = |&column: &usize| *plan.schema().field(column).name() == declared.known;
        let route = || Route { path: Vec::new(), rows: plan, source, declared };
        return columns.iter().any(is_known).then(route).into_iter().collect();
    }
    let children = inputs(plan);
    let mut read = vec![BTreeSet::new(); children.len()];
    for (input, expr) in columns.iter().flat_map(|&column| definitions(plan, column)) {
        // The order and the partitions of a window say nothing of its value.
        let arguments = match expr {
            Expr::WindowFunction(call) => call.params.args,
            Expr::AggregateFunction(call) => call.params.args,
            other => vec![other],
        };
        read[input]
            .extend(arguments.iter().flat_map(|expr| columns_read(expr, children[input].schema())));
    }
    let mut found = Vec::new();
    for (input, columns) in read.iter().enumerate().filter(|(_, columns)| !columns.is_empty()) {
        for mut route in routes(children[input], columns) {
            route.path.insert(0, input);
            found.push(route);
        }
    }
    found
}

/// Rebuilds the root of `plan` over `inputs`, which have gained columns, and returns it with the
/// output indices of `wanted`. Its existing columns keep their names, but may move. A `GROUP BY` or
/// a `DISTINCT` takes the new ones as keys. The node must not be a union, nor have grouping sets.
pub fn lifted(
    plan: &LogicalPlan,
    mut inputs: Vec<LogicalPlan>,
    wanted: &[InputColumn],
) -> Result<(LogicalPlan, Vec<usize>)> {
    let with_wanted = |exprs: &[Expr], input: &LogicalPlan, renames: bool| {
        let mut exprs = exprs.to_vec();
        let mut index_of = |wanted: &InputColumn| {
            let column = column_at(input.schema(), wanted.column);
            let is_wanted = |expr: &Expr| match expr {
                Expr::Alias(alias) => *alias.expr == column,
                other => *other == column,
            };
            exprs.iter().position(is_wanted).unwrap_or_else(|| {
                let name = input.schema().field(wanted.column).name();
                let name = hidden_name(name, exprs.len());
                exprs.push(if renames { column.alias(name) } else { column });
                exprs.len() - 1
            })
        };
        let indices: Vec<usize> = wanted.iter().map(&mut index_of).collect();
        (exprs, indices)
    };
    let side_by_side = |inputs: &[LogicalPlan]| -> Vec<usize> {
        let offset = |input: usize| -> usize {
            inputs[..input].iter().map(|input| input.schema().fields().len()).sum()
        };
        wanted.iter().map(|wanted| offset(wanted.input) + wanted.column).collect()
    };
    Ok(match plan {
        LogicalPlan::Projection(projection) => {
            let (exprs, indices) = with_wanted(&projection.expr, &inputs[0], true);
            let projection = Projection::try_new(exprs, inputs.remove(0).into()).map_df_err()?;
            (LogicalPlan::Projection(projection), indices)
        }
        LogicalPlan::Aggregate(aggregate) => {
            let (keys, indices) = with_wanted(&aggregate.group_expr, &inputs[0], false);
            let calls = aggregate.aggr_expr.clone();
            let aggregate =
                Aggregate::try_new(inputs.remove(0).into(), keys, calls).map_df_err()?;
            (LogicalPlan::Aggregate(aggregate), indices)
        }
        LogicalPlan::Distinct(Distinct::On(distinct)) => {
            let (exprs, indices) = with_wanted(&distinct.select_expr, &inputs[0], true);
            let keys = distinct.on_expr.clone();
            let order = distinct.sort_expr.clone();
            let distinct = DistinctOn::try_new(keys, exprs, order, inputs.remove(0).into());
            (LogicalPlan::Distinct(Distinct::On(distinct.map_df_err()?)), indices)
        }
        LogicalPlan::Unnest(unnest) => {
            let columns: Vec<_> = wanted
                .iter()
                .map(|wanted| inputs[0].schema().qualified_field(wanted.column).into())
                .collect();
            let lists = unnest.exec_columns.clone();
            let options = unnest.options.clone();
            let plan = unnest_with_options(inputs.remove(0), lists, options).map_df_err()?;
            let indices =
                columns.iter().map(|column| plan.schema().index_of_column(column).map_df_err());
            let indices = indices.collect::<Result<_>>()?;
            (plan, indices)
        }
        LogicalPlan::Subquery(subquery) => {
            let indices = side_by_side(&inputs);
            let subquery = Subquery { subquery: inputs.remove(0).into(), ..subquery.clone() };
            (LogicalPlan::Subquery(subquery), indices)
        }
        _ => {
            let indices = side_by_side(&inputs);
            (plan.with_new_exprs(plan.expressions(), inputs).map_df_err()?, indices)
        }
    })
}

/// Rebuilds `union` from new `sides`. Each gives the columns of the side that it replaces, then its
/// extra expressions. Returns the union and the indices of the extras.
pub fn widened_union(
    union: &LogicalPlan,
    sides: Vec<(LogicalPlan, Vec<Expr>)>,
) -> Result<(LogicalPlan, Vec<usize>)> {
    let width = union.schema().fields().len();
    let mut inputs = Vec::new();
    let mut names = Vec::new();
    for (before, (side, extras)) in union.inputs().into_iter().zip(sides) {
        if inputs.is_empty() {
            let name =
                |(index, extra): (usize, &Expr)| hidden_name(&extra.qualified_name().1, index);
            names = (width..).zip(&extras).map(name).collect();
        }
        let kept = before.schema().columns().into_iter().map(Expr::Column);
        let extras = extras.into_iter().zip(&names).map(|(extra, name)| extra.alias(name));
        let projection =
            Projection::try_new(kept.chain(extras).collect(), side.into()).map_df_err()?;
        inputs.push(Arc::new(LogicalPlan::Projection(projection)));
    }
    let union = datafusion_expr::Union::try_new_with_loose_types(inputs).map_df_err()?;
    Ok((super::coerce_union(LogicalPlan::Union(union))?, (width..width + names.len()).collect()))
}
