//! Rewrites correlated subqueries of any shape as joins. DataFusion rewrites only the simplest.
//!
//! | the subquery | how it runs |
//! |---|---|
//! | filters and projections of some rows | as a join, which indexes its bounds |
//! | aggregates of such rows, or the first few of them | [swept](swept), with no list of pairs |
//! | anything that reads the outer time only for a snapshot | once for each [change](changes) of a key's rows |
//! | anything else | once for each value of its [domain](domain) |

mod attached;
mod calls;
mod changes;
mod differences;
mod domain;
mod flat;
mod groups;
mod isolation;
mod outer;
mod sides;
mod swept;

use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{DFSchema, Result};
use datafusion_expr::expr::{Exists, InSubquery, SetComparison, SetQuantifier};
use datafusion_expr::expr_rewriter::NamePreserver;
use datafusion_expr::utils::split_conjunction;
use datafusion_expr::{
    Expr, Filter, Join, JoinType, LogicalPlan, LogicalPlanBuilder as Builder, binary_expr, lit,
    when,
};
use datafusion_functions_aggregate::expr_fn::{bool_or, count, first_value};
use thence_functions::{BUILT_IN, ONLY};

use self::attached::{Attached, attach, marked};
use self::changes::Changes;
use self::domain::{Domain, unsupported};
use self::flat::{Flat, filtered, sorted};
use self::outer::{Outer, depends_on};
use self::swept::can_fail;
use super::names::{Names, columns, named, named_as};
use super::wide::projection;
use super::{is_timed, rows_read};

pub use self::groups::groups_shared_rows;
pub use self::isolation::isolate_join;
pub(super) use self::isolation::isolate_stream_subqueries;
pub(super) use self::outer::is_volatile;
pub use self::outer::{from_inside, has_correlation, is_lateral, reads_outer_rows};

/// With this many outer rows for each inner one, an as-of join to results beats a sweep.
const MANY_OUTER_ROWS: u64 = 4;

/// Which subqueries a pass rewrites.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// Those that DataFusion would refuse or run slowly, and that need no domain.
    Ranges,
    All,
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

/// Whether DataFusion has made joins of all the subqueries in `plan`. It may leave one as it was, or
/// move a condition up past the projection that drops its column.
pub fn is_decorrelated(plan: &LogicalPlan) -> bool {
    let lacks_column = |node: &LogicalPlan| {
        let LogicalPlan::Join(join) = node else { return Ok(false) };
        let has = |column| {
            join.left.schema().has_column(column) || join.right.schema().has_column(column)
        };
        let keys = join.on.iter().flat_map(|(left, right)| [left, right]);
        Ok(!keys.chain(&join.filter).flat_map(Expr::column_refs).all(has))
    };
    let stop_if = |node: &LogicalPlan| {
        lacks_column(node)
            .map(|lacks| if lacks { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    };
    !has_correlation(plan)
        && plan.apply_with_subqueries(stop_if).is_ok_and(|end| end != TreeNodeRecursion::Stop)
}

/// Rewrites the subqueries and the groups in `plan` that go through a range of rows for each row.
pub(super) fn sweep_ranges(mut plan: LogicalPlan, names: &Names) -> Result<LogicalPlan> {
    plan = differences::isolate_sides(plan)?;
    if has_correlation(&plan) {
        plan = rewrite(plan, Reach::Ranges, names)?;
    }
    groups::sweep_groups(plan, names)
}

/// Replaces each correlated subquery and `LATERAL` join in `plan` with joins.
pub(super) fn decorrelate(plan: LogicalPlan, names: &Names) -> Result<LogicalPlan> {
    rewrite(plan, Reach::All, names)
}

fn rewrite(plan: LogicalPlan, reach: Reach, names: &Names) -> Result<LogicalPlan> {
    let flatten = |plan: LogicalPlan| match &plan {
        LogicalPlan::Join(join) if depends_on(&join.right, &join.left) => {
            Ok(lateral(join, reach, names)?.map_or(Transformed::no(plan), Transformed::yes))
        }
        LogicalPlan::Filter(filter) if let Some(joined) = semi_joins(filter, reach, names)? => {
            Ok(Transformed::yes(joined))
        }
        _ if plan.inputs().len() == 1 => subqueries(plan, reach, names),
        _ => Ok(Transformed::no(plan)),
    };
    Ok(plan.transform_up_with_subqueries(flatten)?.data)
}

/// Joins a subquery to the outer rows in the cheapest way that needs no domain of their times.
fn without_domain(subquery: &LogicalPlan, outer: &Outer<'_>) -> Result<Option<Attached>> {
    attach(subquery, outer, &|core| {
        let outer_rows = if is_timed(&outer.plan) { u64::MAX } else { rows_read(&outer.plan) };
        let is_aggregate = matches!(core, LogicalPlan::Aggregate(_));
        if is_aggregate
            && outer_rows / MANY_OUTER_ROWS >= rows_read(core)
            && let Some(changes) = Changes::of(core, outer)?
            && let Some(attached) = changes.for_all()?
        {
            return Ok(Some(attached));
        } else if let Some(attached) = swept::swept(core, outer)? {
            return Ok(Some(attached));
        }
        let Some(changes) = Changes::of(core, outer)? else { return Ok(None) };
        // A few outer rows see few of the changes.
        let for_all = if outer_rows >= rows_read(core) { changes.for_all()? } else { None };
        for_all.map_or_else(|| changes.for_seen(), Ok).map(Some)
    })
}

/// If `term` is a correlated subquery, returns a plan for its value: at most one row, with one
/// column called `name`.
fn one_value(term: &Expr, outside: &DFSchema, name: &str) -> Result<Option<LogicalPlan>> {
    let (Expr::ScalarSubquery(nested)
    | Expr::InSubquery(InSubquery { subquery: nested, .. })
    | Expr::SetComparison(SetComparison { subquery: nested, .. })
    | Expr::Exists(Exists { subquery: nested, .. })) = term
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
    // Whether any row passes a test. It is null if none does and the test is null for some.
    let any = |rows: Builder, test: Expr, negated: bool| {
        let calls =
            [count_all.clone(), bool_or(test.clone()).alias("#any"), count(test).alias("#sure")];
        let is_found = when(named("#any"), lit(true))
            .when(named("#sure").eq(named("#all")), lit(false))
            .end()?;
        rows.aggregate(no_keys.clone(), calls).map(|rows| (rows, not_if(negated, is_found)))
    };
    let (rows, value) = match term {
        Expr::Exists(exists) => (
            rows.aggregate(no_keys, [count_all])?,
            not_if(exists.negated, named("#all").gt(lit(0))),
        ),
        Expr::InSubquery(InSubquery { expr, negated, .. }) => {
            any(rows, from_inside((**expr).clone(), outside)?.eq(first), *negated)?
        }
        Expr::SetComparison(SetComparison { expr, op, quantifier, .. }) => {
            let test = binary_expr(from_inside((**expr).clone(), outside)?, *op, first);
            let is_all = *quantifier == SetQuantifier::All;
            any(rows, not_if(is_all, test), is_all)?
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
fn subqueries(plan: LogicalPlan, reach: Reach, names: &Names) -> Result<Transformed<LogicalPlan>> {
    let input = plan.inputs()[0].clone();
    let schema = plan.schema().clone();
    let preserver = NamePreserver::new(&plan);
    let mut joined = input.clone();
    let mut join = |term: &Expr| {
        // DataFusion's semi join serves IN, ANY and ALL.
        if !super::is_subquery(term)
            || (reach == Reach::Ranges
                && matches!(term, Expr::InSubquery(_) | Expr::SetComparison(_)))
        {
            return Ok(None);
        }
        let name = names.fresh("subquery");
        let Some(value) = one_value(term, input.schema(), &name)? else { return Ok(None) };
        if let Some(mut attached) = without_domain(&value, &Outer::new(joined.clone(), names))? {
            joined = attached.plan;
            return Ok(attached.columns.pop());
        } else if reach == Reach::Ranges {
            return Ok(None);
        }
        joined =
            Domain::new(&input, &value, names)?.join(joined.clone(), &value, JoinType::Left)?;
        Ok::<_, datafusion_common::DataFusionError>(Some(named(&name)))
    };
    let replaced = plan.map_expressions(|expr| {
        if !expr.exists(|term| Ok(super::is_subquery(term)))? {
            return Ok(Transformed::no(expr));
        }
        let saved = preserver.save(&expr);
        let replaced = expr
            .transform_up(|term| Ok(join(&term)?.map_or(Transformed::no(term), Transformed::yes)));
        Ok(replaced?.update_data(|expr| saved.restore(expr)))
    })?;
    if !replaced.transformed {
        return Ok(replaced);
    }
    let plan = replaced.data.with_new_exprs(replaced.data.expressions(), vec![joined])?;
    Builder::from(plan).project(columns(&schema))?.build().map(Transformed::yes)
}

/// Makes a semi or an anti join of each of a filter's conditions that is an `EXISTS` with bounds.
/// Returns `None` if there is no such condition.
fn semi_joins(filter: &Filter, reach: Reach, names: &Names) -> Result<Option<LogicalPlan>> {
    let outer = Outer::new((*filter.input).clone(), names);
    let as_join = |test: &Expr| {
        let (Exists { subquery, negated }, is_negated) = match test {
            Expr::Exists(exists) => (exists, false),
            Expr::Not(inner) if let Expr::Exists(exists) = &**inner => (exists, true),
            _ => return None,
        };
        let flat = Flat::of(&subquery.subquery, &outer)?;
        let kind = if *negated == is_negated { JoinType::LeftSemi } else { JoinType::LeftAnti };
        (!flat.conditions(&outer).bounds.is_empty()).then_some((flat, kind))
    };
    let mut joins = Vec::new();
    let mut tests = split_conjunction(&filter.predicate);
    tests.retain(|test| as_join(test).map(|join| joins.push(join)).is_none());
    if joins.is_empty() {
        return Ok(None);
    }
    // The other conditions may guard the bounds, or be guarded by the subquery.
    let (risky, safe): (Vec<_>, _) =
        tests.into_iter().cloned().partition(|test| can_fail(test, outer.schema()));
    let keep = |rows, tests| match filtered(rows, tests)? {
        rows @ LogicalPlan::Filter(_) => Ok(subqueries(rows, reach, names)?.data),
        rows => Ok::<_, datafusion_common::DataFusionError>(rows),
    };
    let mut rows = keep(outer.plan.clone(), safe)?;
    for (flat, kind) in joins {
        rows = Builder::from(rows).join_on(flat.rows, kind, flat.tests)?.build()?;
    }
    keep(rows, risky).map(Some)
}

/// Rewrites a lateral join, unless it is beyond `reach`.
fn lateral(join: &Join, reach: Reach, names: &Names) -> Result<Option<LogicalPlan>> {
    let kind = join.join_type;
    let mut right = (*join.right).clone();
    if let Some(test) = join.filter.as_ref().filter(|test| **test != lit(true)) {
        right = filtered(right, vec![from_inside(test.clone(), join.left.schema())?])?;
    }
    let outer = Outer::new((*join.left).clone(), names);
    let flat = Flat::of(&right, &outer).filter(|flat| flat.has_own_order(&outer));
    let attached = match flat {
        Some(flat) if reach == Reach::Ranges && flat.conditions(&outer).bounds.is_empty() => None,
        Some(flat) if matches!(kind, JoinType::LeftSemi | JoinType::LeftAnti) => {
            return Builder::from(outer.plan)
                .join_on(flat.rows, kind, or_true(flat.tests))?
                .build()
                .map(Some);
        }
        _ if !matches!(kind, JoinType::Inner | JoinType::Left) => None,
        Some(flat) => Some(plain_join(flat, right.schema(), kind, &outer)?),
        None => without_domain(&right, &outer)?,
    };
    let Some(mut attached) = attached else {
        return match (reach, kind) {
            (Reach::Ranges, _) => Ok(None),
            (_, JoinType::Inner | JoinType::Left) => {
                Domain::new(&join.left, &right, names)?.join(outer.plan, &right, kind).map(Some)
            }
            _ => unsupported("in this kind of join"),
        };
    };
    if kind == JoinType::Inner {
        attached = attached.into_inner()?;
    }
    let exprs = columns(outer.schema()).chain(named_as(right.schema(), attached.columns));
    projection(exprs.collect(), attached.plan.into()).map(Some)
}

/// DataFusion refuses a join with no condition, unless it is inner.
fn or_true(tests: Vec<Expr>) -> Vec<Expr> {
    if tests.is_empty() { vec![lit(true)] } else { tests }
}

/// Joins the outer rows to those of a flat subquery, whose columns are those of `schema`.
fn plain_join(
    flat: Flat,
    schema: &DFSchema,
    kind: JoinType,
    outer: &Outer<'_>,
) -> Result<Attached> {
    let (rows, is_present) = marked(sorted(flat.rows, flat.order)?, outer.names)?;
    let joined =
        Builder::from(outer.plan.clone()).join_on(rows, kind, or_true(flat.tests))?.build()?;
    let attached = match kind {
        JoinType::Inner => Attached::whole(joined, outer),
        _ => Attached::partial(joined, outer, is_present),
    };
    attached.computed(outer, flat.columns, schema)
}
