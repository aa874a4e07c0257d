//! Column lineage: which of a plan's columns come from a source, unchanged but for their names.

use std::sync::Arc;

use datafusion_common::DFSchema;
use datafusion_expr::utils::grouping_set_to_exprlist;
use datafusion_expr::{Distinct, Expr, LogicalPlan};
use thence_functions::WINDOW_END;

use super::wide::ColumnIndex;
use super::{Site, What};
use crate::source::{Declared, Source};

/// The sources that a plan reads, and the origin of each of its output columns.
pub struct Lineage {
    /// Each use of a source that has times, from left to right.
    pub sources: Vec<Arc<Source>>,
    pub columns: Vec<Option<Origin>>,
}

/// The source column that an output column is a copy of.
#[derive(Clone)]
pub struct Origin {
    /// An index into [`Lineage::sources`].
    pub source: usize,
    pub column: String,
}

type Origins = Vec<Option<Origin>>;

impl Lineage {
    pub fn of(plan: &LogicalPlan) -> Self {
        let mut lineage = Self { sources: Vec::new(), columns: Vec::new() };
        lineage.columns = lineage.trace(plan);
        lineage
    }

    pub fn declared(&self, source: usize) -> Option<&Declared> {
        self.sources.get(source)?.times.as_ref()
    }

    /// Returns the index of the first output column that is a copy of `column` of `source`.
    pub fn find(&self, source: usize, column: &str) -> Option<usize> {
        let is_match = |origin: &Origin| origin.source == source && origin.column == column;
        self.columns.iter().position(|origin| origin.as_ref().is_some_and(is_match))
    }

    /// Returns the index of the first output column that is the leftmost source's known column, or
    /// else the end of a window on it.
    pub fn time(&self) -> Option<usize> {
        self.find(0, &self.declared(0)?.known).or_else(|| self.find(0, WINDOW_END))
    }

    /// Returns the source whose known time is the output column at `index`, if there is one.
    pub fn known_of(&self, index: usize) -> Option<usize> {
        let Origin { source, column, .. } = self.columns[index].as_ref()?;
        (self.declared(*source)?.known == *column).then_some(*source)
    }

    fn trace(&mut self, plan: &LogicalPlan) -> Origins {
        let mut inputs: Vec<Origins> = match plan {
            LogicalPlan::Subquery(subquery) => vec![self.trace(&subquery.subquery)],
            // A source hides those that its query reads.
            _ if super::provenance::declared_source(plan).is_some() => Vec::new(),
            _ => plan.inputs().into_iter().map(|input| self.trace(input)).collect(),
        };
        let picked = |exprs: &[Expr], schema: &DFSchema| -> Origins {
            let columns = ColumnIndex::new(schema);
            let origin = |expr: &Expr| {
                let bare = if let Expr::Alias(alias) = expr { &alias.expr } else { expr };
                let origin_of =
                    |operand: &Expr| inputs[0][columns.index_of(operand.try_as_col()?)?].clone();
                let Expr::ScalarFunction(call) = bare else { return origin_of(bare) };
                let time = call.args.first().filter(|_| call.name() == WINDOW_END)?;
                let time_origin =
                    origin_of(if let Expr::Cast(cast) = time { &cast.expr } else { time })?;
                let is_known = time_origin.column == WINDOW_END
                    || self.declared(time_origin.source)?.known == time_origin.column;
                is_known.then(|| Origin { column: WINDOW_END.to_owned(), ..time_origin })
            };
            exprs.iter().map(origin).collect()
        };
        let mut origins = match (plan, Site::of(plan).map(|site| &site.mark.what)) {
            (_, Some(What::Source(source))) if source.times.is_some() => {
                let source_index = self.sources.len();
                self.sources.push(source.clone());
                let origin = |column| Some(Origin { source: source_index, column });
                plan.schema().fields().iter().map(|field| origin(field.name().clone())).collect()
            }
            (LogicalPlan::Projection(projection), _) => {
                picked(&projection.expr, projection.input.schema())
            }
            (LogicalPlan::Aggregate(aggregate), _) => {
                let keys = grouping_set_to_exprlist(&aggregate.group_expr).unwrap_or_default();
                picked(&keys.into_iter().cloned().collect::<Vec<_>>(), aggregate.input.schema())
            }
            (LogicalPlan::Distinct(Distinct::On(distinct)), _) => {
                picked(&distinct.select_expr, distinct.input.schema())
            }
            (LogicalPlan::Unnest(unnest), _) => {
                unnest.dependency_indices.iter().map(|&index| inputs[0][index].clone()).collect()
            }
            // A union goes by its first side. See `provenance` for all of them.
            (LogicalPlan::Union(_), _) => inputs.remove(0),
            (LogicalPlan::RecursiveQuery(_), _) => Vec::new(),
            // Any other node outputs its inputs' columns side by side, possibly cut short or
            // followed by more.
            _ => inputs.concat(),
        };
        origins.resize(plan.schema().fields().len(), None);
        origins
    }
}
