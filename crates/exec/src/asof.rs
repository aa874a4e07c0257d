//! `ASOF JOIN`, by the strategies of `thence join`. Rows follow the left side.
//!
//! Those strategies may read a side twice. A side that is not cheap to read again is spooled.

mod findings;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, AsArray, BooleanArray};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::DataType;
use thence_error::Result;
use thence_files::input::Size;
use thence_functions::exactly;
use thence_join::{
    LeftRows, Matched, Matcher, RightPart, RightSchema, Sides, Strategy, Terms, TickReader, Timing,
};
use thence_kernels::{Keys, Tick};
use thence_runtime::{Workers, then};

use crate::batch::Column;
use crate::job::ScanContext;
use crate::keys::KeyColumns;
use crate::node::{Batches, Operator};
use crate::spool::Spool;
use crate::{Batch, Node, QueryContext};

pub use self::findings::{Coverage, Findings, Watch};

/// A column's index, and its type.
pub type Typed = (usize, DataType);

/// The columns that say which rows can match, and when.
#[derive(Clone)]
pub struct Times {
    pub terms: Terms,
    pub at: Typed,
    pub known: Typed,
    pub event: Option<Typed>,
    /// A left column that must be true.
    pub gate: Option<usize>,
    /// For each side, the keys that are floats, in which NaN matches nothing.
    pub floats: [Vec<usize>; 2],
    pub(super) findings: Arc<Findings>,
}

type Valid = Option<NullBuffer>;

fn ticks<T: Tick>(
    reader: &TickReader,
    batch: &Batch<'_>,
    column: usize,
) -> Result<(ScalarBuffer<T>, Valid)> {
    reader.ticks(&batch.array(column)?, 0, &|fault| batch.locate(fault))
}

impl Times {
    pub fn timing(&self, wide: bool) -> Result<Timing> {
        let event = self.event.as_ref().map(|(_, data_type)| data_type);
        Timing::declared((&self.at.1, &self.known.1, event), self.terms, wide)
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
        timing: &Timing,
        left: &Batch<'_>,
    ) -> Result<(ScalarBuffer<T>, Valid)> {
        let (at, mut valid) = ticks(&timing.at, left, self.at.0)?;
        if timing.may_be_days {
            self.findings.midnights.see_at(&timing.at, &at, valid.as_ref());
            self.findings.check_stream()?;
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

    /// Reads a right batch's times. Returns the known, event and usable times, then two masks: the
    /// rows that have a known time, and the rows that can match.
    pub fn of_right<T: Tick>(
        &self,
        timing: &Timing,
        right: &Batch<'_>,
    ) -> Result<([ScalarBuffer<T>; 3], [Valid; 2])> {
        let array = right.array(self.known.0)?;
        let locate_error = |fault| right.locate(fault);
        let known = timing.known.ticks::<T>(&array, 0, &locate_error)?;
        let usable = timing.lag.usable((&timing.known, &array), &known, &locate_error)?;
        let (known, timed) = known;
        if timing.may_be_days {
            self.findings.midnights.see_known(&timing.known, &known, timed.as_ref());
        }
        let event = timing
            .event
            .as_ref()
            .zip(self.event.as_ref())
            .map(|(reader, (column, _))| ticks(reader, right, *column));
        let (event, about) = event.unwrap_or_else(|| Ok((known.clone(), None)))?;
        let valid =
            self.without_nans(1, right, NullBuffer::union(timed.as_ref(), about.as_ref()))?;
        Ok(([known, event, usable], [timed, valid]))
    }
}

/// The as-of join operator, for joins that need not keep every version of a key.
pub struct AsOf {
    pub keys: [KeyColumns; 2],
    pub times: Times,
    pub is_inner: bool,
    pub widths: [usize; 2],
    /// The right columns that will be read.
    pub payload: Vec<usize>,
    /// Whether a merge has given rows, and has yet to see that both sides stay in order.
    pub is_merging: AtomicBool,
    /// Set once a merge has forced a retry, so that later attempts partition instead.
    pub must_not_merge: AtomicBool,
}

/// The two input nodes, as the join strategies read them.
struct Inputs<'a> {
    join: &'a AsOf,
    nodes: &'a [Node],
    spools: [OnceLock<Spool<'a>>; 2],
    timing: Timing,
    schema: RightSchema,
    job: &'a QueryContext,
    coarse: bool,
}

impl<'a> Inputs<'a> {
    fn scan<'s>(&self, side: usize, workers: Workers<'s, 'a>) -> Result<Batches<'s, 'a>> {
        // A small left part suits the cache when nothing else is large.
        let coarse = self.coarse || self.sizes()[1].bytes > 32 << 20;
        let cx = ScanContext { workers, job: self.job, coarse };
        self.spools[side]
            .get()
            .map_or_else(|| self.nodes[side].scan(cx), |spool| Ok(spool.scan(cx)))
    }

    /// Spools one side, unless it is already cheap to scan again.
    fn repeat(&self, side: usize, workers: Workers<'_, 'a>) -> Result<()> {
        if self.nodes[side].size.is_none() && self.spools[side].get().is_none() {
            _ = self.spools[side].set(Spool::new(self.scan(side, workers)?, self.job)?);
        }
        Ok(())
    }

    fn keys(&self, side: usize, batch: &Batch<'_>, valid: Valid) -> Result<(Keys, Valid)> {
        let keys = self.join.keys[side].read(batch)?;
        let valid = NullBuffer::union(keys.nulls().as_ref(), valid.as_ref());
        Ok((keys, valid.filter(|valid| valid.null_count() > 0)))
    }
}

impl<'a> Sides<'a> for Inputs<'a> {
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
        let (at, valid) = self.join.times.of_left(&self.timing, left)?;
        let (keys, valid) = self.keys(0, left, valid)?;
        Ok(LeftRows { keys, at, valid, counts: Default::default() })
    }

    fn read_right<T: Tick>(&self, right: &Batch<'a>) -> Result<RightPart> {
        let (times, [_, valid]) = self.join.times.of_right::<T>(&self.timing, right)?;
        let (keys, valid) = self.keys(1, right, valid)?;
        self.schema.part(keys, right.arrays(self.join.payload.iter().copied())?, times, valid)
    }

    fn note_tie(&self) {
        self.join.times.findings.has_tie.store(true, Ordering::Relaxed);
    }
}

impl AsOf {
    fn right_schema(&self, right: &Node, timing: &Timing, wide: bool) -> RightSchema {
        let types: Vec<&DataType> = right.types().collect();
        let stored = |reader: &TickReader, (column, data_type): &Typed| {
            self.payload
                .iter()
                .position(|payload_column| payload_column == column)
                .filter(|_| reader.is_stored_in(data_type))
        };
        let event = timing
            .event
            .as_ref()
            .zip(self.times.event.as_ref())
            .map(|(reader, event)| stored(reader, event));
        let payload = self.payload.iter().map(|&column| types[column].clone()).collect();
        RightSchema::new(
            payload,
            self.keys[1].data_type(&types),
            (stored(&timing.known, &self.times.known), event, timing.lag.is_some()),
            wide,
        )
    }

    fn emit<'a>(
        &self,
        Matched { part: mut batch, matched_rows, picks }: Matched<Batch<'a>>,
    ) -> Result<Batch<'a>> {
        batch.columns.truncate(self.widths[0]);
        batch.columns.extend((0..self.widths[1]).map(|column| {
            match self.payload.binary_search(&column) {
                Ok(index) => Column::Picked(matched_rows.clone(), index, picks.clone()),
                Err(_) => Column::absent(picks.len()),
            }
        }));
        match picks.nulls().filter(|_| self.is_inner) {
            Some(matched) => batch.filter(&BooleanArray::from(matched.inner().clone())),
            None => Ok(batch),
        }
    }
}

impl Operator for AsOf {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let ScanContext { workers, job, coarse } = cx;
        let timing = self.times.timing(job.wide)?;
        // A merge that was given up may have seen ties among rows that did not win in the end.
        self.times.findings.has_tie.store(false, Ordering::Relaxed);
        let rule = timing.rule;
        let schema = self.right_schema(&node.inputs[1], &timing, job.wide);
        let inputs = Inputs {
            join: self,
            nodes: &node.inputs,
            spools: Default::default(),
            timing,
            schema: schema.clone(),
            job,
            coarse,
        };
        inputs.repeat(1, workers)?;
        let matcher = Matcher::new(
            inputs,
            rule,
            schema,
            (&job.pool, &job.spill_budget, &job.unwatched),
            &job.share,
        );
        let first = self.must_not_merge.load(Ordering::Relaxed).then_some(Strategy::Partition);
        let (strategy, mut matched) = match job.wide {
            false => matcher.matches::<i64>((first, job.may_retry), workers)?,
            true => matcher.matches::<i128>((first, job.may_retry), workers)?,
        };
        node.say(&format!("{strategy:?}").to_lowercase());
        self.times.findings.is_merging.store(strategy == Strategy::Merge, Ordering::Relaxed);
        if strategy == Strategy::Merge {
            // If an earlier scan stopped short, its assumption of sorted input stays unconfirmed.
            let mut is_sure = !self.is_merging.swap(true, Ordering::Relaxed);
            matched = Box::new(std::iter::from_fn(move || {
                let next = matched.next();
                match next {
                    None if is_sure => self.is_merging.store(false, Ordering::Relaxed),
                    Some(Err(_)) => is_sure = false,
                    _ => {}
                }
                next
            }));
        }
        Ok(then(matched, |matched| self.emit(matched)))
    }

    fn holds_table(&self) -> bool {
        true
    }

    fn must_retry(&self) -> bool {
        let must_retry = self.is_merging.swap(false, Ordering::Relaxed);
        self.must_not_merge.fetch_or(must_retry, Ordering::Relaxed);
        must_retry
    }
}
