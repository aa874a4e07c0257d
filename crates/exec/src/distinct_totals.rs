//! `sum(DISTINCT)` and `avg(DISTINCT)` over a frame that grows.
//!
//! DataFusion's accumulators add up all the values each time that they are read, in the order of a
//! hash table. This one has the same state, which is a list of the values.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, new_empty_array};
use arrow::compute::{cast, filter};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion_common::{Result, ScalarValue};
use datafusion_expr::Accumulator;
use datafusion_physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion_physical_expr::expressions::Column;
use thence_functions::order::normal;
use thence_functions::types::item_of;

use crate::exact_groups::{ExactGroup, ExactGroups};
use crate::quantiles::{as_list_state, merge_lists};

#[derive(Debug)]
pub struct DistinctTotal {
    data_type: DataType,
    seen: foldhash::HashSet<ScalarValue>,
    /// The accumulator without `DISTINCT`, which is given each value once.
    total: Box<dyn Accumulator>,
}

impl DistinctTotal {
    /// Returns `None` unless `function` is a sum or a mean of distinct values.
    pub fn of(function: &AggregateFunctionExpr) -> Result<Option<Self>> {
        if !function.is_distinct() || !matches!(function.fun().name(), "sum" | "avg") {
            return Ok(None);
        }
        let Some(data_type) = item_of(function.state_fields()?[0].data_type()).cloned() else {
            return Ok(None);
        };
        let schema = Schema::new(vec![Field::new("value", data_type.clone(), true)]);
        let argument = Arc::new(Column::new("value", 0));
        let plain = AggregateExprBuilder::new(Arc::new(function.fun().clone()), vec![argument])
            .schema(schema.into())
            .alias(function.name())
            .build()?;
        let total = match ExactGroups::of(&plain, &data_type) {
            Some(exact) => Box::new(ExactGroup(exact)),
            None => plain.create_accumulator()?,
        };
        Ok(Some(Self { data_type, seen: Default::default(), total }))
    }
}

impl Accumulator for DistinctTotal {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let values = normal(&cast(&values[0], &self.data_type)?);
        let is_new = |row| {
            Ok(values.is_valid(row) && self.seen.insert(ScalarValue::try_from_array(&values, row)?))
        };
        let is_new = (0..values.len()).map(is_new).collect::<Result<Vec<bool>>>()?;
        self.total.update_batch(&[filter(&values, &is_new.into())?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.total.evaluate()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        if self.seen.is_empty() {
            return Ok(as_list_state(new_empty_array(&self.data_type)));
        }
        ScalarValue::iter_to_array(self.seen.iter().cloned()).map(as_list_state)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        merge_lists(self, states)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.seen.capacity() * size_of::<ScalarValue>() + self.total.size()
    }
}
