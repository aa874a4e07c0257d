//! Reorders inner joins that, as they are written, would pair every row with every other.
//!
//! In `FROM part, supplier, lineitem`, only the third table relates the first two. So it is joined
//! second. To keep the documented order of rows, the tables are numbered first and the result is
//! sorted by those numbers. Any other choice, such as which side of a join is cut down by the other's
//! keys, is made as the query runs.

use std::collections::BTreeSet;

use datafusion_common::Result;
use datafusion_common::tree_node::Transformed;
use datafusion_expr::expr::WindowFunction;
use datafusion_expr::utils::{conjunction, split_conjunction};
use datafusion_expr::{BinaryExpr, Expr, JoinType, LogicalPlan, LogicalPlanBuilder, Operator};
use thence_functions::BUILT_IN;

use super::names::{Names, columns};
use super::{KeyPair, is_lateral, is_timed, reads_outer_rows};

/// A run of inner joins, and the filter above it.
#[derive(Default)]
struct Chain<'p> {
    /// In the order written.
    relations: Vec<&'p LogicalPlan>,
    conditions: Vec<Expr>,
}

impl<'p> Chain<'p> {
    fn add(&mut self, plan: &'p LogicalPlan) {
        match plan {
            LogicalPlan::Join(join)
                if join.join_type == JoinType::Inner && !is_lateral(&join.right) =>
            {
                self.add(&join.left);
                self.add(&join.right);
                self.conditions.extend(KeyPair::of_join(join).iter().map(KeyPair::test));
                self.conditions.extend(join.filter.iter().flat_map(split_conjunction).cloned());
            }
            _ => self.relations.push(plan),
        }
    }

    /// The relations that a condition reads.
    fn read_by(&self, condition: &Expr) -> BTreeSet<usize> {
        let owner = |column| {
            self.relations.iter().position(|relation| relation.schema().has_column(column))
        };
        condition.column_refs().into_iter().filter_map(owner).collect()
    }

    /// Returns the written order, except that a relation waits until a condition relates it to those
    /// before, if an equality relates some other one.
    fn order(&self) -> Vec<usize> {
        let is_equality = |condition: &Expr| {
            matches!(condition, Expr::BinaryExpr(BinaryExpr { op: Operator::Eq, .. }))
        };
        let links: Vec<_> = self
            .conditions
            .iter()
            .map(|condition| (self.read_by(condition), is_equality(condition)))
            .collect();
        let mut waiting: Vec<usize> = (1..self.relations.len()).collect();
        let mut order = vec![0];
        while let Some(&next) = waiting.first() {
            let joins = |relation: usize, read: &BTreeSet<usize>| {
                read.len() > 1
                    && read.contains(&relation)
                    && read.iter().all(|other| *other == relation || order.contains(other))
            };
            let is_cheap = self.relations[next].max_rows().is_some_and(|rows| rows <= 1)
                || links.iter().any(|(read, _)| joins(next, read));
            let is_keyed = |&relation: &usize| {
                links.iter().any(|(read, is_equality)| *is_equality && joins(relation, read))
            };
            let chosen = if is_cheap { 0 } else { waiting.iter().position(is_keyed).unwrap_or(0) };
            order.push(waiting.remove(chosen));
        }
        order
    }

    fn joined(self, order: &[usize], names: &Names) -> Result<LogicalPlanBuilder> {
        // The relations after the last that has moved keep their places, and are joined to sorted rows.
        let moved =
            (0..order.len()).rfind(|&place| order[place] != place).map_or(0, |last| last + 1);
        let mut numbers = Vec::new();
        let mut relations: Vec<LogicalPlan> = self.relations.into_iter().cloned().collect();
        // A stable sort leaves the rows of the last relation in order by itself.
        for relation in &mut relations[..moved - 1] {
            let numbering = WindowFunction::new(BUILT_IN.window["row_number"].clone(), Vec::new());
            let (call, number) = names.give(numbering.into(), "row");
            *relation = LogicalPlanBuilder::from(relation.clone()).window([call])?.build()?;
            numbers.push(number.sort(true, false));
        }
        let mut rows = LogicalPlanBuilder::from(relations[0].clone());
        for (place, &relation) in order.iter().enumerate().skip(1) {
            rows = rows.cross_join(relations[relation].clone())?;
            if place + 1 == moved {
                rows = rows.sort(numbers.clone())?;
            }
        }
        conjunction(self.conditions).into_iter().try_fold(rows, LogicalPlanBuilder::filter)
    }
}

pub(super) fn avoid_cross_products(plan: LogicalPlan, names: &Names) -> Result<LogicalPlan> {
    let reorder = |node: LogicalPlan| {
        let mut chain = Chain::default();
        match &node {
            LogicalPlan::Filter(filter) => {
                chain.add(&filter.input);
                chain.conditions.extend(split_conjunction(&filter.predicate).into_iter().cloned());
            }
            other => chain.add(other),
        }
        if chain.relations.len() < 3 {
            return Ok(Transformed::no(node));
        }
        let order = chain.order();
        if order.is_sorted() || is_timed(&node) || reads_outer_rows(&node) {
            return Ok(Transformed::no(node));
        }
        Ok(Transformed::yes(chain.joined(&order, names)?.project(columns(node.schema()))?.build()?))
    };
    Ok(plan.transform_down_with_subqueries(reorder)?.data)
}
