//! Building and rewriting plan nodes of very many columns, in linear time.
//!
//! DataFusion finds a column by searching its schema, so a node of n expressions over n columns costs
//! n² each time that it is built, and each rule builds it again. Here the columns are
//! [indexed](ColumnIndex), and each expression is shown a schema of only those that it reads. A node
//! that is not [wide](is_wide) is left to DataFusion.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::datatypes::FieldRef;
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{Column, DFSchema, DFSchemaRef, Result, TableReference};
use datafusion_expr::expr_rewriter::NamePreserver;
use datafusion_expr::utils::merge_schema;
use datafusion_expr::{Aggregate, Expr, ExprSchemable, LogicalPlan, Projection, Window};
use foldhash::HashMap;

/// The most columns for which the cost of DataFusion's search is too small to matter.
pub(crate) const MAX_NARROW: usize = 200;

/// Whether `plan` has more columns than DataFusion's search is fit for.
pub fn is_wide(plan: &LogicalPlan) -> bool {
    plan.schema().fields().len() > MAX_NARROW
}

/// Whether any node of `plan`, or of its subqueries, is wide.
pub(super) fn has_wide(plan: &LogicalPlan) -> bool {
    let stop_at_wide = |node: &LogicalPlan| {
        Ok(if is_wide(node) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    };
    plan.apply_with_subqueries(stop_at_wide).is_ok_and(|end| end == TreeNodeRecursion::Stop)
}

/// A schema whose columns are found by name in constant time.
pub struct ColumnIndex<'s> {
    pub schema: &'s DFSchema,
    /// The indices of the columns of each name. `None` for a schema that is quick to search.
    by_name: Option<HashMap<&'s str, Vec<usize>>>,
}

/// Some of a schema's columns, and the index that each has in the whole.
pub struct Subset {
    pub schema: DFSchema,
    pub indices: Vec<usize>,
}

impl<'s> ColumnIndex<'s> {
    pub fn new(schema: &'s DFSchema) -> Self {
        let by_name = (schema.fields().len() > MAX_NARROW).then(|| {
            let mut by_name = HashMap::<&str, Vec<usize>>::default();
            for (index, field) in schema.fields().iter().enumerate() {
                by_name.entry(field.name()).or_default().push(index);
            }
            by_name
        });
        Self { schema, by_name }
    }

    /// Finds a column as [`DFSchema::maybe_index_of_column`] does.
    pub fn index_of(&self, column: &Column) -> Option<usize> {
        let Some(by_name) = &self.by_name else { return self.schema.maybe_index_of_column(column) };
        let is_in_table = |&index: &usize| {
            let table = self.schema.qualified_field(index).0;
            let wanted = column.relation.as_ref();
            wanted.is_none_or(|wanted| table.is_some_and(|table| wanted.resolved_eq(table)))
        };
        by_name.get(column.name())?.iter().copied().find(is_in_table)
    }

    /// Returns all the columns that have one of `names`, or `None` if the whole schema will do.
    pub(crate) fn named<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> Option<Subset> {
        let by_name = self.by_name.as_ref()?;
        let mut indices: Vec<usize> =
            names.into_iter().filter_map(|name| by_name.get(name)).flatten().copied().collect();
        indices.sort_unstable();
        indices.dedup();
        let fields = indices.iter().map(|&index| owned(self.schema.qualified_field(index)));
        let schema = DFSchema::new_with_metadata(fields.collect(), Default::default()).ok()?;
        Some(Subset { schema, indices })
    }

    /// Returns the columns that `expr` may read, or `None` if it needs the whole schema.
    pub fn read_by(&self, expr: &Expr) -> Option<Subset> {
        self.by_name.as_ref()?;
        if expr.exists(|term| Ok(super::is_subquery(term))).ok()? {
            return None;
        }
        self.named(expr.column_refs().into_iter().map(Column::name))
    }

    /// Returns a schema that is quick to search, and that has all the columns of `expr`.
    pub fn schema_for(&self, expr: &Expr) -> Cow<'s, DFSchema> {
        self.read_by(expr).map_or(Cow::Borrowed(self.schema), |subset| Cow::Owned(subset.schema))
    }
}

type QualifiedField = (Option<TableReference>, FieldRef);

fn owned((table, field): (Option<&TableReference>, &FieldRef)) -> QualifiedField {
    (table.cloned(), field.clone())
}

/// Returns a schema of `fields`, followed by those that `exprs` compute from `input`.
fn extended<'e>(
    mut fields: Vec<QualifiedField>,
    exprs: impl IntoIterator<Item = &'e Expr>,
    input: &LogicalPlan,
) -> Result<DFSchemaRef> {
    let columns = ColumnIndex::new(input.schema());
    for expr in exprs {
        let found = expr.try_as_col().and_then(|column| Some((column, columns.index_of(column)?)));
        fields.push(match found {
            Some((column, index)) => (column.relation.clone(), input.schema().field(index).clone()),
            None => expr.to_field(&*columns.schema_for(expr))?,
        });
    }
    DFSchema::new_with_metadata(fields, input.schema().metadata().clone()).map(Arc::new)
}

pub(crate) fn projection(exprs: Vec<Expr>, input: Arc<LogicalPlan>) -> Result<LogicalPlan> {
    if exprs.len() <= MAX_NARROW {
        return Projection::try_new(exprs, input).map(LogicalPlan::Projection);
    }
    let schema = extended(Vec::new(), &exprs, &input)?;
    Projection::try_new_with_schema(exprs, input, schema).map(LogicalPlan::Projection)
}

pub(crate) fn window(calls: Vec<Expr>, input: Arc<LogicalPlan>) -> Result<LogicalPlan> {
    if calls.len() <= MAX_NARROW {
        return Window::try_new(calls, input).map(LogicalPlan::Window);
    }
    let schema = extended(input.schema().iter().map(owned).collect(), &calls, &input)?;
    Window::try_new_with_schema(calls, input, schema).map(LogicalPlan::Window)
}

pub(crate) fn aggregate(
    keys: Vec<Expr>,
    calls: Vec<Expr>,
    input: Arc<LogicalPlan>,
) -> Result<LogicalPlan> {
    let has_sets = keys.iter().any(|key| matches!(key, Expr::GroupingSet(_)));
    if has_sets || keys.len() + calls.len() <= MAX_NARROW {
        return Aggregate::try_new(input, keys, calls).map(LogicalPlan::Aggregate);
    }
    let schema = extended(Vec::new(), keys.iter().chain(&calls), &input)?;
    Aggregate::try_new_with_schema(input, keys, calls, schema).map(LogicalPlan::Aggregate)
}

/// Does the work of [`LogicalPlan::recompute_schema`].
pub(super) fn recomputed(plan: LogicalPlan) -> Result<LogicalPlan> {
    match plan {
        LogicalPlan::Projection(node) => projection(node.expr, node.input),
        LogicalPlan::Window(node) => window(node.window_expr, node.input),
        LogicalPlan::Aggregate(node) => aggregate(node.group_expr, node.aggr_expr, node.input),
        other => other.recompute_schema(),
    }
}

/// Rewrites each expression that the root of `plan` computes, given a schema that has its columns.
/// The expressions keep their names.
pub(super) fn rewrite_exprs(
    plan: LogicalPlan,
    mut rewrite: impl FnMut(Expr, &DFSchema) -> Result<Transformed<Expr>>,
) -> Result<Transformed<LogicalPlan>> {
    let schema = merge_schema(&plan.inputs());
    let columns = ColumnIndex::new(&schema);
    let names = NamePreserver::new(&plan);
    plan.map_expressions(|expr| {
        if matches!(expr, Expr::Column(_)) {
            return Ok(Transformed::no(expr));
        }
        let name = names.save(&expr);
        let schema = columns.schema_for(&expr);
        Ok(rewrite(expr, &schema)?.update_data(|expr| name.restore(expr)))
    })
}
