//! Bringing one more column up through a plan, from its leftmost table.

use datafusion_expr::{Expr, LogicalPlan, Projection};
use thence_error::Result;
use thence_functions::MapDataFusionError;

use super::{AsOf, Site, Triggered, extension};

pub fn named(plan: &LogicalPlan, name: &str) -> Option<Expr> {
    plan.schema().columns().into_iter().find(|column| column.name == name).map(Expr::Column)
}

/// Returns `plan` with the column `name` in its output, if some node has it or `add` can give it
/// one. The highest such node is used, and its rows must reach the top without being grouped or
/// mixed.
pub fn carrying(
    plan: &LogicalPlan,
    name: &str,
    add: &dyn Fn(&LogicalPlan) -> Result<Option<LogicalPlan>>,
) -> Result<Option<LogicalPlan>> {
    use LogicalPlan::{Filter, Join, Limit, Sort, SubqueryAlias, Window};
    if let Some(found) =
        named(plan, name).map(|_| Ok(plan.clone())).or_else(|| add(plan).transpose())
    {
        return found.map(Some);
    }
    let is_ours = Site::of(plan).is_some()
        || extension::<AsOf>(plan).is_some()
        || extension::<super::AsKnown>(plan).is_some()
        || extension::<Triggered>(plan).is_some();
    if !is_ours
        && !matches!(
            plan,
            Filter(_)
                | Join(_)
                | Limit(_)
                | LogicalPlan::Projection(_)
                | Sort(_)
                | SubqueryAlias(_)
                | Window(_)
        )
    {
        return Ok(None);
    }
    let first = carrying(plan.inputs()[0], name, add)?;
    first.map(|first| with_first_input(plan, first, name)).transpose()
}

/// Gives `plan` another first input, and has it pass on that input's column `name`, if there is one.
pub(super) fn with_first_input(
    plan: &LogicalPlan,
    first: LogicalPlan,
    name: &str,
) -> Result<LogicalPlan> {
    let mut inputs: Vec<LogicalPlan> = plan.inputs().into_iter().cloned().collect();
    inputs[0] = first.clone();
    match plan {
        LogicalPlan::Projection(projection) => {
            let exprs = projection.expr.iter().cloned().chain(named(&first, name)).collect();
            Projection::try_new(exprs, first.into()).map(LogicalPlan::Projection)
        }
        _ => plan.with_new_exprs(plan.expressions(), inputs),
    }
    .map_df_err()
}
