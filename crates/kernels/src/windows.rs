//! Tumbling and hopping windows. Times are nanoseconds from 1970, or plain numbers.
//!
//! Window `n` begins `n` slides after an origin, by the local clock. Weeks count from a Monday,
//! months from a January, and anything else from zero.
//!
//! ```text
//! length 10, slide 5      -5      0       5      10      15
//!                          [─── -1 ───────)
//!                                  [──── 0 ───────)
//!                                          [──── 1 ───────)      7 is in windows 0 and 1
//! ```
//!
//! The invariant: neither starts nor ends ever fall as `n` rises, whatever the clocks do.

use crate::Zone;
use crate::calendar::{DAY, Date, SECOND};

/// 2000-01-03.
const MONDAY: i128 = 10_959 * DAY as i128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Windows {
    /// Whether the length and the slide are counted in months.
    in_months: bool,
    length: i128,
    slide: i128,
    /// Months, and then a fixed length, by which every window is moved.
    offset: (i64, i128),
    zone: Option<Zone>,
}

impl Windows {
    pub fn of_numbers(length: i128, slide: i128, offset: i128) -> Self {
        Self { in_months: false, length, slide, offset: (0, offset), zone: None }
    }

    pub fn of_nanos(length: i128, slide: i128, mut offset: i128, zone: Option<Zone>) -> Self {
        if slide % i128::from(7 * DAY) == 0 {
            offset += MONDAY;
        }
        // Hours go on being hours when the clocks change, and only their minute is the zone's.
        let hour = i128::from(3_600 * SECOND);
        match zone {
            Some(zone) if hour % slide == 0 => {
                Self::of_numbers(length, slide, offset + MONDAY - zone.to_local(MONDAY))
            }
            _ => Self { zone, ..Self::of_numbers(length, slide, offset) },
        }
    }

    pub fn of_months(length: i64, slide: i64, offset: (i64, i128), zone: Option<Zone>) -> Self {
        Self { in_months: true, length: length.into(), slide: slide.into(), offset, zone }
    }

    /// The most windows that one time is in.
    pub fn overlap(&self) -> u128 {
        (self.length as u128).div_ceil(self.slide as u128)
    }

    /// The first instant at which the local clock has come so far.
    fn edge(&self, count: i128) -> i128 {
        let from_2000 = |months: i128| {
            Date { year: 2000, month: 1, day: 1 }.add_months(months as i64 + self.offset.0).days()
        };
        let local = self.offset.1
            + if self.in_months { i128::from(from_2000(count)) * i128::from(DAY) } else { count };
        self.zone.map_or(local, |zone| zone.first_instant(local))
    }

    pub fn start(&self, window: i128) -> i128 {
        self.edge(window * self.slide)
    }

    pub fn end(&self, window: i128) -> i128 {
        self.edge(window * self.slide + self.length)
    }

    /// The first window that ends after `time`.
    pub fn first(&self, time: i128) -> i128 {
        let mut count = self.zone.map_or(time, |zone| zone.to_local(time)) - self.offset.1;
        if self.in_months {
            let date = Date::from_days(count.div_euclid(DAY.into()) as i64);
            count = ((date.year - 2000) * 12 + i64::from(date.month) - 1 - self.offset.0).into();
        }
        let mut window = (count - self.length).div_euclid(self.slide) + 1;
        // In an hour that is repeated, the clock has been further on already.
        while self.end(window) <= time {
            window += 1;
        }
        window
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instant_is_in_one_window_across_changes_of_the_clocks() {
        let minute = i128::from(60 * SECOND);
        let zones = ["America/New_York", "America/Sao_Paulo", "Australia/Lord_Howe"];
        let year = i128::from(Date { year: 2018, month: 1, day: 1 }.days()) * 1_440;
        for (zone, minutes) in
            zones.into_iter().flat_map(|zone| [20, 45, 90, 360, 1_440].map(|own| (zone, own)))
        {
            let windows =
                Windows::of_nanos(minutes * minute, minutes * minute, 0, zone.parse().ok());
            for time in (year..year + 525_600).step_by(37).map(|own| own * minute) {
                let window = windows.first(time);
                assert!(
                    windows.start(window) <= time && time < windows.end(window),
                    "{zone} {minutes} {time}"
                );
            }
        }
    }
}
