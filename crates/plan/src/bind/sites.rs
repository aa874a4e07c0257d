//! Marking a plan with what the user wrote, so that a refusal can underline it.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion_expr::LogicalPlan;
use sqlparser::ast::{Expr, OrderBy, Query, Select, Spanned, Visit, Visitor};
use sqlparser::tokenizer::Span;
use thence_error::lock;
use thence_functions::BUILT_IN;
use thence_parser::Quote;

use super::Binder;
use super::scope::Scope;
use crate::logical::wide::ColumnIndex;
use crate::logical::{Site, What};

/// The calls in a `SELECT` that may look beyond their row, but not those of its subqueries.
#[derive(Default)]
struct CallFinder {
    found: Vec<Expr>,
    queries: usize,
}

impl Visitor for CallFinder {
    type Break = ();

    fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.queries += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.queries -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        if let (Expr::Function(call), 0) = (expr, self.queries) {
            let name = call.name.to_string();
            let is_volatile = BUILT_IN
                .scalar
                .get(&name)
                .is_some_and(|function| thence_functions::is_volatile(function));
            if call.over.is_some()
                || thence_functions::is_aggregate(&name)
                || is_volatile
                || !BUILT_IN.has(&name)
            {
                self.found.push(expr.clone());
            }
        }
        ControlFlow::Continue(())
    }
}

impl Binder<'_> {
    pub fn quote(&self, span: Span) -> Quote {
        Quote { text: lock(&self.state.text).clone(), span, string: None }
    }

    /// Marks `plan` with its span if it is being inspected. Generated SQL has no span to mark.
    pub fn with_span(&self, plan: LogicalPlan, what: What, span: Span) -> LogicalPlan {
        match self.state.environment.inspects && span != Span::empty() {
            true => Site::plan(plan, what, self.quote(span)),
            false => plan,
        }
    }

    /// Returns the name and location of each call that may look beyond its row, for
    /// [`What::Select`]. The names in `select` have been resolved.
    pub fn calls(
        &mut self,
        select: &Select,
        order_by: Option<&OrderBy>,
        scope: &Arc<Scope>,
    ) -> Vec<(String, Quote)> {
        if !self.state.environment.inspects {
            return Vec::new();
        }
        let mut calls = CallFinder::default();
        _ = select.visit(&mut calls);
        _ = order_by.map(|keys| keys.visit(&mut calls));
        let columns = ColumnIndex::new(scope.schema());
        let named = |call: Expr| {
            let Expr::Function(function) = &call else { return None };
            let span = Some(function.name.span()).filter(|span| *span != Span::empty())?;
            let planned = self.plan_among(call, scope, &columns)?;
            // `count(*)` goes by two names.
            Some(
                [planned.clone(), planned.unalias()]
                    .map(|expr| (expr.schema_name().to_string(), self.quote(span))),
            )
        };
        calls.found.into_iter().filter_map(named).flatten().collect()
    }
}
