//! `product` and `kurtosis`.

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use datafusion_common::{Result, ScalarValue, internal_err, plan_err};
use datafusion_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility};
use thence_kernels::exact::{Dyadic, GroupSums};

use crate::native::takes_number;

#[derive(Debug, PartialEq, Eq, Hash)]
struct OfFloats(&'static str, Signature);

pub fn aggregates() -> [AggregateUDF; 3] {
    ["product", "kurtosis", "kurtosis_pop"]
        .map(|name| OfFloats(name, Signature::user_defined(Volatility::Immutable)).into())
}

impl AggregateUDFImpl for OfFloats {
    fn name(&self) -> &str {
        self.0
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        match given {
            [x] if takes_number(x) => Ok(vec![DataType::Float64]),
            _ => plan_err!("{} takes one number", self.0),
        }
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Float64)
    }

    fn state_fields(&self, arguments: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let data_type = if self.0 == "product" { DataType::Float64 } else { DataType::Binary };
        Ok(vec![Field::new(arguments.name, data_type, true).into()])
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        match self.0 {
            name if arguments.is_distinct => plan_err!("{name} over a window takes no DISTINCT"),
            "product" => Ok(Box::new(Product(None))),
            name => Ok(Box::new(Kurtosis { name, sums: GroupSums::default() })),
        }
    }
}

fn present(values: &ArrayRef) -> impl Iterator<Item = f64> {
    values.as_primitive::<Float64Type>().iter().flatten()
}

#[derive(Debug)]
struct Product(Option<f64>);

impl Accumulator for Product {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0 = self.0.into_iter().chain(present(&values[0])).reduce(|one, other| one * other);
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.0.into())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.0.into()])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

/// `kurtosis` or `kurtosis_pop` of `n` values, if they are enough. `ratio` is their fourth moment about
/// the mean over the square of their second.
pub fn excess_kurtosis(name: &str, n: f64, ratio: f64) -> Option<f64> {
    if name == "kurtosis_pop" {
        return (n > 1.0).then_some(ratio - 3.0);
    }
    (n > 3.0).then(|| (n - 1.0) * ((n + 1.0) * ratio - 3.0 * (n - 1.0)) / ((n - 2.0) * (n - 3.0)))
}

#[derive(Debug)]
struct Kurtosis {
    name: &'static str,
    /// Its "groups" are the exact sums of the powers from 0 to 4.
    sums: GroupSums,
}

const POWERS: usize = 5;

impl Accumulator for Kurtosis {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for value in present(&values[0]) {
            self.sums.add(0, 1.0);
            (1..POWERS).for_each(|power| self.sums.add_product(power, &[value; 4][..power]));
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let sums = self.sums.clone().finish(POWERS);
        let n = sums.float(0);
        let exact = (0..POWERS).map(|power| sums.get(power)).collect::<Option<Vec<_>>>();
        let Some([count, one, two, three, four]) = exact.as_deref() else {
            return Ok(excess_kurtosis(self.name, n, f64::NAN).into());
        };
        let product = |by: i64, factors: &[&Dyadic]| {
            factors.iter().fold(Dyadic::from(by), |product, factor| product.times(factor))
        };
        // The second and the fourth moment about the mean, times n² and n⁴.
        let second = product(1, &[count, two]).plus(product(-1, &[one, one]));
        let fourth = product(1, &[count, count, count, four])
            .plus(product(-4, &[count, count, one, three]))
            .plus(product(6, &[count, one, one, two]))
            .plus(product(-3, &[one, one, one, one]));
        let ratio = fourth.float() / second.times(&second).float();
        Ok(excess_kurtosis(self.name, n, ratio).filter(|_| second.float() != 0.0).into())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let mut bytes = Vec::new();
        (0..POWERS).for_each(|power| self.sums.save(power, &mut bytes));
        Ok(vec![ScalarValue::Binary(Some(bytes))])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let merge =
            |mut bytes| (0..POWERS).try_for_each(|power| self.sums.merge(power, &mut bytes));
        let merged = states[0].as_binary::<i32>().iter().flatten().try_for_each(merge);
        merged.map_or_else(|| internal_err!("a saved sum is damaged"), Ok)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.sums.bytes()
    }
}
