//! Whole queries: `WITH`, `VALUES` and the set operations.

use std::sync::Arc;

use datafusion_common::{Column, ScalarValue};
use datafusion_expr::{Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion_functions_window::row_number::row_number;
use sqlparser::ast;
use sqlparser::ast::{
    Fetch, JoinConstraint, JoinOperator, LimitClause, OrderBy, Query, SetExpr, SetOperator,
    SetQuantifier, Spanned, TableFactor, TableWithJoins, Values,
};
use sqlparser::tokenizer::Span;
use thence_error::{Result, query_error};
use thence_files::input::fold_name;
use thence_functions::MapDataFusionError;
use thence_parser::{Point, terms};

use super::internal::InternalName;
use super::nodes::{project, renamed};
use super::scope::Scope;
use super::{Binder, hiding};
use crate::logical::What;

/// Hands the body of a query, and of each query in its `WITH`, to the binder.
pub(super) fn wrap(query: &mut Query) -> Result<()> {
    if let Some(Fetch { quantity, with_ties: false, percent: false }) = query.fetch.clone()
        && let LimitClause::LimitOffset { limit: limit @ None, .. } =
            query.limit_clause.get_or_insert(LimitClause::LimitOffset {
                limit: None,
                offset: None,
                limit_by: Vec::new(),
            })
    {
        *limit = quantity.or_else(|| Some(terms::expr("1")));
        query.fetch = None;
    }
    if query.fetch.is_some() || !query.locks.is_empty() || query.for_clause.is_some() {
        return Err(query_error("this FETCH or FOR is not supported")
            .help("use LIMIT and OFFSET")
            .point(query.span()));
    }
    super::shadowing::rename(query);
    let is_recursive = query.with.as_ref().is_some_and(|with| with.recursive);
    for named in query.with.iter_mut().flat_map(|with| &mut with.cte_tables) {
        let is_bare = named.query.order_by.is_none() && named.query.with.is_none();
        match &mut *named.query.body {
            // DataFusion must see this union itself.
            SetExpr::SetOperation { op: SetOperator::Union, left, right, .. }
                if is_recursive && is_bare =>
            {
                wrap_body(left, None, Span::empty());
                wrap_body(right, None, Span::empty());
            }
            _ => {
                wrap(&mut named.query)?;
                if !is_recursive && named.alias.columns.is_empty() {
                    hiding::allow_hiding(&mut named.query);
                }
            }
        }
    }
    let limit = query.limit_clause.as_ref().map_or(Span::empty(), Spanned::span);
    wrap_body(&mut query.body, query.order_by.take(), limit);
    Ok(())
}

fn wrap_body(body: &mut SetExpr, order_by: Option<OrderBy>, limit: Span) {
    let taken = std::mem::replace(body, SetExpr::Select(terms::star().into()));
    let inner = Query { order_by, ..terms::query(taken) };
    *body = terms::all_of(terms::derived(inner, Some(InternalName::Query.at(limit))));
}

fn names(plan: &LogicalPlan) -> Vec<String> {
    plan.schema().fields().iter().map(|field| field.name().clone()).collect()
}

impl Binder<'_> {
    /// Plans the body of a query and its `ORDER BY`. The plan's columns have distinct names.
    pub fn body(&mut self, body: SetExpr, order_by: Option<OrderBy>) -> Result<LogicalPlan> {
        let plan = match body {
            SetExpr::Select(mut select) => {
                let span =
                    if self.state.environment.inspects { select.span() } else { Span::empty() };
                let from = self.from(std::mem::take(&mut select.from))?;
                let (from, trigger) = self.prepared(&mut select, from)?;
                let (plan, calls) = self.select_with_calls(*select, &from, order_by)?;
                trigger.iter().try_for_each(|&trigger_span| {
                    super::watermarks::check_trigger(&plan, &from.plan).point(trigger_span)
                })?;
                return Ok(self.with_span(plan, What::Select(calls), span));
            }
            SetExpr::Query(query) => self.subquery(*query)?,
            SetExpr::Values(values) => self.values(values)?,
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                let span = right.span();
                self.count_relation()?;
                combine([self.body(*left, None)?, self.body(*right, None)?], op, set_quantifier)
                    .point(span)?
            }
            other => return Err(query_error("only a query can stand here").point(other.span())),
        };
        if order_by.is_some() {
            self.select(terms::star(), &Scope::of(plan), order_by)
        } else {
            Ok(plan)
        }
    }

    pub fn subquery(&mut self, mut query: Query) -> Result<LogicalPlan> {
        wrap(&mut query)?;
        hiding::allow_hiding(&mut query);
        self.context.plan(terms::derived(query, None)).and_then(hiding::restored).map_df_err()
    }

    /// Plans a lateral subquery as the right input of a cross join, since DataFusion lets a
    /// subquery see the relations to its left only in a join that it plans.
    pub fn lateral(&mut self, mut query: Query, left: &Arc<Scope>) -> Result<LogicalPlan> {
        wrap(&mut query)?;
        // With no alias, its columns could not have the names of any to its left.
        let mut relation =
            terms::derived(query, Some(ast::Ident::with_quote('"', "lateral query")));
        if let TableFactor::Derived { lateral, .. } = &mut relation {
            *lateral = true;
        }
        let join = ast::Join {
            relation,
            global: false,
            join_operator: JoinOperator::CrossJoin(JoinConstraint::None),
        };
        let table_with_joins = Box::new(TableWithJoins {
            relation: self.planned(left.plan.clone()),
            joins: vec![join],
        });
        let joined = self.within(left, |context| {
            context.plan(TableFactor::NestedJoin { table_with_joins, alias: None })
        })?;
        Ok(match joined.inputs()[1] {
            LogicalPlan::SubqueryAlias(aliased) => (*aliased.input).clone(),
            other => other.clone(),
        })
    }

    fn values(&mut self, mut values: Values) -> Result<LogicalPlan> {
        let scope = Scope::empty()?;
        for value in values.rows.iter_mut().flat_map(|row| row.iter_mut()) {
            self.resolve(value, &scope, None)?;
        }
        let span = values.span();
        let plan = self.context.plan(terms::derived(terms::query(SetExpr::Values(values)), None));
        let plan = plan.and_then(crate::logical::unify_values);
        renamed(plan.map_df_err().point(span)?, (0..).map(|column| format!("col{column}")))
    }
}

/// Plans `UNION`, `INTERSECT` or `EXCEPT`.
fn combine(
    sides: [LogicalPlan; 2],
    op: SetOperator,
    quantifier: SetQuantifier,
) -> Result<LogicalPlan> {
    use SetQuantifier::{All, AllByName, ByName, DistinctByName};
    let keeps_copies = matches!(quantifier, All | AllByName);
    let by_name = matches!(quantifier, ByName | AllByName | DistinctByName);
    let [left, right] = if by_name { line_up(sides)? } else { sides };
    let names = names(&left);
    let width = right.schema().fields().len();
    if names.len() != width {
        let error = query_error(format!(
            "one side of {op} has {} column(s), and the other {width}",
            names.len()
        ));
        return Err(error.help("UNION ALL BY NAME fills in the missing ones with nulls"));
    }
    let right = renamed(right, names.clone())?;
    if op == SetOperator::Union {
        // Settling the types now lets the query around it see them.
        let both = LogicalPlanBuilder::from(left)
            .union(right)
            .and_then(LogicalPlanBuilder::build)
            .map_df_err()?;
        let both = LogicalPlanBuilder::from(crate::logical::coerce_union(both)?);
        return if keeps_copies { both } else { both.distinct().map_df_err()? }
            .build()
            .map_df_err();
    }
    // With each copy of a row numbered, the copies are distinct rows.
    let [left, right] = [(left, "left"), (right, "right")].map(|(plan, side)| {
        let mut plan = LogicalPlanBuilder::from(plan);
        if keeps_copies {
            let row = names.iter().map(|name| Expr::Column(Column::from_name(name))).collect();
            plan = plan.window([row_number().partition_by(row).build()?])?;
        }
        plan.alias(side)?.build()
    });
    let combine = if op == SetOperator::Intersect {
        LogicalPlanBuilder::intersect
    } else {
        LogicalPlanBuilder::except
    };
    renamed(combine(left.map_df_err()?, right.map_df_err()?, keeps_copies).map_df_err()?, names)
}

/// Gives both sides all the columns of either, for `BY NAME`. Missing columns are null.
fn line_up(sides: [LogicalPlan; 2]) -> Result<[LogicalPlan; 2]> {
    let mut seen = foldhash::HashSet::default();
    let all_names: Vec<String> =
        sides.iter().flat_map(names).filter(|name| seen.insert(fold_name(name))).collect();
    let [left, right] = sides.map(|side| {
        let columns_by_name: foldhash::HashMap<String, Column> = side
            .schema()
            .columns()
            .into_iter()
            .map(|column| (fold_name(&column.name), column))
            .collect();
        let column = |name: &String| {
            columns_by_name
                .get(&fold_name(name))
                .cloned()
                .map_or(lit(ScalarValue::Null), Expr::Column)
                .alias(name)
        };
        project(side, all_names.iter().map(column).collect())
    });
    Ok([left?, right?])
}
