//! Marking a plan with what the user wrote, so that a refusal can underline it.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion_expr::LogicalPlan;
use sqlparser::ast::{Expr, Query, Spanned, Visit, Visitor};
use sqlparser::tokenizer::Span;

use super::Binder;
use super::scope::Scope;
use crate::functions::{self, BUILT_IN};
use crate::plan::{Site, What};
use crate::run::lock;
use crate::syntax::Quote;

/// The calls in a `SELECT` that may look beyond their row, but not those of its subqueries.
#[derive(Default)]
struct Calls {
    found: Vec<Expr>,
    queries: usize,
}

impl Visitor for Calls {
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
        if let (Expr::Function(call), 1) = (expr, self.queries) {
            let name = call.name.to_string();
            let is_volatile =
                BUILT_IN.scalar.get(&name).is_some_and(|own| functions::is_volatile(own));
            if call.over.is_some()
                || functions::is_aggregate(&name)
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

    /// `plan`, marked if it is being inspected. What we wrote ourselves has no place to mark.
    pub fn with_span(&self, plan: LogicalPlan, what: What, span: Span) -> LogicalPlan {
        match self.state.environment.inspects && span != Span::empty() {
            true => Site::plan(plan, what, self.quote(span)),
            false => plan,
        }
    }

    /// For [`What::Select`]. The names in `query` have been resolved.
    pub fn calls(&mut self, query: &Query, scope: &Arc<Scope>) -> Vec<(String, Quote)> {
        let mut calls = Calls::default();
        if self.state.environment.inspects {
            _ = query.visit(&mut calls);
        }
        let named = |call: Expr| {
            let Expr::Function(function) = &call else { return None };
            let span = Some(function.name.span()).filter(|span| *span != Span::empty())?;
            let planned =
                self.within(scope, |context| context.sql_to_expr(call, scope.schema())).ok()?;
            // `count(*)` goes by two names.
            Some(
                [planned.clone(), planned.unalias()]
                    .map(|own| (own.schema_name().to_string(), self.quote(span))),
            )
        };
        calls.found.into_iter().filter_map(named).flatten().collect()
    }
}
