//! The leaf of a plan whose rows the caller brings.

use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use thence_error::{Result, lock};
use thence_functions::exactly;
use thence_runtime::ready;

use crate::context::ScanContext;
use crate::node::{Batches, Operator};
use crate::rows::conform;
use crate::{Batch, BatchColumn, Node, QueryContext};

/// Stands for an input that the caller brings.
#[derive(Clone, Default)]
pub struct Feed(pub Arc<Mutex<Vec<RecordBatch>>>);

impl Operator for Feed {
    fn scan<'s, 'a>(&'a self, node: &'a Node, _: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        Ok(ready(lock(&self.0).clone().into_iter().map(|batch| conform(batch.into(), node))))
    }

    /// Rows from an earlier release's checkpoint may have other types than the plan now gives them.
    fn step<'a>(&self, node: &Node, mut batch: Batch<'a>, _: &QueryContext) -> Result<Batch<'a>> {
        for (column, to) in batch.columns.iter_mut().zip(node.types()) {
            if let BatchColumn::Array(array) = column
                && array.data_type().is_primitive()
                && array.data_type() != to
            {
                *array = exactly(array, to)?;
            }
        }
        Ok(batch)
    }
}
