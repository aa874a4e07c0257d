//! Functions that only our operators compute. These declarations give the planner their types.

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion_common::{Result, internal_err, plan_err};
use datafusion_expr::function::{AccumulatorArgs, PartitionEvaluatorArgs, WindowUDFFieldArgs};
use datafusion_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, PartitionEvaluator, Signature, Volatility,
    WindowUDF, WindowUDFImpl,
};

use crate::types;

/// The names of the two steps of a float sum that is taken in parts. The first gives a count and an
/// exact sum, as bytes.
pub const PARTIAL_SUM: &str = "partial sum";
pub const SUM_OF_PARTIALS: &str = "sum of partials";

#[derive(Debug, PartialEq, Eq, Hash)]
struct SumStep(&'static str, Signature, DataType);

pub fn aggregates() -> [AggregateUDF; 2] {
    use DataType::{Binary, Float64};
    [(PARTIAL_SUM, Float64, Binary), (SUM_OF_PARTIALS, Binary, Float64)].map(|(name, from, to)| {
        SumStep(name, Signature::exact(vec![from], Volatility::Immutable), to).into()
    })
}

impl AggregateUDFImpl for SumStep {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.2.clone())
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        internal_err!("{} is computed only by groups", self.0)
    }
}

/// `fill(x)`, which puts a value on a straight line in the place of each null.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Fill(Signature);

pub fn fill() -> WindowUDF {
    Fill(Signature::user_defined(Volatility::Immutable)).into()
}

impl WindowUDFImpl for Fill {
    fn name(&self) -> &str {
        "fill"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        match given {
            [x] if x.is_numeric() || types::is_calendar(x) || x.is_null() => Ok(given.to_vec()),
            _ => plan_err!("fill takes one number or time"),
        }
    }

    fn field(&self, arguments: WindowUDFFieldArgs) -> Result<FieldRef> {
        let given = arguments.input_fields().first().map(|field| field.data_type().clone());
        Ok(Field::new(arguments.name(), given.unwrap_or(DataType::Null), true).into())
    }

    fn partition_evaluator(
        &self,
        _: PartitionEvaluatorArgs,
    ) -> Result<Box<dyn PartitionEvaluator>> {
        internal_err!("fill is computed only by the window operator")
    }
}
