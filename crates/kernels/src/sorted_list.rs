//! A growing list in which the k-th value can be found, for running medians and quantiles.

use crate::fenwick::Fenwick;

/// The length of a run when it is made. It is split once it has doubled.
const RUN: usize = 512;

/// A list that is read only this often, as a group's median is, is never sorted.
const SELECTIONS: u8 = 2;

/// Values that come in any order. Adding one and then finding any rank takes O(log n).
#[derive(Debug)]
pub struct SortedList<T> {
    /// The values that have come since the list was last sorted.
    unsorted: Vec<T>,
    /// The other values, in order. No run is empty.
    runs: Vec<Vec<T>>,
    run_lengths: Fenwick,
    count: usize,
    selections: u8,
}

impl<T> Default for SortedList<T> {
    fn default() -> Self {
        let run_lengths = Fenwick::default();
        Self { unsorted: Vec::new(), runs: Vec::new(), run_lengths, count: 0, selections: 0 }
    }
}

impl<T: Ord> SortedList<T> {
    pub fn extend(&mut self, values: impl Iterator<Item = T>) {
        self.count -= self.unsorted.len();
        self.unsorted.extend(values);
        self.count += self.unsorted.len();
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// All the values, in no particular order.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.runs.iter().flatten().chain(&self.unsorted)
    }

    /// The most memory that the list can have, apart from any that its values point to.
    pub fn bytes(&self) -> usize {
        (self.unsorted.capacity() + self.runs.len() * 2 * RUN).min(4 * self.count) * size_of::<T>()
    }

    /// The value that has `before` others before it.
    pub fn nth(&mut self, before: usize) -> &T {
        if self.selections < SELECTIONS {
            self.selections += 1;
            return self.unsorted.select_nth_unstable(before).1;
        }
        if self.unsorted.len() > self.count / 2 {
            self.sort_all();
        }
        while let Some(value) = self.unsorted.pop() {
            self.insert(value);
        }
        let (run, index) = self.run_lengths.find(before as u32);
        &self.runs[run][index]
    }

    fn sort_all(&mut self) {
        let mut all = std::mem::take(&mut self.unsorted);
        all.extend(self.runs.drain(..).flatten());
        all.sort_unstable();
        let mut all = all.into_iter();
        while all.len() > 0 {
            self.runs.push(all.by_ref().take(RUN).collect());
        }
        self.count_runs();
    }

    fn insert(&mut self, value: T) {
        let index = self.runs[1..].partition_point(|run| run[0] <= value);
        let run = &mut self.runs[index];
        run.insert(run.partition_point(|other| *other <= value), value);
        if run.len() < 2 * RUN {
            return self.run_lengths.add(index, 1);
        }
        let upper = run.split_off(RUN);
        self.runs.insert(index + 1, upper);
        self.count_runs();
    }

    fn count_runs(&mut self) {
        self.run_lengths = Fenwick::zeros(self.runs.len());
        for (index, run) in self.runs.iter().enumerate() {
            self.run_lengths.add(index, run.len() as i32);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_sorting_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut list = SortedList::default();
        let mut model = Vec::new();
        for step in 0..3_000 {
            let count = if step % 1_000 == 20 { 3_000 } else { random.usize(1..4) };
            let values: Vec<i32> = (0..count).map(|_| random.i32(-500..step)).collect();
            list.extend(values.iter().copied());
            values.iter().for_each(|&value| {
                model.insert(model.partition_point(|&other| other < value), value)
            });
            for before in [0, random.usize(..model.len()), model.len() - 1] {
                assert_eq!(*list.nth(before), model[before]);
            }
        }
        assert_eq!((list.count(), list.values().count()), (model.len(), model.len()));
    }
}
