//! The rule for validity ranges, in which a row lasts until the time of the next.
//!
//! `lead(filed) OVER (… ORDER BY filed)` looks ahead. But to ask whether it is after some time t, or
//! is null, is only to ask whether the next row had come by t.

use datafusion_expr::expr::WindowFunction;
use datafusion_expr::{BinaryExpr, Expr, Operator};
use thence_functions::IDENTITY;
use thence_functions::types::is_calendar;
use thence_kernels::calendar::Date;
use thence_plan::logical::folded;

use super::Prover;
use super::facts::{RowFacts, UpperBound};
use super::needs::{Needs, StepId};
use super::relation::RowScope;
use super::terms::{ONE, ONE_DAY, OffsetTerm, grain};
use super::times::amount;

/// A `lead` of the time that its window is ordered by.
#[derive(Clone)]
pub struct NextTime {
    /// The needs of a row's place in the window, and the facts that hold in each row there.
    pub needs: Needs,
    pub facts: RowFacts,
    pub time: OffsetTerm,
    /// Whether a last row has a time at the end of the calendar, in place of a null.
    pub is_closed: bool,
    pub step: StepId,
}

/// Whether `expr` is a time in the year 9999 or later, which stands for "for ever".
fn is_for_ever(expr: &Expr) -> bool {
    let first = i128::from(Date { year: 9999, month: 1, day: 1 }.days()) * ONE_DAY;
    let time = folded(expr).filter(|time| is_calendar(&time.data_type()));
    time.as_ref().and_then(amount).is_some_and(|time| time >= first)
}

/// If `call` takes its argument from the very next row, returns whether it [is
/// closed](NextTime::is_closed).
pub fn takes_next(call: &WindowFunction) -> Option<bool> {
    let is_one = |rows: &Expr| folded(rows).as_ref().and_then(amount) == Some(ONE);
    match &call.params.args[..] {
        _ if call.fun.name() != "lead" || call.params.filter.is_some() => None,
        [_] => Some(false),
        [_, rows] => is_one(rows).then_some(false),
        [_, rows, default] => (is_one(rows) && is_for_ever(default)).then_some(true),
        _ => None,
    }
}

/// Returns the two sides of `time < end` or `time <= end`, however it is written.
pub fn earlier_and_later(test: &Expr) -> Option<[&Expr; 2]> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = test else { return None };
    match op {
        Operator::Lt | Operator::LtEq => Some([left, right]),
        Operator::Gt | Operator::GtEq => Some([right, left]),
        _ => None,
    }
}

/// Returns `x` of `coalesce(x, for ever)`.
fn or_for_ever(expr: &Expr) -> Option<&Expr> {
    match expr {
        Expr::ScalarFunction(call) if call.name() == IDENTITY => or_for_ever(&call.args[0]),
        Expr::ScalarFunction(call) if call.name() == "coalesce" => match &call.args[..] {
            [end, default] if is_for_ever(default) => Some(end),
            _ => None,
        },
        _ => None,
    }
}

/// A test that `time` is before `end`, which may also let a null `end` pass.
pub struct OpenEnd<'e> {
    comparison: &'e Expr,
    pub time: &'e Expr,
    pub end: &'e Expr,
    /// Whether the end is written as `coalesce(end, for ever)`.
    pub is_defaulted: bool,
    /// `x`, if the test has `OR x IS NULL`.
    pub missing: Option<&'e Expr>,
}

impl<'e> OpenEnd<'e> {
    pub fn of(test: &'e Expr) -> Option<Self> {
        let (comparison, missing) = match test {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
                match (&**left, &**right) {
                    (Expr::IsNull(end), other) | (other, Expr::IsNull(end)) => {
                        (other, Some(&**end))
                    }
                    _ => return None,
                }
            }
            _ => (test, None),
        };
        let [time, end] = earlier_and_later(comparison)?;
        let defaulted = or_for_ever(end);
        Some(Self {
            comparison,
            time,
            end: defaulted.unwrap_or(end),
            is_defaulted: defaulted.is_some(),
            missing,
        })
    }
}

impl Prover<'_> {
    /// Returns the needs of `test`, if it asks whether a time is before a next row's or there is no
    /// such row.
    pub(super) fn before_next_time(&mut self, test: &Expr, row: RowScope<'_>) -> Option<Needs> {
        if self.next_times.is_empty() {
            return None;
        }
        let OpenEnd { comparison, time, end: written_end, is_defaulted, missing } =
            OpenEnd::of(test)?;
        let end = self.value(written_end, row).point;
        let next = self.next_times.get(&end.term)?.clone();
        let allows_none = match missing {
            Some(missing) => self.value(missing, row).point.term == end.term,
            None => is_defaulted || next.is_closed,
        };
        if !allows_none {
            return None;
        }
        // The rows that decide it are those whose own time, moved as `end` is, is at most `time`.
        // If an equal time passes, they are only those before it.
        let gap = match comparison {
            Expr::BinaryExpr(BinaryExpr { op: Operator::LtEq | Operator::GtEq, .. }) => {
                grain(&row.type_of(time)).min(grain(&row.type_of(written_end))).unwrap_or(0)
            }
            _ => 0,
        };
        let time = self.value(time, row);
        let latest = time.point.plus(-gap - end.offset - next.time.offset);
        let mut facts = next.facts;
        facts.not_null(&self.terms, next.time.term);
        let others = next.needs.map(|need| {
            let bounds = facts.above(&self.terms, &need.bounds).into_iter();
            let of_time = bounds.filter(|bound| bound.point.term == next.time.term);
            let moved = |bound: UpperBound| UpperBound {
                point: latest.plus(bound.point.offset),
                is_sure: false,
            };
            need.bounds = of_time.map(moved).collect();
            need.culprit = next.step;
            None
        });
        Some(time.needs.with(&others).with(&next.needs))
    }
}
