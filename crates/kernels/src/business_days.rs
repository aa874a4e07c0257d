//! Counting in business days. A day is a count from 1970.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The most calendars that one process keeps for the delays of sources.
const MAX_SHARED: usize = 1_000;

/// Which days are business days.
#[derive(Debug, PartialEq, Eq, Hash)]
pub enum BusinessDays {
    /// Monday to Friday, for all time.
    Weekdays,
    /// The days of a calendar, in order. It says nothing of days before its first or after its last.
    Listed { name: String, days: Vec<i32> },
}

/// 29 December 1969.
const A_MONDAY: i64 = -3;

impl BusinessDays {
    /// Spells a calendar as one constant, which a plan can hold: the first day, a digit for each day
    /// from then on, and the name.
    pub fn to_text(&self) -> String {
        let Self::Listed { name, days } = self else { return String::new() };
        let mut open = vec!['0'; (days[days.len() - 1] - days[0]) as usize + 1];
        days.iter().for_each(|day| open[(day - days[0]) as usize] = '1');
        format!("{}\u{ffff}{}\u{ffff}{name}", days[0], String::from_iter(open))
    }

    /// The inverse of [`Self::to_text`].
    pub fn from_text(text: &str) -> Option<Self> {
        let mut parts = text.splitn(3, '\u{ffff}');
        let (Some(first), Some(open), Some(name)) = (parts.next(), parts.next(), parts.next())
        else {
            return text.is_empty().then_some(Self::Weekdays);
        };
        let days = (first.parse::<i32>().ok()?..i32::MAX).zip(open.bytes());
        let days: Vec<i32> = days.filter(|(_, digit)| *digit == b'1').map(|(day, _)| day).collect();
        (!days.is_empty()).then(|| Self::Listed { name: name.to_owned(), days })
    }

    /// How many business days come before `day`, from some origin, and whether `day` is one.
    fn place(&self, day: i64) -> Option<(i64, bool)> {
        match self {
            Self::Weekdays => {
                let weekday = (day - A_MONDAY).rem_euclid(7);
                Some((5 * (day - A_MONDAY).div_euclid(7) + weekday.min(5), weekday < 5))
            }
            Self::Listed { days, .. } => match days.binary_search(&day.try_into().ok()?) {
                Ok(before) => Some((before as i64, true)),
                Err(before) => {
                    (0 < before && before < days.len()).then_some((before as i64, false))
                }
            },
        }
    }

    /// The `count`th business day after `day`, or before it if `count` is negative. For zero, the
    /// first on or after it. `None` outside the calendar.
    pub fn add(&self, day: i64, count: i64) -> Option<i64> {
        let (before, is_open) = self.place(day)?;
        let wanted = before.checked_add(count)? - i64::from(count > 0 && !is_open);
        match self {
            Self::Weekdays => {
                wanted.div_euclid(5).checked_mul(7)?.checked_add(wanted.rem_euclid(5) + A_MONDAY)
            }
            Self::Listed { days, .. } => {
                days.get(usize::try_from(wanted).ok()?).map(|&day| day.into())
            }
        }
    }

    /// Counts the business days from `from`, up to but without `to`. The count is negative if it
    /// goes back in time. `None` outside the calendar.
    pub fn between(&self, from: i64, to: i64) -> Option<i64> {
        let [from_place, to_place] = [self.place(from)?, self.place(to)?];
        let ends = if from > to { i64::from(to_place.1) - i64::from(from_place.1) } else { 0 };
        Some(to_place.0 - from_place.0 + ends)
    }
}

/// A calendar that is kept for the life of the process, so that a [`crate::Span`] can refer to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SharedDays(pub &'static BusinessDays);

impl SharedDays {
    /// Returns `None` if the process has too many already.
    pub fn new(days: BusinessDays) -> Option<Self> {
        static ALL: Mutex<BTreeMap<String, SharedDays>> = Mutex::new(BTreeMap::new());
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        let text = days.to_text();
        let has_room = all.len() < MAX_SHARED || all.contains_key(&text);
        has_room.then(|| *all.entry(text).or_insert_with(|| Self(Box::leak(days.into()))))
    }
}

impl Serialize for SharedDays {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&self.0.to_text())
    }
}

impl<'d> Deserialize<'d> for SharedDays {
    fn deserialize<D: Deserializer<'d>>(from: D) -> Result<Self, D::Error> {
        let days = BusinessDays::from_text(&String::deserialize(from)?).and_then(Self::new);
        days.ok_or_else(|| serde::de::Error::custom("the calendar cannot be kept"))
    }
}
