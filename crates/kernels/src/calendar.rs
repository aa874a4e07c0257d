//! The proleptic Gregorian calendar, on days counted from 1970-01-01.
//!
//! Files use the extremes of their date types as sentinels, which is past the range of the date
//! libraries, so this arithmetic is total over 64 bits of days that any file can hold.

/// Nanoseconds in a second.
pub const SECOND: i64 = 1_000_000_000;
/// Nanoseconds in a day of 24 hours.
pub const DAY: i64 = 86_400 * SECOND;

// The sums below use years that begin in March, which puts the leap day last.
const DAYS_IN_400_YEARS: i64 = 146_097;
const DAYS_FROM_MARCH_OF_YEAR_0: i64 = 719_468;

/// A day of the calendar. Months and days count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Date {
    pub year: i64,
    pub month: u32,
    pub day: u32,
}

impl Date {
    /// The date, if the calendar has it.
    #[inline]
    pub fn new(year: i64, month: u32, day: u32) -> Option<Self> {
        let exists = (1..=12).contains(&month) && (1..=month_length(year, month)).contains(&day);
        exists.then_some(Self { year, month, day })
    }

    /// The last day of a month.
    pub fn month_end(year: i64, month: u32) -> Option<Self> {
        Self::new(year, month, month_length(year, month))
    }

    #[inline]
    pub fn from_days(days: i64) -> Self {
        let days = days + DAYS_FROM_MARCH_OF_YEAR_0;
        let cycle = days.div_euclid(DAYS_IN_400_YEARS);
        let rest = days.rem_euclid(DAYS_IN_400_YEARS) as u32;
        let century = (4 * rest + 3) / DAYS_IN_400_YEARS as u32;
        let rest = rest - century * DAYS_IN_400_YEARS as u32 / 4;
        let year = (4 * rest + 3) / 1_461;
        let rest = rest - year * 1_461 / 4;
        let month = (5 * rest + 2) / 153;
        Self {
            year: cycle * 400 + i64::from(century * 100 + year + u32::from(month >= 10)),
            month: if month >= 10 { month - 9 } else { month + 3 },
            day: rest - (153 * month + 2) / 5 + 1,
        }
    }

    #[inline]
    pub fn days(self) -> i64 {
        let year = self.year - i64::from(self.month <= 2);
        let month = i64::from((self.month + 9) % 12);
        let leap_days = year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
        year * 365 + leap_days + (153 * month + 2) / 5 + i64::from(self.day)
            - 1
            - DAYS_FROM_MARCH_OF_YEAR_0
    }

    /// The same day of another month, or that month's last day if it is shorter.
    pub fn add_months(self, months: i64) -> Self {
        let count = self.year * 12 + i64::from(self.month) - 1 + months;
        let year = count.div_euclid(12);
        let month = count.rem_euclid(12) as u32 + 1;
        Self { year, month, day: self.day.min(month_length(year, month)) }
    }
}

#[inline]
fn month_length(year: i64, month: u32) -> u32 {
    match month {
        2 if year % 4 == 0 && (year % 100 != 0 || year % 400 == 0) => 29,
        2 => 28,
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use chrono::{Datelike, Months, NaiveDate};

    #[test]
    fn agrees_with_chrono() {
        for days in (-800_000..3_000_000).step_by(7) {
            let peer = NaiveDate::from_epoch_days(days).unwrap();
            let date = Date::from_days(days.into());
            assert_eq!(Some(date), Date::new(peer.year().into(), peer.month(), peer.day()));
            assert_eq!(date.days(), i64::from(days));
            let earlier = peer - Months::new(13);
            assert_eq!(date.add_months(-13).days(), i64::from(earlier.to_epoch_days()));
        }
    }
}
