//! Time zones: between what a local clock shows and an instant, both in nanoseconds from 1970.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

use arrow::array::timezone::Tz;
use chrono::{DateTime, Offset, TimeZone};

use crate::calendar::SECOND;

/// A named zone, or a fixed offset.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Zone(Tz);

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
pub enum Reading {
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
        if is_utc { "+00:00" } else { name }.parse().map(Self).map_err(|_| ZoneError)
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl PartialEq for Zone {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}

impl Eq for Zone {}

impl Hash for Zone {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.to_string().hash(state);
    }
}

impl Zone {
    /// Whether its clocks never change.
    pub fn is_fixed(self) -> bool {
        self.to_string().starts_with(['+', '-'])
    }

    /// What the local clock shows at an instant.
    pub fn to_local(self, instant: i128) -> i128 {
        instant + i128::from(self.offset(seconds(instant)) * SECOND)
    }

    /// The instant at which the local clock shows `local`.
    pub fn to_instant(self, local: i128, reading: Reading) -> i128 {
        let clock = seconds(local);
        let (before, after) = (self.offset(clock - 86_400), self.offset(clock + 86_400));
        let holds = |offset| self.offset(clock - offset) == offset;
        let offset = match reading {
            _ if before == after => before,
            _ if holds(before) != holds(after) => [after, before][usize::from(holds(before))],
            Reading::Earlier => before.max(after),
            Reading::Later => before.min(after),
        };
        local - i128::from(offset * SECOND)
    }

    /// The first instant of the local day that begins at `midnight`.
    pub fn day_start(self, midnight: i128) -> i128 {
        let earlier = self.to_instant(midnight, Reading::Earlier);
        if self.to_local(earlier) == midnight {
            earlier
        } else {
            self.to_instant(midnight, Reading::Later)
        }
    }

    /// The first instant at which the local clock shows `local`, or jumps past it.
    pub fn first_instant(self, local: i128) -> i128 {
        let [mut before, mut after] =
            [Reading::Earlier, Reading::Later].map(|own| self.to_instant(local, own));
        if self.to_local(before) == local {
            return before;
        }
        while after - before > 1 {
            let middle = before + (after - before) / 2;
            *if self.to_local(middle) < local { &mut before } else { &mut after } = middle;
        }
        after
    }

    /// Seconds east of UTC at an instant given in seconds.
    fn offset(self, instant: i64) -> i64 {
        let utc = DateTime::from_timestamp(instant, 0).expect("`seconds` stays in range");
        self.0.offset_from_utc_datetime(&utc.naive_utc()).fix().local_minus_utc().into()
    }
}

/// Whole seconds, held within the range of the zone tables, beyond which no offset changes.
fn seconds(nanos: i128) -> i64 {
    nanos.div_euclid(SECOND.into()).clamp(-1 << 40, 1 << 40) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nanos(text: &str) -> i128 {
        let time = DateTime::parse_from_rfc3339(&format!("{text}:00Z")).unwrap();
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
            assert_eq!(berlin.to_instant(nanos(local), Reading::Earlier), nanos(earlier));
            assert_eq!(berlin.to_instant(nanos(local), Reading::Later), nanos(later));
        }
    }

    #[test]
    fn a_day_with_no_midnight_starts_at_one() {
        let zone: Zone = "America/Sao_Paulo".parse().unwrap();
        assert_eq!(zone.day_start(nanos("2018-11-04T00:00")), nanos("2018-11-04T03:00"));
    }
}
