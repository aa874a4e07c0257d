//! An index that lists the right rows in range of one left row at a time.
//!
//! Each key's rows form a binary tree, whose nodes know the least value of each bound beneath them.
//! With one or two bounds the rows are sorted by the first, which makes it an interval tree. With
//! more, each level splits by the next bound, as in a k-d tree.

use std::collections::BinaryHeap;
use std::ops::Range;

use crate::rows_by_key::sort_rows;
use crate::{NO_KEY, RowsByKey};

/// The most rows of a leaf. Any other node has more, so the middles of two are at least half this
/// far apart, and a node is stored by its middle.
const LEAF_ROWS: usize = 8;

pub struct RangeIndex {
    /// The rows of each key, in the tree's order.
    rows: RowsByKey,
    /// The number of bounds.
    width: usize,
    /// Each row's value for each bound.
    values: Vec<i64>,
    /// Each node's least value for each bound.
    least: Vec<i64>,
    /// Each node's first row in input order.
    first_rows: Vec<u32>,
}

/// Which of the rows in range a lookup gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    All,
    /// At most this many, which are the first in input order.
    First(usize),
    Any,
}

/// Returns the slot of the node over `span`, and its halves. `None` for a leaf.
fn node(span: &Range<usize>) -> Option<(usize, [Range<usize>; 2])> {
    let middle = span.start.midpoint(span.end);
    (span.len() > LEAF_ROWS)
        .then_some((middle / (LEAF_ROWS / 2), [span.start..middle, middle..span.end]))
}

fn arrange(rows: &mut [u32], columns: &[&[i64]], depth: usize) {
    if rows.len() > LEAF_ROWS {
        let column = columns[depth % columns.len()];
        let middle = rows.len() / 2;
        rows.select_nth_unstable_by_key(middle, |&row| column[row as usize]);
        let (lower, upper) = rows.split_at_mut(middle);
        arrange(lower, columns, depth + 1);
        arrange(upper, columns, depth + 1);
    }
}

impl RangeIndex {
    /// Indexes `rows`. `columns` has the [values](super::Bound::values) of each bound, of which
    /// there is at least one.
    pub fn new(mut rows: RowsByKey, columns: &[&[i64]]) -> Self {
        let width = columns.len();
        let mut scratch = Vec::new();
        for key in 0..rows.keys() {
            match columns {
                [first] | [first, _] => sort_rows(rows.of_mut(key), first, &mut scratch),
                _ => arrange(rows.of_mut(key), columns, 0),
            }
        }
        let of_row = |&row: &u32| columns.iter().map(move |column| column[row as usize]);
        let values = rows.all().iter().flat_map(of_row).collect();
        let slots = rows.all().len() / (LEAF_ROWS / 2) + 1;
        let least = vec![i64::MAX; slots * width];
        let mut index = Self { rows, width, values, least, first_rows: vec![u32::MAX; slots] };
        (0..index.rows.keys()).for_each(|key| index.summarize(index.rows.span(key)));
        index
    }

    fn summarize(&mut self, span: Range<usize>) {
        let Some((slot, halves)) = node(&span) else { return };
        let width = self.width;
        for half in halves {
            self.summarize(half.clone());
            self.first_rows[slot] = self.first_rows[slot].min(self.first_row(&half));
            for bound in 0..width {
                let least = match node(&half) {
                    Some((child, _)) => self.least[child * width + bound],
                    None => half
                        .clone()
                        .map(|at| self.values[at * width + bound])
                        .fold(i64::MAX, i64::min),
                };
                self.least[slot * width + bound] = self.least[slot * width + bound].min(least);
            }
        }
    }

    fn first_row(&self, span: &Range<usize>) -> u32 {
        match node(span) {
            Some((slot, _)) => self.first_rows[slot],
            None => self.rows.all()[span.clone()].iter().copied().fold(u32::MAX, u32::min),
        }
    }
}

/// A series of lookups in one index. Where a left row has the same rows in range as the one before,
/// as days in order mostly do, it takes no search.
pub struct Lookup<'a> {
    index: &'a RangeIndex,
    wanted: Wanted,
    key: u32,
    limits: Vec<i64>,
    /// For each bound, the lowest and the highest limit that would give the same rows.
    slack: Vec<(i64, i64)>,
    found: Vec<u32>,
    /// The first rows so far, while no more than some number is wanted.
    best: BinaryHeap<u32>,
    /// Rows from this one on are not wanted.
    cutoff: u32,
}

impl<'a> Lookup<'a> {
    pub fn new(index: &'a RangeIndex, wanted: Wanted) -> Self {
        Self {
            index,
            wanted,
            key: NO_KEY,
            limits: vec![0; index.width],
            slack: vec![(i64::MIN, i64::MAX); index.width],
            found: Vec::new(),
            best: BinaryHeap::new(),
            cutoff: u32::MAX,
        }
    }

    /// Returns the rows of `key` that are within these `limits`, in input order.
    #[inline]
    pub fn find(&mut self, key: u32, limits: impl Iterator<Item = i64>) -> &[u32] {
        let mut is_same = key == self.key;
        for ((slot, &(lowest, highest)), limit) in
            self.limits.iter_mut().zip(&self.slack).zip(limits)
        {
            *slot = limit;
            is_same &= (lowest <= limit) & (limit <= highest);
        }
        if !is_same {
            self.search(key);
        }
        &self.found
    }

    fn search(&mut self, key: u32) {
        self.key = key;
        self.slack.fill((i64::MIN, i64::MAX));
        self.found.clear();
        self.cutoff = if self.wanted == Wanted::First(0) { 0 } else { u32::MAX };
        if key != NO_KEY {
            self.visit(self.index.rows.span(key as usize));
        }
        self.found.extend(self.best.drain());
        self.found.sort_unstable();
    }

    /// Whether `values` are within the limits. If not, the slack narrows so that they stay out.
    #[inline]
    fn admits(&mut self, values: &[i64]) -> bool {
        let failed = values.iter().zip(&self.limits).position(|(value, limit)| value > limit);
        if let Some(bound) = failed {
            self.slack[bound].1 = self.slack[bound].1.min(values[bound] - 1);
        }
        failed.is_none()
    }

    fn visit(&mut self, span: Range<usize>) {
        let index = self.index;
        let width = index.width;
        let Some((slot, mut halves)) = node(&span) else {
            for at in span {
                let row = index.rows.all()[at];
                let values = &index.values[at * width..][..width];
                if row < self.cutoff && self.admits(values) {
                    self.take(row, values);
                }
            }
            return;
        };
        if index.first_rows[slot] >= self.cutoff
            || !self.admits(&index.least[slot * width..][..width])
        {
            return;
        }
        if matches!(self.wanted, Wanted::First(_)) {
            halves.sort_by_key(|half| index.first_row(half));
        }
        halves.into_iter().for_each(|half| self.visit(half));
    }

    fn take(&mut self, row: u32, values: &[i64]) {
        for ((lowest, _), &value) in self.slack.iter_mut().zip(values) {
            *lowest = value.max(*lowest);
        }
        match self.wanted {
            Wanted::All => self.found.push(row),
            Wanted::Any => {
                self.found.push(row);
                self.cutoff = 0;
            }
            Wanted::First(count) => {
                self.best.push(row);
                if self.best.len() > count {
                    self.best.pop();
                }
                if self.best.len() == count {
                    self.cutoff = self.best.peek().copied().unwrap_or(0);
                }
            }
        }
    }
}
