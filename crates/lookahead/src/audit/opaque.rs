//! Assumptions about the result of a program or a function, which has no plan to inspect.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_expr::{LogicalPlan, LogicalPlanBuilder, cast};
use thence_engine::Planner;
use thence_error::Result;
use thence_files::input::fold_name;
use thence_files::output::Scratch;
use thence_functions::MapDataFusionError;
use thence_plan::logical::{Lineage, Origin};
use thence_plan::source::{Source, TimeDomain};

use super::saved::SavedRows;
use crate::stamp::ResultTime;

/// Infers lineage from names: a result column named like a source's known column is taken to be
/// that column.
pub fn lineage(result: &LogicalPlan, sources: Vec<Arc<Source>>) -> Lineage {
    let origin = |name: &str| {
        let known = sources.iter().filter_map(|source| Some(&source.times.as_ref()?.known));
        let (source, column) =
            known.enumerate().find(|(_, known)| fold_name(known) == fold_name(name))?;
        Some(Origin { source, column: column.clone() })
    };
    Lineage {
        columns: result.schema().fields().iter().map(|field| origin(field.name())).collect(),
        sources,
    }
}

/// Treats the result's times as dates if they are all midnights, since pandas has no date type.
pub fn days_if_midnights(
    planner: &Planner,
    result: &LogicalPlan,
    stamp: &mut ResultTime,
    scratch: &Scratch,
) -> Result<()> {
    let data_type @ DataType::Timestamp(_, None) = &stamp.clock.data_type else { return Ok(()) };
    let time = Planner::column(result, &stamp.name)?.0;
    let has_hours =
        time.clone().not_eq(cast(cast(time.clone(), DataType::Date32), data_type.clone()));
    let first = LogicalPlanBuilder::from(result.clone())
        .filter(has_hours)
        .and_then(|rows| rows.project([time])?.limit(0, Some(1)));
    if SavedRows::new(planner, first.map_df_err()?, scratch.path("hours"))?
        .ticks()?
        .next()
        .is_none()
    {
        stamp.clock = TimeDomain::new(DataType::Date32, stamp.clock.zone);
    }
    Ok(())
}
