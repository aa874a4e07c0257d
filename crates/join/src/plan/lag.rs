//! From a right row's known time to the time when it is usable.

use arrow::array::ArrayRef;
use arrow::buffer::ScalarBuffer;
use thence_files::{Error, ErrorKind, Fault, Result};
use thence_kernels::{Step, Tick};

use super::clock::{Clock, Ticks};
use crate::indexed::is_valid;

pub enum Lag {
    None,
    /// A bare date waits for the next day.
    NextDay,
    Delay(Step),
}

impl Lag {
    pub fn is_some(&self) -> bool {
        !matches!(self, Self::None)
    }

    /// `clock` has read `known` from `array`, and `blame` says which row is at fault.
    pub fn usable<T: Tick>(
        &self,
        (clock, array): (&Clock, &ArrayRef),
        (known, timed): &Ticks<T>,
        blame: &dyn Fn(Fault) -> Error,
    ) -> Result<ScalarBuffer<T>> {
        let delay = match self {
            Self::None => return Ok(known.clone()),
            Self::NextDay => return Ok(clock.ticks(array, 1, blame)?.0),
            Self::Delay(delay) => delay,
        };
        let usable = |(row, &known): (usize, &T)| match is_valid(timed.as_ref(), row) {
            false => Ok(known),
            true => T::try_from(delay.after(known.into())).map_err(|_| {
                let error =
                    Error::new(ErrorKind::Overflow, "the delay takes this time out of range");
                blame(Fault { row, error })
            }),
        };
        known.iter().enumerate().map(usable).collect::<Result<Vec<T>>>().map(Into::into)
    }
}
