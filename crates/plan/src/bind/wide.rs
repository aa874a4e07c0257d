//! Planning queries over very many columns.
//!
//! DataFusion finds a column by searching its schema, so a projection of n columns costs n² each
//! time that it is built, and each optimizer pass builds it again. A [wide](is_wide) relation is
//! therefore planned without the projections that would only repeat its columns: that of
//! `SELECT *`, and that of the [wrapper](super::query::wrap) around a query.

use std::sync::Arc;

use datafusion_common::Column;
use datafusion_common::tree_node::TreeNode;
use datafusion_expr::{Expr, Limit, LogicalPlan, LogicalPlanBuilder, Projection, Sort, lit};
use sqlparser::ast;
use sqlparser::ast::{
    OrderBy, OrderByKind, Query, Select, SelectItem, SetExpr, TableFactor, TableWithJoins,
};
use thence_parser::terms;

use super::Binder;
use super::internal::InternalName;
use super::query::project;
use super::scope::Scope;

type Planned = datafusion_common::Result<LogicalPlan>;

/// The most columns for which a projection's cost is too small to matter.
const MAX_NARROW: usize = 200;

/// The name of the one column of a [hidden] relation.
const STAND_IN: &str = "\0wide";

/// Whether `plan` has so many columns that a projection of them all is worth avoiding.
pub fn is_wide(plan: &LogicalPlan) -> bool {
    plan.schema().fields().len() > MAX_NARROW
}

/// Lets the body of a wrapped query be [hidden] from its wrapper.
pub(super) fn allow_hiding(query: &mut Query) {
    if let SetExpr::Select(wrapper) = &mut *query.body
        && let TableFactor::Derived { alias: Some(alias), .. } = &mut wrapper.from[0].relation
        && query.pipe_operators.is_empty()
    {
        alias.name = InternalName::RestoredQuery.at(alias.name.span);
    }
}

/// Puts a wide `body` behind a projection of one column, which is all that its wrapper then copies.
pub(super) fn hidden(body: LogicalPlan) -> Planned {
    if !is_wide(&body) {
        return Ok(body);
    }
    Projection::try_new(vec![lit(true).alias(STAND_IN)], body.into()).map(LogicalPlan::Projection)
}

/// Undoes [`hidden`], keeping the `LIMIT` and the alias that DataFusion has put around the body.
pub(super) fn restored(plan: LogicalPlan) -> Planned {
    if !matches!(&plan.schema().fields()[..], [only] if only.name() == STAND_IN) {
        return Ok(plan);
    }
    let inside = |input| restored(Arc::unwrap_or_clone(input));
    match plan {
        LogicalPlan::Projection(projection) => inside(projection.input),
        LogicalPlan::Limit(limit) => {
            Ok(LogicalPlan::Limit(Limit { input: inside(limit.input)?.into(), ..limit }))
        }
        LogicalPlan::SubqueryAlias(named) => {
            LogicalPlanBuilder::from(inside(named.input)?).alias(named.alias)?.build()
        }
        other => Ok(other),
    }
}

impl Binder<'_> {
    /// Plans a `SELECT` of many `items`, called `names`, that only filters, computes and sorts. Its
    /// names have been resolved. Returns `None` for any other `SELECT`, and for one with a mistake,
    /// which the general path then reports.
    pub(super) fn wide_select(
        &mut self,
        select: &Select,
        items: &[(String, ast::Expr)],
        names: &[String],
        from: &Arc<Scope>,
        order_by: Option<&OrderBy>,
    ) -> Option<LogicalPlan> {
        // A proof reads the calls of each SELECT, which only the general path records.
        if items.len() <= MAX_NARROW || self.state.environment.inspects {
            return None;
        }
        let selection = select.selection.clone();
        let flavor = select.flavor;
        if *select != (Select { projection: Vec::new(), selection, flavor, ..terms::star() }) {
            return None;
        }
        let exprs = items.iter().map(|(_, item)| self.within_row(item, from));
        let exprs = exprs.collect::<Option<Vec<Expr>>>()?;
        let columns = from.schema().columns();
        let is_identity = exprs.iter().map(Expr::try_as_col).eq(columns.iter().map(Some))
            && names.iter().eq(columns.iter().map(|column| &column.name));

        let keys = match order_by {
            None => &[][..],
            Some(OrderBy { kind: OrderByKind::Expressions(keys), interpolate: None }) => keys,
            Some(_) => return None,
        };
        let mut sort = Vec::new();
        for key in keys {
            let index = match &key.expr {
                _ if key.with_fill.is_some() => return None,
                ast::Expr::Value(position) => {
                    Some(position.to_string().parse::<usize>().ok()?.checked_sub(1)?)
                }
                other => items.iter().position(|(_, item)| item == other),
            };
            let expr = match index {
                Some(index) if is_identity => exprs.get(index)?.clone(),
                Some(index) => Expr::Column(Column::from_name(names.get(index)?)),
                None if is_identity => self.within_row(&key.expr, from)?,
                None => return None,
            };
            let nulls_first = key.options.nulls_first.unwrap_or(false);
            sort.push(expr.sort(key.options.asc.unwrap_or(true), nulls_first));
        }

        let mut plan = match &select.selection {
            Some(condition) => self.filtered(condition.clone(), from)?,
            None => from.plan.clone(),
        };
        if !is_identity {
            let named = exprs.into_iter().zip(names).map(|(expr, name)| expr.alias(name));
            plan = project(plan, named.collect()).ok()?;
        }
        if !sort.is_empty() {
            plan = LogicalPlan::Sort(Sort { expr: sort, input: Arc::new(plan), fetch: None });
        }
        Some(plan)
    }

    /// Has DataFusion plan and check `SELECT NULL FROM from WHERE condition`, and returns the filter.
    fn filtered(&mut self, condition: ast::Expr, from: &Arc<Scope>) -> Option<LogicalPlan> {
        let relation = self.planned(from.plan.clone());
        let select = Select {
            projection: vec![SelectItem::UnnamedExpr(terms::null())],
            from: vec![TableWithJoins { relation, joins: Vec::new() }],
            selection: Some(condition),
            ..terms::star()
        };
        let query = terms::derived(terms::query(SetExpr::Select(Box::new(select))), None);
        let mut plan = self.within(from, |context| context.plan(query)).ok()?;
        while let LogicalPlan::Projection(projection) = plan {
            plan = Arc::unwrap_or_clone(projection.input);
        }
        Some(plan)
    }

    /// Plans a resolved expression, if it is computed from its row alone.
    fn within_row(&mut self, expr: &ast::Expr, from: &Arc<Scope>) -> Option<Expr> {
        if let Some(column) = from.column_of(expr) {
            return Some(Expr::Column(column));
        }
        let planned = self.within(from, |context| context.sql_to_expr(expr.clone(), from.schema()));
        let looks_further = |term: &Expr| {
            Ok(matches!(
                term,
                Expr::AggregateFunction(_)
                    | Expr::WindowFunction(_)
                    | Expr::Unnest(_)
                    | Expr::OuterReferenceColumn(..)
                    | Expr::ScalarSubquery(_)
                    | Expr::InSubquery(_)
                    | Expr::Exists(_)
                    | Expr::SetComparison(_)
            ))
        };
        let planned = planned.ok()?;
        (!planned.exists(looks_further).ok()?).then(|| planned.unalias())
    }
}
