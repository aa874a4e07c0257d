//! Merging lanes in (time, lane, offset) order. It holds each row until no earlier one can come.
//!
//! It pulls only from the lane that is furthest behind, and from any of which it holds nothing.

use arrow::array::RecordBatch;
use thence_error::Result;
use thence_kernels::NO_WATERMARK;
use thence_runtime::batch_bytes;

use super::{Lane, Pulled, StreamContext, StreamOperator};
use crate::chunk::{Chunk, joined, sorted_by, split, turns};
use crate::state::{Restoring, Saving};

struct SequenceInput {
    lane: Lane,
    /// The buffered rows as sorted runs, oldest first. Each is under half the size of the one
    /// before.
    runs: Vec<RecordBatch>,
    frontier: i64,
    has_ended: bool,
}

/// How a merge chunks peers, which are rows of the same time.
#[derive(Clone, Copy, PartialEq)]
pub enum Peers {
    /// All the rows of one time come in one chunk.
    Together,
    MaySplit,
}

/// The operator that merges its input lanes into one, in time order.
pub struct Sequence {
    inputs: Vec<SequenceInput>,
    peers: Peers,
}

fn in_order(batches: &[RecordBatch]) -> Result<RecordBatch> {
    let batch = joined(batches)?;
    sorted_by(batch.clone(), turns(&batch))
}

impl SequenceInput {
    fn bytes(&self) -> usize {
        self.runs.iter().map(batch_bytes).sum()
    }

    fn new(lane: Lane) -> Self {
        Self { lane, runs: Vec::new(), frontier: NO_WATERMARK, has_ended: false }
    }

    /// Pulls once from the lane. Returns whether a chunk or the end of the input arrived.
    fn pull(&mut self, cx: &mut StreamContext) -> Result<bool> {
        let chunk = match self.lane.pull(cx)? {
            Pulled::Chunk(chunk) => chunk,
            Pulled::Waiting => return Ok(false),
            Pulled::End => return Ok(!std::mem::replace(&mut self.has_ended, true)),
        };
        self.frontier = self.frontier.max(chunk.frontier);
        if chunk.rows > 0 {
            self.runs.push(in_order(&[chunk.held()?])?);
        }
        while let [.., before, last] = &self.runs[..]
            && last.num_rows() * 2 >= before.num_rows()
        {
            let two = self.runs.split_off(self.runs.len() - 2);
            self.runs.push(in_order(&two)?);
        }
        if self.bytes() > cx.memory {
            return Err(cx.out_of_memory("the rows that wait for the watermark", "let it lag less"));
        }
        Ok(true)
    }
}

impl Sequence {
    pub fn lane(lanes: Vec<Lane>, peers: Peers) -> Lane {
        Box::new(Self { inputs: lanes.into_iter().map(SequenceInput::new).collect(), peers })
    }

    pub fn insert(&mut self, index: usize, lane: Lane) {
        self.inputs.insert(index, SequenceInput::new(lane));
    }

    pub fn remove(&mut self, index: usize) -> Lane {
        self.inputs.remove(index).lane
    }

    pub fn holds_rows(&self) -> bool {
        self.inputs.iter().any(|input| !input.runs.is_empty())
    }

    /// Returns the buffered rows in a saved `Sequence` state, in order.
    pub fn held_in(mut state: Restoring) -> Result<Option<Chunk>> {
        let mut runs = Vec::new();
        while !state.is_empty() {
            state.numbers::<2>()?;
            runs.extend(state.batches()?);
        }
        (!runs.is_empty()).then(|| Ok(Chunk::released(&in_order(&runs)?, NO_WATERMARK))).transpose()
    }

    /// Returns the least (frontier, lane index) of the lanes that have not ended. No row can arrive
    /// that sorts before it.
    fn bound(&self) -> Option<(i64, usize)> {
        self.inputs
            .iter()
            .enumerate()
            .filter(|(_, input)| !input.has_ended)
            .map(|(lane_index, input)| (input.frontier, lane_index))
            .min()
    }
}

impl StreamOperator for Sequence {
    fn state_bytes(&self) -> usize {
        self.inputs.iter().map(SequenceInput::bytes).sum()
    }

    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        let Some((_, slowest)) = self.bound() else { return Ok(Pulled::End) };
        let mut has_advanced = self.inputs[slowest].pull(cx)?;
        if !has_advanced {
            // Rows in the other lanes show that the slowest one is holding the output back.
            for (lane_index, input) in self.inputs.iter_mut().enumerate() {
                has_advanced |= lane_index != slowest && input.runs.is_empty() && input.pull(cx)?;
                cx.idleness.is_stalled |= lane_index != slowest && !input.runs.is_empty();
            }
        }
        if !has_advanced {
            return Ok(Pulled::Waiting);
        }
        let bound = self.bound();
        let mut due = Vec::new();
        for (lane_index, input) in self.inputs.iter_mut().enumerate() {
            let lane_index = if self.peers == Peers::Together { usize::MAX } else { lane_index };
            for run in &mut input.runs {
                let count = turns(run)
                    .partition_point(|&turn| bound.is_none_or(|bound| (turn, lane_index) <= bound));
                let first;
                (first, *run) = split(run, count);
                due.extend((count > 0).then_some(first));
            }
            input.runs.retain(|run| run.num_rows() > 0);
        }
        let frontier = bound.map_or(NO_WATERMARK, |(frontier, _)| frontier);
        Ok(Pulled::Chunk(if due.is_empty() {
            Chunk::empty(frontier)
        } else {
            Chunk::released(&in_order(&due)?, frontier)
        }))
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        self.inputs.iter_mut().map(|input| &mut input.lane).collect()
    }

    fn reopen(&mut self) -> bool {
        let had_ended = self.bound().is_none();
        self.inputs.iter_mut().for_each(|input| input.has_ended = false);
        had_ended
    }

    fn save(&mut self, saving: &mut Saving) -> Result<()> {
        for SequenceInput { runs, frontier, has_ended, .. } in &self.inputs {
            saving.numbers([*frontier, i64::from(*has_ended)]);
            saving.batches(runs.iter().cloned());
        }
        Ok(())
    }

    fn restore(&mut self, restoring: &mut Restoring) -> Result<()> {
        for input in &mut self.inputs {
            let [frontier, has_ended] = restoring.numbers()?;
            (input.frontier, input.has_ended, input.runs) =
                (frontier, has_ended != 0, restoring.batches()?);
        }
        Ok(())
    }
}
