//! Times as the readings of a clock. A time that has a zone goes by that zone's clocks.

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::DataType;
use thence_error::Result;
use thence_kernels::Disambiguation;
use thence_kernels::calendar::{DAY, Date};

use crate::arrays::or_null;
use crate::epochs::{nanos, times};
use crate::native::takes_text;
use crate::ticks;
use crate::types::{TIMESTAMP, is_calendar, tick, zone_of};

pub fn date(nanos: i128) -> Date {
    Date::from_days(floor_div(nanos, DAY.into()) as i64)
}

pub fn midnight(date: Date) -> i128 {
    i128::from(date.days()) * i128::from(DAY)
}

/// Months since the start of the year 0.
pub fn month_number(date: Date) -> i64 {
    date.year * 12 + i64::from(date.month) - 1
}

/// Divides, rounding down. It uses 64 bits where it can, since dividing 128 bits is slow and nearly
/// all times fit in 64.
#[inline]
pub fn floor_div(nanos: i128, length: i128) -> i128 {
    match (i64::try_from(nanos), i64::try_from(length)) {
        (Ok(nanos), Ok(length)) => nanos.div_euclid(length).into(),
        _ => nanos.div_euclid(length),
    }
}

/// What the local clock shows at each time, in nanoseconds from 1970.
pub fn clocks(array: &ArrayRef) -> Result<impl Iterator<Item = Option<i128>> + use<>> {
    let zone = zone_of(array.data_type());
    Ok(nanos(array)?
        .map(move |time| time.map(|time| zone.map_or(time, |zone| zone.to_local(time)))))
}

/// Returns what the local clock shows, as [`clocks`] does, but in the ticks of the array's own
/// type.
pub fn local_ticks(array: &ArrayRef) -> Result<Int64Array> {
    let ticks = ticks(array)?;
    let tick = tick(array.data_type());
    let Some(zone) = zone_of(array.data_type()) else { return Ok(ticks) };
    Ok(ticks.unary(|ticks| {
        let instant = i128::from(ticks) * i128::from(tick);
        ticks.saturating_add((zone.to_local(instant) - instant) as i64 / tick)
    }))
}

/// The inverse of [`clocks`].
pub fn from_clocks(
    clocks: impl Iterator<Item = Result<Option<i128>>>,
    reading: Disambiguation,
    to: &DataType,
) -> Result<ArrayRef> {
    let zone = zone_of(to);
    let instant = |clock| zone.map_or(clock, |zone| zone.to_instant(clock, reading));
    times(clocks.map(|clock| Ok(clock?.map(instant))), to)
}

/// Returns the type to which a time argument is coerced. Text is read as a timestamp.
pub fn time_type(given: &DataType) -> Option<DataType> {
    if is_calendar(given) { Some(given.clone()) } else { takes_text(given).then_some(TIMESTAMP) }
}

/// Converts nanoseconds to times, which round down, or to nulls if they are out of the type's
/// range.
pub fn in_type(nanos: impl Iterator<Item = Option<i128>>, to: &DataType) -> Result<ArrayRef> {
    let tick = i128::from(crate::types::tick(to));
    or_null(
        &nanos.map(|nanos| i64::try_from(floor_div(nanos?, tick)).ok()).collect::<Int64Array>(),
        to,
    )
}
