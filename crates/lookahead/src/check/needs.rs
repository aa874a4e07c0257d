//! *Needs*: bounds on how late the source rows behind a row or a value can be, and how those bounds
//! pass from many rows to one row that sees them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use arrow::datatypes::DataType;
use foldhash::HashMap;

use super::Prover;
use super::facts::{RowFacts, UpperBound};
use super::terms::{Nulls, OffsetTerm, Term, TermTable};

/// An index into [`Prover::steps`].
pub type StepId = usize;

/// A dependency on rows of one source. Each of `bounds` is a time by which all those rows were
/// usable.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Need {
    /// If empty, the dependency may be on any row at all.
    pub bounds: Vec<UpperBound>,
    /// An index into [`Prover::sources`]. `None` if no source is involved, as with randomness or
    /// the clock.
    pub source: Option<usize>,
    /// The step to report if the bounds turn out too late.
    pub culprit: StepId,
    /// Whether that step is a join whose sides no condition has yet related in time.
    pub is_adrift: bool,
}

/// Each need, with the steps that it came through.
#[derive(Clone, Default)]
pub struct Needs(pub BTreeMap<Need, BTreeSet<StepId>>);

impl Needs {
    pub fn of(bounds: Vec<UpperBound>, source: Option<usize>, culprit: StepId) -> Self {
        Self([(Need { bounds, source, culprit, is_adrift: false }, [culprit].into())].into())
    }

    pub fn add(&mut self, other: &Self) {
        other
            .0
            .iter()
            .for_each(|(need, steps)| self.0.entry(need.clone()).or_default().extend(steps));
    }

    pub fn with(mut self, other: &Self) -> Self {
        self.add(other);
        self
    }

    /// Changes each need, and adds to its steps any that `change` returns.
    pub fn map(&self, mut change: impl FnMut(&mut Need) -> Option<StepId>) -> Self {
        let mut changed = Self::default();
        for (need, steps) in &self.0 {
            let mut need = need.clone();
            let step = change(&mut need);
            changed.0.entry(need).or_default().extend(steps.iter().copied().chain(step));
        }
        changed
    }
}

/// An ascending order of rows by one term.
#[derive(Clone, Copy)]
pub struct TermOrder {
    pub term: Term,
    pub nulls_first: bool,
}

/// What one row has in common with all the others that it sees.
#[derive(Clone, Default)]
pub struct SharedTerms {
    /// All the rows have the same value of each of these terms, and of each fresh term in `ranges`.
    pub keys: BTreeSet<Term>,
    pub ranges: Vec<Range<Term>>,
    /// An order in which no row that is seen comes after the row that sees it.
    pub order: Option<TermOrder>,
}

/// The rows that one row sees: what holds in each of them, and what they share with that row.
#[derive(Clone, Copy)]
pub struct SeenRows<'s> {
    pub facts: &'s RowFacts,
    pub shared: &'s SharedTerms,
}

impl SharedTerms {
    /// Whether `term` has the same value in all the rows.
    pub fn fixes(&self, terms: &TermTable, term: Term) -> bool {
        self.fixes_among(terms, term, &mut HashMap::default())
    }

    fn fixes_among(&self, terms: &TermTable, term: Term, known: &mut HashMap<Term, bool>) -> bool {
        if let Some(&is_fixed) = known.get(&term) {
            return is_fixed;
        }
        let is_fixed = self.keys.contains(&term)
            || match terms.arguments(term) {
                None => self.ranges.iter().any(|range| range.contains(&term)),
                Some(arguments) => {
                    arguments.iter().all(|argument| self.fixes_among(terms, argument.term, known))
                }
            };
        known.insert(term, is_fixed);
        is_fixed
    }

    /// Turns bounds that hold in each row seen into bounds that hold in the row that sees them.
    fn lift(&self, terms: &TermTable, facts: &RowFacts, bounds: &[UpperBound]) -> Vec<UpperBound> {
        let lift = |bound: UpperBound| {
            if self.fixes(terms, bound.point.term) {
                return Some(bound);
            }
            let TermOrder { term, nulls_first } = self.order?;
            std::iter::successors(Some(bound.point.term), |&derived| terms.rises_with(derived))
                .find(|&derived| derived == term)?;
            // Nulls that come first are seen by every row, and a null that comes last sees every
            // row.
            let is_sure = nulls_first || facts.is_present(terms, term);
            (bound.is_sure || !nulls_first).then_some(UpperBound { is_sure, ..bound })
        };
        facts.above(terms, bounds).into_iter().filter_map(lift).collect()
    }
}

impl Prover<'_> {
    /// Returns what rows with equal `keys` share: those keys, constants, and the columns of the
    /// enclosing queries.
    pub(super) fn shared(&self, keys: impl IntoIterator<Item = Term>) -> SharedTerms {
        let ranges =
            self.outer.last().map(|outer| super::terms::ZERO..outer.end).into_iter().collect();
        SharedTerms { keys: keys.into_iter().collect(), ranges, order: None }
    }

    /// Returns the needs of a row that sees other rows, each of which has these `needs` and
    /// `facts`.
    pub(super) fn gather(
        &self,
        needs: &Needs,
        SeenRows { facts, shared }: SeenRows<'_>,
        step: StepId,
    ) -> Needs {
        needs.map(|need| {
            if need.bounds.is_empty() {
                return None;
            }
            let bounds = shared.lift(&self.terms, facts, &need.bounds);
            let is_kept =
                bounds.iter().any(|new| need.bounds.iter().any(|old| old.point == new.point));
            if !is_kept && !need.is_adrift {
                need.culprit = step;
            }
            need.bounds = bounds;
            Some(step)
        })
    }

    /// Restates a row's own needs in the terms that `shared` fixes.
    pub(super) fn restated(
        &self,
        needs: &Needs,
        SeenRows { facts, shared }: SeenRows<'_>,
    ) -> Needs {
        needs.map(|need| {
            need.bounds = shared.lift(&self.terms, facts, &need.bounds);
            None
        })
    }

    /// Returns a term for a value that is null, or else is `point` in one of the rows seen.
    pub(super) fn picked(
        &mut self,
        point: OffsetTerm,
        data_type: &DataType,
        SeenRows { facts, shared }: SeenRows<'_>,
    ) -> OffsetTerm {
        let picked = self.terms.fresh(data_type);
        for bound in shared.lift(&self.terms, facts, &[UpperBound { point, is_sure: true }]) {
            self.terms.law(
                picked,
                bound.point,
                if bound.is_sure { Nulls::Low } else { Nulls::Either },
            );
        }
        picked
    }
}
