//! Planning a `SELECT` of very many items, over which DataFusion would take
//! [quadratic time](crate::logical::wide).
//!
//! DataFusion still plans each expression, and the steps are put together here. Wherever a function
//! returns `None`, the `SELECT` has a mistake or a rare clause, and is left to the general path.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{Column, ScalarValue};
use datafusion_expr::{
    Distinct, Expr, Filter, LogicalPlan, Sort, SortExpr, WindowFunctionDefinition,
};
use foldhash::HashMap;
use sqlparser::ast;
use sqlparser::ast::{
    GroupByExpr, OrderBy, OrderByKind, Select, SelectItem, SetExpr, TableWithJoins,
    visit_expressions,
};
use thence_parser::terms;

use super::scope::Scope;
use super::{Binder, hiding};
use crate::logical::is_subquery;
use crate::logical::wide::{self, ColumnIndex, MAX_NARROW};

/// The expressions of a `SELECT` that are computed after its `WHERE` and its keys.
struct SelectTerms {
    items: Vec<Expr>,
    having: Option<Expr>,
    qualify: Option<Expr>,
    sort: Vec<SortExpr>,
}

impl Binder<'_> {
    /// Plans a `SELECT` whose names have been resolved, and whose columns are called `names`.
    pub(super) fn wide_select(
        &mut self,
        select: &Select,
        order_by: Option<&OrderBy>,
        names: &[String],
        from: &Arc<Scope>,
    ) -> Option<LogicalPlan> {
        let is_usual = select.top.is_none()
            && select.lateral_views.is_empty()
            && select.cluster_by.is_empty()
            && select.distribute_by.is_empty()
            && select.sort_by.is_empty()
            && !matches!(select.distinct, Some(ast::Distinct::On(_)));
        if names.len() <= MAX_NARROW || !is_usual {
            return None;
        }
        let columns = ColumnIndex::new(from.schema());
        let mut plan_term = |expr: &ast::Expr| self.term(expr, from, &columns);
        let items = select.projection.iter().map(|item| match item {
            SelectItem::ExprWithAlias { expr, .. } => plan_term(expr),
            _ => None,
        });
        let items = items.collect::<Option<Vec<Expr>>>()?;
        let mut terms = SelectTerms { items, having: None, qualify: None, sort: Vec::new() };
        if let Some(condition) = &select.having {
            terms.having = Some(plan_term(condition)?);
        }
        if let Some(condition) = &select.qualify {
            terms.qualify = Some(plan_term(condition)?);
        }
        let keys = match &select.group_by {
            GroupByExpr::All(modifiers) if modifiers.is_empty() => {
                terms.items.iter().filter(|item| !has(item, is_aggregate)).cloned().collect()
            }
            GroupByExpr::Expressions(keys, modifiers) if modifiers.is_empty() => {
                keys.iter().map(|key| terms.key(plan_term(key)?)).collect::<Option<_>>()?
            }
            _ => return None,
        };
        let sort_keys = match order_by {
            None => &[][..],
            Some(OrderBy { kind: OrderByKind::Expressions(keys), interpolate: None }) => keys,
            Some(_) => return None,
        };
        for key in sort_keys {
            let expr = plan_term(&key.expr).filter(|_| key.with_fill.is_none())?;
            if matches!(key.expr, ast::Expr::Value(_)) != expr.as_literal().is_some() {
                return None;
            }
            let nulls_first = key.options.nulls_first.unwrap_or(false);
            terms.sort.push(terms.key(expr)?.sort(key.options.asc.unwrap_or(true), nulls_first));
        }

        let mut plan = match &select.selection {
            Some(condition) => self.filtered(condition.clone(), from)?,
            None => from.plan.clone(),
        };
        plan = terms.grouped(keys, plan)?;
        plan = terms.windowed(plan)?;
        terms.selected(names, select.distinct.as_ref(), plan)
    }

    /// Has DataFusion plan and check `SELECT NULL FROM from WHERE condition`, and returns the filter.
    pub(super) fn filtered(
        &mut self,
        condition: ast::Expr,
        from: &Arc<Scope>,
    ) -> Option<LogicalPlan> {
        let relation = self.planned(hiding::sealed(from.plan.clone()));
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
        hiding::unsealed(plan).ok()
    }

    /// Has DataFusion plan a resolved expression, among only those of the `columns` of `from` that it
    /// names.
    pub(super) fn plan_among(
        &mut self,
        expr: ast::Expr,
        from: &Arc<Scope>,
        columns: &ColumnIndex<'_>,
    ) -> Option<Expr> {
        let mut names = Vec::new();
        let search = visit_expressions(&expr, |term| {
            match term {
                ast::Expr::Identifier(name) => names.push(name.value.clone()),
                ast::Expr::CompoundIdentifier(parts) => {
                    names.extend(parts.iter().map(|part| part.value.clone()));
                }
                // The names in a subquery have yet to be resolved.
                ast::Expr::Subquery(_)
                | ast::Expr::InSubquery { .. }
                | ast::Expr::Exists { .. } => {
                    return ControlFlow::Break(());
                }
                _ => {}
            }
            ControlFlow::Continue(())
        });
        let named =
            search.continue_value().and_then(|()| columns.named(names.iter().map(String::as_str)));
        let schema = named.as_ref().map_or(columns.schema, |named| &named.schema);
        self.within(from, |context| context.sql_to_expr(expr, schema)).ok()
    }

    fn term(
        &mut self,
        expr: &ast::Expr,
        from: &Arc<Scope>,
        columns: &ColumnIndex<'_>,
    ) -> Option<Expr> {
        if let Some(column) = from.column_of(expr) {
            return Some(Expr::Column(column));
        }
        let planned = self.plan_among(expr.clone(), from, columns)?.unalias_nested().data;
        (!has(&planned, is_rare)).then_some(planned)
    }
}

impl SelectTerms {
    /// Returns a key of `GROUP BY` or `ORDER BY`, in which a number is the position of an item.
    fn key(&self, key: Expr) -> Option<Expr> {
        match key {
            Expr::Literal(ScalarValue::Int64(Some(position)), _) => {
                self.items.get(usize::try_from(position).ok()?.checked_sub(1)?).cloned()
            }
            Expr::Literal(..) => None,
            other => Some(other),
        }
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Expr> {
        let sort = self.sort.iter_mut().map(|key| &mut key.expr);
        self.items.iter_mut().chain(&mut self.having).chain(&mut self.qualify).chain(sort)
    }

    /// Replaces each term that is `wanted` with the column that a node beneath will compute it in, and
    /// returns the distinct terms.
    fn extract(&mut self, wanted: impl Fn(&Expr) -> bool) -> Option<Vec<Expr>> {
        let mut found = Vec::new();
        let mut indices = HashMap::<Column, usize>::default();
        let mut has_namesakes = false;
        for expr in self.all() {
            let replaced = std::mem::take(expr).transform_down(|term| {
                if !wanted(&term) {
                    return Ok(Transformed::no(term));
                }
                let (table, name) = term.qualified_name();
                let column = Column::new(table, name);
                let index = *indices.entry(column.clone()).or_insert(found.len());
                match found.get(index) {
                    Some(earlier) => has_namesakes |= *earlier != term,
                    None => found.push(term),
                }
                Ok(Transformed::new(Expr::Column(column), true, TreeNodeRecursion::Jump))
            });
            *expr = replaced.ok()?.data;
        }
        (!has_namesakes).then_some(found)
    }

    /// Adds the grouping and the `HAVING`, if there are keys or aggregates.
    fn grouped(&mut self, mut keys: Vec<Expr>, input: LogicalPlan) -> Option<LogicalPlan> {
        if keys.is_empty() && !self.all().any(|expr| has(expr, is_aggregate)) {
            return self.having.is_none().then_some(input);
        }
        let mut distinct = foldhash::HashSet::default();
        keys.retain(|key| distinct.insert(key.clone()));
        if keys.iter().any(|key| has(key, is_call))
            || self.having.iter().any(|condition| has(condition, is_window))
            || self.all().any(|expr| has(expr, is_correlated))
        {
            return None;
        }
        let is_key = |term: &Expr| distinct.contains(term);
        let mut calls = self.extract(|term| {
            is_aggregate(term) || matches!(term, Expr::Column(_)) || is_key(term)
        })?;
        calls.retain(|term| !is_key(term));
        // What is left beside the aggregates is a column that is not grouped.
        if calls.iter().any(|call| !is_aggregate(call) || has_inside(call, is_call)) {
            return None;
        }
        filter(self.having.take(), wide::aggregate(keys, calls, Arc::new(input)).ok()?)
    }

    /// Adds the window functions, one node for each partitioning and order, and the `QUALIFY`.
    fn windowed(&mut self, mut plan: LogicalPlan) -> Option<LogicalPlan> {
        let mut windows = Vec::<Vec<Expr>>::new();
        let mut indices = HashMap::default();
        for expr in self.extract(is_window)? {
            let Expr::WindowFunction(call) = &expr else { return None };
            if has_inside(&expr, is_window) {
                return None;
            }
            let over = (call.params.partition_by.clone(), call.params.order_by.clone());
            let index = *indices.entry(over).or_insert(windows.len());
            windows.resize(indices.len(), Vec::new());
            windows[index].push(expr);
        }
        if windows.is_empty() {
            return self.qualify.is_none().then_some(plan);
        }
        for calls in windows {
            plan = wide::window(calls, Arc::new(plan)).ok()?;
        }
        filter(self.qualify.take(), plan)
    }

    /// Adds the items, the `DISTINCT` and the sort.
    fn selected(
        self,
        names: &[String],
        distinct: Option<&ast::Distinct>,
        input: LogicalPlan,
    ) -> Option<LogicalPlan> {
        let is_distinct = distinct == Some(&ast::Distinct::Distinct);
        let Self { items, mut sort, .. } = self;
        let columns = input.schema().columns();
        let is_identity = items.iter().map(Expr::try_as_col).eq(columns.iter().map(Some))
            && names.iter().eq(columns.iter().map(|column| &column.name));
        let column = |name: &str| Expr::Column(Column::from_name(name));
        let mut plan = input;
        if !is_identity {
            // A key that is no item is computed beside them, and dropped after the sort.
            let mut extras = Vec::new();
            let indices: HashMap<&Expr, usize> =
                if sort.is_empty() { HashMap::default() } else { items.iter().zip(0..).collect() };
            for key in &mut sort {
                let item = indices.get(&key.expr).map(|&index| names[index].clone());
                let name = item.clone().unwrap_or_else(|| format!("#key {}", extras.len()));
                let expr = std::mem::replace(&mut key.expr, column(&name));
                extras.extend(item.is_none().then(|| expr.alias(name)));
            }
            let named = items.into_iter().zip(names).map(|(item, name)| item.alias(name));
            plan = wide::projection(named.chain(extras).collect(), Arc::new(plan)).ok()?;
        }
        let has_extras = plan.schema().fields().len() > names.len();
        if is_distinct {
            if has_extras || sort.iter().any(|key| key.expr.try_as_col().is_none()) {
                return None;
            }
            plan = LogicalPlan::Distinct(Distinct::All(Arc::new(plan)));
        }
        if !sort.is_empty() {
            plan = LogicalPlan::Sort(Sort { expr: sort, input: Arc::new(plan), fetch: None });
        }
        if has_extras {
            let items = names.iter().map(|name| column(name)).collect();
            plan = wide::projection(items, Arc::new(plan)).ok()?;
        }
        Some(plan)
    }
}

fn filter(condition: Option<Expr>, input: LogicalPlan) -> Option<LogicalPlan> {
    let Some(condition) = condition else { return Some(input) };
    Filter::try_new(condition, Arc::new(input)).map(LogicalPlan::Filter).ok()
}

fn has(expr: &Expr, test: fn(&Expr) -> bool) -> bool {
    expr.exists(|term| Ok(test(term))).unwrap_or(true)
}

/// Whether a term beneath the root of `expr` passes `test`.
fn has_inside(expr: &Expr, test: fn(&Expr) -> bool) -> bool {
    expr.exists(|term| Ok(!std::ptr::eq(term, expr) && test(term))).unwrap_or(true)
}

fn is_aggregate(term: &Expr) -> bool {
    matches!(term, Expr::AggregateFunction(_))
}

fn is_window(term: &Expr) -> bool {
    matches!(term, Expr::WindowFunction(_))
}

fn is_call(term: &Expr) -> bool {
    is_aggregate(term) || is_window(term)
}

/// Whether `term` is a subquery that may read the row around it.
fn is_correlated(term: &Expr) -> bool {
    match term {
        Expr::ScalarSubquery(subquery) => !subquery.outer_ref_columns.is_empty(),
        other => is_subquery(other),
    }
}

/// Whether `term` needs a step or a check that only the general path has.
fn is_rare(term: &Expr) -> bool {
    match term {
        Expr::Unnest(_) | Expr::GroupingSet(_) | Expr::OuterReferenceColumn(..) => true,
        Expr::AggregateFunction(call) => call.func.name() == "grouping",
        Expr::WindowFunction(call) => {
            call.params.filter.is_some()
                && matches!(call.fun, WindowFunctionDefinition::WindowUDF(_))
        }
        _ => false,
    }
}

/// Whether `expr` is computed from the columns of its row alone, and is the same each time.
pub(super) fn is_within_row(expr: &Expr) -> bool {
    !has(expr, |term| is_call(term) || is_rare(term) || is_subquery(term)) && !expr.is_volatile()
}
