//! `POSITIONAL JOIN`: rows side by side, with nulls where the shorter side has ended.

use arrow::array::new_null_array;
use thence_error::Result;
use thence_runtime::{ready, then};

use crate::context::ScanContext;
use crate::node::{Batches, Operator};
use crate::{Batch, Node};

pub struct PositionalJoin;

/// One side's rows, to be taken any number at a time.
struct SideCursor<'a, I> {
    node: &'a Node,
    batches: I,
    current: Batch<'a>,
}

impl<'a, I: Iterator<Item = Result<Batch<'a>>>> SideCursor<'a, I> {
    /// How many rows are at hand, or `None` at the end.
    fn fill(&mut self) -> Result<Option<usize>> {
        while self.current.rows == 0 {
            let Some(next) = self.batches.next() else { return Ok(None) };
            self.current = next?;
        }
        Ok(Some(self.current.rows))
    }

    fn take(&mut self, rows: usize) -> Result<Batch<'a>> {
        if self.current.rows == 0 {
            return Ok(Batch::new(
                self.node.types().map(|data_type| new_null_array(data_type, rows)).collect(),
                rows,
            ));
        }
        let taken = self.current.slice(0..rows);
        self.current = self.current.slice(rows..self.current.rows)?;
        taken
    }
}

impl Operator for PositionalJoin {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let side = |node: &'a Node| -> Result<_> {
            let decoded = |batch: Batch<'a>| {
                Ok(Batch { lineage: batch.lineage.clone(), ..batch.record()?.into() })
            };
            Ok(SideCursor {
                node,
                batches: cx.workers.run(then(node.scan(cx)?, decoded)),
                current: Batch::new(Vec::new(), 0),
            })
        };
        let mut left = side(&node.inputs[0])?;
        let mut right = side(&node.inputs[1])?;
        let mut next = move || {
            let Some(rows) = left.fill()?.into_iter().chain(right.fill()?).min() else {
                return Ok(None);
            };
            let mut both = left.take(rows)?;
            both.columns.extend(right.take(rows)?.columns);
            Ok(Some(both))
        };
        Ok(ready(std::iter::from_fn(move || next().transpose())))
    }
}
