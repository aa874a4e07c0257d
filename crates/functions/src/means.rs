//! `avg`. The mean of decimals is their exact sum over their count, as a DOUBLE, where DataFusion's
//! would be cut off after four more places. Its accumulators still do the adding.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Float64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal256Type, Field, FieldRef, UInt64Type, i256};
use datafusion_common::{Result, ScalarValue};
use datafusion_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, Signature,
};
use datafusion_functions_aggregate::average::Avg;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Mean(Avg);

pub fn function() -> AggregateUDF {
    Mean(Avg::new()).into()
}

/// Returns the mean of `count` decimals whose unscaled values add up to `total`.
pub fn decimal_mean(total: f64, count: u64, scale: i8) -> Option<f64> {
    (count > 0).then(|| total / (count as f64 * 10f64.powi(scale.into())))
}

/// Computes the means from DataFusion's states, which are a count and a sum.
fn means(state: &[ArrayRef]) -> Result<Float64Array> {
    let (DataType::Decimal32(_, scale)
    | DataType::Decimal64(_, scale)
    | DataType::Decimal128(_, scale)
    | DataType::Decimal256(_, scale)) = *state[1].data_type()
    else {
        unreachable!("a sum of decimals is one")
    };
    let sums = cast(&state[1], &DataType::Decimal256(76, scale))?;
    let float = |digits: i256| {
        digits
            .to_i128()
            .map_or_else(|| digits.to_string().parse().unwrap_or(f64::NAN), |digits| digits as f64)
    };
    let pairs =
        state[0].as_primitive::<UInt64Type>().iter().zip(sums.as_primitive::<Decimal256Type>());
    Ok(pairs.map(|(count, sum)| decimal_mean(float(sum?), count?, scale)).collect())
}

impl Mean {
    /// The arguments as DataFusion's `avg` expects them, if they are decimals.
    fn of_decimals<'a>(
        &self,
        arguments: &AccumulatorArgs<'a>,
    ) -> Result<Option<AccumulatorArgs<'a>>> {
        let given = arguments.expr_fields[0].data_type();
        if !given.is_decimal() {
            return Ok(None);
        }
        let returns = Field::new("", self.0.return_type(std::slice::from_ref(given))?, true);
        Ok(Some(AccumulatorArgs {
            return_field: returns.into(),
            is_distinct: false,
            ..arguments.clone()
        }))
    }
}

impl AggregateUDFImpl for Mean {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        if given[0].is_decimal() { Ok(DataType::Float64) } else { self.0.return_type(given) }
    }

    fn state_fields(&self, arguments: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.0.state_fields(arguments)
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        match self.of_decimals(&arguments)? {
            Some(_) if arguments.is_distinct => {
                datafusion_common::plan_err!(
                    "avg(DISTINCT) of decimals cannot be a window function; cast them to DOUBLE"
                )
            }
            Some(theirs) => Ok(Box::new(Exact(self.0.accumulator(theirs)?))),
            None => self.0.accumulator(arguments),
        }
    }

    fn groups_accumulator_supported(&self, arguments: AccumulatorArgs) -> bool {
        let theirs = self.of_decimals(&arguments).ok().flatten();
        self.0.groups_accumulator_supported(theirs.unwrap_or(arguments))
    }

    fn create_groups_accumulator(
        &self,
        arguments: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        match self.of_decimals(&arguments)? {
            Some(theirs) => Ok(Box::new(Exact(self.0.create_groups_accumulator(theirs)?))),
            None => self.0.create_groups_accumulator(arguments),
        }
    }
}

/// Wraps DataFusion's accumulator, and computes the mean from its state.
#[derive(Debug)]
struct Exact<A>(A);

impl Accumulator for Exact<Box<dyn Accumulator>> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.update_batch(values)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let state =
            self.0.state()?.iter().map(ScalarValue::to_array).collect::<Result<Vec<_>>>()?;
        Ok(means(&state)?.iter().next().flatten().into())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.0.state()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.0.merge_batch(states)
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}

impl GroupsAccumulator for Exact<Box<dyn GroupsAccumulator>> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        keep: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.0.update_batch(values, groups, keep, count)
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        Ok(Arc::new(means(&self.0.state(emit_to)?)?))
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        self.0.state(emit_to)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.0.merge_batch(states, groups, count)
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        keep: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        self.0.convert_to_state(values, keep)
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}
