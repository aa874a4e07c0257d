//! The physical plan of an as-of join, to which `thence join`, `ASOF JOIN` and streams are all
//! lowered.
//!
//! A front end supplies the keys, the cells of the time columns and the right columns to keep. All
//! else is decided here, once: when a row is usable, which rows can match, whether midnights are
//! ambiguous, and how right rows are laid out for the [strategies](crate::Matcher).

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::DataType;
use thence_error::{Error, Result};
use thence_files::Fault;
use thence_kernels::Tick;

use crate::right_rows::{RightTimes, StoredTimes};
use crate::{Findings, RightSchema, TickReader, Timing};

/// One time column of some rows.
pub struct TimeCells<'c> {
    pub array: ArrayRef,
    /// Says which row of the input a bad cell is in.
    pub locate_error: &'c dyn Fn(Fault) -> Error,
}

/// The times of some right rows, and which rows have them.
pub struct TimedRows<T: Tick> {
    pub times: RightTimes<T>,
    /// The rows that have a known time.
    pub has_known: Option<NullBuffer>,
    /// The rows that have a known time and, if the join has events, an event.
    pub has_times: Option<NullBuffer>,
}

/// A right column that the join's output keeps.
pub struct KeptColumn {
    /// Its index among the right side's columns.
    pub column: usize,
    /// The type in which the right side gives it.
    pub stored_type: DataType,
    pub output_type: DataType,
}

/// The indices of the right side's time columns.
#[derive(Clone, Copy)]
pub struct RightTimeColumns {
    pub known: usize,
    pub event: Option<usize>,
}

pub struct AsOfPlan {
    pub timing: Timing,
    pub findings: Arc<Findings>,
}

impl AsOfPlan {
    /// Lays out the right rows. A time whose column is kept, and already holds ticks, is not held
    /// twice.
    pub fn right_schema(
        &self,
        kept: Vec<KeptColumn>,
        key: DataType,
        times: RightTimeColumns,
    ) -> RightSchema {
        let Timing { known, event, lag, width, .. } = &self.timing;
        let stored = |reader: &TickReader, column: usize| {
            kept.iter()
                .position(|kept| kept.column == column && reader.is_stored_in(&kept.stored_type))
        };
        let stored_times = StoredTimes {
            known: stored(known, times.known),
            event: event.as_ref().zip(times.event).map(|(reader, column)| stored(reader, column)),
            has_lag: lag.is_some(),
        };
        let types = kept.into_iter().map(|kept| kept.output_type).collect();
        RightSchema::new(types, key, stored_times, *width)
    }

    /// Reads the times of some left rows, and returns them with the mask of the rows that have one.
    pub fn left_times<T: Tick>(
        &self,
        at: TimeCells<'_>,
    ) -> Result<(ScalarBuffer<T>, Option<NullBuffer>)> {
        let (ticks, valid) = self.timing.at.ticks(&at.array, 0, at.locate_error)?;
        self.observe_left(&ticks, valid.as_ref());
        Ok((ticks, valid))
    }

    /// Reads the times of some right rows, and works out when each is usable.
    pub fn right_times<T: Tick>(
        &self,
        known: TimeCells<'_>,
        event: Option<TimeCells<'_>>,
    ) -> Result<TimedRows<T>> {
        let timing = &self.timing;
        let ticks = timing.known.ticks::<T>(&known.array, 0, known.locate_error)?;
        let usable = timing.lag.usable(&timing.known, &known.array, &ticks, known.locate_error)?;
        let (known, has_known) = ticks;
        self.observe_right(&known, has_known.as_ref());
        let (event, has_event) = match timing.event.as_ref().zip(event) {
            Some((reader, cells)) => reader.ticks(&cells.array, 0, cells.locate_error)?,
            None => (known.clone(), None),
        };
        let has_times = NullBuffer::union(has_known.as_ref(), has_event.as_ref());
        Ok(TimedRows { times: RightTimes { known, event, usable }, has_known, has_times })
    }

    /// Adds left times that have been read already to the findings.
    pub(crate) fn observe_left<T: Tick>(&self, at: &[T], valid: Option<&NullBuffer>) {
        if self.timing.may_be_days {
            self.findings.midnights.see_at(&self.timing.at, at, valid);
        }
    }

    /// Adds known times that have been read already to the findings.
    pub(crate) fn observe_right<T: Tick>(&self, known: &[T], valid: Option<&NullBuffer>) {
        if self.timing.may_be_days {
            self.findings.midnights.see_known(&self.timing.known, known, valid);
        }
    }
}
