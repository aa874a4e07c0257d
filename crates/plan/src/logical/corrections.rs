//! Spells out a source's corrections as deletions, which an as-of join understands.
//!
//! A later row with the same `id` replaces an earlier one, though it may have another key or event.
//! So each version brings a *tombstone*: a deletion that is a copy of the version before it, and
//! that therefore goes wherever that row went.
//!
//! ```text
//! id  shop  arrived           id  shop  arrived  deleted
//! 7   A     Mar 3             7   A     Mar 5    true
//! 7   B     Mar 5       →     7   A     Mar 3    false
//!                             7   B     Mar 5    false
//! ```

use datafusion_common::Result;
use datafusion_expr::{Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion_functions_window::lead_lag::{lag_udwf, lead_udwf};
use datafusion_functions_window::row_number::row_number;

use super::names::{Names, columns, named_as};
use crate::source::Versions;

/// Returns the tombstones of `rows`, and then those rows that are ever current. A last column is
/// true in the tombstones.
pub(super) fn with_tombstones(rows: &LogicalPlan, versions: Versions) -> Result<LogicalPlan> {
    let Versions { known, identity: id, has_identity: has_id, is_deletion, .. } = versions;
    let names = Names::default();
    let flag = names.fresh("is withdrawn");
    let schema = rows.schema();
    let in_order = |call: Expr| {
        call.partition_by(id.clone()).order_by(vec![known.clone().sort(true, false)]).build()
    };

    let (number, version) = names.give(in_order(row_number())?, "version");
    let mut calls = vec![number];
    let mut copied = Vec::new();
    for (column, field) in columns(schema).zip(schema.fields()) {
        if column == known || id.contains(&column) {
            copied.push(column);
        } else {
            let (call, earlier) =
                names.give(in_order(lag_udwf().call(vec![column]))?, field.name());
            calls.push(call);
            copied.push(earlier);
        }
    }
    let tombstones = LogicalPlanBuilder::from(rows.clone())
        .window(calls)?
        .filter(has_id.clone().and(version.gt(lit(1i64))))?
        .project(named_as(schema, copied).into_iter().chain([lit(true).alias(&flag)]))?;

    // Tombstones come first, so one cannot withdraw a row that was known at the same instant.
    let at_once = id.iter().cloned().chain([known.clone()]).collect();
    let (next, successor) =
        names.give(lead_udwf().call(vec![lit(true)]).partition_by(at_once).build()?, "replaced");
    let is_seen = successor.is_null().or(!has_id);
    let current = LogicalPlanBuilder::from(rows.clone())
        .window([next])?
        .filter(is_deletion.into_iter().fold(is_seen, |test, is_deletion| test.and(!is_deletion)))?
        .project(columns(schema).chain([lit(false).alias(&flag)]))?;

    // A union's columns belong to no table.
    let both = tombstones.union(current.build()?)?;
    let mut exprs: Vec<Expr> = columns(both.schema()).collect();
    let last = exprs.pop();
    both.project(named_as(schema, exprs).into_iter().chain(last))?.build()
}
