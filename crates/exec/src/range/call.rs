//! One aggregate of a range: what it needs of each right row, and how its result is finished.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array, RecordBatch,
    new_null_array,
};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type};
use thence_error::{Error, ErrorKind, Result};
use thence_functions::order::{canonical, comparable};
use thence_functions::{PARTIAL_SUM, decimal_mean, exactly, fit_results, partial_sums, ticks};
use thence_kernels::exact::{ExactColumn, MAX_TERMS};
use thence_plan::logical::Method;

use crate::accumulation::{AccumulationMode, Aggregate};
use crate::expression::truths;
use crate::moments;
use crate::ordinals::{self, Ordinals};
use crate::quantiles::Quantile;

pub struct RangeCall {
    /// The call. Its arguments and its filter are columns of the partitioned right rows, and a
    /// constant that is counted is not among them.
    pub aggregate: Aggregate,
    pub method: Method,
    /// For a [`Method::Pick`], the order in which the row to be picked is first.
    pub order: Vec<(usize, SortOptions)>,
    /// Whether a row counts though its argument is null.
    pub takes_nulls: bool,
    /// The index of its column among the results.
    pub output: usize,
}

/// Each left row's count of right rows, and the exact sums of their [addends](RangeCall::addends).
#[derive(Clone)]
pub struct Totals {
    pub counts: Vec<i64>,
    pub sums: Vec<ExactColumn>,
}

fn floats(values: &ArrayRef) -> Result<ScalarBuffer<f64>> {
    Ok(exactly(values, &DataType::Float64)?.as_primitive::<Float64Type>().values().clone())
}

impl RangeCall {
    pub fn name(&self) -> &str {
        self.aggregate.function.fun().name()
    }

    /// Whether the result for some right rows cannot be had from those for parts of them.
    pub fn is_holistic(&self) -> bool {
        self.method == Method::Quantile || self.aggregate.is_distinct
    }

    /// Whether a later right row wins a tie.
    pub fn prefers_later(&self) -> bool {
        self.name() == "last_value"
    }

    /// The column of the first argument.
    pub fn column(&self) -> usize {
        self.aggregate.arguments[0].0
    }

    /// The right rows that count. `None` is all of them.
    pub fn counted(&self, right: &RecordBatch) -> Result<Option<NullBuffer>> {
        let passing =
            self.aggregate.filter.map(|filter| truths(right.column(filter))).transpose()?;
        let arguments = self.aggregate.arguments.iter().filter(|_| !self.takes_nulls);
        let counted = arguments.fold(passing.map(NullBuffer::new), |counted, (column, _)| {
            NullBuffer::union(counted.as_ref(), right.column(*column).logical_nulls().as_ref())
        });
        Ok(counted.filter(|counted| counted.null_count() > 0))
    }

    /// The numbers that are summed, which are zero for a row that is not `counted`.
    pub fn addends(
        &self,
        right: &RecordBatch,
        counted: Option<&NullBuffer>,
    ) -> Result<Vec<ExactColumn>> {
        if self.method == Method::Count {
            return Ok(Vec::new());
        }
        let rows = || 0..right.num_rows();
        let counts = |row: usize| counted.is_none_or(|counted| counted.is_valid(row));
        let values = right.column(self.column());
        if self.method == Method::Sum && !values.data_type().is_floating() {
            return Ok(vec![match *values.data_type() {
                DataType::Decimal32(_, scale)
                | DataType::Decimal64(_, scale)
                | DataType::Decimal128(_, scale) => {
                    let digits = exactly(values, &DataType::Decimal128(38, scale))?;
                    let digits = digits.as_primitive::<Decimal128Type>().values();
                    ExactColumn::of_integers(
                        rows().map(|row| if counts(row) { digits[row] } else { 0 }),
                    )
                }
                DataType::UInt64 => {
                    let whole = values.as_primitive::<arrow::datatypes::UInt64Type>().values();
                    ExactColumn::of_integers(
                        rows().map(|row| if counts(row) { whole[row].into() } else { 0 }),
                    )
                }
                _ => {
                    let whole = ticks(values)?.values().clone();
                    ExactColumn::of_integers(
                        rows().map(|row| if counts(row) { whole[row].into() } else { 0 }),
                    )
                }
            }]);
        }
        let ys = floats(values)?;
        let y = |row: usize| if counts(row) { ys[row] } else { 0.0 };
        let mut addends = vec![ExactColumn::of_floats(rows().map(y))];
        if self.method != Method::Sum {
            addends.push(ExactColumn::of_products(rows().map(|row| [y(row); 2])));
        }
        if self.name() == "skewness" {
            addends.push(ExactColumn::of_products(rows().map(|row| [y(row); 3])));
        } else if self.method == Method::Comoments {
            let xs = floats(right.column(self.aggregate.arguments[1].0))?;
            let x = |row: usize| if counts(row) { xs[row] } else { 0.0 };
            addends.push(ExactColumn::of_floats(rows().map(x)));
            addends.push(ExactColumn::of_products(rows().map(|row| [x(row); 2])));
            addends.push(ExactColumn::of_products(rows().map(|row| [x(row), y(row)])));
        }
        Ok(addends)
    }

    /// Numbers in which the row to be picked is the least, by the columns of `order`.
    pub fn ranks(
        order: &[(usize, SortOptions)],
        right: &RecordBatch,
        counted: Option<&NullBuffer>,
    ) -> Result<Ordinals> {
        let counted_nulls = |column: &ArrayRef| {
            let present = NullBuffer::union(counted, column.logical_nulls().as_ref());
            present.map_or(0, |rows| rows.null_count()) > counted.map_or(0, NullBuffer::null_count)
        };
        Ok(match *order {
            [] => vec![0; right.num_rows()].into(),
            [(column, options)] if !counted_nulls(right.column(column)) => {
                let ranks = ordinals::in_order(right.column(column))?;
                if options.descending { ranks.iter().map(|rank| !rank).collect() } else { ranks }
            }
            _ => {
                let keys = order.iter().map(|&(column, options)| (right.column(column), options));
                ordinals::ranked(&comparable(keys)?).0.into()
            }
        })
    }

    /// Gives results their final type.
    pub fn fitted(&self, values: &ArrayRef) -> Result<ArrayRef> {
        fit_results(&canonical(values), &self.aggregate.data_type, &self.aggregate.text)
    }

    /// The result for no rows.
    pub fn of_nothing(&self) -> Result<ArrayRef> {
        match self.name() {
            "count" | "regr_count" => self.fitted(&(Arc::new(Int64Array::from(vec![0])) as _)),
            _ => Ok(new_null_array(&self.aggregate.data_type, 1)),
        }
    }

    pub fn of_totals(&self, Totals { counts, sums }: Totals) -> Result<ArrayRef> {
        let name = self.name();
        if matches!(name, "count" | "regr_count") {
            return self.fitted(&(Arc::new(Int64Array::from(counts)) as _));
        } else if counts.iter().any(|&count| count > MAX_TERMS) {
            let message = format!(
                "{} is taken over more than {MAX_TERMS} rows of one range",
                self.aggregate.text
            );
            return Err(Error::new(ErrorKind::Limit, message).help("sum them by day first"));
        }
        let values = match (name, &self.aggregate.arguments[0].1) {
            (
                "avg",
                DataType::Decimal32(_, scale)
                | DataType::Decimal64(_, scale)
                | DataType::Decimal128(_, scale),
            ) => {
                let mean = |(row, &count)| decimal_mean(sums[0].float(row), count as u64, *scale);
                counts.iter().enumerate().map(mean).collect()
            }
            (PARTIAL_SUM, _) => return Ok(partial_sums(counts.into_iter(), &sums[0])),
            ("sum" | "avg", given) if !given.is_floating() => {
                return self.of_whole_sums(given, &counts, &sums[0]);
            }
            _ => moments::finish(name, &counts, &sums),
        };
        self.fitted(&(Arc::new(values) as _))
    }

    /// Finishes the sum of whole numbers or decimals, or the sum or the mean of elapsed times.
    fn of_whole_sums(
        &self,
        given: &DataType,
        counts: &[i64],
        sums: &ExactColumn,
    ) -> Result<ArrayRef> {
        let is_mean = self.name() == "avg";
        // A sum that saturates has more digits than any type, and so is refused.
        let value = |row: usize| {
            let sum = sums.integer(row).unwrap_or(i128::MAX);
            if is_mean { sum / i128::from(counts[row].max(1)) } else { sum }
        };
        let values = || (0..counts.len()).map(value);
        let present: Option<NullBuffer> = Some(counts.iter().map(|&count| count > 0).collect());
        if !given.is_decimal() && values().all(|value| i64::try_from(value).is_ok()) {
            return self.fitted(
                &(Arc::new(Int64Array::new(values().map(|value| value as i64).collect(), present))
                    as _),
            );
        }
        let scale = match *given {
            DataType::Decimal32(_, scale)
            | DataType::Decimal64(_, scale)
            | DataType::Decimal128(_, scale) => scale,
            _ => 0,
        };
        let digits = Decimal128Array::new(values().collect(), present)
            .with_precision_and_scale(38, scale)?;
        digits.validate_decimal_precision(38)?;
        self.fitted(&(Arc::new(digits) as _))
    }

    pub fn quantile(&self) -> Result<Quantile> {
        Ok(Quantile::of(&self.aggregate.function)?.expect("its method is that of quantiles"))
    }

    /// Finishes a quantile from each left row's count, and the two values that it lies between.
    pub fn of_neighbours(&self, counts: &[i64], neighbours: &ArrayRef) -> Result<ArrayRef> {
        if self.name() == "median" && !neighbours.data_type().is_floating() {
            let mut medians = self.aggregate.start(AccumulationMode::default())?;
            let groups: Vec<usize> = (0..neighbours.len()).map(|index| index / 2).collect();
            medians.add(&(vec![neighbours.clone()], None), &groups, counts.len())?;
            return medians.finish(counts.len());
        }
        let quantile = self.quantile()?;
        let values = floats(&canonical(neighbours))?;
        let value = |(row, &count): (usize, &i64)| {
            let [low, _] = quantile.ranks(count as usize)?;
            quantile.among(count as usize, |rank| values[2 * row + usize::from(rank > low)])
        };
        self.fitted(
            &(Arc::new(counts.iter().enumerate().map(value).collect::<Float64Array>()) as _),
        )
    }
}
