//! A changing set of rows in which the k-th value can be found, for moving medians and quantiles.

/// Up to this many values, moving them about in a sorted list is quicker than a tree.
const FEW: usize = 1_024;

/// Some of the rows of a column of floats. Each change and each search takes O(log n).
pub struct OrderStatistics<'a> {
    column: &'a [f64],
    count: usize,
    /// The values in order. In a tree these are all the column's, and otherwise only the set's.
    sorted: Vec<f64>,
    tree: Option<RankCounts>,
}

/// A Fenwick tree that counts the set's rows by their rank in the column.
struct RankCounts {
    ranks: Vec<u32>,
    nodes: Vec<u32>,
}

impl RankCounts {
    fn change(&mut self, row: usize, by: i32) {
        let mut node = self.ranks[row] as usize + 1;
        while let Some(count) = self.nodes.get_mut(node) {
            *count = count.wrapping_add_signed(by);
            node += node & node.wrapping_neg();
        }
    }

    /// The rank of the row that has `before` others of the set before it.
    fn find(&self, mut before: u32) -> usize {
        let mut node = 0;
        for level in (0..=self.nodes.len().ilog2()).rev() {
            let next = node + (1 << level);
            if let Some(&count) = self.nodes.get(next).filter(|&&count| count <= before) {
                before -= count;
                node = next;
            }
        }
        node
    }
}

impl<'a> OrderStatistics<'a> {
    /// Starts an empty set, which will have at most about `most` rows at once.
    pub fn new(column: &'a [f64], most: usize) -> Self {
        let mut set = Self { column, count: 0, sorted: Vec::new(), tree: None };
        if most > FEW {
            let mut order: Vec<(f64, u32)> = column.iter().copied().zip(0..).collect();
            order.sort_unstable_by(|one, other| one.0.total_cmp(&other.0));
            let mut ranks = vec![0; order.len()];
            (0..).zip(&order).for_each(|(rank, &(_, row))| ranks[row as usize] = rank);
            set.tree = Some(RankCounts { ranks, nodes: vec![0; order.len() + 1] });
            set.sorted = order.into_iter().map(|(value, _)| value).collect();
        }
        set
    }

    #[inline]
    fn position(&self, row: usize) -> usize {
        self.sorted.partition_point(|other| other.total_cmp(&self.column[row]).is_lt())
    }

    #[inline]
    pub fn insert(&mut self, row: usize) {
        self.count += 1;
        match &mut self.tree {
            Some(tree) => tree.change(row, 1),
            None => self.sorted.insert(self.position(row), self.column[row]),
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
        self.sorted[self.tree.as_ref().map_or(before, |tree| tree.find(before as u32))]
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
                set.insert(row);
                row.checked_sub(37).into_iter().for_each(|left| set.remove(left));
                let mut expected = column[row.saturating_sub(36)..=row].to_vec();
                expected.sort_by(f64::total_cmp);
                assert_eq!((0..set.count()).map(|k| set.nth(k)).collect::<Vec<_>>(), expected);
            }
        }
    }
}
