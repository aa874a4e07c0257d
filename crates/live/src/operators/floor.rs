//! The column that a watermark is on, and the watermarks that other columns derive from it.

use std::sync::Arc;

use arrow::array::{Array, Int64Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::DataType;
use thence_error::Result;
use thence_exec::{Batch, Expression};
use thence_functions::ticks;
use thence_kernels::{NO_WATERMARK, Pace};

/// The column that a stream's watermark is on.
#[derive(Clone)]
pub struct Base {
    pub name: String,
    pub data_type: DataType,
    pub pace: Pace,
}

/// Maps the base's watermarks to another column's. With no expression they are the same.
#[derive(Clone)]
pub struct Floor(Option<Arc<(Expression, DataType)>>);

impl Floor {
    /// Creates the mapping that evaluates `expression` on values of the `base` column.
    pub fn new(expression: Option<Expression>, base: &Base) -> Self {
        Self(expression.map(|expression| Arc::new((expression, base.data_type.clone()))))
    }

    pub fn of(&self, watermarks: &ScalarBuffer<i64>) -> Result<ScalarBuffer<i64>> {
        let Some((expression, base)) = self.0.as_deref() else { return Ok(watermarks.clone()) };
        let times = match watermarks.contains(&NO_WATERMARK) {
            true => watermarks
                .iter()
                .map(|&watermark| (watermark != NO_WATERMARK).then_some(watermark))
                .collect(),
            false => Int64Array::new(watermarks.clone(), None),
        };
        // A watermark that is below all that the type can hold is as good as none.
        let batch = Batch::new(vec![arrow::compute::cast(&times, base)?], watermarks.len());
        let floors = ticks(&expression.evaluate(&batch)?)?;
        Ok(if floors.null_count() == 0 {
            floors.values().clone()
        } else {
            floors.iter().map(|floor| floor.unwrap_or(NO_WATERMARK)).collect()
        })
    }

    pub fn at(&self, watermark: i64) -> Result<i64> {
        // `i64::MAX` stands for a row with no time, which sorts after every time.
        if self.0.is_none() || watermark == i64::MAX {
            Ok(watermark)
        } else {
            Ok(self.of(&vec![watermark].into())?[0])
        }
    }
}
