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
use crate::error::{Ours, Point, wrong};
use crate::plan::{self, AsOf, Site, Triggered, Triggers, WATERMARK, Watermarked, What};
use crate::syntax::{marks, terms};

pub fn is_call(expr: &ast::Expr) -> bool {
    terms::as_call(expr).is_some_and(|(name, arguments)| {
        name.value.eq_ignore_ascii_case("watermark") && arguments.is_empty()
    })
}

fn shown(plan: &LogicalPlan) -> Option<Expr> {
    plan.schema().columns().into_iter().find(|own| own.name == WATERMARK).map(Expr::Column)
}

/// The same rows with [`WATERMARK`] among their columns, if their leftmost table has one.
fn showing(plan: &LogicalPlan) -> Result<Option<LogicalPlan>> {
    let site = Site::of(plan).map(|site| &site.mark.what);
    let keeps_rows = site.is_some() || plan::extension::<AsOf>(plan).is_some();
    if shown(plan).is_some() {
        return Ok(Some(plan.clone()));
    } else if let Some(own) = plan::extension::<Watermarked>(plan) {
        let node = Arc::new(Watermarked { shows: true, ..own.clone() }.settled().ours()?);
        return Ok(Some(LogicalPlan::Extension(Extension { node })));
    }
    use LogicalPlan::{Filter, Join, Limit, Projection, Sort, SubqueryAlias, Window};
    if !keeps_rows
        && !matches!(
            plan,
            Filter(_) | Join(_) | Limit(_) | Projection(_) | Sort(_) | SubqueryAlias(_) | Window(_)
        )
    {
        return Ok(None);
    }
    let mut inputs: Vec<LogicalPlan> = plan.inputs().into_iter().cloned().collect();
    inputs[0] = match (showing(&inputs[0])?, site) {
        (Some(input), _) => input,
        (None, Some(What::Source(source))) => match source.watermark(&inputs[0])? {
            Some(own) => Watermarked::plan(inputs[0].clone(), own, true, true)?,
            None => return Ok(None),
        },
        _ => return Ok(None),
    };
    match plan {
        Projection(own) => {
            project(inputs[0].clone(), own.expr.iter().cloned().chain(shown(&inputs[0])).collect())
        }
        _ => plan.with_new_exprs(plan.expressions(), inputs).ours(),
    }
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
        let (mut plan, mut span) = (from.plan.clone(), None);
        let asks = visit_expressions(&*select, |own| {
            if is_call(own) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        if let Some(wider) = asks.break_value().map(|()| showing(&plan)).transpose()?.flatten() {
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
                return Err(wrong("CLUSTER BY is not supported").point(mark.span()));
            };
            let mut value = |own| self.text(terms::plain(own).expect("it was spelled so").clone());
            let (on_watermark, counting) = (value(on_watermark)? == "true", value(counting)?);
            let positive = || wrong("COUNTING takes a positive whole number").point(name.span);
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
        Err(wrong("TRIGGER belongs after a GROUP BY, or an aggregate"))
    }
}
