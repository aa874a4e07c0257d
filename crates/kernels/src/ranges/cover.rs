//! A compact list of pairs of rows, over which aggregates take time only for each row.

use std::ops::Range;

use arrow::array::ArrowNativeTypeOp;

/// The rank of a row that does not count, and the least rank among no rows.
pub const NO_RANK: u128 = u128::MAX;

/// Rows of one side, each paired with a span of a list of the other side's rows.
#[derive(Default)]
pub(super) struct Spans {
    pub owners: Vec<u32>,
    /// For each owner, its span of `members`. The start is never after the end.
    pub spans: Vec<Range<u32>>,
    pub members: Vec<u32>,
}

/// Some of the pairs of rows that are in range, in two forms. No pair is in it twice.
#[derive(Default)]
pub struct Cover {
    /// Left rows, each with its *frame*: a span of right rows.
    pub(super) frames: Spans,
    /// Right rows, each with its *lifetime*: the span of left rows that see it.
    pub(super) lifetimes: Spans,
}

fn indices(span: &Range<u32>) -> Range<usize> {
    span.start as usize..span.end as usize
}

impl Spans {
    fn each(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.owners.iter().zip(&self.spans).map(|(&owner, span)| (owner as usize, indices(span)))
    }

    /// Whether visiting every pair is quicker than building a tree.
    fn are_short(&self) -> bool {
        let pairs: usize = self.spans.iter().map(ExactSizeIterator::len).sum();
        pairs <= 2 * self.members.len() + 4 * self.owners.len()
    }

    pub fn clear(&mut self) {
        self.owners.clear();
        self.spans.clear();
        self.members.clear();
    }
}

/// Calls `visit` on the nodes of a segment tree of `leaves` leaves that together make up `span`.
#[inline]
fn each_node(leaves: usize, span: Range<usize>, mut visit: impl FnMut(usize)) {
    let mut low = span.start + leaves;
    let mut high = span.end + leaves;
    while low < high {
        // Visiting a node twice does no harm to a minimum, and saves two branches.
        visit(low);
        visit(high - 1);
        low = low.div_ceil(2);
        high /= 2;
    }
}

impl Cover {
    pub(super) fn rows(&self) -> usize {
        let rows = |spans: &Spans| spans.owners.len() + spans.members.len();
        rows(&self.frames) + rows(&self.lifetimes)
    }

    /// Replaces each row by its entry in `lefts` or in `rights`.
    pub(super) fn rename(&mut self, lefts: &[u32], rights: &[u32]) {
        let Self { frames, lifetimes } = self;
        for row in frames.owners.iter_mut().chain(&mut lifetimes.members) {
            *row = lefts[*row as usize];
        }
        for row in frames.members.iter_mut().chain(&mut lifetimes.owners) {
            *row = rights[*row as usize];
        }
    }

    /// Adds to each left row's sum the weights of its right rows. The sums wrap round, so each is
    /// exact if it fits, whatever the running totals come to.
    pub fn add<W: ArrowNativeTypeOp>(&self, weight: impl Fn(usize) -> W, sums: &mut [W]) {
        let Self { frames, lifetimes } = self;
        let mut total = W::ZERO;
        let mut totals = Vec::with_capacity(frames.members.len().max(lifetimes.members.len()) + 1);
        totals.push(total);
        totals.extend(frames.members.iter().map(|&right| {
            total = total.add_wrapping(weight(right as usize));
            total
        }));
        for (left, frame) in frames.each() {
            sums[left] =
                sums[left].add_wrapping(totals[frame.end].sub_wrapping(totals[frame.start]));
        }

        let mut changes = totals;
        changes.clear();
        changes.resize(lifetimes.members.len() + 1, W::ZERO);
        for (right, lifetime) in lifetimes.each() {
            let weight = weight(right);
            changes[lifetime.start] = changes[lifetime.start].add_wrapping(weight);
            changes[lifetime.end] = changes[lifetime.end].sub_wrapping(weight);
        }
        let mut live = W::ZERO;
        for (&left, &change) in lifetimes.members.iter().zip(&changes) {
            live = live.add_wrapping(change);
            sums[left as usize] = sums[left as usize].add_wrapping(live);
        }
    }

    /// Lowers each left row's entry in `least` to the least rank among its right rows.
    pub fn pick(&self, rank: impl Fn(usize) -> u128, least: &mut [u128]) {
        self.pick_in_frames(&rank, least);
        self.pick_in_lifetimes(&rank, least);
    }

    fn pick_in_frames(&self, rank: impl Fn(usize) -> u128, least: &mut [u128]) {
        let frames = &self.frames;
        let ranks = frames.members.iter().map(|&right| rank(right as usize));
        if frames.are_short() {
            let ranks: Vec<u128> = ranks.collect();
            for (left, frame) in frames.each() {
                least[left] = ranks[frame].iter().copied().fold(least[left], u128::min);
            }
            return;
        }
        let leaves = frames.members.len();
        let mut tree = Vec::with_capacity(2 * leaves);
        tree.resize(leaves, NO_RANK);
        tree.extend(ranks);
        (1..leaves).rev().for_each(|node| tree[node] = tree[2 * node].min(tree[2 * node + 1]));
        for (left, frame) in frames.each() {
            let mut found = least[left];
            each_node(leaves, frame, |node| found = found.min(tree[node]));
            least[left] = found;
        }
    }

    fn pick_in_lifetimes(&self, rank: impl Fn(usize) -> u128, least: &mut [u128]) {
        let lifetimes = &self.lifetimes;
        let leaves = lifetimes.members.len();
        let mut tree = vec![NO_RANK; 2 * leaves];
        for (right, lifetime) in lifetimes.each() {
            let rank = rank(right);
            each_node(leaves, lifetime, |node| tree[node] = tree[node].min(rank));
        }
        (2..tree.len()).for_each(|node| tree[node] = tree[node].min(tree[node / 2]));
        for (&left, &found) in lifetimes.members.iter().zip(&tree[leaves..]) {
            least[left as usize] = least[left as usize].min(found);
        }
    }
}
