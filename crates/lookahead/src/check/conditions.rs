//! What a condition depends on, and what it says of the rows that pass it.

use arrow::datatypes::DataType;
use datafusion_common::ScalarValue;
use datafusion_expr::expr::InSubquery;
use datafusion_expr::{Between, BinaryExpr, Cast, Expr, Operator};
use thence_functions::IDENTITY;
use thence_functions::types::{INTERVAL, is_calendar};
use thence_plan::logical::folded;

use super::Prover;
use super::facts::RowFacts;
use super::needs::Needs;
use super::relation::{RowScope, needs_of};
use super::terms::{BucketLength, ONE, ONE_DAY, OffsetTerm, TermShape, grain};
use super::times::amount;

/// Returns the two times that `expr` is the difference of, the later first.
fn difference<'e>(expr: &'e Expr, row: RowScope<'_>) -> Option<[&'e Expr; 2]> {
    match expr {
        Expr::Cast(Cast { expr, field }) => {
            let keeps_value = match field.data_type() {
                DataType::Int64 => row.type_of(expr).is_integer(),
                other => *other == INTERVAL,
            };
            difference(expr, row).filter(|_| keeps_value)
        }
        Expr::ScalarFunction(call) if call.name() == IDENTITY => difference(&call.args[0], row),
        Expr::ScalarFunction(call) if call.name() == "date_diff" => {
            let [unit, from, to] = &call.args[..] else { return None };
            let is_days = matches!(folded(unit)?.try_as_str()??, "day" | "days");
            let are_dates = [from, to].iter().all(|time| row.type_of(time) == DataType::Date32);
            (is_days && are_dates).then_some([to, from])
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right }) => {
            let data_type = row.type_of(left);
            (is_calendar(&data_type) && data_type == row.type_of(right)).then_some([left, right])
        }
        _ => None,
    }
}

/// Returns the nanoseconds of a constant that a difference of two times of type `time` is compared
/// with.
fn length(constant: &Expr, time: &DataType) -> Option<i128> {
    let constant = folded(constant)?;
    if constant.data_type().is_integer() {
        return amount(&constant).filter(|_| *time == DataType::Date32).map(|n| n / ONE * ONE_DAY);
    }
    match constant.cast_to(&INTERVAL).ok().filter(|_| !constant.data_type().is_numeric())? {
        ScalarValue::IntervalMonthDayNano(Some(span)) if span.months == 0 => {
            Some(i128::from(span.days) * ONE_DAY + i128::from(span.nanoseconds))
        }
        _ => None,
    }
}

impl Prover<'_> {
    /// Returns a condition's needs, and adds what it says of the rows that pass to `facts`.
    pub(super) fn condition(
        &mut self,
        test: &Expr,
        row: RowScope<'_>,
        facts: &mut RowFacts,
    ) -> Needs {
        if let Some(needs) =
            self.before_next_time(test, row).or_else(|| self.before_later_end(test, row))
        {
            return needs;
        }
        match test {
            Expr::Alias(alias) => self.condition(&alias.expr, row, facts),
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
                self.condition(left, row, facts).with(&self.condition(right, row, facts))
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
                self.compared([left, right], *op, row, facts)
            }
            Expr::Not(inner) => match &**inner {
                Expr::BinaryExpr(BinaryExpr { left, op, right }) if op.negate().is_some() => {
                    self.compared([left, right], op.negate().expect("just seen"), row, facts)
                }
                _ => self.value(inner, row).needs,
            },
            Expr::Between(Between { expr, negated: false, low, high }) => {
                let [low, expr, high] = [low, expr, high].map(|operand| (**operand).clone());
                self.condition(&low.lt_eq(expr.clone()).and(expr.lt_eq(high)), row, facts)
            }
            Expr::IsNotNull(inner) => {
                let value = self.value(inner, row);
                facts.not_null(&self.terms, value.point.term);
                value.needs
            }
            // Here a null counts as false, so only an equal row can make a difference.
            Expr::InSubquery(InSubquery { expr, subquery, negated: false }) => {
                let value = self.value(expr, row);
                value.needs.with(&self.subquery(&subquery.subquery, row, Some(value.point)).needs)
            }
            _ => self.value(test, row).needs,
        }
    }

    pub(super) fn compared(
        &mut self,
        operands: [&Expr; 2],
        op: Operator,
        row: RowScope<'_>,
        facts: &mut RowFacts,
    ) -> Needs {
        let values = self.values(operands, row);
        let strict_gap =
            i128::from(operands.iter().all(|operand| grain(&row.type_of(operand)).is_some()));
        self.relate([values[0].point, values[1].point], op, strict_gap, facts);

        // `a - b > c` says that `a > b + c`.
        let [one, other] = operands;
        for (gap, constant, op) in [(one, other, Some(op)), (other, one, op.swap())] {
            if let Some((times, op)) = difference(gap, row).zip(op)
                && let Some(length) = length(constant, &row.type_of(times[0]))
                && op != Operator::IsNotDistinctFrom
            {
                let [later, earlier] = times.map(|time| self.value(time, row).point);
                self.relate([later, earlier.plus(length)], op, 1, facts);
            }
        }
        needs_of(&values)
    }

    /// Records that `a op b`. `strict_gap` is the least by which one is sure to exceed the other, if
    /// it does.
    fn relate(
        &mut self,
        [a, b]: [OffsetTerm; 2],
        op: Operator,
        strict_gap: i128,
        facts: &mut RowFacts,
    ) {
        match op {
            Operator::Lt => self.at_most([a, b], strict_gap, facts),
            Operator::LtEq => self.at_most([a, b], 0, facts),
            Operator::Gt => self.at_most([b, a], strict_gap, facts),
            Operator::GtEq => self.at_most([b, a], 0, facts),
            Operator::IsNotDistinctFrom => facts.same(&self.terms, a, b),
            Operator::Eq => {
                facts.same(&self.terms, a, b);
                self.at_most([a, b], 0, facts);
                self.at_most([b, a], 0, facts);
            }
            _ => {}
        }
    }

    /// Records that `low + gap <= high`. If `low` starts a bucket, that may bound the bucket's end.
    fn at_most(&mut self, [low, high]: [OffsetTerm; 2], gap: i128, facts: &mut RowFacts) {
        facts.at_most(&self.terms, low.plus(gap), high);
        let width_of = |point: OffsetTerm| match *self.terms.shape(point.term) {
            TermShape::Floor(_, width) if point.offset == 0 => Some(width),
            _ => None,
        };
        let Some(width) = width_of(low) else { return };
        let is_later_bucket = gap > 0 && width_of(high) == Some(width);
        let [end, limit] = match width {
            BucketLength::Fixed(length) if is_later_bucket => [low.plus(length), high],
            BucketLength::Months(months) if is_later_bucket => {
                [self.terms.months(low, months, None), high]
            }
            BucketLength::Months(months) if self.terms.is_month_start(high) => {
                [low, high].map(|start| self.terms.months(start, months, None))
            }
            _ => return,
        };
        facts.at_most(&self.terms, end, limit);
    }
}
