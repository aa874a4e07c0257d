//! Window functions that see no later row. The input is in order, with each time whole in a chunk.
//!
//! For each partition a function keeps a [`Tail`].

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::{concat, concat_batches, take, take_record_batch};
use arrow::datatypes::Int64Type;
use thence_error::Result;
use thence_exec::{
    Batch, Group, Groups, Piecewise, Tail, Window, WindowCall, as_expected, current_state, record,
};
use thence_functions::MapDataFusionError;
use thence_functions::order::comparable;
use thence_runtime::batch_bytes;

use super::{Lane, Pulled, StreamContext, StreamOperator, chunk, resumable};
use crate::chunk::{Chunk, joined, split};
use crate::spill::{KeyedStore, StateFiles, Update, nested};
use crate::state::{Restoring, Saving, checkpoint_mismatch, table};

/// About the bytes of a tail with its accumulator, and of each array of its rows beyond the values.
const TAIL_BYTES: usize = 160;
const ARRAY_BYTES: usize = 256;
/// A chunk's partitions are computed at most this many at a time, so that the state can spill in between.
const PARTITIONS_AT_ONCE: usize = 1 << 13;

/// The operator for window functions that share their partitions and order, and never look ahead.
pub struct Trailing {
    input: Lane,
    plan: Piecewise,
    by_partition: Group,
    /// The partitions that are in memory.
    partitions: Groups,
    /// For each function, the tail of each of those partitions.
    functions: Vec<Vec<Tail>>,
    row_bytes: usize,
    /// The mean bytes of a partition, as last seen.
    partition_bytes: usize,
    /// Each partition's keys, and then a struct of each function's tail.
    spilled: KeyedStore,
}

fn window_of(plan: &Piecewise) -> &Window {
    plan.root.operator().expect("the plan is one window")
}

fn row_bytes(tail: &Tail) -> usize {
    tail.rows.as_ref().map_or(0, |rows| batch_bytes(rows) + rows.num_columns() * ARRAY_BYTES)
}

/// Returns a column with one function's `tails`: the count and the rows of each, unless the function is
/// running, and then its accumulator's state, unless its frame slides.
fn pack(window: &Window, call: &WindowCall, mut tails: Vec<Tail>) -> Result<ArrayRef> {
    let mut columns = Vec::<ArrayRef>::new();
    if !call.is_running() {
        let counts = tails.iter().map(|tail| tail.carry.count as i64);
        columns.push(Arc::new(Int64Array::from_iter_values(counts)));
        let rows = concat_batches(&window.schema, tails.iter().flat_map(|tail| &tail.rows))?;
        let lengths = tails.iter().map(|tail| tail.rows.as_ref().map_or(0, RecordBatch::num_rows));
        columns.push(nested::pack_lists(&rows, lengths)?);
    }
    if call.aggregate.is_some() && !call.slides() {
        let totals = tails.iter_mut().flat_map(|tail| &mut tail.carry.accumulator);
        let states = totals.map(|total| total.state().map_df_err()).collect::<Result<Vec<_>>>()?;
        columns.extend_from_slice(table(&states)?.columns());
    }
    nested::pack(&record(columns, tails.len())?)
}

/// The inverse of [`pack`].
fn unpack(window: &Window, call: &WindowCall, packed: &ArrayRef) -> Result<Vec<Tail>> {
    let packed = nested::unpack(packed)?;
    let mut tails: Vec<Tail> = (0..packed.num_rows()).map(|_| Tail::default()).collect();
    let mut columns = packed.columns();
    if !call.is_running() {
        let [counts, lists, ..] = columns else { return Err(checkpoint_mismatch()) };
        columns = &columns[2..];
        let (rows, lengths) = nested::unpack_lists(lists)?;
        let rows = as_expected(rows.columns(), rows.num_rows(), &window.schema)?;
        let mut start = 0;
        let counts = counts.as_primitive::<Int64Type>().values();
        for ((tail, &count), length) in tails.iter_mut().zip(counts).zip(lengths) {
            tail.carry.count = count as usize;
            tail.rows = Some(rows.slice(start, length));
            start += length;
        }
    }
    if let Some(function) = call.aggregate.as_ref().filter(|_| !call.slides()) {
        let states = current_state(function, columns)?;
        for (row, tail) in tails.iter_mut().enumerate() {
            tail.carry.accumulator = Some(resumable::from_row(function, &states, row)?);
        }
    }
    Ok(tails)
}

impl Trailing {
    /// Builds the operator. Every window function in `plan` must [trail](thence_exec::trails).
    pub fn lane(input: Lane, plan: Piecewise, files: &Rc<StateFiles>) -> Result<Lane> {
        let window = window_of(&plan);
        let keys: Vec<usize> = (0..window.partitions).collect();
        let by_partition = Group::new(keys.clone(), Vec::new());
        Ok(Box::new(Self {
            input,
            functions: window.calls.iter().map(|_| Vec::new()).collect(),
            partitions: by_partition.start_resumable()?,
            by_partition,
            plan,
            row_bytes: 0,
            partition_bytes: TAIL_BYTES + ARRAY_BYTES,
            spilled: KeyedStore::new(files, keys, Update::Replace),
        }))
    }

    /// Returns the id of the partition in each row of `keys`, which brings it into memory.
    fn partition_ids(&mut self, keys: RecordBatch) -> Result<Vec<usize>> {
        let window = window_of(&self.plan);
        let keys = self.by_partition.prepare(&keys.into())?;
        if !self.spilled.is_empty()
            && let Some((found, _)) = self.spilled.read(&self.partitions.absent(&keys)?)?
        {
            let (keys, packed) = found.columns().split_at(window.partitions);
            self.partitions.extend(record(keys.to_vec(), found.num_rows())?, &[])?;
            for ((tails, call), packed) in self.functions.iter_mut().zip(&window.calls).zip(packed)
            {
                let mut recalled = unpack(window, call, packed)?;
                self.row_bytes += recalled.iter().map(row_bytes).sum::<usize>();
                tails.append(&mut recalled);
            }
        }
        let ids = self.partitions.number(&keys)?;
        for tails in &mut self.functions {
            tails.resize_with(self.partitions.count(), Tail::default);
        }
        Ok(ids)
    }

    /// Returns each function's values for `rows`, of which each of the `runs` is in one partition.
    fn compute_runs(&mut self, rows: &RecordBatch, runs: &[Range<usize>]) -> Result<Vec<ArrayRef>> {
        let heads = UInt32Array::from_iter_values(runs.iter().map(|run| run.start as u32));
        let keys = &rows.columns()[..window_of(&self.plan).partitions];
        let keys = keys.iter().map(|key| take(key, &heads, None)).collect::<Result<_, _>>()?;
        let ids = self.partition_ids(record(keys, runs.len())?)?;
        let window = window_of(&self.plan);
        let mut results = Vec::new();
        for (tails, call) in self.functions.iter_mut().zip(&window.calls) {
            if call.is_running() {
                let mut totals: Vec<_> =
                    ids.iter().map(|&id| tails[id].carry.accumulator.take()).collect();
                results.push(call.run_on(window, rows, runs.to_vec(), &mut totals)?);
                ids.iter().zip(totals).for_each(|(&id, total)| tails[id].carry.accumulator = total);
                continue;
            }
            let mut values = Vec::new();
            for (run, &id) in runs.iter().zip(&ids) {
                let tail = &mut tails[id];
                self.row_bytes -= row_bytes(tail);
                values.push(tail.next(window, call, &rows.slice(run.start, run.len()).into())?);
                self.row_bytes += row_bytes(tail);
            }
            results.push(concat(&values.iter().map(AsRef::as_ref).collect::<Vec<_>>())?);
        }
        Ok(results)
    }

    fn compute(&mut self, mut chunk: Chunk, cx: &StreamContext) -> Result<Chunk> {
        let window = window_of(&self.plan);
        let narrow = chunk.batch().arrays(window.columns.iter().copied())?;
        let narrow = as_expected(&narrow, chunk.rows, &window.schema)?;
        let grouped = self.by_partition.prepare(&Batch::from(narrow.clone()))?;
        let ids = self.by_partition.start_resumable()?.number(&grouped)?;
        let mut order: Vec<u32> = (0..chunk.rows as u32).collect();
        if window.order.len() > 1 {
            let keys = &narrow.columns()[window.partitions..];
            let ranks = comparable(keys.iter().zip(window.order.iter().copied()))?;
            order.sort_by_key(|&row| ranks.row(row as usize));
        }
        order.sort_by_key(|&row| ids[row as usize]);
        let mut sorted_indices = vec![0; chunk.rows];
        (0..).zip(&order).for_each(|(index, &row)| sorted_indices[row as usize] = index);
        let sorted_indices = UInt32Array::from(sorted_indices);
        let lengths = order.chunk_by(|&a, &b| ids[a as usize] == ids[b as usize]).map(<[u32]>::len);
        let lengths: Vec<usize> = lengths.collect();
        let mut sorted = match narrow.num_columns() {
            0 => narrow,
            _ => take_record_batch(&narrow, &UInt32Array::from(order))?,
        };

        chunk.columns.truncate(window.width);
        let mut results = Vec::new();
        let mut rest = &lengths[..];
        while !rest.is_empty() {
            let count = (cx.spill_bytes / 2 / self.partition_bytes).clamp(1, PARTITIONS_AT_ONCE);
            let lengths = rest.split_off(..count.min(rest.len())).unwrap_or_default();
            if !results.is_empty() && self.state_bytes() > cx.spill_bytes {
                self.spill()?;
            }
            let mut end = 0;
            let run = |length: &usize| {
                end += length;
                end - length..end
            };
            let runs: Vec<Range<usize>> = lengths.iter().map(run).collect();
            let rows;
            (rows, sorted) = split(&sorted, end);
            results.push(record(self.compute_runs(&rows, &runs)?, end)?);
            self.partition_bytes = self.state_bytes().div_ceil(self.partitions.count());
            if self.partition_bytes > cx.memory {
                let what = "the rows that a window function looks back at in one partition";
                return Err(cx.out_of_memory(what, "shorten its frame"));
            }
        }
        let results = take_record_batch(&joined(&results)?, &sorted_indices)?;
        chunk.columns.extend_from_slice(results.columns());
        Ok(chunk)
    }
}

impl StreamOperator for Trailing {
    fn state_bytes(&self) -> usize {
        let tails = self.partitions.count() * self.functions.len();
        self.row_bytes + self.partitions.bytes() + tails * TAIL_BYTES
    }

    fn spill(&mut self) -> Result<()> {
        let window = window_of(&self.plan);
        let mut partitions =
            std::mem::replace(&mut self.partitions, self.by_partition.start_resumable()?);
        let Some(keys) = partitions.state()?.pop() else { return Ok(()) };
        let mut columns = keys.columns().to_vec();
        for (tails, call) in self.functions.iter_mut().zip(&window.calls) {
            columns.push(pack(window, call, std::mem::take(tails))?);
        }
        self.row_bytes = 0;
        self.spilled.write(&record(columns, keys.num_rows())?)
    }

    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        let chunk =
            chunk!(self.input.pull(cx)?).through(&self.plan.root.inputs[0], &self.plan.query)?;
        Ok(Pulled::Chunk(if chunk.rows == 0 { chunk } else { self.compute(chunk, cx)? }))
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        vec![&mut self.input]
    }

    fn save(&mut self, saving: &mut Saving) -> Result<()> {
        self.spilled.save_if_any(saving);
        saving.batches(self.partitions.state()?);
        for (tails, call) in self.functions.iter_mut().zip(&window_of(&self.plan).calls) {
            let rows: Vec<RecordBatch> = tails.iter().flat_map(|tail| tail.rows.clone()).collect();
            saving.numbers(tails.iter().map(|tail| tail.carry.count as i64));
            saving.numbers(rows.iter().map(|rows| rows.num_rows() as i64));
            saving.batches((!rows.is_empty()).then(|| joined(&rows)).transpose()?);
            let accumulators = tails.iter_mut().flat_map(|tail| &mut tail.carry.accumulator);
            let states = accumulators.zip(call.aggregate.iter().cycle());
            let states = states.map(|(accumulator, function)| {
                resumable::state(accumulator, |state| resumable::resumed(function, state))
            });
            saving.values(&states.collect::<Result<Vec<_>>>()?)?;
        }
        Ok(())
    }

    fn restore(&mut self, restoring: &mut Restoring) -> Result<()> {
        self.spilled.restore_if_any(restoring)?;
        let window = window_of(&self.plan);
        let types = window.schema.fields().iter().map(|field| field.data_type());
        self.partitions = self.by_partition.resume(&restoring.batches()?, types)?;
        for (tails, call) in self.functions.iter_mut().zip(&window.calls) {
            let counts = restoring.list()?;
            let lengths = restoring.list()?;
            let tail_rows = restoring.batches()?;
            let states = restoring.values()?;
            let tail_rows = tail_rows
                .first()
                .map(|tail_rows| {
                    as_expected(tail_rows.columns(), tail_rows.num_rows(), &window.schema)
                })
                .transpose()?;
            // A frame that slides needs only its rows.
            let accumulated = call.aggregate.as_ref().filter(|_| !call.slides());
            let mut start = 0;
            for (index, count) in counts.into_iter().enumerate() {
                let mut tail = Tail::default();
                tail.carry.count = count as usize;
                if let Some((tail_rows, &length)) = tail_rows.as_ref().zip(lengths.get(index)) {
                    tail.rows = Some(tail_rows.slice(start, length as usize));
                    start += length as usize;
                }
                if let Some(aggregate) = accumulated {
                    let state = states.get(index).ok_or_else(checkpoint_mismatch)?;
                    tail.carry.accumulator = Some(resumable::resumed(aggregate, state)?);
                }
                tails.push(tail);
            }
            self.row_bytes += tails.iter().map(row_bytes).sum::<usize>();
        }
        Ok(())
    }
}
