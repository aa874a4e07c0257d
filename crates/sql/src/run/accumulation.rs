//! One aggregate, over many groups at once.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, UInt64Array};
use arrow::compute::filter;
use arrow::datatypes::DataType;
use datafusion_expr::{EmitTo, GroupsAccumulator};
use datafusion_physical_expr::GroupsAccumulatorAdapter;
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use thence_files::Result;
use thence_kernels::KeyTable;

use super::expression::exactly;
use super::{Batch, keys};
use crate::error::{Ours, wrong};

pub struct Aggregate {
    /// It never sees a `DISTINCT`, which DataFusion would apply in an order of its own.
    pub function: Arc<AggregateFunctionExpr>,
    pub is_distinct: bool,
    /// The columns of its arguments and then of its `ORDER BY`, each with the type it expects.
    pub arguments: Vec<(usize, DataType)>,
    pub filter: Option<usize>,
    pub data_type: DataType,
    pub text: String,
}

/// An aggregate's share of a batch: its arguments, and the rows that count.
pub type Values = (Vec<ArrayRef>, Option<BooleanArray>);

pub struct Accumulation<'a> {
    aggregate: &'a Aggregate,
    accumulator: Box<dyn GroupsAccumulator>,
    /// For `DISTINCT`, each group and value so far.
    seen: Option<KeyTable>,
}

impl Aggregate {
    pub fn values(&self, batch: &Batch<'_>) -> Result<Values> {
        let arguments =
            self.arguments.iter().map(|(column, to)| exactly(&batch.array(*column)?, to));
        let filter = self
            .filter
            .map(|column| exactly(&batch.array(column)?, &DataType::Boolean))
            .transpose()?;
        Ok((arguments.collect::<Result<_>>()?, filter.map(|filter| filter.as_boolean().clone())))
    }

    pub fn start(&self, is_distinct: bool) -> Result<Accumulation<'_>> {
        let function = self.function.clone();
        let accumulator = match function.groups_accumulator_supported() {
            true => function.create_groups_accumulator().ours()?,
            false => Box::new(GroupsAccumulatorAdapter::new(move || function.create_accumulator())),
        };
        Ok(Accumulation { aggregate: self, accumulator, seen: is_distinct.then(KeyTable::default) })
    }
}

/// The rows that hold the next new id, and the next, and so on. Ids count up from `known`.
pub fn first_appearances(ids: &[u32], mut known: usize) -> BooleanArray {
    let is_new = |&id: &u32| {
        let is_new = id as usize == known;
        known += usize::from(is_new);
        is_new
    };
    BooleanArray::from(ids.iter().map(is_new).collect::<Vec<_>>())
}

impl Accumulation<'_> {
    /// `groups` has each row's group, of `count` in all.
    pub fn add(
        &mut self,
        (arguments, keep): &Values,
        groups: &[usize],
        count: usize,
    ) -> Result<()> {
        let Some(seen) = &mut self.seen else {
            return self.accumulator.update_batch(arguments, groups, keep.as_ref(), count).ours();
        };
        let groups: ArrayRef =
            Arc::new(UInt64Array::from_iter_values(groups.iter().map(|&group| group as u64)));
        let mut arrays = [&arguments[..], &[groups]].concat();
        if let Some(keep) = keep {
            arrays = arrays.iter().map(|array| filter(array, keep)).collect::<Result<_, _>>()?;
        }
        let (known, width) = (seen.count(), self.aggregate.function.expressions().len());
        let identity = [&arrays[..width], &arrays[arguments.len()..]].concat();
        let is_new = first_appearances(&seen.intern(&keys::whole(&identity, 0)?), known);
        let groups = arrays.pop().expect("added above");
        let groups: Vec<usize> = groups
            .as_primitive::<arrow::datatypes::UInt64Type>()
            .values()
            .iter()
            .map(|&g| g as usize)
            .collect();
        self.accumulator.update_batch(&arrays, &groups, Some(&is_new), count).ours()
    }

    pub fn bytes(&self) -> usize {
        self.accumulator.size() + self.seen.as_ref().map_or(0, KeyTable::memory)
    }

    /// A value for each of `count` groups.
    pub fn finish(mut self, count: usize) -> Result<ArrayRef> {
        let Aggregate { arguments, data_type, text, .. } = self.aggregate;
        // An accumulator learns how many groups there are only from rows, and there may be none.
        let none: Vec<_> = arguments
            .iter()
            .map(|(_, data_type)| arrow::array::new_empty_array(data_type))
            .collect();
        self.accumulator
            .update_batch(&none, &[], Some(&Vec::<bool>::new().into()), count)
            .ours()?;
        fitted(&self.accumulator.evaluate(EmitTo::All).ours()?, data_type, text)
    }
}

/// A sum of whole numbers is taken as a decimal, so that it cannot wrap round unseen.
pub fn fitted(values: &ArrayRef, to: &DataType, text: &str) -> Result<ArrayRef> {
    exactly(values, to).map_err(|_| {
        wrong(format!("overflow: {text} is too large for {}", crate::types::name(to)))
            .help("cast its argument to DOUBLE or DECIMAL(38, 0)")
    })
}
