//! Replaces an expression that matches a derived column's definition with the stored column.

use std::sync::Arc;

use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{Column, Result};
use datafusion_expr::expr_rewriter::NamePreserver;
use datafusion_expr::{Expr, JoinType, LogicalPlan, cast};
use thence_functions::IDENTITY;

use crate::shape::Shape;
use crate::snapshot::Snapshot;

/// A table scan, with the index of each of the table's columns in a plan's output, if it is there.
struct Exposed {
    shape: Arc<Shape>,
    indices: Vec<Option<usize>>,
}

/// Returns the scans whose rows reach `plan`'s output unchanged. A join side that may be padded
/// with nulls does not count.
fn exposed(plan: &LogicalPlan) -> Vec<Exposed> {
    let moved = |input: &LogicalPlan, to: &dyn Fn(usize) -> Option<usize>| {
        let mut scans = exposed(input);
        scans
            .iter_mut()
            .flat_map(|scan| &mut scan.indices)
            .for_each(|index| *index = index.and_then(to));
        scans
    };
    match plan {
        LogicalPlan::TableScan(scan) => {
            let shape = Snapshot::of(scan)
                .map(|snapshot| snapshot.shape.clone())
                .filter(|shape| !shape.order.is_empty() && scan.projection.is_none());
            Vec::from_iter(shape.map(|shape| Exposed {
                indices: (0..shape.derived.len()).map(Some).collect(),
                shape,
            }))
        }
        LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::Sort(_)
        | LogicalPlan::Limit(_)
        | LogicalPlan::Window(_) => exposed(plan.inputs()[0]),
        LogicalPlan::Projection(projection) => {
            let source = |expr: &Expr| {
                projection.input.schema().maybe_index_of_column(
                    if let Expr::Alias(alias) = expr { &alias.expr } else { expr }.try_as_col()?,
                )
            };
            moved(&projection.input, &|index| {
                projection.expr.iter().position(|expr| source(expr) == Some(index))
            })
        }
        LogicalPlan::Join(join) if matches!(join.join_type, JoinType::Inner | JoinType::Left) => {
            let right = moved(&join.right, &|index| {
                Some(index + join.left.schema().fields().len())
                    .filter(|_| join.join_type == JoinType::Inner)
            });
            exposed(&join.left).into_iter().chain(right).collect()
        }
        _ => super::extension::<super::AsOf>(plan)
            .map_or(Vec::new(), |asof| exposed(&asof.inputs[0])),
    }
}

/// Returns each expression that defines a derived column of `input`, paired with its replacement.
fn patterns(input: &LogicalPlan) -> Result<Vec<(Expr, Expr)>> {
    let mut patterns = Vec::new();
    for Exposed { shape, indices } in exposed(input) {
        let column = |table_column: usize| {
            indices[table_column]
                .map(|index| Expr::Column(Column::from(input.schema().qualified_field(index))))
        };
        // Each column has two spellings: in terms of the columns that its definition names, and in
        // terms of non-derived columns alone.
        let mut spellings: Vec<[Option<Expr>; 2]> = (0..indices.len())
            .map(|table_column| [column(table_column), column(table_column)])
            .collect();
        for (table_column, derived) in
            shape.order.iter().filter_map(|&index| Some((index, shape.derived[index].as_ref()?)))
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
                    .map(|transformed| transformed.data)
                    .filter(|expr| is_small(expr) && expr.any_column_refs())
            };
            let both = [spell(0), spell(1)];
            let from = &derived.written_type;
            let to = &shape.layout.fields[table_column].data_type;
            let is_exact = from == to
                || (from.is_string() && to.is_string())
                || (from.is_integer() && to.is_integer());
            for (spelled, stored) in both
                .iter()
                .flatten()
                .zip(column(table_column).into_iter().cycle())
                .filter(|(spelled, _)| spelled.try_as_col().is_none())
            {
                let as_cast = thence_functions::BUILT_IN.scalar[IDENTITY]
                    .call(vec![cast(spelled.clone(), to.clone())]);
                patterns.push((as_cast, stored.clone()));
                patterns.extend(is_exact.then(|| {
                    (spelled.clone(), if from == to { stored } else { cast(stored, from.clone()) })
                }));
            }
            spellings[table_column][1] = both[1].clone().filter(|_| from == to);
        }
    }
    Ok(patterns)
}

/// Whether `expr` is small enough to be a pattern. Without a limit, a chain of columns that each
/// use the previous one twice would expand exponentially.
fn is_small(expr: &Expr) -> bool {
    let mut terms = 0;
    let count = |_: &Expr| {
        terms += 1;
        Ok(terms > 200)
    };
    !expr.exists(count).unwrap_or(true)
}

/// Rewrites `plan` to read stored derived columns instead of computing their expressions.
pub fn use_stored(plan: LogicalPlan) -> Result<LogicalPlan> {
    let has_derived = |node: &LogicalPlan| matches!(node, LogicalPlan::TableScan(scan) if Snapshot::of(scan).is_some_and(|snapshot| !snapshot.shape.order.is_empty()));
    let stop = |node: &LogicalPlan| {
        Ok(if has_derived(node) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    };
    if plan.apply_with_subqueries(stop)? != TreeNodeRecursion::Stop {
        return Ok(plan);
    }
    let rewrite = |plan: LogicalPlan| {
        let is_rowwise = match &plan {
            LogicalPlan::Aggregate(aggregate) => {
                !matches!(aggregate.group_expr[..], [Expr::GroupingSet(_)])
            }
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
            Ok(patterns
                .iter()
                .find(|pattern| pattern.0 == term)
                .map_or(Transformed::no(term), |pattern| {
                    Transformed::new(pattern.1.clone(), true, TreeNodeRecursion::Jump)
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
