//! Runs a correlated subquery of any shape, once for each value that it depends on.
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

use arrow::datatypes::FieldRef;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{Column, NullEquality, Result, ScalarValue};
use datafusion_expr::{
    Aggregate, Distinct, Expr, ExprFunctionExt, JoinType, Limit, LogicalPlan,
    LogicalPlanBuilder as Builder, lit,
};
use datafusion_functions_window::row_number::row_number;
use thence_error::query_error;
use thence_functions::external;

use super::attached::attach;
use super::calls::{coalesce, with_filter};
use super::outer::{Outer, has_correlation, is_volatile, outer_columns};
use super::swept::swept;
use crate::logical::conditions::tests_of;
use crate::logical::names::{Names, columns, named, named_as};
use crate::logical::{AsOf, KeyPair, RangeJoin, barrier, extension};

pub(super) fn unsupported<T>(what: &str) -> Result<T> {
    let error = query_error(format!("a correlated subquery {what} is not supported"));
    Err(external(error.help("write it as a join; for the latest row before a time, an ASOF JOIN")))
}

/// Returns the `column` of an aggregate's results, with its result for no rows in place of a null.
pub(super) fn or_default(call: &Expr, column: Expr, field: &FieldRef) -> Result<Expr> {
    let Expr::AggregateFunction(call) = call.clone().unalias_nested().data else {
        return unsupported("of this kind");
    };
    Ok(match call.func.default_value(field.data_type())? {
        value if ScalarValue::is_null(&value) => column,
        value => coalesce(column, lit(value)),
    })
}

/// The distinct values of the outer columns that a subquery reads. Its columns are the *keys*.
pub(super) struct Domain<'n> {
    plan: LogicalPlan,
    /// Each outer column, and its name in `plan`.
    renamed: Vec<(Column, String)>,
    names: &'n Names,
}

impl<'n> Domain<'n> {
    pub fn new(outside: &LogicalPlan, inside: &LogicalPlan, names: &'n Names) -> Result<Self> {
        if is_volatile(outside) {
            return unsupported("on rows that depend on chance");
        }
        let mut read = outer_columns(inside);
        read.retain(|column| outside.schema().has_column(column));
        if read.is_empty() {
            return Ok(Self { plan: Builder::empty(true).build()?, renamed: Vec::new(), names });
        }
        let domain = Self::of_columns(outside, read, names)?;
        Ok(Self { plan: Builder::from(domain.plan).distinct()?.build()?, ..domain })
    }

    /// Makes a domain of all the columns of `rows`, of which no two are equal.
    pub fn of_distinct(rows: &LogicalPlan, names: &'n Names) -> Result<Self> {
        Self::of_columns(rows, rows.schema().columns(), names)
    }

    fn of_columns(rows: &LogicalPlan, read: Vec<Column>, names: &'n Names) -> Result<Self> {
        let with_name = |column: Column| {
            let name = names.fresh(&column.flat_name());
            (column, name)
        };
        let renamed: Vec<_> = read.into_iter().map(with_name).collect();
        let keys = renamed.iter().map(|(column, name)| Expr::Column(column.clone()).alias(name));
        Ok(Self { plan: Builder::from(rows.clone()).project(keys)?.build()?, renamed, names })
    }

    pub fn keys(&self) -> impl Iterator<Item = Expr> + Clone {
        self.renamed.iter().map(|(_, name)| named(name))
    }

    fn as_outer(&self) -> Outer<'_> {
        Outer { plan: self.plan.clone(), renamed: &self.renamed, names: self.names }
    }

    /// Joins each row of `outside` to the rows that the subquery `inside` gives for it.
    pub fn join(
        &self,
        outside: LogicalPlan,
        inside: &LogicalPlan,
        kind: JoinType,
    ) -> Result<LogicalPlan> {
        let kept: Vec<Expr> = columns(outside.schema()).chain(columns(inside.schema())).collect();
        let keys = self
            .renamed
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
            let name = self.renamed.iter().find(|(outer, _)| outer == column);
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
        let exprs = named_as(plan.schema(), exprs).into_iter().chain(self.keys()).collect();
        datafusion_expr::Projection::try_new(exprs, Arc::new(rows.build()?))
            .map(LogicalPlan::Projection)
    }

    /// Pushes the domain down into `plan`. The result has `plan`'s rows for each value of the
    /// domain: its columns, then the keys.
    pub fn push(&self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        let plan_columns = || columns(plan.schema());
        if !outer_columns(plan)
            .iter()
            .any(|column| self.renamed.iter().any(|(outer, _)| outer == column))
        {
            let plan = if let LogicalPlan::Subquery(inner) = plan { &inner.subquery } else { plan };
            return self.named_as(
                plan,
                Builder::from(self.plan.clone()).cross_join(plan.clone())?,
                plan_columns(),
            );
        }
        if let Some(attached) = swept(plan, &self.as_outer())? {
            let attached = attached.into_inner()?;
            return self.named_as(plan, attached.plan.into(), attached.columns);
        } else if let LogicalPlan::Aggregate(group) = plan
            && let Some(grouped) = self.over_first_rows(plan, group)?
        {
            return Ok(grouped);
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
                let mut tests = tests_of(join);
                let mut right = (*join.right).clone();
                if has_correlation(&right) {
                    let (copies, keys) = self.with_other_keys(self.push(&right)?)?;
                    let same = |(left, copy): (Expr, Column)| {
                        KeyPair { left, right: Expr::Column(copy), nulls_match: true }.test()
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
            // These joins treat each left row by itself.
            _ if (extension::<AsOf>(plan).is_some() || extension::<RangeJoin>(plan).is_some())
                && !has_correlation(plan.inputs()[1])
                && !plan.contains_outer_reference() =>
            {
                let inputs = vec![input()?.build()?, plan.inputs()[1].clone()];
                self.named_as(
                    plan,
                    plan.with_new_exprs(plan.expressions(), inputs)?.into(),
                    plan_columns(),
                )
            }
            _ => unsupported("of this kind"),
        }
    }

    /// Pushes the domain into aggregates of a subquery's first rows, if `group` is that. Their join
    /// keeps every value of the domain, so no group is missing.
    fn over_first_rows(
        &self,
        plan: &LogicalPlan,
        group: &Aggregate,
    ) -> Result<Option<LogicalPlan>> {
        if !group.group_expr.is_empty() {
            return Ok(None);
        }
        let outer = self.as_outer();
        let Some(rows) = attach(&group.input, &outer, &|core| swept(core, &outer))? else {
            return Ok(None);
        };
        let call = |(expr, field): (&Expr, &FieldRef)| {
            let Expr::AggregateFunction(call) =
                outer.inlined(expr, group.input.schema(), &rows.columns)?
            else {
                return None;
            };
            let call = rows.is_present.iter().cloned().fold(call, with_filter);
            Some(self.names.give(Expr::AggregateFunction(call), field.name()))
        };
        let calls = group.aggr_expr.iter().zip(group.schema.fields()).map(call);
        let Some((calls, values)) = calls.collect::<Option<(Vec<_>, Vec<_>)>>() else {
            return Ok(None);
        };
        self.named_as(plan, Builder::from(rows.plan).aggregate(self.keys(), calls)?, values)
            .map(Some)
    }

    /// Renames the key columns of `pushed`, and returns the plan and the renamed columns.
    fn with_other_keys(&self, pushed: LogicalPlan) -> Result<(LogicalPlan, Vec<Column>)> {
        let keys: Vec<Expr> = self.keys().collect();
        let copies: Vec<String> =
            self.renamed.iter().map(|(_, name)| self.names.fresh(name)).collect();
        let exprs: Vec<Expr> = (columns(pushed.schema()).filter(|column| !keys.contains(column)))
            .chain(self.keys().zip(&copies).map(|(key, name)| key.alias(name)))
            .collect();
        Ok((
            Builder::from(pushed).project(exprs)?.build()?,
            copies.iter().map(Column::from_name).collect(),
        ))
    }

    /// Adds to `pushed` a row of nulls for each value of the domain that has no row in it.
    pub fn padded(&self, pushed: LogicalPlan) -> Result<LogicalPlan> {
        let (pushed, copies) = self.with_other_keys(pushed)?;
        let keys = self.renamed.iter().map(|(_, name)| Column::from_name(name)).collect();
        Self::matched(self.plan.clone(), pushed, JoinType::Left, keys, copies, None)
    }

    /// An aggregate with no `GROUP BY` has a row even where its input has none.
    fn with_empty_groups(&self, plan: &LogicalPlan, grouped: LogicalPlan) -> Result<LogicalPlan> {
        let calls = plan.expressions();
        let values = calls.iter().zip(columns(plan.schema())).zip(plan.schema().fields());
        let values = values.map(|((call, column), field)| or_default(call, column, field));
        self.named_as(plan, self.padded(grouped)?.into(), values.collect::<Result<Vec<_>>>()?)
    }
}
