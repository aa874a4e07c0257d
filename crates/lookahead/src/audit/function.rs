//! Running a function of the program around thence, on frames that it cuts itself.

use std::sync::Arc;

use arrow::array::BooleanArray;
use datafusion_expr::LogicalPlan;
use thence_files::Result;
use thence_files::input::{Frame, fold_name};
use thence_sql::{Planner, Request, Source};

use super::cuts::Moment;
use super::saved::Saved;

/// Takes the rows to keep of each source, unless it is to keep them all, and gives the result.
pub type Call<'c> = dyn Fn(Option<Vec<BooleanArray>>) -> Result<Arc<Frame>> + 'c;

pub struct Function<'c> {
    /// Those that have times.
    pub sources: Vec<Arc<Source>>,
    pub call: &'c Call<'c>,
}

impl Function<'_> {
    /// Its result, unless that has no columns. A cut comes with the usable times of each source.
    pub(super) fn run(
        &self,
        planner: &Planner,
        time: Option<&str>,
        cut: Option<(&Moment, &[Saved])>,
    ) -> Result<Option<LogicalPlan>> {
        let keeps = cut.map(|(moment, masks)| {
            let kept =
                |mask: &Saved| mask.ticks()?.map(|tick| Ok(Some(tick? <= moment.tick))).collect();
            masks.iter().map(kept).collect::<Result<Vec<_>>>()
        });
        let result = (self.call)(keeps.transpose()?)?;
        if result.schema.fields().is_empty() {
            return Ok(None);
        }
        // Its times may be text, as those of a source may.
        let time =
            time.or(self.sources.first().and_then(|own| Some(own.times.as_ref()?.known.as_str())));
        let is_there = |time: &&str| {
            result.schema.fields().iter().any(|own| fold_name(own.name()) == fold_name(time))
        };
        let known = time.filter(is_there).map(str::to_owned);
        planner.open(Request { known, ..Request::of_frame(result) }).map(Some)
    }
}
