//! Semi, anti, right and full as-of joins, which are built from inner and left ones.

use std::sync::Arc;

use datafusion_common::{Column, DFSchema, ScalarValue};
use datafusion_expr::expr::WindowFunction;
use datafusion_expr::{Expr, JoinType, LogicalPlan, LogicalPlanBuilder, cast, lit};
use sqlparser::ast::JoinConstraint;
use thence_error::Result;
use thence_functions::{BUILT_IN, MapDataFusionError};
use thence_parser::clauses::AsOfClauses;

use super::Binder;
use super::from::Pair;
use super::nodes::{columns, filtered, project};
use super::scope::Scope;
use crate::file_table::hidden_name;
use crate::logical::named_as;

/// Puts the `unmatched` right rows after the `joined` ones, with nulls in the left columns of `schema`.
fn with_unmatched(
    joined: LogicalPlan,
    unmatched: LogicalPlan,
    schema: &DFSchema,
) -> Result<LogicalPlan> {
    let side = |rows: LogicalPlan| {
        let value = |(index, column): (usize, Column)| {
            let null = || cast(lit(ScalarValue::Null), schema.field(index).data_type().clone());
            let value = if rows.schema().has_column(&column) { column.into() } else { null() };
            value.alias(index.to_string())
        };
        project(rows.clone(), schema.columns().into_iter().enumerate().map(value).collect())
    };
    let all = LogicalPlanBuilder::from(side(joined)?).union(side(unmatched)?);
    let all = all.and_then(LogicalPlanBuilder::build).map_df_err()?;
    project(all.clone(), named_as(schema, columns(&all)))
}

impl Binder<'_> {
    pub fn asof_of_kind(
        &mut self,
        sides: [Arc<Scope>; 2],
        kind: JoinType,
        constraint: JoinConstraint,
        clauses: &AsOfClauses,
    ) -> Result<Arc<Scope>> {
        if matches!(kind, JoinType::Inner | JoinType::Left) {
            return self.asof(sides, kind, constraint, clauses);
        }
        let Pair { left, right, both, visible, .. } = Pair::new(sides, kind, constraint.clone())?;
        let width = left.schema().fields().len() + right.schema().fields().len();
        let [mark, chosen] = ["right row", "match"].map(|name| hidden_name(name, width));
        let named = |name: &String| Expr::Column(Column::from_name(name));

        // Each right row gets a mark, which is its number if the unmatched ones must be found.
        let keeps_right = matches!(kind, JoinType::Right | JoinType::Full);
        let marked = if keeps_right {
            let number = WindowFunction::new(BUILT_IN.window["row_number"].clone(), Vec::new());
            let numbered = LogicalPlanBuilder::from(right.plan.clone())
                .window([Expr::from(number).alias(&mark)]);
            numbered.and_then(LogicalPlanBuilder::build).map_df_err()?
        } else {
            project(
                right.plan.clone(),
                [columns(&right.plan), vec![lit(true).alias(&mark)]].concat(),
            )?
        };
        let sides = [left.clone(), Scope::showing(marked.clone(), right.visible.clone())];
        let matches = self.asof(sides, JoinType::Left, constraint, clauses)?.plan.clone();

        let plan = match kind {
            JoinType::LeftSemi => {
                project(filtered(matches, named(&mark).is_not_null())?, columns(&left.plan))?
            }
            JoinType::LeftAnti => {
                project(filtered(matches, named(&mark).is_null())?, columns(&left.plan))?
            }
            _ => {
                let choices = project(matches.clone(), vec![named(&mark).alias(&chosen)])?;
                let unmatched = LogicalPlanBuilder::from(marked)
                    .join_on(choices, JoinType::LeftAnti, [named(&chosen).eq(named(&mark))])
                    .and_then(LogicalPlanBuilder::build);
                let is_kept = lit(kind == JoinType::Full).or(named(&mark).is_not_null());
                with_unmatched(filtered(matches, is_kept)?, unmatched.map_df_err()?, both.schema())?
            }
        };
        Ok(Scope::showing(plan, visible))
    }
}
