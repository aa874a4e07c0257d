//! Row indices, grouped by the id of their key.

use std::ops::Range;

use crate::NO_KEY;

/// The rows of each key, in input order unless they are [sorted](Self::sort_by).
#[derive(Clone)]
pub struct RowsByKey {
    /// Key `k` has the `rows` from `starts[k]` up to `starts[k + 1]`.
    starts: Vec<u32>,
    rows: Vec<u32>,
}

impl RowsByKey {
    /// Groups rows by their `ids`, which are below `keys`. A row with [`NO_KEY`] is left out.
    pub fn new(ids: &[u32], keys: usize) -> Self {
        let mut starts = vec![0u32; keys + 2];
        let keyed = || (0u32..).zip(ids).filter(|(_, id)| **id != NO_KEY);
        keyed().for_each(|(_, &id)| starts[id as usize + 2] += 1);
        (2..starts.len()).for_each(|key| starts[key] += starts[key - 1]);
        // Filling a key's rows moves its cursor on to the next key's start.
        let mut rows = vec![0; starts[keys + 1] as usize];
        for (row, &id) in keyed() {
            let cursor = &mut starts[id as usize + 1];
            rows[*cursor as usize] = row;
            *cursor += 1;
        }
        starts.pop();
        Self { starts, rows }
    }

    pub fn keys(&self) -> usize {
        self.starts.len() - 1
    }

    /// Where a key's rows stand among [all the rows](Self::all).
    pub fn span(&self, key: usize) -> Range<usize> {
        self.starts[key] as usize..self.starts[key + 1] as usize
    }

    pub fn of(&self, key: usize) -> &[u32] {
        &self.rows[self.span(key)]
    }

    pub(crate) fn of_mut(&mut self, key: usize) -> &mut [u32] {
        let span = self.span(key);
        &mut self.rows[span]
    }

    pub fn all(&self) -> &[u32] {
        &self.rows
    }

    /// The number of rows of the most common key.
    pub fn largest(&self) -> usize {
        (0..self.keys()).map(|key| self.span(key).len()).max().unwrap_or(0)
    }

    /// Returns the rows for which `keep` is true, in the same order.
    pub fn filtered(&self, keep: impl Fn(usize) -> bool) -> Self {
        let mut kept = Self { starts: vec![0], rows: Vec::with_capacity(self.rows.len()) };
        for key in 0..self.keys() {
            kept.rows.extend(self.of(key).iter().filter(|&&row| keep(row as usize)));
            kept.starts.push(kept.rows.len() as u32);
        }
        kept
    }

    /// Sorts each key's rows by their `values`.
    pub fn sort_by(&mut self, values: &[i64]) {
        let mut scratch = Vec::new();
        (0..self.keys()).for_each(|key| sort_rows(self.of_mut(key), values, &mut scratch));
    }
}

/// Sorts `rows` by their `values`. Rows with equal values come in no particular order.
pub(crate) fn sort_rows(rows: &mut [u32], values: &[i64], scratch: &mut Vec<(i64, u32)>) {
    if rows.is_sorted_by_key(|&row| values[row as usize]) {
        return;
    }
    scratch.clear();
    scratch.extend(rows.iter().map(|&row| (values[row as usize], row)));
    scratch.sort_unstable_by_key(|&(value, _)| value);
    rows.iter_mut().zip(&*scratch).for_each(|(slot, &(_, row))| *slot = row);
}
