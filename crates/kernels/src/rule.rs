//! The as-of rule: which right row a left row gets.
//!
//! Of the right rows with its key that are usable by its time `at`, a left row gets the one about
//! the latest event. Ties go to the later known time, then to the later row.
//!
//! ```text
//! row  event  known      at    gets
//!  a    Q3    Nov 1     Dec 1   a
//!  b    Q4    Feb 1     Feb 1   b
//!  c    Q3    Mar 1     Mar 9   b    c restates an older period, so it never displaces b
//!  d    Q4    Apr 1     Apr 1   d    d restates the newest period, so it replaces b
//!  e    Q1    May 1     Apr 9   d    e is not yet known
//! ```
//!
//! The invariant: looking backward, the choice at `at` depends on no row that is usable after
//! `at`. [`crate::Timelines`], [`crate::ShortLists`], [`crate::Sweep`], [`crate::LeftIndex`] and
//! [`crate::History`] are ways to find that choice; the ranking, the comparison and the limits that they
//! share are here.

use crate::{Axis, Step, Tick};

/// Left rows' own known times.
#[derive(Clone, Copy, Debug)]
pub struct At<'a, T>(pub &'a [T]);

/// When right rows became available.
#[derive(Clone, Copy, Debug)]
pub struct Known<'a, T>(pub &'a [T]);

/// What time right rows are about.
#[derive(Clone, Copy, Debug)]
pub struct Event<'a, T>(pub &'a [T]);

/// When right rows may first be chosen: their known time plus any delay.
#[derive(Clone, Copy, Debug)]
pub struct Usable<'a, T>(pub &'a [T]);

/// The times of a run of right rows, none of them null.
#[derive(Clone, Copy, Debug)]
pub struct Versions<'a, T> {
    pub known: Known<'a, T>,
    pub event: Event<'a, T>,
    pub usable: Usable<'a, T>,
}

/// A right row's standing among those that are usable. The greatest wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank<T> {
    event: T,
    known: T,
    /// Decides only between a bare date and that day's midnight, of which the date is the later.
    pub usable: T,
}

impl<T: Tick> Rank<T> {
    /// The rank of a row whose three times are the same.
    #[inline]
    pub fn at(time: T) -> Self {
        Self { event: time, known: time, usable: time }
    }
}

impl<T: Tick> Versions<'_, T> {
    /// Whether one column serves as all three times.
    #[inline]
    pub(crate) fn has_one_time(&self) -> bool {
        std::ptr::eq(self.event.0, self.known.0) && std::ptr::eq(self.usable.0, self.known.0)
    }

    #[inline]
    pub(crate) fn rank(&self, row: usize) -> Rank<T> {
        Rank { event: self.event.0[row], known: self.known.0[row], usable: self.usable.0[row] }
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    strum::EnumIter,
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Direction {
    #[default]
    Backward,
    /// The first row known at or after `at`. This looks ahead.
    Forward,
    /// The row known closest to `at`, the earlier when two are as close. This looks ahead.
    Nearest,
}

/// The settings of an as-of join that decide which right row a left row gets.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub axis: Axis,
    /// Any direction but backward needs [`Versions`] whose three times are the same.
    pub direction: Direction,
    /// Whether a row usable exactly at `at` is passed over.
    pub strict: bool,
    /// How far from `at` the chosen row's known time may be.
    pub within: Option<Step>,
    /// How long before `at` the chosen row's event may be.
    pub max_age: Option<Step>,
}

impl Rule {
    /// Whether a row usable from `usable` may be chosen, looking backward from `at`.
    #[inline]
    pub fn sees<T: Tick>(&self, at: T, usable: T) -> bool {
        (usable < at) | ((usable == at) & !self.strict)
    }

    /// Whether a row usable from `usable` may be chosen, looking forward from `at`.
    #[inline]
    pub(crate) fn foresees<T: Tick>(&self, at: T, usable: T) -> bool {
        self.sees(usable, at)
    }

    #[inline]
    pub(crate) fn has_limits(&self) -> bool {
        self.within.is_some() || self.max_age.is_some()
    }

    /// Whether the chosen row is within the limits. If not, no other row takes its place.
    #[inline]
    pub(crate) fn keeps<T: Tick>(&self, at: T, chosen: Rank<T>) -> bool {
        let at = at.into();
        let known = chosen.known.into();
        let event = chosen.event.into();
        let near = |limit: &Step| {
            if known <= at { known >= limit.before(at) } else { known <= limit.after(at) }
        };
        self.within.as_ref().is_none_or(near)
            && self.max_age.as_ref().is_none_or(|limit| event >= limit.before(at))
    }
}
