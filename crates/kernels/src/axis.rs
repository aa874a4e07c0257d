//! The line on which a join lays out its times.
//!
//! Each join picks one axis fine enough for all its columns and durations, and turns every time
//! into a whole number of *ticks* on it. After that, matching compares integers and nothing else.
//! Ticks are 64 bits wide where they fit, and 128 where they do not: nanoseconds beside year 9999.

use arrow::datatypes::{ArrowNativeType, ArrowPrimitiveType, Decimal128Type, Int64Type, TimeUnit};

use crate::calendar::{DAY, Date, SECOND};
use crate::{Disambiguation, SharedDays, Span, Zone};

/// The integer that holds a tick.
pub trait Tick: ArrowNativeType + Ord + Into<i128> + TryFrom<i128> + From<i64> {
    /// The Arrow type of a column of ticks.
    type Arrow: ArrowPrimitiveType<Native = Self>;
}

impl Tick for i64 {
    type Arrow = Int64Type;
}

impl Tick for i128 {
    type Arrow = Decimal128Type;
}

/// The length of a tick on the calendar, from coarse to fine.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Default,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
)]
pub enum Unit {
    #[default]
    Day,
    Second,
    Milli,
    Micro,
    Nano,
}

impl Unit {
    pub fn nanos(self) -> i64 {
        match self {
            Self::Day => DAY,
            Self::Second => SECOND,
            Self::Milli => 1_000_000,
            Self::Micro => 1_000,
            Self::Nano => 1,
        }
    }

    /// The coarsest unit that counts `nanos` exactly.
    pub fn dividing(nanos: i128) -> Self {
        let units = [Self::Day, Self::Second, Self::Milli, Self::Micro];
        units.into_iter().find(|unit| nanos % i128::from(unit.nanos()) == 0).unwrap_or(Self::Nano)
    }
}

impl From<TimeUnit> for Unit {
    fn from(unit: TimeUnit) -> Self {
        match unit {
            TimeUnit::Second => Self::Second,
            TimeUnit::Millisecond => Self::Milli,
            TimeUnit::Microsecond => Self::Micro,
            TimeUnit::Nanosecond => Self::Nano,
        }
    }
}

/// What a tick stands for.
#[derive(Clone, Copy, Debug)]
pub enum Axis {
    /// Units since 1970. With a zone, ticks are instants, and months follow that zone's calendar.
    Calendar { unit: Unit, zone: Option<Zone> },
    /// Exact numbers: a tick is `10^-scale`.
    Decimal { scale: u32 },
    /// Floats, by [`Axis::float_tick`].
    Float,
}

/// A span laid on an axis.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Ticks(i128),
    Months { months: i64, ticks: i128, unit: Unit, zone: Option<Zone> },
    BusinessDays { count: u16, days: SharedDays, unit: Unit, zone: Option<Zone> },
    Float(f64),
}

impl Axis {
    /// The integer that sorts as the float does. NaN has no place on the axis.
    #[inline]
    pub fn float_tick(float: f64) -> Option<i64> {
        // Adding zero turns -0.0 into 0.0.
        (!float.is_nan()).then(|| flip_negative((float + 0.0).to_bits() as i64))
    }

    /// Whether `at`, which lies between `earlier` and `later`, is at least as close to `earlier`.
    pub fn is_nearer_to_earlier(self, earlier: i128, at: i128, later: i128) -> bool {
        match self {
            Self::Float => {
                earlier == at || float_of(at) - float_of(earlier) <= float_of(later) - float_of(at)
            }
            _ => at.abs_diff(earlier) <= later.abs_diff(at),
        }
    }

    /// Converts a span to a step on this axis. `None` when the span is of the wrong kind for the
    /// axis, or finer than a tick.
    pub fn step(self, span: Span) -> Option<Step> {
        match (self, span) {
            (_, Span::Number(_)) if !span.is_bare() => Some(Step::Ticks(0)),
            (Self::Calendar { unit, zone }, Span::Calendar { months, nanos }) => {
                let ticks =
                    (Unit::dividing(nanos) <= unit).then(|| nanos / unit.nanos() as i128)?;
                Some(match months {
                    0 => Step::Ticks(ticks),
                    _ => Step::Months { months, ticks, unit, zone },
                })
            }
            (Self::Calendar { unit, zone }, Span::BusinessDays(count, days)) => {
                Some(Step::BusinessDays { count, days, unit, zone })
            }
            (Self::Decimal { scale }, Span::Number(number)) => (number.decimals() <= scale)
                .then(|| Step::Ticks(number.scaled(scale).unwrap_or(i128::MAX))),
            (Self::Float, Span::Number(number)) => Some(Step::Float(number.to_f64())),
            _ => None,
        }
    }
}

impl Step {
    /// The result of a step that leaves its calendar of business days.
    pub const OFF_CALENDAR: i128 = i128::MAX;

    /// `tick + self`.
    #[inline]
    pub fn after(&self, tick: i128) -> i128 {
        self.shift(tick, 1, Disambiguation::Later)
    }

    /// `tick - self`.
    #[inline]
    pub fn before(&self, tick: i128) -> i128 {
        self.shift(tick, -1, Disambiguation::Earlier)
    }

    #[inline]
    fn shift(&self, tick: i128, sign: i64, reading: Disambiguation) -> i128 {
        // Moves the local date, and keeps the time of day.
        let to_day = |unit: Unit, zone: Option<Zone>, moved: &dyn Fn(i64) -> Option<i64>| {
            let unit = i128::from(unit.nanos());
            let local = zone.map_or(tick * unit, |zone| zone.to_local(tick * unit));
            let day = local.div_euclid(DAY.into()) as i64;
            let local = local + i128::from(moved(day)? - day) * i128::from(DAY);
            Some(zone.map_or(local, |zone| zone.to_instant(local, reading)) / unit)
        };
        match *self {
            Self::Ticks(ticks) => tick.saturating_add(if sign < 0 { -ticks } else { ticks }),
            Self::Months { months, ticks, unit, zone } => {
                let moved = |day| Some(Date::from_days(day).add_months(sign * months).days());
                to_day(unit, zone, &moved).unwrap_or(tick) + i128::from(sign) * ticks
            }
            Self::BusinessDays { count, days, unit, zone } => {
                let moved = |day| days.0.add(day, sign * i64::from(count));
                to_day(unit, zone, &moved).unwrap_or(Self::OFF_CALENDAR)
            }
            Self::Float(length) => {
                Axis::float_tick(float_of(tick) + sign as f64 * length).map_or(tick, i128::from)
            }
        }
    }
}

fn float_of(tick: i128) -> f64 {
    f64::from_bits(flip_negative(tick as i64) as u64)
}

/// Negative floats sort backwards as bits. This turns them round, and is its own inverse.
fn flip_negative(bits: i64) -> i64 {
    if bits < 0 { bits ^ i64::MAX } else { bits }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn days(year: i64, month: u32, day: u32) -> i128 {
        Date { year, month, day }.days().into()
    }

    #[test]
    fn months_clamp_to_the_end() {
        let axis = Axis::Calendar { unit: Unit::Day, zone: None };
        let month = axis.step("1mo".parse().unwrap()).unwrap();
        assert_eq!(month.after(days(2024, 1, 31)), days(2024, 2, 29));
        assert_eq!(month.before(days(2023, 3, 31)), days(2023, 2, 28));
        assert!(axis.step("2h".parse().unwrap()).is_none());
    }

    #[test]
    fn months_follow_the_local_calendar() {
        let axis = Axis::Calendar { unit: Unit::Second, zone: "Asia/Tokyo".parse().ok() };
        let month = axis.step("1mo".parse().unwrap()).unwrap();
        let midnight_in_tokyo = |month| days(2023, month, 1) * 86_400 - 9 * 3_600;
        assert_eq!(month.after(midnight_in_tokyo(3)), midnight_in_tokyo(4));
    }

    #[test]
    fn float_ticks_sort_as_floats() {
        let floats = [f64::NEG_INFINITY, -2.5, -1e-300, 0.0, 1e-300, 2.5, f64::INFINITY];
        assert!(floats.map(Axis::float_tick).is_sorted_by(|a, b| a < b));
        assert_eq!(Axis::float_tick(-0.0), Axis::float_tick(0.0));
    }
}
