//! One node of a plan, compiled for rows that its caller brings a piece at a time.

use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use datafusion_expr::LogicalPlan;
use thence_files::{Result, ready, then};

use super::join::Join;
use super::node::{Batches, Operator};
use super::rows::conform;
use super::{Batch, Column, Compiler, Engine, Node, QueryContext, ScanContext, exactly, lock};

/// Stands for an input that the caller brings.
#[derive(Clone, Default)]
pub struct Feed(Arc<Mutex<Vec<RecordBatch>>>);

impl Operator for Feed {
    fn scan<'s, 'a>(&'a self, node: &'a Node, _: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        Ok(ready(lock(&self.0).clone().into_iter().map(|batch| conform(batch.into(), node))))
    }

    /// Rows from an earlier release's checkpoint may have other types than the plan now gives them.
    fn step<'a>(&self, node: &Node, mut batch: Batch<'a>, _: &QueryContext) -> Result<Batch<'a>> {
        for (column, to) in batch.columns.iter_mut().zip(node.types()) {
            if let Column::Array(array) = column
                && array.data_type().is_primitive()
                && array.data_type() != to
            {
                *array = exactly(array, to)?;
            }
        }
        Ok(batch)
    }
}

pub struct Piecewise {
    pub root: Node,
    pub job: QueryContext,
    engine: Arc<Engine>,
    feeds: Vec<Feed>,
}

impl Piecewise {
    /// `fed` are those very nodes of `plan`. With `keeps_versions`, an as-of join is a [`Join`].
    /// If only the left side of a join is fed, its right side is read now.
    pub(crate) fn new(
        plan: &LogicalPlan,
        (fed, keeps_versions): (&[&LogicalPlan], bool),
        engine: Arc<Engine>,
    ) -> Result<Self> {
        let feeds: Vec<Feed> = fed.iter().map(|_| Feed::default()).collect();
        let root = Compiler::new(&engine, None)
            .fed(fed.iter().copied().zip(feeds.clone()), keeps_versions)
            .compile(plan)?;
        let job = QueryContext {
            rejected: engine.rejected.clone(),
            ..QueryContext::new(&engine, &root, false)
        };
        let own = Self { root, job, engine, feeds };
        if let Some(join) = own.root.operator::<Join>().filter(|_| fed.len() == 1) {
            join.load(own.collect(&own.root.inputs[1])?, &own.root, &own.job)?;
        }
        Ok(own)
    }

    fn collect(&self, node: &Node) -> Result<Vec<RecordBatch>> {
        let all = self.engine.run(node, |node, cx| {
            cx.workers.run(then(node.scan(cx)?, |batch: Batch| batch.record())).collect()
        });
        Ok(all?.0)
    }

    /// The most rows that a [step](Node::step) makes of one, as far as can be told.
    pub fn fan_out(&self) -> usize {
        self.root.operator::<Join>().map_or(1, Join::fan_out)
    }

    /// The whole result for these inputs.
    pub fn run(&self, inputs: Vec<Vec<RecordBatch>>) -> Result<Vec<RecordBatch>> {
        self.feeds.iter().zip(inputs).for_each(|(feed, batches)| *lock(&feed.0) = batches);
        let result = self.collect(&self.root);
        self.feeds.iter().for_each(|feed| lock(&feed.0).clear());
        result
    }
}
