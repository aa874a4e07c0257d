//! `EXPLAIN` and `EXPLAIN ANALYZE`.

use std::time::Instant;

use datafusion_expr::LogicalPlan;
use thence_error::Result;
use thence_functions::tidy;
use thence_runtime::then;

use crate::{Batch, Compiler, ExplainDetail, Outcome, Runner};

/// `EXPLAIN`: lists the operators, outermost first. With `analyze` it runs them, and counts each
/// one's rows.
pub fn explain(plan: &LogicalPlan, runner: &Runner, analyze: bool) -> Result<Outcome> {
    let root = Compiler::new(runner, None).compile(plan)?;
    let started = Instant::now();
    let mut footer = String::new();
    if analyze {
        let ((), query) = runner.run(&root, |root, cx| {
            cx.workers
                .run(then(root.scan(cx)?, |batch: Batch| batch.record()))
                .try_for_each(|batch| batch.map(drop))
        })?;
        let seconds = started.elapsed().as_secs_f64();
        let spilled = query.spill_budget.spilled() >> 20;
        footer.extend(
            runner.retries.reasons().iter().map(|reason| format!("started again: {reason}\n")),
        );
        footer += &format!("{seconds:.3} s, {spilled} MB spilled\n");
    }
    let detail = if analyze { ExplainDetail::RowCounts } else { ExplainDetail::Labels };
    Ok(Outcome {
        text: Some([tidy(&root.explain(0, detail)), footer].concat()),
        notices: root.all().into_iter().flat_map(|node| node.operator.notices()).collect(),
        ..Outcome::default()
    })
}
