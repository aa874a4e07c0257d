//! Computing a large item of a `SELECT` once, when other items use its alias.
//!
//! An alias is replaced by its expression, so `a + a AS b, b + b AS c, …` doubles at each item. Once
//! an expression is large, it is computed in a projection beneath the `SELECT` instead, and the alias
//! stands for that column.

use std::ops::ControlFlow;
use std::sync::Arc;

use foldhash::HashSet;
use sqlparser::ast::{Expr, GroupByExpr, Ident, Select, visit_expressions};
use thence_error::lock;
use thence_files::input::fold_name;

use super::Binder;
use super::nodes::project;
use super::scope::Scope;
use super::wide::is_within_row;
use crate::logical::wide::ColumnIndex;

/// The most terms of an expression that is copied to each use of its alias.
const MAX_COPIED: usize = 32;

/// Returns the case-folded names that the items of `select` use and that `from` lacks.
pub(super) fn used_aliases(select: &Select, from: &Scope) -> HashSet<String> {
    let mut names = HashSet::default();
    _ = visit_expressions(&select.projection, |term| {
        if let Expr::Identifier(name) = term
            && matches!(from.find(None, name), Ok(None))
        {
            names.insert(fold_name(&name.value));
        }
        ControlFlow::<()>::Continue(())
    });
    names
}

fn is_large(expr: &Expr) -> bool {
    let mut terms = 0;
    let count = |_: &Expr| {
        terms += 1;
        if terms > MAX_COPIED { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    visit_expressions(expr, count).is_break()
}

fn names_a_column(expr: &Expr) -> bool {
    let find = |term: &Expr| match term {
        Expr::Identifier(_) | Expr::CompoundIdentifier(_) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    visit_expressions(expr, find).is_break()
}

impl Binder<'_> {
    /// Adds a large, resolved `item` of `select` to `from` as a column, and replaces it by that column.
    /// Returns the new scope, or `None` if the item stays as it is.
    ///
    /// The item may fail on rows that the `WHERE` removes, so that moves beneath it too.
    pub(super) fn layered(
        &mut self,
        item: &mut Expr,
        select: &mut Select,
        from: &Arc<Scope>,
    ) -> Option<Arc<Scope>> {
        let has_keys =
            !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
        if has_keys
            || !is_large(item)
            || !names_a_column(item)
            || !lock(&self.state.scopes).is_empty()
        {
            return None;
        }
        let computed = self.plan_among(item.clone(), from, &ColumnIndex::new(from.schema()))?;
        if !is_within_row(&computed) || !computed.any_column_refs() {
            return None;
        }
        let mut plan = from.plan.clone();
        if let Some(mut condition) = select.selection.clone() {
            self.resolve(&mut condition, from, None).ok()?;
            plan = self.filtered(condition, from)?;
        }
        let name = format!("item #{}", plan.schema().fields().len());
        let columns = plan.schema().iter().map(datafusion_expr::Expr::from);
        let columns = columns.chain([computed.unalias().alias(&name)]).collect();
        let plan = project(plan, columns).ok()?;
        select.selection = None;
        *item = Expr::Identifier(Ident::with_quote('"', name));
        Some(Scope::showing(plan, from.visible.clone()))
    }
}
