//! Quantiles and the median deviation: their formulas, and accumulators that can be read after each
//! row in O(log n).
//!
//! Checkpoints hold the accumulators' states, each of which is a list of the values.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Float64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type};
use arrow::row::{RowConverter, Rows, SortField};
use datafusion_common::utils::SingleRowListArrayBuilder;
use datafusion_common::{Result, ScalarValue};
use datafusion_expr::Accumulator;
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use datafusion_physical_expr::expressions::Literal;
use thence_error::query_error;
use thence_functions::external;
use thence_functions::order::{canonical, has_sort_form, sort_form};
use thence_kernels::{SortedList, float_of_ordinal, ordinal_of_float};

/// The share that a call of a quantile has as its second argument.
fn share_in(function: &AggregateFunctionExpr) -> thence_error::Result<f64> {
    match function.expressions()[1].downcast_ref::<Literal>().map(Literal::value) {
        Some(&ScalarValue::Float64(Some(share @ 0.0..=1.0))) => Ok(share),
        _ => Err(query_error("a quantile is a constant from 0 to 1")),
    }
}

/// The share of the values that lie below a continuous quantile.
#[derive(Clone, Copy, Debug)]
pub struct Quantile(f64);

impl Quantile {
    pub const MEDIAN: Self = Self(0.5);

    /// Returns the quantile that a call of `median` or `percentile_cont` asks for.
    pub fn of(function: &AggregateFunctionExpr) -> thence_error::Result<Option<Self>> {
        match function.fun().name() {
            "median" => return Ok(Some(Self::MEDIAN)),
            "percentile_cont" => {}
            _ => return Ok(None),
        }
        let share = share_in(function)?;
        let is_descending = function.order_bys().first().is_some_and(|key| key.options.descending);
        Ok(Some(Self(if is_descending { 1.0 - share } else { share })))
    }

    /// The sorted indices of the two among `count` values that the quantile lies between.
    #[inline]
    pub fn ranks(self, count: usize) -> Option<[usize; 2]> {
        let rank = self.0 * count.checked_sub(1)? as f64;
        let below = rank as i64;
        Some([below as usize, below as usize + usize::from(rank > below as f64)])
    }

    /// Interpolates the quantile of `count` values. `at` gives the value at each sorted index.
    #[inline]
    pub fn among(self, count: usize, at: impl FnMut(usize) -> f64) -> Option<f64> {
        let ranks = self.ranks(count)?;
        let [low, high] = ranks.map(at);
        let share = self.0 * (count - 1) as f64 - ranks[0] as f64;
        Some(match low + (high - low) * share {
            _ if share == 0.0 => low,
            _ if share == 0.5 => low.midpoint(high),
            between if between.is_finite() => between,
            _ => low * (1.0 - share) + high * share,
        })
    }
}

/// The median distance of `count` values from their median. `at` gives the value at each sorted
/// index.
fn median_deviation(count: usize, mut at: impl FnMut(usize) -> f64) -> Option<f64> {
    let middle = Quantile::MEDIAN.among(count, &mut at)?;
    if !middle.is_finite() {
        return Some(f64::NAN);
    }
    // The `rank + 1` values nearest to the middle are neighbours, so search for the first of them.
    Quantile::MEDIAN.among(count, |rank| {
        let mut starts = 0..count - rank - 1;
        while !starts.is_empty() {
            let start = starts.start.midpoint(starts.end);
            if middle - at(start) > at(start + rank + 1) - middle {
                starts.start = start + 1;
            } else {
                starts.end = start;
            }
        }
        let [low, high] = [0, rank].map(|step| (at(starts.start + step) - middle).abs());
        std::cmp::max_by(low, high, f64::total_cmp)
    })
}

/// A statistic that is read from floats in their order.
#[derive(Clone, Copy, Debug)]
pub enum OrderStatistic {
    Quantile(Quantile),
    MedianDeviation,
}

impl OrderStatistic {
    pub fn of(function: &AggregateFunctionExpr) -> thence_error::Result<Option<Self>> {
        match function.fun().name() {
            "mad" => Ok(Some(Self::MedianDeviation)),
            _ => Ok(Quantile::of(function)?.map(Self::Quantile)),
        }
    }

    #[inline]
    pub fn among(self, count: usize, at: impl FnMut(usize) -> f64) -> Option<f64> {
        match self {
            Self::Quantile(quantile) => quantile.among(count, at),
            Self::MedianDeviation => median_deviation(count, at),
        }
    }
}

/// Merges states that are lists of values.
pub fn merge_lists(accumulator: &mut dyn Accumulator, states: &[ArrayRef]) -> Result<()> {
    let mut lists = states[0].as_list::<i32>().iter().flatten();
    lists.try_for_each(|values| accumulator.update_batch(&[values]))
}

pub fn as_list_state(values: ArrayRef) -> Vec<ScalarValue> {
    vec![SingleRowListArrayBuilder::new(values).build_list_scalar()]
}

/// The accumulator of an [`OrderStatistic`]. DataFusion's quantile interpolates to six digits, and
/// its median goes through all the values each time that it is read.
#[derive(Debug)]
pub struct SortedFloats {
    statistic: OrderStatistic,
    data_type: DataType,
    ordinals: SortedList<i64>,
}

impl SortedFloats {
    pub fn new(statistic: OrderStatistic, data_type: DataType) -> Self {
        Self { statistic, data_type, ordinals: SortedList::default() }
    }
}

impl Accumulator for SortedFloats {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let floats = canonical(&cast(&values[0], &DataType::Float64)?);
        let present = floats.as_primitive::<Float64Type>().iter().flatten();
        self.ordinals.extend(present.map(ordinal_of_float));
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let count = self.ordinals.count();
        let at = |index| float_of_ordinal(*self.ordinals.nth(index));
        ScalarValue::from(self.statistic.among(count, at)).cast_to(&self.data_type)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let floats: Vec<f64> = self.ordinals.values().copied().map(float_of_ordinal).collect();
        Ok(as_list_state(cast(&Float64Array::from(floats), &self.data_type)?))
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        merge_lists(self, states)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.ordinals.bytes()
    }
}

/// The median of `count` decimals, whose digits `at` gives. Like DataFusion's, it keeps their scale.
pub fn median_of_digits(count: usize, at: impl FnMut(usize) -> i128) -> Option<i128> {
    let [low, high] = Quantile::MEDIAN.ranks(count)?.map(at);
    Some(low.midpoint(high))
}

/// The accumulator of the median of decimals.
#[derive(Debug)]
pub struct SortedDecimals {
    pub data_type: DataType,
    pub digits: SortedList<i128>,
}

impl SortedDecimals {
    fn array(&self, digits: impl IntoIterator<Item = Option<i128>>) -> ArrayRef {
        Arc::new(Decimal128Array::from_iter(digits).with_data_type(self.data_type.clone()))
    }
}

impl Accumulator for SortedDecimals {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.digits.extend(values[0].as_primitive::<Decimal128Type>().iter().flatten());
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let median = median_of_digits(self.digits.count(), |index| *self.digits.nth(index));
        ScalarValue::try_from_array(&self.array([median]), 0)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(as_list_state(self.array(self.digits.values().copied().map(Some))))
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        merge_lists(self, states)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.digits.bytes()
    }
}

/// The least share of the values that are at or below a discrete quantile.
#[derive(Clone, Copy, Debug)]
pub struct DiscreteQuantile(f64);

impl DiscreteQuantile {
    /// Returns the quantile that a call of `quantile_disc` asks for.
    pub fn of(function: &AggregateFunctionExpr) -> thence_error::Result<Option<Self>> {
        (function.fun().name() == "quantile_disc").then(|| share_in(function).map(Self)).transpose()
    }

    /// The sorted index of the quantile among `count` values.
    pub fn rank(self, count: usize) -> Option<usize> {
        // The float nearest to a share such as 0.07 may be a little more than it.
        let needed = (count as f64 * self.0 * (1.0 - 2.0 * f64::EPSILON)).ceil() as usize;
        (count > 0).then(|| needed.saturating_sub(1))
    }
}

/// Encodes values as bytes that compare as the values do. Unlike a sort form, the bytes can be
/// decoded: the last of their columns is the value.
pub fn encoded(values: &ArrayRef) -> thence_error::Result<(RowConverter, Rows)> {
    let mut columns = vec![sort_form(values)?];
    columns.extend(has_sort_form(values.data_type()).then(|| canonical(values)));
    let fields = columns.iter().map(|column| SortField::new(column.data_type().clone()));
    let converter = RowConverter::new(fields.collect())?;
    let rows = converter.convert_columns(&columns)?;
    Ok((converter, rows))
}

/// The accumulator of `quantile_disc`, for values of any type.
#[derive(Debug)]
pub struct SortedValues {
    quantile: DiscreteQuantile,
    data_type: DataType,
    /// The values, [`encoded`].
    values: SortedList<Box<[u8]>>,
    bytes: usize,
}

impl SortedValues {
    pub fn new(quantile: DiscreteQuantile, data_type: DataType) -> Self {
        Self { quantile, data_type, values: SortedList::default(), bytes: 0 }
    }
}

fn decoded<'a>(rows: impl Iterator<Item = &'a [u8]>, data_type: &DataType) -> Result<ArrayRef> {
    let (converter, _) = encoded(&arrow::array::new_empty_array(data_type)).map_err(external)?;
    let parser = converter.parser();
    let columns = converter.convert_rows(rows.map(|bytes| parser.parse(bytes)))?;
    Ok(cast(&columns[columns.len() - 1], data_type)?)
}

impl Accumulator for SortedValues {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let (_, rows) = encoded(&cast(&values[0], &self.data_type)?).map_err(external)?;
        let nulls = values[0].logical_nulls();
        let present = (0..rows.num_rows())
            .filter(|&row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)))
            .map(|row| rows.row(row).data())
            .inspect(|bytes| self.bytes += bytes.len().next_multiple_of(16));
        self.values.extend(present.map(Box::from));
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let Some(rank) = self.quantile.rank(self.values.count()) else {
            return ScalarValue::try_from(&self.data_type);
        };
        let value = decoded(std::iter::once(&**self.values.nth(rank)), &self.data_type)?;
        ScalarValue::try_from_array(&value, 0)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        decoded(self.values.values().map(|bytes| &**bytes), &self.data_type).map(as_list_state)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        merge_lists(self, states)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.values.bytes() + self.bytes
    }
}
