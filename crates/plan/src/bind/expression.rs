//! Resolving the names in an expression: columns, aliases, windows and functions.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion_expr::ExprSchemable;
use foldhash::HashMap;
use sqlparser::ast;
use sqlparser::ast::{
    Expr, Ident, Query, Spanned, VisitMut, VisitorMut, WindowSpec, WindowType,
    visit_expressions_mut,
};
use sqlparser::tokenizer::Span;
use thence_error::{Error, ErrorCode, Result, lock, query_error};
use thence_files::input::fold_name;
use thence_functions::MapDataFusionError;
use thence_parser::limits::{EXPRESSION_DEPTH, NESTING, too_many_operators};
use thence_parser::{Point, is_default_schema, terms};

use super::scope::Scope;
use super::{Binder, chaining, query, respelling};
use crate::definitions::Definitions;

/// The aliases and windows that a `SELECT` has defined so far, keyed by case-folded name.
#[derive(Default)]
pub(super) struct Aliases {
    pub items: HashMap<String, Expr>,
    pub windows: HashMap<String, WindowSpec>,
    /// Whether, outside an aggregate, an alias wins over a column.
    pub come_first: bool,
}

impl Binder<'_> {
    /// Rewrites an expression so that DataFusion finds each name exactly as it is written.
    pub fn resolve(
        &mut self,
        expr: &mut Expr,
        scope: &Arc<Scope>,
        aliases: Option<&Aliases>,
    ) -> Result<()> {
        let mut scopes = lock(&self.state.scopes).clone();
        scopes.push(scope.clone());
        let definitions = &self.state.environment.definitions;
        let parameters = Vec::new();
        let around = Around::default();
        Resolver { scopes: &scopes, aliases, definitions, parameters, around, added: 0 }
            .resolve(expr)?;
        self.rewrite_calls(expr, scope)?;
        if self.state.locates { self.check_terms(expr, scope) } else { Ok(()) }
    }

    /// Resolves the names in an expression, and has DataFusion plan it.
    pub fn expression(
        &mut self,
        mut expr: Expr,
        scope: &Arc<Scope>,
    ) -> Result<datafusion_expr::Expr> {
        self.resolve(&mut expr, scope, None)?;
        let span = expr.span();
        self.within(scope, |context| context.sql_to_expr(expr, scope.schema())).point(span)
    }

    /// Locates an error in `expr`: fails at the smallest term that DataFusion refuses by itself.
    fn check_terms(&mut self, expr: &mut Expr, scope: &Arc<Scope>) -> Result<()> {
        let mut check = |term: &Expr| {
            let planned =
                self.within(scope, |context| context.sql_to_expr(term.clone(), scope.schema()))?;
            crate::logical::coerce_term(planned, scope.schema())
                .map_df_err()?
                .get_type(scope.schema())
                .map_df_err()
        };
        let Err(whole) = check(expr) else { return Ok(()) };
        let fault = visit_expressions_mut(expr, |term| match check(term) {
            Err(error) if error.message == whole.message => {
                ControlFlow::Break(error.point(term.span()))
            }
            _ => ControlFlow::Continue(()),
        });
        Err(fault.break_value().unwrap_or(whole))
    }
}

/// A visitor that resolves the names in an expression, and expands its macros and aliases.
pub(super) struct Resolver<'r> {
    /// The scopes in which a column is looked up, innermost last.
    pub scopes: &'r [Arc<Scope>],
    pub aliases: Option<&'r Aliases>,
    pub definitions: &'r Definitions,
    /// The parameters of the lambdas and the macro around the current term.
    pub parameters: Vec<Ident>,
    pub around: Around,
    /// The number of terms that expanding macros and aliases has added.
    pub added: usize,
}

/// How many expressions, subqueries, aggregates and macros enclose the current term.
#[derive(Clone, Copy, Default)]
pub(super) struct Around {
    terms: usize,
    queries: usize,
    aggregates: usize,
    pub macros: usize,
}

pub(super) fn flow(result: Result<()>) -> ControlFlow<Error> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

fn is_aggregate(expr: &Expr) -> bool {
    terms::as_call(expr)
        .is_some_and(|(name, _)| thence_functions::is_aggregate(&name.value.to_lowercase()))
}

impl VisitorMut for Resolver<'_> {
    type Break = Error;

    // A subquery is resolved when its own FROM has been planned.
    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
        self.around.queries += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        self.around.queries -= 1;
        flow(if self.around.queries == 0 { query::wrap(query) } else { Ok(()) })
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        self.around.terms += 1;
        if self.around.terms > EXPRESSION_DEPTH {
            return ControlFlow::Break(too_many_operators());
        }
        if self.around.queries == 0 {
            chaining::unchain(expr, |path, name| self.is_chained(path, name));
            respelling::before_names(expr);
        }
        self.around.aggregates += usize::from(is_aggregate(expr));
        match expr {
            Expr::Lambda(lambda) => {
                self.parameters.extend(lambda.params.iter().map(|p| p.name.clone()))
            }

            Expr::Function(ast::Function { over: Some(over), .. }) if self.around.queries == 0 => {
                return flow(self.window(over));
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        self.around.aggregates -= usize::from(is_aggregate(expr));
        if let Expr::Lambda(lambda) = expr {
            self.parameters.truncate(self.parameters.len() - lambda.params.len());
        }
        let result = if self.around.queries == 0 { self.term(expr) } else { Ok(()) };
        self.around.terms -= 1;
        flow(result)
    }
}

/// Returns `column` followed by accesses to the struct `fields`. A name gets `span` as its
/// position.
fn with_fields(mut column: Expr, fields: &[Ident], span: Span) -> Expr {
    let mut parts = match column {
        Expr::Identifier(name) => vec![name],
        Expr::CompoundIdentifier(parts) => parts,
        _ => {
            for field in fields {
                let name = Expr::value(ast::Value::SingleQuotedString(field.value.clone()));
                column = terms::call("get_field".into(), [column, name]);
            }
            return column;
        }
    };
    parts.extend_from_slice(fields);
    parts.iter_mut().for_each(|part| part.span = span);
    if parts.len() == 1 {
        Expr::Identifier(parts.remove(0))
    } else {
        Expr::CompoundIdentifier(parts)
    }
}

impl Resolver<'_> {
    pub fn resolve(&mut self, expr: &mut Expr) -> Result<()> {
        expr.visit(self).break_value().map_or(Ok(()), Err)
    }

    /// Whether `path.name(…)` calls `name` on a column. A mistake is blamed on the column only if the
    /// function is a built-in one.
    fn is_chained(&mut self, path: &[Ident], name: &Ident) -> bool {
        let parts: Vec<_> = path.iter().chain([name]).map(|part| fold_name(&part.value)).collect();
        !self.definitions.has_function(&parts.join("."))
            && (thence_functions::is_built_in(&parts[path.len()]) || self.column(path).is_ok())
    }

    fn term(&mut self, expr: &mut Expr) -> Result<()> {
        match expr {
            Expr::Identifier(name) => *expr = self.column(std::slice::from_ref(name))?,
            Expr::CompoundIdentifier(parts) => *expr = self.column(parts)?,
            Expr::Function(_) => self.call(expr)?,
            _ => respelling::after_names(expr, |call| self.call(call))?,
        }
        Ok(())
    }

    /// Resolves a dotted name: a column, perhaps after its table and before the fields of a struct.
    fn column(&mut self, parts: &[Ident]) -> Result<Expr> {
        let first = &parts[0];
        let span = parts[0].span.union(&parts[parts.len() - 1].span);
        let folded = fold_name(&first.value);
        if let Some(parameter) =
            self.parameters.iter().rfind(|name| fold_name(&name.value) == folded)
        {
            return Ok(with_fields(Expr::Identifier(parameter.clone()), &parts[1..], span));
        }
        let alias = self.aliases.and_then(|aliases| aliases.items.get(&folded));
        let prefers_alias =
            self.aliases.is_some_and(|aliases| aliases.come_first) && self.around.aggregates == 0;
        let searched = match alias {
            Some(_) if prefers_alias && parts.len() == 1 => 0,
            Some(_) if parts.len() == 1 => 1,
            _ => usize::MAX,
        };
        for scope in self.scopes.iter().rev().take(searched) {
            if let [table, name, fields @ ..] = parts
                && let Some(column) = scope.find(Some(table), name)?
            {
                return Ok(with_fields(column.expr.clone(), fields, span));
            }
            match scope.find(None, first)? {
                Some(column) => return Ok(with_fields(column.expr.clone(), &parts[1..], span)),
                None if parts.len() > 1 && !scope.of_table(&folded).is_empty() => {
                    return Err(scope.missing(Some(first), &parts[1]));
                }
                // DuckDB names the column of a series after its function.
                None if matches!(&*folded, "range" | "generate_series")
                    && let Some(column) = scope.find(Some(first), &"i".into())? =>
                {
                    return Ok(with_fields(column.expr.clone(), &[], span));
                }
                None => {}
            }
        }
        let Some(alias) = alias else {
            if is_default_schema(&folded) && parts.len() > 2 {
                return self.column(&parts[1..]);
            }
            return Err(self.scopes[self.scopes.len() - 1]
                .missing(parts.get(1).and(Some(first)), parts.get(1).unwrap_or(first)));
        };
        self.count(alias).point(span)?;
        Ok(with_fields(Expr::Nested(Box::new(alias.clone())), &parts[1..], span))
    }

    /// Puts a named window's definition in place of its name.
    fn window(&self, over: &mut WindowType) -> Result<()> {
        let mut window = match over.clone() {
            WindowType::WindowSpec(window) => window,
            WindowType::NamedWindow(name) => WindowSpec {
                window_name: Some(name),
                partition_by: Vec::new(),
                order_by: Vec::new(),
                window_frame: None,
            },
        };
        for level in 0.. {
            let Some(name) = window.window_name.take() else { break };
            let base =
                self.aliases.and_then(|aliases| aliases.windows.get(&fold_name(&name.value)));
            let base = base.filter(|_| level < NESTING).cloned();
            let base = base.ok_or_else(|| {
                query_error(format!("there is no window {name}"))
                    .coded(ErrorCode::UndefinedObject)
                    .point(name.span)
            })?;
            let overridden = match (&window.partition_by[..], &window.order_by[..]) {
                ([_, ..], _) if !base.partition_by.is_empty() => Some("a PARTITION BY"),
                (_, [_, ..]) if !base.order_by.is_empty() => Some("an ORDER BY"),
                _ => None,
            };
            if let Some(clause) = overridden {
                let error = query_error(format!("the window {name} has {clause} already"));
                return Err(error
                    .help("leave one of the two out, or spell the window in full")
                    .point(name.span));
            }
            window = WindowSpec {
                window_name: base.window_name,
                partition_by: [base.partition_by, window.partition_by].concat(),
                order_by: [base.order_by, window.order_by].concat(),
                window_frame: window.window_frame.or(base.window_frame),
            };
        }
        thence_parser::move_exclusion_to_keys(&mut window);
        *over = WindowType::WindowSpec(window);
        Ok(())
    }
}
