//! Compiling the scan of a table, and the aggregates and as-of joins that can look into one.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::Column;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_expr::expr::AggregateFunction;
use datafusion_expr::{Aggregate, Cast, Expr, ExprSchemable, LogicalPlan};
use thence_error::Result;
use thence_functions::MapDataFusionError;
use thence_index::{Cells, Fold, Measure};
use thence_plan::logical;
use thence_plan::snapshot::Snapshot;
use thence_store::Wanted;

use super::{Compiler, index_or_push};
use crate::keys::KeyColumns;
use crate::table::{
    HeldRows, Narrowing, SearchColumns, Summary, TableReader, TableScan, Total, bare, column,
};
use crate::{Expression, Node};

/// A left side that is costly to read twice is previewed only if its leaf has at most this many
/// rows.
const SMALL_LEAF: u64 = 1 << 16;

/// Rewrites expressions of `plan`'s columns in terms of a table's columns, if only projections lie
/// between the two.
fn over_table(plan: &LogicalPlan, exprs: Vec<Expr>) -> Option<Vec<Expr>> {
    let (input, inner): (_, Vec<Expr>) = match plan {
        LogicalPlan::TableScan(scan) => return Snapshot::of(scan).map(|_| exprs),
        LogicalPlan::SubqueryAlias(alias) => {
            (&alias.input, alias.input.schema().columns().into_iter().map(Expr::Column).collect())
        }
        LogicalPlan::Projection(projection) if !projection.expr.iter().any(Expr::is_volatile) => {
            (&projection.input, projection.expr.clone())
        }
        _ => return None,
    };
    let replace = |term: Expr| match term.try_as_col() {
        Some(column) => {
            Ok(Transformed::yes(inner[plan.schema().index_of_column(column)?].clone().unalias()))
        }
        None => Ok(Transformed::no(term)),
    };
    over_table(
        input,
        exprs
            .into_iter()
            .map(|expr| Some(expr.transform_up(replace).ok()?.data))
            .collect::<Option<_>>()?,
    )
}

fn reading_in(node: &Node) -> Option<Arc<TableReader>> {
    node.all()
        .into_iter()
        .find_map(|descendant| descendant.operator::<TableScan>())
        .map(|scan| scan.reading.clone())
}

impl Compiler<'_> {
    /// Returns a [`Summary`] that computes the groups from partial results, if the input is a table
    /// and every aggregate can be computed in parts. If not, returns `otherwise`.
    pub(super) fn summarized(&self, plan: &Aggregate, otherwise: Node) -> Result<Node> {
        let exprs = plan.group_expr.iter().chain(&plan.aggr_expr).cloned().collect();
        let is_plain = |exprs: &Vec<Expr>| {
            self.feeds.is_empty()
                && !self.runner.options.rejects_bad_rows
                && !exprs.iter().any(Expr::is_volatile)
        };
        let Some((mut keys, reading)) =
            over_table(&plan.input, exprs).filter(is_plain).zip(reading_in(&otherwise))
        else {
            return Ok(otherwise);
        };
        if reading.lookup_keys().is_some() {
            return Ok(otherwise);
        }
        let calls = keys.split_off(plan.group_expr.len());
        let schema = &reading.schema;
        let mut arguments = Vec::<Expr>::new();
        let mut measures = Vec::<Measure<usize>>::new();
        let mut totals = Vec::new();
        for ((call, output), written) in
            calls.into_iter().zip(&otherwise.outputs[keys.len()..]).zip(&plan.aggr_expr)
        {
            let Expr::AggregateFunction(AggregateFunction { func, params }) =
                call.unalias_nested().data
            else {
                return Ok(otherwise);
            };
            let ([argument], false, None, []) =
                (&params.args[..], params.distinct, &params.filter, &params.order_by[..])
            else {
                return Ok(otherwise);
            };
            let is_mean = func.name() == "avg";
            let mut argument = bare(argument, schema);
            if let Expr::Cast(Cast { expr, field }) = argument
                && is_mean
                && *field.data_type() == DataType::Float64
                && expr.get_type(schema).map_df_err()?.is_integer()
            {
                argument = expr;
            }
            let Some(fold) = Fold::named(
                if is_mean { "sum" } else { func.name() },
                &argument.get_type(schema).map_df_err()?,
            ) else {
                return Ok(otherwise);
            };
            // A plain group-by adds floats faster than cells do, so only a star-tree makes them pay.
            let is_stored = |index: &Wanted| index.measures.iter().any(|(other, _)| *other == fold);
            let snapshot = &reading.snapshot;
            if fold == Fold::FloatSum
                && !(snapshot.uses_indexes && snapshot.layout().indexes.iter().any(is_stored))
            {
                return Ok(otherwise);
            }
            let counts_rows = fold == Fold::Count
                && argument.as_literal().is_some_and(|literal| !literal.is_null());
            let argument = (!counts_rows).then(|| index_or_push(&mut arguments, argument.clone()));
            let value = index_or_push(&mut measures, (fold, argument));
            let count = matches!(fold, Fold::Sum | Fold::FloatSum)
                .then(|| index_or_push(&mut measures, (Fold::Count, argument)));
            totals.push(Total {
                value,
                count,
                is_mean,
                data_type: output.data_type.clone(),
                text: super::texts([written]),
            });
        }
        let compile = |exprs: &[Expr]| {
            exprs
                .iter()
                .map(|expr| self.expression(expr, schema))
                .collect::<Result<Vec<Expression>>>()
        };
        let keys = compile(&keys)?;
        let arguments = compile(&arguments)?;
        let columns = std::collections::BTreeSet::from_iter(
            keys.iter().chain(&arguments).flat_map(|expr| expr.inputs.iter().copied()),
        );
        let label = otherwise.label.clone();
        let outputs = otherwise.moved();
        let scan = TableScan::node(reading.clone(), columns.into_iter().collect());
        Ok(Node::new(
            label,
            Summary { reading, keys, arguments, measures, totals, otherwise },
            vec![scan],
            outputs,
        ))
    }

    /// Returns the table on the right of a join with these `inputs`, if the join may read only some of it.
    pub(super) fn may_narrow(
        &self,
        plan: &logical::AsOf,
        inputs: &[Node],
    ) -> Option<Arc<TableReader>> {
        let leaf = std::iter::successors(inputs.first(), |node| node.inputs.first()).last()?;
        let is_cheap = inputs[0].size.is_some()
            || leaf.size.is_some_and(|leaf_size| leaf_size.rows <= SMALL_LEAF);
        over_table(&plan.inputs[1], Vec::new())?;
        reading_in(&inputs[1])
            .filter(|reader| reader.snapshot.uses_indexes && is_cheap && self.feeds.is_empty())
    }

    /// Wraps a join whose right side is a table in a [`Narrowing`], which previews the left rows.
    /// `at` is the column of their time. Any other join is returned unchanged.
    pub(super) fn narrowed(
        &self,
        plan: &logical::AsOf,
        mut join: Node,
        keys: KeyColumns,
        at: usize,
    ) -> Node {
        let exprs = [&plan.known, plan.events.first().unwrap_or(&plan.known)]
            .into_iter()
            .chain(plan.keys.iter().map(|key| &key.right))
            .cloned();
        let reading = self.may_narrow(plan, &join.inputs);
        let Some((exprs, reading)) = over_table(&plan.inputs[1], exprs.collect()).zip(reading)
        else {
            return join;
        };
        let schema = &reading.schema;
        let key = |(expr, &left): (&Expr, &usize)| {
            let table_column = column(expr, schema)?;
            let other = &join.inputs[0].outputs[left].data_type;
            let data_type = schema.field(table_column).data_type();
            let is_alike = data_type == other
                || (data_type.is_string() && other.is_string())
                || (data_type.is_integer() && other.is_integer());
            (is_alike && Cells::takes(data_type) && !data_type.is_floating())
                .then_some(table_column)
        };
        let columns = exprs[2..].iter().zip(&keys.columns).map(key).collect();
        let plain = |expr: &Expr| {
            expr.try_as_col()
                .and_then(|column: &Column| schema.maybe_index_of_column(column))
                .filter(|&index| Cells::takes(schema.field(index).data_type()))
        };
        let times = plain(&exprs[0]).map(|known| SearchColumns {
            at,
            known,
            rank: plain(&exprs[1]).unwrap_or(known),
        });
        let falls_back =
            plan.condition.is_some() || plan.deletions.is_some() || plain(&exprs[1]).is_none();
        let held = HeldRows::default();
        let left = join.inputs.remove(0);
        let size = left.size;
        let outputs = left.moved();
        join.inputs
            .insert(0, Node::new(String::new(), held.clone(), vec![left], outputs).sized(size));
        let outputs = join.moved();
        Node::new(
            String::new(),
            Narrowing { held, reading, keys, columns, times, terms: plan.terms, falls_back },
            vec![join],
            outputs,
        )
    }
}
