//! `ORDER BY`. Equal rows keep their input order, and memory is that of a [`Sorter`].

use thence_error::Result;
use thence_runtime::then;

use crate::context::ScanContext;
use crate::keys::SortKey;
use crate::node::{Batches, Operator};
use crate::sorter::{Sorter, sort};
use crate::{Batch, Node};

pub struct Sort {
    pub keys: Vec<SortKey>,
    /// How many rows will be read.
    pub most: usize,
}

impl Operator for Sort {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let batches = then(node.inputs[0].scan(cx.coarse(false))?, |batch: Batch<'a>| {
            match batch.rows / 2 > self.most {
                true => sort(&batch.record()?, &self.keys, self.most),
                false => batch.record(),
            }
        });
        Ok(then(
            Sorter::of(batches, cx.job, self.keys.clone())?.finish()?,
            |batch| Ok(batch.into()),
        ))
    }
}
