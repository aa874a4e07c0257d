//! Window functions that see no later row. The input is in order, with each time whole in a chunk.
//!
//! For each partition a function keeps a *tail*: the rows that a later row can still see. An
//! aggregate also keeps its accumulator, and feeds it as DataFusion would.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array, UInt64Array};
use arrow::compute::{SortOptions, concat, filter, take, take_record_batch};
use arrow::datatypes::UInt64Type;
use datafusion_common::ScalarValue;
use datafusion_expr::window_state::WindowFrameContext;
use datafusion_physical_expr::PhysicalExpr;
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use datafusion_physical_expr::window::{
    PlainAggregateWindowExpr, SlidingAggregateWindowExpr, WindowExpr,
};
use thence_files::{Result, batch_bytes};
use thence_sql::Ours;
use thence_sql::run::{
    self, Batch, Group, Groups, Piecewise, Window, as_expected, canonical, comparable, fitted,
};

use super::resumable::{self, Boxed};
use super::{Cx, Lane, Operator, Pulled, chunk};
use crate::chunk::{Chunk, joined};
use crate::state::{Restoring, Saving, misfit};

/// Which earlier rows a function reads.
#[derive(Clone, Copy)]
pub enum Reach {
    /// None: it counts rows, or with `is_dense` their distinct times.
    Count { is_dense: bool },
    /// The last so many.
    Back(usize),
    /// Its frame's first so many, or its last.
    Picks(usize),
    /// All of its frame.
    Frame,
}

struct Function {
    expr: Arc<dyn WindowExpr>,
    filter: Option<Arc<dyn PhysicalExpr>>,
    reach: Reach,
    ignores_nulls: bool,
    order: Vec<SortOptions>,
    tails: Vec<Tail>,
}

#[derive(Default)]
struct Tail {
    rows: Option<RecordBatch>,
    /// What a count has come to, or how many of the rows the accumulator has.
    count: usize,
    accumulator: Option<Boxed>,
}

pub struct Trailing {
    input: Lane,
    plan: Piecewise,
    partitions: (Group, Groups),
    functions: Vec<Function>,
    bytes: usize,
}

impl Function {
    fn aggregate(&self) -> &AggregateFunctionExpr {
        let own = self.expr.as_any();
        let sliding = own.downcast_ref().map(SlidingAggregateWindowExpr::get_aggregate_expr);
        sliding
            .or(own.downcast_ref().map(PlainAggregateWindowExpr::get_aggregate_expr))
            .expect("it has a frame")
    }

    fn slides(&self) -> bool {
        !self.expr.get_window_frame().start_bound.is_unbounded()
    }

    fn fresh(&self) -> Result<Boxed> {
        run::accumulator(self.aggregate(), self.slides())
    }

    /// Whether a checkpoint has the accumulator. If not, the tail's rows give the very same one.
    fn saves_state(&self) -> bool {
        matches!(self.reach, Reach::Frame) && (!self.slides() || run::drifts(self.aggregate()))
    }

    /// The frame of each row from `first` on.
    fn frames(
        &self,
        rows: &RecordBatch,
        first: usize,
        mut last: Range<usize>,
    ) -> Result<Vec<Range<usize>>> {
        let order: Vec<ArrayRef> =
            self.expr.order_by_columns(rows).ours()?.into_iter().map(|own| own.values).collect();
        let mut context =
            WindowFrameContext::new(self.expr.get_window_frame().clone(), self.order.clone());
        let frame = |row| {
            last = context.calculate_range(&order, &last, rows.num_rows(), row).ours()?;
            Ok(last.clone())
        };
        (first..rows.num_rows()).map(frame).collect()
    }

    /// The arguments of some rows that pass the filter.
    fn arguments(
        &self,
        rows: &RecordBatch,
    ) -> Result<impl Fn(Range<usize>) -> Result<Vec<ArrayRef>> + use<>> {
        let passes =
            self.filter.as_ref().map(|own| own.evaluate(rows)?.into_array(rows.num_rows()));
        let (arguments, passes) =
            (self.expr.evaluate_args(rows).ours()?, passes.transpose().ours()?);
        Ok(move |rows: Range<usize>| {
            let some = |array: &ArrayRef| array.slice(rows.start, rows.len());
            let kept = |array| {
                passes
                    .as_ref()
                    .map_or(Ok(some(array)), |own| filter(&some(array), some(own).as_boolean()))
            };
            Ok(arguments.iter().map(kept).collect::<Result<_, _>>()?)
        })
    }

    /// The values of the rows from `first` on, and the rows to keep.
    fn accumulate(
        &self,
        tail: &mut Tail,
        rows: &RecordBatch,
        first: usize,
    ) -> Result<(ArrayRef, Vec<u32>)> {
        let (arguments, mut last) = (self.arguments(rows)?, 0..tail.count);
        let mut accumulator = tail.accumulator.take().map_or_else(|| self.fresh(), Ok)?;
        let mut values = Vec::new();
        for frame in self.frames(rows, first, last.clone())? {
            let (entering, leaving) =
                (last.end.max(frame.start)..frame.end, last.start..frame.start.min(last.end));
            if !entering.is_empty() {
                accumulator.update_batch(&arguments(entering)?).ours()?;
            }
            if !leaving.is_empty() {
                accumulator.retract_batch(&arguments(leaving)?).ours()?;
            }
            let aggregate = self.aggregate();
            // An accumulator whose first rows have been dropped is not empty, though its frame seems so.
            let is_empty = frame.is_empty() && (self.slides() || tail.rows.is_none());
            values.push(
                if is_empty {
                    aggregate.default_value(aggregate.field().data_type())
                } else {
                    accumulator.evaluate()
                }
                .ours()?,
            );
            last = frame;
        }
        let start = if self.slides() { last.start } else { last.end };
        (tail.count, tail.accumulator) = (last.end - start, Some(accumulator));
        Ok((
            ScalarValue::iter_to_array(values).ours()?,
            (start as u32..rows.num_rows() as u32).collect(),
        ))
    }

    /// As [`Self::accumulate`], for a function that gives the value of one row.
    fn pick(&self, rows: &RecordBatch, first: usize, most: usize) -> Result<(ArrayRef, Vec<u32>)> {
        let (count, values) = (rows.num_rows(), self.expr.evaluate(rows).ours()?);
        let nulls =
            self.expr.evaluate_args(rows).ours()?[0].logical_nulls().filter(|_| self.ignores_nulls);
        let counted = |end: usize| {
            (0..end as u32)
                .filter(|&row| nulls.as_ref().is_none_or(|own| own.is_valid(row as usize)))
        };
        let mut kept: Vec<u32> = match (self.reach, self.frames(rows, count - 1, 0..0)?.pop()) {
            (Reach::Picks(_), Some(frame)) if self.slides() => {
                (frame.start as u32..count as u32).collect()
            }
            (Reach::Picks(_), Some(frame)) => counted(frame.end)
                .take(most)
                .chain(counted(frame.end).next_back())
                .chain(frame.end as u32..count as u32)
                .collect(),
            _ => counted(count).rev().take(most).collect(),
        };
        kept.sort_unstable();
        kept.dedup();
        Ok((values.slice(first, count - first), kept))
    }

    fn next(&self, tail: &mut Tail, new: &RecordBatch) -> Result<ArrayRef> {
        let first = tail.rows.as_ref().map_or(0, RecordBatch::num_rows);
        let rows = joined(&tail.rows.iter().chain([new]).cloned().collect::<Vec<_>>())?;
        let (values, kept) = match self.reach {
            Reach::Count { is_dense } => {
                let own = self.expr.evaluate(new).ours()?;
                let counts: UInt64Array =
                    own.as_primitive::<UInt64Type>().unary(|own| own + tail.count as u64);
                tail.count = if is_dense {
                    counts.value(counts.len() - 1) as usize
                } else {
                    tail.count + counts.len()
                };
                return Ok(Arc::new(counts));
            }
            Reach::Back(most) | Reach::Picks(most) => self.pick(&rows, first, most)?,
            Reach::Frame => self.accumulate(tail, &rows, first)?,
        };
        tail.rows = Some(take_record_batch(&rows, &UInt32Array::from(kept))?);
        Ok(values)
    }
}

fn window_of(plan: &Piecewise) -> &Window {
    plan.root.operator().expect("the plan is one window")
}

impl Trailing {
    /// `reaches` has each function's, and whether it ignores nulls.
    pub fn lane(input: Lane, plan: Piecewise, reaches: Vec<(Reach, bool)>) -> Result<Lane> {
        let window = window_of(&plan);
        let group = Group::new((0..window.partitions).collect(), Vec::new());
        let functions = window.functions.iter().zip(&window.filters).zip(reaches);
        let functions = functions.map(|(((expr, _), filter), (reach, ignores_nulls))| Function {
            expr: expr.clone(),
            filter: filter.clone(),
            reach,
            ignores_nulls,
            order: window.order.clone(),
            tails: Vec::new(),
        });
        let (functions, groups) = (functions.collect(), group.start(true)?);
        Ok(Box::new(Self { input, plan, partitions: (group, groups), functions, bytes: 0 }))
    }

    fn compute(&mut self, mut chunk: Chunk) -> Result<Chunk> {
        let (window, (group, groups)) = (window_of(&self.plan), &mut self.partitions);
        let (mut narrow, keys) = (
            chunk.batch().arrays(window.columns.iter().copied())?,
            window.partitions + window.order.len(),
        );
        narrow[..keys].iter_mut().for_each(|array| *array = canonical(array));
        let ids = groups.number(&group.prepare(&Batch::new(narrow.clone(), chunk.rows), false)?)?;
        let mut order: Vec<u32> = (0..chunk.rows as u32).collect();
        if window.order.len() > 1 {
            let ranks = comparable(
                narrow[window.partitions..keys].iter().zip(window.order.iter().copied()),
            )?;
            order.sort_by_key(|&row| ranks.row(row as usize));
        }
        order.sort_by_key(|&row| ids[row as usize]);
        let mut places = vec![0; chunk.rows];
        (0..).zip(&order).for_each(|(place, &row)| places[row as usize] = place);
        let (places, order) = (UInt32Array::from(places), UInt32Array::from(order));
        let sorted =
            narrow.iter().map(|array| take(array, &order, None)).collect::<Result<Vec<_>, _>>()?;
        let sorted = as_expected(&sorted, chunk.rows, &window.schema)?;

        chunk.columns.truncate(window.width);
        for (function, (_, to)) in self.functions.iter_mut().zip(&window.functions) {
            let (mut tails, mut values, mut start) =
                (std::mem::take(&mut function.tails), Vec::new(), 0);
            tails.resize_with(groups.count(), Tail::default);
            for run in order.values().chunk_by(|&a, &b| ids[a as usize] == ids[b as usize]) {
                let tail = &mut tails[ids[run[0] as usize]];
                self.bytes -= tail.rows.as_ref().map_or(0, batch_bytes).min(self.bytes);
                values.push(function.next(tail, &sorted.slice(start, run.len()))?);
                self.bytes += tail.rows.as_ref().map_or(0, batch_bytes);
                start += run.len();
            }
            let values = concat(&values.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
            chunk.columns.push(take(&fitted(&values, to, function.expr.name())?, &places, None)?);
            function.tails = tails;
        }
        Ok(chunk)
    }
}

impl Operator for Trailing {
    fn pull(&mut self, cx: &mut Cx) -> Result<Pulled> {
        let chunk =
            chunk!(self.input.pull(cx)?).through(&self.plan.root.inputs[0], &self.plan.job)?;
        if self.bytes + self.partitions.1.bytes() > cx.memory {
            return Err(
                cx.too_much("the rows that window functions look back at", "shorten their frames")
            );
        }
        Ok(Pulled::Chunk(if chunk.rows == 0 { chunk } else { self.compute(chunk)? }))
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        vec![&mut self.input]
    }

    fn save(&mut self, saving: &mut Saving) -> Result<()> {
        saving.batches(self.partitions.1.state()?);
        for function in &mut self.functions {
            let mut tails = std::mem::take(&mut function.tails);
            let rows: Vec<RecordBatch> = tails.iter().flat_map(|tail| tail.rows.clone()).collect();
            saving.numbers(tails.iter().map(|tail| tail.count as i64));
            saving.numbers(rows.iter().map(|own| own.num_rows() as i64));
            saving.batches((!rows.is_empty()).then(|| joined(&rows)).transpose()?);
            let accumulators = tails
                .iter_mut()
                .flat_map(|tail| &mut tail.accumulator)
                .filter(|_| function.saves_state());
            saving.values(
                &accumulators
                    .map(|own| resumable::state(own, function.fresh()?))
                    .collect::<Result<Vec<_>>>()?,
            )?;
            function.tails = tails;
        }
        Ok(())
    }

    fn restore(&mut self, restoring: &mut Restoring) -> Result<()> {
        self.partitions.1 = self.partitions.0.resume(&restoring.batches()?)?;
        for function in &mut self.functions {
            let (counts, lengths, all, states) =
                (restoring.list()?, restoring.list()?, restoring.batches()?, restoring.values()?);
            let mut start = 0;
            for (place, count) in counts.into_iter().enumerate() {
                let mut tail = Tail { count: count as usize, ..Tail::default() };
                if let Some((all, &length)) = all.first().zip(lengths.get(place)) {
                    tail.rows = Some(all.slice(start, length as usize));
                    start += length as usize;
                }
                if function.saves_state() {
                    tail.accumulator = Some(resumable::resumed(
                        function.fresh()?,
                        states.get(place).ok_or_else(misfit)?,
                    )?);
                } else if let (Reach::Frame, Some(rows), 1..) =
                    (function.reach, &tail.rows, tail.count)
                {
                    let accumulator = tail.accumulator.insert(function.fresh()?);
                    accumulator.update_batch(&function.arguments(rows)?(0..tail.count)?).ours()?;
                }
                function.tails.push(tail);
            }
            self.bytes += all.iter().map(batch_bytes).sum::<usize>();
        }
        Ok(())
    }
}
