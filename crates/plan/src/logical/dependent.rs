//! Rewrites correlated subqueries of any shape as joins. DataFusion rewrites only the simplest.
//!
//! A subquery depends on its outer row through a few columns. The *domain* is their distinct
//! values. Each of the subquery's operators is made to work for all of the domain at once, and the
//! result is joined back on those columns:
//!
//! ```text
//! (SELECT max(eps) FROM f                 p LEFT JOIN (SELECT d.*, max(eps)
//!  WHERE f.tic = p.tic                                 FROM (SELECT DISTINCT tic, date FROM p) d
//!    AND f.filed <= p.date)                            JOIN f ON f.tic = d.tic AND f.filed <= d.date
//!                                                      GROUP BY d.*) USING (tic, date)
//! ```
//!
//! The method is Neumann and Kemper's, from "Unnesting Arbitrary Queries" (2015).

use std::sync::Arc;

use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{Column, DFSchema, NullEquality, Result, ScalarValue};
use datafusion_expr::expr::InSubquery;
use datafusion_expr::expr_rewriter::NamePreserver;
use datafusion_expr::{
    Distinct, Expr, ExprFunctionExt, Join, JoinType, Limit, LogicalPlan,
    LogicalPlanBuilder as Builder, lit, when,
};
use datafusion_functions_aggregate::expr_fn::{bool_or, count, first_value};
use datafusion_functions_window::row_number::row_number;
use thence_error::query_error;
use thence_functions::{BUILT_IN, ONLY, external};

use super::barrier;

/// Whether a subquery in `plan` still reads a row outside it.
pub fn has_correlation(plan: &LogicalPlan) -> bool {
    !outer_columns(plan).is_empty()
}

/// Whether a window function's rows depend on a row outside its query. DataFusion would move that
/// condition above the window, which would then see other rows.
pub fn has_correlated_window(plan: &LogicalPlan) -> bool {
    let mut has_window = false;
    _ = plan.apply_with_subqueries(|node| {
        has_window |= matches!(node, LogicalPlan::Window(_))
            && node.exists(|step| Ok(step.contains_outer_reference()))?;
        Ok(TreeNodeRecursion::Continue)
    });
    has_window
}

/// Replaces each correlated subquery and `LATERAL` join in `plan` with a join on its domain.
pub fn decorrelate(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut count = 0;
    let flatten = |plan: LogicalPlan| match &plan {
        LogicalPlan::Join(join)
            if outer_columns(&join.right)
                .iter()
                .any(|column| join.left.schema().has_column(column))
                && is_lateral(&join.right) =>
        {
            count += 1;
            lateral(join, count).map(Transformed::yes)
        }
        _ if plan.inputs().len() == 1 => subqueries(plan, &mut count),
        _ => Ok(Transformed::no(plan)),
    };
    Ok(plan.transform_up_with_subqueries(flatten)?.data)
}

/// Whether a plan is written after `LATERAL`.
pub fn is_lateral(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::SubqueryAlias(_) | LogicalPlan::Projection(_) => is_lateral(plan.inputs()[0]),
        other => matches!(other, LogicalPlan::Subquery(_)),
    }
}

fn unsupported<T>(what: &str) -> Result<T> {
    let error = query_error(format!("a correlated subquery {what} is not supported"));
    Err(external(error.help("write it as a join; for the latest row before a time, an ASOF JOIN")))
}

fn each_expr(plan: &LogicalPlan, mut visit: impl FnMut(&Expr)) {
    _ = plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expr| {
            expr.apply(|term| {
                visit(term);
                Ok(TreeNodeRecursion::Continue)
            })
        })
    });
}

fn outer_columns(plan: &LogicalPlan) -> Vec<Column> {
    let mut columns = Vec::new();
    each_expr(plan, |term| {
        if let Expr::OuterReferenceColumn(_, column) = term {
            columns.extend((!columns.contains(column)).then(|| column.clone()));
        }
    });
    columns
}

fn named(name: &str) -> Expr {
    Expr::Column(Column::from_name(name))
}

fn columns(schema: &DFSchema) -> impl Iterator<Item = Expr> + use<> {
    schema.columns().into_iter().map(Expr::Column)
}

/// Rewrites `expr` for use inside a subquery: columns of `outside` become outer references.
fn from_inside(expr: Expr, outside: &DFSchema) -> Result<Expr> {
    let moved = expr.transform_up(|term| match &term {
        Expr::Column(column) if outside.has_column(column) => {
            let field = outside.qualified_field_from_column(column)?.1.clone();
            Ok(Transformed::yes(Expr::OuterReferenceColumn(field, column.clone())))
        }
        _ => Ok(Transformed::no(term)),
    });
    Ok(moved?.data)
}

/// If `term` is a correlated subquery, returns a plan for its value: at most one row, with one
/// column called `name`.
fn one_value(term: &Expr, outside: &DFSchema, name: &str) -> Result<Option<LogicalPlan>> {
    let (Expr::ScalarSubquery(nested)
    | Expr::InSubquery(InSubquery { subquery: nested, .. })
    | Expr::Exists(datafusion_expr::expr::Exists { subquery: nested, .. })) = term
    else {
        return Ok(None);
    };
    if !has_correlation(&nested.subquery) {
        return Ok(None);
    }
    let rows = Builder::from(nested.subquery.clone());
    let no_keys = Vec::<Expr>::new();
    let first = columns(nested.subquery.schema()).next().unwrap_or_default();
    let count_all = count(lit(1)).alias("#all");
    let not_if = |negated: bool, test: Expr| if negated { !test } else { test };
    let (rows, value) = match term {
        Expr::Exists(exists) => (
            rows.aggregate(no_keys, [count_all])?,
            not_if(exists.negated, named("#all").gt(lit(0))),
        ),
        Expr::InSubquery(InSubquery { expr, negated, .. }) => {
            let equal = from_inside((**expr).clone(), outside)?.eq(first);
            let calls =
                [count_all, bool_or(equal.clone()).alias("#any"), count(equal).alias("#sure")];
            let is_member = when(named("#any"), lit(true))
                .when(named("#sure").eq(named("#all")), lit(false))
                .end()?;
            (rows.aggregate(no_keys, calls)?, not_if(*negated, is_member))
        }
        _ if nested.subquery.max_rows().is_some_and(|max_rows| max_rows <= 1) => (rows, first),
        _ => {
            let calls = [count_all, first_value(first, Vec::new()).alias("#first")];
            (
                rows.aggregate(no_keys, calls)?,
                BUILT_IN.scalar[ONLY].call(vec![named("#first"), named("#all")]),
            )
        }
    };
    rows.project([value.alias(name)])?.build().map(Some)
}

/// Joins each correlated subquery of a single-input operator to that input, and replaces the
/// subquery with the joined column.
fn subqueries(plan: LogicalPlan, count: &mut usize) -> Result<Transformed<LogicalPlan>> {
    let input = plan.inputs()[0].clone();
    let schema = plan.schema().clone();
    let names = NamePreserver::new(&plan);
    let mut joined = input.clone();
    let replaced = plan.map_expressions(|expr| {
        let saved = names.save(&expr);
        let replaced = expr.transform_up(|term| {
            let name = format!("#subquery {count}");
            let Some(value) = one_value(&term, input.schema(), &name)? else {
                return Ok(Transformed::no(term));
            };
            *count += 1;
            joined = Domain::new(&input, &value, *count)?.join(
                joined.clone(),
                &value,
                JoinType::Left,
            )?;
            Ok(Transformed::yes(named(&name)))
        });
        Ok(replaced?.update_data(|expr| saved.restore(expr)))
    })?;
    if !replaced.transformed {
        return Ok(replaced);
    }
    let plan = replaced.data.with_new_exprs(replaced.data.expressions(), vec![joined])?;
    Builder::from(plan).project(columns(&schema))?.build().map(Transformed::yes)
}

fn lateral(join: &Join, count: usize) -> Result<LogicalPlan> {
    let mut right = Builder::from(join.right.clone());
    if let Some(test) = &join.filter {
        right = right.filter(from_inside(test.clone(), join.left.schema())?)?;
    }
    let right = right.build()?;
    match join.join_type {
        JoinType::Inner | JoinType::Left => Domain::new(&join.left, &right, count)?.join(
            (*join.left).clone(),
            &right,
            join.join_type,
        ),
        _ => unsupported("in this kind of join"),
    }
}

/// The distinct values of the outer columns that a subquery reads. Its columns are the *keys*.
struct Domain {
    plan: LogicalPlan,
    /// Each outer column, and its name in `plan`.
    names: Vec<(Column, String)>,
}

impl Domain {
    /// `number` keeps this domain's column names distinct from those of any other domain.
    fn new(outside: &LogicalPlan, inside: &LogicalPlan, number: usize) -> Result<Self> {
        let mut is_volatile = false;
        each_expr(outside, |term| is_volatile |= term.is_volatile_node());
        if is_volatile {
            return unsupported("on rows that depend on chance");
        }
        let correlated =
            outer_columns(inside).into_iter().filter(|column| outside.schema().has_column(column));
        let names: Vec<_> = correlated
            .enumerate()
            .map(|(index, column)| (column, format!("#outer {number} {index}")))
            .collect();
        let mut keys: Vec<Expr> =
            names.iter().map(|(column, name)| Expr::Column(column.clone()).alias(name)).collect();
        let plan = match keys.is_empty() {
            true => Builder::empty(true),
            false => {
                Builder::from(outside.clone()).project(std::mem::take(&mut keys))?.distinct()?
            }
        };
        Ok(Self { plan: plan.build()?, names })
    }

    fn keys(&self) -> impl Iterator<Item = Expr> + Clone {
        self.names.iter().map(|(_, name)| named(name))
    }

    /// Joins each row of `outside` to the rows that the subquery `inside` gives for it.
    fn join(
        &self,
        outside: LogicalPlan,
        inside: &LogicalPlan,
        kind: JoinType,
    ) -> Result<LogicalPlan> {
        let kept: Vec<Expr> = columns(outside.schema()).chain(columns(inside.schema())).collect();
        let keys = self
            .names
            .iter()
            .map(|(column, name)| (column.clone(), Column::from_name(name)))
            .unzip();
        Builder::from(Self::matched(outside, self.push(inside)?, kind, keys.0, keys.1, None)?)
            .project(kept)?
            .build()
    }

    /// Builds a join in which null keys match. It is behind a barrier, since DataFusion would also let
    /// nulls match in a `WHERE` that it pushed into the join.
    fn matched(
        left: LogicalPlan,
        right: LogicalPlan,
        kind: JoinType,
        left_keys: Vec<Column>,
        right_keys: Vec<Column>,
        test: Option<Expr>,
    ) -> Result<LogicalPlan> {
        let test = test.or(left_keys.is_empty().then(|| lit(true)));
        Builder::from(left)
            .join_detailed(
                right,
                kind,
                (left_keys, right_keys),
                test,
                NullEquality::NullEqualsNull,
            )?
            .build()
            .map(barrier)
    }

    /// Replaces the outer references in `expr` with the domain's keys.
    fn inside(&self, expr: &Expr) -> Result<Expr> {
        let moved = expr.clone().transform_up(|term| {
            let Expr::OuterReferenceColumn(_, column) = &term else {
                return Ok(Transformed::no(term));
            };
            let name = self.names.iter().find(|(outer, _)| outer == column);
            Ok(name.map_or(Transformed::no(term), |(_, name)| Transformed::yes(named(name))))
        });
        Ok(moved?.data)
    }

    fn all_inside<'e>(&self, exprs: impl IntoIterator<Item = &'e Expr>) -> Result<Vec<Expr>> {
        exprs.into_iter().map(|expr| self.inside(expr)).collect()
    }

    /// Projects `exprs` from `rows` under the names of `plan`'s columns, followed by the keys.
    fn named_as(
        &self,
        plan: &LogicalPlan,
        rows: Builder,
        exprs: impl IntoIterator<Item = Expr>,
    ) -> Result<LogicalPlan> {
        let with_fields = exprs.into_iter().zip(plan.schema().iter());
        let aliased = with_fields.map(|(expr, (table, field))| {
            expr.unalias().alias_qualified(table.cloned(), field.name())
        });
        let exprs = aliased.chain(self.keys()).collect();
        datafusion_expr::Projection::try_new(exprs, Arc::new(rows.build()?))
            .map(LogicalPlan::Projection)
    }

    /// Pushes the domain down into `plan`. The result has `plan`'s rows for each value of the
    /// domain: its columns, then the keys.
    fn push(&self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        let plan_columns = || columns(plan.schema());
        if !outer_columns(plan)
            .iter()
            .any(|column| self.names.iter().any(|(outer, _)| outer == column))
        {
            let plan = if let LogicalPlan::Subquery(inner) = plan { &inner.subquery } else { plan };
            return self.named_as(
                plan,
                Builder::from(self.plan.clone()).cross_join(plan.clone())?,
                plan_columns(),
            );
        }
        let input = || self.push(plan.inputs()[0]).map(Builder::from);
        let numbered = |exprs: Vec<Expr>| {
            exprs
                .into_iter()
                .enumerate()
                .map(|(index, expr)| expr.unalias().alias(format!("#{index}")))
        };
        let numbers = || (0..).map(|index| named(&format!("#{index}")));
        match plan {
            LogicalPlan::Subquery(inner) => self.push(&inner.subquery),
            LogicalPlan::SubqueryAlias(alias) => {
                self.named_as(plan, input()?, columns(alias.input.schema()))
            }
            LogicalPlan::Projection(projection) => {
                self.named_as(plan, input()?, self.all_inside(&projection.expr)?)
            }
            LogicalPlan::Filter(filter) => {
                input()?.filter(self.inside(&filter.predicate)?)?.build()
            }
            LogicalPlan::Distinct(Distinct::All(_)) => input()?.distinct()?.build(),
            LogicalPlan::Sort(sort) => {
                let keys = sort.expr.iter().map(|key| Ok(key.with_expr(self.inside(&key.expr)?)));
                input()?.sort(keys.collect::<Result<Vec<_>>>()?)?.build()
            }
            LogicalPlan::Limit(Limit { skip: None, fetch: None, .. }) => {
                input()?.build().map(barrier)
            }
            LogicalPlan::Limit(Limit { skip, fetch, .. }) => {
                let row_position = named("#place");
                let skip = skip.as_deref().cloned().unwrap_or(lit(0i64));
                let end = fetch
                    .as_deref()
                    .map(|fetch| row_position.clone().lt_eq(skip.clone() + fetch.clone()));
                let rows = input()?.window([row_number()
                    .partition_by(self.keys().collect())
                    .build()?
                    .alias("#place")])?;
                self.named_as(
                    plan,
                    rows.filter(end.into_iter().fold(row_position.gt(skip), Expr::and))?,
                    plan_columns(),
                )
            }
            LogicalPlan::Window(window) => {
                let mut calls: Vec<Expr> =
                    self.all_inside(&window.window_expr)?.into_iter().map(Expr::unalias).collect();
                for call in &mut calls {
                    if let Expr::WindowFunction(call) = call {
                        call.params.partition_by.extend(self.keys());
                    }
                }
                self.named_as(
                    plan,
                    input()?.window(numbered(calls))?,
                    columns(window.input.schema()).chain(numbers()),
                )
            }
            LogicalPlan::Aggregate(group)
                if !group.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) =>
            {
                let mut exprs =
                    numbered(self.all_inside(group.group_expr.iter().chain(&group.aggr_expr))?);
                let keys: Vec<Expr> =
                    exprs.by_ref().take(group.group_expr.len()).chain(self.keys()).collect();
                let grouped = self.named_as(plan, input()?.aggregate(keys, exprs)?, numbers())?;
                if group.group_expr.is_empty() {
                    self.with_empty_groups(plan, grouped)
                } else {
                    Ok(grouped)
                }
            }
            LogicalPlan::Union(union) => {
                let pushed = union.inputs.iter().map(|side| {
                    self.named_as(plan, self.push(side)?.into(), columns(side.schema()))
                });
                let combined =
                    pushed.reduce(|combined, side| Builder::from(combined?).union(side?)?.build());
                combined.expect("a union has inputs")
            }
            LogicalPlan::Unnest(unnest) => input()?
                .unnest_columns_with_options(unnest.exec_columns.clone(), unnest.options.clone())?
                .build(),
            LogicalPlan::Join(join)
                if !matches!(join.join_type, JoinType::Right | JoinType::Full) =>
            {
                let equals = |(a, b): &(Expr, Expr)| match join.null_equality {
                    NullEquality::NullEqualsNull => datafusion_expr::binary_expr(
                        a.clone(),
                        datafusion_expr::Operator::IsNotDistinctFrom,
                        b.clone(),
                    ),
                    NullEquality::NullEqualsNothing => a.clone().eq(b.clone()),
                };
                let mut tests: Vec<Expr> =
                    join.on.iter().map(equals).chain(join.filter.clone()).collect();
                let mut right = (*join.right).clone();
                if has_correlation(&right) {
                    let (copies, keys) = self.with_other_keys(self.push(&right)?)?;
                    let same = |(key, copy): (Expr, Column)| {
                        datafusion_expr::binary_expr(
                            key,
                            datafusion_expr::Operator::IsNotDistinctFrom,
                            Expr::Column(copy),
                        )
                    };
                    tests.extend(self.keys().zip(keys).map(same));
                    right = copies;
                }
                self.named_as(
                    plan,
                    input()?.join_on(right, join.join_type, self.all_inside(&tests)?)?,
                    plan_columns(),
                )
            }
            _ => unsupported("of this kind"),
        }
    }

    /// Renames the key columns of `pushed`, and returns the plan and the renamed columns.
    fn with_other_keys(&self, pushed: LogicalPlan) -> Result<(LogicalPlan, Vec<Column>)> {
        let copies: Vec<String> =
            self.names.iter().map(|(_, name)| format!("{name} again")).collect();
        let data_columns =
            columns(pushed.schema()).take(pushed.schema().fields().len() - copies.len());
        let exprs: Vec<Expr> = data_columns
            .chain(self.keys().zip(&copies).map(|(key, name)| key.alias(name)))
            .collect();
        Ok((
            Builder::from(pushed).project(exprs)?.build()?,
            copies.iter().map(Column::from_name).collect(),
        ))
    }

    /// An aggregate with no `GROUP BY` has a row even where its input has none.
    fn with_empty_groups(&self, plan: &LogicalPlan, grouped: LogicalPlan) -> Result<LogicalPlan> {
        let (grouped, copies) = self.with_other_keys(grouped)?;
        let keys = self.names.iter().map(|(_, name)| Column::from_name(name)).collect();
        let joined = Self::matched(self.plan.clone(), grouped, JoinType::Left, keys, copies, None)?;
        let of_nothing =
            |((call, column), field): ((Expr, Expr), &arrow::datatypes::FieldRef)| match call
                .unalias()
            {
                Expr::AggregateFunction(call) => {
                    Ok(match call.func.default_value(field.data_type())? {
                        value if ScalarValue::is_null(&value) => column,
                        value => BUILT_IN.scalar["coalesce"].call(vec![column, lit(value)]),
                    })
                }
                _ => unsupported("of this kind"),
            };
        let calls =
            plan.expressions().into_iter().zip(columns(plan.schema())).zip(plan.schema().fields());
        self.named_as(plan, joined.into(), calls.map(of_nothing).collect::<Result<Vec<_>>>()?)
    }
}
