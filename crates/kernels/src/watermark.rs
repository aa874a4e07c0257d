//! Watermarks: a promise, made from a partition's own rows, that no earlier row is still to come.
//!
//! ```text
//! time                     10   0  13   8  20
//! lag of 5                  5   5   8   8  15     the greatest time so far, less 5
//! 2nd least of the last 3   -   -  10  10  13     8 is passed over, since it never goes back
//! ```
//!
//! The invariant: it never falls, and it depends only on the sequence of times.

use std::collections::{BTreeSet, VecDeque};

use crate::Number;

/// Stands for a watermark that has not been set. No time is below it.
pub const NO_WATERMARK: i64 = i64::MIN;

/// How a watermark follows the times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub enum Pace {
    Lag(i64),
    Percentile(Percentile),
}

/// The `rank`-th least of the last `events` times, taken every `frequency` rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub struct Percentile {
    events: usize,
    rank: usize,
    frequency: u64,
}

impl Percentile {
    /// `above` is the percentage of times that lie above it. `None` unless the counts are positive
    /// and that is between 0 and 100.
    pub fn new(events: usize, above: Number, frequency: u64) -> Option<Self> {
        let whole =
            100 * 10i128.checked_pow(above.decimals()).filter(|&own| own <= 10i128.pow(20))?;
        let above = above.scaled(above.decimals()).filter(|own| (1..whole).contains(own))?;
        let rank = (events as i128).checked_mul(whole - above)? / whole;
        (events > 0 && frequency > 0).then_some(Self {
            events,
            rank: rank.max(1) as usize,
            frequency,
        })
    }
}

#[derive(Clone)]
pub struct Watermark {
    pace: Pace,
    value: i64,
    rows: u64,
    /// The last times, and the same with their rows' numbers: the least `rank` of them, and the rest.
    recent: VecDeque<i64>,
    halves: [BTreeSet<(i64, u64)>; 2],
}

impl Watermark {
    pub fn new(pace: Pace) -> Self {
        Self {
            pace,
            value: NO_WATERMARK,
            rows: 0,
            recent: VecDeque::new(),
            halves: Default::default(),
        }
    }

    #[inline]
    pub fn value(&self) -> i64 {
        self.value
    }

    #[inline]
    pub fn raise(&mut self, to: i64) {
        self.value = self.value.max(to);
    }

    /// Takes the next row's time, and gives the watermark just after it.
    #[inline]
    pub fn observe(&mut self, time: i64) -> i64 {
        match self.pace {
            Pace::Lag(lag) => self.raise(time.saturating_sub(lag)),
            Pace::Percentile(rule) => self.rank(time, rule),
        }
        self.value
    }

    /// Adds the watermark after each of these times to `marks`.
    pub fn observe_all(&mut self, times: &[i64], marks: &mut Vec<i64>) {
        let Pace::Lag(lag) = self.pace else {
            return marks.extend(times.iter().map(|&time| self.observe(time)));
        };
        // A local stays in a register.
        let mut value = self.value;
        marks.extend(times.iter().map(|time| {
            value = value.max(time.saturating_sub(lag));
            value
        }));
        self.value = value;
    }

    fn rank(&mut self, time: i64, Percentile { events, rank, frequency }: Percentile) {
        let [least, rest] = &mut self.halves;
        self.rows += 1;
        self.recent.push_back(time);
        least.insert((time, self.rows));
        if self.recent.len() > events {
            let oldest =
                (self.recent.pop_front().expect("it is not empty"), self.rows - events as u64);
            _ = least.remove(&oldest) || rest.remove(&oldest);
        }
        // The new time went to the lower half, whichever it belongs in.
        rest.extend(least.pop_last());
        if least.len() < rank {
            least.extend(rest.pop_first());
        }
        let since = self.rows.checked_sub(frequency.max(events as u64));
        if let Some(&(time, _)) =
            least.last().filter(|_| since.is_some_and(|since| since % frequency == 0))
        {
            self.raise(time);
        }
    }

    pub fn state(&self) -> impl Iterator<Item = i64> {
        [self.value, self.rows as i64].into_iter().chain(self.recent.iter().copied())
    }

    /// The inverse of [`Self::state`], for one that has seen nothing.
    pub fn restore(&mut self, state: &[i64]) -> Option<()> {
        let [value, rows, recent @ ..] = state else { return None };
        self.rows = (*rows as u64).checked_sub(recent.len() as u64)?;
        recent.iter().for_each(|&time| _ = self.observe(time));
        self.value = *value;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_agree_with_sorting_across_restores() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let events = rng.usize(1..12);
            let frequency = rng.usize(1..9);
            let tenths = rng.usize(1..1000);
            let rule = Percentile::new(events, Number::new(tenths as i128, -1), frequency as u64);
            let pace = Pace::Percentile(rule.unwrap());
            let first = events.max(frequency);
            let mut watermark = Watermark::new(pace);
            let mut expected = NO_WATERMARK;
            let mut times = Vec::new();
            for row in 1..80 {
                times.push(row as i64 / 2 + rng.i64(-9..9));
                if row >= first && (row - first) % frequency == 0 {
                    let mut last = times[row - events..].to_vec();
                    last.sort_unstable();
                    expected = expected.max(last[(events * (1000 - tenths) / 1000).max(1) - 1]);
                }
                assert_eq!(watermark.observe(times[row - 1]), expected, "seed {seed}, row {row}");
                if rng.u8(..9) == 0 {
                    let state: Vec<i64> = watermark.state().collect();
                    watermark = Watermark::new(pace);
                    watermark.restore(&state).unwrap();
                }
            }
        }
    }
}
