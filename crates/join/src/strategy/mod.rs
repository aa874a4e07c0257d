//! Three ways to bring matching rows together. All give the same rows in the same order.

mod lookup;
mod merge;
mod partition;
mod split;

use thence_files::output::{self, Encoder, Writer};
use thence_files::{Pool, Result};
use thence_kernels::{Direction, Tick};

use crate::plan::Plan;
use crate::{Counts, Progress, Report};

/// In the order in which one gives way to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// The right side is small: index it, and stream the left.
    Lookup,
    /// Both sides are in time order: stream both.
    Merge,
    /// Any size, any order: deal both sides into buckets by key.
    Partition,
}

/// What a strategy works with.
#[derive(Clone, Copy)]
struct Run<'a> {
    plan: &'a Plan<'a>,
    pool: &'a Pool,
    progress: &'a Progress,
    encoder: &'a Encoder,
}

pub(crate) fn run<T: Tick>(plan: &Plan<'_>, pool: &Pool, progress: &Progress) -> Result<Report> {
    let mut strategy = plan.options.strategy.unwrap_or(match lookup::suits(plan, pool) {
        true => Strategy::Lookup,
        false => Strategy::Merge,
    });
    loop {
        let (encoder, mut writer) =
            output::open(&plan.options.output, &plan.columns, &pool.resources.temp_dir)?;
        let run = Run { plan, pool, progress, encoder: &encoder };
        if let Some((counts, spilled)) = attempt::<T>(strategy, run, &mut writer)? {
            let (notices, preview) = (plan.notices.clone(), writer.finish()?);
            return Ok(Report { counts, notices, strategy, spilled, preview });
        }
        strategy = if strategy == Strategy::Lookup { Strategy::Merge } else { Strategy::Partition };
    }
}

/// The counts and the bytes spilled, or `None` if the input turns out not to suit the strategy.
fn attempt<T: Tick>(
    strategy: Strategy,
    run: Run<'_>,
    writer: &mut Writer,
) -> Result<Option<(Counts, u64)>> {
    let rows = run.plan.left.size().rows.saturating_add(run.plan.right.size().rows);
    run.progress.start(rows.saturating_mul(if strategy == Strategy::Partition { 2 } else { 1 }));
    Ok(match strategy {
        Strategy::Lookup => lookup::run::<T>(run, writer)?.map(|counts| (counts, 0)),
        Strategy::Merge if run.plan.rule.direction != Direction::Backward => None,
        Strategy::Merge => merge::run::<T>(run, writer)?.map(|counts| (counts, 0)),
        Strategy::Partition => Some(partition::run::<T>(run, writer)?),
    })
}
