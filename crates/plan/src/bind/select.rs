//! Binds one `SELECT`, whose `FROM` has been planned already.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion_expr::LogicalPlan;
use sqlparser::ast::{
    Distinct, Expr, GroupByExpr, Ident, NamedWindowExpr, OrderBy, OrderByExpr, OrderByKind, Query,
    Select, SelectItem, SetExpr, Spanned, TableWithJoins, Value, visit_expressions,
};
use thence_error::{Error, ErrorCode, Result, query_error};
use thence_files::input::fold_name;
use thence_functions::MapDataFusionError;
use thence_parser::{Point, Quote, terms};

use super::expression::Aliases;
use super::nodes::renamed;
use super::scope::Scope;
use super::{Binder, hiding, layers, qualify};
use crate::file_table::distinct_names;

impl Binder<'_> {
    pub fn select(
        &mut self,
        select: Select,
        from: &Arc<Scope>,
        order_by: Option<OrderBy>,
    ) -> Result<LogicalPlan> {
        Ok(self.select_with_calls(select, from, order_by)?.0)
    }

    /// Plans a `SELECT`, and returns the plan and the [calls](Self::calls) in it.
    pub fn select_with_calls(
        &mut self,
        mut select: Select,
        from: &Arc<Scope>,
        mut order_by: Option<OrderBy>,
    ) -> Result<(LogicalPlan, Vec<(String, Quote)>)> {
        let span = select.select_token.0.span;
        if select.into.is_some() || select.prewhere.is_some() || !select.connect_by.is_empty() {
            let error = query_error("INTO, PREWHERE and CONNECT BY are not supported");
            return Err(error.help("COPY (…) TO writes a file").point(span));
        }

        let windows =
            std::mem::take(&mut select.named_window).into_iter().map(|named| match named.1 {
                NamedWindowExpr::WindowSpec(window) => Ok((fold_name(&named.0.value), window)),
                NamedWindowExpr::NamedWindow(name) => {
                    Err(query_error("put the window in parentheses").point(name.span))
                }
            });
        let mut aliases =
            Aliases { windows: windows.collect::<Result<_>>()?, ..Aliases::default() };

        let used_aliases = layers::used_aliases(&select, from);
        let mut from = from.clone();
        let mut items = Vec::new();
        for item in std::mem::take(&mut select.projection) {
            for (name, mut expr) in super::columns::expand(item, &from)? {
                super::respelling::count_in_place_of_exists(&mut expr);
                self.resolve(&mut expr, &from, Some(&aliases))?;
                if used_aliases.contains(&fold_name(&name)) {
                    from = self.layered(&mut expr, &mut select, &from).unwrap_or(from);
                }
                aliases.items.entry(fold_name(&name)).or_insert_with(|| expr.clone());
                items.push((name, expr));
            }
        }
        let from = &from;
        if items.is_empty() {
            return Err(query_error("this SELECT has no columns").point(span));
        }

        let mut clauses: Vec<&mut Expr> =
            select.selection.iter_mut().chain(&mut select.qualify).collect();
        if let GroupByExpr::Expressions(keys, _) = &mut select.group_by {
            clauses.extend(keys);
        }
        if let Some(Distinct::On(keys)) = &mut select.distinct {
            clauses.extend(keys);
        }
        clauses.extend(order_by.iter_mut().flat_map(|order_by| sort_keys(order_by, &items)));
        for clause in clauses {
            self.resolve(clause, from, Some(&aliases))?;
        }
        if let Some(having) = &mut select.having {
            self.resolve(having, from, Some(&Aliases { come_first: true, ..aliases }))?;
        }

        let is_anchored = select.qualify.as_mut().is_some_and(|condition| {
            qualify::anchor(condition, items.iter().map(|(_, item)| item))
        });

        let names = distinct_names(items.iter().map(|(name, _)| name.as_str()));
        // DataFusion would take an alias for the column of that name, so such aliases come later.
        for (index, ((_, expr), name)) in items.into_iter().zip(&names).enumerate() {
            let named = from.count_named(name);
            let is_itself = matches!(&expr, Expr::CompoundIdentifier(parts) if parts[1..] == [Ident::with_quote('"', name)]);
            let alias = if named > usize::from(is_itself) {
                format!("{name}#{index}")
            } else {
                name.clone()
            };
            select
                .projection
                .push(SelectItem::ExprWithAlias { expr, alias: Ident::with_quote('"', alias) });
        }
        let calls = self.calls(&select, order_by.as_ref(), from);
        if let Some(plan) = self.wide_select(&select, order_by.as_ref(), &names, from) {
            return Ok((if is_anchored { qualify::release(plan)? } else { plan }, calls));
        }
        let relation = self.planned(hiding::sealed(from.plan.clone()));
        select.from.push(TableWithJoins { relation, joins: Vec::new() });
        let query = Query { order_by, ..terms::query(SetExpr::Select(Box::new(select))) };
        let kept = self.state.locates.then(|| query.clone());
        let plan = self.within(from, |context| context.plan(terms::derived(query, None)));
        let plan = plan.map_err(|error| {
            kept.iter().fold(error, |error, query| ungrouped(error, query).point(span))
        })?;
        let plan = hiding::unsealed(plan).map_df_err()?;
        let plan = if is_anchored { qualify::release(plan)? } else { plan };
        if plan.schema().fields().len() == names.len() {
            return Ok((renamed(plan, names)?, calls));
        }
        // Unnesting a struct has made several columns of one item, each named after it and a dot.
        let unnested_names =
            plan.schema().fields().iter().map(|field| match field.name().rsplit_once(").") {
                Some((_, name)) => name,
                None => field.name().split('#').next().unwrap_or_default(),
            });
        Ok((renamed(plan.clone(), distinct_names(unnested_names))?, calls))
    }
}

/// Turns `ALL` and the names of output columns into positions, and returns the keys.
fn sort_keys<'a>(order_by: &'a mut OrderBy, items: &[(String, Expr)]) -> Vec<&'a mut Expr> {
    let position = |index: usize| Expr::value(Value::Number((index + 1).to_string(), false));
    if let OrderByKind::All(options) = order_by.kind {
        let key = |index| OrderByExpr { expr: position(index), options, with_fill: None };
        order_by.kind = OrderByKind::Expressions((0..items.len()).map(key).collect());
    }
    let OrderByKind::Expressions(keys) = &mut order_by.kind else { return Vec::new() };
    for key in keys.iter_mut() {
        if let Expr::Identifier(wanted) = &key.expr
            && let Some(index) =
                items.iter().position(|(name, _)| fold_name(name) == fold_name(&wanted.value))
        {
            key.expr = position(index);
        }
    }
    keys.iter_mut().map(|key| &mut key.expr).collect()
}

/// Points at the column, if DataFusion's error is that one is neither grouped nor aggregated.
fn ungrouped(error: Error, query: &Query) -> Error {
    if error.code != Some(ErrorCode::Grouping) {
        return error;
    }
    let named = error.message.split_once("column \"").map(|(_, rest)| rest);
    let Some((column, _)) =
        named.and_then(|rest| rest.split_once("\" must appear in the GROUP BY"))
    else {
        return error;
    };
    let found =
        visit_expressions(query, |expr| match expr.to_string().replace('"', "") == column {
            true => ControlFlow::Break(expr.span()),
            false => ControlFlow::Continue(()),
        });
    let error = query_error(format!("{column} is neither in GROUP BY nor inside an aggregate"))
        .coded(ErrorCode::Grouping);
    let error = error.help("add it to GROUP BY, write GROUP BY ALL, or take first() of it");
    found.break_value().into_iter().fold(error, Error::point)
}
