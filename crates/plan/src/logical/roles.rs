//! Carries a source's event and deletion columns up to an as-of join, whatever the query selected.
//!
//! ```text
//! ASOF JOIN (SELECT tic, filed, eps               FROM f WHERE eps > 0)            as written
//! ASOF JOIN (SELECT tic, filed, eps, period, gone FROM f WHERE eps > 0 OR gone)    as run
//! ```
//!
//! A deletion shares its *subject*, the key and the event, with the rows that it withdraws. A test
//! of the subject alone keeps or drops them together, and any other must let the deletion by.

use datafusion_common::tree_node::TreeNode;
use datafusion_expr::utils::{conjunction, split_conjunction};
use datafusion_expr::{Distinct, Expr, Filter, JoinType, LogicalPlan};
use thence_error::{Error, Result, query_error};
use thence_functions::MapDataFusionError;

use super::provenance::{InputColumn, Route, column_at, columns_read};
use super::{AsOf, Site, What, corrections, extension, provenance};
use crate::source;
use crate::source::Declared;

/// Which of a source's declarations a join needs.
#[derive(Clone, Copy)]
pub struct Needed {
    pub event: bool,
    pub deletions: bool,
}

/// A plan, and where it has the columns that were [`Needed`].
pub struct Roles {
    pub plan: LogicalPlan,
    /// Column indices: the deleted column, the id and the key, if deletions are needed, then any event.
    columns: Vec<usize>,
    has_event: bool,
    has_deletions: bool,
}

impl Roles {
    /// Rewrites `plan` so that it outputs the `needed` columns. `routes` lead from `plan` to the
    /// sources of its known time, and are not empty.
    pub fn carried(plan: &LogicalPlan, routes: &[Route<'_>], needed: Needed) -> Result<Self> {
        let carrier = Carrier { routes, depth: 0, needed, rows_are_fixed: false };
        carrier.carry(plan)
    }

    pub fn event(&self) -> Option<Expr> {
        self.columns.last().filter(|_| self.has_event).map(|&column| self.column(column))
    }

    /// The test for a deletion, and its subject.
    pub fn deletions(&self) -> Result<Option<super::Deletions>> {
        let Some((&deleted, subject)) = self.columns.split_first().filter(|_| self.has_deletions)
        else {
            return Ok(None);
        };
        let test = source::is_deletion(self.column(deleted), self.plan.schema())?;
        let subject = subject.iter().map(|&column| self.column(column)).collect();
        Ok(Some(super::Deletions { test, subject }))
    }

    fn column(&self, column: usize) -> Expr {
        column_at(self.plan.schema(), column)
    }

    /// Whether a test could tell a deletion from a row that it withdraws.
    fn could_split(&self, test: &Expr) -> bool {
        let is_correlated = |term: &Expr| {
            Ok(match term {
                Expr::ScalarSubquery(subquery) => !subquery.outer_ref_columns.is_empty(),
                Expr::Exists(exists) => !exists.subquery.outer_ref_columns.is_empty(),
                Expr::InSubquery(within) => !within.subquery.outer_ref_columns.is_empty(),
                other => matches!(other, Expr::SetComparison(_)),
            })
        };
        let read = columns_read(test, self.plan.schema());
        read.iter().any(|column| !self.columns[1..].contains(column))
            || test.is_volatile()
            || test.exists(is_correlated).unwrap_or(true)
    }
}

/// The state of the walk down to the sources, which adds the needed columns on its way back up.
#[derive(Clone, Copy)]
struct Carrier<'c> {
    /// The routes that pass through the current node. Their next step is at `depth`.
    routes: &'c [Route<'c>],
    depth: usize,
    needed: Needed,
    /// Whether an operator above would compute other values from more rows.
    rows_are_fixed: bool,
}

impl Carrier<'_> {
    fn carry(self, plan: &LogicalPlan) -> Result<Roles> {
        if self.routes[0].path.len() == self.depth {
            return self.at_source(plan, self.routes[0].declared);
        } else if let LogicalPlan::Union(_) = plan {
            return self.through_union(plan);
        }
        let input = self.routes[0].path[self.depth];
        if self.routes.iter().any(|route| route.path[self.depth] != input) {
            return Err(self.lost("its known time is computed from several sources"));
        }
        let mut inputs: Vec<_> = provenance::inputs(plan).into_iter().cloned().collect();
        let below = self.beneath(plan).carry(&inputs[input])?;
        self.check_passes(plan, input, &below)?;
        if let (LogicalPlan::Filter(filter), true) = (plan, below.has_deletions) {
            return self.through_filter(filter, below);
        }
        let wanted: Vec<_> =
            below.columns.iter().map(|&column| InputColumn { input, column }).collect();
        inputs[input] = below.plan;
        let (lifted, columns) = provenance::lifted(plan, inputs, &wanted)?;
        let has_grown = lifted.schema().fields().len() > plan.schema().fields().len();
        match plan {
            LogicalPlan::Aggregate(_) if has_grown => Err(self.lost("a GROUP BY leaves it out")),
            LogicalPlan::Distinct(Distinct::All(_)) if has_grown && self.rows_are_fixed => {
                Err(self.lost("a DISTINCT leaves it out"))
            }
            _ => Ok(Roles { plan: lifted, columns, ..below }),
        }
    }

    fn beneath(self, plan: &LogicalPlan) -> Self {
        // A snapshot has applied the deletions, and has none left.
        let is_snapshot =
            Site::of(plan).is_some_and(|site| matches!(site.mark.what, What::Snapshot));
        let fixes_rows = matches!(plan, LogicalPlan::Window(_) | LogicalPlan::Aggregate(_));
        Self {
            depth: self.depth + 1,
            needed: Needed { deletions: self.needed.deletions && !is_snapshot, ..self.needed },
            rows_are_fixed: self.rows_are_fixed || fixes_rows || picks_rows(plan).is_some(),
            ..self
        }
    }

    fn at_source(self, plan: &LogicalPlan, declared: &Declared) -> Result<Roles> {
        let index_of = |name: &String| {
            let fields = plan.schema().fields();
            let index = fields.iter().position(|field| field.name() == name);
            index.ok_or_else(|| self.lost(&format!("there is no column {name}")))
        };
        let has_deletions = self.needed.deletions && declared.withdraws();
        let event = declared.event.as_ref().filter(|_| self.needed.event || has_deletions);
        let mut rows = plan.clone();
        let mut columns = Vec::new();
        if has_deletions && !declared.id.is_empty() {
            rows = corrections::with_tombstones(plan, declared.versions(plan)?).map_df_err()?;
            columns.push(plan.schema().fields().len());
        } else if let Some(deleted) = declared.deleted.as_ref().filter(|_| has_deletions) {
            columns.push(index_of(deleted)?);
        }
        let subject = declared.id.iter().chain(&declared.key).filter(|_| has_deletions);
        for name in subject.chain(event) {
            columns.push(index_of(name)?);
        }
        Ok(Roles { plan: rows, columns, has_event: event.is_some(), has_deletions })
    }

    fn through_union(self, union: &LogicalPlan) -> Result<Roles> {
        let unlike = || self.lost("the sides of a UNION do not all declare it alike");
        let groups = self.routes.chunk_by(|a, b| a.path[self.depth] == b.path[self.depth]);
        if groups.clone().count() != union.inputs().len() {
            return Err(unlike());
        }
        let carry = |(routes, side)| Self { routes, ..self.beneath(union) }.carry(side);
        let sides = groups.zip(union.inputs()).map(carry).collect::<Result<Vec<_>>>()?;
        let shape = |side: &Roles| (side.columns.len(), side.has_event, side.has_deletions);
        if sides.iter().any(|side| shape(side) != shape(&sides[0])) {
            return Err(unlike());
        }
        let (_, has_event, has_deletions) = shape(&sides[0]);
        let with_extras = |side: Roles| {
            let extras = side.columns.iter().map(|&column| side.column(column)).collect();
            (side.plan, extras)
        };
        let (plan, columns) =
            provenance::widened_union(union, sides.into_iter().map(with_extras).collect())?;
        Ok(Roles { plan, columns, has_event, has_deletions })
    }

    fn through_filter(self, filter: &Filter, below: Roles) -> Result<Roles> {
        let tests = split_conjunction(&filter.predicate).into_iter().cloned();
        let (splitting, mut tests): (Vec<_>, Vec<_>) =
            tests.partition(|test| below.could_split(test));
        if let Some((test, deletions)) = conjunction(splitting).zip(below.deletions()?) {
            if self.rows_are_fixed {
                return Err(self.lost("a filter drops them before a window or a GROUP BY"));
            }
            tests.push(test.or(deletions.test));
        }
        let predicate = conjunction(tests).expect("a filter has a test");
        let filter = Filter::try_new(predicate, below.plan.into()).map_df_err()?;
        Ok(Roles { plan: LogicalPlan::Filter(filter), ..below })
    }

    /// Fails if a node could keep a row and drop its deletion, or mixes rows of several events.
    fn check_passes(self, plan: &LogicalPlan, input: usize, below: &Roles) -> Result<()> {
        let is_set = |key: &Expr| matches!(key, Expr::GroupingSet(_));
        if matches!(plan, LogicalPlan::Aggregate(groups) if groups.group_expr.iter().any(is_set)) {
            return Err(self.lost("grouping sets leave it out"));
        } else if !below.has_deletions {
            return Ok(());
        } else if let Some(operator) = picks_rows(plan) {
            return Err(self.lost(&format!("{operator} may drop them")));
        }
        let keeps_every_row = match (plan, extension::<AsOf>(plan)) {
            (LogicalPlan::Join(join), _) => matches!(
                (join.join_type, input),
                (JoinType::Full, _) | (JoinType::Left, 0) | (JoinType::Right, 1)
            ),
            (_, Some(join)) if input == 0 => !join.is_inner,
            (_, Some(_)) => return Err(self.lost("another as-of join has dropped them")),
            _ => true,
        };
        if keeps_every_row || !plan.expressions().iter().any(|test| below.could_split(test)) {
            return Ok(());
        }
        Err(self.lost("a join on more than the key and the event may drop them"))
    }

    /// Builds the error for an event or deletions that cannot be carried up to the join.
    fn lost(self, reason: &str) -> Error {
        let declares_needed = |route: &&Route<'_>| {
            (self.needed.deletions && route.declared.withdraws())
                || (self.needed.event && route.declared.event.is_some())
        };
        let Route { source, declared, .. } =
            self.routes.iter().find(declares_needed).unwrap_or(&self.routes[0]);
        let name = &source.name;
        let known = &declared.known;
        if self.needed.deletions && declared.withdraws() {
            let (needed, option) = match &declared.deleted {
                Some(deleted) => {
                    (format!("deletions of {name}, which {deleted} marks,"), "deleted")
                }
                None => (format!("corrections of {name}, which its id identifies,"), "id"),
            };
            return query_error(format!("this as-of join needs the {needed} but {reason}")).help(
                format!(
                    "join {name} itself, with any condition in ON, and do the rest after the join; \
                 or declare a second source without {option}"
                ),
            );
        }
        let event = declared.event.as_deref().unwrap_or(known);
        query_error(format!(
            "this as-of join needs {name}.{event}, the declared event, but {reason}"
        ))
        .help(format!(
            "keep {event} on the right side and write LATEST BY {event}; \
                 or, for the row that was known last, write LATEST BY {known}"
        ))
    }
}

/// Returns the operator's name, if it keeps or drops rows by their position or by their lists.
fn picks_rows(plan: &LogicalPlan) -> Option<&'static str> {
    match plan {
        LogicalPlan::Limit(limit) if limit.skip.is_some() || limit.fetch.is_some() => {
            Some("a LIMIT")
        }
        LogicalPlan::Distinct(Distinct::On(_)) => Some("a DISTINCT ON"),
        LogicalPlan::Unnest(_) => Some("unnest"),
        _ => None,
    }
}
