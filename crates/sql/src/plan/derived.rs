//! Where a query spells out a derived column's expression, it gets the column.

use std::sync::Arc;

use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{Column, Result};
use datafusion_expr::expr_rewriter::NamePreserver;
use datafusion_expr::{Expr, JoinType, LogicalPlan, cast};

use crate::functions::IDENTITY;
use crate::tables::{Shape, Snapshot};

/// One scan of a table, and where each of its columns is among a plan's.
struct Exposed {
    shape: Arc<Shape>,
    places: Vec<Option<usize>>,
}

/// The scans whose rows reach a plan's unchanged. A side that may be filled with nulls does not count.
fn exposed(plan: &LogicalPlan) -> Vec<Exposed> {
    let moved = |input: &LogicalPlan, to: &dyn Fn(usize) -> Option<usize>| {
        let mut all = exposed(input);
        all.iter_mut().flat_map(|own| &mut own.places).for_each(|own| *own = own.and_then(to));
        all
    };
    match plan {
        LogicalPlan::TableScan(scan) => {
            let shape = Snapshot::of(scan)
                .map(|own| own.shape.clone())
                .filter(|own| !own.order.is_empty() && scan.projection.is_none());
            Vec::from_iter(shape.map(|shape| Exposed {
                places: (0..shape.derived.len()).map(Some).collect(),
                shape,
            }))
        }
        LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::Sort(_)
        | LogicalPlan::Limit(_)
        | LogicalPlan::Window(_) => exposed(plan.inputs()[0]),
        LogicalPlan::Projection(own) => {
            let source = |expr: &Expr| {
                own.input.schema().maybe_index_of_column(
                    if let Expr::Alias(alias) = expr { &alias.expr } else { expr }.try_as_col()?,
                )
            };
            moved(&own.input, &|place| own.expr.iter().position(|expr| source(expr) == Some(place)))
        }
        LogicalPlan::Join(own) if matches!(own.join_type, JoinType::Inner | JoinType::Left) => {
            let right = moved(&own.right, &|place| {
                Some(place + own.left.schema().fields().len())
                    .filter(|_| own.join_type == JoinType::Inner)
            });
            exposed(&own.left).into_iter().chain(right).collect()
        }
        _ => {
            super::extension::<super::AsOf>(plan).map_or(Vec::new(), |own| exposed(&own.inputs[0]))
        }
    }
}

/// Each expression that a derived column of `input` has, with what takes its place.
fn patterns(input: &LogicalPlan) -> Result<Vec<(Expr, Expr)>> {
    let mut found = Vec::new();
    for Exposed { shape, places } in exposed(input) {
        let column = |own: usize| {
            places[own]
                .map(|place| Expr::Column(Column::from(input.schema().qualified_field(place))))
        };
        // In terms of the columns that it names, and of plain ones alone.
        let mut spellings: Vec<[Option<Expr>; 2]> =
            (0..places.len()).map(|own| [column(own), column(own)]).collect();
        for (own, derived) in
            shape.order.iter().filter_map(|&own| Some((own, shape.derived[own].as_ref()?)))
        {
            let spell = |way: usize| {
                let respell = |term: Expr| match term
                    .try_as_col()
                    .map(|name| shape.schemas[0].index_of(&name.name))
                    .transpose()?
                {
                    Some(input) => {
                        spellings[input][way].clone().map(Transformed::yes).ok_or_else(|| {
                            datafusion_common::plan_datafusion_err!("it is out of sight")
                        })
                    }
                    None => Ok(Transformed::no(term)),
                };
                derived
                    .written
                    .clone()
                    .transform_up(respell)
                    .ok()
                    .map(|own| own.data)
                    .filter(|own| is_small(own) && own.any_column_refs())
            };
            let both = [spell(0), spell(1)];
            let from = &derived.written_type;
            let to = &shape.layout.fields[own].data_type;
            let is_exact = from == to
                || (from.is_string() && to.is_string())
                || (from.is_integer() && to.is_integer());
            for (spelled, stored) in both
                .iter()
                .flatten()
                .zip(column(own).into_iter().cycle())
                .filter(|(own, _)| own.try_as_col().is_none())
            {
                let as_cast = crate::functions::BUILT_IN.scalar[IDENTITY]
                    .call(vec![cast(spelled.clone(), to.clone())]);
                found.push((as_cast, stored.clone()));
                found.extend(is_exact.then(|| {
                    (spelled.clone(), if from == to { stored } else { cast(stored, from.clone()) })
                }));
            }
            spellings[own][1] = both[1].clone().filter(|_| from == to);
        }
    }
    Ok(found)
}

/// Columns that each use the last one twice would otherwise grow without bound.
fn is_small(expr: &Expr) -> bool {
    let mut terms = 0;
    let count = |_: &Expr| {
        terms += 1;
        Ok(terms > 200)
    };
    !expr.exists(count).unwrap_or(true)
}

pub fn use_stored(plan: LogicalPlan) -> Result<LogicalPlan> {
    let has_derived = |own: &LogicalPlan| matches!(own, LogicalPlan::TableScan(scan) if Snapshot::of(scan).is_some_and(|own| !own.shape.order.is_empty()));
    let stop = |own: &LogicalPlan| {
        Ok(if has_derived(own) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    };
    if plan.apply_with_subqueries(stop)? != TreeNodeRecursion::Stop {
        return Ok(plan);
    }
    let rewrite = |plan: LogicalPlan| {
        let is_rowwise = match &plan {
            LogicalPlan::Aggregate(own) => !matches!(own.group_expr[..], [Expr::GroupingSet(_)]),
            other => matches!(
                other,
                LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::Sort(_)
            ),
        };
        let patterns = if is_rowwise { patterns(plan.inputs()[0])? } else { Vec::new() };
        if patterns.is_empty() {
            return Ok(Transformed::no(plan));
        }
        let replace = |term: Expr| {
            Ok(patterns.iter().find(|own| own.0 == term).map_or(Transformed::no(term), |own| {
                Transformed::new(own.1.clone(), true, TreeNodeRecursion::Jump)
            }))
        };
        let names = NamePreserver::new(&plan);
        plan.map_expressions(|expr| {
            let name = names.save(&expr);
            Ok(Transformed::yes(name.restore(expr.transform_down(replace)?.data)))
        })
    };
    Ok(plan.transform_up_with_subqueries(rewrite)?.data)
}
