//! The width of a bucket of time, and where its edges fall.

use arrow::datatypes::IntervalMonthDayNano;
use thence_error::{Result, query_error};
use thence_kernels::Zone;
use thence_kernels::calendar::{DAY, Date};

use crate::clocks::{date, floor_div, midnight, month_number};

#[derive(Clone, Copy)]
pub enum BucketWidth {
    Months(i64),
    /// Nanoseconds on the local clock, so that a day may last 23 hours or 25.
    Clock(i128),
    /// Nanoseconds that pass, whatever the clock does.
    Elapsed(i128),
}

impl BucketWidth {
    pub fn of(span: IntervalMonthDayNano) -> Result<Self> {
        let length = i128::from(span.days) * i128::from(DAY) + i128::from(span.nanoseconds);
        match (i64::from(span.months), length) {
            (0, 1..) if span.days == 0 => Ok(Self::Elapsed(length)),
            (0, 1..) => Ok(Self::Clock(length)),
            (months @ 1.., 0) => Ok(Self::Months(months)),
            _ => {
                Err(query_error("a bucket's width must be positive, and either all months or none"))
            }
        }
    }

    /// Returns the last bucket edge at or before a reading of the clock.
    #[inline]
    pub fn edge(self, clock: i128, origin: i128) -> i128 {
        match self {
            Self::Clock(length) | Self::Elapsed(length) => {
                origin + floor_div(clock - origin, length) * length
            }
            Self::Months(months) => {
                let day = date(clock);
                let past = (month_number(day) - month_number(date(origin))).rem_euclid(months);
                midnight(Date { day: 1, ..day }.add_months(-past))
            }
        }
    }

    #[inline]
    pub fn start(self, instant: i128, origin: i128, zone: Option<Zone>) -> i128 {
        let Some(zone) = zone else { return self.edge(instant, origin) };
        let edge = self.edge(zone.to_local(instant), origin);
        match self {
            Self::Elapsed(_) => zone.bucket_start(instant, edge),
            _ => zone.first_instant(edge),
        }
    }
}
