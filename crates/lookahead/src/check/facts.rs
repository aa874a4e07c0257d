//! What is true of every row of a relation, and what follows from it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::terms::{Edge, Nulls, Point, Term, Terms, ZERO};

/// Facts that contradict each other lower a bound for ever. They hold of no row, so any bound will do.
const MAX_VISITS: usize = 32;

/// Some time is no later than `point`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bound {
    pub point: Point,
    /// Whether there is no such time if `point` is null. If not, a null bounds nothing.
    pub is_sure: bool,
}

#[derive(Clone, Default)]
pub struct Facts {
    edges: BTreeMap<Term, Vec<Edge>>,
    /// The terms that are never null.
    present: BTreeSet<Term>,
    pub equal: Vec<[Term; 2]>,
}

impl Facts {
    pub fn extend(&mut self, other: Self) {
        other
            .edges
            .into_iter()
            .for_each(|(low, edges)| self.edges.entry(low).or_default().extend(edges));
        self.present.extend(other.present);
        self.equal.extend(other.equal);
    }

    /// `low <= high`, or both are null.
    fn order(&mut self, terms: &Terms, low: Point, high: Point) {
        self.edges.entry(low.term).or_default().push(terms.edge(low, high, Nulls::Together));
    }

    pub fn at_most(&mut self, terms: &Terms, low: Point, high: Point) {
        self.order(terms, low, high);
        [low, high].into_iter().for_each(|point| self.not_null(terms, point.term));
    }

    /// `a = b`, or both are null.
    pub fn same(&mut self, terms: &Terms, a: Point, b: Point) {
        self.order(terms, a, b);
        self.order(terms, b, a);
        self.equal.push([a.term, b.term]);
    }

    pub fn not_null(&mut self, terms: &Terms, term: Term) {
        self.present.extend(std::iter::successors(Some(term), |&term| terms.null_with(term)));
    }

    pub fn is_present(&self, terms: &Terms, term: Term) -> bool {
        let mut chain = std::iter::successors(Some(term), |&term| terms.null_with(term));
        chain.any(|term| term == ZERO || self.present.contains(&term))
    }

    /// The tightest bound on each term that follows from these.
    pub fn above(&self, terms: &Terms, bounds: &[Bound]) -> Vec<Bound> {
        let mut best = BTreeMap::<(Term, bool), (i128, usize)>::new();
        let mut queue: VecDeque<Bound> = bounds.iter().copied().collect();
        while let Some(Bound { point: Point { term, offset }, is_sure }) = queue.pop_front() {
            let is_sure = is_sure || self.is_present(terms, term);
            let (least, visits) = best.entry((term, is_sure)).or_insert((i128::MAX, 0));
            if offset >= *least || *visits == MAX_VISITS {
                continue;
            }
            *least = offset;
            *visits = *visits + 1;
            for Edge { high, nulls } in
                terms.laws(term).iter().chain(self.edges.get(&term).into_iter().flatten())
            {
                // If this term can be null when the next is not, a null here must mean no time at all.
                if is_sure || matches!(nulls, Nulls::Together | Nulls::High) {
                    let is_sure = is_sure && matches!(nulls, Nulls::Together | Nulls::Low);
                    queue.push_back(Bound { point: high.plus(offset), is_sure });
                }
            }
        }
        best.into_iter()
            .map(|((term, is_sure), (offset, _))| Bound { point: Point { term, offset }, is_sure })
            .collect()
    }

    /// Whether a time with these bounds is no later than `goal`, wherever that is not null.
    pub fn reaches(&self, terms: &Terms, bounds: &[Bound], goal: Point) -> bool {
        self.above(terms, bounds)
            .iter()
            .any(|own| own.point.term == goal.term && own.point.offset <= goal.offset)
    }
}
