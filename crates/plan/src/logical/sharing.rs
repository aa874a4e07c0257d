//! Computing a repeated subexpression once, where that cannot make a filter fail.
//!
//! DataFusion computes what the first condition of a filter shares with a later one in a projection
//! beneath the filter, and so on rows that the filter's other conditions remove.

use datafusion_common::Result;
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_expr::utils::split_conjunction;
use datafusion_expr::{BinaryExpr, Expr, Filter, LogicalPlan, Operator, lit};
use datafusion_optimizer::common_subexpr_eliminate::CommonSubexprEliminate;
use datafusion_optimizer::{OptimizerConfig, OptimizerRule};
use foldhash::HashMap;
use thence_functions::{Risk, as_tentative, risk_of_root, text_of};

/// DataFusion's `common_sub_expression_eliminate`, kept from the filters that it could make fail.
#[derive(Debug, Default)]
pub struct SafeSharing(CommonSubexprEliminate);

impl OptimizerRule for SafeSharing {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        // Nothing on the right of an `AND` is computed beforehand, unless its left has it too.
        let shielded = plan.transform_up_with_subqueries(|node| match node {
            LogicalPlan::Filter(mut filter) if is_at_risk(&filter)? => {
                filter.predicate = lit(true).and(filter.predicate);
                Ok(Transformed::yes(LogicalPlan::Filter(filter)))
            }
            other => Ok(Transformed::no(other)),
        })?;
        let mut shared = self.0.rewrite(shielded.data, config)?;
        if shared.transformed {
            shared = shared.transform_data(with_readable_names)?;
        }
        if !shielded.transformed {
            return Ok(shared);
        }
        shared.data.transform_up_with_subqueries(|mut node| {
            if let LogicalPlan::Filter(filter) = &mut node
                && let Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) =
                    &mut filter.predicate
                && **left == lit(true)
            {
                filter.predicate = std::mem::take(&mut **right);
            }
            Ok(Transformed::yes(node))
        })
    }
}

/// Whether a filter's first condition may fail on a row that the filter would not fail on.
fn is_at_risk(filter: &Filter) -> Result<bool> {
    let conditions = split_conjunction(&filter.predicate);
    if as_tentative(conditions[0]).is_some() {
        return Ok(true);
    }
    let is_guarded = |term: &Expr| {
        let lacks_it = |other: &&Expr| !other.exists(|part| Ok(part == term)).unwrap_or(false);
        Ok(risk_of_root(term, filter.input.schema()) != Risk::None
            && conditions[1..].iter().any(lacks_it))
    };
    conditions[0].exists(is_guarded)
}

/// DataFusion's prefix for the column of a shared expression.
const PREFIX: &str = "__common_expr_";

/// Puts the text of each shared expression before the name of its column. That text is all that
/// [`thence_functions::tidy`] leaves of it in a plan or an error.
fn with_readable_names(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let mut names = HashMap::<String, String>::default();
    plan.transform_up_with_subqueries(|node| {
        let mut rename = |mut term: Expr| {
            match &mut term {
                Expr::Alias(alias) if alias.name.starts_with(PREFIX) => {
                    let readable = format!("({}){}", text_of(&alias.expr), alias.name);
                    names.insert(std::mem::replace(&mut alias.name, readable.clone()), readable);
                }
                Expr::Column(column) if let Some(readable) = names.get(&column.name) => {
                    column.name.clone_from(readable);
                }
                _ => return Ok(Transformed::no(term)),
            }
            Ok(Transformed::yes(term))
        };
        let renamed = node.map_expressions(|expr| expr.transform_up(&mut rename))?;
        // A window passes on the columns of its input.
        if renamed.transformed
            || (!names.is_empty() && matches!(renamed.data, LogicalPlan::Window(_)))
        {
            return super::wide::recomputed(renamed.data).map(Transformed::yes);
        }
        Ok(renamed)
    })
}
