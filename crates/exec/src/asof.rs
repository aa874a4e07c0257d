//! `ASOF JOIN`, by the strategies of `thence join`. Rows follow the left side.
//!
//! Those strategies may read a side twice. A side that is not cheap to read again is spooled.

mod findings;

use std::sync::{Arc, OnceLock};

use arrow::array::{Array, AsArray, BooleanArray};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::DataType;
use thence_error::Result;
use thence_files::input::Size;
use thence_functions::exactly;
use thence_join::{
    AsOfPlan, Findings, KeptColumn, LeftRows, MatchContext, Matched, Matcher, RightPart,
    RightSchema, RightTimeColumns, Sides, Terms, TickWidth, TimeCells, TimedRows, Timing,
};
use thence_kernels::{Keys, Tick};
use thence_runtime::{Workers, then};

use crate::batch::BatchColumn;
use crate::context::{BatchSize, ScanContext};
use crate::keys::KeyColumns;
use crate::node::{Batches, Operator};
use crate::spool::Spool;
use crate::{Batch, Node, QueryContext};

pub use self::findings::{AsOfWatch, Coverage, KnownTimeScan, MidnightCheck};

/// A column's index, and its type.
pub type TypedColumn = (usize, DataType);

/// The columns that say which rows can match, and when.
#[derive(Clone)]
pub struct AsOfColumns {
    pub terms: Terms,
    pub at: TypedColumn,
    pub known: TypedColumn,
    pub event: Option<TypedColumn>,
    /// A left column that must be true.
    pub gate: Option<usize>,
    /// For each side, the keys that are floats, in which NaN matches nothing.
    pub floats: [Vec<usize>; 2],
    pub(super) findings: Arc<Findings>,
    pub(super) midnight_check: MidnightCheck,
}

type Valid = Option<NullBuffer>;

impl AsOfColumns {
    /// Lowers the join to the plan that `thence join` has too.
    pub fn plan(&self, width: TickWidth) -> Result<AsOfPlan> {
        let event = self.event.as_ref().map(|(_, data_type)| data_type);
        let timing = Timing::declared(&self.at.1, &self.known.1, event, self.terms, width)?;
        Ok(AsOfPlan { timing, findings: self.findings.clone() })
    }

    fn without_nans(&self, side: usize, batch: &Batch<'_>, mut valid: Valid) -> Result<Valid> {
        for &column in &self.floats[side] {
            let floats = exactly(&batch.array(column)?, &DataType::Float64)?;
            let numbers = floats
                .as_primitive::<arrow::datatypes::Float64Type>()
                .iter()
                .map(|x| !x.is_some_and(f64::is_nan));
            valid = NullBuffer::union(valid.as_ref(), Some(&numbers.collect()));
        }
        Ok(valid)
    }

    /// Reads a left batch's times, and the mask of the rows that can match.
    pub fn of_left<T: Tick>(
        &self,
        plan: &AsOfPlan,
        left: &Batch<'_>,
    ) -> Result<(ScalarBuffer<T>, Valid)> {
        let locate_error = &|fault| left.locate(fault);
        let (at, mut valid) =
            plan.left_times(TimeCells { array: left.array(self.at.0)?, locate_error })?;
        if plan.timing.may_be_days {
            self.midnight_check.check_stream(&self.findings.midnights)?;
        }
        if let Some(gate) = self.gate {
            let gate = exactly(&left.array(gate)?, &DataType::Boolean)?;
            valid = NullBuffer::union(
                valid.as_ref(),
                Some(&gate.as_boolean().iter().map(|open| open == Some(true)).collect()),
            );
        }
        Ok((at, self.without_nans(0, left, valid)?))
    }

    /// Reads a right batch's times. A row whose key is NaN counts as lacking them.
    pub fn of_right<T: Tick>(&self, plan: &AsOfPlan, right: &Batch<'_>) -> Result<TimedRows<T>> {
        let locate_error = &|fault| right.locate(fault);
        let cells = |(column, _): &TypedColumn| {
            right.array(*column).map(|array| TimeCells { array, locate_error })
        };
        let rows =
            plan.right_times(cells(&self.known)?, self.event.as_ref().map(cells).transpose()?)?;
        Ok(TimedRows { has_times: self.without_nans(1, right, rows.has_times)?, ..rows })
    }
}

/// The as-of join operator, for joins that need not keep every version of a key.
pub struct AsOfJoin {
    pub keys: [KeyColumns; 2],
    pub times: AsOfColumns,
    pub is_inner: bool,
    pub widths: [usize; 2],
    /// The right columns that will be read.
    pub payload: Vec<usize>,
    /// The number of its [right side](crate::right_sides::RightSide), if other joins may share that.
    pub right_side: Option<usize>,
}

/// The two input nodes, as the join strategies read them.
struct AsOfInputs<'a> {
    join: &'a AsOfJoin,
    nodes: &'a [Node],
    spools: [OnceLock<Spool>; 2],
    plan: Arc<AsOfPlan>,
    schema: RightSchema,
    query: &'a QueryContext,
    batch_size: BatchSize,
}

impl<'a> AsOfInputs<'a> {
    fn scan<'s>(&self, side: usize, workers: Workers<'s, 'a>) -> Result<Batches<'s, 'a>> {
        // A small left part suits the cache when nothing else is large.
        let batch_size = match self.batch_size {
            BatchSize::Small if self.sizes()[1].bytes <= 32 << 20 => BatchSize::Small,
            _ => BatchSize::Large,
        };
        let cx = ScanContext { workers, query: self.query, batch_size };
        self.spools[side]
            .get()
            .map_or_else(|| self.nodes[side].scan(cx), |spool| Ok(spool.scan(cx)))
    }

    /// Spools one side, unless it is already cheap to scan again.
    fn repeat(&self, side: usize, workers: Workers<'_, 'a>) -> Result<()> {
        if self.nodes[side].size.is_none() && self.spools[side].get().is_none() {
            _ = self.spools[side].set(Spool::new(self.scan(side, workers)?, self.query)?);
        }
        Ok(())
    }

    fn keys(&self, side: usize, batch: &Batch<'_>, valid: Valid) -> Result<(Keys, Valid)> {
        let keys = self.join.keys[side].read(batch)?;
        let valid = NullBuffer::union(keys.nulls().as_ref(), valid.as_ref());
        Ok((keys, valid.filter(|valid| valid.null_count() > 0)))
    }
}

impl<'a> Sides<'a> for AsOfInputs<'a> {
    type Part = Batch<'a>;

    fn sizes(&self) -> [Size; 2] {
        let [left, right] =
            [0, 1].map(|side| self.spools[side].get().map(Spool::size).or(self.nodes[side].size));
        [left.unwrap_or_default(), self.schema.with_ticks(right.unwrap_or_default())]
    }

    fn left<'s>(&self, workers: Workers<'s, 'a>) -> Result<Batches<'s, 'a>> {
        self.scan(0, workers)
    }

    fn right<'s>(&self, workers: Workers<'s, 'a>) -> Result<Batches<'s, 'a>> {
        self.scan(1, workers)
    }

    fn repeat_left(&self, workers: Workers<'_, 'a>) -> Result<()> {
        self.repeat(0, workers)
    }

    fn rows(part: &Batch<'a>) -> usize {
        part.rows
    }

    fn read_left<T: Tick>(&self, left: &Batch<'a>) -> Result<LeftRows<T>> {
        let (at, valid) = self.join.times.of_left(&self.plan, left)?;
        let (keys, valid) = self.keys(0, left, valid)?;
        Ok(LeftRows { keys, at, valid, counts: Default::default() })
    }

    fn read_right<T: Tick>(&self, right: &Batch<'a>) -> Result<RightPart> {
        let TimedRows { times, has_times, .. } =
            self.join.times.of_right::<T>(&self.plan, right)?;
        let (keys, valid) = self.keys(1, right, has_times)?;
        self.schema.part(keys, right.arrays(self.join.payload.iter().copied())?, times, valid)
    }
}

impl AsOfJoin {
    fn right_schema(&self, right: &Node, plan: &AsOfPlan) -> RightSchema {
        let types: Vec<&DataType> = right.types().collect();
        let kept = |&column: &usize| KeptColumn {
            column,
            stored_type: types[column].clone(),
            output_type: types[column].clone(),
        };
        let event = self.times.event.as_ref().map(|(column, _)| *column);
        let times = RightTimeColumns { known: self.times.known.0, event };
        plan.right_schema(
            self.payload.iter().map(kept).collect(),
            self.keys[1].data_type(&types),
            times,
        )
    }

    fn emit<'a>(
        &self,
        Matched { part: mut batch, matched_rows, row_indices }: Matched<Batch<'a>>,
    ) -> Result<Batch<'a>> {
        batch.columns.truncate(self.widths[0]);
        batch.columns.extend((0..self.widths[1]).map(|column| {
            match self.payload.binary_search(&column) {
                Ok(index) => BatchColumn::Matched(matched_rows.clone(), index, row_indices.clone()),
                Err(_) => BatchColumn::absent(row_indices.len()),
            }
        }));
        match row_indices.nulls().filter(|_| self.is_inner) {
            Some(matched) => batch.filter(&BooleanArray::from(matched.inner().clone())),
            None => Ok(batch),
        }
    }
}

impl Operator for AsOfJoin {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let ScanContext { workers, query, batch_size } = cx;
        let plan = Arc::new(self.times.plan(query.tick_width)?);
        let schema = self.right_schema(&node.inputs[1], &plan);
        let inputs = AsOfInputs {
            join: self,
            nodes: &node.inputs,
            spools: Default::default(),
            plan: plan.clone(),
            schema: schema.clone(),
            query,
            batch_size,
        };
        let shared = self.right_side.and_then(|side| query.shared_rights[side].as_ref());
        if let Some(spooled) = shared.and_then(|shared| shared.spooled.get()) {
            _ = inputs.spools[1].set(Spool(spooled.clone()));
        }
        inputs.repeat(1, workers)?;
        if let Some((shared, Spool(spooled))) = shared.zip(inputs.spools[1].get()) {
            _ = shared.spooled.set(spooled.clone());
        }
        let context = MatchContext {
            pool: &query.pool,
            spill_budget: &query.spill_budget,
            progress: &query.unwatched,
            share: &query.share,
            preferred: None,
            may_merge: query.may_retry,
            arrangements: shared.map(|shared| &shared.arrangements),
        };
        let (strategy, matched) = Matcher::new(inputs, &plan, schema, context).matches(workers)?;
        let sharing = if shared.is_some() { ", right side shared" } else { "" };
        node.set_note(&format!("{strategy:?}{sharing}").to_lowercase());
        Ok(then(matched, |matched| self.emit(matched)))
    }

    fn holds_table(&self) -> bool {
        true
    }

    fn finish_run(&self) -> Option<thence_error::Retry> {
        self.times.findings.finish_attempt()
    }
}
