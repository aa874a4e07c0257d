//! Functions that only our operators compute. These declarations give the planner their types.

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion_common::{Result, internal_err, plan_err};
use datafusion_expr::function::{
    AccumulatorArgs, PartitionEvaluatorArgs, StateFieldsArgs, WindowUDFFieldArgs,
};
use datafusion_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, PartitionEvaluator, Signature, Volatility,
    WindowUDF, WindowUDFImpl,
};

use crate::native::takes_number;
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

/// `mad` or `quantile_disc`. The state of each is a list of its values.
#[derive(Debug, PartialEq, Eq, Hash)]
struct OrderStatistic(&'static str, Signature);

pub fn order_statistics() -> [AggregateUDF; 2] {
    ["mad", "quantile_disc"]
        .map(|name| OrderStatistic(name, Signature::user_defined(Volatility::Immutable)).into())
}

impl AggregateUDFImpl for OrderStatistic {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        match (self.0, given) {
            ("mad", [x]) if takes_number(x) => Ok(vec![DataType::Float64]),
            ("mad", _) => plan_err!("mad takes one number"),
            (_, [x, share]) if takes_number(share) => Ok(vec![x.clone(), DataType::Float64]),
            (name, _) => plan_err!("{name} takes a value, and a share from 0 to 1"),
        }
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        Ok(given[0].clone())
    }

    fn state_fields(&self, arguments: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let values = DataType::new_list(arguments.return_type().clone(), true);
        Ok(vec![Field::new(arguments.name, values, true).into()])
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        internal_err!("{} is computed only by our operators", self.0)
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
