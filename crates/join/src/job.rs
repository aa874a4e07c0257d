//! Runs a file-to-file join from start to finish.
//!
//! A join starts on three assumptions: that a sample of each text file shows its types, that its
//! times fit in 64 bits, and that the quickest strategy suits it. Each is checked as the rows go
//! by. When one fails, the output so far is dropped and the join retries without that assumption.

use std::sync::Arc;

use thence_error::{Error, ErrorKind, Result, Retry};
use thence_exchange::Cluster;
use thence_files::input::{Extent, Survey};
use thence_runtime::{Pool, Progress, retry};

use crate::local::{open_both, write};
use crate::plan::{JoinColumns, Plan};
use crate::{JoinOptions, Report, TickWidth, spread};

pub fn join(options: &JoinOptions, progress: &Progress) -> Result<Report> {
    join_on(options, &Pool::new(options.resources.clone())?, progress, None)
}

/// Runs a join on `pool`, or on `cluster` if there is one. `pool` has the options' resources, and
/// lets the caller cancel the join.
pub fn join_on(
    options: &JoinOptions,
    pool: &Pool,
    progress: &Progress,
    cluster: Option<&Arc<dyn Cluster>>,
) -> Result<Report> {
    options.check()?;
    cluster.iter().try_for_each(|_| spread::check_shippable(options))?;
    let [left, right] = open_both(options, pool)?;
    right.check_same_versions(&left)?;
    let join_columns = JoinColumns::find(options, &left, &right)?;

    let survey = |extent| {
        Ok::<_, Error>([
            Survey::new(&left, &join_columns.left_columns(), extent, pool)?,
            Survey::new(&right, &join_columns.right_columns(), extent, pool)?,
        ])
    };
    let mut extent = Extent::Sample;
    let mut surveys = survey(extent)?;
    let mut report = retry(&[Retry::GuessedTypes, Retry::NarrowTicks], |earlier| {
        if earlier.last() == Some(&Retry::GuessedTypes) {
            extent = Extent::Whole;
            surveys = survey(extent)?;
        }
        let width = TickWidth::after(earlier);
        let plan = Plan::new(options, &join_columns, &surveys, extent, width);
        let written = plan.and_then(|plan| match cluster {
            Some(cluster) => spread::join(&plan, [&left, &right], extent, cluster, pool, progress),
            None => write(&plan, &options.output, pool, progress),
        });
        // A cell that does not fit may show that its column has another type.
        written.map_err(|error| match error.kind {
            ErrorKind::Overflow if width == TickWidth::Narrow => error,
            ErrorKind::Overflow | ErrorKind::Type => error.retryable(Retry::GuessedTypes),
            _ => error,
        })
    })?;

    let mut notices = [left.notices(), right.notices()].concat();
    notices.extend(report.counts.left.tally.notices(left.name()));
    notices.extend(report.counts.right.tally.notices(right.name()));
    report.notices.splice(..0, notices);
    report.columns = join_columns.layout.columns.clone();
    Ok(report)
}
