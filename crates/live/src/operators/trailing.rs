//! Window functions that see no later row. The input is in order, with each time whole in a chunk.
//!
//! For each partition a function keeps a [`Tail`].

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat, take};
use thence_error::Result;
use thence_exec::{Batch, Group, Groups, Piecewise, Tail, Window, as_expected};
use thence_functions::order::comparable;
use thence_runtime::batch_bytes;

use super::{Lane, Pulled, StreamContext, StreamOperator, chunk, resumable};
use crate::chunk::{Chunk, joined};
use crate::state::{Restoring, Saving, checkpoint_mismatch};

/// The operator for window functions that share their partitions and order, and never look ahead.
pub struct Trailing {
    input: Lane,
    plan: Piecewise,
    partitions: (Group, Groups),
    /// For each function, the tail of each partition.
    functions: Vec<Vec<Tail>>,
    bytes: usize,
}

fn window_of(plan: &Piecewise) -> &Window {
    plan.root.operator().expect("the plan is one window")
}

impl Trailing {
    /// Builds the operator. Every window function in `plan` must [trail](thence_exec::trails).
    pub fn lane(input: Lane, plan: Piecewise) -> Result<Lane> {
        let window = window_of(&plan);
        let group = Group::new((0..window.partitions).collect(), Vec::new());
        let functions = window.calls.iter().map(|_| Vec::new()).collect();
        let groups = group.start_resumable()?;
        Ok(Box::new(Self { input, plan, partitions: (group, groups), functions, bytes: 0 }))
    }

    fn compute(&mut self, mut chunk: Chunk) -> Result<Chunk> {
        let window = window_of(&self.plan);
        let (group, groups) = &mut self.partitions;
        let narrow = chunk.batch().arrays(window.columns.iter().copied())?;
        let narrow = as_expected(&narrow, chunk.rows, &window.schema)?.columns().to_vec();
        let keys = window.partitions + window.order.len();
        let ids = groups.number(&group.prepare(&Batch::new(narrow.clone(), chunk.rows))?)?;
        let mut order: Vec<u32> = (0..chunk.rows as u32).collect();
        if window.order.len() > 1 {
            let ranks = comparable(
                narrow[window.partitions..keys].iter().zip(window.order.iter().copied()),
            )?;
            order.sort_by_key(|&row| ranks.row(row as usize));
        }
        order.sort_by_key(|&row| ids[row as usize]);
        let mut sorted_indices = vec![0; chunk.rows];
        (0..).zip(&order).for_each(|(index, &row)| sorted_indices[row as usize] = index);
        let sorted_indices = UInt32Array::from(sorted_indices);
        let order = UInt32Array::from(order);
        let sorted =
            narrow.iter().map(|array| take(array, &order, None)).collect::<Result<Vec<_>, _>>()?;
        let sorted = as_expected(&sorted, chunk.rows, &window.schema)?;

        chunk.columns.truncate(window.width);
        for (tails, call) in self.functions.iter_mut().zip(&window.calls) {
            let mut values = Vec::new();
            let mut start = 0;
            tails.resize_with(groups.count(), Tail::default);
            for run in order.values().chunk_by(|&a, &b| ids[a as usize] == ids[b as usize]) {
                let tail = &mut tails[ids[run[0] as usize]];
                self.bytes -= tail.rows.as_ref().map_or(0, batch_bytes).min(self.bytes);
                values.push(tail.next(window, call, &sorted.slice(start, run.len()).into())?);
                self.bytes += tail.rows.as_ref().map_or(0, batch_bytes);
                start += run.len();
            }
            let values = concat(&values.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
            chunk.columns.push(take(&values, &sorted_indices, None)?);
        }
        Ok(chunk)
    }
}

impl StreamOperator for Trailing {
    fn state_bytes(&self) -> usize {
        self.bytes + self.partitions.1.bytes()
    }

    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        let chunk =
            chunk!(self.input.pull(cx)?).through(&self.plan.root.inputs[0], &self.plan.query)?;
        if self.state_bytes() > cx.memory {
            return Err(cx.out_of_memory(
                "the rows that window functions look back at",
                "shorten their frames",
            ));
        }
        Ok(Pulled::Chunk(if chunk.rows == 0 { chunk } else { self.compute(chunk)? }))
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        vec![&mut self.input]
    }

    fn save(&mut self, saving: &mut Saving) -> Result<()> {
        saving.batches(self.partitions.1.state()?);
        for (tails, call) in self.functions.iter_mut().zip(&window_of(&self.plan).calls) {
            let rows: Vec<RecordBatch> = tails.iter().flat_map(|tail| tail.rows.clone()).collect();
            saving.numbers(tails.iter().map(|tail| tail.carry.count as i64));
            saving.numbers(rows.iter().map(|rows| rows.num_rows() as i64));
            saving.batches((!rows.is_empty()).then(|| joined(&rows)).transpose()?);
            let accumulators = tails.iter_mut().flat_map(|tail| &mut tail.carry.accumulator);
            let states = accumulators.zip(call.aggregate.iter().cycle());
            let states =
                states.map(|(accumulator, function)| resumable::state(accumulator, function));
            saving.values(&states.collect::<Result<Vec<_>>>()?)?;
        }
        Ok(())
    }

    fn restore(&mut self, restoring: &mut Restoring) -> Result<()> {
        let window = window_of(&self.plan);
        let types = window.schema.fields().iter().map(|field| field.data_type());
        self.partitions.1 = self.partitions.0.resume(&restoring.batches()?, types)?;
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
            self.bytes += tail_rows.as_ref().map_or(0, batch_bytes);
        }
        Ok(())
    }
}
