//! Rewrites aggregates of a left row's matches as calls that a [`RangeJoin`] can compute.

use datafusion_common::tree_node::TreeNode;
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::expr::{AggregateFunction, AggregateFunctionParams};
use datafusion_expr::{Case, Cast, Expr, ExprSchemable, lit, when};
use datafusion_functions_aggregate::expr_fn::count;
use thence_functions::{AS_PARTIAL_SUM, BUILT_IN, IDENTITY, PARTIAL_SUM, SUMMABLE};

use super::outer::Outer;
use crate::logical::names::named;
use crate::logical::{Conditions, Method, RangeBound, SidesRead, folded, is_subquery};

/// The calls of one [`RangeJoin`](crate::logical::RangeJoin), as they are collected.
pub(super) struct Calls<'c> {
    outer: &'c Outer<'c>,
    /// The columns of both sides.
    pub schema: DFSchema,
    calls: Vec<(AggregateFunction, String)>,
}

/// Returns `expr` without the marks that the binder has put round it.
pub(super) fn unmarked(expr: &Expr) -> &Expr {
    match expr {
        Expr::ScalarFunction(call) if [IDENTITY, SUMMABLE].contains(&call.name()) => {
            unmarked(&call.args[0])
        }
        other => other,
    }
}

/// Whether `expr` has a subquery that DataFusion allows only in a filter or a projection.
pub(super) fn has_membership_test(expr: &Expr) -> bool {
    let is_test = |term: &Expr| Ok(is_subquery(term) && !matches!(term, Expr::ScalarSubquery(_)));
    expr.exists(is_test).unwrap_or(true)
}

/// Returns a call of the aggregate `name` that is otherwise like `call`.
pub(super) fn like(call: &AggregateFunction, name: &str, argument: Expr) -> AggregateFunction {
    let params = AggregateFunctionParams { args: vec![argument], ..call.params.clone() };
    AggregateFunction { func: BUILT_IN.aggregate[name].clone(), params }
}

pub(super) fn with_filter(mut call: AggregateFunction, test: Expr) -> AggregateFunction {
    let filter = call.params.filter.take().map(|filter| *filter);
    call.params.filter = Some(filter.into_iter().fold(test, Expr::and).into());
    call
}

pub(super) fn coalesce(first: Expr, second: Expr) -> Expr {
    BUILT_IN.scalar["coalesce"].call(vec![first, second])
}

/// Returns the result of the sum or the extreme `call` on one row, whose argument is `value`.
pub(super) fn of_one_value(call: &AggregateFunction, value: Expr) -> Expr {
    match call.func.name() {
        PARTIAL_SUM => BUILT_IN.scalar[AS_PARTIAL_SUM].call(vec![value]),
        _ => value,
    }
}

impl<'c> Calls<'c> {
    pub fn new(outer: &'c Outer<'c>, right: &DFSchema) -> Option<Self> {
        Some(Self { outer, schema: outer.schema().join(right).ok()?, calls: Vec::new() })
    }

    /// The calls so far, each under the name of its column.
    pub fn named(&self) -> Vec<Expr> {
        let aliased = |(call, name): &(AggregateFunction, String)| {
            Expr::AggregateFunction(call.clone()).alias(name)
        };
        self.calls.iter().map(aliased).collect()
    }

    /// Whether the `FILTER` of some call has a bound.
    pub fn have_bounds(&self) -> bool {
        self.calls.iter().any(|(call, _)| !self.filter_of(call).bounds.is_empty())
    }

    fn filter_of(&self, call: &AggregateFunction) -> Conditions {
        Conditions::of(call.params.filter.as_deref(), self.outer.schema())
    }

    fn reads_left(&self, expr: &Expr) -> bool {
        SidesRead::by(expr, self.outer.schema()).has_left()
    }

    /// Adds a count of each left row's matches, and returns its column.
    pub fn matches(&mut self) -> Option<Expr> {
        let Expr::AggregateFunction(call) = count(lit(1i64)) else { return None };
        self.add(call)
    }

    /// Adds what `call` needs, and returns its value in terms of the join's output.
    pub fn add(&mut self, call: AggregateFunction) -> Option<Expr> {
        let params = &call.params;
        if params.args.iter().any(|argument| self.reads_left(argument)) {
            let data_type = Expr::AggregateFunction(call.clone()).get_type(&self.schema).ok()?;
            let value = self.add_conditional(&call)?;
            return Some(Expr::Cast(Cast::new(value.into(), data_type)));
        }
        let filter = self.filter_of(&call);
        let is_swept = Method::of(&call, &self.schema).is_some()
            && !params.order_by.iter().any(|key| self.reads_left(&key.expr))
            && filter.others.is_empty()
            && filter.keys.iter().all(|key| RangeBound::of_key(key).is_some())
            && !has_membership_test(&Expr::AggregateFunction(call.clone()));
        if !is_swept {
            return None;
        }
        let index = self.calls.iter().position(|(other, _)| *other == call).unwrap_or_else(|| {
            let name = self.outer.names.fresh(call.func.name());
            self.calls.push((call, name));
            self.calls.len() - 1
        });
        Some(named(&self.calls[index].1))
    }

    /// Adds a call whose argument holds a window, such as `sum(CASE WHEN p.ts > l.since THEN x END)`
    /// or `count_if(p.ts > l.since)`, with that window as its `FILTER`.
    fn add_conditional(&mut self, call: &AggregateFunction) -> Option<Expr> {
        let name = call.func.name();
        let [argument] = &call.params.args[..] else { return None };
        let is_plain_sum = matches!(name, "sum" | PARTIAL_SUM) && !call.params.distinct;
        let counted = |test: Expr| with_filter(like(call, "count", lit(1i64)), test);
        let mut argument = unmarked(argument);
        if let Expr::Case(Case { expr: None, when_then_expr, else_expr }) = argument {
            let [(test, value)] = &when_then_expr[..] else { return None };
            let takes_nulls = matches!(name, "first_value" | "last_value");
            let inside = with_filter(like(call, name, (**value).clone()), (**test).clone());
            let otherwise = else_expr.as_deref().map_or(Some(ScalarValue::Null), folded)?;
            if otherwise.is_null() && !takes_nulls {
                return self.add(inside);
            }
            let zero = ScalarValue::new_zero(&otherwise.data_type()).ok()?;
            (is_plain_sum && otherwise == zero).then_some(())?;
            let all = self.add(like(call, "count", lit(1i64)))?;
            let has_zeros = all.gt(self.add(counted((**test).clone()))?);
            let zeros = when(has_zeros, of_one_value(call, lit(zero))).end().ok()?;
            return Some(coalesce(self.add(inside)?, zeros));
        }
        // A test that is summed counts as 1 or 0, unless one of its operands is null.
        while let Expr::Cast(Cast { expr, field }) = argument
            && (field.data_type().is_integer()
                || *field.data_type() == arrow::datatypes::DataType::Boolean)
        {
            argument = unmarked(expr);
        }
        let conditions = Conditions::of([argument], self.outer.schema());
        let ([bound], [_], []) =
            (&conditions.bounds[..], &conditions.of_pairs()[..], &conditions.of_right[..])
        else {
            return None;
        };
        (is_plain_sum && !bound.has_waiver()).then_some(())?;
        let is_decided = bound.left.clone().is_not_null().and(bound.right.clone().is_not_null());
        let has_value = self.add(counted(is_decided))?.gt(lit(0i64));
        when(has_value, of_one_value(call, self.add(counted(bound.test()))?)).end().ok()
    }
}
