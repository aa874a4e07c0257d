//! The logical node of a join that reduces each left row's matches: to aggregates, or to the first
//! few. No query names it. [Subqueries and groups](super::dependent) are rewritten as it.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::{DFSchema, DFSchemaRef, Result};
use datafusion_expr::expr::AggregateFunction;
use datafusion_expr::{Expr, ExprSchemable, LogicalPlan, UserDefinedLogicalNodeCore};

use super::{Conditions, behind_barrier, by_side, side_by_side};

/// A left join whose rows follow the left side.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RangeJoin {
    pub inputs: [LogicalPlan; 2],
    schema: DFSchemaRef,
    pub tests: Vec<Expr>,
    pub output: RangeOutput,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum RangeOutput {
    /// Each left row, followed by aggregates of its matches. Every aggregate has a [`Method`], and
    /// neither the join nor a `FILTER` has [other conditions](Conditions::others).
    Aggregates(Vec<Expr>),
    /// Each left row with some of its matches in the right side's order, or else with nulls.
    Rows(RowLimit),
}

/// `OFFSET skip LIMIT fetch`, for each left row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowLimit {
    pub skip: usize,
    pub fetch: usize,
}

/// How an aggregate is computed for all left rows without listing their matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Count,
    /// From the count and the exact sum.
    Sum,
    /// From exact sums of powers.
    Moments,
    /// From exact sums of the powers and products of two arguments.
    Comoments,
    /// As the value of the row that is first in some order.
    Pick,
    Quantile,
}

impl Method {
    /// Returns the method for a call on rows of `schema`, if it has one.
    pub fn of(call: &AggregateFunction, schema: &DFSchema) -> Option<Self> {
        let params = &call.params;
        let given = params.args.first()?.get_type(schema).ok()?;
        let is_number = given.is_numeric() && !matches!(given, DataType::Decimal256(..));
        let name = call.func.name();
        Some(match name {
            "count" if !params.distinct || params.args.len() == 1 => Self::Count,
            "sum" | "avg" if is_number || matches!(given, DataType::Duration(_)) => Self::Sum,
            thence_functions::PARTIAL_SUM => Self::Sum,
            "var" | "var_pop" | "stddev" | "stddev_pop" | "skewness" => Self::Moments,
            "min" | "max" | "bool_and" | "bool_or" => Self::Pick,
            _ if params.distinct => return None,
            "first_value" | "last_value" | "any_value" => Self::Pick,
            "median" | "percentile_cont" if is_number => Self::Quantile,
            "corr" | "covar_pop" | "covar_samp" => Self::Comoments,
            _ if name.starts_with("regr_") => Self::Comoments,
            _ => return None,
        })
    }
}

impl RangeJoin {
    pub(super) fn plan(
        inputs: [LogicalPlan; 2],
        tests: Vec<Expr>,
        output: RangeOutput,
    ) -> Result<LogicalPlan> {
        Self::new(inputs, tests, output).map(behind_barrier)
    }

    fn new(inputs: [LogicalPlan; 2], tests: Vec<Expr>, output: RangeOutput) -> Result<Self> {
        let mut schema = side_by_side(&inputs)?;
        if let RangeOutput::Aggregates(calls) = &output {
            let left =
                inputs[0].schema().iter().map(|(table, field)| Ok((table.cloned(), field.clone())));
            let fields = left.chain(calls.iter().map(|call| call.to_field(&schema)));
            schema = Arc::new(DFSchema::new_with_metadata(
                fields.collect::<Result<_>>()?,
                Default::default(),
            )?);
        }
        Ok(Self { inputs, schema, tests, output })
    }

    pub fn conditions(&self) -> Conditions {
        Conditions::of(&self.tests, self.inputs[0].schema())
    }

    fn calls(&self) -> &[Expr] {
        match &self.output {
            RangeOutput::Aggregates(calls) => calls,
            RangeOutput::Rows(_) => &[],
        }
    }
}

impl PartialOrd for RangeJoin {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl UserDefinedLogicalNodeCore for RangeJoin {
    fn name(&self) -> &str {
        "RangeJoin"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.inputs.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        [&self.tests, self.calls()].concat()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Range join")
    }

    fn with_exprs_and_inputs(
        &self,
        mut exprs: Vec<Expr>,
        inputs: Vec<LogicalPlan>,
    ) -> Result<Self> {
        let calls = exprs.split_off(self.tests.len());
        let output = match self.output {
            RangeOutput::Aggregates(_) => RangeOutput::Aggregates(calls),
            RangeOutput::Rows(limit) => RangeOutput::Rows(limit),
        };
        Self::new(inputs.try_into().expect("rules keep the number of inputs"), exprs, output)
    }

    fn necessary_children_exprs(&self, output: &[usize]) -> Option<Vec<Vec<usize>>> {
        let both = side_by_side(&self.inputs).ok()?;
        let read = self.tests.iter().chain(self.calls()).flat_map(Expr::column_refs);
        let read = read.filter_map(|column| both.maybe_index_of_column(column));
        let passed = self.schema.fields().len() - self.calls().len();
        let output = output.iter().copied().filter(|&index| index < passed);
        Some(by_side(&self.inputs, read.chain(output).collect()))
    }
}
