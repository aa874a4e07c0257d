//! Translates a filter into sets of values, which bounds and indexes can answer.

use arrow::datatypes::DataType;
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::expr::InList;
use datafusion_expr::{BinaryExpr, Cast, Expr, ExprSchemable, Operator};
use thence_functions::{IDENTITY, SORT_FORM, as_tentative};
use thence_index::{Cells, Set, Test, Value};

/// Strips from an expression its aliases, and any casts that change no [`Value`].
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
            if expr.get_type(schema).is_ok_and(|from| keeps(&from, field.data_type())) =>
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

/// Returns the index of the column that `expr` is, once it is [`bare`].
pub fn column(expr: &Expr, schema: &DFSchema) -> Option<usize> {
    schema.maybe_index_of_column(bare(expr, schema).try_as_col()?)
}

/// Returns the range of values that equal a literal: none for a null, and two values for a float's
/// zero. The outer `None` means that it is no literal of `operand`'s type that an index can take.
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
    let (same, domain) = match (equal, operator) {
        (equal_range, IsDistinctFrom | IsNotDistinctFrom) => {
            (equal_range.unwrap_or(Value::Null..Value::End), Value::LEAST..Value::End)
        }
        (Some(equal_range), _) => (equal_range, Value::LEAST..Value::Null),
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
    let outside = inside.complement().intersection(&Set::of([domain]));
    Some(if is_true { [inside, outside] } else { [outside, inside] })
}

/// Builds the test for the rows on which `expr` equals `truth`. A null equals neither.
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
                [left, right].map(|side| test(side, schema, truth)),
            )
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if left.as_literal().is_some() => {
            leaf(right, op.swap().and_then(|swapped| compared(right, swapped, left, schema)))
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            leaf(left, compared(left, *op, right, schema))
        }
        copy if let Some(condition) = as_tentative(copy) => test(condition, schema, truth),
        Expr::Not(inner) => test(inner, schema, !truth),
        Expr::IsNull(operand) => leaf(operand, Some([nulls(), values()])),
        Expr::IsNotNull(operand) => leaf(operand, Some([values(), nulls()])),
        Expr::InList(InList { expr, list, negated }) => {
            let sets = list
                .iter()
                .map(|literal| equals(expr, literal, schema))
                .collect::<Option<Vec<_>>>()
                .map(|ranges| {
                    let inside = Set::of(ranges.iter().flatten().cloned());
                    let outside = if ranges.contains(&None) {
                        Set::default()
                    } else {
                        inside.complement().intersection(&values())
                    };
                    if *negated { [outside, inside] } else { [inside, outside] }
                });
            leaf(expr, sets)
        }
        Expr::Literal(ScalarValue::Boolean(constant), _) => {
            if *constant == Some(truth) {
                Test::TRUE
            } else {
                Test::FALSE
            }
        }
        flag @ Expr::Column(_) => {
            leaf(flag, Some([1, 0].map(|bit| Set::of_points([Value::Whole(bit)]))))
        }
        _ => Test::Opaque,
    }
}
