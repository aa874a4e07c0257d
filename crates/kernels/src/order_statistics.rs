//! A changing set of rows in which the k-th value can be found, for moving medians and quantiles.

use crate::fenwick::Fenwick;

/// Up to this many values, moving them about in a sorted list is quicker than a tree.
const FEW: usize = 1_024;

/// Some of the rows of a column of floats. Each change and each search takes O(log n).
pub struct OrderStatistics<'a> {
    column: &'a [f64],
    count: usize,
    /// The [ordinals](ordinal) in order. In a tree these are all the column's, and otherwise only the
    /// set's.
    sorted: Vec<i64>,
    tree: Option<RankCounts>,
}

/// Turns a float's bits into a number that is in the floats' total order, and back again.
#[inline]
fn ordinal(bits: i64) -> i64 {
    bits ^ ((bits >> 63) as u64 >> 1) as i64
}

/// A number that sorts as the float does in the floats' total order, in which the two zeros differ.
/// Stored indexes hold these numbers.
#[inline]
pub fn ordinal_of_float(value: f64) -> i64 {
    ordinal(value.to_bits() as i64)
}

#[inline]
pub fn float_of_ordinal(number: i64) -> f64 {
    f64::from_bits(ordinal(number) as u64)
}

/// Counts the set's rows by their rank in the column.
struct RankCounts {
    ranks: Vec<u32>,
    counts: Fenwick,
}

impl RankCounts {
    fn change(&mut self, row: usize, by: i32) {
        self.counts.add(self.ranks[row] as usize, by);
    }
}

impl<'a> OrderStatistics<'a> {
    /// Starts an empty set, which will have at most about `most` rows at once.
    pub fn new(column: &'a [f64], most: usize) -> Self {
        let mut set = Self { column, count: 0, sorted: Vec::new(), tree: None };
        if most > FEW {
            let mut order: Vec<(i64, u32)> =
                (0..column.len()).map(|row| (set.ordinal_of(row), row as u32)).collect();
            order.sort_unstable();
            let mut ranks = vec![0; order.len()];
            (0..).zip(&order).for_each(|(rank, &(_, row))| ranks[row as usize] = rank);
            set.tree = Some(RankCounts { ranks, counts: Fenwick::zeros(order.len()) });
            set.sorted = order.into_iter().map(|(value, _)| value).collect();
        }
        set
    }

    #[inline]
    fn ordinal_of(&self, row: usize) -> i64 {
        ordinal_of_float(self.column[row])
    }

    #[inline]
    fn position(&self, row: usize) -> usize {
        let value = self.ordinal_of(row);
        self.sorted.partition_point(|&other| other < value)
    }

    /// Removes the row `old` and inserts `new`, and moves only the values between them.
    #[inline]
    pub fn replace(&mut self, old: usize, new: usize) {
        if let Some(tree) = &mut self.tree {
            tree.change(old, -1);
            return tree.change(new, 1);
        }
        let [from, to] = [self.position(old), self.position(new)];
        let (moved, start, place) =
            if to > from { (from + 1..to, from, to - 1) } else { (to..from, to + 1, to) };
        self.sorted.copy_within(moved, start);
        self.sorted[place] = self.ordinal_of(new);
    }

    #[inline]
    pub fn insert(&mut self, row: usize) {
        self.count += 1;
        match &mut self.tree {
            Some(tree) => tree.change(row, 1),
            None => self.sorted.insert(self.position(row), self.ordinal_of(row)),
        }
    }

    #[inline]
    pub fn remove(&mut self, row: usize) {
        self.count -= 1;
        match &mut self.tree {
            Some(tree) => tree.change(row, -1),
            None => _ = self.sorted.remove(self.position(row)),
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// The value that has `before` others before it.
    #[inline]
    pub fn nth(&self, before: usize) -> f64 {
        let index = self.tree.as_ref().map_or(before, |tree| tree.counts.find(before as u32).0);
        float_of_ordinal(self.sorted[index])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_and_the_tree_find_what_sorting_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let column: Vec<f64> = (0..300).map(|_| random.i32(-40..40).into()).collect();
        for most in [0, usize::MAX] {
            let mut set = OrderStatistics::new(&column, most);
            for row in 0..column.len() {
                match row.checked_sub(37) {
                    Some(left) if row % 3 > 0 => set.replace(left, row),
                    left => {
                        set.insert(row);
                        left.into_iter().for_each(|left| set.remove(left));
                    }
                }
                let mut expected = column[row.saturating_sub(36)..=row].to_vec();
                expected.sort_by(f64::total_cmp);
                assert_eq!((0..set.count()).map(|k| set.nth(k)).collect::<Vec<_>>(), expected);
            }
        }
    }
}
