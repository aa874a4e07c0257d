//! Compiling the bounds of a join, and the aggregates of its ranges.

use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, FieldRef};
use datafusion_common::DFSchema;
use datafusion_expr::expr::{AggregateFunction, NullTreatment};
use datafusion_expr::utils::conjunction;
use datafusion_expr::{Expr, ExprSchemable, LogicalPlan};
use thence_error::{Error, ErrorKind, Result};
use thence_functions::MapDataFusionError;
use thence_plan::logical::{self, Conditions, Method, RangeBound, RangeJoin};

use super::{Compiler, index_or_push, lowered, options, texts};
use crate::Node;
use crate::accumulation::Aggregate;
use crate::join::{BoundExprs, Join, RangeCondition};
use crate::keys::KeyColumns;
use crate::node::NodeColumn;
use crate::ordinals::Operand;
use crate::range::{
    BoundColumns, RangeAggregate, RangeCall, RangeWindow, RangeWindows, SideColumns,
};
use crate::rows::{Filter, Project};

fn operands(bound: &RangeBound) -> [Operand<Expr>; 2] {
    [
        Operand { value: bound.left.clone(), waiver: bound.left_waiver.clone() },
        Operand { value: bound.right.clone(), waiver: bound.right_waiver.clone() },
    ]
}

/// The expressions that each side of a range aggregate carries into its buckets.
#[derive(Default)]
struct Carried([Vec<Expr>; 2]);

impl Carried {
    /// Returns the column of the partitioned rows that has `expr`. The first is their key.
    fn column(&mut self, side: usize, expr: &Expr) -> usize {
        1 + index_or_push(&mut self.0[side], expr.clone())
    }

    fn bound(&mut self, bound: &RangeBound) -> Result<BoundColumns> {
        let [left, right] = operands(bound);
        Ok(BoundColumns {
            comparison: bound.comparison,
            left: left.try_map(|expr| Ok(self.column(0, expr)))?,
            right: right.try_map(|expr| Ok(self.column(1, expr)))?,
        })
    }

    fn call(
        &mut self,
        call: AggregateFunction,
        text: String,
        result: &FieldRef,
        schema: &DFSchema,
    ) -> Result<RangeCall> {
        let method = Method::of(&call, schema).ok_or_else(|| changed_shape(&text))?;
        let AggregateFunction { func, mut params } = call;
        let name = func.name().to_owned();
        let is_distinct = std::mem::take(&mut params.distinct) && method != Method::Pick;
        let filter = params.filter.take().map(|filter| self.column(1, &filter));
        let is_counted_constant = |expr: &Expr| {
            method == Method::Count
                && !is_distinct
                && expr.as_literal().is_some_and(|value| !value.is_null())
        };
        let count = if method == Method::Quantile { 1 } else { params.args.len() };
        let arguments = params.args[..count].iter().filter(|expr| !is_counted_constant(expr));
        let arguments =
            arguments.map(|expr| Ok((self.column(1, expr), expr.get_type(schema).map_df_err()?)));
        let arguments: Vec<(usize, DataType)> = arguments.collect::<Result<_>>()?;
        let extreme =
            |descending| vec![(arguments[0].0, SortOptions { descending, nulls_first: false })];
        let order = match name.as_str() {
            "min" | "bool_and" => extreme(false),
            "max" | "bool_or" => extreme(true),
            "last_value" => params
                .order_by
                .iter()
                .map(|key| (self.column(1, &key.expr), !options(key)))
                .collect(),
            _ if method == Method::Pick => params
                .order_by
                .iter()
                .map(|key| (self.column(1, &key.expr), options(key)))
                .collect(),
            _ => Vec::new(),
        };
        let takes_nulls = matches!(name.as_str(), "first_value" | "last_value")
            && params.null_treatment != Some(NullTreatment::IgnoreNulls);
        let function = lowered(AggregateFunction { func, params }, schema)?;
        let data_type = NodeColumn::new(result.data_type()).data_type;
        let aggregate = Aggregate { function, is_distinct, arguments, filter, data_type, text };
        Ok(RangeCall { aggregate, method, order, takes_nulls, output: 0 })
    }
}

fn changed_shape(text: &str) -> Error {
    Error::new(ErrorKind::Internal, format!("optimizing has left {text} with no way to be swept"))
}

/// If the rows of `input` are the pairs of a join by a range index, notes that all of them are listed
/// for this `reason`. Returns the words to add to the label of the node above.
pub(super) fn explain_pairs(mut input: &Node, reason: impl FnOnce() -> String) -> String {
    while input.operator::<Project>().is_some() || input.operator::<Filter>().is_some() {
        input = &input.inputs[0];
    }
    let join = input
        .operator::<Join>()
        .filter(|join| join.lists_ranges() && join.why_pairs.get().is_none());
    join.map_or(String::new(), |join| {
        format!(
            "; {}",
            join.why_pairs
                .get_or_init(|| format!("takes every pair of rows in range, since {}", reason()))
        )
    })
}

impl Compiler<'_> {
    /// Compiles the parts of a join's condition, if it has bounds.
    pub(super) fn range_condition(
        &self,
        conditions: &Conditions,
        plans: [&LogicalPlan; 2],
        both: &DFSchema,
    ) -> Result<Option<RangeCondition>> {
        if conditions.bounds.is_empty() {
            return Ok(None);
        }
        let [left_schema, right_schema] = plans.map(LogicalPlan::schema);
        let bound = |bound: &RangeBound| {
            let [left, right] = operands(bound);
            Ok(BoundExprs {
                comparison: bound.comparison,
                left: left.try_map(|expr| self.expression(expr, left_schema))?,
                right: right.try_map(|expr| self.expression(expr, right_schema))?,
            })
        };
        let all = |tests: Vec<Expr>, schema| {
            conjunction(tests).map(|test| self.condition(&test, schema)).transpose()
        };
        let rest = Conditions { bounds: Vec::new(), of_left: Vec::new(), ..conditions.clone() };
        Ok(Some(RangeCondition {
            bounds: conditions.bounds.iter().map(bound).collect::<Result<_>>()?,
            gate: all(conditions.of_left.clone(), left_schema)?,
            rest: all([rest.of_pairs(), rest.of_right].concat(), both)?,
        }))
    }

    /// Compiles a join that gives aggregates. Those that are not `wanted` are left out.
    pub(super) fn range_aggregate(
        &self,
        join: &RangeJoin,
        calls: &[Expr],
        schema: &DFSchema,
        wanted: &[bool],
    ) -> Result<Node> {
        let [left, right] = &join.inputs;
        let width = left.schema().fields().len();
        let both = left.schema().join(right.schema()).map_df_err()?;
        let shared = join.conditions();
        let mut carried = Carried::default();
        let mut windows = RangeWindows::default();
        let mut outputs = Vec::new();
        let mut picked: Vec<usize> = (0..width).collect();
        for (index, (expr, result)) in calls.iter().zip(&schema.fields()[width..]).enumerate() {
            // A call that nothing reads stands for any column, but there must be one to search for.
            if !wanted[width + index] && (!outputs.is_empty() || index + 1 < calls.len()) {
                picked.push(width);
                continue;
            }
            let text = texts([expr]);
            let Expr::AggregateFunction(mut call) = self.settled(expr)?.unalias_nested().data
            else {
                return Err(changed_shape(&text));
            };
            let mut filter = Conditions::of(call.params.filter.take().as_deref(), left.schema());
            if !shared.others.is_empty() || !filter.others.is_empty() {
                return Err(changed_shape(&text));
            }
            for key in &filter.keys {
                filter.bounds.extend(RangeBound::of_key(key).ok_or_else(|| changed_shape(&text))?);
            }
            call.params.filter =
                conjunction(shared.of_right.iter().cloned().chain(filter.of_right)).map(Box::new);
            let mut bounds = Vec::new();
            for bound in shared.bounds.iter().chain(&filter.bounds) {
                bounds.push(index_or_push(&mut windows.bounds, carried.bound(bound)?));
            }
            let gate = conjunction(shared.of_left.iter().cloned().chain(filter.of_left));
            let gate = gate.map(|gate| carried.column(0, &gate));
            let call =
                RangeCall { output: outputs.len(), ..carried.call(call, text, result, &both)? };
            picked.push(width + outputs.len());
            outputs.push(NodeColumn::new(result.data_type()));
            match windows
                .windows
                .iter_mut()
                .find(|window| window.bounds == bounds && window.gate == gate)
            {
                Some(window) => window.calls.push(call),
                None => windows.windows.push(RangeWindow { bounds, gate, calls: vec![call] }),
            }
        }

        let keys = logical::key_exprs([left, right], &shared.keys)?;
        let side = |side: usize| {
            let exprs = keys[side].iter().chain(&carried.0[side]);
            Ok::<_, Error>(SideColumns {
                exprs: exprs
                    .map(|expr| self.expression(expr, join.inputs[side].schema()))
                    .collect::<Result<_>>()?,
                keys: KeyColumns {
                    columns: (0..shared.keys.len()).collect(),
                    nulls_match: shared.keys.iter().map(|key| key.nulls_match).collect(),
                },
            })
        };
        let sides = [side(0)?, side(1)?];
        let inputs = vec![self.compile(left)?, self.compile(right)?];
        // The left columns pass through, and stay whole unless they are spooled.
        let passed =
            if inputs[0].size.is_some() { inputs[0].outputs.clone() } else { inputs[0].moved() };
        let tests: Vec<String> = shared.of_pairs().iter().map(|test| texts([test])).collect();
        let label = format!("Aggregate by a sweep: {} on {}", texts(calls), tests.join(" AND "));
        let node =
            Node::new(label, RangeAggregate { sides, windows }, inputs, [passed, outputs].concat());
        Ok(Project::pick(node, picked))
    }
}
