//! Which of DataFusion's optimizer rules run, and in what order.
//!
//! A rule runs only if it is named here, so one that a later DataFusion adds is off until someone
//! has read it. A rule must not change the order of rows or which rows a `LIMIT` keeps, and must
//! not remove a [barrier](super::behind_barrier). That excludes `eliminate_cross_join`,
//! `unions_to_filter`, `push_down_limit` and `eliminate_limit`. The two rules for leaf expressions
//! serve only DataFusion's own scans.

use std::sync::Arc;

use datafusion_common::tree_node::TreeNode;
use datafusion_expr::{Expr, LogicalPlan};
use datafusion_optimizer as df;

use super::cancellable::{SharedRule, cancellable};
use super::pruning::prune;
use super::pushdown::SafePushDown;
use super::sharing::SafeSharing;
use super::wide_rules::{group_distinct, or_if_wide, simplify, skip};

fn allowed() -> Vec<SharedRule> {
    vec![
        Arc::new(df::rewrite_set_comparison::RewriteSetComparison::new()),
        or_if_wide(df::optimize_unions::OptimizeUnions::new(), skip),
        or_if_wide(df::simplify_expressions::SimplifyExpressions::new(), simplify),
        or_if_wide(
            df::replace_distinct_aggregate::ReplaceDistinctWithAggregate::new(),
            group_distinct,
        ),
        or_if_wide(df::eliminate_join::EliminateJoin::new(), skip),
        Arc::new(df::decorrelate_predicate_subquery::DecorrelatePredicateSubquery::new()),
        Arc::new(df::scalar_subquery_to_join::ScalarSubqueryToJoin::new()),
        Arc::new(df::decorrelate_lateral_join::DecorrelateLateralJoin::new()),
        Arc::new(df::extract_equijoin_predicate::ExtractEquijoinPredicate::new()),
        or_if_wide(df::eliminate_duplicated_expr::EliminateDuplicatedExpr::new(), skip),
        Arc::new(df::eliminate_filter::EliminateFilter::new()),
        Arc::new(df::propagate_empty_relation::PropagateEmptyRelation::new()),
        Arc::new(df::filter_null_join_keys::FilterNullJoinKeys::default()),
        Arc::new(df::eliminate_outer_join::EliminateOuterJoin::new()),
        Arc::new(SafePushDown::default()),
        Arc::new(df::single_distinct_to_groupby::SingleDistinctToGroupBy::new()),
        Arc::new(df::eliminate_group_by_constant::EliminateGroupByConstant::new()),
        Arc::new(SafeSharing::default()),
        pruning(),
    ]
}

/// The rule that removes the columns that nothing reads.
pub(super) fn pruning() -> SharedRule {
    or_if_wide(df::optimize_projections::OptimizeProjections::new(), prune)
}

const SPLITS_GROUPS: &str = "single_distinct_aggregation_to_group_by";

/// The only rules that have anything to do in a [simple](is_simple) plan.
const SIMPLE: [&str; 7] = [
    "simplify_expressions",
    "eliminate_filter",
    "propagate_empty_relation",
    "push_down_filter",
    "eliminate_duplicated_expr",
    "common_sub_expression_eliminate",
    "optimize_projections",
];

/// Whether `plan` only filters, groups and sorts one table. Such a query spends most of its time in
/// planning.
fn is_simple(plan: &LogicalPlan) -> bool {
    let is_special = |term: &Expr| {
        let is_distinct = matches!(term, Expr::AggregateFunction(call) if call.params.distinct);
        Ok(is_distinct || super::is_subquery(term) || matches!(term, Expr::GroupingSet(_)))
    };
    let is_plain = || {
        plan.expressions()
            .iter()
            .all(|expr| expr.exists(is_special).is_ok_and(|has_special| !has_special))
    };
    match plan {
        LogicalPlan::TableScan(scan) => crate::snapshot::Snapshot::of(scan).is_some(),
        LogicalPlan::Projection(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Aggregate(_)
        | LogicalPlan::Sort(_)
        | LogicalPlan::Limit(_) => is_simple(plan.inputs()[0]) && is_plain(),
        _ => false,
    }
}

/// Returns the rules to run on an analyzed plan.
pub(super) fn for_plan(plan: &LogicalPlan) -> Vec<SharedRule> {
    let mut rules = allowed();
    // A stream's groups must close in one step.
    if super::is_timed(plan) {
        rules.retain(|rule| rule.name() != SPLITS_GROUPS);
    }
    if is_simple(plan) {
        rules.retain(|rule| SIMPLE.contains(&rule.name()));
    }
    rules.into_iter().map(cancellable).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_allowed_rules_run_in_datafusions_order() {
        let all = df::Optimizer::new().rules;
        let mut names = all.iter().map(|rule| rule.name());
        for rule in allowed() {
            assert!(names.any(|name| name == rule.name()), "{}", rule.name());
        }
    }

    #[test]
    fn each_rule_that_is_chosen_by_name_is_allowed() {
        for name in SIMPLE.into_iter().chain([SPLITS_GROUPS]) {
            assert!(allowed().iter().any(|rule| rule.name() == name), "{name}");
        }
    }
}
