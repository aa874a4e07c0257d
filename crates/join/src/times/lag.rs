//! Computes when a right row becomes usable, from its known time.

use arrow::array::ArrayRef;
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::DataType;
use thence_error::{Error, ErrorKind, Result};
use thence_files::Fault;
use thence_kernels::calendar::DAY;
use thence_kernels::{Step, Tick, Zone};

use super::clock::{TickReader, Ticks};
use super::wait::day_end;
use crate::arrays::is_valid;

/// A [`super::Wait`], laid on the join's axis.
pub enum Lag {
    None,
    /// A bare date waits for the next day.
    NextDay,
    Delay(Step),
    /// A day waits for the first left day that ends no sooner. `zones` are the left's and the
    /// right's.
    TwoZones {
        zones: [Zone; 2],
        delay: Option<Step>,
        strict: bool,
    },
}

impl Lag {
    pub fn is_some(&self) -> bool {
        !matches!(self, Self::None)
    }

    /// Returns each row's usable time. `clock` has read `known` from `array`, and `locate_error`
    /// says which row is at fault.
    pub fn usable<T: Tick>(
        &self,
        clock: &TickReader,
        array: &ArrayRef,
        known: &Ticks<T>,
        locate_error: &dyn Fn(Fault) -> Error,
    ) -> Result<ScalarBuffer<T>> {
        let tick = clock.tick_nanos();
        match self {
            Self::None => Ok(known.0.clone()),
            Self::NextDay if matches!(array.data_type(), DataType::Timestamp(..)) => {
                let end = |known| day_end(known * tick, clock.day_zone());
                moved(known, locate_error, |known| end(known).map_or(known, |end| end / tick))
            }
            Self::NextDay => Ok(clock.ticks(array, 1, locate_error)?.0),
            Self::Delay(delay) => moved(known, locate_error, |known| delay.after(known)),
            Self::TwoZones { zones: [left, right], delay, strict } => {
                let day = i128::from(DAY);
                moved(known, locate_error, |known| {
                    let delayed = delay.map_or(known, |delay| delay.after(known));
                    if delayed == Step::OFF_CALENDAR {
                        return delayed;
                    }
                    let end = right.day_start(known * tick + day) + (delayed - known) * tick;
                    let left_day = left.to_local(end - 1).div_euclid(day) * day / tick;
                    // A strict comparison is of the dates as written, and adds no second day.
                    delayed.max(left_day - i128::from(*strict))
                })
            }
        }
    }
}

fn moved<T: Tick>(
    (known, timed): &Ticks<T>,
    locate_error: &dyn Fn(Fault) -> Error,
    usable: impl Fn(i128) -> i128,
) -> Result<ScalarBuffer<T>> {
    let usable = |(row, &known): (usize, &T)| match is_valid(timed.as_ref(), row)
        .then(|| usable(known.into()))
    {
        None => Ok(known),
        Some(Step::OFF_CALENDAR) => {
            let error = Error::new(ErrorKind::Query, "the delay goes outside its calendar")
                .help("add this known time's day, and the days after it, to the calendar");
            Err(locate_error(Fault { row, error }))
        }
        Some(usable) => T::try_from(usable).map_err(|_| {
            let error = Error::new(ErrorKind::Overflow, "the delay takes this time out of range")
                .retryable(thence_error::Retry::NarrowTicks);
            locate_error(Fault { row, error })
        }),
    };
    known.iter().enumerate().map(usable).collect::<Result<Vec<T>>>().map(Into::into)
}
