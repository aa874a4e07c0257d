//! A Fenwick tree: counts at numbered places, with their running totals in O(log n).

#[derive(Debug, Default)]
pub struct Fenwick {
    /// Node `n` has the total of the places below `n` that its lowest set bit spans.
    nodes: Vec<u32>,
}

impl Fenwick {
    pub fn zeros(places: usize) -> Self {
        Self { nodes: vec![0; places + 1] }
    }

    pub fn add(&mut self, place: usize, by: i32) {
        let mut node = place + 1;
        while let Some(count) = self.nodes.get_mut(node) {
            *count = count.wrapping_add_signed(by);
            node += node & node.wrapping_neg();
        }
    }

    /// Finds the item that has `before` others before it. Returns its place, and how many of those
    /// others are at that place.
    pub fn find(&self, mut before: u32) -> (usize, usize) {
        let mut node = 0;
        for level in (0..=self.nodes.len().ilog2()).rev() {
            let next = node + (1 << level);
            if let Some(&count) = self.nodes.get(next).filter(|&&count| count <= before) {
                before -= count;
                node = next;
            }
        }
        (node, before as usize)
    }
}
