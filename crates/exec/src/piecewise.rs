//! One node of a plan, compiled for rows that its caller brings a piece at a time.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion_expr::LogicalPlan;
use thence_error::{Result, lock};
use thence_runtime::then;

use crate::feed::Feed;
use crate::join::Join;
use crate::{Batch, Compiler, KeptVersions, Node, QueryContext, Runner};

/// A compiled plan in which some inputs are feeds.
pub struct Piecewise {
    pub root: Node,
    pub query: QueryContext,
    runner: Arc<Runner>,
    feeds: Vec<Feed>,
}

impl Piecewise {
    /// Compiles `plan`. `fed` are the nodes within it, compared by address, whose rows the caller
    /// brings. With [`KeptVersions::All`], an as-of join is a [`Join`]. If only the left side of a
    /// join is fed, its right side is read now.
    pub fn new(
        plan: &LogicalPlan,
        fed: &[&LogicalPlan],
        kept_versions: KeptVersions,
        runner: Arc<Runner>,
    ) -> Result<Self> {
        let feeds: Vec<Feed> = fed.iter().map(|_| Feed::default()).collect();
        let root = Compiler::new(&runner, None)
            .fed(fed.iter().copied().zip(feeds.clone()), kept_versions)
            .compile(plan)?;
        let query = QueryContext {
            rejected: runner.rejected.clone(),
            ..runner.context(&root, thence_join::TickWidth::Narrow)
        };
        let piecewise = Self { root, query, runner, feeds };
        if let Some(join) = piecewise.root.operator::<Join>().filter(|_| fed.len() == 1) {
            join.load(
                piecewise.collect(&piecewise.root.inputs[1])?,
                &piecewise.root,
                &piecewise.query,
            )?;
        }
        Ok(piecewise)
    }

    fn collect(&self, node: &Node) -> Result<Vec<RecordBatch>> {
        let result = self.runner.run(node, |node, cx| {
            cx.workers.run(then(node.scan(cx)?, |batch: Batch| batch.record())).collect()
        });
        Ok(result?.0)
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
