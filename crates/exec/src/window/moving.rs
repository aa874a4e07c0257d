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
use arrow::datatypes::{DataType, Decimal128Type, Float64Type};
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use thence_error::Result;
use thence_functions::order::canonical;
use thence_functions::{ARG_MAX, ARG_MIN, Weighting, decimal_mean, exactly, ticks};
use thence_kernels::decay::{Decay, Decayed};
use thence_kernels::sliding::{Comoments, FloatSum, Mergeable, Moments, Slider};
use thence_kernels::{KeyTable, OrderStatistics};
use thence_runtime::cancellation::check_cancelled;

use super::frames::RowRanges;
use crate::accumulators::{Dispersion, Quantile, of_pairs};
use crate::keys;
use crate::ordinals::in_order;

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

    /// Updates `state` to hold the rows of each frame in turn, and calls `read` on it.
    fn track<S: Tracker, T: ArrowPrimitiveType>(
        &self,
        mut state: S,
        read: impl Fn(&S, &[Range<usize>]) -> Option<T::Native>,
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
                return read(&state, pieces);
            }
            outcome = check_cancelled();
            for (old, new) in held.iter().zip(pieces) {
                outside(old.clone(), new).for_each(|row| state.remove(row));
            }
            for (old, new) in held.iter().zip(pieces) {
                outside(Range::clone(new), old).for_each(|row| state.insert(row));
            }
            held = pieces;
            read(&state, pieces)
        };
        let values = mostly_valid(self.frames.iter().map(each));
        outcome.map(|()| values)
    }
}

/// A set of rows that any row can enter and leave.
trait Tracker {
    fn insert(&mut self, row: usize);
    fn remove(&mut self, row: usize);

    fn replace(&mut self, old: usize, new: usize) {
        self.remove(old);
        self.insert(new);
    }
}

impl Tracker for OrderStatistics<'_> {
    #[inline]
    fn insert(&mut self, row: usize) {
        Self::insert(self, row);
    }

    #[inline]
    fn remove(&mut self, row: usize) {
        Self::remove(self, row);
    }

    #[inline]
    fn replace(&mut self, old: usize, new: usize) {
        Self::replace(self, old, new);
    }
}

/// How many of a frame's rows have each value.
struct ValueCounts {
    /// An id for each row's value, which equal values share.
    ids: Vec<u32>,
    counts: Vec<u32>,
    distinct: i64,
}

impl ValueCounts {
    fn new(values: &ArrayRef) -> Result<Self> {
        let mut table = KeyTable::default();
        let ids = table.intern(&keys::whole(std::slice::from_ref(values), values.len())?);
        Ok(Self { ids, counts: vec![0; table.count()], distinct: 0 })
    }

    fn count(&self, row: usize) -> u32 {
        self.counts[self.ids[row] as usize]
    }
}

impl Tracker for ValueCounts {
    fn insert(&mut self, row: usize) {
        self.distinct += i64::from(self.count(row) == 0);
        self.counts[self.ids[row] as usize] += 1;
    }

    fn remove(&mut self, row: usize) {
        self.counts[self.ids[row] as usize] -= 1;
        self.distinct -= i64::from(self.count(row) == 0);
    }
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
                    sliding.track(ValueCounts::new(values)?, |tally, _| Some(tally.distinct))?;
                return Ok(Some(Arc::new(counts)));
            }
            _ if aggregate.is_distinct() || values.data_type().is_null() => return Ok(None),
            "count" | "regr_count" => return Ok(Some(Arc::new(sliding.counts()))),
            "any_value" => sliding.fold(|row| row as u32, |first, _| first, Some),
            "min" | "bool_and" | ARG_MIN => sliding.least(&in_order(key)?),
            "max" | "bool_or" | ARG_MAX => {
                sliding.least(&in_order(key)?.iter().map(|rank| !rank).collect::<Vec<_>>())
            }
            // Of values that are equally common, the first in the frame wins.
            "mode" => sliding.track(ValueCounts::new(values)?, |tally, frame| {
                let rows = frame.iter().cloned().flatten().filter(|&row| sliding.counted.has(row));
                rows.rev().max_by_key(|&row| tally.count(row)).map(|row| row as u32)
            })?,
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
        } else if let Some(quantile) = Quantile::of(aggregate)? {
            let values = floats(&canonical(&self.arguments[0]))?;
            let most = self.frames.pieces.iter().map(Range::len).max().unwrap_or(0);
            sliding.track(OrderStatistics::new(&values, most), |held, _| {
                quantile.among(held.count(), |index| held.nth(index))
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

/// The aggregates of whole numbers, decimals and elapsed times.
fn exact(name: &str, values: &ArrayRef, sliding: &mut Sliding<'_>) -> Result<Option<ArrayRef>> {
    const WHOLE: DataType = DataType::Decimal128(38, 0);
    let given = values.data_type();
    let digits = match given {
        DataType::Decimal128(..) => values.clone(),
        DataType::Duration(_) => exactly(&(Arc::new(ticks(values)?) as ArrayRef), &WHOLE)?,
        whole if whole.is_integer() => exactly(values, &WHOLE)?,
        _ => return Ok(None),
    };
    let digits = digits.as_primitive::<Decimal128Type>();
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
