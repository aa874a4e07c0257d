//! Audits a function of the host program. The function filters its own frames, by masks that the
//! audit supplies.

use std::sync::Arc;

use arrow::array::BooleanArray;
use datafusion_expr::LogicalPlan;
use thence_engine::Planner;
use thence_error::Result;
use thence_files::input::{Frame, fold_name};
use thence_plan::file_table::Request;
use thence_plan::source::Source;

use super::cuts::MaskedCut;
use super::saved::SavedRows;

/// Takes a mask of the rows to keep for each source, or `None` to keep all, and returns the result.
pub type MaskedCall<'c> = dyn Fn(Option<Vec<BooleanArray>>) -> Result<Arc<Frame>> + 'c;

/// A function of the host program, as the subject of an audit.
pub struct HostFunction<'c> {
    /// The sources that have known times.
    pub sources: Vec<Arc<Source>>,
    pub call: &'c MaskedCall<'c>,
}

impl HostFunction<'_> {
    /// Calls the function and returns its result, or `None` if that has no columns.
    pub(super) fn run(
        &self,
        planner: &Planner,
        time: Option<&str>,
        cut: Option<MaskedCut<'_>>,
    ) -> Result<Option<LogicalPlan>> {
        let keeps = cut.map(|MaskedCut { moment, masks }| {
            let kept = |mask: &SavedRows| {
                mask.ticks()?.map(|tick| Ok(Some(tick? <= moment.tick))).collect()
            };
            masks.iter().map(kept).collect::<Result<Vec<_>>>()
        });
        let result = (self.call)(keeps.transpose()?)?;
        if result.schema.fields().is_empty() {
            return Ok(None);
        }
        // The result's times may be text, as those of a source may.
        let time = time.or(self
            .sources
            .first()
            .and_then(|source| Some(source.times.as_ref()?.known.as_str())));
        let is_there = |time: &&str| {
            result.schema.fields().iter().any(|field| fold_name(field.name()) == fold_name(time))
        };
        let known = time.filter(is_there).map(str::to_owned);
        planner.open(Request { known, ..Request::of_frame(result) }).map(Some)
    }
}
