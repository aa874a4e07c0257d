//! The calls that can be rewritten only once their arguments' types or values are known.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion_expr::ExprSchemable;
use sqlparser::ast::{Expr, Query, Value, VisitMut, VisitorMut};
use thence_error::{Error, Result};
use thence_functions::{IN_BUSINESS_DAYS, SUMMABLE};
use thence_kernels::BusinessDays;
use thence_parser::terms;

use super::expression::flow;
use super::scope::Scope;
use super::{Binder, json_calls};

fn text(text: String) -> Expr {
    Expr::value(Value::SingleQuotedString(text))
}

struct CallRewriter<'r, 'b> {
    binder: &'r mut Binder<'b>,
    scope: &'r Arc<Scope>,
    /// How many subqueries enclose the current term. Each is rewritten with its own names.
    depth: usize,
}

impl VisitorMut for CallRewriter<'_, '_> {
    type Break = Error;

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, term: &mut Expr) -> ControlFlow<Error> {
        let foreign = &self.binder.state.environment.definitions.foreign;
        let name = terms::as_call(term).map(|(name, _)| &*name.value);
        if self.depth > 0 || name.is_some_and(|name| foreign.contains_key(name)) {
            return ControlFlow::Continue(());
        }
        match name {
            Some("avg" | "mean" | "median" | "quantile_cont") => {
                self.binder.average_times(term, self.scope)
            }
            Some(name) if IN_BUSINESS_DAYS.contains(&name) => {
                flow(self.binder.fill_calendar(term))?
            }
            _ => json_calls::rewrite(term),
        }
        ControlFlow::Continue(())
    }
}

impl Binder<'_> {
    /// Rewrites such calls in an expression whose names have been resolved.
    pub fn rewrite_calls(&mut self, expr: &mut Expr, scope: &Arc<Scope>) -> Result<()> {
        expr.visit(&mut CallRewriter { binder: self, scope, depth: 0 })
            .break_value()
            .map_or(Ok(()), Err)
    }

    /// Puts a calendar's days in place of its name.
    fn fill_calendar(&mut self, call: &mut Expr) -> Result<()> {
        let is_filled = |name: &Expr| matches!(name, Expr::Value(value) if value.value.clone().into_string().is_some_and(|text| BusinessDays::from_text(&text).is_some()));
        if let Some(name) = terms::argument(call, 2).filter(|name| !is_filled(name)) {
            *name = text(self.calendar(name)?.to_text());
        }
        Ok(())
    }

    /// The type of a resolved expression, if it can be planned by itself.
    fn type_of(&mut self, expr: &Expr, scope: &Arc<Scope>) -> Option<DataType> {
        if let Some((name, [only])) = terms::as_call(expr)
            && name.value == SUMMABLE
        {
            return self.type_of(terms::plain(only)?, scope);
        }
        // Planning takes time for each column of the scope, which a wide query cannot afford.
        if let Expr::CompoundIdentifier(parts) = expr
            && let [table, name] = &parts[..]
        {
            return scope.type_of(table, name).cloned();
        }
        let planned =
            self.within(scope, |context| context.sql_to_expr(expr.clone(), scope.schema()));
        planned.ok()?.get_type(scope.schema()).ok()
    }

    /// Turns the mean or a quantile of times into that of their microseconds, as a timestamp.
    fn average_times(&mut self, call: &mut Expr, scope: &Arc<Scope>) {
        let Some(times) = terms::argument(call, 0) else { return };
        let zone = match self.type_of(times, scope) {
            Some(DataType::Timestamp(_, zone)) => zone,
            Some(DataType::Date32) => None,
            _ => return,
        };
        let micros = terms::call("to_epoch_micros".into(), [terms::take(times)]);
        *times = terms::cast(micros, terms::data_type("DOUBLE").expect("a type"));
        let rounded = terms::call("round".into(), [terms::take(call)]);
        let whole = terms::cast(rounded, terms::data_type("BIGINT").expect("a type"));
        let timestamp = DataType::Timestamp(TimeUnit::Microsecond, zone);
        *call = terms::call("arrow_cast".into(), [whole, text(timestamp.to_string())]);
    }
}
