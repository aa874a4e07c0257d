//! A move: windows cut out of realtime segments, merged with what is offline of them already.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use datafusion_common::ScalarValue;
use datafusion_expr::{Expr, LogicalPlanBuilder, cast, lit};
use datafusion_functions_aggregate::expr_fn::{max, min, sum};
use thence_files::Result;
use thence_files::output::to_text;
use thence_index::{Fold, Value};
use thence_store::{Claim, Drafts, Label, Partition, Segment, Tier, Timeline};

use super::digests::Unseen;
use super::maintenance::Made;
use super::shape::named;
use super::{Maintenance, Shape, Snapshot};
use crate::error::{MapDataFusionError, query_error};
use crate::functions;

type Planned = datafusion_common::Result<LogicalPlanBuilder>;

impl Snapshot {
    pub(super) fn timeline(&self) -> Result<Timeline> {
        self.layout().settings.time.ok_or_else(|| query_error("the table no longer has a time"))
    }

    /// Ticks as a value of the time column, or the nearest that it can hold.
    pub(super) fn time(&self, ticks: i128) -> Result<ScalarValue> {
        let data_type = &self.layout().fields[self.timeline()?.column].data_type;
        let most = if data_type.primitive_width() == Some(4) {
            i32::MAX.into()
        } else {
            i128::from(i64::MAX)
        };
        ScalarValue::try_from_array(
            &Value::array(&[Value::Whole(ticks.clamp(-most - 1, most))], data_type)?,
            0,
        )
        .map_df_err()
    }

    pub(super) fn time_as_text(&self, ticks: i128) -> Result<String> {
        let text = to_text(&self.time(ticks)?.to_array().map_df_err()?)?;
        Ok(text.as_string::<i32>().value(0).to_owned())
    }

    /// The tick at which each row's window begins.
    pub(super) fn window(&self) -> Result<Expr> {
        let time = self.timeline()?;
        let start = functions::floor("window of", move |ticks| time.window(ticks));
        Ok(start.call(vec![self.shape.column(time.column)]))
    }

    pub(super) fn time_is_under(&self, ticks: i128) -> Result<Expr> {
        Ok(self.shape.column(self.timeline()?.column).lt(lit(self.time(ticks)?)))
    }
}

/// The steps of a merge. Each takes and gives the plain columns and the ordinal.
struct Merge<'s>(&'s Shape, Timeline);

impl Merge<'_> {
    fn columns(&self, rows: LogicalPlanBuilder, value: impl Fn(usize) -> Expr) -> Planned {
        rows.project(
            self.0
                .plain()
                .chain([self.0.layout.ordinal()])
                .map(|own| value(own).alias(self.0.name(own))),
        )
    }

    fn rounded(&self, rows: LogicalPlanBuilder) -> Planned {
        let Self(shape, time) = *self;
        let round = functions::floor("round time", move |own| time.rounded(own));
        self.columns(rows, |own| match own == time.column && time.round.is_some() {
            true => cast(
                round.call(vec![shape.column(own)]),
                shape.layout.fields[own].data_type.clone(),
            ),
            false => shape.column(own),
        })
    }

    /// One row for each value of the columns that have no fold.
    fn grouped(&self, rows: LogicalPlanBuilder, folds: &[(Fold, usize)]) -> Planned {
        let shape = self.0;
        let alias = |own: usize| format!("the merged {}", self.0.name(own));
        let is_folded = |own: usize| folds.iter().any(|(_, column)| *column == own);
        let aggregate = |&(fold, own): &(Fold, usize)| {
            let function = match fold {
                Fold::Min => min,
                Fold::Max => max,
                _ => sum,
            };
            function(shape.column(own)).alias(alias(own))
        };
        let rows = rows.aggregate(
            shape.plain().filter(|&own| !is_folded(own)).map(|own| shape.column(own)),
            folds.iter().map(aggregate),
        )?;
        self.columns(rows, |own| {
            if is_folded(own) {
                cast(named(&alias(own)), shape.layout.fields[own].data_type.clone())
            } else {
                shape.column(own)
            }
        })
    }

    /// Of equal rows the last stays, and a row that is rolled up stands where its first did.
    fn merged(&self, fresh: LogicalPlanBuilder, old: LogicalPlanBuilder) -> Planned {
        let settings = &self.0.layout.settings;
        let ordinal = self.0.layout.ordinal();
        let plain = |rows| self.columns(rows, |own| self.0.column(own));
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

/// A batch that ends with its window and its partition, as runs without them.
pub(super) fn runs(
    batch: RecordBatch,
    partition: Option<&Partition>,
) -> Result<Vec<(Label, RecordBatch)>> {
    let width = batch.num_columns() - 2;
    let [windows, numbers] =
        [width, width + 1].map(|own| batch.column(own).as_primitive::<Int64Type>());
    let rows = batch.project(&(0..width).collect::<Vec<_>>())?;
    let edges = arrow::compute::partition(&batch.columns()[width..])?;
    let run = |run: Range<usize>| {
        let partition = partition
            .map(|own| Partition { number: numbers.value(run.start) as u32, ..own.clone() });
        (Label { window: windows.value(run.start), partition }, rows.slice(run.start, run.len()))
    };
    Ok(edges.ranges().into_iter().map(run).collect())
}

impl Maintenance {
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
        let due = snapshot.rows(inputs, false)?.filter(is_due.clone()).map_df_err()?;
        let window = snapshot.window()?;
        let mut starts = self
            .numbers(due.clone().aggregate([window.clone()], Vec::<Expr>::new()).map_df_err()?)?;
        starts.sort_unstable();
        let claim = Claim {
            layout,
            periods: Some(starts.iter().map(|&own| time.window(own.into())).collect()),
            tier: Tier::Offline,
        };
        let also: Vec<_> =
            snapshot.manifest.segments.iter().filter(|own| claim.covers(own)).cloned().collect();

        let mut fresh = due.clone();
        let mut dropped = 0;
        let old = snapshot.rows(&also, false)?;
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
                    Merge(shape, time)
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
        let number = partition.clone().map_or(lit(0i64), |(column, own)| {
            functions::partition(move |digest| own.of(digest)).call(vec![shape.column(column)])
        });
        let columns = (0..layout.fields.len())
            .map(|own| shape.column(own))
            .chain([window.alias("\nwindow"), number.alias("\npartition")]);
        let order = layout.order(Tier::Offline);
        let labels =
            [named("\nwindow")].into_iter().chain(partition.as_ref().map(|_| named("\npartition")));
        let keys = labels
            .chain(order.iter().copied().chain([layout.ordinal()]).map(|own| shape.column(own)))
            .map(|own| own.sort(true, false));
        let sorted = LogicalPlanBuilder::project(merged, columns)
            .and_then(|own| own.sort(keys.collect::<Vec<_>>()))
            .map_df_err()?;
        let created = inputs.iter().chain(&also).map(|own| own.created).min().unwrap_or(0);
        let like = Segment { tier: Tier::Realtime, created, ..Segment::default() };
        let mut segments = self.write(
            drafts,
            snapshot,
            snapshot.rows(inputs, true)?.filter(is_due.is_not_true()).map_df_err()?,
            like.clone(),
        )?;
        let like = Segment { tier: Tier::Offline, sorted_by: layout.keys(&order), ..like };
        let writer = self.writer(drafts, layout.fields.clone(), like, settings.max_segment_rows);
        segments.extend(
            self.store(sorted, writer, |batch| runs(batch, partition.as_ref().map(|own| &own.1)))?,
        );
        Ok(Made { also, segments, digests, old_digests, dropped, windows })
    }
}
