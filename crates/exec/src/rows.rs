//! The operators that take rows as they come. All keep their input's order, and hold nothing.

use std::sync::Arc;

use arrow::array::Int64Array;
use arrow::buffer::BooleanBuffer;
use thence_error::Result;
use thence_functions::exactly;
use thence_runtime::{ready, then};

use crate::batch::BatchColumn;
use crate::context::ScanContext;
use crate::expression::Expression;
use crate::node::{Batches, NodeColumn, Operator};
use crate::{Batch, Node, QueryContext};

fn stepped<'s, 'a>(node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
    let query = cx.query;
    Ok(then(node.inputs[0].scan(cx)?, move |batch| node.operator.step(node, batch, query)))
}

pub struct Filter {
    pub test: Expression,
    /// The conditions that `AND` joins in the test, unless one may fail or depends on chance.
    pub parts: Vec<Expression>,
}

impl Filter {
    pub fn node(self, input: Node) -> Node {
        let outputs = input.moved();
        let size = input.size.filter(|_| !self.test.is_volatile);
        Node::new(format!("Filter: {}", self.test.text), self, vec![input], outputs).sized(size)
    }

    /// Tests the parts in turn. Rows are removed in between only once few are left, as that copies them.
    fn by_parts<'a>(&self, node: &Node, mut batch: Batch<'a>) -> Result<Batch<'a>> {
        let mut keep = BooleanBuffer::new_set(batch.rows);
        for part in &self.parts {
            if 16 * keep.count_set_bits() < batch.rows {
                batch = batch.keep(keep, node.types())?;
                keep = BooleanBuffer::new_set(batch.rows);
            }
            keep = &keep & &part.truths(&batch)?;
        }
        batch.keep(keep, node.types())
    }
}

impl Operator for Filter {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        stepped(node, cx)
    }

    fn step<'a>(
        &self,
        node: &Node,
        mut batch: Batch<'a>,
        query: &QueryContext,
    ) -> Result<Batch<'a>> {
        if !self.parts.is_empty() {
            return self.by_parts(node, batch);
        }
        let keep = batch.attempt(
            query.rejected_rows(),
            |batch| self.test.test(batch),
            |error, row| self.test.locate_error(error, row),
        )?;
        batch.filter(&keep)
    }
}

/// Computes some columns, which go after the input's, and then picks from them all.
pub struct Project {
    pub computed: Vec<Expression>,
    pub picked: Vec<usize>,
}

impl Project {
    pub fn node(input: Node, computed: Vec<Expression>, picked: Vec<usize>, label: String) -> Node {
        if computed.is_empty() && picked.iter().copied().eq(0..input.outputs.len()) {
            return input;
        }
        let output = |&index: &usize| match index.checked_sub(input.outputs.len()) {
            Some(computed_index) => NodeColumn::new(&computed[computed_index].data_type),
            None => input.outputs[index].clone(),
        };
        let outputs = picked.iter().map(output).collect();
        let size =
            input.size.filter(|_| !computed.iter().any(|expr| expr.is_volatile)).map(|mut size| {
                let width: usize = computed
                    .iter()
                    .map(|expr| expr.data_type.primitive_width().unwrap_or(24))
                    .sum();
                size.bytes = size.bytes.saturating_add(size.rows.saturating_mul(width as u64));
                size
            });
        Node::new(label, Self { computed, picked }, vec![input], outputs).sized(size)
    }

    /// Builds a projection that keeps only some of the input's columns, in any order.
    pub fn pick(input: Node, picked: Vec<usize>) -> Node {
        Self::node(input, Vec::new(), picked, String::new())
    }
}

impl Operator for Project {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        stepped(node, cx)
    }

    fn step<'a>(&self, _: &Node, mut batch: Batch<'a>, query: &QueryContext) -> Result<Batch<'a>> {
        // The error is that of the first row to fail, whichever expression fails on it.
        let compute = |batch: &Batch<'a>| {
            self.computed.iter().map(|expr| expr.evaluate(batch)).collect::<Result<Vec<_>>>()
        };
        let locate_error = |error, row: &Batch<'a>| match self
            .computed
            .iter()
            .find(|expr| expr.evaluate(row).is_err())
        {
            Some(expr) => expr.locate_error(error, row),
            None => error,
        };
        let computed = batch.attempt(query.rejected_rows(), compute, locate_error)?;
        batch.columns.extend(computed.into_iter().map(BatchColumn::Array));
        batch.columns = self.picked.iter().map(|&index| batch.columns[index].clone()).collect();
        Ok(batch)
    }
}

pub struct Limit {
    pub skip: usize,
    pub fetch: usize,
}

impl Operator for Limit {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let Self { mut skip, mut fetch } = *self;
        if fetch == 0 {
            return Ok(ready(std::iter::empty()));
        }
        let mut batches = Some(cx.workers.run(node.inputs[0].scan(cx)?));
        Ok(ready(std::iter::from_fn(move || {
            let next = batches.as_mut()?.next()?.and_then(|batch| {
                let start = skip.min(batch.rows);
                let count = fetch.min(batch.rows - start);
                skip -= start;
                fetch -= count;
                batch.slice(start..start + count)
            });
            batches.take_if(|_| fetch == 0);
            Some(next)
        })))
    }
}

/// `row_number() OVER ()`, as a last column.
pub struct RowNumber;

impl Operator for RowNumber {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let mut next = 1;
        Ok(ready(cx.workers.run(node.inputs[0].scan(cx)?).map(move |batch| {
            let mut batch = batch?;
            let numbers = Int64Array::from_iter_values(next..next + batch.rows as i64);
            next += batch.rows as i64;
            let declared = &node.outputs[batch.columns.len()].data_type;
            batch.columns.push(BatchColumn::Array(exactly(&(Arc::new(numbers) as _), declared)?));
            Ok(batch)
        })))
    }
}

/// `UNION ALL`: the rows of each input in turn.
pub struct Union;

impl Operator for Union {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let each = node.inputs.iter().flat_map(move |input| {
            input.scan(cx).unwrap_or_else(|error| ready([Err(error)].into_iter()))
        });
        Ok(then(Box::new(each), |batch| conform(batch, node)))
    }
}

/// Casts a batch to a node's exact types, which may differ from the batch's in the names of nested
/// fields.
pub fn conform<'a>(batch: Batch<'a>, node: &Node) -> Result<Batch<'a>> {
    let columns = batch
        .columns
        .iter()
        .zip(node.types())
        .map(|(column, to)| Ok(BatchColumn::Array(exactly(&column.array()?, to)?)));
    Ok(Batch { columns: columns.collect::<Result<_>>()?, ..batch })
}
