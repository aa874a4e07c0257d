//! What a `SELECT` may ask of its stream: `watermark()`, and a `TRIGGER`.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion_common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion_expr::{Expr, Extension, LogicalPlan};
use sqlparser::ast::{self, Select, Spanned, visit_expressions};
use thence_files::Result;

use super::Binder;
use super::query::project;
use super::scope::Scope;
use crate::error::{MapDataFusionError, Point, query_error};
use crate::plan::{self, Site, Triggered, Triggers, WATERMARK, Watermarked, What, carrying};
use crate::syntax::{marks, terms};

pub fn is_call(expr: &ast::Expr) -> bool {
    terms::as_call(expr).is_some_and(|(name, arguments)| {
        name.value.eq_ignore_ascii_case("watermark") && arguments.is_empty()
    })
}

/// The same rows and [`WATERMARK`], if this is where a watermark is set.
fn showing(plan: &LogicalPlan) -> Result<Option<LogicalPlan>> {
    if let Some(own) = plan::extension::<Watermarked>(plan) {
        let node = Arc::new(Watermarked { shows: true, ..own.clone() }.settled().map_df_err()?);
        return Ok(Some(LogicalPlan::Extension(Extension { node })));
    }
    // In a stream a source has its watermark already, and in a batch it is given one now.
    let Some(Site { input, mark }) = Site::of(plan) else { return Ok(None) };
    let What::Source(source) = &mark.what else { return Ok(None) };
    let Some(own) = source.watermark(input)?.filter(|_| {
        input
            .exists(|own| Ok(plan::extension::<Watermarked>(own).is_some()))
            .is_ok_and(|found| !found)
    }) else {
        return Ok(None);
    };
    plan.with_new_exprs(Vec::new(), vec![Watermarked::plan(input.clone(), own, true, true)?])
        .map_df_err()
        .map(Some)
}

fn aggregates(plan: &LogicalPlan) -> usize {
    let mut count = 0;
    _ = plan.apply(|own| {
        count += usize::from(matches!(own, LogicalPlan::Aggregate(_)));
        Ok(TreeNodeRecursion::Continue)
    });
    count
}

impl Binder<'_> {
    /// The rows of its `FROM`, with what `select` needs of a stream. Takes its `TRIGGER` out.
    pub fn prepared(
        &mut self,
        select: &mut Select,
        from: Arc<Scope>,
    ) -> Result<(Arc<Scope>, Option<sqlparser::tokenizer::Span>)> {
        let mut plan = from.plan.clone();
        let mut span = None;
        let asks = visit_expressions(&*select, |own| {
            if is_call(own) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        if let Some(wider) =
            asks.break_value().map(|()| carrying(&plan, WATERMARK, &showing)).transpose()?.flatten()
        {
            // With no table's name, `t.*` does not give it.
            let bare = |own: datafusion_common::Column| {
                if own.name == WATERMARK {
                    Expr::Column(own).alias(WATERMARK)
                } else {
                    Expr::Column(own)
                }
            };
            plan =
                project(wider.clone(), wider.schema().columns().into_iter().map(bare).collect())?;
        }
        if let [mark] = &std::mem::take(&mut select.cluster_by)[..] {
            let Some((name, [on_watermark, counting])) = terms::as_call(mark)
                .filter(|(name, _)| marks::name_of(name) == Some(marks::TRIGGER))
            else {
                return Err(query_error("CLUSTER BY is not supported").point(mark.span()));
            };
            let mut value = |own| self.text(terms::plain(own).expect("it was spelled so").clone());
            let on_watermark = value(on_watermark)? == "true";
            let counting = value(counting)?;
            let positive =
                || query_error("COUNTING takes a positive whole number").point(name.span);
            let counting = (counting != "false")
                .then(|| counting.parse().ok().filter(|&own| own > 0).ok_or_else(positive))
                .transpose()?;
            if self.state.environment.inputs.is_live() && !self.state.environment.inspects {
                plan =
                    Triggered { input: plan, triggers: Triggers { on_watermark, counting } }.plan();
            }
            span = Some(name.span);
        }
        Ok((
            if span.is_none() && asks.is_continue() {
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
        Err(query_error("TRIGGER belongs after a GROUP BY, or an aggregate"))
    }
}
