//! Values of any type as whole numbers in the same order, which is what the [range
//! kernels](thence_kernels::ranges) compare.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, UInt64Type};
use arrow::row::Rows;
use thence_error::Result;
use thence_functions::exactly;
use thence_functions::order::{ascending, canonical};
use thence_kernels::KeyTable;
use thence_plan::logical::Comparison;

use crate::keys;

pub type Ordinals = ScalarBuffer<i64>;

/// Ordinals lie strictly between these. What is beyond stands for nulls, and makes room for a strict
/// comparison.
const LOWEST: i64 = i64::MIN + 2;
const HIGHEST: i64 = i64::MAX - 2;

/// The value of a right row that meets a bound only where it is waived.
pub const NEVER: i64 = i64::MAX;
/// The limit of a left row that admits only the right rows for which the bound is waived.
pub const NOTHING: i64 = i64::MIN;

/// Returns numbers that follow from each value alone, if its type has them. Large ones are cut off.
fn direct(values: &ArrayRef) -> Result<Option<Ordinals>> {
    use DataType::{Date32, Decimal128, Duration, Int64, Time64, Timestamp, UInt64};
    Ok(Some(match values.data_type() {
        Int64 | Timestamp(..) | Duration(_) | Time64(_) => {
            let data = values.to_data();
            ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
        }
        UInt64 => {
            let numbers = values.as_primitive::<UInt64Type>().values().iter();
            numbers.map(|&number| i64::try_from(number).unwrap_or(i64::MAX)).collect()
        }
        Decimal128(..) => {
            let numbers = values.as_primitive::<Decimal128Type>().values().iter();
            numbers.map(|&number| number.clamp(i64::MIN.into(), i64::MAX.into()) as i64).collect()
        }
        float if float.is_floating() => {
            let floats = canonical(&exactly(values, &DataType::Float64)?);
            let floats = floats.as_primitive::<Float64Type>().values().iter();
            floats.copied().map(thence_kernels::ordinal_of_float).collect()
        }
        whole if whole.is_integer() || matches!(whole, Date32 | DataType::Boolean) => {
            exactly(values, &Int64)?.as_primitive::<Int64Type>().values().clone()
        }
        _ => return Ok(None),
    }))
}

/// Returns [`direct`] numbers, unless some are so large that they may have been cut off.
fn exact(values: &ArrayRef) -> Result<Option<Ordinals>> {
    let is_inside = |all: bool, &number: &i64| all & (LOWEST < number) & (number < HIGHEST);
    Ok(direct(values)?.filter(|numbers| numbers.iter().fold(true, is_inside)))
}

/// Returns each row's rank among the distinct `rows`, and one row of each rank.
pub fn ranked(rows: &Rows) -> (Vec<i64>, Vec<u32>) {
    let row = |index: u32| rows.row(index as usize);
    let mut order: Vec<u32> = (0..rows.num_rows() as u32).collect();
    order.sort_unstable_by_key(|&index| row(index));
    let mut ranks = vec![0; order.len()];
    let mut heads = Vec::new();
    for alike in order.chunk_by(|&one, &other| row(one) == row(other)) {
        alike.iter().for_each(|&index| ranks[index as usize] = heads.len() as i64);
        heads.push(alike[0]);
    }
    (ranks, heads)
}

/// Returns numbers that compare as `values` do. That of a null means nothing.
pub fn in_order(values: &ArrayRef) -> Result<Ordinals> {
    exact(values)?.map_or_else(|| Ok(ranked(&ascending(values)?).0.into()), Ok)
}

/// Returns numbers that are equal where `values` are. That of a null means nothing.
pub fn identities(values: &ArrayRef) -> Result<Ordinals> {
    if let Some(numbers) = exact(values)? {
        return Ok(numbers);
    }
    let ids = KeyTable::default().intern(&keys::whole(std::slice::from_ref(values), values.len())?);
    Ok(ids.into_iter().map(i64::from).collect())
}

/// One side of a bound: what is compared, and the test under which the bound holds in any case.
#[derive(Clone, Copy, PartialEq)]
pub struct Operand<T> {
    pub value: T,
    pub waiver: Option<T>,
}

impl<T> Operand<T> {
    pub fn try_map<U>(&self, mut change: impl FnMut(&T) -> Result<U>) -> Result<Operand<U>> {
        Ok(Operand {
            value: change(&self.value)?,
            waiver: self.waiver.as_ref().map(change).transpose()?,
        })
    }
}

impl Operand<ArrayRef> {
    /// Puts `of_null` in place of the nulls among `numbers`, and its opposite where the bound is
    /// waived.
    fn marked(&self, numbers: Ordinals, of_null: i64) -> Result<Ordinals> {
        let nulls = self.value.logical_nulls().filter(|nulls| nulls.null_count() > 0);
        if nulls.is_none() && self.waiver.is_none() {
            return Ok(numbers);
        }
        let mut numbers = numbers.to_vec();
        nulls.iter().for_each(|valid| {
            (!valid.inner()).set_indices().for_each(|row| numbers[row] = of_null)
        });
        if let Some(waiver) = &self.waiver {
            crate::expression::truths(waiver)?
                .set_indices()
                .for_each(|row| numbers[row] = !of_null);
        }
        Ok(numbers.into())
    }
}

/// Turns the operands of one bound into its [values and limits](thence_kernels::ranges::Bound).
pub struct BoundScale {
    comparison: Comparison,
    data_type: DataType,
    /// The right values and one row of each rank, if their ordinals are twice their ranks.
    ranks: Option<(Rows, Vec<u32>)>,
}

impl BoundScale {
    /// Returns the scale that suits these right rows, and their values.
    pub fn of(comparison: Comparison, right: &Operand<ArrayRef>) -> Result<(Self, Ordinals)> {
        let mut scale =
            Self { comparison, data_type: right.value.data_type().clone(), ranks: None };
        let mut values = match exact(&right.value)? {
            Some(values) => values,
            None => {
                let rows = ascending(&right.value)?;
                let (ranks, heads) = ranked(&rows);
                scale.ranks = Some((rows, heads));
                ranks.into_iter().map(|rank| 2 * rank).collect()
            }
        };
        if !comparison.is_upper {
            values = values.iter().map(|value| !value).collect();
        }
        Ok((scale, right.marked(values, NEVER)?))
    }

    pub fn limits(&self, left: &Operand<ArrayRef>) -> Result<Ordinals> {
        let given = exactly(&left.value, &self.data_type)?;
        let numbers = match &self.ranks {
            None => direct(&given)?.expect("the right values of this type had them"),
            Some((rows, heads)) => {
                let place = |value: arrow::row::Row<'_>| {
                    let found = heads.binary_search_by_key(&value.data(), |&head| {
                        rows.row(head as usize).data()
                    });
                    found.map_or_else(|rank| 2 * rank as i64 - 1, |rank| 2 * rank as i64)
                };
                ascending(&given)?.iter().map(place).collect()
            }
        };
        let flip = if self.comparison.is_upper { 0 } else { -1 };
        let gap = i64::from(self.comparison.is_strict);
        left.marked(
            numbers.iter().map(|number| (number.clamp(&LOWEST, &HIGHEST) ^ flip) - gap).collect(),
            NOTHING,
        )
    }
}
