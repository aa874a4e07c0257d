//! One call of a window function, on sorted rows. Batch queries and streams both compute it here.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, RecordBatch, UInt32Array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{filter, take};
use arrow::datatypes::{DataType, Float64Type};
use datafusion_common::ScalarValue;
use datafusion_expr::{Accumulator, EmitTo, GroupsAccumulator, WindowFrame, WindowFrameBound};
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use thence_error::{Result, query_error};
use thence_functions::order::{canonical, normal};
use thence_functions::{MapDataFusionError, exactly, fit_results, ticks};
use thence_runtime::cancellation::check_cancelled;

use super::frames::Sorted;
use super::moving::Frames;
use super::reach::Reach;
use super::{Window, fill, moving};
use crate::accumulation::accumulator;
use crate::accumulators::of_pairs;
use crate::exact_groups::ExactGroups;
use crate::expression::truths;
use thence_parser::Exclusion;

#[derive(Clone)]
pub enum Argument {
    Column(usize),
    Constant(ScalarValue),
}

#[derive(Clone)]
pub struct WindowCall {
    pub name: String,
    /// The call as it was written.
    pub text: String,
    pub arguments: Vec<Argument>,
    pub filter: Option<Argument>,
    pub ignores_nulls: bool,
    pub frame: WindowFrame,
    pub exclusion: Option<Exclusion>,
    pub reach: Option<Reach>,
    /// `None` for the functions that are not aggregates, such as `rank` and `lag`.
    pub aggregate: Option<Arc<AggregateFunctionExpr>>,
    pub data_type: DataType,
}

/// The state that an aggregate carries from one run of a partition's rows to the next.
#[derive(Default)]
pub struct Carry {
    /// How many rows the accumulator has taken or, with no accumulator, the sliding kernel's split.
    pub count: usize,
    /// The splits of the second piece and the third, in a frame with an `EXCLUDE` clause.
    pub later_splits: [usize; 2],
    pub accumulator: Option<Box<dyn Accumulator>>,
}

impl Argument {
    fn array(&self, sorted: &Sorted<'_>) -> Result<ArrayRef> {
        match self {
            Self::Column(column) => Ok(sorted.rows.column(*column).clone()),
            Self::Constant(value) => value.to_array_of_size(sorted.rows.num_rows()).map_df_err(),
        }
    }
}

impl WindowCall {
    /// Whether rows leave the call's frame. If not, an aggregate needs only its accumulator.
    pub fn slides(&self) -> bool {
        !self.frame.start_bound.is_unbounded() || self.exclusion.is_some()
    }

    /// Whether the call is an aggregate of all the rows so far.
    pub fn is_running(&self) -> bool {
        self.aggregate.is_some()
            && !self.slides()
            && self.frame.end_bound == WindowFrameBound::CurrentRow
    }

    /// Computes a [running](Self::is_running) aggregate for the next rows of many partitions. `totals`
    /// has each partition's accumulator, if it has had rows before.
    pub fn run_on(
        &self,
        window: &Window,
        rows: &RecordBatch,
        partitions: Vec<Range<usize>>,
        totals: &mut [Option<Box<dyn Accumulator>>],
    ) -> Result<ArrayRef> {
        let aggregate = self.aggregate.as_deref().expect("it is an aggregate");
        let sorted = &Sorted::of_partitions(window, rows, partitions);
        let frames = self.frames(sorted)?;
        let arguments = self.aggregate_arguments(aggregate, sorted)?;
        let passing = self.passing(sorted)?;
        let framed = moving::FramedRows {
            arguments: &arguments,
            passing: passing.as_ref(),
            frames: &frames,
        };
        let mut values = Vec::new();
        let mut value_indices = Vec::with_capacity(rows.num_rows());
        for (partition, total) in sorted.partitions.iter().zip(totals) {
            let total = match total {
                Some(total) => total,
                None => total.insert(accumulator(aggregate)?),
            };
            let mut end = partition.start;
            for frame in &frames.pieces[partition.clone()] {
                if frame.end > end {
                    check_cancelled()?;
                    framed.feed(total, &(end..frame.end))?;
                    values.push(total.evaluate().map_df_err()?);
                    end = frame.end;
                }
                value_indices.push(values.len() as u32 - 1);
            }
        }
        let values = self.with_our_spreads(chosen(values, value_indices)?);
        fit_results(&values, &self.data_type, &self.text)
    }

    /// Whether every frame is its whole partition.
    pub fn frames_all(&self) -> bool {
        !self.slides() && self.frame.end_bound.is_unbounded()
    }

    /// Computes the call's value for each row that needs a result.
    pub fn evaluate(&self, sorted: &Sorted<'_>, carry: &mut Carry) -> Result<ArrayRef> {
        check_cancelled()?;
        let values = match (self.name.as_str(), &self.aggregate) {
            ("lag" | "lead", _) => self.neighbours(sorted)?,
            ("first_value" | "last_value" | "nth_value", _) => self.value_in_frame(sorted)?,
            ("fill", _) => {
                let filled = fill::fill(&self.arguments[0].array(sorted)?, sorted)?;
                filled.slice(sorted.needed.start, sorted.needed.len())
            }
            (_, Some(aggregate)) => self.aggregated(aggregate, sorted, carry)?,
            _ => self.ranks(sorted)?,
        };
        fit_results(&values, &self.data_type, &self.text)
    }

    /// The rows that pass the call's `FILTER`, or `None` if it has none.
    pub(super) fn passing(&self, sorted: &Sorted<'_>) -> Result<Option<BooleanBuffer>> {
        self.filter.as_ref().map(|filter| truths(&filter.array(sorted)?)).transpose()
    }

    /// The rows that a function such as `lag` or `first_value` can choose from. `None` is all rows.
    pub fn candidates(&self, sorted: &Sorted<'_>) -> Result<Option<Vec<usize>>> {
        let values = self.arguments[0].array(sorted)?;
        if self.name == "fill" {
            return fill::points(&values, sorted).map(Some);
        }
        let nulls = values.logical_nulls().filter(|_| self.ignores_nulls);
        let chosen =
            NullBuffer::union(nulls.as_ref(), self.passing(sorted)?.map(NullBuffer::new).as_ref());
        Ok(chosen.map(|chosen| chosen.valid_indices().collect()))
    }

    /// A whole number for each row: the argument at `index`, or 1 if there is none.
    pub(super) fn counts(&self, index: usize, sorted: &Sorted<'_>) -> Result<Int64Array> {
        match self.arguments.get(index) {
            Some(argument) => ticks(&argument.array(sorted)?),
            None => Ok(Int64Array::from_value(1, sorted.rows.num_rows())),
        }
    }

    fn ranks(&self, sorted: &Sorted<'_>) -> Result<ArrayRef> {
        // How many rows of the partition come before `row`, and how many it has.
        let place = |row: usize, partition: &Range<usize>| match sorted.whole {
            Some((before, all)) if self.reach == Some(Reach::Share) => (before + row, all),
            _ => (row - partition.start, partition.len()),
        };
        if self.name == "row_number" {
            let numbers =
                sorted.wanted().map(|(row, partition)| (row - partition.start + 1) as i64);
            return Ok(Arc::new(Int64Array::from_iter_values(numbers)));
        } else if self.name == "ntile" {
            let counts = self.counts(0, sorted)?;
            let tiles = sorted.wanted().map(|(row, partition)| {
                let (before, all) = place(row, partition);
                counts.is_valid(row).then(|| tile(before, all, counts.value(row))).transpose()
            });
            return Ok(Arc::new(tiles.collect::<Result<Int64Array>>()?));
        }
        // The rank of a run of peers, from the rows before it, its length, the runs before it and
        // the partition's size.
        let rank: fn(f64, f64, f64, f64) -> f64 = match self.name.as_str() {
            "rank" => |before, _, _, _| before + 1.0,
            "dense_rank" => |_, _, runs, _| runs + 1.0,
            "percent_rank" => |before, _, _, size| before / (size - 1.0).max(1.0),
            "cume_dist" => |before, length, _, size| (before + length) / size,
            other => return Err(query_error(format!("{other} cannot be a window function"))),
        };
        let mut ranks = Vec::with_capacity(sorted.rows.num_rows());
        for (partition, runs) in sorted.peers()? {
            for (number, run) in runs.iter().enumerate() {
                let (before, size) = place(run.start, partition);
                let [before, size] = [before as f64, size as f64];
                let rank = rank(before, run.len() as f64, number as f64, size);
                ranks.resize(ranks.len() + run.len(), rank);
            }
        }
        Ok(Arc::new(Float64Array::from(ranks).slice(sorted.needed.start, sorted.needed.len())))
    }

    /// `lag` and `lead`.
    fn neighbours(&self, sorted: &Sorted<'_>) -> Result<ArrayRef> {
        let counts = self.counts(1, sorted)?;
        let candidates = self.candidates(sorted)?;
        let is_lag = self.name == "lag";
        let neighbour = |row: usize, partition: &Range<usize>| {
            let steps = counts.is_valid(row).then(|| counts.value(row))?;
            let steps = if is_lag { steps.saturating_neg() } else { steps };
            if candidates.is_none() {
                let found = row.checked_add_signed(steps as isize);
                return found.filter(|row| partition.contains(row)).map(|row| row as u32);
            }
            let rows = if steps < 0 { partition.start..row } else { row + 1..partition.end };
            let found =
                if steps == 0 { Some(row) } else { nth(&[rows], steps, candidates.as_deref()) };
            found.map(|row| row as u32)
        };
        let rows: UInt32Array = moving::mostly_valid(sorted.for_wanted(neighbour).into_iter());
        let values = take(&self.arguments[0].array(sorted)?, &rows, None)?;
        let Some(default) = self.arguments.get(2) else { return Ok(values) };
        let default = exactly(
            &default.array(sorted)?.slice(sorted.needed.start, rows.len()),
            values.data_type(),
        )?;
        let is_outside = BooleanArray::from_iter((0..rows.len()).map(|index| {
            Some(rows.is_null(index) && counts.is_valid(sorted.needed.start + index))
        }));
        Ok(zip(&is_outside, &default, &values)?)
    }

    /// `first_value`, `last_value` and `nth_value`.
    fn value_in_frame(&self, sorted: &Sorted<'_>) -> Result<ArrayRef> {
        let counts = self.counts(1, sorted)?;
        let candidates = self.candidates(sorted)?;
        let sign = if self.name == "last_value" { -1 } else { 1 };
        let pick = |pieces: &[Range<usize>], row: usize| {
            let position = counts.is_valid(row).then(|| sign * counts.value(row))?;
            nth(pieces, position, candidates.as_deref()).map(|row| row as u32)
        };
        let frames = self.frames(sorted)?;
        let rows: UInt32Array =
            frames.iter().zip(sorted.needed.clone()).map(|(frame, row)| pick(frame, row)).collect();
        Ok(take(&self.arguments[0].array(sorted)?, &rows, None)?)
    }

    fn frames(&self, sorted: &Sorted<'_>) -> Result<Frames> {
        let frames = sorted.frames(&self.frame)?;
        Ok(match self.exclusion {
            Some(exclusion) => Frames {
                pieces: sorted.without(&frames, exclusion)?.into_flattened().into(),
                width: 3,
            },
            None => Frames { pieces: frames, width: 1 },
        })
    }

    pub(super) fn aggregate_arguments(
        &self,
        aggregate: &AggregateFunctionExpr,
        sorted: &Sorted<'_>,
    ) -> Result<Vec<ArrayRef>> {
        let argument = |argument: &Argument| {
            let values = argument.array(sorted)?;
            Ok(match self.name.as_str() {
                "count" if aggregate.is_distinct() => normal(&values),
                name if name == "median" || aggregate.is_distinct() => canonical(&values),
                _ => values,
            })
        };
        self.arguments.iter().map(argument).collect()
    }

    fn aggregated(
        &self,
        aggregate: &AggregateFunctionExpr,
        sorted: &Sorted<'_>,
        carry: &mut Carry,
    ) -> Result<ArrayRef> {
        let arguments = self.aggregate_arguments(aggregate, sorted)?;
        let passing = self.passing(sorted)?;
        let exact = || ExactGroups::of(aggregate, arguments.first()?.data_type());
        if let Some(mut totals) = self.frames_all().then(exact).flatten() {
            let mut groups = Vec::with_capacity(sorted.rows.num_rows());
            for (group, rows) in sorted.partitions.iter().enumerate() {
                groups.resize(rows.end, group);
            }
            let keep = passing.map(BooleanArray::from);
            let count = sorted.partitions.len();
            totals.update_batch(&arguments, &groups, keep.as_ref(), count).map_df_err()?;
            let groups = UInt32Array::from_iter_values(groups.iter().map(|&group| group as u32));
            return Ok(take(
                &canonical(&totals.evaluate(EmitTo::All).map_df_err()?),
                &groups,
                None,
            )?);
        }
        let frames = self.frames(sorted)?;
        let rows = moving::FramedRows {
            arguments: &arguments,
            passing: passing.as_ref(),
            frames: &frames,
        };
        if self.slides()
            && let Some(values) =
                rows.slide(aggregate, &mut carry.count, &mut carry.later_splits)?
        {
            return Ok(values);
        }
        // A sliding frame that has no kernel is accumulated afresh, from its own rows.
        let mut unkept = Carry::default();
        let values = rows.accumulate(aggregate, if self.slides() { &mut unkept } else { carry })?;
        Ok(self.with_our_spreads(values))
    }

    /// With an infinite argument, DataFusion's spreads are infinite where all ours are NaN.
    fn with_our_spreads(&self, values: ArrayRef) -> ArrayRef {
        match values.as_primitive_opt::<Float64Type>().filter(|_| of_pairs(&self.name).is_some()) {
            Some(floats) => Arc::new(
                floats.unary::<_, Float64Type>(|x| if x.is_infinite() { f64::NAN } else { x }),
            ),
            None => values,
        }
    }
}

/// Returns the accumulated `values` at these `indices`.
fn chosen(values: Vec<ScalarValue>, indices: Vec<u32>) -> Result<ArrayRef> {
    let values = canonical(&ScalarValue::iter_to_array(values).map_df_err()?);
    Ok(take(&values, &UInt32Array::from(indices), None)?)
}

/// The aggregate of a whole partition, which is given a run of rows at a time.
pub struct WholeAggregate<'c> {
    call: &'c WindowCall,
    aggregate: &'c AggregateFunctionExpr,
    total: Box<dyn Accumulator>,
    /// Takes the place of `total`, for the statistics of floats.
    exact: Option<ExactGroups>,
}

impl<'c> WholeAggregate<'c> {
    /// `None` if the call is not an aggregate.
    pub fn of(call: &'c WindowCall) -> Result<Option<Self>> {
        let Some(aggregate) = call.aggregate.as_deref() else { return Ok(None) };
        Ok(Some(Self { call, aggregate, total: accumulator(aggregate)?, exact: None }))
    }

    pub fn add(&mut self, sorted: &Sorted<'_>) -> Result<()> {
        let arguments = self.call.aggregate_arguments(self.aggregate, sorted)?;
        let passing = self.call.passing(sorted)?;
        if self.exact.is_none() {
            self.exact = ExactGroups::of(self.aggregate, arguments[0].data_type());
        }
        if let Some(exact) = &mut self.exact {
            let groups = vec![0; sorted.needed.len()];
            return exact
                .update_batch(&arguments, &groups, passing.map(Into::into).as_ref(), 1)
                .map_df_err();
        }
        let frames = &Frames { pieces: Default::default(), width: 1 };
        let rows = moving::FramedRows { arguments: &arguments, passing: passing.as_ref(), frames };
        rows.feed(&mut self.total, &sorted.needed)
    }

    pub fn bytes(&self) -> usize {
        self.total.size()
    }

    pub fn finish(mut self) -> Result<ArrayRef> {
        let value = match &mut self.exact {
            Some(exact) => exact.evaluate(EmitTo::All),
            None => self.total.evaluate().and_then(|value| value.to_array()),
        };
        fit_results(&canonical(&value.map_df_err()?), &self.call.data_type, &self.call.text)
    }
}

impl moving::FramedRows<'_> {
    /// Gives an accumulator those of `rows` that pass the filter.
    fn feed(&self, total: &mut Box<dyn Accumulator>, rows: &Range<usize>) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let entering = |array: &ArrayRef| {
            let entering = array.slice(rows.start, rows.len());
            match self.passing {
                Some(passing) => filter(&entering, &passing.slice(rows.start, rows.len()).into()),
                None => Ok(entering),
            }
        };
        let entering = self.arguments.iter().map(entering).collect::<Result<Vec<_>, _>>()?;
        total.update_batch(&entering).map_df_err()
    }

    /// Each frame's value by an accumulator, which is kept for as long as the frames only grow.
    fn accumulate(&self, aggregate: &AggregateFunctionExpr, carry: &mut Carry) -> Result<ArrayRef> {
        let is_resumed = carry.accumulator.is_some();
        let mut held = 0..carry.count;
        let mut values = Vec::new();
        let mut value_indices = Vec::new();
        for pieces in self.frames.iter() {
            let (frame, others) = pieces.split_first().expect("a frame has a piece");
            check_cancelled()?;
            let grows = frame.start == held.start && frame.end >= held.end && others.is_empty();
            if is_resumed && !grows {
                return Err(query_error("a frame that ends whole months before its row has gone back, past rows that a stream no longer has")
                    .help("end it a number of hours before the row"));
            }
            let total = match &mut carry.accumulator {
                Some(total) if grows => total,
                slot => {
                    held = frame.start..frame.start;
                    slot.insert(accumulator(aggregate)?)
                }
            };
            for rows in std::iter::once(&(held.end..frame.end)).chain(others) {
                self.feed(total, rows)?;
            }
            if *frame != held || !grows || values.is_empty() {
                values.push(total.evaluate().map_df_err()?);
            }
            value_indices.push(values.len() as u32 - 1);
            held = frame.clone();
        }
        carry.count = held.end;
        chosen(values, value_indices)
    }
}

/// The row at `position` among `pieces`, counted from 1, or back from -1. Only `candidates` count.
#[inline]
fn nth(pieces: &[Range<usize>], position: i64, candidates: Option<&[usize]>) -> Option<usize> {
    let index = |row| candidates.map_or(row, |rows| rows.partition_point(|&other| other < row));
    let mut indexes = pieces.iter().flat_map(|rows| index(rows.start)..index(rows.end));
    let skipped = position.unsigned_abs().checked_sub(1)? as usize;
    let found = if position < 0 { indexes.nth_back(skipped) } else { indexes.nth(skipped) }?;
    Some(candidates.map_or(found, |rows| rows[found]))
}

/// The number of the tile that a row is in. The first tiles have a row more than the rest.
fn tile(row: usize, rows: usize, tiles: i64) -> Result<i64> {
    let tiles = usize::try_from(tiles).ok().filter(|&tiles| tiles > 0);
    let tiles = tiles.ok_or_else(|| query_error("ntile takes a positive number of tiles"))?;
    let size = rows / tiles;
    let larger = rows % tiles;
    let number = if row < larger * (size + 1) { row / (size + 1) } else { (row - larger) / size };
    Ok(number as i64 + 1)
}
