//! The operators whose meaning in DuckDB differs from DataFusion's.

use arrow::datatypes::{DataType, Field};
use datafusion_common::{Column, DFSchema, Result, ScalarValue, TableReference};
use datafusion_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr, RawFieldAccessExpr};
use datafusion_expr::{Expr, ExprSchemable, GetFieldAccess, cast, lit};
use sqlparser::ast::BinaryOperator;
use thence_error::{ErrorCode, query_error};
use thence_files::input::fold_name;
use thence_functions::types::{TIMESTAMP, is_length, is_text, item_of};
use thence_functions::{BUILT_IN, INTERVAL_OVER, INTERVAL_TIMES, TEXT_SLICE, TIMES, external};

use crate::logical::{as_decimal, unify};

#[derive(Debug)]
pub(super) struct Operators;

/// Plans a call of a built-in scalar function.
fn call<T>(name: &str, operands: impl Into<Vec<Expr>>) -> Result<PlannerResult<T>> {
    Ok(PlannerResult::Planned(BUILT_IN.scalar[name].call(operands.into())))
}

/// The function that multiplies an interval by a `factor`.
fn times(factor: &DataType) -> &'static str {
    if factor.is_floating() || factor.is_decimal() { INTERVAL_TIMES } else { TIMES }
}

impl ExprPlanner for Operators {
    fn plan_binary_op(
        &self,
        raw: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        use BinaryOperator as Op;
        if matches!(raw.op, Op::And | Op::Or) {
            return Ok(PlannerResult::Original(raw));
        }
        let RawBinaryExpr { op, mut left, mut right } = raw;
        let types =
            [&left, &right].map(|operand| operand.get_type(schema).unwrap_or(DataType::Null));
        let both = |test: fn(&DataType) -> bool| {
            types.iter().all(|data_type| test(data_type) || data_type.is_null())
        };
        match op {
            Op::DuckIntegerDivide if both(DataType::is_integer) => {
                // DataFusion would divide these as decimals.
                let is_mixed = types.contains(&DataType::UInt64)
                    && types.iter().any(DataType::is_signed_integer);
                let [left, right] = [left, right]
                    .map(|operand| if is_mixed { cast(operand, DataType::Int64) } else { operand });
                return Ok(PlannerResult::Planned(left / right));
            }
            Op::Divide | Op::DuckIntegerDivide if both(DataType::is_numeric) => {
                return call("/", [left, right]);
            }
            Op::Multiply if is_length(&types[0]) => return call(times(&types[1]), [left, right]),
            Op::Multiply if is_length(&types[1]) => return call(times(&types[0]), [right, left]),
            Op::Divide if is_length(&types[0]) && types[1].is_numeric() => {
                return call(INTERVAL_OVER, [left, right]);
            }
            Op::Arrow | Op::HashArrow => return call("json_extract", [left, right]),
            Op::LongArrow => return call("json_extract_string", [left, right]),
            Op::PGStartsWith => return call("starts_with", [left, right]),
            Op::BitwiseXor => return call("power", [left, right]),
            Op::AtArrow if both(|list| item_of(list).is_some()) => {
                return call("array_has_all", [left, right]);
            }
            Op::ArrowAt if both(|list| item_of(list).is_some()) => {
                return call("array_has_all", [right, left]);
            }
            Op::Plus | Op::Minus | Op::Multiply | Op::Divide | Op::Modulo
                if types.iter().any(is_text) =>
            {
                let error = query_error(format!("cannot apply {op} to text"));
                return Err(external(
                    error.help("cast it to a number, which names any value that is not one"),
                ));
            }
            Op::BitwiseAnd | Op::BitwiseOr | Op::PGBitwiseShiftLeft | Op::PGBitwiseShiftRight
                if !both(DataType::is_integer) =>
            {
                return Err(external(
                    query_error(format!("{op} takes whole numbers"))
                        .coded(ErrorCode::UndefinedFunction),
                ));
            }
            Op::Plus
                if types.iter().all(|operand| {
                    matches!(operand, DataType::Time32(_) | DataType::Time64(_))
                }) =>
            {
                return Err(external(
                    query_error("two times of day cannot be added").help("add an INTERVAL"),
                ));
            }
            Op::StringConcat
                if both(|list| item_of(list).is_some()) && !both(DataType::is_null) =>
            {
                let are_present = left.clone().is_not_null().and(right.clone().is_not_null());
                let joined = BUILT_IN.scalar["array_concat"].call(vec![left, right]);
                return Ok(PlannerResult::Planned(
                    datafusion_expr::when(are_present, joined).end()?,
                ));
            }
            Op::StringConcat => {}
            _ => _ = unify(vec![&mut left, &mut right], schema),
        }
        let types =
            [&left, &right].map(|operand| operand.get_type(schema).unwrap_or(DataType::Null));
        // `0.1 + 0.2` is 0.3, as it is in DuckDB, while the digits are too few to overflow.
        let is_short = |operand: &Expr| {
            let decimal = as_decimal(operand).and_then(|decimal| decimal.as_literal().cloned());
            matches!(decimal, Some(ScalarValue::Decimal128(_, ..=15, ..=9)))
        };
        let are_literals = is_short(&left) && is_short(&right);
        let [left, right] =
            [(left, 0), (right, 1)].map(|(operand, side)| match (&types[side], &types[1 - side]) {
                (operand_type, other) if op == Op::StringConcat => {
                    match operand_type.is_primitive() && !other.is_nested() {
                        true => cast(operand, DataType::Utf8),
                        false => operand,
                    }
                }
                // DataFusion would drop the hours of `date + INTERVAL '9 hours'`.
                (DataType::Date32, DataType::Interval(_) | DataType::Duration(_)) => {
                    cast(operand, TIMESTAMP)
                }
                (DataType::Date32, DataType::Time64(_)) => cast(operand, TIMESTAMP),
                (DataType::Time64(unit), DataType::Date32) => {
                    cast(cast(operand, DataType::Int64), DataType::Duration(*unit))
                }
                // Elapsed time is added as it is, where an interval's days would go by the calendar.
                (DataType::Timestamp(unit, zone), DataType::Duration(finer)) if unit < finer => {
                    cast(operand, DataType::Timestamp(*finer, zone.clone()))
                }
                (DataType::Duration(unit), DataType::Timestamp(finer, _)) if unit < finer => {
                    cast(operand, DataType::Duration(*finer))
                }
                _ if are_literals => as_decimal(&operand).unwrap_or(operand),
                _ => operand,
            });
        Ok(PlannerResult::Original(RawBinaryExpr { op, left, right }))
    }

    fn plan_field_access(
        &self,
        raw: RawFieldAccessExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawFieldAccessExpr>> {
        let RawFieldAccessExpr { expr, field_access } = raw;
        match field_access {
            GetFieldAccess::NamedStructField { name } => call("get_field", [expr, lit(name)]),
            GetFieldAccess::ListIndex { key }
                if matches!(expr.get_type(schema)?, DataType::Map(..)) =>
            {
                call(
                    "array_element",
                    [BUILT_IN.scalar["map_extract"].call(vec![expr, *key]), lit(1i64)],
                )
            }
            GetFieldAccess::ListIndex { key } if is_text(&expr.get_type(schema)?) => {
                call(TEXT_SLICE, [expr, (*key).clone(), *key])
            }
            GetFieldAccess::ListRange { start, stop, stride }
                if is_text(&expr.get_type(schema)?) && *stride == lit(1i64) =>
            {
                call(TEXT_SLICE, [expr, *start, *stop])
            }
            GetFieldAccess::ListIndex { key } => call("array_element", [expr, *key]),
            GetFieldAccess::ListRange { start, stop, stride } => {
                call("array_slice", [expr, *start, *stop, *stride])
            }
        }
    }

    fn plan_extract(&self, arguments: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        call("date_part", arguments)
    }

    fn plan_substring(&self, arguments: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        call("substr", arguments)
    }

    /// Plans access to the fields of a struct, matching their names without regard to case.
    fn plan_compound_identifier(
        &self,
        field: &Field,
        table: Option<&TableReference>,
        names: &[String],
    ) -> Result<PlannerResult<Vec<Expr>>> {
        let mut expr = Expr::Column(Column::new(table.cloned(), field.name()));
        let mut data_type = field.data_type();
        for name in names {
            let member = match data_type {
                DataType::Struct(fields) => {
                    fields.iter().find(|child| fold_name(child.name()) == fold_name(name))
                }
                _ => None,
            };
            expr = BUILT_IN.scalar["get_field"]
                .call(vec![expr, lit(member.map_or(name, |member| member.name()))]);
            data_type = member.map_or(data_type, |member| member.data_type());
        }
        Ok(PlannerResult::Planned(expr))
    }
}
