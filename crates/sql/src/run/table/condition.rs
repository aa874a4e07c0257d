//! A filter as sets of values, which bounds and indexes can answer.

use arrow::datatypes::DataType;
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::expr::InList;
use datafusion_expr::{BinaryExpr, Cast, Expr, ExprSchemable, Operator};
use thence_index::{Cells, Set, Test, Value};

use crate::functions::{IDENTITY, SORT_FORM};

/// An expression without any casts that change no [`Value`].
pub fn bare<'e>(expr: &'e Expr, schema: &DFSchema) -> &'e Expr {
    let keeps = |from: &DataType, to: &DataType| {
        let is_wider = from.primitive_width() < to.primitive_width();
        from == to
            || (from.is_string() && to.is_string())
            || (from.is_floating() && to.is_floating() && is_wider)
            || (from.is_integer()
                && to.is_integer()
                && is_wider
                && (to.is_signed_integer() || from.is_unsigned_integer()))
    };
    match expr {
        Expr::Alias(alias) => bare(&alias.expr, schema),
        Expr::Cast(Cast { expr, field })
            if expr.get_type(schema).is_ok_and(|own| keeps(&own, field.data_type())) =>
        {
            bare(expr, schema)
        }
        Expr::ScalarFunction(call) if call.name() == IDENTITY => bare(&call.args[0], schema),
        Expr::ScalarFunction(call)
            if call.name() == SORT_FORM
                && expr.get_type(schema).is_ok_and(|form| form.is_floating()) =>
        {
            bare(&call.args[0], schema)
        }
        other => other,
    }
}

pub fn column(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    schema.maybe_index_of_column(bare(expr, schema).try_as_col()?)
}

/// The values that equal a literal of the same type as `operand`: none for a null, and two for a float's zero.
fn equals(
    operand: &Expr,
    literal: &Expr,
    schema: &DFSchema,
) -> Option<Option<std::ops::Range<Value>>> {
    let literal = literal.as_literal()?;
    let data_type = operand.get_type(schema).ok()?;
    (Cells::takes(&data_type) && literal.data_type() == data_type).then_some(())?;
    let value = Cells::of(&literal.to_array().ok()?).ok()?.get(0);
    Some(match value {
        Value::Null => None,
        Value::Whole(-1 | 0) if data_type.is_floating() => Some(Value::Whole(-1)..Value::Whole(1)),
        _ => Some(value.clone()..value.next()),
    })
}

/// The values for which a comparison is true, and those for which it is false.
fn compared(
    operand: &Expr,
    operator: Operator,
    literal: &Expr,
    schema: &DFSchema,
) -> Option<[Set; 2]> {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    let equal = equals(operand, literal, schema)?;
    let (same, all) = match (equal, operator) {
        (own, IsDistinctFrom | IsNotDistinctFrom) => {
            (own.unwrap_or(Value::Null..Value::End), Value::LEAST..Value::End)
        }
        (Some(own), _) => (own, Value::LEAST..Value::Null),
        (None, _) => return Some(Default::default()),
    };
    let (range, is_true) = match operator {
        Eq | IsNotDistinctFrom | NotEq | IsDistinctFrom => {
            (same, matches!(operator, Eq | IsNotDistinctFrom))
        }
        Lt | GtEq => (Value::LEAST..same.start, operator == Lt),
        LtEq | Gt => (Value::LEAST..same.end, operator == LtEq),
        _ => return None,
    };
    let inside = Set::of([range]);
    let outside = inside.complement().intersection(&Set::of([all]));
    Some(if is_true { [inside, outside] } else { [outside, inside] })
}

/// The rows for which an expression has this truth. A null has neither.
pub fn test(expr: &Expr, schema: &DFSchema, truth: bool) -> Test {
    let nulls = || Set::of_points([Value::Null]);
    let values = || Set::of([Value::LEAST..Value::Null]);
    let leaf = |operand: &Expr, sets: Option<[Set; 2]>| match column(operand, schema).zip(sets) {
        Some((column, [when_true, when_false]))
            if Cells::takes(schema.field(column).data_type()) =>
        {
            let values = if truth { when_true } else { when_false };
            let is_float = schema.field(column).data_type().is_floating();
            Test::In(column, if is_float { values.with_one_nan() } else { values })
        }
        _ => Test::Opaque,
    };
    match bare(expr, schema) {
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
            Test::combine(
                (*op == Operator::And) == truth,
                [left, right].map(|own| test(own, schema, truth)),
            )
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if left.as_literal().is_some() => {
            leaf(right, op.swap().and_then(|own| compared(right, own, left, schema)))
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            leaf(left, compared(left, *op, right, schema))
        }
        Expr::Not(inner) => test(inner, schema, !truth),
        Expr::IsNull(operand) => leaf(operand, Some([nulls(), values()])),
        Expr::IsNotNull(operand) => leaf(operand, Some([values(), nulls()])),
        Expr::InList(InList { expr, list, negated }) => {
            let sets =
                list.iter().map(|own| equals(expr, own, schema)).collect::<Option<Vec<_>>>().map(
                    |all| {
                        let inside = Set::of(all.iter().flatten().cloned());
                        let outside = if all.contains(&None) {
                            Set::default()
                        } else {
                            inside.complement().intersection(&values())
                        };
                        if *negated { [outside, inside] } else { [inside, outside] }
                    },
                );
            leaf(expr, sets)
        }
        Expr::Literal(ScalarValue::Boolean(own), _) => {
            if *own == Some(truth) {
                Test::TRUE
            } else {
                Test::FALSE
            }
        }
        flag @ Expr::Column(_) => {
            leaf(flag, Some([1, 0].map(|own| Set::of_points([Value::Whole(own)]))))
        }
        _ => Test::Opaque,
    }
}
