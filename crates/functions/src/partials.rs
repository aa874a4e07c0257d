//! Functions that the planner and the compiler add beneath a grouping.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryBuilder, Decimal128Array};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use datafusion_expr::ScalarUDF;
use thence_kernels::exact::ExactColumn;

use crate::exactly;
use crate::native::{Literals, Native, Risk, all, takes_number};

/// Turns one float into a [partial sum](crate::PARTIAL_SUM).
pub const AS_PARTIAL_SUM: &str = "as partial sum";

/// Makes one number of two row numbers, which orders as the pair does.
pub const ROW_PAIR: &str = "row pair";

/// Turns a whole number into a decimal that a sum cannot overflow. Arrow's cast checks every value.
pub const WIDENED: &str = "widened addend";

/// Encodes each count and sum as a [partial sum](crate::PARTIAL_SUM). That of no values is null.
pub fn partial_sums(counts: impl Iterator<Item = i64>, sums: &ExactColumn) -> ArrayRef {
    let mut partials = BinaryBuilder::new();
    let mut bytes = Vec::new();
    for (row, count) in counts.enumerate() {
        bytes.clear();
        bytes.extend(count.to_le_bytes());
        sums.save(row, &mut bytes);
        partials.append_option((count > 0).then_some(&bytes));
    }
    Arc::new(partials.finish())
}

pub fn functions() -> Vec<ScalarUDF> {
    let one_float = |given: &[DataType], _: Literals<'_>| {
        matches!(given, [only] if takes_number(only))
            .then(|| (vec![DataType::Float64], DataType::Binary))
    };
    let mut as_partial = Native::new(AS_PARTIAL_SUM, "a number", one_float, |call| {
        let values = call.arguments[0].as_primitive::<Float64Type>();
        let sums = ExactColumn::of_floats(values.iter().map(Option::unwrap_or_default));
        Ok(partial_sums(values.iter().map(|value| value.is_some().into()), &sums))
    });
    as_partial.risk = Risk::None;
    let two_numbers = |given: &[DataType], _: Literals<'_>| {
        (given.len() == 2).then(|| (vec![DataType::Int64; 2], DataType::Decimal128(38, 0)))
    };
    let mut pair = Native::new(ROW_PAIR, "two row numbers", two_numbers, |call| {
        let pairs = call.integers(0).values().iter().zip(call.integers(1).values());
        let pairs = pairs.map(|(&first, &second)| i128::from(first) << 64 | i128::from(second));
        Ok(Arc::new(Decimal128Array::from_iter_values(pairs).with_data_type(call.returns.clone())))
    });
    pair.risk = Risk::None;
    let one_integer = |given: &[DataType], _: Literals<'_>| {
        matches!(given, [only] if only.is_integer())
            .then(|| (given.to_vec(), DataType::Decimal128(20, 0)))
    };
    let mut widened = Native::new(WIDENED, "a whole number", one_integer, |call| {
        let Some(values) = call.arguments[0].as_primitive_opt::<Int64Type>() else {
            return exactly(&call.arguments[0], call.returns);
        };
        Ok(Arc::new(
            values.unary::<_, Decimal128Type>(i128::from).with_data_type(call.returns.clone()),
        ))
    });
    widened.risk = Risk::None;
    all([as_partial, pair, widened])
}
