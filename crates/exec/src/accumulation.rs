//! Computes one aggregate function over many groups at once.

use std::cmp::Ordering;
use std::hint::select_unpredictable;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, ArrowNativeTypeOp, ArrowPrimitiveType, AsArray, BooleanArray, RecordBatch,
    UInt64Array,
};
use arrow::compute::{concat_batches, filter, filter_record_batch};
use arrow::datatypes::{DataType, Float32Type, Float64Type, UInt64Type};
use datafusion_common::ScalarValue;
use datafusion_expr::{Accumulator, EmitTo, GroupsAccumulator};
use datafusion_functions_aggregate_common::aggregate::groups_accumulator::prim_op::PrimitiveGroupsAccumulator;
use datafusion_physical_expr::GroupsAccumulatorAdapter;
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use thence_error::{Result, query_error};
use thence_functions::order::{canonical, has_sort_form, normal};
use thence_functions::{MapDataFusionError, exactly, external, fit_results};
use thence_kernels::KeyTable;

use crate::accumulators::{Dispersion, Extreme, Regression};
use crate::batch::record;
use crate::distinct_totals::DistinctTotal;
use crate::exact_groups::{ExactGroup, ExactGroups};
use crate::expression::with_types;
use crate::quantiles::{
    DiscreteQuantile, OrderStatistic, SortedDecimals, SortedFloats, SortedValues,
};
use crate::{Batch, keys};

/// A compiled aggregate call: the function, and the input columns that it reads.
#[derive(Clone)]
pub struct Aggregate {
    /// The function, without any `DISTINCT`, which DataFusion would apply in an order of its own.
    pub function: Arc<AggregateFunctionExpr>,
    pub is_distinct: bool,
    /// The columns of its arguments and then of its `ORDER BY`, each with the type it expects.
    pub arguments: Vec<(usize, DataType)>,
    pub filter: Option<usize>,
    pub data_type: DataType,
    pub text: String,
}

/// An aggregate's input from one batch: its arguments, and the mask of its `FILTER`, if any.
pub type AggregateInput = (Vec<ArrayRef>, Option<BooleanArray>);

/// The running state of one [`Aggregate`] for all groups.
pub struct Accumulation {
    aggregate: Aggregate,
    accumulator: Box<dyn GroupsAccumulator>,
    /// For `DISTINCT`, each pair of group and value that has been seen.
    seen: Option<KeyTable>,
    /// The pairs in `seen` as rows, kept only if the state is to be saved.
    kept: Option<Vec<RecordBatch>>,
}

/// How an [`Accumulation`] treats its values and its state.
#[derive(Clone, Copy, Default)]
pub struct AccumulationMode {
    /// Whether a value counts only once in its group.
    pub is_distinct: bool,
    /// Whether [`Accumulation::state`] can save the state.
    pub is_resumable: bool,
}

impl Aggregate {
    pub fn values(&self, batch: &Batch<'_>) -> Result<AggregateInput> {
        // The accumulators compare the values of a median, and the keys of an `ORDER BY`, by their
        // bits.
        let first_compared = match self.function.fun().name() {
            "median" => 0,
            _ => self.arguments.len() - self.function.order_bys().len(),
        };
        let arguments = self.arguments.iter().enumerate().map(|(index, (column, to))| {
            let values = exactly(&batch.array(*column)?, to)?;
            Ok(if index >= first_compared { normal(&values) } else { values })
        });
        let filter = self
            .filter
            .map(|column| exactly(&batch.array(column)?, &DataType::Boolean))
            .transpose()?;
        Ok((arguments.collect::<Result<_>>()?, filter.map(|filter| filter.as_boolean().clone())))
    }

    /// Creates an accumulator for a single group.
    pub fn accumulator(&self) -> Result<Box<dyn Accumulator>> {
        self.exact()
            .map_or_else(|| accumulator(&self.function), |exact| Ok(Box::new(ExactGroup(exact))))
    }

    /// Casts a saved state to the types that the aggregate has now.
    pub fn current_state(&self, state: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
        if self.exact().is_some() {
            Ok(state.to_vec())
        } else {
            current_state(&self.function, state)
        }
    }

    fn exact(&self) -> Option<ExactGroups> {
        ExactGroups::of(&self.function, &self.arguments.first()?.1)
    }

    fn groups_accumulator(&self) -> Result<Box<dyn GroupsAccumulator>> {
        if let Some(exact) = self.exact() {
            return Ok(Box::new(exact));
        }
        let function = self.function.clone();
        let name = self.function.fun().name();
        Ok(match (name, &self.data_type) {
            ("min" | "max", DataType::Float64) => extremes::<Float64Type>(name),
            ("min" | "max", DataType::Float32) => extremes::<Float32Type>(name),
            // Ours of a median is quicker only where it is read again and again.
            _ if function.groups_accumulator_supported()
                && (name == "median" || ours(&function)?.is_none()) =>
            {
                function.create_groups_accumulator().map_df_err()?
            }
            _ => Box::new(GroupsAccumulatorAdapter::new(move || {
                accumulator(&function).map_err(external)
            })),
        })
    }

    /// Starts with no groups.
    pub fn start(&self, mode: AccumulationMode) -> Result<Accumulation> {
        let AccumulationMode { is_distinct, is_resumable } = mode;
        let accumulator = self.groups_accumulator()?;
        let seen = is_distinct.then(KeyTable::default);
        Ok(Accumulation {
            aggregate: self.clone(),
            accumulator,
            seen,
            kept: is_resumable.then(Vec::new),
        })
    }
}

/// `min` or `max` of floats by group. DataFusion's goes wrong at a NaN, and at an infinity. Here
/// NaN is the greatest value, as in a sort.
fn extremes<T: ArrowPrimitiveType + Send>(name: &str) -> Box<dyn GroupsAccumulator> {
    let nan_last = |value: T::Native| {
        if value.partial_cmp(&value).is_none() { T::Native::MAX_TOTAL_ORDER } else { value }
    };
    // In a small group, whether a value is a new extreme cannot be guessed.
    if name == "min" {
        let step = move |best: &mut T::Native, value| {
            *best = select_unpredictable(nan_last(value).is_lt(*best), nan_last(value), *best);
        };
        let groups = PrimitiveGroupsAccumulator::<T, _>::new(&T::DATA_TYPE, step);
        return Box::new(groups.with_starting_value(T::Native::MAX_TOTAL_ORDER));
    }
    let step = move |best: &mut T::Native, value| {
        *best = select_unpredictable(nan_last(value).is_gt(*best), nan_last(value), *best);
    };
    let groups = PrimitiveGroupsAccumulator::<T, _>::new(&T::DATA_TYPE, step);
    Box::new(groups.with_starting_value(T::Native::MIN_TOTAL_ORDER))
}

/// Our own accumulator for an aggregate, if it has one.
fn ours(function: &AggregateFunctionExpr) -> Result<Option<Box<dyn Accumulator>>> {
    let name = function.fun().name();
    let data_type = function.field().data_type().clone();
    Ok(match name {
        "min" | "max" if has_sort_form(&data_type) => {
            let wanted = if name == "min" { Ordering::Less } else { Ordering::Greater };
            Some(Box::new(Extreme {
                wanted,
                best: ScalarValue::try_from(&data_type).map_df_err()?,
            }))
        }
        _ if let Some(regression) = Regression::named(name) => Some(Box::new(regression)),
        "percentile_cont" | "quantile_disc" | "mad" if function.is_distinct() => {
            return Err(query_error("a quantile of DISTINCT values cannot be a window function"));
        }
        "median" if function.is_distinct() => None,
        "median" if matches!(data_type, DataType::Decimal128(..)) => {
            Some(Box::new(SortedDecimals { data_type, digits: Default::default() }))
        }
        "median" if !data_type.is_floating() => None,
        _ if let Some(statistic) = OrderStatistic::of(function)? => {
            Some(Box::new(SortedFloats::new(statistic, data_type)))
        }
        _ if let Some(quantile) = DiscreteQuantile::of(function)? => {
            Some(Box::new(SortedValues::new(quantile, data_type)))
        }
        _ if let Some(total) = DistinctTotal::of(function).map_df_err()? => Some(Box::new(total)),
        _ => Dispersion::named(name)
            .filter(|_| !function.is_distinct())
            .map(|spread| Box::new(spread) as _),
    })
}

/// An accumulator for one group, whose state can be saved.
pub fn accumulator(function: &AggregateFunctionExpr) -> Result<Box<dyn Accumulator>> {
    ours(function)?.map_or_else(|| function.create_accumulator().map_df_err(), Ok)
}

/// Casts a saved state to the types that the aggregate has now. Older checkpoints have unsigned
/// ranks, for example.
pub fn current_state(
    function: &AggregateFunctionExpr,
    state: &[ArrayRef],
) -> Result<Vec<ArrayRef>> {
    let fields = function.state_fields().map_df_err()?;
    let current = |(index, array): (usize, &ArrayRef)| match fields
        .get(index)
        .map(|field| field.data_type())
    {
        Some(to) if !array.data_type().equals_datatype(to) && !array.data_type().is_decimal() => {
            exactly(array, to)
        }
        _ => Ok(array.clone()),
    };
    state.iter().enumerate().map(current).collect()
}

/// Marks the rows where an id appears for the first time. New ids count up from `known`.
pub fn first_appearances(ids: &[u32], mut known: usize) -> BooleanArray {
    let is_new = |&id: &u32| {
        let is_new = id as usize == known;
        known += usize::from(is_new);
        is_new
    };
    BooleanArray::from(ids.iter().map(is_new).collect::<Vec<_>>())
}

impl Accumulation {
    /// Saves two batches: the state of each of `count` groups, and the values seen by `DISTINCT`.
    pub fn state(&mut self, count: usize) -> Result<[RecordBatch; 2]> {
        let state = record(self.accumulator.state(EmitTo::All).map_df_err()?, count)?;
        // Reading the state empties the accumulator, so the state is merged back in.
        self.accumulator = self.aggregate.groups_accumulator()?;
        self.merge(0, &state)?;
        let kept = self.kept.get_or_insert_default();
        let seen = kept.first().map_or(record(Vec::new(), 0), |first| {
            Ok(concat_batches(first.schema_ref(), &*kept)?)
        })?;
        *kept = (seen.num_rows() > 0).then(|| seen.clone()).into_iter().collect();
        Ok([state, seen])
    }

    /// Takes on the state of new groups, which are numbered from `first`.
    fn merge(&mut self, first: usize, state: &RecordBatch) -> Result<()> {
        let count = first + state.num_rows();
        self.accumulator
            .merge_batch(state.columns(), &(first..count).collect::<Vec<_>>(), count)
            .map_df_err()
    }

    /// Adds the groups of a saved [state](Self::state), after the `first` that there are.
    pub fn extend(&mut self, first: usize, [state, seen]: &[RecordBatch; 2]) -> Result<()> {
        if let Some(table) = self.seen.as_mut().filter(|_| seen.num_rows() > 0) {
            let width = seen.num_columns() - 1;
            let types = self.aggregate.arguments[..width].iter().map(|(_, to)| to);
            let mut columns = with_types(seen, types)?.columns().to_vec();
            let groups = columns[width].as_primitive::<UInt64Type>();
            columns[width] = Arc::new(groups.unary::<_, UInt64Type>(|group| group + first as u64));
            table.intern(&keys::whole(&columns, 0)?);
            self.kept.get_or_insert_default().push(record(columns, seen.num_rows())?);
        }
        let current = self.aggregate.current_state(state.columns())?;
        self.merge(first, &record(current, state.num_rows())?)
    }

    /// Adds a batch's values. `groups` has each row's group, and there are `count` groups in all.
    pub fn add(
        &mut self,
        (arguments, keep): &AggregateInput,
        groups: &[usize],
        count: usize,
    ) -> Result<()> {
        let Some(seen) = &mut self.seen else {
            return self
                .accumulator
                .update_batch(arguments, groups, keep.as_ref(), count)
                .map_df_err();
        };
        let groups: ArrayRef =
            Arc::new(UInt64Array::from_iter_values(groups.iter().map(|&group| group as u64)));
        let mut arrays = [&arguments[..], &[groups]].concat();
        if let Some(keep) = keep {
            arrays = arrays.iter().map(|array| filter(array, keep)).collect::<Result<_, _>>()?;
        }
        let known = seen.count();
        let width = self.aggregate.function.expressions().len();
        let identity = [&arrays[..width], &arrays[arguments.len()..]].concat();
        let is_new = first_appearances(&seen.intern(&keys::whole(&identity, 0)?), known);
        if let Some(kept) = self.kept.as_mut().filter(|_| is_new.true_count() > 0) {
            kept.push(filter_record_batch(&record(identity, is_new.len())?, &is_new)?);
        }
        let groups = arrays.pop().expect("added above");
        let groups: Vec<usize> =
            groups.as_primitive::<UInt64Type>().values().iter().map(|&g| g as usize).collect();
        self.accumulator.update_batch(&arrays, &groups, Some(&is_new), count).map_df_err()
    }

    pub fn bytes(&self) -> usize {
        self.accumulator.size() + self.seen.as_ref().map_or(0, KeyTable::memory)
    }

    /// Returns the aggregate's result for each of `count` groups.
    pub fn finish(mut self, count: usize) -> Result<ArrayRef> {
        let Aggregate { arguments, data_type, text, .. } = &self.aggregate;
        // An accumulator learns how many groups there are only from rows, and there may be none.
        let no_rows: Vec<_> = arguments
            .iter()
            .map(|(_, data_type)| arrow::array::new_empty_array(data_type))
            .collect();
        self.accumulator
            .update_batch(&no_rows, &[], Some(&Vec::<bool>::new().into()), count)
            .map_df_err()?;
        let values = self.accumulator.evaluate(EmitTo::All).map_df_err()?;
        fit_results(&canonical(&values), data_type, text)
    }
}
