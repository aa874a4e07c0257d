//! Time zones: conversion between local clock times and instants, both in nanoseconds from 1970.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;
use std::sync::{Mutex, PoisonError};

use jiff::Timestamp;
use jiff::tz::{Offset, TimeZone};

use crate::calendar::SECOND;
use crate::zone_rules;

/// A named zone, or a fixed offset.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Zone(&'static Rules);

struct Rules {
    name: String,
    offsets: TimeZone,
}

/// Every zone parsed so far, by lowercase name. Zones are never freed, so [`Zone`] can be `Copy`.
static LOADED: Mutex<BTreeMap<String, Zone>> = Mutex::new(BTreeMap::new());

impl From<Zone> for String {
    fn from(zone: Zone) -> Self {
        zone.to_string()
    }
}

impl TryFrom<String> for Zone {
    type Error = ZoneError;

    fn try_from(name: String) -> Result<Self, ZoneError> {
        name.parse()
    }
}

/// Which instant to take when a change of the clocks repeats or skips a local time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disambiguation {
    Earlier,
    Later,
}

#[derive(Debug, thiserror::Error)]
#[error("name a zone such as UTC or America/New_York, or an offset such as +02:00")]
pub struct ZoneError;

impl FromStr for Zone {
    type Err = ZoneError;

    fn from_str(name: &str) -> Result<Self, ZoneError> {
        let is_utc = name.eq_ignore_ascii_case("utc") || name == "Z";
        let name = if is_utc { "+00:00" } else { name };
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let key = name.to_ascii_lowercase();
        if let Some(zone) = loaded.get(&key) {
            return Ok(*zone);
        }
        let zone = Self(Box::leak(Box::new(Rules::named(name).ok_or(ZoneError)?)));
        loaded.insert(key, zone);
        Ok(zone)
    }
}

impl Rules {
    fn named(name: &str) -> Option<Self> {
        if !name.starts_with(['+', '-']) {
            let offsets = zone_rules::named(name)?;
            return Some(Self { name: offsets.iana_name()?.to_owned(), offsets });
        }
        // Arrow's spellings of an offset are those that its columns may have.
        let name = name.parse::<arrow::array::timezone::Tz>().ok()?.to_string();
        let seconds = name.parse::<chrono::FixedOffset>().ok()?.local_minus_utc();
        Some(Self { name, offsets: TimeZone::fixed(Offset::from_seconds(seconds).ok()?) })
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.name)
    }
}

impl fmt::Debug for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl PartialEq for Zone {
    fn eq(&self, other: &Self) -> bool {
        self.0.name == other.0.name
    }
}

impl Eq for Zone {}

impl Hash for Zone {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.name.hash(state);
    }
}

impl Zone {
    /// Whether the zone is a fixed offset, whose clocks never change.
    pub fn is_fixed(self) -> bool {
        self.0.name.starts_with(['+', '-'])
    }

    /// What the local clock shows at an instant.
    pub fn to_local(self, instant: i128) -> i128 {
        instant + i128::from(self.offset(seconds(instant)) * SECOND)
    }

    /// The instant at which the local clock shows `local`.
    pub fn to_instant(self, local: i128, reading: Disambiguation) -> i128 {
        let clock = seconds(local);
        let before = self.offset(clock - 86_400);
        let after = self.offset(clock + 86_400);
        let holds = |offset| self.offset(clock - offset) == offset;
        let offset = match reading {
            _ if before == after => before,
            _ if holds(before) != holds(after) => [after, before][usize::from(holds(before))],
            Disambiguation::Earlier => before.max(after),
            Disambiguation::Later => before.min(after),
        };
        local - i128::from(offset * SECOND)
    }

    /// The first reading of the local clock that is never before `instant`. That is past the readings
    /// which the clocks are then repeating, since those also stand for earlier instants.
    pub fn first_reading_from(self, instant: i128) -> i128 {
        let local = self.to_local(instant);
        let earliest = |local| self.to_instant(local, Disambiguation::Earlier);
        match instant - earliest(local) {
            ..=0 => local,
            repeated => first_where(local, local + repeated, |later| earliest(later) >= instant),
        }
    }

    /// The first instant of the local day that begins at `midnight`.
    pub fn day_start(self, midnight: i128) -> i128 {
        let earlier = self.to_instant(midnight, Disambiguation::Earlier);
        if self.to_local(earlier) == midnight {
            earlier
        } else {
            self.to_instant(midnight, Disambiguation::Later)
        }
    }

    /// The first instant at which the local clock shows `local`, or jumps past it.
    pub fn first_instant(self, local: i128) -> i128 {
        let [before, after] = [Disambiguation::Earlier, Disambiguation::Later]
            .map(|reading| self.to_instant(local, reading));
        if self.to_local(before) == local {
            return before;
        }
        first_where(before, after, |at| self.to_local(at) >= local)
    }

    /// The instant at which the clock shows `local`, coming from the instant `from`. A reading that
    /// the clocks repeat is taken with the offset that `from` has.
    pub fn instant_from(self, local: i128, from: i128) -> i128 {
        let unchanged = local - (self.to_local(from) - from);
        if self.to_local(unchanged) == local {
            unchanged
        } else {
            self.to_instant(local, Disambiguation::Later)
        }
    }

    /// Returns the start of the bucket that holds `instant`. Buckets measure elapsed time, but
    /// their edges are local clock times, and `edge` is the last such edge. A bucket also ends
    /// where the clocks go back, so that none is longer than its width.
    pub fn bucket_start(self, instant: i128, edge: i128) -> i128 {
        let offset = |at: i128| self.to_local(at) - at;
        let current = offset(instant);
        let unchanged = edge - offset(instant);
        if offset(unchanged) == current {
            return unchanged;
        } else if offset(unchanged) < current {
            return self.first_instant(edge);
        }
        first_where(unchanged, instant, |at| offset(at) == current)
    }

    /// Seconds east of UTC at an instant given in seconds.
    fn offset(self, instant: i64) -> i64 {
        let limit = if instant < 0 { Timestamp::MIN } else { Timestamp::MAX };
        self.0.offsets.to_offset(Timestamp::from_second(instant).unwrap_or(limit)).seconds().into()
    }
}

/// Finds the first instant that passes `test`, by binary search. `before` must fail the test and
/// `after` must pass it.
fn first_where(mut before: i128, mut after: i128, test: impl Fn(i128) -> bool) -> i128 {
    while after - before > 1 {
        let middle = before + (after - before) / 2;
        *if test(middle) { &mut after } else { &mut before } = middle;
    }
    after
}

/// Converts nanoseconds to whole seconds, clamped to a range beyond which no offset changes.
fn seconds(nanos: i128) -> i64 {
    // Dividing 128 bits is slow, and nearly all times fit in 64.
    match i64::try_from(nanos) {
        Ok(nanos) => nanos.div_euclid(SECOND),
        Err(_) => nanos.div_euclid(SECOND.into()).clamp(-1 << 40, 1 << 40) as i64,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nanos(text: &str) -> i128 {
        let time = chrono::DateTime::parse_from_rfc3339(&format!("{text}:00Z")).unwrap();
        time.timestamp_nanos_opt().unwrap().into()
    }

    #[test]
    fn repeated_and_skipped_times_have_two_readings() {
        let berlin: Zone = "Europe/Berlin".parse().unwrap();
        for (local, earlier, later) in [
            ("2023-10-29T02:30", "2023-10-29T00:30", "2023-10-29T01:30"),
            ("2023-03-26T02:30", "2023-03-26T00:30", "2023-03-26T01:30"),
            ("2023-10-29T01:59", "2023-10-28T23:59", "2023-10-28T23:59"),
            ("2023-10-29T03:00", "2023-10-29T02:00", "2023-10-29T02:00"),
        ] {
            assert_eq!(berlin.to_instant(nanos(local), Disambiguation::Earlier), nanos(earlier));
            assert_eq!(berlin.to_instant(nanos(local), Disambiguation::Later), nanos(later));
        }
    }

    #[test]
    fn buckets_rise_and_are_never_too_long() {
        let minute = i128::from(60 * SECOND);
        for name in ["America/New_York", "Australia/Lord_Howe", "America/Havana", "Asia/Kolkata"] {
            let zone: Zone = name.parse().unwrap();
            for width in [15, 40, 60, 90, 240, 300, 1_440].map(|minutes| minutes * minute) {
                let mut last = i128::MIN;
                for step in 0..366 * 48 {
                    let instant = nanos("2024-01-01T00:10") + step * 30 * minute;
                    let local = zone.to_local(instant);
                    let start = zone.bucket_start(instant, local - local.rem_euclid(width));
                    assert!(last <= start && start <= instant && instant < start + width, "{name}");
                    last = start;
                }
            }
        }
    }

    #[test]
    fn a_day_with_no_midnight_starts_at_one() {
        let zone: Zone = "America/Sao_Paulo".parse().unwrap();
        assert_eq!(zone.day_start(nanos("2018-11-04T00:00")), nanos("2018-11-04T03:00"));
    }
}
