//! The rows of a table that a transaction has overwritten.

use std::ops::Range;

use thence_error::Result;
use thence_store::{Claim, Layout, Manifest, Table, Tier};

/// The rows that are overwritten.
#[derive(Clone)]
pub(crate) enum Cleared {
    All,
    /// The rows in these ranges of ticks. `clock` has the time column's key, and the nanoseconds in
    /// its tick.
    Periods {
        periods: Vec<Range<i128>>,
        clock: Option<(String, i128)>,
    },
}

/// Returns the key of a table's time column, and the nanoseconds in its tick.
pub(crate) fn clock_of(layout: &Layout) -> Option<(String, i128)> {
    layout.settings.time.map(|time| (layout.fields[time.column].key.clone(), time.tick))
}

/// The conflict of an overwrite with a change of the table's time column.
pub(crate) fn other_time(manifest: &Manifest) -> thence_error::Error {
    Table::conflict(manifest, "has given it another time since a period was overwritten")
}

impl Cleared {
    pub fn of(period: Option<Range<i128>>, layout: &Layout) -> Self {
        period.map_or(Self::All, |period| Self::Periods {
            periods: vec![period],
            clock: clock_of(layout),
        })
    }

    /// Returns the union with what an `earlier` statement has overwritten in the same table.
    pub fn and(self, earlier: Option<Self>, manifest: &Manifest) -> Result<Self> {
        match (earlier, self) {
            (None, cleared) => Ok(cleared),
            (Some(Self::All), _) | (_, Self::All) => Ok(Self::All),
            (
                Some(Self::Periods { periods: first, clock: then }),
                Self::Periods { periods, clock },
            ) => {
                if then != clock {
                    return Err(other_time(manifest));
                }
                let mut merged = [first, periods].concat();
                merged.sort_by_key(|period| period.start);
                merged.dedup_by(|next, last| {
                    let touches = next.start <= last.end;
                    last.end = if touches { last.end.max(next.end) } else { last.end };
                    touches
                });
                Ok(Self::Periods { periods: merged, clock })
            }
        }
    }

    /// Returns the range from the start of the first period to the end of the last, or `None` if
    /// all rows are cleared.
    pub fn extent(&self) -> Option<Range<i128>> {
        let Self::Periods { periods, .. } = self else { return None };
        Some(periods.first()?.start..periods.last()?.end)
    }

    pub fn claim<'l>(&self, layout: &'l Layout) -> Claim<'l> {
        let periods = match self {
            Self::All => None,
            Self::Periods { periods, .. } => Some(periods.clone()),
        };
        Claim { layout, periods, tier: Tier::Consuming }
    }
}
