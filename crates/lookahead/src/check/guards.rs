//! The rules for a value that is read only once it is known.
//!
//! `CASE WHEN landed <= t THEN delay END` is null until the flight has landed, so it needs nothing
//! that was known after `t`. Nor does `exit IS NULL OR t < exit`.

use datafusion_expr::{Case, Expr};
use thence_plan::logical::as_written;

use super::Prover;
use super::facts::{RowFacts, UpperBound};
use super::needs::Needs;
use super::relation::RowScope;
use super::validity::{OpenEnd, earlier_and_later};

impl Prover<'_> {
    /// Returns the needs of testing that `known <= time`, and of reading a value with the needs `read`
    /// only if it is. `None` if `known` itself may depend on something later than it.
    fn guarded(
        &mut self,
        [known, time]: [&Expr; 2],
        read: &Needs,
        row: RowScope<'_>,
    ) -> Option<Needs> {
        let time = as_written(time);
        let mut facts = RowFacts::default();
        let limits = self.usable_by([known, time], row, &mut facts);
        let [known, time] = [known, time].map(|operand| self.value(operand, row).needs);
        let by_time = |bounds: &[UpperBound]| -> Vec<UpperBound> {
            let above = facts.above(&self.terms, bounds).into_iter();
            let limited = above.filter(|bound| limits.contains(&bound.point.term));
            limited.map(|bound| UpperBound { is_sure: false, ..bound }).collect()
        };
        known.0.keys().all(|need| !by_time(&need.bounds).is_empty()).then_some(())?;
        let bounded = known.with(read).map(|need| {
            need.bounds.extend(by_time(&need.bounds));
            None
        });
        Some(bounded.with(&time))
    }

    /// Returns the needs of a `CASE` that has conditions. `needs` are those of its parts, in order.
    pub(super) fn of_branches(
        &mut self,
        case: &Case,
        needs: &[&Needs],
        row: RowScope<'_>,
    ) -> Needs {
        let (branches, otherwise) = needs.as_chunks::<2>();
        let mut all = otherwise.iter().fold(Needs::default(), |all, needs| all.with(needs));
        for ((test, _), [of_test, of_value]) in case.when_then_expr.iter().zip(branches) {
            let times = earlier_and_later(test).filter(|_| !of_value.0.is_empty());
            let guarded = times.and_then(|times| self.guarded(times, of_value, row));
            all.add(&guarded.unwrap_or_else(|| Needs::clone(of_test).with(of_value)));
        }
        all
    }

    /// Returns the needs of `test`, if it asks whether a time is before an end that is known only once
    /// it has come.
    pub(super) fn before_later_end(&mut self, test: &Expr, row: RowScope<'_>) -> Option<Needs> {
        let open = OpenEnd::of(test).filter(|open| open.is_defaulted || open.missing.is_some())?;
        let end = self.value(open.end, row);
        let is_same =
            open.missing.is_none_or(|missing| self.value(missing, row).point == end.point);
        (is_same && !end.needs.0.is_empty()).then_some(())?;
        self.guarded([open.end, open.time], &Needs::default(), row)
    }
}
