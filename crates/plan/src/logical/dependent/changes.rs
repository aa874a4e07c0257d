//! Runs a subquery once for each *change* of a key's rows, and not once for each outer row.
//!
//! If a subquery reads the outer row's time only to ask which rows were current then, its result
//! stays the same from one start or end of a row to the next. An as-of join finds each outer row's
//! last change, which then stands in for its time:
//!
//! ```text
//! prices p, LATERAL (… filings FOR SYSTEM_TIME AS OF p.date WHERE tic = p.tic …)
//! prices p ASOF JOIN (changes c, LATERAL (… AS OF c.time WHERE tic = c.tic …))
//!          ON p.tic = c.tic AND p.date >= c.time
//! ```

use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{DFSchema, Result};
use datafusion_expr::{Expr, ExprSchemable, JoinType, LogicalPlan, LogicalPlanBuilder as Builder};
use thence_functions::types::is_calendar;

use super::attached::{Attached, is_single, marked};
use super::domain::{Domain, or_default};
use super::flat::{Flat, filtered, sorted};
use super::outer::{Outer, from_inside, has_correlation, is_volatile, outer_columns};
use super::swept::{as_of, can_fail, is_plain_key};
use crate::logical::names::{columns, named, named_as};
use crate::logical::wide::projection;
use crate::logical::{Comparison, Conditions, KeyPair, RangeBound};

/// The comparison by which a row starts to count at its time. Its opposite ends one at its time.
const STARTS: Comparison = Comparison { is_upper: true, is_strict: false };
const ENDS: Comparison = Comparison { is_upper: false, is_strict: true };

/// A subquery, and the times at which its result can change.
pub(super) struct Changes<'c> {
    subquery: &'c LogicalPlan,
    outer: &'c Outer<'c>,
    /// The distinct keys and times of the changes.
    rows: LogicalPlan,
    /// The outer row's keys, each with its column of `rows`.
    keys: Vec<KeyPair>,
    /// The bound of the time of a change by the outer row's time.
    time: RangeBound,
}

/// Replaces each part of `subquery` that bounds some rows by the outer row with what `replace` makes
/// of it.
fn map_bounded(
    subquery: &LogicalPlan,
    outer: &Outer<'_>,
    mut replace: impl FnMut(LogicalPlan, Flat, Conditions) -> Result<LogicalPlan>,
) -> Result<LogicalPlan> {
    let visit = |node: LogicalPlan| {
        let Some(flat) = Flat::of(&node, outer) else { return Ok(Transformed::no(node)) };
        let conditions = flat.conditions(outer);
        let node =
            if conditions.bounds.is_empty() { node } else { replace(node, flat, conditions)? };
        Ok(Transformed::new(node, true, TreeNodeRecursion::Jump))
    };
    Ok(subquery.clone().transform_down(visit)?.data)
}

impl<'c> Changes<'c> {
    /// Returns `None` unless `subquery` reads the outer row's time only in bounds that start and
    /// end rows.
    pub fn of(subquery: &'c LogicalPlan, outer: &'c Outer<'c>) -> Result<Option<Self>> {
        if !outer_columns(subquery).iter().all(|column| outer.column(column).is_some())
            || is_volatile(subquery)
        {
            return Ok(None);
        }
        let mut parts = Vec::new();
        map_bounded(subquery, outer, |node, flat, conditions| {
            parts.push((outer.schema().join(flat.rows.schema())?, flat.rows, conditions));
            Ok(node)
        })?;
        let Some((_, _, first)) = parts.first() else { return Ok(None) };
        let time = first.bounds[0].left.clone();
        if !parts.iter().all(|(schema, _, conditions)| follows_time(conditions, &time, schema)) {
            return Ok(None);
        }
        let right_of =
            |left: &Expr, (schema, _, conditions): &(DFSchema, LogicalPlan, Conditions)| {
                let mut keys = conditions.keys.iter();
                keys.find(|key| key.left == *left && !key.nulls_match && is_plain_key(key, schema))
                    .map(|key| key.right.clone())
            };
        let lefts = first.keys.iter().map(|key| &key.left);
        let lefts: Vec<&Expr> =
            lefts.filter(|left| parts.iter().all(|part| right_of(left, part).is_some())).collect();

        let label = |expr: &Expr| outer.names.fresh(&expr.schema_name().to_string());
        let key_names: Vec<String> = lefts.iter().map(|left| label(left)).collect();
        let time_name = outer.names.fresh("time of change");
        let mut sides = Vec::new();
        for part @ (schema, rows, conditions) in &parts {
            let safe = conditions.of_right.iter().filter(|test| !can_fail(test, schema));
            let rows = filtered(rows.clone(), safe.cloned().collect())?;
            let keys = lefts
                .iter()
                .zip(&key_names)
                .filter_map(|(left, name)| Some(right_of(left, part)?.alias(name)));
            for bound in &conditions.bounds {
                let exprs = keys.clone().chain([bound.right.clone().alias(&time_name)]).collect();
                sides.push(projection(exprs, rows.clone().into()));
            }
        }
        let all = sides.into_iter().reduce(|all, side| Builder::from(all?).union(side?)?.build());
        let all = crate::logical::coerce_union(all.expect("there is a bound")?)
            .map_err(thence_functions::external)?;
        let rows =
            Builder::from(all).filter(named(&time_name).is_not_null())?.distinct()?.build()?;
        let key = |(left, name): (&&Expr, &String)| KeyPair {
            left: (*left).clone(),
            right: named(name),
            nulls_match: false,
        };
        let changes = Self {
            subquery,
            outer,
            rows,
            keys: lefts.iter().zip(&key_names).map(key).collect(),
            time: RangeBound::new(time, named(&time_name), STARTS),
        };
        let still_read = outer_columns(&changes.at_changes(&[])?);
        let is_gain =
            changes.time.left.column_refs().into_iter().any(|column| !still_read.contains(column));
        Ok(is_gain.then_some(changes))
    }

    /// Returns the subquery with a change's time in place of the outer row's, and likewise `keys`.
    fn at_changes(&self, keys: &[KeyPair]) -> Result<LogicalPlan> {
        let outside = self.outer.schema().join(self.rows.schema())?;
        let inside = |expr: Expr| from_inside(expr, &outside);
        map_bounded(self.subquery, self.outer, |node, flat, mut conditions| {
            conditions.bounds.iter_mut().for_each(|bound| bound.left = self.time.right.clone());
            for key in &mut conditions.keys {
                if let Some(shared) =
                    keys.iter().find(|shared| shared.left == key.left && !key.nulls_match)
                {
                    key.left = shared.right.clone();
                }
            }
            let tests = conditions.of_pairs().into_iter().chain(conditions.of_right).map(inside);
            let rows = filtered(flat.rows, tests.collect::<Result<_>>()?)?;
            let order = flat.order.iter().map(|key| Ok(key.with_expr(inside(key.expr.clone())?)));
            let rows = sorted(rows, order.collect::<Result<_>>()?)?;
            let exprs = flat.columns.into_iter().map(inside).collect::<Result<Vec<_>>>()?;
            projection(named_as(node.schema(), exprs), rows.into())
        })
    }

    /// Runs the subquery for every change, and joins the results by one as-of join. Returns `None`
    /// unless it has at most one row, and what that is before the first change is plain.
    pub fn for_all(&self) -> Result<Option<Attached>> {
        let calls = match self.subquery {
            LogicalPlan::Aggregate(group) if group.group_expr.is_empty() => Some(group),
            _ => None,
        };
        let rows = calls.map_or(self.subquery, |group| &group.input);
        if !is_single(self.subquery) || !self.starts_empty(rows) {
            return Ok(None);
        }
        let subquery = self.at_changes(&self.keys)?;
        if !outer_columns(&subquery).iter().all(|column| self.rows.schema().has_column(column)) {
            return Ok(None);
        }
        let names = self.outer.names;
        let domain = Domain::of_distinct(&self.rows, names)?;
        let pushed = domain.push(&subquery)?;
        let fields = subquery.schema().fields().iter();
        let (aliased, values): (Vec<_>, Vec<_>) = columns(pushed.schema())
            .zip(fields)
            .map(|(column, field)| names.give(column, field.name()))
            .unzip();
        let results =
            projection(aliased.into_iter().chain(domain.keys()).collect(), pushed.into())?;

        let mut domain_keys = domain.keys();
        let keys = self
            .keys
            .iter()
            .zip(&mut domain_keys)
            .map(|(key, right)| KeyPair { right, ..key.clone() })
            .collect();
        let time = RangeBound {
            right: domain_keys.next().expect("the time is last"),
            ..self.time.clone()
        };
        let joined = |results| as_of([self.outer.plan.clone(), results], keys, time, None);
        let schema = self.subquery.schema();
        let Some(group) = calls else {
            // A change that leaves the subquery with no row must hide the result before it.
            let (results, is_present) = marked(results, names)?;
            let attached =
                Attached::partial(joined(domain.padded(results)?)?, self.outer, is_present);
            return attached.computed(self.outer, values, schema).map(Some);
        };
        let values = group.aggr_expr.iter().zip(values).zip(schema.fields());
        let values = values.map(|((call, value), field)| or_default(call, value, field));
        let attached = Attached::whole(joined(results)?, self.outer);
        attached.computed(self.outer, values.collect::<Result<_>>()?, schema).map(Some)
    }

    /// Whether `plan` has no row while the rows that the time bounds are none.
    fn starts_empty(&self, plan: &LogicalPlan) -> bool {
        if let Some(flat) = Flat::of(plan, self.outer) {
            return has_correlation(plan) && !flat.conditions(self.outer).bounds.is_empty();
        }
        match plan {
            LogicalPlan::Subquery(inner) => self.starts_empty(&inner.subquery),
            LogicalPlan::Aggregate(group) => {
                let is_plain = |key: &Expr| !matches!(key, Expr::GroupingSet(_));
                group.group_expr.first().is_some_and(is_plain) && self.starts_empty(&group.input)
            }
            LogicalPlan::Join(join) => match join.join_type {
                JoinType::Inner => self.starts_empty(&join.left) || self.starts_empty(&join.right),
                JoinType::Left => self.starts_empty(&join.left),
                _ => false,
            },
            LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Projection(_)
            | LogicalPlan::Filter(_)
            | LogicalPlan::Window(_)
            | LogicalPlan::Sort(_)
            | LogicalPlan::Limit(_)
            | LogicalPlan::Distinct(_)
            | LogicalPlan::Union(_) => {
                plan.inputs().into_iter().all(|input| self.starts_empty(input))
            }
            _ => false,
        }
    }

    /// Runs the subquery for the changes that some outer row sees. Before the first change the time
    /// is null, so that no row has started.
    pub fn for_seen(&self) -> Result<Attached> {
        let names = self.outer.names;
        let subquery = self.at_changes(&[])?;
        let fields = subquery.schema().fields().iter();
        let (aliased, values): (Vec<_>, Vec<_>) = columns(subquery.schema())
            .zip(fields)
            .map(|(column, field)| names.give(column, field.name()))
            .unzip();
        let (subquery, is_present) = marked(projection(aliased, subquery.into())?, names)?;
        let stamped = as_of(
            [self.outer.plan.clone(), self.rows.clone()],
            self.keys.clone(),
            self.time.clone(),
            None,
        )?;
        let joined =
            Domain::new(&stamped, &subquery, names)?.join(stamped, &subquery, JoinType::Left)?;
        Attached::partial(joined, self.outer, is_present).computed(
            self.outer,
            values,
            self.subquery.schema(),
        )
    }
}

/// Whether every bound starts or ends a row at `time`, and no row counts before it has started.
fn follows_time(conditions: &Conditions, time: &Expr, schema: &DFSchema) -> bool {
    let Ok(data_type) = time.get_type(schema) else { return false };
    let is_of_time = |bound: &RangeBound| {
        bound.left == *time
            && [STARTS, ENDS].contains(&bound.comparison)
            && bound.right.get_type(schema).is_ok_and(|right| right == data_type)
    };
    (is_calendar(&data_type) || data_type.is_integer())
        && conditions.bounds.iter().all(is_of_time)
        && conditions.bounds.iter().any(|bound| bound.comparison == STARTS && !bound.has_waiver())
}
