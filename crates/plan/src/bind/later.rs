//! Columns that are known later than their rows, as a flight's delay is. Wherever a source is read
//! at some time, such a value is *masked*: it is null unless it was usable by then.

use std::collections::BTreeSet;

use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_expr::{Distinct, Expr, LogicalPlan, when};
use thence_error::{Error, ErrorKind, Result, query_error};
use thence_functions::types::is_calendar;
use thence_functions::{MapDataFusionError, types};

use super::declarations::{Time, time_domain};
use super::nodes::{columns, project};
use crate::logical::provenance::{self, InputColumn, Route, column_at, columns_read};
use crate::logical::{Mask, Site, named_as};
use crate::source::{Declared, LaterColumn, TimeDomain, column};

/// Fails unless the source's later columns are plain values, with times like those of its rows.
pub(super) fn check(rows: &LogicalPlan, declared: &Declared) -> Result<()> {
    let Declared { key, known, event, deleted, id, .. } = declared;
    let of_rows = column(rows, known)?.1;
    for later in &declared.later {
        let given = later.times(rows)?.1.data_type;
        let are_alike = [is_calendar, arrow::datatypes::DataType::is_numeric]
            .iter()
            .any(|is_kind| [&given, &of_rows].iter().all(|time| is_kind(time) || time.is_null()));
        if key
            .iter()
            .chain([known])
            .chain(event)
            .chain(deleted)
            .chain(id)
            .any(|role| *role == later.name)
        {
            return Err(query_error(format!(
                "{} places its row, so it cannot be known later than the row",
                later.name
            ))
            .help(format!("leave out known.{}", later.name)));
        } else if !are_alike {
            let [given, of_rows] = [&given, &of_rows].map(types::name);
            return Err(query_error(format!(
                "{} is {given}, but the known column {known} is {of_rows}",
                later.known
            ))
            .help("give both as times or both as numbers, with the reader's types option"));
        }
    }
    Ok(())
}

fn masked(value: Expr, is_usable: Expr) -> Result<Expr> {
    when(is_usable, value).end().map_df_err()
}

/// Masks the later columns of a source's `rows` as of `time`.
pub(super) fn as_known(
    rows: LogicalPlan,
    declared: &Declared,
    clock: &TimeDomain,
    time: &Expr,
) -> Result<LogicalPlan> {
    if declared.later.is_empty() {
        return Ok(rows);
    }
    let value = |value: Expr| {
        let name = value.qualified_name().1;
        let Some(later) = declared.later.iter().find(|later| later.name == name) else {
            return Ok(value);
        };
        let (known, times) = later.times(&rows)?;
        declared.check_comparable(&later.name, &times, clock)?;
        masked(value, declared.usable(known, &times, clock)?.lt_eq(time.clone()))
    };
    let values = columns(&rows).into_iter().map(value).collect::<Result<Vec<_>>>()?;
    project(rows.clone(), named_as(rows.schema(), values))
}

/// A plan above a source, and how one later column of that source reaches its output.
struct Carried {
    plan: LogicalPlan,
    /// The columns that are computed from the later one.
    dependents: BTreeSet<usize>,
    /// The column that says when it was known.
    known: usize,
}

/// Follows `path` down to a source, and adds the time of `later` to each node on the way back. Returns
/// `Ok(None)` if the output does not depend on it, and `Err` with what has used it too early.
fn carry(
    plan: &LogicalPlan,
    path: &[usize],
    later: &LaterColumn,
) -> Result<Result<Option<Carried>, &'static str>> {
    let Some((&input, rest)) = path.split_first() else {
        let index =
            |name: &str| plan.schema().fields().iter().position(|field| field.name() == name);
        let carried = index(&later.name).zip(index(&later.known));
        return Ok(Ok(carried.map(|(value, known)| Carried {
            plan: plan.clone(),
            dependents: [value].into(),
            known,
        })));
    };
    let mut inputs: Vec<LogicalPlan> = provenance::inputs(plan).into_iter().cloned().collect();
    let below = match carry(&inputs[input], rest, later)? {
        Ok(Some(below)) => below,
        other => return Ok(other),
    };
    let reads =
        |expr: &Expr| !columns_read(expr, below.plan.schema()).is_disjoint(&below.dependents);
    let is_read = plan.expressions().iter().any(reads);
    match plan {
        LogicalPlan::Projection(_) if !is_read => return Ok(Ok(None)),
        LogicalPlan::Projection(_) => {}
        LogicalPlan::Union(_) => return Ok(Err("a UNION")),
        LogicalPlan::Distinct(Distinct::All(_)) => return Ok(Err("a DISTINCT")),
        LogicalPlan::Aggregate(_) if !is_read => return Ok(Ok(None)),
        LogicalPlan::Aggregate(_) => return Ok(Err("a GROUP BY")),
        LogicalPlan::Window(_) if is_read => return Ok(Err("a window function")),
        _ if is_read && Site::of(plan).is_none() => return Ok(Err("a condition or an order")),
        _ => {}
    }
    inputs[input] = below.plan.clone();
    let (plan, known) =
        provenance::lifted(plan, inputs, &[InputColumn { input, column: below.known }])?;
    let depends = |&column: &usize| {
        provenance::definitions(&plan, column)
            .iter()
            .any(|(side, expr)| *side == input && reads(expr))
    };
    let dependents = (0..plan.schema().fields().len()).filter(depends).collect();
    Ok(Ok(Some(Carried { plan, dependents, known: known[0] })))
}

/// The masks of an as-of join, and its right side with the columns that they need.
pub(super) struct Masked {
    pub right: LogicalPlan,
    pub masks: Vec<Mask>,
}

impl Masked {
    /// Masks the later columns of the sources whose known time the join goes by. `is_inspected` leaves
    /// a column that was used too early for `check` to report.
    pub fn new(
        left: &LogicalPlan,
        right: &LogicalPlan,
        time: &Time,
        is_inspected: bool,
    ) -> Result<Self> {
        let mut all = Self { right: right.clone(), masks: Vec::new() };
        for route in provenance::routes_to_known(right, &time.known) {
            for later in &route.declared.later {
                match carry(&all.right, &route.path, later)? {
                    Ok(Some(carried)) => all.add(carried, later, &route, left, time)?,
                    Err(user) if !is_inspected => return Err(used_too_early(&route, later, user)),
                    _ => {}
                }
            }
        }
        Ok(all)
    }

    fn add(
        &mut self,
        carried: Carried,
        later: &LaterColumn,
        route: &Route<'_>,
        left: &LogicalPlan,
        time: &Time,
    ) -> Result<()> {
        let Carried { plan, dependents, known } = carried;
        let times = later.times(route.rows)?.1;
        let clock = time_domain(left, &time.at, &times.data_type)?;
        route.declared.check_comparable(&later.name, &times, &clock)?;
        let usable = route.declared.usable(column_at(plan.schema(), known), &times, &clock)?;
        let at = super::declarations::earliest(left, time.at.clone())?;
        // Under the next-day rule a row is usable from the instant that its day has ended.
        let is_strict = time.strict && !route.declared.wait(&times, &clock).next_day;
        let is_usable = if is_strict { usable.lt(at) } else { usable.lt_eq(at) };
        for column in dependents.into_iter().map(|index| column_at(plan.schema(), index)) {
            match self.masks.iter_mut().find(|mask| mask.column == column) {
                Some(mask) => mask.value = masked(mask.value.clone(), is_usable.clone())?,
                None => self
                    .masks
                    .push(Mask { value: masked(column.clone(), is_usable.clone())?, column }),
            }
        }
        self.right = plan;
        Ok(())
    }

    /// Rewrites a condition of the join to read the masked values.
    pub fn applied(&self, condition: Expr) -> Result<Expr> {
        let apply = |term: Expr| match self.masks.iter().find(|mask| mask.column == term) {
            Some(mask) => Ok(Transformed::yes(mask.value.clone())),
            None => Ok(Transformed::no(term)),
        };
        Ok(condition.transform_up(apply).map_df_err()?.data)
    }
}

fn used_too_early(
    route: &Route<'_>,
    LaterColumn { name, known, .. }: &LaterColumn,
    user: &str,
) -> Error {
    let source = &route.source.name;
    let message = format!(
        "{source}.{name} is not known until {known}, but {user} reads it before this as-of join"
    );
    Error::new(ErrorKind::LookAhead, message).help(format!(
        "put a condition in the join's ON; for an aggregate, read {source} FOR SYSTEM_TIME AS OF each row's time; \
         or leave {name} out of the right side"
    ))
}
