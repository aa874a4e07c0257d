//! What an `ASOF JOIN` takes from the declarations of the sources on its two sides.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::tree_node::TreeNode;
use datafusion_expr::{Expr, ExprSchemable, LogicalPlan};
use thence_error::{Error, Result, query_error};
use thence_functions::MapDataFusionError;
use thence_functions::types::{is_zoned, zone_of};
use thence_join::Wait;
use thence_kernels::Direction;
use thence_parser::clauses::Clause;

use super::days;
use super::from::Pair;
use super::scope::Scope;
use crate::file_table::FileTable;
use crate::logical::provenance::{Route, declared_source, resolved, routes_to_known};
use crate::logical::{Deletions, KeyPair, Lineage, Needed, Roles, Site, What};
use crate::source;
use crate::source::{Declared, KnownTimes, TimeDomain};

/// The comparison of a left time with a right one.
pub(super) struct Time {
    pub at: Expr,
    pub known: Expr,
    pub direction: Direction,
    pub strict: bool,
    pub span: sqlparser::tokenizer::Span,
}

/// The scope and the lineage of each side of an as-of join: left at index 0, right at index 1.
pub(super) struct Declarations {
    scopes: [Arc<Scope>; 2],
    lineages: [Lineage; 2],
}

/// What the right side's source adds to a join.
pub(super) struct Implied {
    /// The right side's plan, with any columns that the event and the deletions need appended.
    pub right: LogicalPlan,
    pub wait: Wait,
    pub trusts_midnights: bool,
    pub event: Option<Expr>,
    pub deletions: Option<Deletions>,
}

impl Declarations {
    pub fn new(pair: &Pair) -> Self {
        let scopes = [pair.left.clone(), pair.right.clone()];
        Self { lineages: scopes.each_ref().map(|scope| Lineage::of(&scope.plan)), scopes }
    }

    fn column(&self, side: usize, index: usize) -> Expr {
        Expr::Column(self.scopes[side].schema().qualified_field(index).into())
    }

    /// Returns the declared left and right times, for a join that has no time comparison.
    pub fn times(&self) -> Result<[Expr; 2]> {
        let time = |side: usize| {
            let lineage = &self.lineages[side];
            let name = ["left", "right"][side];
            let is_declared = |&index: &usize| {
                // Each side of a union must have its own known time there.
                let is_known =
                    |(rows, time): &(&LogicalPlan, Expr)| !routes_to_known(rows, time).is_empty();
                lineage.known_of(index).is_some()
                    && (side == 0
                        || resolved(&self.scopes[1].plan, &self.column(1, index))
                            .iter()
                            .all(is_known))
            };
            lineage.time().filter(is_declared).map(|index| self.column(side, index)).ok_or_else(|| {
                let reason = match lineage.declared(0) {
                    Some(Declared { known, .. }) => format!("its {name} side does not keep {}.{known} as it is", lineage.sources[0].name),
                    None => format!("its {name} side is not a source with a known time"),
                };
                query_error(format!("this as-of join needs an inequality between a time of each side, since {reason}"))
                    .help("add one such as l.t >= r.t or nearest(l.t, r.t), or declare both with CREATE SOURCE")
            })
        };
        Ok([time(0)?, time(1)?])
    }

    /// Whether the right side is a declared source, and `right` is a key and not a time: either a
    /// declared key or text.
    pub fn is_key(&self, right: &Expr) -> bool {
        let schema = self.scopes[1].schema();
        let lineage = &self.lineages[1];
        let Some(declared) = lineage.declared(0) else { return false };
        let Ok(data_type) = right.get_type(schema) else { return false };
        let is_declared = |key: &String| {
            lineage.find(0, key).is_some_and(|index| self.column(1, index) == *right)
        };
        declared.key.iter().any(is_declared) || thence_functions::types::is_text(&data_type)
    }

    /// Pairs the two sides' declared keys, for a join that has no condition at all.
    pub fn keys(&self) -> Result<Vec<KeyPair>> {
        let keys = |side: usize| {
            let lineage = &self.lineages[side];
            let column = |key: &String| Some(self.column(side, lineage.find(0, key)?));
            lineage.declared(0)?.key.iter().map(column).collect::<Option<Vec<_>>>()
        };
        match (keys(0), keys(1)) {
            (_, Some(right)) if right.is_empty() => Ok(Vec::new()),
            (Some(left), Some(right)) if left.len() == right.len() => Ok(left
                .into_iter()
                .zip(right)
                .map(|(left, right)| KeyPair { left, right, nulls_match: false })
                .collect()),
            _ => Err(query_error("the two sides do not declare the same keys")
                .help("say which must match, with ON or USING")),
        }
    }

    /// Works out when the right rows are usable, and the event and deletions that their source
    /// declares. An event that `latest_by` names takes the place of the declared one.
    pub fn implied(
        &self,
        right: &LogicalPlan,
        time: &Time,
        latest_by: Option<&Clause>,
    ) -> Result<Implied> {
        let known = &time.known;
        let routes = routes_to_known(right, known);
        let mut times = KnownTimes::new(known.get_type(right.schema()).map_df_err()?);
        let clock = time_domain(&self.scopes[0].plan, &time.at, &times.data_type)?;
        let is_backward = time.direction == Direction::Backward;
        let file_columns = days::file_columns(right, known);
        let has_dates =
            |route: &Route<'_>| KnownTimes::of(route.rows, route.declared).has_bare_dates;
        let is_made_of_dates = days::hides_dates(right, known)
            || file_columns.iter().any(|(file, column)| file.columns[*column].has_bare_dates);
        // A date that was put in UTC is not a midnight in its source's zone, where the next-day
        // rule would look.
        let is_displaced = is_zoned(&times.data_type)
            && zone_of(&times.data_type).is_none()
            && routes.iter().any(|route| route.declared.zone.is_some());
        times.has_bare_dates = routes.iter().any(has_dates) || (is_made_of_dates && !is_displaced);

        let undeclared = Declared::default();
        let mut wait =
            routes.first().map_or(&undeclared, |route| route.declared).wait(&times, &clock);
        if let Some(other) = routes.iter().find(|route| route.declared.wait(&times, &clock) != wait)
        {
            let first = &routes[0].source.name;
            let second = &other.source.name;
            let message = format!(
                "the known time of this as-of join comes from {first} and {second}, whose delays or zones differ"
            );
            return Err(query_error(message).help("give each source an as-of join of its own"));
        }
        // Any other time of a declared source is not when its rows were known.
        let is_stated = days::is_shifted(right, known)
            || (routes.is_empty() && (days::is_cast_date(right, known) || is_all_declared(right)));
        // Times that lack a zone to be compared in have a refusal of their own, which comes first.
        let are_comparable =
            wait.zones.is_some() || is_zoned(&clock.data_type) == is_zoned(&times.data_type);
        if !is_backward {
            wait = Wait { zones: wait.instant_zones(), ..Wait::default() };
        } else if is_stated {
            wait = wait.without_day_rule();
        } else if wait.next_day && routes.is_empty() && are_comparable {
            return Err(undeclared_dates(time, &times.data_type));
        }

        let needed = Needed {
            event: is_backward
                && latest_by.is_none()
                && routes.iter().any(|route| route.declared.event.is_some()),
            deletions: routes.iter().any(|route| route.declared.withdraws()),
        };
        let mut implied = Implied {
            right: right.clone(),
            wait,
            trusts_midnights: is_stated || clock.is_days,
            event: None,
            deletions: None,
        };
        if needed.event || needed.deletions {
            let roles = Roles::carried(right, &routes, needed)?;
            implied.event = roles.event().filter(|_| needed.event);
            implied.deletions = roles.deletions()?;
            implied.right = roles.plan;
        }
        if is_backward && !implied.trusts_midnights && wait.delay.is_none() {
            let known = |file: &FileTable| {
                let is_it =
                    |(other, _): &&(&FileTable, usize)| Arc::ptr_eq(&file.columns, &other.columns);
                let undeclared = file_columns.iter().find(is_it).map(|(_, column)| *column);
                undeclared.or(file.known().filter(|_| !routes.is_empty()))
            };
            implied.right = source::waited_for(implied.right, known)?;
        }
        Ok(implied)
    }

    /// Returns a notice if nothing keeps the join from taking rows of a declared source too early.
    /// `conditions` are the join's keys and its other tests.
    pub fn unbounded<'e>(
        &self,
        time: &'e Time,
        conditions: impl Iterator<Item = &'e Expr>,
    ) -> Option<String> {
        let right = &self.scopes[1].plan;
        let lineage = &self.lineages[1];
        let source = lineage.sources.first()?;
        let declared = lineage.declared(0)?;
        let compared = (time.direction == Direction::Backward).then_some(&time.known);
        let is_snapshot = |node: &LogicalPlan| {
            Ok(Site::of(node).is_some_and(|site| matches!(site.mark.what, What::Snapshot)))
        };
        if conditions.chain(compared).any(|expr| !routes_to_known(right, expr).is_empty())
            || right.exists(is_snapshot).unwrap_or(false)
        {
            return None;
        }
        Some(format!(
            "the as-of join on {} does not bound {}.{}, the known time, so it may look ahead",
            thence_functions::tidy(&time.known.schema_name().to_string()),
            source.name,
            declared.known,
        ))
    }
}

/// Returns the kind of time that `at` is in the rows of `left`. `known` is the type of the times that
/// it is compared with.
pub(super) fn time_domain(left: &LogicalPlan, at: &Expr, known: &DataType) -> Result<TimeDomain> {
    let zone = match routes_to_known(left, at).first() {
        Some(route) => route.declared.zone,
        None => Lineage::of(left).declared(0).and_then(|declared| declared.zone),
    };
    let mut clock = TimeDomain::new(at.get_type(left.schema()).map_df_err()?, zone);
    clock.is_days = days::is_days(left, at);
    clock.is_present = is_zoned(&clock.data_type) && !is_zoned(known) && days::is_present(left, at);
    Ok(clock)
}

/// Returns a left row's time as a join reads it. See [`crate::placement::start_of_stored_days`].
pub(super) fn earliest(left: &LogicalPlan, at: Expr) -> Result<Expr> {
    let [(rows, Expr::Column(column))] = &resolved(left, &at)[..] else { return Ok(at) };
    Ok(match declared_source(rows) {
        Some((source, Declared { known, delay: None, zone, .. }))
            if source.request.table.is_some() && *known == column.name =>
        {
            let data_type = at.get_type(left.schema()).map_df_err()?;
            crate::placement::start_of_stored_days(at, &data_type, *zone)
        }
        _ => at,
    })
}

/// Whether a plan reads some source that declares its times or that it is static, and no other
/// table.
fn is_all_declared(plan: &LogicalPlan) -> bool {
    let has = |test: fn(&What) -> bool| {
        let is_it =
            |node: &LogicalPlan| Ok(Site::of(node).is_some_and(|site| test(&site.mark.what)));
        plan.exists(is_it).unwrap_or(false)
    };
    has(|what| matches!(what, What::Source(_))) && !has(|what| matches!(what, What::File(_)))
}

/// The error for a join of timestamps to dates, when nothing says at what time of day a date
/// counts.
fn undeclared_dates(time: &Time, known_type: &DataType) -> Error {
    let [at, known] =
        [&time.at, &time.known].map(|time| thence_functions::tidy(&time.schema_name().to_string()));
    let (next_day, midnight) = match known_type {
        DataType::Date32 => (format!("{known} + 1"), format!("{known}::TIMESTAMP")),
        _ => (format!("{known} + INTERVAL '1 day'"), format!("{known} + INTERVAL '0 hours'")),
    };
    query_error(format!(
        "{known} has dates with no hour, and {at} has times of day, so a row could be used before it was known"
    ))
    .help(format!(
        "to wait for the day's end, compare with {next_day}, or declare the source with CREATE SOURCE; \
         if the rows were known at midnight, compare with {midnight}"
    ))
}
