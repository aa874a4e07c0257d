//! The operators that keep their input's order and hold no rows.

use std::sync::Arc;

use arrow::array::Int64Array;
use arrow::datatypes::DataType;
use thence_error::Result;
use thence_exec::Piecewise;
use thence_functions::{exactly, ticks};

use super::{Lane, Pulled, StreamContext, StreamOperator, chunk};
use crate::chunk::{Chunk, Marks};
use crate::operators::floor::Floor;
use crate::state::{Restoring, Saving};

/// An operator that transforms each chunk independently of the others.
pub struct Map {
    input: Lane,
    change: Box<dyn Fn(Chunk) -> Result<Chunk>>,
}

impl Map {
    fn lane(input: Lane, change: impl Fn(Chunk) -> Result<Chunk> + 'static) -> Lane {
        Box::new(Self { input, change: Box::new(change) })
    }

    /// A filter, a projection or a join to a static table, by the operators of a batch query.
    pub fn steps(input: Lane, plan: Arc<Piecewise>) -> Lane {
        Self::lane(input, move |chunk| chunk.through(&plan.root, &plan.query))
    }

    /// Keeps only the first `width` columns.
    pub fn narrow(input: Lane, width: usize) -> Lane {
        Self::lane(input, move |mut chunk| {
            chunk.columns.truncate(width);
            Ok(chunk)
        })
    }

    pub fn cast(input: Lane, types: Vec<DataType>) -> Lane {
        Self::lane(input, move |chunk| {
            let columns = chunk.columns.iter().zip(&types).map(|(column, to)| exactly(column, to));
            Ok(Chunk { columns: columns.collect::<Result<_>>()?, ..chunk })
        })
    }

    /// Makes a column the stream's time. `floor` gives the least that it can be after a watermark.
    pub fn rebase(input: Lane, column: usize, floor: Floor) -> Lane {
        Self::lane(input, move |chunk| {
            let frontier = floor.at(chunk.frontier)?;
            if chunk.rows == 0 {
                return Ok(Chunk::empty(frontier));
            }
            let times: Int64Array = ticks(&chunk.columns[column])?;
            let before = floor.of(&chunk.marks().before)?;
            Ok(Chunk { marks: Some(Marks { times, before }), frontier, ..chunk })
        })
    }
}

impl StreamOperator for Map {
    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        (self.change)(chunk!(self.input.pull(cx)?)).map(Pulled::Chunk)
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        vec![&mut self.input]
    }
}

pub struct StreamLimit {
    pub input: Lane,
    pub skip: usize,
    pub fetch: usize,
}

impl StreamOperator for StreamLimit {
    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        if self.fetch == 0 {
            return Ok(Pulled::End);
        }
        let chunk = chunk!(self.input.pull(cx)?);
        let start = self.skip.min(chunk.rows);
        let count = self.fetch.min(chunk.rows - start);
        self.skip -= start;
        self.fetch -= count;
        chunk.slice(start..start + count).map(Pulled::Chunk)
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        vec![&mut self.input]
    }

    fn save(&mut self, saving: &mut Saving) -> Result<()> {
        saving.numbers([self.skip as i64, self.fetch as i64]);
        Ok(())
    }

    fn restore(&mut self, restoring: &mut Restoring) -> Result<()> {
        [self.skip, self.fetch] = restoring.numbers()?.map(|count| count as usize);
        Ok(())
    }
}

/// Merges lanes that have no time to order them by. Bounded lanes are read one after another, as in
/// a batch, and endless ones take turns.
pub struct Interleave {
    pub lanes: Vec<Lane>,
    pub is_endless: bool,
    pub next: usize,
}

impl StreamOperator for Interleave {
    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        let count = self.lanes.len();
        let mut last = Pulled::End;
        for index in (self.next..self.next + count).map(|index| index % count) {
            match self.lanes[index].pull(cx)? {
                Pulled::Chunk(chunk) => {
                    self.next = index + usize::from(self.is_endless);
                    return Ok(Pulled::Chunk(chunk));
                }
                Pulled::Waiting if !self.is_endless => return Ok(Pulled::Waiting),
                Pulled::Waiting => last = Pulled::Waiting,
                Pulled::End => {}
            }
        }
        Ok(last)
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        self.lanes.iter_mut().collect()
    }
}
