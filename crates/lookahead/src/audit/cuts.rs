//! Chooses the times at which an audit cuts the sources off.
//!
//! A leak that reaches only a little way ahead shows only just before the rows that it reaches. So
//! each cut picks a time at which some source's rows become usable, and falls on the last time in
//! the data before that. The sources take turns, so that one with few rows is tested as well as one
//! with many.

use std::collections::BTreeMap;
use std::ops::Range;

use arrow::array::{ArrayRef, AsArray};
use datafusion_common::ScalarValue;
use datafusion_expr::{Expr, LogicalPlanBuilder};
use thence_error::Result;
use thence_files::output::to_text;
use thence_functions::MapDataFusionError;

use super::saved::{AxisTick, NO_TIME, SavedRows, ticks};

/// The fractional parts of this number's multiples spread evenly, and match no calendar period.
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;

/// One time, in the forms used to sort it, to filter by it and to print it.
pub struct CutTime {
    pub tick: AxisTick,
    pub value: ScalarValue,
    pub text: String,
}

/// The distinct times of a source or a result, on disk in ascending order.
pub struct Ladder {
    saved: SavedRows,
    /// For each batch, its last time and the cumulative number of times.
    ends: Vec<(AxisTick, usize)>,
}

/// Plans the rows of a [`Ladder`] from one column of times.
pub fn distinct(times: LogicalPlanBuilder) -> Result<LogicalPlanBuilder> {
    let time = Expr::Column(times.schema().columns().remove(0));
    let distinct = times.filter(time.clone().is_not_null()).and_then(LogicalPlanBuilder::distinct);
    distinct.and_then(|times| times.sort([time.sort(true, false)])).map_df_err()
}

impl Ladder {
    pub fn new(saved: SavedRows) -> Result<Self> {
        let mut ends = Vec::new();
        let mut count = 0;
        for batch in saved.batches()? {
            let ticks = ticks(batch?.column(0))?;
            count += ticks.partition_point(|&tick| tick < NO_TIME);
            ends.push((ticks.last().copied().unwrap_or(NO_TIME), count));
        }
        Ok(Self { saved, ends })
    }

    fn len(&self) -> usize {
        self.ends.last().map_or(0, |(_, count)| *count)
    }

    /// Reads one batch of times, and returns it with the number of times before it.
    fn batch(&self, index: usize) -> Result<(ArrayRef, usize)> {
        let mut batches = self.saved.batches()?;
        batches.set_index(index)?;
        let batch = batches.next().expect("it was there before")?;
        Ok((batch.column(0).clone(), index.checked_sub(1).map_or(0, |before| self.ends[before].1)))
    }

    fn get(&self, position: usize) -> Result<CutTime> {
        let (times, before) =
            self.batch(self.ends.partition_point(|(_, count)| *count <= position))?;
        let time = times.slice(position - before, 1);
        let text = to_text(&time)?.as_string::<i32>().value(0).to_owned();
        Ok(CutTime {
            tick: ticks(&time)?[0],
            value: ScalarValue::try_from_array(&time, 0).map_df_err()?,
            text,
        })
    }

    fn count_before(&self, tick: AxisTick) -> Result<usize> {
        let index = self.ends.partition_point(|(last, _)| *last < tick);
        if index == self.ends.len() {
            return Ok(self.len());
        }
        let (times, before) = self.batch(index)?;
        Ok(before + ticks(&times)?.partition_point(|&other| other < tick))
    }

    /// The first time and the last.
    fn span(&self) -> Result<Option<[AxisTick; 2]>> {
        self.len()
            .checked_sub(1)
            .map(|last| Ok([self.get(0)?.tick, self.get(last)?.tick]))
            .transpose()
    }
}

/// Returns up to `count` cuts, in ascending order. Each leaves out some row of a source.
pub fn choose(sources: &[Ladder], results: &Ladder, count: usize) -> Result<Vec<CutTime>> {
    // Before both the result and the first source begin there is nothing to compare.
    let result = results.span()?;
    let first = sources.first().map(Ladder::span).transpose()?.flatten();
    let start = result.iter().chain(&first).map(|[start, _]| *start).min().unwrap_or(AxisTick::MIN);
    let mut pools: Vec<(&Ladder, Range<usize>)> = Vec::new();
    for source in sources {
        let after = |tick: AxisTick| source.count_before(tick + 1);
        if let Some([first, last]) = result {
            pools.push((source, after(first)?..source.len().min(after(last)? + 1)));
        }
        // A cut before the result's first row can still add rows to it.
        pools.push((source, after(start)?..source.len()));
    }
    pools.retain(|(_, indices)| !indices.is_empty());

    let mut cuts = BTreeMap::new();
    let mut tried = foldhash::HashSet::default();
    for (turn, (index, (source, indices))) in
        pools.iter().enumerate().cycle().take(16 * count * pools.len()).enumerate()
    {
        let round = (turn / pools.len()) as f64;
        let phase = (index as f64 + 0.7) / pools.len() as f64;
        let position = indices.start
            + ((round * GOLDEN_RATIO + phase).fract() * indices.len() as f64) as usize;
        if cuts.len() == count {
            break;
        } else if !tried.insert((index, position)) {
            continue;
        }
        let next = source.get(position)?.tick;
        let mut before = Vec::new();
        for ladder in sources.iter().chain([results]) {
            before.extend(
                ladder
                    .count_before(next)?
                    .checked_sub(1)
                    .map(|position| ladder.get(position))
                    .transpose()?,
            );
        }
        cuts.extend(
            before.into_iter().max_by_key(|moment| moment.tick).map(|moment| (moment.tick, moment)),
        );
    }
    Ok(cuts.into_values().collect())
}

/// A cut, as a job that reads its own sources needs it.
#[derive(Clone, Copy)]
pub struct MaskedCut<'c> {
    pub moment: &'c CutTime,
    /// For each source with known times, the time from which each of its rows is usable.
    pub masks: &'c [SavedRows],
}
