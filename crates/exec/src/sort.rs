//! `ORDER BY`. Equal rows keep their input order, and memory is that of a [`Sorter`].

use thence_error::Result;
use thence_runtime::then;

use crate::context::{BatchSize, ScanContext};
use crate::keys::SortKey;
use crate::node::{Batches, Operator};
use crate::sorter::{Sorter, sort};
use crate::{Batch, Node};

pub struct Sort {
    pub keys: Vec<SortKey>,
    /// How many rows will be read.
    pub max_rows: usize,
}

impl Operator for Sort {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let batches =
            then(node.inputs[0].scan(cx.with_batches(BatchSize::Small))?, |batch: Batch<'a>| {
                match batch.rows / 2 > self.max_rows {
                    true => sort(&batch.record()?, &self.keys, self.max_rows),
                    false => batch.record(),
                }
            });
        Ok(then(Sorter::of(batches, cx.query, self.keys.clone())?.finish()?, |batch| {
            Ok(batch.into())
        }))
    }
}
