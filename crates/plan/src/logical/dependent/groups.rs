//! Rewrites a range join that is grouped by one side, so that it lists no pairs.
//!
//! The aggregates of each row's matches come from a [`RangeJoin`](crate::logical::RangeJoin). A
//! group may have several rows of that side, though. Sums, counts and extremes are then aggregated
//! once more. For any other aggregate, only those groups list their pairs.

use arrow::datatypes::DataType;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DFSchema, Result, ScalarValue};
use datafusion_expr::expr::AggregateFunction;
use datafusion_expr::{
    Aggregate, Expr, ExprSchemable, JoinType, LogicalPlan, LogicalPlanBuilder as Builder, cast,
    lit, when,
};
use datafusion_functions_aggregate::expr_fn::{bool_and, count, first_value, min, sum};
use datafusion_functions_window::row_number::row_number;
use thence_functions::{BUILT_IN, PARTIAL_SUM, SUM_OF_PARTIALS};

use super::attached::marked;
use super::calls::{Calls, coalesce, like, of_one_value, unmarked};
use super::flat::{Flat, filtered};
use super::outer::{Outer, has_correlation, is_volatile};
use super::swept::range_join;
use crate::logical::conditions::tests_of;
use crate::logical::names::{Names, columns, named_as};
use crate::logical::wide::{aggregate, projection};
use crate::logical::{Conditions, KeyPair, RangeOutput, SidesRead, barrier, is_timed};

/// The aggregates whose result is the same however often each row is repeated.
const IGNORE_REPEATS: [&str; 7] =
    ["min", "max", "bool_and", "bool_or", "any_value", "first_value", "last_value"];

/// The label of the aggregate that says whether a group's results come from its one outer row.
const HAS_ONE_ROW: &str = "has one row";

/// Whether `group` is the last step of a rewrite, which lists pairs only for the groups that several
/// outer rows share.
pub fn groups_shared_rows(group: &Aggregate) -> bool {
    group.schema.fields().iter().any(|field| thence_functions::tidy(field.name()) == HAS_ONE_ROW)
}

/// A `GROUP BY` of a join, seen from the side that has the keys.
struct GroupedJoin<'g> {
    /// The side that has the keys.
    outer: Outer<'g>,
    right: LogicalPlan,
    conditions: Conditions,
    keeps_unmatched: bool,
    /// Whether the join's rows follow `right`, which is the side that is written first.
    is_swapped: bool,
    keys: Vec<Expr>,
    calls: Vec<AggregateFunction>,
}

/// The aggregates of the last `GROUP BY`, as they are collected.
struct Totals<'t> {
    names: &'t Names,
    calls: Vec<Expr>,
}

impl Totals<'_> {
    fn add(&mut self, call: Expr, label: &str) -> Expr {
        let (call, column) = self.names.give(call, label);
        self.calls.push(call);
        column
    }
}

/// Rewrites each `GROUP BY` of a range join in `plan` that need not list its pairs.
pub(super) fn sweep_groups(plan: LogicalPlan, names: &Names) -> Result<LogicalPlan> {
    let rewrite = |node: LogicalPlan| {
        if let LogicalPlan::Aggregate(group) = &node {
            for is_swapped in [false, true] {
                if let Some(join) = GroupedJoin::of(group, is_swapped, names)
                    && !has_correlation(&node)
                    && !is_timed(&node)
                    && let Some(plan) = join.rewritten(&group.schema)?
                {
                    return Ok(Transformed::yes(plan));
                }
            }
        }
        Ok(Transformed::no(node))
    };
    Ok(plan.transform_up_with_subqueries(rewrite)?.data)
}

impl<'g> GroupedJoin<'g> {
    fn of(group: &Aggregate, is_swapped: bool, names: &'g Names) -> Option<Self> {
        let nothing = Outer::new(Builder::empty(true).build().ok()?, names);
        let flat = Flat::above_join(&group.input, &nothing).filter(|flat| flat.order.is_empty())?;
        let LogicalPlan::Join(join) = &flat.rows else { return None };
        let keeps_unmatched = match (join.join_type, is_swapped) {
            (JoinType::Inner, _) => false,
            (JoinType::Left, false) | (JoinType::Right, true) => true,
            _ => return None,
        };
        let (left, right) =
            if is_swapped { (&join.right, &join.left) } else { (&join.left, &join.right) };
        let mut conditions = Conditions::of(&tests_of(join), left.schema());
        let mut left_tests = flat.tests.clone();
        if !keeps_unmatched {
            conditions = Conditions::of(tests_of(join).iter().chain(&flat.tests), left.schema());
            left_tests = std::mem::take(&mut conditions.of_left);
        }
        let inlined = |expr: &Expr| nothing.inlined(expr, group.input.schema(), &flat.columns);
        let keys = group.group_expr.iter().map(inlined).collect::<Option<Vec<_>>>()?;
        let is_of_left = |expr: &Expr| {
            !matches!(expr, Expr::GroupingSet(_)) && !SidesRead::by(expr, left.schema()).has_right()
        };
        let call = |expr: &Expr| match inlined(expr)? {
            Expr::AggregateFunction(call) => Some(call),
            _ => None,
        };
        let is_range_join = !conditions.bounds.is_empty() && conditions.others.is_empty();
        (is_range_join && keys.iter().chain(&left_tests).all(is_of_left)).then_some(())?;
        Some(Self {
            outer: Outer::new(filtered((**left).clone(), left_tests).ok()?, names),
            right: (**right).clone(),
            conditions,
            keeps_unmatched,
            is_swapped,
            keys,
            calls: group.aggr_expr.iter().map(call).collect::<Option<_>>()?,
        })
    }

    /// Returns a plan with the columns of `schema`, which are the keys and then the calls.
    fn rewritten(mut self, schema: &DFSchema) -> Result<Option<LogicalPlan>> {
        let names = self.outer.names;
        let mut position = None;
        if self.is_swapped {
            // Groups come in order of first appearance, which is by their first matches.
            let (call, column) = names.give(row_number(), "position");
            self.right = Builder::from(self.right).window([call])?.build()?;
            position = Some(column);
        }
        let mut totals = Totals { names, calls: Vec::new() };
        let mut found = self.in_two_steps(position.as_ref(), &mut totals)?;
        if found.is_none()
            && !self.keys.is_empty()
            && !is_volatile(&self.outer.plan)
            && !is_volatile(&self.right)
        {
            totals.calls.clear();
            found = self.with_pairs_of_shared(position.as_ref(), &mut totals)?;
        }
        let Some((rows, values)) = found else { return Ok(None) };
        let (keys, key_columns): (Vec<_>, Vec<_>) = self
            .keys
            .iter()
            .zip(schema.fields())
            .map(|(key, field)| names.give(key.clone(), field.name()))
            .unzip();
        let groups = aggregate(keys, totals.calls, rows.into())?;
        let typed = key_columns.into_iter().chain(values).zip(schema.fields());
        let typed = typed.map(|(expr, field)| expr.cast_to(field.data_type(), groups.schema()));
        let exprs = named_as(schema, typed.collect::<Result<Vec<_>>>()?);
        projection(exprs, groups.into()).map(Some)
    }

    /// Whether a call has the same result on the outer rows as on their pairs.
    fn is_of_outer_rows(&self, call: &AggregateFunction) -> bool {
        let sides = SidesRead::by(&Expr::AggregateFunction(call.clone()), self.outer.schema());
        let name = call.func.name();
        // Where the pairs follow the other side, the last of them is not the last outer row's.
        let is_in_order = !self.is_swapped || name != "last_value";
        !sides.has_right()
            && is_in_order
            && (IGNORE_REPEATS.contains(&name) || call.params.distinct)
    }

    /// Joins `calls` to `outer`, and returns the rows that the groups have, in their order.
    fn swept(
        &self,
        outer: &Outer<'_>,
        mut calls: Calls<'_>,
        position: Option<&Expr>,
    ) -> Result<Option<LogicalPlan>> {
        let first_match = position.and_then(|position| match min(position.clone()) {
            Expr::AggregateFunction(call) => calls.add(call),
            _ => None,
        });
        let matches = if self.keeps_unmatched { None } else { calls.matches() };
        let output = RangeOutput::Aggregates(calls.named());
        let joined =
            range_join(outer, self.right.clone(), self.conditions.clone(), Vec::new(), output)?;
        let Some(joined) = joined else { return Ok(None) };
        let rows =
            filtered(joined, matches.into_iter().map(|matches| matches.gt(lit(0i64))).collect())?;
        super::flat::sorted(
            rows,
            first_match.into_iter().map(|first| first.sort(true, false)).collect(),
        )
        .map(Some)
    }

    /// Aggregates each outer row's matches, and then those results.
    fn in_two_steps(
        &self,
        position: Option<&Expr>,
        totals: &mut Totals<'_>,
    ) -> Result<Option<(LogicalPlan, Vec<Expr>)>> {
        let Some(mut calls) = Calls::new(&self.outer, self.right.schema()) else { return Ok(None) };
        let mut value = |call: &AggregateFunction| {
            let name = call.func.name();
            if self.is_of_outer_rows(call) {
                return Some(totals.add(Expr::AggregateFunction(call.clone()), name));
            }
            let [argument] = &call.params.args[..] else { return None };
            let given = argument.get_type(&calls.schema).ok()?;
            let sum_of_partials = |exact| BUILT_IN.aggregate[SUM_OF_PARTIALS].call(vec![exact]);
            let mut partial = |call: &AggregateFunction| self.partial(call, &mut calls);
            Some(match name {
                "min" | "max" | "bool_and" | "bool_or" => {
                    totals.add(BUILT_IN.aggregate[name].call(vec![partial(call)?]), name)
                }
                _ if call.params.distinct => return None,
                "sum" if given.is_floating() => {
                    let exact = partial(&like(call, PARTIAL_SUM, argument.clone()))?;
                    totals.add(sum_of_partials(exact), name)
                }
                "sum" => totals.add(sum(partial(call)?), name),
                "count" => coalesce(totals.add(sum(partial(call)?), name), lit(0i64)),
                "avg" if given.is_integer() || given.is_floating() => {
                    let floats = cast(argument.clone(), DataType::Float64);
                    let exact = partial(&like(call, PARTIAL_SUM, floats))?;
                    let total = totals.add(sum_of_partials(exact), "sum");
                    let count =
                        totals.add(sum(partial(&like(call, "count", argument.clone()))?), "count");
                    total / cast(count, DataType::Float64)
                }
                _ => return None,
            })
        };
        let Some(values) = self.calls.iter().map(&mut value).collect() else { return Ok(None) };
        Ok(self.swept(&self.outer, calls, position)?.map(|rows| (rows, values)))
    }

    /// Returns a count, a sum or an extreme of one outer row's pairs. A row of a left join that has
    /// no match is paired with nulls.
    fn partial(&self, call: &AggregateFunction, calls: &mut Calls<'_>) -> Option<Expr> {
        let of_matches = calls.add(call.clone())?;
        let mut argument = unmarked(&call.params.args[0]);
        while let Expr::Cast(cast) = argument {
            argument = unmarked(&cast.expr);
        }
        if !self.keeps_unmatched || argument.try_as_col().is_some() {
            return Some(of_matches);
        }
        let right = self.right.schema();
        let on_nulls = |expr: &Expr| {
            let nulled = expr.clone().transform_up(|term| match term.try_as_col() {
                Some(column) if right.has_column(column) => {
                    Ok(Transformed::yes(lit(ScalarValue::try_from(term.get_type(right)?)?)))
                }
                _ => Ok(Transformed::no(term)),
            });
            nulled.ok().map(|nulled| nulled.data)
        };
        let passes = call.params.filter.as_deref().map_or(Some(lit(true)), on_nulls)?;
        let mut alone = when(passes, on_nulls(&call.params.args[0])?).end().ok()?;
        if call.func.name() == "count" {
            alone = alone.is_not_null();
        }
        let data_type = Expr::AggregateFunction(call.clone()).get_type(&calls.schema).ok()?;
        when(calls.matches()?.eq(lit(0i64)), cast(of_one_value(call, alone), data_type))
            .otherwise(of_matches)
            .ok()
    }

    /// Takes a group's results from its outer row if it has only one, and otherwise from its pairs.
    fn with_pairs_of_shared(
        &self,
        position: Option<&Expr>,
        totals: &mut Totals<'_>,
    ) -> Result<Option<(LogicalPlan, Vec<Expr>)>> {
        let names = self.outer.names;
        let (keys, key_columns): (Vec<_>, Vec<_>) =
            self.keys.iter().map(|key| names.give(key.clone(), "key")).unzip();
        let (size_call, size) = names.give(count(lit(1i64)), "rows in group");
        let shared =
            Builder::from(aggregate(keys, vec![size_call], self.outer.plan.clone().into())?)
                .filter(size.clone().gt(lit(1i64)))?
                .build()?;
        let same_keys = self
            .keys
            .iter()
            .zip(key_columns)
            .map(|(key, right)| KeyPair { left: key.clone(), right, nulls_match: true }.test());
        let flagged =
            Builder::from(self.outer.plan.clone()).join_on(shared, JoinType::Left, same_keys)?;
        let (flag, is_shared) = names.give(size.is_not_null(), "shares its group");
        let flagged = flagged.project(columns(self.outer.schema()).chain([flag]))?.build()?;
        let outer = Outer::new(barrier(flagged), names);

        let Some(mut calls) = Calls::new(&outer, self.right.schema()) else { return Ok(None) };
        let Some(matches) = calls.matches() else { return Ok(None) };
        let is_swept =
            totals.add(bool_and((!is_shared.clone()).and(matches.gt(lit(0i64)))), HAS_ONE_ROW);
        let mut value = |call: &AggregateFunction| {
            let name = call.func.name();
            let of_pairs = totals.add(Expr::AggregateFunction(call.clone()), name);
            if self.is_of_outer_rows(call) {
                return Some(of_pairs);
            }
            // The pairs of a shared group do not come in the order of the side that is written first.
            (!self.is_swapped || !matches!(name, "first_value" | "last_value" | "any_value"))
                .then_some(())?;
            let of_row = totals.add(first_value(calls.add(call.clone())?, Vec::new()), name);
            when(is_swept.clone(), of_row).otherwise(of_pairs).ok()
        };
        let Some(values) = self.calls.iter().map(&mut value).collect() else { return Ok(None) };
        let Some(rows) = self.swept(&outer, calls, position)? else { return Ok(None) };

        let tests = self.conditions.of_pairs();
        let sharing = filtered(outer.plan.clone(), vec![is_shared.clone()])?;
        let seen = Builder::from(self.right.clone()).join_on(
            sharing,
            JoinType::LeftSemi,
            tests.clone(),
        )?;
        let (seen, _) = marked(filtered(seen.build()?, self.conditions.of_right.clone())?, names)?;
        // As a key, the flag keeps the other rows from finding any match.
        let mark = columns(seen.schema()).last().expect("it has just been added");
        let pairs = Builder::from(rows).join_on(
            seen,
            JoinType::Left,
            tests.into_iter().chain([is_shared.eq(mark)]),
        )?;
        Ok(Some((pairs.build()?, values)))
    }
}
