//! Filter conditions as sets of value ranges, and the bounds that they are tested against.

use std::ops::Range;

use arrow::array::Array;
use arrow::compute::kernels::aggregate::{max, max_binary, min, min_binary};
use serde::{Deserialize, Serialize};
use thence_error::Result;

use crate::{Cells, Value};

/// Text in a bound is cut to this many bytes.
const BOUND_BYTES: usize = 48;

/// A set of values, as sorted ranges with gaps between them. Null is a value like any other.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Set(Vec<Range<Value>>);

impl Set {
    pub fn of(ranges: impl IntoIterator<Item = Range<Value>>) -> Self {
        let mut ranges: Vec<_> =
            ranges.into_iter().filter(|range| range.start < range.end).collect();
        ranges.sort_by(|a, b| a.start.cmp(&b.start));
        ranges.dedup_by(|next, last| {
            let touches = next.start <= last.end;
            if touches && next.end > last.end {
                last.end = next.end.clone();
            }
            touches
        });
        Self(ranges)
    }

    pub fn of_points(values: impl IntoIterator<Item = Value>) -> Self {
        Self::of(values.into_iter().map(|value| value.clone()..value.next()))
    }

    pub fn ranges(&self) -> &[Range<Value>] {
        &self.0
    }

    pub fn complement(&self) -> Self {
        let starts = [Value::LEAST].into_iter().chain(self.0.iter().map(|range| range.end.clone()));
        let ends = self.0.iter().map(|range| range.start.clone()).chain([Value::End]);
        Self::of(starts.zip(ends).map(|(start, end)| start..end))
    }

    pub fn union(&self, other: &Self) -> Self {
        Self::of(self.0.iter().chain(&other.0).cloned())
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.complement().union(&other.complement()).complement()
    }

    /// The first range that ends after `value`.
    fn from(&self, value: &Value) -> Option<&Range<Value>> {
        self.0.get(self.0.partition_point(|range| range.end <= *value))
    }

    /// Returns this set of floats with every NaN in it or none, whatever their bits.
    pub fn with_one_nan(&self) -> Self {
        let value = |float: f64| Value::Whole(thence_kernels::ordinal_of_float(float).into());
        let nans = Self::of([
            Value::LEAST..value(f64::NEG_INFINITY),
            value(f64::INFINITY).next()..Value::Null,
        ]);
        if self.contains(&value(f64::NAN)) {
            self.union(&nans)
        } else {
            self.intersection(&nans.complement())
        }
    }

    pub fn contains(&self, value: &Value) -> bool {
        self.from(value).is_some_and(|range| range.start <= *value)
    }

    /// Lists the set's values, unless there are more than `max_points`.
    pub fn points(&self, max_points: usize) -> Option<Vec<Value>> {
        let mut points = Vec::new();
        for Range { start, end } in &self.0 {
            match (start, end) {
                _ if start.next() == *end => points.push(start.clone()),
                (&Value::Whole(start), &Value::Whole(end))
                    if end.abs_diff(start) <= max_points as u128 =>
                {
                    points.extend((start..end).map(Value::Whole));
                }
                _ => return None,
            }
        }
        (points.len() <= max_points).then_some(points)
    }

    /// Returns `Some(true)` if all the values within the bounds are in the set, `Some(false)` if
    /// none is, and `None` if the bounds do not tell.
    pub fn verdict(&self, Bounds(least, greatest, has_nulls): &Bounds) -> Option<bool> {
        let of_values = (*least != Value::End).then(|| match self.from(least) {
            Some(range)
                if range.start <= *least && (*greatest < range.end || range.end >= Value::Null) =>
            {
                Some(true)
            }
            Some(range) if range.start <= *greatest && range.start < Value::Null => None,
            _ => Some(false),
        });
        match (of_values, has_nulls.then(|| self.contains(&Value::Null))) {
            (Some(values), Some(nulls)) => values.filter(|verdict| *verdict == nulls),
            (values, nulls) => values.unwrap_or(Some(nulls.unwrap_or(false))),
        }
    }
}

/// A lower bound, an upper bound, and whether any value may be null. With no values at all, the
/// lower bound is [`Value::End`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bounds(pub Value, pub Value, pub bool);

impl Bounds {
    pub const NULLS: Self = Self(Value::End, Value::End, true);

    pub fn of(array: &dyn Array) -> Result<Self> {
        let whole = |bound: Option<i128>| bound.map_or(Value::End, Value::Whole);
        let bytes =
            |bound: Option<&[u8]>| bound.map_or(Value::End, |bytes| Value::Bytes(bytes.into()));
        let (least, greatest) = match Cells::of(array)? {
            Cells::Narrow(cells) => {
                (whole(min(&cells).map(i128::from)), whole(max(&cells).map(i128::from)))
            }
            Cells::Wide(cells) => (whole(min(&cells)), whole(max(&cells))),
            Cells::Bytes(cells) => (bytes(min_binary(&cells)), bytes(max_binary(&cells))),
        };
        Ok(Self(least, greatest, array.null_count() > 0))
    }

    pub fn union(self, other: Self) -> Self {
        let has_nulls = self.2 || other.2;
        match (self, other) {
            (Self(Value::End, ..), bounds) | (bounds, Self(Value::End, ..)) => {
                Self(bounds.0, bounds.1, has_nulls)
            }
            (a, b) => Self(a.0.min(b.0), a.1.max(b.1), has_nulls),
        }
    }

    /// Bounds that still hold, and that JSON can spell in a few bytes.
    pub fn shortened(self) -> Self {
        let short = |bytes: &[u8]| -> Box<[u8]> {
            let first = bytes[..bytes.len().min(BOUND_BYTES)].utf8_chunks().next();
            first.map_or("", |chunk| chunk.valid()).as_bytes().into()
        };
        match self {
            Self(Value::Bytes(least), Value::Bytes(greatest), has_nulls) => {
                let greatest =
                    if short(&greatest) == greatest { Value::Bytes(greatest) } else { Value::End };
                Self(Value::Bytes(short(&least)), greatest, has_nulls)
            }
            other => other,
        }
    }
}

/// A filter on rows. There is no NOT, since it can be moved into the sets.
#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    /// A column's value is in a set.
    In(usize, Set),
    All(Vec<Test>),
    Any(Vec<Test>),
    /// Only computing the condition can tell.
    Opaque,
}

impl Test {
    pub const TRUE: Self = Self::All(Vec::new());
    pub const FALSE: Self = Self::Any(Vec::new());

    /// Combines `tests` with AND if `needs_all`, and otherwise with OR. Tests on the same column
    /// are merged into one.
    pub fn combine(needs_all: bool, tests: impl IntoIterator<Item = Self>) -> Self {
        let mut parts = Vec::new();
        let flat = tests.into_iter().flat_map(|test| match (test, needs_all) {
            (Self::All(inner), true) | (Self::Any(inner), false) => inner,
            (other, _) => vec![other],
        });
        for test in flat {
            if test == if needs_all { Self::FALSE } else { Self::TRUE } {
                return test;
            }
            let earlier = parts.iter_mut().find_map(|part| match (part, &test) {
                (Self::In(earlier_column, earlier), Self::In(column, set))
                    if earlier_column == column =>
                {
                    Some((earlier, set))
                }
                _ => None,
            });
            match earlier {
                Some((earlier, set)) if needs_all => *earlier = earlier.intersection(set),
                Some((earlier, set)) => *earlier = earlier.union(set),
                None => parts.push(test),
            }
        }
        match needs_all {
            _ if parts.len() == 1 => parts.remove(0),
            true => Self::All(parts),
            false => Self::Any(parts),
        }
    }

    /// Simplifies the test, given a `verdict` on whether all or none of a column's values are in a
    /// set.
    pub fn given(&self, verdict: &impl Fn(usize, &Set) -> Option<bool>) -> Self {
        match self {
            Self::In(column, set) => match verdict(*column, set) {
                Some(true) => Self::TRUE,
                Some(false) => Self::FALSE,
                None => self.clone(),
            },
            Self::All(parts) | Self::Any(parts) => Self::combine(
                matches!(self, Self::All(_)),
                parts.iter().map(|part| part.given(verdict)),
            ),
            Self::Opaque => Self::Opaque,
        }
    }

    /// The tests that must all pass.
    pub fn parts(&self) -> &[Self] {
        if let Self::All(parts) = self { parts } else { std::slice::from_ref(self) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_and_verdicts_agree_with_trying_each_value() {
        let universe: Vec<Value> = (0..5).map(Value::Whole).chain([Value::Null]).collect();
        let subset = |bits: usize| {
            universe
                .iter()
                .enumerate()
                .filter(move |(bit, _)| bits >> bit & 1 == 1)
                .map(|entry| entry.1.clone())
        };
        for (a, b) in (0..64).flat_map(|a| (0..64).map(move |b| (a, b))) {
            let set =
                Set::of_points(subset(a)).complement().intersection(&Set::of_points(subset(b)));
            assert_eq!(set.points(6), Some(subset(!a & b).collect()));
            let values = || subset(b & 31);
            let bounds = Bounds(
                values().min().unwrap_or(Value::End),
                values().max().unwrap_or(Value::End),
                b >= 32,
            );
            let set = Set::of_points(subset(a));
            if let Some(verdict) = set.verdict(&bounds) {
                assert!(
                    subset(b).all(|value| set.contains(&value) == verdict),
                    "{set:?} {bounds:?}"
                );
            } else {
                assert!(b.count_ones() > 1);
            }
        }
    }
}
