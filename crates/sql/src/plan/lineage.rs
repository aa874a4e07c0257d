//! Which of a plan's columns are a source's own, unchanged but for their names.

use std::sync::Arc;

use datafusion_common::DFSchema;
use datafusion_expr::utils::grouping_set_to_exprlist;
use datafusion_expr::{Distinct, Expr, LogicalPlan};

use super::{Site, What};
use crate::functions::WINDOW_END;
use crate::source::{Declared, Source};

pub struct Lineage {
    /// Each use of a source that has times, from left to right.
    pub sources: Vec<Arc<Source>>,
    pub columns: Vec<Option<Origin>>,
}

#[derive(Clone)]
pub struct Origin {
    /// A place in [`Lineage::sources`].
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

    /// The first place of one of a source's columns.
    pub fn find(&self, source: usize, column: &str) -> Option<usize> {
        let is_it = |own: &Origin| own.source == source && own.column == column;
        self.columns.iter().position(|origin| origin.as_ref().is_some_and(is_it))
    }

    /// The first place of the leftmost source's known column, or else of the end of a window on it.
    pub fn time(&self) -> Option<usize> {
        self.find(0, &self.declared(0)?.known).or_else(|| self.find(0, WINDOW_END))
    }

    /// The source, if the column at `place` is its known time.
    pub fn known_of(&self, place: usize) -> Option<usize> {
        let Origin { source, column, .. } = self.columns[place].as_ref()?;
        (self.declared(*source)?.known == *column).then_some(*source)
    }

    fn trace(&mut self, plan: &LogicalPlan) -> Origins {
        let mut inputs: Vec<Origins> = match plan {
            LogicalPlan::Subquery(subquery) => vec![self.trace(&subquery.subquery)],
            _ => plan.inputs().into_iter().map(|input| self.trace(input)).collect(),
        };
        let picked = |exprs: &[Expr], schema: &DFSchema| -> Origins {
            let origin = |expr: &Expr| {
                let bare = if let Expr::Alias(alias) = expr { &alias.expr } else { expr };
                let of = |own: &Expr| {
                    inputs[0][schema.maybe_index_of_column(own.try_as_col()?)?].clone()
                };
                let Expr::ScalarFunction(call) = bare else { return of(bare) };
                let time = call.args.first().filter(|_| call.name() == WINDOW_END)?;
                let own = of(if let Expr::Cast(cast) = time { &cast.expr } else { time })?;
                let is_known =
                    own.column == WINDOW_END || self.declared(own.source)?.known == own.column;
                is_known.then(|| Origin { column: WINDOW_END.to_owned(), ..own })
            };
            exprs.iter().map(origin).collect()
        };
        let mut origins = match (plan, Site::of(plan).map(|site| &site.mark.what)) {
            (_, Some(What::Source(source))) if source.times.is_some() => {
                let place = self.sources.len();
                self.sources.push(source.clone());
                let origin = |column| Some(Origin { source: place, column });
                plan.schema().fields().iter().map(|field| origin(field.name().clone())).collect()
            }
            (LogicalPlan::Projection(own), _) => picked(&own.expr, own.input.schema()),
            (LogicalPlan::Aggregate(own), _) => {
                let keys = grouping_set_to_exprlist(&own.group_expr).unwrap_or_default();
                picked(&keys.into_iter().cloned().collect::<Vec<_>>(), own.input.schema())
            }
            (LogicalPlan::Distinct(Distinct::On(own)), _) => {
                picked(&own.select_expr, own.input.schema())
            }
            (LogicalPlan::Unnest(own), _) => {
                own.dependency_indices.iter().map(|&place| inputs[0][place].clone()).collect()
            }
            // A union goes by its first side. See `provenance` for all of them.
            (LogicalPlan::Union(_), _) => inputs.remove(0),
            (LogicalPlan::RecursiveQuery(_), _) => Vec::new(),
            // The rest give their inputs' columns side by side, or the first of those, or more.
            _ => inputs.concat(),
        };
        origins.resize(plan.schema().fields().len(), None);
        origins
    }
}
