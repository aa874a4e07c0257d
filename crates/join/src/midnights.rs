//! Detects known times that may really be dates, stored as timestamps at midnight.
//!
//! pandas and spreadsheets have no type for dates, so theirs come as timestamps at midnight. If
//! every known time is a midnight, and a left row has a time of day on one of those days, the
//! answer depends on whether they are days or instants. Nothing in the data says which, so the join
//! refuses.
//!
//! The first known time that has an hour ends the watch, so an ordinary join pays for one row.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::buffer::NullBuffer;
use thence_error::lock;
use thence_kernels::Tick;
use thence_kernels::calendar::DAY;

use crate::TickReader;
use crate::arrays::is_valid;

/// The least and the greatest of some times, in nanoseconds.
type Extremes = Option<[i128; 2]>;

/// Watches both sides' times during a join, to tell whether the known times may be dates.
#[derive(Default)]
pub struct Midnights {
    /// Whether some known time is not a midnight.
    has_hours: AtomicBool,
    /// The extremes of the known times, while all are midnights.
    known: Mutex<Extremes>,
    /// The extremes of the left times that are not midnights.
    at: Mutex<Extremes>,
}

fn widen(extremes: &mut Extremes, time: i128) {
    let [least, greatest] = extremes.get_or_insert([time; 2]);
    *least = time.min(*least);
    *greatest = time.max(*greatest);
}

impl Midnights {
    /// Whether some known time has an hour, so that no further row can make the join ambiguous.
    pub fn is_settled(&self) -> bool {
        self.has_hours.load(Ordering::Relaxed)
    }

    pub fn see_known<T: Tick>(&self, clock: &TickReader, ticks: &[T], valid: Option<&NullBuffer>) {
        if self.is_settled() {
            return;
        }
        if clock.first_with_hour(ticks, valid).is_some() {
            return self.has_hours.store(true, Ordering::Relaxed);
        }
        let times = || (0..ticks.len()).filter(|&row| is_valid(valid, row)).map(|row| ticks[row]);
        for tick in times().min().into_iter().chain(times().max()) {
            widen(&mut lock(&self.known), tick.into() * clock.tick_nanos());
        }
    }

    /// Takes on the known times that `other` has seen.
    pub(crate) fn see_known_of(&self, other: &Self) {
        self.has_hours.fetch_or(other.is_settled(), Ordering::Relaxed);
        let known = *lock(&other.known);
        known.into_iter().flatten().for_each(|time| widen(&mut lock(&self.known), time));
    }

    pub fn see_at<T: Tick>(&self, clock: &TickReader, ticks: &[T], valid: Option<&NullBuffer>) {
        if self.is_settled() {
            return;
        }
        let Some(first) = clock.first_with_hour(ticks, valid) else { return };
        let mut extremes = [ticks[first]; 2];
        for row in (first..ticks.len()).filter(|&row| is_valid(valid, row)) {
            let tick = ticks[row];
            if (tick < extremes[0] || tick > extremes[1]) && !clock.is_midnight(tick.into()) {
                extremes = [extremes[0].min(tick), extremes[1].max(tick)];
            }
        }
        for tick in extremes {
            widen(&mut lock(&self.at), tick.into() * clock.tick_nanos());
        }
    }

    /// Whether, on the rows so far, the answer may depend on reading the known times as days or as
    /// instants.
    pub fn is_ambiguous(&self) -> bool {
        match (self.is_settled(), *lock(&self.known), *lock(&self.at)) {
            (false, Some([first_day, last_day]), Some([first, last])) => {
                last > first_day && first < last_day + i128::from(DAY)
            }
            _ => false,
        }
    }

    /// Whether some left time so far is not a midnight.
    pub fn has_times_of_day(&self) -> bool {
        lock(&self.at).is_some()
    }

    /// Whether the known times so far are on more than one day.
    pub fn spans_days(&self) -> bool {
        lock(&self.known).is_some_and(|[first, last]| first < last)
    }

    /// The error message for an ambiguous join. Each front end adds its own wording of the two
    /// fixes.
    pub fn complaint(known: &str, at: &str) -> String {
        format!(
            "every time of {known} is a midnight, so they may be dates with no hour, \
             while {at} has times of day"
        )
    }
}
