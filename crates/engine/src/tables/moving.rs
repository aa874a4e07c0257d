//! The move task, which cuts windows out of realtime segments and merges them with those windows'
//! offline rows.

use std::sync::Arc;

use datafusion_expr::{Expr, LogicalPlanBuilder, cast, lit};
use datafusion_functions_aggregate::expr_fn::{max, min, sum};
use thence_error::Result;
use thence_functions::MapDataFusionError;
use thence_index::Fold;
use thence_plan::shape::{Shape, named};
use thence_plan::snapshot::Snapshot;
use thence_store::{Claim, Drafts, Partition, Segment, Tier, Timeline};

use super::Maintenance;
use super::digests::Unseen;
use super::labels::labelled_runs;
use super::maintenance::Made;

type MergeStep = datafusion_common::Result<LogicalPlanBuilder>;

/// The steps of a merge. Each takes and gives the plain columns and the ordinal.
struct MergeSteps<'s>(&'s Shape, Timeline);

impl MergeSteps<'_> {
    fn columns(&self, rows: LogicalPlanBuilder, value: impl Fn(usize) -> Expr) -> MergeStep {
        rows.project(
            self.0
                .plain()
                .chain([self.0.layout.ordinal()])
                .map(|column| value(column).alias(self.0.name(column))),
        )
    }

    fn rounded(&self, rows: LogicalPlanBuilder) -> MergeStep {
        let Self(shape, time) = *self;
        let round = thence_functions::floor("round time", move |ticks| time.rounded(ticks));
        self.columns(rows, |column| match column == time.column && time.round.is_some() {
            true => cast(
                round.call(vec![shape.column(column)]),
                shape.layout.fields[column].data_type.clone(),
            ),
            false => shape.column(column),
        })
    }

    /// Groups by the columns that have no fold, and aggregates the others.
    fn grouped(&self, rows: LogicalPlanBuilder, folds: &[(Fold, usize)]) -> MergeStep {
        let shape = self.0;
        let alias = |column: usize| format!("the merged {}", self.0.name(column));
        let is_folded = |index: usize| folds.iter().any(|(_, column)| *column == index);
        let aggregate = |&(fold, column): &(Fold, usize)| {
            let function = match fold {
                Fold::Min => min,
                Fold::Max => max,
                _ => sum,
            };
            function(shape.column(column)).alias(alias(column))
        };
        let rows = rows.aggregate(
            shape.plain().filter(|&column| !is_folded(column)).map(|column| shape.column(column)),
            folds.iter().map(aggregate),
        )?;
        self.columns(rows, |column| {
            if is_folded(column) {
                cast(named(&alias(column)), shape.layout.fields[column].data_type.clone())
            } else {
                shape.column(column)
            }
        })
    }

    /// Dedups, rounds and rolls up the `fresh` rows with the `old` offline ones. Of equal rows the
    /// last stays, and a rolled-up row takes the ordinal of its first.
    fn merged(&self, fresh: LogicalPlanBuilder, old: LogicalPlanBuilder) -> MergeStep {
        let settings = &self.0.layout.settings;
        let ordinal = self.0.layout.ordinal();
        let plain = |rows| self.columns(rows, |column| self.0.column(column));
        let mut fresh = plain(fresh)?;
        let last = [(Fold::Max, ordinal)];
        if settings.dedups && settings.rollup.is_some() {
            fresh = self.grouped(fresh, &last)?;
        }
        let all = self.rounded(plain(old)?.union(fresh.build()?)?)?;
        match &settings.rollup {
            Some(metrics) => self.grouped(all, &[metrics, &[(Fold::Min, ordinal)][..]].concat()),
            None if settings.dedups => self.grouped(all, &last),
            None => Ok(all),
        }
    }
}

impl Maintenance {
    /// Writes the rows of `inputs` from before the time `before` as offline segments, and the rest
    /// as realtime ones.
    pub(super) fn moved(
        &self,
        drafts: &Drafts<'_>,
        snapshot: &Snapshot,
        inputs: &[Arc<Segment>],
        before: i128,
    ) -> Result<Made> {
        let shape = &snapshot.shape;
        let layout = snapshot.layout();
        let time = snapshot.timeline()?;
        let is_due = snapshot.time_is_under(before)?;
        let settings = &layout.settings;
        let due = snapshot.rows(inputs)?.filter(is_due.clone()).map_df_err()?;
        let window = snapshot.window()?;
        let mut starts = self
            .numbers(due.clone().aggregate([window.clone()], Vec::<Expr>::new()).map_df_err()?)?;
        starts.sort_unstable();
        let claim = Claim {
            layout,
            periods: Some(starts.iter().map(|&start| time.window(start.into())).collect()),
            tier: Tier::Offline,
        };
        let also: Vec<_> = snapshot
            .manifest
            .segments
            .iter()
            .filter(|segment| claim.covers(segment))
            .cloned()
            .collect();

        let mut fresh = due.clone();
        let mut dropped = 0;
        let old = snapshot.rows(&also)?;
        if let Some(keep) = &shape.keep {
            dropped = self.count(due.filter(keep.clone().is_not_true()).map_df_err()?)?;
            fresh = fresh.filter(keep.clone()).map_df_err()?;
        }
        let windows = claim.periods.unwrap_or_default();
        let Unseen { rows: fresh, digests, old_digests } =
            self.unseen(drafts, snapshot, fresh, &windows)?;
        let merged = match settings.dedups || settings.rollup.is_some() || time.round.is_some() {
            true => shape
                .derive(
                    MergeSteps(shape, time)
                        .merged(fresh, old)
                        .and_then(LogicalPlanBuilder::build)
                        .map_df_err()?,
                )?
                .into(),
            false => old.union(fresh.build().map_df_err()?).map_df_err()?,
        };

        let partition = settings.partition.map(|(column, count)| {
            (column, Partition { key: layout.fields[column].key.clone(), count, number: 0 })
        });
        let number = partition.clone().map_or(lit(0i64), |(column, partition)| {
            thence_functions::partition(move |digest| partition.of(digest))
                .call(vec![shape.column(column)])
        });
        let columns = (0..layout.fields.len())
            .map(|column| shape.column(column))
            .chain([window.alias("\nwindow"), number.alias("\npartition")]);
        let order = layout.order(Tier::Offline);
        let labels =
            [named("\nwindow")].into_iter().chain(partition.as_ref().map(|_| named("\npartition")));
        let keys = labels
            .chain(
                order.iter().copied().chain([layout.ordinal()]).map(|column| shape.column(column)),
            )
            .map(|key| key.sort(true, false));
        let sorted = LogicalPlanBuilder::project(merged, columns)
            .and_then(|rows| rows.sort(keys.collect::<Vec<_>>()))
            .map_df_err()?;
        let created = inputs.iter().chain(&also).map(|segment| segment.created).min().unwrap_or(0);
        let like = Segment { tier: Tier::Realtime, created, ..Segment::default() };
        let mut segments = self.write(
            drafts,
            snapshot,
            snapshot.ordered_rows(inputs)?.filter(is_due.is_not_true()).map_df_err()?,
            like.clone(),
        )?;
        let like = Segment { tier: Tier::Offline, sorted_by: layout.keys(&order), ..like };
        let writer = self.writer(drafts, layout.fields.clone(), like, settings.max_segment_rows);
        segments.extend(self.store(sorted, writer, |batch| {
            labelled_runs(batch, partition.as_ref().map(|partitioning| &partitioning.1))
        })?);
        Ok(Made { also, segments, digests, old_digests, dropped, windows })
    }
}
