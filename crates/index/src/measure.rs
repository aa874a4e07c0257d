//! Counts, sums and extremes that can be computed in parts and merged. The state of each is one
//! 128-bit integer, called a *cell*.

use std::hint::cold_path;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, Decimal128Array, Float64Array, Int32Array,
    Int64Array, PrimitiveArray,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int32Type};
use serde::{Deserialize, Serialize};
use thence_error::Result;
use thence_kernels::exact::PackedSum;

use crate::{Cells, Value};

/// An aggregate function whose state fits in one cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fold {
    /// Counts the values that are not null.
    Count,
    Sum,
    /// A sum of floats, whose cell is a [`PackedSum`]. Trees that say `float_sum` have rounded sums,
    /// and so match no definition.
    #[serde(rename = "exact_sum")]
    FloatSum,
    Min,
    Max,
}

/// A fold of a column. A count of no column counts rows.
pub type Measure<Column> = (Fold, Option<Column>);

fn add_float(cell: i128, float: f64) -> i128 {
    PackedSum(cell).plus(PackedSum::of(float)).0
}

#[inline(always)]
fn each<T: ArrowPrimitiveType, Cell: Copy>(
    cells: &mut [Cell],
    groups: &[u32],
    values: &PrimitiveArray<T>,
    step: impl Fn(Cell, T::Native) -> Cell,
) {
    each_row(groups, values, |group, value| cells[group] = step(cells[group], value));
}

#[inline(always)]
fn each_row<T: ArrowPrimitiveType>(
    groups: &[u32],
    values: &PrimitiveArray<T>,
    mut fold: impl FnMut(usize, T::Native),
) {
    match values.nulls().filter(|nulls| nulls.null_count() > 0) {
        None => groups
            .iter()
            .zip(values.values())
            .for_each(|(&group, &value)| fold(group as usize, value)),
        Some(nulls) => {
            nulls.valid_indices().for_each(|row| fold(groups[row] as usize, values.value(row)))
        }
    }
}

/// Keeps each group's value that `beats` the others. A new one is rare, and the other rows store nothing.
#[inline(always)]
fn extremes(
    cells: &mut [i128],
    groups: &[u32],
    values: &Int64Array,
    beats: impl Fn(i128, i128) -> bool,
) {
    each_row(groups, values, |group, value| {
        if beats(value.into(), cells[group]) {
            cold_path();
            cells[group] = value.into();
        }
    });
}

/// Adds small numbers in 64 bits first, where the groups are few. One batch cannot overflow those.
fn add_small(cells: &mut [i128], groups: &[u32], values: &Int32Array) {
    if cells.len() > groups.len() / 4 {
        return each(cells, groups, values, |cell, value| cell + i128::from(value));
    }
    let mut sums = vec![0; cells.len()];
    each(&mut sums, groups, values, |sum, value| sum + i64::from(value));
    cells.iter_mut().zip(sums).for_each(|(cell, sum)| *cell += i128::from(sum));
}

/// Counts the rows of each group, as [`add_small`] adds.
fn count_rows(cells: &mut [i128], groups: &[u32]) {
    if cells.len() > groups.len() / 4 {
        return groups.iter().for_each(|&group| cells[group as usize] += 1);
    }
    let mut counts = vec![0u64; cells.len()];
    groups.iter().for_each(|&group| counts[group as usize] += 1);
    cells.iter_mut().zip(counts).for_each(|(cell, count)| *cell += i128::from(count));
}

impl Fold {
    /// The fold that SQL calls by this name, if it can take a column of this type.
    pub fn named(name: &str, column: &DataType) -> Option<Self> {
        let is_whole = column.is_integer() || matches!(column, DataType::Decimal128(..));
        let has_order =
            Cells::takes(column) && (column.is_primitive() || *column == DataType::Boolean);
        match name {
            "count" => Some(Self::Count),
            "sum" if column.is_floating() => Some(Self::FloatSum),
            "sum" => is_whole.then_some(Self::Sum),
            "min" => has_order.then_some(Self::Min),
            "max" => has_order.then_some(Self::Max),
            _ => None,
        }
    }

    /// The cell of no rows.
    pub fn empty(self) -> i128 {
        match self {
            Self::Count | Self::Sum | Self::FloatSum => 0,
            Self::Min => i128::MAX,
            Self::Max => i128::MIN,
        }
    }

    #[inline]
    pub fn merge(self, a: i128, b: i128) -> i128 {
        match self {
            Self::Count | Self::Sum => a.saturating_add(b),
            Self::FloatSum => PackedSum(a).plus(PackedSum(b)).0,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
        }
    }

    /// Folds each row's value into the cell of its group.
    pub fn add(self, cells: &mut [i128], groups: &[u32], values: Option<&dyn Array>) -> Result<()> {
        let Some(values) = values.filter(|_| self != Self::Count) else {
            match values.and_then(Array::logical_nulls) {
                None => count_rows(cells, groups),
                Some(nulls) => {
                    nulls.valid_indices().for_each(|row| cells[groups[row] as usize] += 1)
                }
            }
            return Ok(());
        };
        if values.data_type().is_floating() {
            let floats = cast(values, &DataType::Float64)?;
            let floats = floats.as_primitive::<Float64Type>();
            // Every NaN is the greatest, as in a sort.
            let rank = |float: f64| {
                thence_kernels::ordinal_of_float(if float.is_nan() { f64::NAN } else { float })
                    .into()
            };
            match self {
                Self::FloatSum => each(cells, groups, floats, add_float),
                Self::Min => each(cells, groups, floats, |cell, float| cell.min(rank(float))),
                _ => each(cells, groups, floats, |cell, float| cell.max(rank(float))),
            }
            return Ok(());
        } else if let (Self::Sum, Some(integers)) = (self, values.as_primitive_opt::<Int32Type>()) {
            add_small(cells, groups, integers);
            return Ok(());
        }
        match (Cells::of(values)?, self) {
            (Cells::Narrow(integers), Self::Sum) => {
                each(cells, groups, &integers, |cell, integer| cell + i128::from(integer))
            }
            (Cells::Narrow(integers), Self::Min) => {
                extremes(cells, groups, &integers, |value, least| value < least)
            }
            (Cells::Narrow(integers), _) => {
                extremes(cells, groups, &integers, |value, greatest| value > greatest)
            }
            (Cells::Wide(integers), _) => {
                each(cells, groups, &integers, |cell, integer| self.merge(cell, integer))
            }
            (Cells::Bytes(_), _) => unreachable!("no fold but a count is named for text"),
        }
        Ok(())
    }

    /// Converts this fold's cells to an array, for a column of type `column`. A sum of whole
    /// numbers is a decimal.
    pub fn array(
        self,
        cells: impl Iterator<Item = Option<i128>>,
        column: &DataType,
    ) -> Result<ArrayRef> {
        let scale = if let (Self::Sum, DataType::Decimal128(_, scale)) = (self, column) {
            *scale
        } else {
            0
        };
        Ok(match self {
            Self::Count | Self::Sum => {
                Arc::new(cells.collect::<Decimal128Array>().with_precision_and_scale(38, scale)?)
            }
            Self::FloatSum => {
                Arc::new(cells.map(|cell| PackedSum(cell?).float()).collect::<Float64Array>())
            }
            Self::Min | Self::Max => {
                let values = cells.map(|cell| {
                    cell.filter(|cell| *cell != self.empty()).map_or(Value::Null, Value::Whole)
                });
                Value::array(&values.collect::<Vec<_>>(), column)?
            }
        })
    }
}
