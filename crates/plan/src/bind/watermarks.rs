//! What a `SELECT` may ask of its stream: `watermark()`, and a `TRIGGER`.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion_common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion_expr::{Expr, Extension, LogicalPlan};
use sqlparser::ast;
use sqlparser::ast::{Select, visit_expressions};
use thence_error::{ErrorCode, Result, query_error};
use thence_functions::MapDataFusionError;
use thence_parser::clauses::Trigger;
use thence_parser::terms;

use super::Binder;
use super::nodes::project;
use super::scope::Scope;
use crate::logical;
use crate::logical::{Site, Triggered, Triggers, WATERMARK, Watermarked, What, carrying};

pub fn is_call(expr: &ast::Expr) -> bool {
    terms::as_call(expr).is_some_and(|(name, arguments)| {
        name.value.eq_ignore_ascii_case("watermark") && arguments.is_empty()
    })
}

/// If `plan` is where a watermark is set, returns it with the [`WATERMARK`] column added.
fn showing(plan: &LogicalPlan) -> Result<Option<LogicalPlan>> {
    if let Some(watermarked) = logical::extension::<Watermarked>(plan) {
        let node =
            Arc::new(Watermarked { shows: true, ..watermarked.clone() }.settled().map_df_err()?);
        return Ok(Some(LogicalPlan::Extension(Extension { node })));
    }
    // In a stream a source has its watermark already, and in a batch it is given one now.
    let Some(Site { input, mark }) = Site::of(plan) else { return Ok(None) };
    let What::Source(source) = &mark.what else { return Ok(None) };
    let Some((time, pace)) = source.watermark(input)?.filter(|_| {
        input
            .exists(|node| Ok(logical::extension::<Watermarked>(node).is_some()))
            .is_ok_and(|found| !found)
    }) else {
        return Ok(None);
    };
    let shown = Watermarked {
        shows: true,
        is_declared: true,
        ..Watermarked::new(input.clone(), time, pace)
    };
    plan.with_new_exprs(Vec::new(), vec![shown.plan()?]).map_df_err().map(Some)
}

fn aggregates(plan: &LogicalPlan) -> usize {
    let mut count = 0;
    _ = plan.apply(|node| {
        count += usize::from(matches!(node, LogicalPlan::Aggregate(_)));
        Ok(TreeNodeRecursion::Continue)
    });
    count
}

impl Binder<'_> {
    /// Adds to `from` what `select` needs of a stream: the watermark column and the triggers. Takes
    /// the `TRIGGER` out of `select`, and returns its span too.
    pub fn prepared(
        &mut self,
        select: &mut Select,
        from: Arc<Scope>,
    ) -> Result<(Arc<Scope>, Option<sqlparser::tokenizer::Span>)> {
        let mut plan = from.plan.clone();
        let mut span = None;
        let watermark_call = visit_expressions(&*select, |expr| {
            if is_call(expr) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        if let Some(wider) = watermark_call
            .break_value()
            .map(|()| carrying(&plan, WATERMARK, &showing))
            .transpose()?
            .flatten()
        {
            // The watermark column has no table name, so that `t.*` does not include it.
            let bare = |column: datafusion_common::Column| {
                if column.name == WATERMARK {
                    Expr::Column(column).alias(WATERMARK)
                } else {
                    Expr::Column(column)
                }
            };
            plan =
                project(wider.clone(), wider.schema().columns().into_iter().map(bare).collect())?;
        }
        if let Some(trigger) = Trigger::take(select)? {
            let Trigger { on_watermark, counting, .. } = trigger;
            if self.state.environment.inputs.is_live() && !self.state.environment.inspects {
                plan =
                    Triggered { input: plan, triggers: Triggers { on_watermark, counting } }.plan();
            }
            span = Some(trigger.span);
        }
        Ok((
            if span.is_none() && watermark_call.is_continue() {
                from
            } else {
                Scope::showing(plan, from.visible.clone())
            },
            span,
        ))
    }
}

/// Fails unless `select` groups the rows of `from`.
pub fn check_trigger(select: &LogicalPlan, from: &LogicalPlan) -> Result<()> {
    if aggregates(select) > aggregates(from) {
        Ok(())
    } else {
        Err(query_error("TRIGGER belongs after a GROUP BY, or an aggregate")
            .coded(ErrorCode::Grouping))
    }
}
