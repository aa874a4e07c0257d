//! Aggregates over frames that rows leave. Each result is made from the rows of its frame alone:
//! by [merging](thence_kernels::sliding), or by counts that are exact.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, BooleanBufferBuilder, Decimal128Array,
    Float64Array, Int64Array, PrimitiveArray, UInt32Array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer, ScalarBuffer};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Float64Type, i256};
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use thence_error::Result;
use thence_functions::order::canonical;
use thence_functions::{
    ARG_MAX, ARG_MIN, Weighting, decimal_mean, exactly, excess_kurtosis, ticks,
};
use thence_kernels::OrderStatistics;
use thence_kernels::decay::{Decay, Decayed};
use thence_kernels::sliding::{Comoments, FloatSum, FourMoments, Mergeable, Moments, Slider};
use thence_runtime::cancellation::check_cancelled;

use super::frames::RowRanges;
use super::trackers::{Commonest, Distinct, FloatTotal, IntegerTotal, Tracker, ValueCounts};
use crate::accumulators::{Dispersion, of_pairs};
use crate::ordinals::{in_order, ranked};
use crate::quantiles::{DiscreteQuantile, OrderStatistic, encoded, median_of_digits};

/// The frame of each result, as the same number of ranges of rows. There is one, unless the frames
/// have an `EXCLUDE` clause.
pub struct Frames {
    pub pieces: RowRanges,
    pub width: usize,
}

impl Frames {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[Range<usize>]> {
        self.pieces.chunks_exact(self.width)
    }
}

/// Collects values into an array. This is quicker than Arrow's way where few of them are null.
pub fn mostly_valid<T: ArrowPrimitiveType>(
    values: impl ExactSizeIterator<Item = Option<T::Native>>,
) -> PrimitiveArray<T> {
    let mut valid = BooleanBufferBuilder::new(values.len());
    valid.append_n(values.len(), true);
    let or_null = |(row, value): (usize, Option<T::Native>)| {
        value.unwrap_or_else(|| {
            valid.set_bit(row, false);
            T::Native::default()
        })
    };
    let values: Vec<T::Native> = values.enumerate().map(or_null).collect();
    let nulls = Some(NullBuffer::new(valid.finish())).filter(|nulls| nulls.null_count() > 0);
    PrimitiveArray::new(values.into(), nulls)
}

/// The inputs of a moving aggregate: its arguments, and the frame of each result.
pub struct FramedRows<'a> {
    pub arguments: &'a [ArrayRef],
    /// The rows that pass the call's filter.
    pub passing: Option<&'a BooleanBuffer>,
    pub frames: &'a Frames,
}

/// The rows that count: they pass the filter, and none of their arguments is null.
struct Counted(Option<NullBuffer>);

impl Counted {
    #[inline]
    fn has(&self, row: usize) -> bool {
        self.0.as_ref().is_none_or(|nulls| nulls.is_valid(row))
    }
}

/// An aggregate that is made of two closures. The partial of no rows is `None`.
struct ClosureFold<'a, Leaf, Merge> {
    counted: &'a Counted,
    leaf: Leaf,
    merge: Merge,
}

impl<P: Copy, Leaf: Fn(usize) -> P, Merge: Fn(P, P) -> P> Mergeable
    for ClosureFold<'_, Leaf, Merge>
{
    type Partial = Option<P>;
    const EMPTY: Option<P> = None;

    #[inline]
    fn of_row(&self, row: usize) -> Option<P> {
        self.counted.has(row).then(|| (self.leaf)(row))
    }

    #[inline]
    fn merge(&self, earlier: Option<P>, later: Option<P>) -> Option<P> {
        match (earlier, later) {
            (Some(earlier), Some(later)) => Some((self.merge)(earlier, later)),
            _ => earlier.or(later),
        }
    }
}

struct Sliding<'a> {
    counted: Counted,
    frames: &'a Frames,
    split: &'a mut usize,
    later_splits: &'a mut [usize; 2],
}

/// A frame that moves a row at a time looks for cancellation once in this many.
const CHECK_EVERY: usize = 64;

impl<'a> Sliding<'a> {
    /// Computes each frame's partial from `leaf` and `merge`, and returns `finish` of each.
    fn fold<P: Copy, T: ArrowPrimitiveType>(
        &mut self,
        leaf: impl Fn(usize) -> P,
        merge: impl Fn(P, P) -> P,
        finish: impl Fn(P) -> Option<T::Native>,
    ) -> PrimitiveArray<T> {
        let fold = ClosureFold { counted: &self.counted, leaf, merge };
        let mut slider = Slider::new(&fold, *self.split);
        let values = match self.frames.width {
            1 => mostly_valid(
                self.frames.pieces.iter().map(|rows| finish(slider.partial(rows.clone())?)),
            ),
            _ => {
                let mut others = self.later_splits.map(|split| Slider::new(&fold, split));
                let mut partial = |pieces: &[Range<usize>]| {
                    let later = others.iter_mut().zip(&pieces[1..]);
                    later.fold(slider.partial(pieces[0].clone()), |earlier, (slider, rows)| {
                        fold.merge(earlier, slider.partial(rows.clone()))
                    })
                };
                let values =
                    mostly_valid(self.frames.iter().map(|pieces| finish(partial(pieces)?)));
                *self.later_splits = others.map(|slider| slider.split());
                values
            }
        };
        *self.split = slider.split();
        values
    }

    /// For each frame, the first row that counts and has the least of the `ranks`.
    fn least(&mut self, ranks: &[i64]) -> UInt32Array {
        let lesser = |earlier: (i64, u32), later: (i64, u32)| {
            if later.0 < earlier.0 { later } else { earlier }
        };
        self.fold(|row| (ranks[row], row as u32), lesser, |(_, row)| Some(row))
    }

    /// How many rows of each frame count.
    fn counts(&self) -> Int64Array {
        let each = |count: &dyn Fn(&Range<usize>) -> i64| {
            Int64Array::from_iter_values(
                self.frames.iter().map(|pieces| pieces.iter().map(count).sum()),
            )
        };
        let Some(nulls) = &self.counted.0 else { return each(&|rows| rows.len() as i64) };
        let totals = nulls.iter().scan(0, |total, counts| {
            *total += i64::from(counts);
            Some(*total)
        });
        let before: Vec<i64> = [0].into_iter().chain(totals).collect();
        each(&|rows| before[rows.end] - before[rows.start])
    }

    /// An empty set, which will keep each frame's values of `column` in order.
    fn sorted<'c>(&self, column: &'c [f64]) -> OrderStatistics<'c> {
        OrderStatistics::new(column, self.frames.pieces.iter().map(Range::len).max().unwrap_or(0))
    }

    /// Updates `state` to hold the rows of each frame in turn, and calls `read` on it.
    fn track<S: Tracker, T: ArrowPrimitiveType>(
        &self,
        mut state: S,
        read: impl Fn(&S) -> Option<T::Native>,
    ) -> Result<PrimitiveArray<T>> {
        let outside = |rows: Range<usize>, other: &Range<usize>| {
            let before = rows.start..rows.end.min(other.start);
            let after = rows.start.max(other.end)..rows.end;
            before.chain(after).filter(|&row| self.counted.has(row))
        };
        let mut held: &[Range<usize>] = &[0..0, 0..0, 0..0];
        let mut outcome = Ok(());
        let each = |pieces: &'a [Range<usize>]| {
            outcome.as_ref().ok()?;
            if let ([old], [new]) = (held, pieces)
                && !old.is_empty()
                && *new == (old.start + 1..old.end + 1)
                && self.counted.has(old.start)
                && self.counted.has(old.end)
                && !old.end.is_multiple_of(CHECK_EVERY)
            {
                state.replace(old.start, old.end);
                held = pieces;
                return read(&state);
            }
            outcome = check_cancelled();
            for (old, new) in held.iter().zip(pieces) {
                outside(old.clone(), new).for_each(|row| state.remove(row));
            }
            for (old, new) in held.iter().zip(pieces) {
                outside(Range::clone(new), old).for_each(|row| state.insert(row));
            }
            held = pieces;
            read(&state)
        };
        let values = mostly_valid(self.frames.iter().map(each));
        outcome.map(|()| values)
    }
}

/// The aggregates for which `DISTINCT` changes nothing.
const IGNORE_COPIES: [&str; 7] =
    ["min", "max", "bool_and", "bool_or", "bit_and", "bit_or", "any_value"];

/// Each row's rank among the distinct `values`, as [`OrderStatistics`] takes it, and one row of each
/// rank.
fn float_ranks(values: &ArrayRef) -> Result<(Vec<f64>, Vec<u32>)> {
    let (ranks, heads) = ranked(&encoded(values)?.1);
    Ok((ranks.into_iter().map(|rank| rank as f64).collect(), heads))
}

fn floats(values: &ArrayRef) -> Result<ScalarBuffer<f64>> {
    Ok(cast(values, &DataType::Float64)?.as_primitive::<Float64Type>().values().clone())
}

impl FramedRows<'_> {
    /// Each frame's value, if there is a kernel for the aggregate. The splits are those of the
    /// [`Slider`] of each piece of the frame.
    pub fn slide(
        &self,
        aggregate: &AggregateFunctionExpr,
        split: &mut usize,
        later_splits: &mut [usize; 2],
    ) -> Result<Option<ArrayRef>> {
        let passing = self.passing.cloned().map(NullBuffer::new);
        let counted = self.arguments.iter().fold(passing, |counted, values| {
            NullBuffer::union(counted.as_ref(), values.logical_nulls().as_ref())
        });
        let mut sliding =
            Sliding { counted: Counted(counted), frames: self.frames, split, later_splits };
        let name = aggregate.fun().name();
        let values = &self.arguments[0];
        let key = &self.arguments[self.arguments.len() - 1];
        let rows: UInt32Array = match name {
            "count" if aggregate.is_distinct() && self.arguments.len() == 1 => {
                let counts: Int64Array =
                    sliding.track(ValueCounts::new(values)?, |tally| Some(tally.distinct))?;
                return Ok(Some(Arc::new(counts)));
            }
            _ if values.data_type().is_null() => return Ok(None),
            "sum" | "avg" if aggregate.is_distinct() => return of_distinct(name, values, &sliding),
            _ if aggregate.is_distinct() && !IGNORE_COPIES.contains(&name) => return Ok(None),
            "count" | "regr_count" => return Ok(Some(Arc::new(sliding.counts()))),
            "any_value" => sliding.fold(|row| row as u32, |first, _| first, Some),
            "min" | "bool_and" | ARG_MIN => sliding.least(&in_order(key)?),
            "max" | "bool_or" | ARG_MAX => {
                sliding.least(&in_order(key)?.iter().map(|rank| !rank).collect::<Vec<_>>())
            }
            "mode" => sliding.track(Commonest::new(values)?, Commonest::row)?,
            _ if let Some(quantile) = DiscreteQuantile::of(aggregate)? => {
                let (ranks, heads) = float_ranks(values)?;
                sliding.track(sliding.sorted(&ranks), |held| {
                    Some(heads[held.nth(quantile.rank(held.count())?) as usize])
                })?
            }
            _ if values.data_type().is_floating() => {
                return self.of_floats(aggregate, &mut sliding);
            }
            _ => return exact(name, values, &mut sliding),
        };
        Ok(Some(take(&canonical(values), &rows, None)?))
    }

    fn of_floats(
        &self,
        aggregate: &AggregateFunctionExpr,
        sliding: &mut Sliding<'_>,
    ) -> Result<Option<ArrayRef>> {
        let name = aggregate.fun().name();
        let values = floats(&self.arguments[0])?;
        let moments = |row: usize| Moments::of(values[row]);
        let time = &self.arguments[self.arguments.len() - 1];
        let results: Float64Array = if matches!(name, "sum" | "avg" | "regr_avgy" | "regr_avgx") {
            let values = if name == "regr_avgx" { floats(&self.arguments[1])? } else { values };
            let divisor = |sum: FloatSum| if name == "sum" { 1.0 } else { sum.count as f64 };
            sliding.fold(
                |row| FloatSum::of(values[row]),
                FloatSum::merge,
                |sum| Some(sum.total() / divisor(sum)),
            )
        } else if let Some(spread) = Dispersion::named(name) {
            sliding.fold(moments, Moments::merge, |moments| {
                spread.of(moments.count as u64, moments.squares())
            })
        } else if name == "product" {
            sliding.fold(|row| values[row], |earlier, later| earlier * later, Some)
        } else if name == "skewness" {
            sliding.fold(moments, Moments::merge, Moments::skewness)
        } else if let Some(finish) = of_pairs(name) {
            let others = floats(&self.arguments[1])?;
            sliding.fold(|row| Comoments::of(others[row], values[row]), Comoments::merge, finish)
        } else if matches!(name, "kurtosis" | "kurtosis_pop") {
            sliding.fold(
                |row| FourMoments::of(values[row]),
                FourMoments::merge,
                |moments| excess_kurtosis(name, moments.count(), moments.standardized()?),
            )
        } else if let Some(statistic) = OrderStatistic::of(aggregate)? {
            let values = floats(&canonical(&self.arguments[0]))?;
            sliding.track(sliding.sorted(&values), |held| {
                statistic.among(held.count(), |index| held.nth(index))
            })?
        } else if let Some(weighting) =
            Weighting::of(name, &aggregate.expressions(), time.data_type())?
        {
            let positions = match (weighting.decay, self.passing) {
                (Decay::HalfLife(_), _) => ticks(time)?.values().clone(),
                (_, None) => (0..values.len() as i64).collect(),
                (_, Some(passing)) => passing
                    .iter()
                    .scan(0, |count, passes| {
                        *count += i64::from(passes);
                        Some(*count)
                    })
                    .collect(),
            };
            sliding.fold(
                |row| Decayed::of(values[row], positions[row]),
                |earlier, later| weighting.decay.merge(earlier, later),
                |sums| weighting.finish(sums),
            )
        } else {
            return Ok(None);
        };
        Ok(Some(canonical(&(Arc::new(results) as ArrayRef))))
    }
}

/// Whole numbers, decimals and elapsed times, as decimals. `None` for any other type.
fn digits(values: &ArrayRef) -> Result<Option<Decimal128Array>> {
    const WHOLE: DataType = DataType::Decimal128(38, 0);
    let digits = match values.data_type() {
        DataType::Decimal128(..) => values.clone(),
        DataType::Duration(_) => exactly(&(Arc::new(ticks(values)?) as ArrayRef), &WHOLE)?,
        whole if whole.is_integer() => exactly(values, &WHOLE)?,
        _ => return Ok(None),
    };
    Ok(Some(digits.as_primitive().clone()))
}

/// `sum(DISTINCT)` and `avg(DISTINCT)`.
fn of_distinct(name: &str, values: &ArrayRef, sliding: &Sliding<'_>) -> Result<Option<ArrayRef>> {
    let tally = ValueCounts::new(values)?;
    if values.data_type().is_floating() {
        let column = floats(values)?;
        let start = Distinct { values: tally, total: FloatTotal::new(&column) };
        let results: Float64Array = sliding.track(start, |Distinct { values, total }| {
            let divisor = if name == "sum" { 1.0 } else { values.distinct as f64 };
            (values.distinct > 0).then(|| total.sum() / divisor)
        })?;
        return Ok(Some(canonical(&(Arc::new(results) as ArrayRef))));
    }
    let Some(digits) = digits(values)?.filter(|_| values.data_type().is_decimal()) else {
        return Ok(None);
    };
    let total = IntegerTotal { column: digits.values(), sum: i256::ZERO };
    let start = Distinct { values: tally, total };
    // A sum past 128 bits has more digits than any type, and is refused below.
    let sum = |Distinct { values, total }: &Distinct<IntegerTotal<'_>>| {
        (values.distinct > 0).then(|| total.sum.to_i128().unwrap_or(i128::MAX))
    };
    if name == "avg" {
        let means: Float64Array = sliding.track(start, |held| {
            decimal_mean(sum(held)? as f64, held.values.distinct as u64, digits.scale())
        })?;
        return Ok(Some(Arc::new(means)));
    }
    let sums: Decimal128Array = sliding.track(start, sum)?;
    sums.validate_decimal_precision(38)?;
    Ok(Some(Arc::new(sums.with_precision_and_scale(38, digits.scale())?)))
}

/// The aggregates of whole numbers, decimals and elapsed times.
fn exact(name: &str, values: &ArrayRef, sliding: &mut Sliding<'_>) -> Result<Option<ArrayRef>> {
    let given = values.data_type();
    let Some(digits) = digits(values)? else { return Ok(None) };
    let leaf = |row| digits.value(row);
    // A sum that saturates has more digits than any type, and is refused below.
    let add = |earlier: (i128, u64), later: (i128, u64)| {
        (earlier.0.saturating_add(later.0), earlier.1 + later.1)
    };
    let results: Decimal128Array = match name {
        "avg" if given.is_decimal() => {
            let mean = |(sum, count): (i128, u64)| decimal_mean(sum as f64, count, digits.scale());
            return Ok(Some(Arc::new(sliding.fold::<_, Float64Type>(
                |row| (leaf(row), 1),
                add,
                mean,
            ))));
        }
        "avg" => {
            sliding.fold(|row| (leaf(row), 1), add, |(sum, count)| Some(sum / i128::from(count)))
        }
        "median" => {
            let (ranks, heads) = float_ranks(values)?;
            sliding.track(sliding.sorted(&ranks), |held| {
                let at = |index| leaf(heads[held.nth(index) as usize] as usize);
                median_of_digits(held.count(), at)
            })?
        }
        "sum" => sliding.fold(leaf, i128::saturating_add, Some),
        "bit_and" => sliding.fold(leaf, |earlier, later| earlier & later, Some),
        "bit_or" => sliding.fold(leaf, |earlier, later| earlier | later, Some),
        "bit_xor" => sliding.fold(leaf, |earlier, later| earlier ^ later, Some),
        _ => return Ok(None),
    };
    results.validate_decimal_precision(38)?;
    let results: ArrayRef = Arc::new(results.with_precision_and_scale(38, digits.scale())?);
    Ok(Some(if given.is_numeric() { results } else { Arc::new(ticks(&results)?) }))
}
