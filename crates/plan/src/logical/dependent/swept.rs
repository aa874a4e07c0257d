//! The subqueries that run as one join, with no list of the pairs that they go through: aggregates
//! of a range of rows, and its first rows.

use arrow::datatypes::DataType;
use datafusion_common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion_common::{DFSchema, Result};
use datafusion_expr::utils::conjunction;
use datafusion_expr::{
    Aggregate, Expr, ExprSchemable, JoinType, Limit, LogicalPlan, LogicalPlanBuilder as Builder,
    SortExpr,
};
use thence_functions::types::{is_calendar, is_text, is_zoned};
use thence_functions::{Risk, SUMMABLE, risk_of_root};
use thence_join::Terms;
use thence_kernels::Direction;

use super::attached::{Attached, marked, row_limit};
use super::calls::{Calls, has_membership_test};
use super::flat::{Flat, filtered, sorted};
use super::outer::{Outer, is_volatile};
use crate::logical::{AsOf, Conditions, KeyPair, RangeBound, RangeJoin, RangeOutput, RowLimit};

/// Joins a subquery to the outer rows, if it is an aggregate or a `LIMIT` that needs no pairs.
pub(super) fn swept(plan: &LogicalPlan, outer: &Outer<'_>) -> Result<Option<Attached>> {
    match plan {
        LogicalPlan::Aggregate(group) if group.group_expr.is_empty() => aggregates(group, outer),
        LogicalPlan::Limit(limit) => first_rows(limit, outer),
        _ => Ok(None),
    }
}

fn aggregates(group: &Aggregate, outer: &Outer<'_>) -> Result<Option<Attached>> {
    let Some(flat) = Flat::of(&group.input, outer) else { return Ok(None) };
    let Some(mut calls) = Calls::new(outer, flat.rows.schema()) else { return Ok(None) };
    let value = |expr: &Expr| match outer.inlined(expr, group.input.schema(), &flat.columns)? {
        Expr::AggregateFunction(call) => calls.add(call),
        _ => None,
    };
    let Some(values) = group.aggr_expr.iter().map(value).collect() else { return Ok(None) };
    let conditions = flat.conditions(outer);
    // With keys alone, a GROUP BY and a hash join do as well.
    let has_bounds = !conditions.bounds.is_empty() || calls.have_bounds();
    if !has_bounds || !conditions.others.is_empty() || !flat.has_own_order(outer) {
        return Ok(None);
    }
    let output = RangeOutput::Aggregates(calls.named());
    let Some(plan) = range_join(outer, flat.rows, conditions, flat.order, output)? else {
        return Ok(None);
    };
    Attached::whole(plan, outer).computed(outer, values, &group.schema).map(Some)
}

fn first_rows(limit: &Limit, outer: &Outer<'_>) -> Result<Option<Attached>> {
    let flat = Flat::of(&limit.input, outer).filter(|flat| flat.has_own_order(outer));
    let Some((flat, row_limit)) = flat.zip(row_limit(limit)) else { return Ok(None) };
    let mut conditions = flat.conditions(outer);
    let (rows, is_present) = marked(flat.rows, outer.names)?;
    let both = outer.schema().join(rows.schema())?;
    let is_one = row_limit == RowLimit { skip: 0, fetch: 1 };
    let plan = if is_one && is_as_of(&conditions, &flat.order, &both) {
        let rows = filtered(rows, std::mem::take(&mut conditions.of_right))?;
        let bound = conditions.bounds.remove(0);
        Some(as_of(
            [outer.plan.clone(), rows],
            conditions.keys,
            bound,
            conjunction(conditions.of_left),
        )?)
    } else {
        range_join(outer, rows, conditions, flat.order, RangeOutput::Rows(row_limit))?
    };
    let Some(plan) = plan else { return Ok(None) };
    let joined = Attached::partial(plan, outer, is_present);
    joined.computed(outer, flat.columns, limit.input.schema()).map(Some)
}

/// Whether an as-of join compares these keys just as `=` does.
pub(super) fn is_plain_key(key: &KeyPair, schema: &DFSchema) -> bool {
    let (Ok(left), Ok(right)) = (key.left.get_type(schema), key.right.get_type(schema)) else {
        return false;
    };
    let are_both = |test: fn(&DataType) -> bool| test(&left) && test(&right);
    are_both(is_text)
        || are_both(DataType::is_signed_integer)
        || (left == right && !left.is_floating())
}

/// Whether the first row in this `order` is the one nearest to the only bound.
fn is_as_of(conditions: &Conditions, order: &[SortExpr], schema: &DFSchema) -> bool {
    let ([bound], [key]) = (&conditions.bounds[..], order) else { return false };
    let (Ok(at), Ok(known)) = (bound.left.get_type(schema), bound.right.get_type(schema)) else {
        return false;
    };
    let are_times = is_calendar(&at) && is_calendar(&known) && is_zoned(&at) == is_zoned(&known);
    key.expr == bound.right
        && key.asc != bound.comparison.is_upper
        && (are_times || (at.is_integer() && known.is_integer()))
        && !bound.has_waiver()
        && conditions.others.is_empty()
        && conditions.keys.iter().all(|key| is_plain_key(key, schema))
        && !conditions.of_pairs().iter().any(has_membership_test)
        && !conditions.of_right.iter().any(|test| can_fail(test, schema))
}

/// Builds the left as-of join that takes the right row nearest to `bound`.
pub(super) fn as_of(
    inputs: [LogicalPlan; 2],
    keys: Vec<KeyPair>,
    bound: RangeBound,
    gate: Option<Expr>,
) -> Result<LogicalPlan> {
    let terms = Terms {
        direction: if bound.comparison.is_upper { Direction::Backward } else { Direction::Forward },
        strict: bound.comparison.is_strict,
        // The query has compared the times itself, so no rule about days applies.
        trusts_midnights: true,
        ..Terms::default()
    };
    let join = AsOf {
        masks: Vec::new(),
        schema: inputs[0].schema().clone(),
        inputs,
        keys,
        at: bound.left,
        known: bound.right,
        events: Vec::new(),
        gate,
        condition: None,
        deletions: None,
        terms,
        is_inner: false,
    };
    join.plan().map_err(thence_functions::external)
}

/// Whether `expr` can fail on some rows and not on others, for a reason besides overflow.
pub(super) fn can_fail(expr: &Expr, schema: &DFSchema) -> bool {
    let mut can_fail = false;
    _ = expr.apply(|term| {
        let is_mark = matches!(term, Expr::ScalarFunction(call) if call.name() == SUMMABLE);
        can_fail |= !is_mark && term.any_column_refs() && risk_of_root(term, schema) == Risk::Any;
        Ok(TreeNodeRecursion::Continue)
    });
    can_fail
}

/// Builds a [`RangeJoin`] of the outer rows with `rows` in this `order`, if it can have these
/// conditions.
pub(super) fn range_join(
    outer: &Outer<'_>,
    rows: LogicalPlan,
    conditions: Conditions,
    order: Vec<SortExpr>,
    output: RangeOutput,
) -> Result<Option<LogicalPlan>> {
    let both = outer.schema().join(rows.schema())?;
    let tests = conditions.of_pairs();
    if tests.iter().any(has_membership_test) {
        return Ok(None);
    }
    let (risky, safe): (Vec<_>, _) =
        conditions.of_right.into_iter().partition(|test| can_fail(test, &both));
    let mut rows = filtered(rows, safe)?;

    // The join computes on every right row, and one that no left row matches must not fail it.
    let calls = if let RangeOutput::Aggregates(calls) = &output { &calls[..] } else { &[] };
    let mut computed = calls.iter().chain(order.iter().map(|key| &key.expr));
    if !tests.is_empty() && (!risky.is_empty() || computed.any(|expr| can_fail(expr, &both))) {
        if is_volatile(&outer.plan) {
            return Ok(None);
        }
        rows = Builder::from(rows)
            .join_on(outer.plan.clone(), JoinType::LeftSemi, tests.clone())?
            .build()?;
    }
    let rows = sorted(filtered(rows, risky)?, order)?;
    RangeJoin::plan([outer.plan.clone(), rows], tests, output).map(Some)
}
