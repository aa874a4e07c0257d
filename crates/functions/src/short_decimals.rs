//! Sums, differences and products of decimals whose digits fit in 64 bits, as nearly all do.
//!
//! Arrow tests each 128-bit result for overflow, which takes a third of a query that multiplies
//! prices. With 64-bit operands no result can overflow.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Datum, Decimal128Array, RecordBatch, Scalar};
use arrow::compute::binary;
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Decimal128Type, Schema};
use datafusion_common::Result;
use datafusion_common::tree_node::Transformed;
use datafusion_expr::{ColumnarValue, Operator};
use datafusion_physical_expr::PhysicalExpr;
use datafusion_physical_expr::expressions::BinaryExpr;

/// Replaces an addition, subtraction or multiplication of decimals with one that gives the same
/// values sooner.
pub fn quickened(
    term: Arc<dyn PhysicalExpr>,
    schema: &Schema,
) -> Transformed<Arc<dyn PhysicalExpr>> {
    let is_decimal = |operand: &Arc<dyn PhysicalExpr>| {
        matches!(operand.data_type(schema), Ok(DataType::Decimal128(_, 0..=18)))
    };
    match term.downcast_ref::<BinaryExpr>() {
        Some(general)
            if matches!(general.op(), Operator::Plus | Operator::Minus | Operator::Multiply)
                && is_decimal(general.right())
                && is_decimal(general.left()) =>
        {
            Transformed::yes(Arc::new(ShortDecimals(general.clone())))
        }
        _ => Transformed::no(term),
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct ShortDecimals(BinaryExpr);

/// A column, or one value for all rows.
struct Operand {
    values: Decimal128Array,
    is_scalar: bool,
}

impl Operand {
    fn of(value: ColumnarValue) -> Result<Self> {
        let (array, is_scalar) = match value {
            ColumnarValue::Array(array) => (array, false),
            ColumnarValue::Scalar(scalar) => (scalar.to_array()?, true),
        };
        Ok(Self { values: array.as_primitive().clone(), is_scalar })
    }

    fn is_short(&self) -> bool {
        let high_bits = |bits, digits: &i128| bits | (digits.wrapping_add(1 << 63) >> 64);
        !(self.is_scalar && self.values.is_null(0))
            && self.values.values().iter().fold(0, high_bits) == 0
    }

    fn datum(&self) -> Box<dyn Datum + '_> {
        if self.is_scalar {
            Box::new(Scalar::new(&self.values))
        } else {
            Box::new(self.values.clone())
        }
    }
}

fn combine(
    left: &Operand,
    right: &Operand,
    operation: impl Fn(i128, i128) -> i128,
) -> Result<Decimal128Array> {
    // Passing through 64 bits tells the compiler that one multiplication will do.
    let short = |left: i128, right: i128| operation((left as i64).into(), (right as i64).into());
    Ok(if left.is_scalar {
        let scalar = left.values.value(0);
        right.values.unary(|digits| short(scalar, digits))
    } else if right.is_scalar {
        let scalar = right.values.value(0);
        left.values.unary(|digits| short(digits, scalar))
    } else {
        binary::<_, _, _, Decimal128Type>(&left.values, &right.values, short)?
    })
}

impl ShortDecimals {
    fn by_arrow(&self, left: &dyn Datum, right: &dyn Datum) -> Result<ArrayRef> {
        Ok(match self.0.op() {
            Operator::Plus => numeric::add(left, right),
            Operator::Minus => numeric::sub(left, right),
            _ => numeric::mul(left, right),
        }?)
    }

    fn apply(&self, left: &Operand, right: &Operand) -> Result<ArrayRef> {
        if !(left.is_short() && right.is_short()) {
            return self.by_arrow(&*left.datum(), &*right.datum());
        }
        let no_rows = self.by_arrow(&left.values.slice(0, 0), &right.values.slice(0, 0))?;
        let scale = left.values.scale().max(right.values.scale());
        let [left_factor, right_factor] = [left, right]
            .map(|operand| i128::from(10i64.pow((scale - operand.values.scale()) as u32)));
        let digits = match self.0.op() {
            Operator::Plus => combine(left, right, |a, b| a * left_factor + b * right_factor),
            Operator::Minus => combine(left, right, |a, b| a * left_factor - b * right_factor),
            _ => combine(left, right, |a, b| a * b),
        };
        Ok(Arc::new(digits?.with_data_type(no_rows.data_type().clone())))
    }
}

impl fmt::Display for ShortDecimals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl PhysicalExpr for ShortDecimals {
    fn data_type(&self, schema: &Schema) -> Result<DataType> {
        self.0.data_type(schema)
    }

    fn nullable(&self, schema: &Schema) -> Result<bool> {
        self.0.nullable(schema)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let left = Operand::of(self.0.left().evaluate(batch)?)?;
        let right = Operand::of(self.0.right().evaluate(batch)?)?;
        let values = self.apply(&left, &right)?;
        Ok(if left.is_scalar && right.is_scalar {
            ColumnarValue::Scalar(datafusion_common::ScalarValue::try_from_array(&values, 0)?)
        } else {
            ColumnarValue::Array(values)
        })
    }

    fn children(&self) -> Vec<&Arc<dyn PhysicalExpr>> {
        self.0.children()
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn PhysicalExpr>>,
    ) -> Result<Arc<dyn PhysicalExpr>> {
        Ok(Arc::new(Self(BinaryExpr::new(children[0].clone(), *self.0.op(), children[1].clone()))))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt_sql(f)
    }
}

#[cfg(test)]
mod tests {
    use datafusion_physical_expr::expressions::{Column, Literal};

    use super::*;

    fn decimals(random: &mut fastrand::Rng) -> ArrayRef {
        let shift = *random.choice(&[0, 63, 64, 64, 100]).unwrap();
        let digits = (0..4).map(|_| {
            let digits = [i128::MIN, i128::MAX, random.i128(..)][random.usize(..3)];
            (random.u8(..5) > 0).then_some(digits >> shift)
        });
        let digits = Decimal128Array::from_iter(digits);
        Arc::new(digits.with_precision_and_scale(random.u8(18..=38), random.i8(0..=18)).unwrap())
    }

    #[test]
    fn gives_the_values_types_and_errors_of_the_general_operator() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..3_000 {
            let columns = [("a", decimals(&mut random)), ("b", decimals(&mut random))];
            let batch = RecordBatch::try_from_iter(columns).unwrap();
            let [left, right] = [0, 1].map(|column| -> Arc<dyn PhysicalExpr> {
                let first = datafusion_common::ScalarValue::try_from_array(batch.column(column), 0);
                if random.u8(..3) == 0 {
                    Arc::new(Literal::new(first.unwrap()))
                } else {
                    Arc::new(Column::new(["a", "b"][column], column))
                }
            });
            let operator = [Operator::Plus, Operator::Minus, Operator::Multiply][round % 3];
            let general: Arc<dyn PhysicalExpr> = Arc::new(BinaryExpr::new(left, operator, right));
            let quick = quickened(general.clone(), batch.schema_ref());
            assert!(quick.transformed);
            let [found, expected] = [quick.data, general].map(|term| {
                let values = term.evaluate(&batch).and_then(|value| value.into_array(4));
                values.map_err(|error| error.to_string())
            });
            assert_eq!(found, expected, "round {round}");
        }
    }
}
