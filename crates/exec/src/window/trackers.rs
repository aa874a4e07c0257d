//! The states of the moving aggregates that cannot be merged, and so follow each row as it enters
//! the frame and leaves it. All are exact, so a row that has left has no effect.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use arrow::array::ArrayRef;
use arrow::datatypes::i256;
use thence_error::Result;
use thence_kernels::exact::GroupSums;
use thence_kernels::{KeyTable, OrderStatistics};

use crate::keys;

/// A set of rows that any row can enter and leave.
pub trait Tracker {
    fn insert(&mut self, row: usize);
    fn remove(&mut self, row: usize);

    fn replace(&mut self, old: usize, new: usize) {
        self.remove(old);
        self.insert(new);
    }
}

impl Tracker for OrderStatistics<'_> {
    #[inline]
    fn insert(&mut self, row: usize) {
        Self::insert(self, row);
    }

    #[inline]
    fn remove(&mut self, row: usize) {
        Self::remove(self, row);
    }

    #[inline]
    fn replace(&mut self, old: usize, new: usize) {
        Self::replace(self, old, new);
    }
}

/// How many of a frame's rows have each value.
pub struct ValueCounts {
    /// An id for each row's value, which equal values share.
    ids: Vec<u32>,
    counts: Vec<u32>,
    pub distinct: i64,
}

impl ValueCounts {
    pub fn new(values: &ArrayRef) -> Result<Self> {
        let mut table = KeyTable::default();
        let ids = table.intern(&keys::whole(std::slice::from_ref(values), values.len())?);
        Ok(Self { ids, counts: vec![0; table.count()], distinct: 0 })
    }

    fn count(&self, row: usize) -> u32 {
        self.counts[self.ids[row] as usize]
    }
}

impl Tracker for ValueCounts {
    fn insert(&mut self, row: usize) {
        self.distinct += i64::from(self.count(row) == 0);
        self.counts[self.ids[row] as usize] += 1;
    }

    fn remove(&mut self, row: usize) {
        self.counts[self.ids[row] as usize] -= 1;
        self.distinct -= i64::from(self.count(row) == 0);
    }
}

/// The rows of a frame by their values, for `mode`.
pub struct Commonest {
    values: ValueCounts,
    /// Each row, after the id of its value.
    rows: BTreeSet<(u32, u32)>,
    /// The count and the first row of each value. Of values that are equally common, the first in
    /// the frame comes first.
    ranking: BTreeSet<(Reverse<u32>, u32)>,
}

impl Commonest {
    pub fn new(values: &ArrayRef) -> Result<Self> {
        Ok(Self { values: ValueCounts::new(values)?, rows: [].into(), ranking: [].into() })
    }

    /// The first row of the commonest value.
    pub fn row(&self) -> Option<u32> {
        self.ranking.first().map(|&(_, row)| row)
    }

    /// The entry in the ranking of the value that `row` has, if that value is in the frame.
    fn standing(&self, row: usize) -> Option<(Reverse<u32>, u32)> {
        let id = self.values.ids[row];
        let (_, first) = self.rows.range((id, 0)..=(id, u32::MAX)).next()?;
        Some((Reverse(self.values.count(row)), *first))
    }

    fn rerank(&mut self, row: usize, change: impl FnOnce(&mut Self, (u32, u32))) {
        if let Some(before) = self.standing(row) {
            self.ranking.remove(&before);
        }
        change(self, (self.values.ids[row], row as u32));
        self.ranking.extend(self.standing(row));
    }
}

impl Tracker for Commonest {
    fn insert(&mut self, row: usize) {
        self.rerank(row, |frame, entry| {
            frame.values.insert(row);
            frame.rows.insert(entry);
        });
    }

    fn remove(&mut self, row: usize) {
        self.rerank(row, |frame, entry| {
            frame.values.remove(row);
            frame.rows.remove(&entry);
        });
    }
}

/// Gives `total` one row for each distinct value of a frame. The row that leaves it may not be the
/// one that entered, but has an equal value.
pub struct Distinct<T> {
    pub values: ValueCounts,
    pub total: T,
}

impl<T: Tracker> Tracker for Distinct<T> {
    fn insert(&mut self, row: usize) {
        if self.values.count(row) == 0 {
            self.total.insert(row);
        }
        self.values.insert(row);
    }

    fn remove(&mut self, row: usize) {
        self.values.remove(row);
        if self.values.count(row) == 0 {
            self.total.remove(row);
        }
    }
}

/// The sum of some rows of a column of whole numbers.
pub struct IntegerTotal<'a> {
    pub column: &'a [i128],
    pub sum: i256,
}

impl Tracker for IntegerTotal<'_> {
    fn insert(&mut self, row: usize) {
        self.sum += i256::from_i128(self.column[row]);
    }

    fn remove(&mut self, row: usize) {
        self.sum -= i256::from_i128(self.column[row]);
    }
}

/// The sum of some rows of a column of floats, which all have distinct values.
#[derive(Default)]
pub struct FloatTotal<'a> {
    column: &'a [f64],
    finite: GroupSums,
    not_finite: Vec<f64>,
}

impl<'a> FloatTotal<'a> {
    pub fn new(column: &'a [f64]) -> Self {
        Self { column, ..Self::default() }
    }

    pub fn sum(&self) -> f64 {
        let unbounded = self.not_finite.iter().copied().reduce(|one, other| one + other);
        unbounded.unwrap_or_else(|| self.finite.clone().finish(1).float(0))
    }
}

impl Tracker for FloatTotal<'_> {
    fn insert(&mut self, row: usize) {
        match self.column[row] {
            value if value.is_finite() => self.finite.add(0, value),
            value => self.not_finite.push(value),
        }
    }

    fn remove(&mut self, row: usize) {
        match self.column[row] {
            value if value.is_finite() => self.finite.add(0, -value),
            value => self.not_finite.retain(|other| other.to_bits() != value.to_bits()),
        }
    }
}
