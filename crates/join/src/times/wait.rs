//! The next-day rule: a known *day* is usable once it has ended, in its own zone.
//!
//! ```text
//! known            at                  usable
//! Feb 8            Feb 8, 09:30        no     it may have been published that evening
//! Feb 8            Feb 9, 00:00        yes
//! Feb 8            Feb 8               yes    both days end together
//! Feb 8, New York  Feb 8, Tokyo        no     Tokyo's day ends first
//! ```
//!
//! The command, SQL, tables, streams, `check` and `audit` all ask [`Wait::between`].

use thence_kernels::calendar::DAY;
use thence_kernels::{Span, Zone};

/// Whether a column's times have an hour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Every time is a day, with no hour.
    Days,
    /// Some times are days, and the rest have an hour.
    Mixed,
    Hours,
    /// The times are plain numbers, or there are none.
    Other,
}

/// When a right row becomes usable, by the left side's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Wait {
    pub delay: Option<Span>,
    /// Whether a known day waits for the next. In a column of timestamps, the days are its
    /// midnights.
    pub next_day: bool,
    /// The zone of the left's times that have none, and of the right's.
    pub zones: Option<[Zone; 2]>,
    /// Whether both sides are days, in two zones. A right day then waits for the first left day
    /// that ends no sooner.
    pub days_in_two_zones: bool,
}

impl Wait {
    /// Decides the wait from the precisions of the two sides. A `delay` says when a day's rows are
    /// known, and so replaces the wait for the next day.
    pub fn between(
        at: Precision,
        known: Precision,
        delay: Option<Span>,
        zones: Option<[Zone; 2]>,
    ) -> Self {
        use Precision::{Days, Hours, Other};
        if at == Other || known == Other {
            return Self { delay, ..Self::default() };
        }
        let are_days = at == Days && known == Days;
        let zones = zones.filter(|[left, right]| !are_days || left != right);
        Self {
            delay,
            next_day: known != Hours && at != Days && delay.is_none(),
            zones,
            days_in_two_zones: are_days && zones.is_some(),
        }
    }

    /// The zones in which times with none become instants. Days stay days.
    pub fn instant_zones(self) -> Option<[Zone; 2]> {
        self.zones.filter(|_| !self.days_in_two_zones)
    }

    /// Returns this wait without the next-day rule, for a query that has itself said when a day's
    /// rows are known.
    pub fn without_day_rule(self) -> Self {
        Self { delay: self.delay, zones: self.instant_zones(), ..Self::default() }
    }
}

/// The first instant of the next day, if `nanos` is the first of a day. With no zone, days are
/// UTC's.
pub fn day_end(nanos: i128, zone: Option<Zone>) -> Option<i128> {
    let day = i128::from(DAY);
    let Some(zone) = zone else { return (nanos % day == 0).then_some(nanos + day) };
    let midnight = zone.to_local(nanos).div_euclid(day) * day;
    (zone.day_start(midnight) == nanos).then(|| zone.day_start(midnight + day))
}
