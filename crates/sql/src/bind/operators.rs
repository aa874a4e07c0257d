//! The operators whose meaning in DuckDB differs from DataFusion's.

use arrow::datatypes::{DataType, Field};
use datafusion_common::{Column, DFSchema, Result, ScalarValue, TableReference};
use datafusion_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion_expr::{Expr, ExprSchemable, cast, lit};
use datafusion_functions::core::expr_ext::FieldAccessor;
use sqlparser::ast::BinaryOperator;
use thence_files::input::fold_name;
use thence_kernels::Number;

use crate::error::{external, wrong};
use crate::functions::{BUILT_IN, TIMES};
use crate::types::{TIMESTAMP, is_calendar, is_text};

#[derive(Debug)]
pub(super) struct Operators;

/// A literal such as `1.10` as the decimal that it spells.
fn as_decimal(expr: &Expr) -> Option<Expr> {
    let Expr::Literal(ScalarValue::Float64(Some(float)), _) = expr else { return None };
    let number = Number::from_float(*float).filter(|number| number.decimals() <= 9)?;
    let digits = number.scaled(number.decimals()).filter(|digits| digits.abs() < 1 << 50)?;
    let precision = digits.unsigned_abs().max(1).ilog10().max(number.decimals()) + 1;
    Some(lit(ScalarValue::Decimal128(Some(digits), precision as u8, number.decimals() as i8)))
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
        let RawBinaryExpr { op, left, right } = raw;
        let types =
            [&left, &right].map(|operand| operand.get_type(schema).unwrap_or(DataType::Null));
        let both = |test: fn(&DataType) -> bool| types.iter().all(|own| test(own) || own.is_null());
        let call = |name: &str, operands: [Expr; 2]| {
            Ok(PlannerResult::Planned(BUILT_IN.scalar[name].call(operands.into())))
        };
        match op {
            Op::DuckIntegerDivide if both(DataType::is_integer) => {
                return Ok(PlannerResult::Planned(left / right));
            }
            Op::Divide | Op::DuckIntegerDivide if both(DataType::is_numeric) => {
                return call("/", [left, right]);
            }
            Op::Multiply if matches!(types[0], DataType::Interval(_)) => {
                return call(TIMES, [left, right]);
            }
            Op::Multiply if matches!(types[1], DataType::Interval(_)) => {
                return call(TIMES, [right, left]);
            }
            Op::BitwiseXor => {
                return call(
                    "power",
                    [left, right].map(|operand| cast(operand, DataType::Float64)),
                );
            }
            Op::Plus | Op::Minus | Op::Multiply | Op::Divide | Op::Modulo
                if types.iter().any(is_text) =>
            {
                let error = wrong(format!("cannot apply {op} to text"));
                return Err(external(
                    error.help("cast it to a number, which names any value that is not one"),
                ));
            }
            _ => {}
        }
        let are_literals = as_decimal(&left).is_some() && as_decimal(&right).is_some();
        let [left, right] =
            [(left, 0), (right, 1)].map(|(operand, side)| match (&types[side], &types[1 - side]) {
                (own, other) if op == Op::StringConcat => {
                    match own.is_primitive() && !other.is_nested() {
                        true => cast(operand, DataType::Utf8),
                        false => operand,
                    }
                }
                // DataFusion would drop the hours of `date + INTERVAL '9 hours'`.
                (DataType::Date32, DataType::Interval(_) | DataType::Duration(_)) => {
                    cast(operand, TIMESTAMP)
                }
                (DataType::Date32, other @ DataType::Timestamp(..)) => cast(operand, other.clone()),
                (DataType::Float64, other) if other.is_decimal() || are_literals => {
                    as_decimal(&operand).unwrap_or(operand)
                }
                (own, other) if is_text(own) && is_calendar(other) => cast(operand, other.clone()),
                _ => operand,
            });
        Ok(PlannerResult::Original(RawBinaryExpr { op, left, right }))
    }

    /// The fields of a struct, in any case.
    fn plan_compound_identifier(
        &self,
        field: &Field,
        table: Option<&TableReference>,
        names: &[String],
    ) -> Result<PlannerResult<Vec<Expr>>> {
        let (mut expr, mut data_type) =
            (Expr::Column(Column::new(table.cloned(), field.name())), field.data_type());
        for name in names {
            let own = match data_type {
                DataType::Struct(fields) => {
                    fields.iter().find(|own| fold_name(own.name()) == fold_name(name))
                }
                _ => None,
            };
            expr = expr.field(own.map_or(name, |own| own.name()).as_str());
            data_type = own.map_or(data_type, |own| own.data_type());
        }
        Ok(PlannerResult::Planned(expr))
    }
}
