//! Once types are settled: arithmetic that fails where DataFusion's would wrap round, and casts
//! that round and read text as the rest of thence does, and `IN` that keeps its nulls.

use datafusion_common::config::ConfigOptions;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DFSchema, Result, ScalarValue};
use datafusion_expr::expr_rewriter::NamePreserver;
use datafusion_expr::utils::merge_schema;
use datafusion_expr::{BinaryExpr, Cast, Expr, ExprSchemable, LogicalPlan, Operator, TryCast, lit};
use datafusion_optimizer::AnalyzerRule;

use crate::functions::{self, BUILT_IN};

#[derive(Debug)]
pub struct Strictness;

impl AnalyzerRule for Strictness {
    fn name(&self) -> &str {
        "strictness"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|plan| {
            let (schema, names) = (merge_schema(&plan.inputs()), NamePreserver::new(&plan));
            plan.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(expr
                    .transform_up(|term| strict(term, &schema))?
                    .update_data(|expr| name.restore(expr)))
            })
        });
        Ok(rewritten?.data)
    }
}

fn has_list(expr: &Expr) -> Result<bool> {
    expr.exists(|term| Ok(matches!(term, Expr::InList(_))))
}

/// DataFusion would combine two `IN` lists as sets, and so make true or false of a null.
fn hide_list(term: Expr) -> Result<Transformed<Expr>> {
    Ok(match term {
        Expr::InList(_) => Transformed::yes(BUILT_IN.scalar[functions::IDENTITY].call(vec![term])),
        // A list that was hidden already has just been hidden again.
        Expr::ScalarFunction(mut call) if call.name() == functions::IDENTITY => {
            Transformed::yes(call.args.remove(0))
        }
        other => Transformed::no(other),
    })
}

fn is_zero(term: &Expr) -> bool {
    let value =
        if let Expr::Cast(cast) = term { super::folded(&cast.expr) } else { super::folded(term) };
    let as_float = value.and_then(|own| own.cast_to(&arrow::datatypes::DataType::Float64).ok());
    matches!(as_float, Some(ScalarValue::Float64(Some(0.0))))
}

fn strict(term: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    use Operator::{Minus, Multiply, Plus};
    let (function, operands) = match &term {
        Expr::ScalarFunction(call)
            if [functions::IDENTITY, functions::SUMMABLE].contains(&call.name()) =>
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
        // A long list is looked up by its bits, which tell the two zeros apart.
        Expr::InList(own)
            if own.expr.get_type(schema)?.is_floating() && own.list.iter().any(is_zero) =>
        {
            let zeros = [0.0, -0.0].map(|zero| {
                ScalarValue::Float64(Some(zero)).cast_to(&own.expr.get_type(schema)?).map(lit)
            });
            let list = own
                .list
                .iter()
                .filter(|own| !is_zero(own))
                .cloned()
                .map(Ok)
                .chain(zeros)
                .collect::<Result<_>>()?;
            return Ok(Transformed::yes(own.expr.clone().in_list(list, own.negated)));
        }
        Expr::Cast(Cast { expr, field }) => {
            (functions::cast(&expr.get_type(schema)?, field.data_type(), false), vec![expr])
        }
        Expr::TryCast(TryCast { expr, field }) => {
            (functions::cast(&expr.get_type(schema)?, field.data_type(), true), vec![expr])
        }
        _ => (None, Vec::new()),
    };
    Ok(match function {
        Some(function) => Transformed::yes(
            function.call(operands.into_iter().map(|operand| (**operand).clone()).collect()),
        ),
        None => Transformed::no(term),
    })
}
