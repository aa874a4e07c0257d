//! Once types are settled, our operators take the place of DataFusion's where those go wrong:
//! arithmetic that would wrap round, casts, comparisons that go by [SQL's order](thence_functions::order),
//! days added in a zone, and `IN` that keeps its nulls.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::config::ConfigOptions;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DFSchema, Result, ScalarValue};
use datafusion_expr::expr::{InSubquery, SetComparison};
use datafusion_expr::{
    BinaryExpr, Cast, Expr, ExprSchemable, LogicalPlan, Operator, Projection, Subquery, TryCast,
    lit,
};
use datafusion_optimizer::AnalyzerRule;
use thence_functions::order::has_sort_form;
use thence_functions::types::{INTERVAL, zone_of};
use thence_functions::{BUILT_IN, OnFailure, external};

use super::comparisons::compared;

/// The analyzer rule that makes those replacements. It runs after type coercion.
#[derive(Debug)]
pub struct Strictness;

impl AnalyzerRule for Strictness {
    fn name(&self) -> &str {
        "strictness"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|plan| {
            super::wide::rewrite_exprs(plan, |expr, schema| {
                expr.transform_down_up(
                    |term| before_casts(term, schema),
                    |term| strict(term, schema),
                )
            })
        });
        Ok(rewritten?.data)
    }
}

fn has_list(expr: &Expr) -> Result<bool> {
    expr.exists(|term| Ok(matches!(term, Expr::InList(_))))
}

/// Hides an `IN` list inside an identity call. DataFusion would combine two lists as sets, and so
/// turn a null into true or false.
fn hide_list(term: Expr) -> Result<Transformed<Expr>> {
    Ok(match term {
        Expr::InList(_) => {
            Transformed::yes(BUILT_IN.scalar[thence_functions::IDENTITY].call(vec![term]))
        }
        // A list that was hidden already has just been hidden again.
        Expr::ScalarFunction(mut call) if call.name() == thence_functions::IDENTITY => {
            Transformed::yes(call.args.remove(0))
        }
        other => Transformed::no(other),
    })
}

/// Puts a term in the form in which it is compared, and returns whether that has changed it.
fn in_sort_form(term: &mut Expr, schema: &DFSchema) -> Result<bool> {
    let is_plain = match &*term {
        Expr::Literal(ScalarValue::Float64(Some(number)), _) => number.is_normal(),
        Expr::Cast(Cast { expr, .. }) => expr.get_type(schema)?.is_integer(),
        _ => false,
    };
    if is_plain || !has_sort_form(&term.get_type(schema)?) {
        return Ok(false);
    }
    *term = BUILT_IN.scalar[thence_functions::SORT_FORM].call(vec![std::mem::take(term)]);
    Ok(true)
}

fn subquery_in_sort_form(subquery: &mut Subquery) -> Result<()> {
    let plan = subquery.subquery.clone();
    let mut column = Expr::Column(plan.schema().columns().remove(0));
    if in_sort_form(&mut column, plan.schema())? {
        let projection = Projection::try_new(vec![column.alias("compared")], plan)?;
        subquery.subquery = Arc::new(LogicalPlan::Projection(projection));
    }
    Ok(())
}

/// Makes the checks and rewrites that need the casts inside a term to be still DataFusion's.
fn before_casts(mut term: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    if let Expr::ScalarFunction(call) = &term
        && call.name() == thence_functions::IDENTITY
        && let Expr::Cast(Cast { expr, field }) | Expr::TryCast(TryCast { expr, field }) =
            &call.args[0]
    {
        thence_functions::check_meaning(&expr.get_type(schema)?, field.data_type())
            .map_err(external)?;
    }
    // The year 9999 does not fit in nanoseconds, but can be compared with times that do.
    let mut has_changed = false;
    for operand in compared(&mut term) {
        if let Expr::Cast(Cast { expr, field }) = operand
            && let to @ DataType::Timestamp(..) = field.data_type()
            && let Some(cast) =
                thence_functions::cast(&expr.get_type(schema)?, to, OnFailure::Nearest)
        {
            *operand = cast.call(vec![std::mem::take(expr)]);
            has_changed = true;
        }
    }
    Ok(Transformed::new_transformed(term, has_changed))
}

/// Replaces one term with our version of it, if there is one.
fn strict(mut term: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    use Operator::{BitwiseShiftLeft, BitwiseShiftRight, Minus, Multiply, Plus};
    let mut has_changed = false;
    for operand in compared(&mut term) {
        has_changed |= in_sort_form(operand, schema)?;
    }
    if let Expr::InSubquery(InSubquery { subquery, .. })
    | Expr::SetComparison(SetComparison { subquery, .. }) = &mut term
    {
        subquery_in_sort_form(subquery)?;
        has_changed = true;
    }
    // DataFusion would make `NULL ~ '.*'` false. The empty pattern matches the same texts.
    let pattern = match &mut term {
        Expr::BinaryExpr(BinaryExpr {
            op: Operator::RegexMatch | Operator::RegexIMatch,
            right,
            ..
        }) => Some(&mut **right),
        Expr::ScalarFunction(call) if call.name() == "regexp_like" => call.args.get_mut(1),
        _ => None,
    };
    if let Some(pattern) = pattern
        && super::folded(pattern).is_some_and(|text| text.try_as_str() == Some(Some(".*")))
    {
        *pattern = lit("").cast_to(&pattern.get_type(schema)?, schema)?;
        has_changed = true;
    }
    let built_in = |name: &str| Some(BUILT_IN.scalar[name].clone());
    let (function, operands) = match &term {
        Expr::ScalarFunction(call)
            if [thence_functions::IDENTITY, thence_functions::SUMMABLE].contains(&call.name()) =>
        {
            return Ok(Transformed::yes(call.args[0].clone()));
        }
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Plus | Minus | Multiply), right })
            if left.get_type(schema)?.is_integer() && right.get_type(schema)?.is_integer() =>
        {
            // One call for a whole chain, since planning calls inside calls takes cubic time.
            let function = &BUILT_IN.scalar[&op.to_string()];
            let earlier = match &**left {
                Expr::ScalarFunction(call) if call.func == *function => call.args.clone(),
                other => vec![other.clone()],
            };
            return Ok(Transformed::yes(
                function.call([earlier, vec![(**right).clone()]].concat()),
            ));
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And | Operator::Or, right })
            if has_list(left)? && has_list(right)? =>
        {
            return term.transform_up(hide_list);
        }
        Expr::Negative(number) if number.get_type(schema)?.is_integer() => {
            let zero = lit(ScalarValue::new_zero(&number.get_type(schema)?)?);
            return Ok(Transformed::yes(BUILT_IN.scalar["-"].call(vec![zero, (**number).clone()])));
        }
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: op @ (BitwiseShiftLeft | BitwiseShiftRight),
            right,
        }) => (built_in(&op.to_string()), vec![&**left, right]),
        Expr::BinaryExpr(BinaryExpr { left, op: op @ (Plus | Minus), right }) => {
            let (time, span) = match left.get_type(schema)? {
                DataType::Interval(_) => (right, left),
                _ => (left, right),
            };
            // Elapsed time is the same in any zone, and Arrow adds it.
            let is_elapsed = matches!(span.as_literal(), Some(ScalarValue::IntervalMonthDayNano(Some(span))) if (span.months, span.days) == (0, 0));
            let is_ours =
                zone_of(&time.get_type(schema)?).is_some() && span.get_type(schema)? == INTERVAL;
            let name =
                if *op == Plus { thence_functions::LATER } else { thence_functions::EARLIER };
            (built_in(name).filter(|_| is_ours && !is_elapsed), vec![&**time, span])
        }
        Expr::Cast(Cast { expr, field }) => {
            let from = expr.get_type(schema)?;
            (thence_functions::cast(&from, field.data_type(), OnFailure::Fail), vec![&**expr])
        }
        Expr::TryCast(TryCast { expr, field }) => {
            let from = expr.get_type(schema)?;
            (thence_functions::cast(&from, field.data_type(), OnFailure::Null), vec![&**expr])
        }
        _ => (None, Vec::new()),
    };
    Ok(match function {
        Some(function) => Transformed::yes(function.call(operands.into_iter().cloned().collect())),
        None => Transformed::new_transformed(term, has_changed),
    })
}
