//! Converts intervals to durations, for libraries that have no type with months and days.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, IntervalMonthDayNanoType, IntervalUnit, TimeUnit};
use thence_error::{Error, ErrorKind, Result};
use thence_files::nested::{leaves, map_leaves};
use thence_kernels::Unit;
use thence_kernels::calendar::DAY;

fn is_interval(array: &ArrayRef) -> bool {
    matches!(array.data_type(), DataType::Interval(_))
}

/// Returns each interval's length in nanoseconds. A month is 30 days, as it is when intervals are
/// compared.
fn nanos(intervals: &ArrayRef) -> Result<Vec<Option<i128>>> {
    let intervals = cast(intervals, &DataType::Interval(IntervalUnit::MonthDayNano))?;
    let lengths = intervals.as_primitive::<IntervalMonthDayNanoType>().iter().map(|interval| {
        let interval = interval?;
        let days = i128::from(interval.months) * 30 + i128::from(interval.days);
        Some(days * i128::from(DAY) + i128::from(interval.nanoseconds))
    });
    Ok(lengths.collect())
}

/// Chooses the duration unit for a column's chunks: microseconds, which have the wider range,
/// unless some value is finer.
pub fn unit_for<'a>(chunks: impl Iterator<Item = &'a ArrayRef>) -> Result<TimeUnit> {
    for intervals in chunks.flat_map(leaves).filter(is_interval) {
        if nanos(&intervals)?.into_iter().flatten().any(|length| length % 1_000 != 0) {
            return Ok(TimeUnit::Nanosecond);
        }
    }
    Ok(TimeUnit::Microsecond)
}

/// Replaces each interval in the array, at any depth, with a duration.
pub fn with_durations(array: &ArrayRef, unit: TimeUnit) -> Result<ArrayRef> {
    let ticks = |length: i128| {
        i64::try_from(length / i128::from(Unit::from(unit).nanos())).map_err(|_| {
            Error::new(ErrorKind::Type, "an interval is too long for a duration")
                .help("select its seconds, as in epoch(x), or use to_arrow()")
        })
    };
    map_leaves(array, &mut |leaf| {
        if !is_interval(leaf) {
            return Ok(leaf.clone());
        }
        let lengths = nanos(leaf)?.into_iter().map(|length| length.map(ticks).transpose());
        let lengths: ArrayRef = Arc::new(lengths.collect::<Result<Int64Array>>()?);
        Ok(cast(&lengths, &DataType::Duration(unit))?)
    })
}
