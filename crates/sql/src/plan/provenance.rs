//! Following columns down a plan to where they come from, and bringing more of them back up.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion_common::DFSchema;
use datafusion_expr::logical_plan::builder::unnest_with_options;
use datafusion_expr::utils::grouping_set_to_exprlist;
use datafusion_expr::{Aggregate, Distinct, DistinctOn, Expr, LogicalPlan, Projection, Subquery};
use thence_files::Result;

use super::{Site, What};
use crate::error::MapDataFusionError;
use crate::source::{Declared, Source};

/// A column of one of a node's [inputs].
#[derive(Clone, Copy)]
pub struct InputColumn {
    pub input: usize,
    pub column: usize,
}

/// A node's inputs, among which is the query of a `LATERAL`.
pub fn inputs(plan: &LogicalPlan) -> Vec<&LogicalPlan> {
    match plan {
        LogicalPlan::Subquery(subquery) => vec![&subquery.subquery],
        _ => plan.inputs(),
    }
}

pub fn column_at(schema: &DFSchema, column: usize) -> Expr {
    Expr::Column(schema.qualified_field(column).into())
}

/// The places of the columns that an expression reads.
pub fn columns_read(expr: &Expr, schema: &DFSchema) -> BTreeSet<usize> {
    let columns = expr.column_refs().into_iter();
    columns.filter_map(|column| schema.maybe_index_of_column(column)).collect()
}

/// The source whose rows these are, if it declares its times.
pub fn declared_source(plan: &LogicalPlan) -> Option<(&Arc<Source>, &Declared)> {
    let What::Source(source) = &Site::of(plan)?.mark.what else { return None };
    Some((source, source.times.as_ref()?))
}

/// How a node computes one of its columns: an input, and an expression of that input's columns.
/// A union has one for each side, and a leaf has none.
pub fn definitions(plan: &LogicalPlan, column: usize) -> Vec<(usize, Expr)> {
    let all = inputs(plan);
    let only = |expr: Option<&Expr>| {
        expr.map(|expr| (0, expr.clone().unalias_nested().data)).into_iter().collect()
    };
    let passed = |input: usize, column| (input, column_at(all[input].schema(), column));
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
        LogicalPlan::Union(_) => (0..all.len()).map(|input| passed(input, column)).collect(),
        LogicalPlan::RecursiveQuery(_) => Vec::new(),
        // The rest give their inputs' columns side by side, or the first of those, or more.
        _ => {
            let mut rest = column;
            for (input, node) in all.iter().enumerate() {
                match rest.checked_sub(node.schema().fields().len()) {
                    Some(beyond) => rest = beyond,
                    None => return vec![passed(input, rest)],
                }
            }
            Vec::new()
        }
    }
}

/// What an expression stands for once the renamings are undone: each computed expression that it
/// may be, or column of a leaf or of a declared source, with the plan whose columns that reads.
pub fn resolved<'p>(plan: &'p LogicalPlan, expr: &Expr) -> Vec<(&'p LogicalPlan, Expr)> {
    let column = expr.try_as_col().and_then(|column| plan.schema().maybe_index_of_column(column));
    let found = column
        .filter(|_| declared_source(plan).is_none())
        .map_or(Vec::new(), |column| definitions(plan, column));
    if found.is_empty() {
        return vec![(plan, expr.clone())];
    }
    found.iter().flat_map(|(input, expr)| resolved(inputs(plan)[*input], expr)).collect()
}

/// The way from a plan down to one use of a declared source.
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
    let all = inputs(plan);
    let mut read = vec![BTreeSet::new(); all.len()];
    for (input, expr) in columns.iter().flat_map(|&column| definitions(plan, column)) {
        // The order and the partitions of a window say nothing of its value.
        let arguments = match expr {
            Expr::WindowFunction(call) => call.params.args,
            Expr::AggregateFunction(call) => call.params.args,
            other => vec![other],
        };
        read[input]
            .extend(arguments.iter().flat_map(|expr| columns_read(expr, all[input].schema())));
    }
    let mut found = Vec::new();
    for (input, columns) in read.iter().enumerate().filter(|(_, columns)| !columns.is_empty()) {
        for mut route in routes(all[input], columns) {
            route.path.insert(0, input);
            found.push(route);
        }
    }
    found
}

/// The same node over `inputs`, which have gained columns, and the places where it gives `wanted`.
/// The columns that it had keep their names, but may move. A `GROUP BY` or a `DISTINCT` takes the
/// new ones as keys. The node must not be a union, nor have grouping sets.
pub fn lifted(
    plan: &LogicalPlan,
    mut inputs: Vec<LogicalPlan>,
    wanted: &[InputColumn],
) -> Result<(LogicalPlan, Vec<usize>)> {
    let with_wanted = |exprs: &[Expr], input: &LogicalPlan, renames: bool| {
        let mut exprs = exprs.to_vec();
        let mut place = |wanted: &InputColumn| {
            let column = column_at(input.schema(), wanted.column);
            let is_it = |expr: &Expr| match expr {
                Expr::Alias(alias) => *alias.expr == column,
                other => *other == column,
            };
            exprs.iter().position(is_it).unwrap_or_else(|| {
                let name = input.schema().field(wanted.column).name();
                let name = hidden_name(name, exprs.len());
                exprs.push(if renames { column.alias(name) } else { column });
                exprs.len() - 1
            })
        };
        let places: Vec<usize> = wanted.iter().map(&mut place).collect();
        (exprs, places)
    };
    let side_by_side = |inputs: &[LogicalPlan]| -> Vec<usize> {
        let offset = |input: usize| -> usize {
            inputs[..input].iter().map(|input| input.schema().fields().len()).sum()
        };
        wanted.iter().map(|wanted| offset(wanted.input) + wanted.column).collect()
    };
    Ok(match plan {
        LogicalPlan::Projection(projection) => {
            let (exprs, places) = with_wanted(&projection.expr, &inputs[0], true);
            let projection = Projection::try_new(exprs, inputs.remove(0).into()).map_df_err()?;
            (LogicalPlan::Projection(projection), places)
        }
        LogicalPlan::Aggregate(aggregate) => {
            let (keys, places) = with_wanted(&aggregate.group_expr, &inputs[0], false);
            let calls = aggregate.aggr_expr.clone();
            let aggregate =
                Aggregate::try_new(inputs.remove(0).into(), keys, calls).map_df_err()?;
            (LogicalPlan::Aggregate(aggregate), places)
        }
        LogicalPlan::Distinct(Distinct::On(distinct)) => {
            let (exprs, places) = with_wanted(&distinct.select_expr, &inputs[0], true);
            let keys = distinct.on_expr.clone();
            let order = distinct.sort_expr.clone();
            let distinct = DistinctOn::try_new(keys, exprs, order, inputs.remove(0).into());
            (LogicalPlan::Distinct(Distinct::On(distinct.map_df_err()?)), places)
        }
        LogicalPlan::Unnest(unnest) => {
            let columns: Vec<_> = wanted
                .iter()
                .map(|wanted| inputs[0].schema().qualified_field(wanted.column).into())
                .collect();
            let lists = unnest.exec_columns.clone();
            let options = unnest.options.clone();
            let plan = unnest_with_options(inputs.remove(0), lists, options).map_df_err()?;
            let places =
                columns.iter().map(|column| plan.schema().index_of_column(column).map_df_err());
            let places = places.collect::<Result<_>>()?;
            (plan, places)
        }
        LogicalPlan::Subquery(subquery) => {
            let places = side_by_side(&inputs);
            let subquery = Subquery { subquery: inputs.remove(0).into(), ..subquery.clone() };
            (LogicalPlan::Subquery(subquery), places)
        }
        _ => {
            let places = side_by_side(&inputs);
            (plan.with_new_exprs(plan.expressions(), inputs).map_df_err()?, places)
        }
    })
}

/// A name for a column that the query did not ask for, which is to stand at `place`.
pub fn hidden_name(name: &str, place: usize) -> String {
    format!("{}#{place}", name.split('#').next().unwrap_or_default())
}

/// A union whose sides each have the columns of the side that they replace, and then their extras.
/// Returns it with the places of the extras.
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
                |(place, extra): (usize, &Expr)| hidden_name(&extra.qualified_name().1, place);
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
