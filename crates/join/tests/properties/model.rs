//! The rule by brute force. It shares no code with thence, and takes its calendar from chrono.

use chrono::{DateTime, Months};
use thence_kernels::Direction;

pub const DAY: i128 = 86_400_000_000_000;

/// Times are nanoseconds on the calendar, or quarters among numbers.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub key: Option<u32>,
    pub known: Option<i128>,
    pub event: Option<i128>,
}

#[derive(Clone, Copy, Debug)]
pub enum Length {
    Fixed(i128),
    Months(u32),
}

impl Length {
    fn shift(self, time: i128, sign: i128) -> i128 {
        let months = match self {
            Self::Fixed(length) => return time + sign * length,
            Self::Months(months) => Months::new(months),
        };
        let day = DateTime::from_timestamp(time.div_euclid(DAY) as i64 * 86_400, 0).unwrap();
        let moved = if sign < 0 { day - months } else { day + months };
        time + i128::from((moved - day).num_days()) * DAY
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub direction: Direction,
    pub strict: bool,
    pub has_event: bool,
    /// Known dates against left timestamps.
    pub waits_a_day: bool,
    pub delay: Option<Length>,
    pub within: Option<Length>,
    pub max_age: Option<Length>,
}

impl Rule {
    pub fn usable(&self, known: i128) -> i128 {
        let next_day = self.waits_a_day && self.direction == Direction::Backward;
        let wait = self.delay.or(next_day.then_some(Length::Fixed(DAY)));
        wait.map_or(known, |wait| wait.shift(known, 1))
    }

    /// The right row for a left row, and whether only row order chose it.
    pub fn choose(&self, left: Row, right: &[Row]) -> Option<(usize, bool)> {
        let key = left.key?;
        let at = left.known?;
        let times = |row: &Row| {
            let event = if self.has_event { row.event? } else { row.known? };
            (row.key? == key).then_some((row.known?, event))
        };
        let rank = |(known, event): (i128, i128)| {
            let usable = self.usable(known);
            let (allowed, rank) = match self.direction {
                Direction::Backward => (usable <= at, (event, known)),
                Direction::Forward => (known >= at, (-known, 0)),
                Direction::Nearest => (true, (-(known - at).abs(), -known)),
            };
            (allowed && !(self.strict && usable == at)).then_some(rank)
        };
        let ranked: Vec<_> =
            right.iter().enumerate().filter_map(|(i, row)| Some((rank(times(row)?)?, i))).collect();
        let &(best, index) = ranked.iter().max()?;
        let (known, event) = times(&right[index])?;
        let is_near = |limit: Length| (limit.shift(at, -1)..=limit.shift(at, 1)).contains(&known);
        let is_fresh = |limit: Length| event >= limit.shift(at, -1);
        let tied = ranked.iter().filter(|(rank, _)| *rank == best).count() > 1;
        (self.within.is_none_or(is_near) && self.max_age.is_none_or(is_fresh))
            .then_some((index, tied))
    }
}
