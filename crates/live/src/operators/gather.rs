//! Any operator of a batch query, run on rows that are known to be complete.

use arrow::array::RecordBatch;
use thence_error::Result;
use thence_exec::Piecewise;
use thence_functions::ticks;
use thence_runtime::batch_bytes;

use super::{Lane, Pulled, StreamContext, StreamOperator, chunk};
use crate::chunk::{Chunk, joined, sorted_by};
use crate::state::{Restoring, Saving};

/// Buffers all its inputs until they end, and then runs a batch plan on them.
pub struct Gather {
    inputs: Vec<(Lane, Vec<RecordBatch>)>,
    plan: Piecewise,
    bytes: usize,
    /// The result, last batch first, once there is one.
    result: Option<Vec<RecordBatch>>,
}

impl Gather {
    pub fn lane(inputs: Vec<Lane>, plan: Piecewise) -> Lane {
        Box::new(Self {
            inputs: inputs.into_iter().map(|lane| (lane, Vec::new())).collect(),
            plan,
            bytes: 0,
            result: None,
        })
    }
}

impl StreamOperator for Gather {
    fn state_bytes(&self) -> usize {
        self.bytes
    }

    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        if let Some(result) = &mut self.result {
            return Ok(result.pop().map_or(Pulled::End, |batch| Pulled::Chunk(Chunk::of(&batch))));
        }
        for (lane, held) in &mut self.inputs {
            match lane.pull(cx)? {
                Pulled::End => continue,
                Pulled::Waiting => return Ok(Pulled::Waiting),
                Pulled::Chunk(chunk) if chunk.rows > 0 => {
                    held.push(chunk.record()?);
                    self.bytes += held.last().map_or(0, batch_bytes);
                }
                Pulled::Chunk(_) => {}
            }
            if self.bytes > cx.memory {
                return Err(cx.out_of_memory(
                    "the rows that wait for the end of the input",
                    "use thence sql",
                ));
            }
            return Ok(Pulled::Chunk(Chunk::new(Vec::new(), 0)));
        }
        let inputs = self.inputs.iter_mut().map(|(_, held)| std::mem::take(held)).collect();
        self.result = Some(self.plan.run(inputs)?.into_iter().rev().collect());
        self.pull(cx)
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        self.inputs.iter_mut().map(|(lane, _)| lane).collect()
    }

    fn save(&mut self, saving: &mut Saving) -> Result<()> {
        self.inputs.iter().for_each(|(_, held)| saving.batches(held.iter().cloned()));
        saving.numbers([self.result.is_some().into()]);
        saving.batches(self.result.iter().flatten().cloned());
        Ok(())
    }

    fn restore(&mut self, restoring: &mut Restoring) -> Result<()> {
        for (_, held) in &mut self.inputs {
            *held = restoring.batches()?;
            self.bytes += held.iter().map(batch_bytes).sum::<usize>();
        }
        let [has_result] = restoring.numbers()?;
        self.result = Some(restoring.batches()?).filter(|_| has_result != 0);
        Ok(())
    }
}

/// Runs a batch plan on each chunk separately. The plan must never combine rows of different times,
/// and all the input rows of one time must be in one chunk.
pub struct TimeSlices {
    pub input: Lane,
    pub plan: Piecewise,
    /// The index of the time column in the result.
    pub column: usize,
}

impl StreamOperator for TimeSlices {
    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        let chunk = chunk!(self.input.pull(cx)?);
        let result = if chunk.rows == 0 {
            Vec::new()
        } else {
            self.plan.run(vec![vec![chunk.record()?]])?
        };
        if result.is_empty() {
            return Ok(Pulled::Chunk(Chunk::empty(chunk.frontier)));
        }
        by_time(joined(&result)?, self.column, chunk.frontier).map(Pulled::Chunk)
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        vec![&mut self.input]
    }
}

/// Returns each row's time in `column`, with nulls as `i64::MAX` so that they sort last.
pub fn times_of(batch: &RecordBatch, column: usize) -> Result<Vec<i64>> {
    Ok(ticks(batch.column(column))?.iter().map(|time| time.unwrap_or(i64::MAX)).collect())
}

/// Sorts a batch by `column`, and returns it as a chunk whose times are that column.
pub fn by_time(batch: RecordBatch, column: usize, frontier: i64) -> Result<Chunk> {
    let mut times = times_of(&batch, column)?;
    let batch = sorted_by(batch, &times)?;
    times.sort_unstable();
    Ok(Chunk::of(&batch).in_turn(times.into(), frontier))
}
