//! The inequalities that hold in every row of a relation, and the bounds that follow from them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::terms::{Inequality, Nulls, OffsetTerm, Term, TermTable, ZERO};

/// The limit on how often one term's bound is lowered. Contradictory facts would lower it for ever.
/// They hold of no row, so any bound will do.
const MAX_VISITS: usize = 32;

/// An upper bound: the time in question is no later than `point`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UpperBound {
    pub point: OffsetTerm,
    /// Whether a null `point` means that the bounded time does not exist. If false, a null bounds
    /// nothing.
    pub is_sure: bool,
}

/// What conditions have established about every row of a relation.
#[derive(Clone, Default)]
pub struct RowFacts {
    edges: BTreeMap<Term, Vec<Inequality>>,
    /// The terms that are never null.
    present: BTreeSet<Term>,
    pub equal: Vec<[Term; 2]>,
}

impl RowFacts {
    pub fn extend(&mut self, other: Self) {
        other
            .edges
            .into_iter()
            .for_each(|(low, edges)| self.edges.entry(low).or_default().extend(edges));
        self.present.extend(other.present);
        self.equal.extend(other.equal);
    }

    /// Records that `low <= high`, or both are null.
    fn order(&mut self, terms: &TermTable, low: OffsetTerm, high: OffsetTerm) {
        self.edges.entry(low.term).or_default().push(terms.edge(low, high, Nulls::Together));
    }

    /// Records that `low <= high`, and that neither is null.
    pub fn at_most(&mut self, terms: &TermTable, low: OffsetTerm, high: OffsetTerm) {
        self.order(terms, low, high);
        [low, high].into_iter().for_each(|point| self.not_null(terms, point.term));
    }

    /// Records that `a = b`, or both are null.
    pub fn same(&mut self, terms: &TermTable, a: OffsetTerm, b: OffsetTerm) {
        self.order(terms, a, b);
        self.order(terms, b, a);
        self.equal.push([a.term, b.term]);
    }

    pub fn not_null(&mut self, terms: &TermTable, term: Term) {
        self.present.extend(std::iter::successors(Some(term), |&term| terms.null_with(term)));
    }

    pub fn is_present(&self, terms: &TermTable, term: Term) -> bool {
        let mut chain = std::iter::successors(Some(term), |&term| terms.null_with(term));
        chain.any(|term| term == ZERO || self.present.contains(&term))
    }

    /// Returns the tightest bound in each term that follows from `bounds`.
    pub fn above(&self, terms: &TermTable, bounds: &[UpperBound]) -> Vec<UpperBound> {
        let mut best = BTreeMap::<(Term, bool), (i128, usize)>::new();
        let mut queue: VecDeque<UpperBound> = bounds.iter().copied().collect();
        while let Some(UpperBound { point: OffsetTerm { term, offset }, is_sure }) =
            queue.pop_front()
        {
            let is_sure = is_sure || self.is_present(terms, term);
            let (best_offset, visits) = best.entry((term, is_sure)).or_insert((i128::MAX, 0));
            if offset >= *best_offset || *visits == MAX_VISITS {
                continue;
            }
            *best_offset = offset;
            *visits += 1;
            for Inequality { high, nulls } in
                terms.laws(term).iter().chain(self.edges.get(&term).into_iter().flatten())
            {
                // If this term can be null when the next is not, a null here must mean that the
                // bounded time does not exist.
                if is_sure || matches!(nulls, Nulls::Together | Nulls::High) {
                    let is_sure = is_sure && matches!(nulls, Nulls::Together | Nulls::Low);
                    queue.push_back(UpperBound { point: high.plus(offset), is_sure });
                }
            }
        }
        best.into_iter()
            .map(|((term, is_sure), (offset, _))| UpperBound {
                point: OffsetTerm { term, offset },
                is_sure,
            })
            .collect()
    }

    /// Whether a time with these bounds is no later than `goal`, wherever that is not null.
    pub fn reaches(&self, terms: &TermTable, bounds: &[UpperBound], goal: OffsetTerm) -> bool {
        self.above(terms, bounds)
            .iter()
            .any(|bound| bound.point.term == goal.term && bound.point.offset <= goal.offset)
    }
}
