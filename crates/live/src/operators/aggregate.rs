//! `GROUP BY`, emitting each group once. Rows may arrive in any order, and are aggregated in that
//! order.
//!
//! The groups of one window are a *pane*, which is closed and dropped when the frontier passes its
//! time. If no watermark closes them, all groups are in one pane until the input ends.

use std::collections::BTreeMap;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take;
use thence_error::Result;
use thence_exec::{Batch, Group, Groups, Piecewise, first_appearances, record};
use thence_kernels::NO_WATERMARK;

use super::gather::by_time;
use super::{Lane, Pulled, StreamContext, StreamOperator};
use crate::chunk::{Chunk, joined};
use crate::state::{Restoring, Saving, checkpoint_mismatch};

/// With more windows than this in one chunk, those that it closes are grouped all at once.
const MANY_PANES: usize = 32;

/// When groups are emitted. Keys are given as indices into the keys of the `GROUP BY`.
#[derive(Clone, Default)]
pub struct Closing {
    /// The key that is the input's time, and by which the output is ordered.
    pub time: Option<usize>,
    /// The keys that are the same throughout a pane.
    pub fixed: Vec<usize>,
    pub on_watermark: bool,
}

struct Pane {
    /// All the grouping keys of the pane's first row.
    first: RecordBatch,
    groups: Groups,
}

pub struct StreamAggregate {
    input: Lane,
    plan: Piecewise,
    closing: Closing,
    /// The grouping by only those keys that vary within a pane.
    within: Group,
    panes: BTreeMap<i64, Pane>,
    has_ended: bool,
}

pub fn group_of(plan: &Piecewise) -> &Group {
    plan.root.operator().expect("the plan is one GROUP BY")
}

fn too_many(cx: &StreamContext) -> thence_error::Error {
    cx.out_of_memory("the open groups", "group by a shorter window")
}

impl StreamAggregate {
    pub fn lane(input: Lane, plan: Piecewise, mut closing: Closing) -> Lane {
        closing.fixed.retain(|_| closing.on_watermark);
        let whole = group_of(&plan);
        let keys = whole
            .keys
            .iter()
            .enumerate()
            .filter(|(key_index, _)| !closing.fixed.contains(key_index));
        let within =
            Group::new(keys.map(|(_, &column)| column).collect(), whole.aggregates.clone());
        Box::new(Self { input, plan, closing, within, panes: BTreeMap::new(), has_ended: false })
    }

    fn add(&mut self, time: i64, rows: Batch<'_>, cx: &StreamContext) -> Result<()> {
        if !self.panes.contains_key(&time) {
            let first = rows
                .clone()
                .take(&vec![0].into())?
                .arrays(group_of(&self.plan).keys.iter().copied())?;
            self.panes.insert(
                time,
                Pane { first: record(first, 1)?, groups: self.within.start_resumable()? },
            );
        }
        let limit = cx.memory / self.panes.len().min(MANY_PANES);
        let groups = &mut self.panes.get_mut(&time).expect("it was added above").groups;
        if groups.add(self.within.prepare(&rows)?, limit)? { Ok(()) } else { Err(too_many(cx)) }
    }

    /// Adds each row to its pane. Returns any groups that both began and closed here.
    fn partition_rows(&mut self, chunk: &Chunk, cx: &StreamContext) -> Result<Option<RecordBatch>> {
        let batch = Batch::new(chunk.columns.clone(), chunk.rows);
        let marks = &chunk.marks().times;
        let mut rows = BTreeMap::<i64, Vec<u32>>::new();
        let times: Vec<i64> = marks.iter().map(|time| time.unwrap_or(i64::MAX)).collect();
        let mut start = 0;
        for run in times.chunk_by(|a, b| a == b) {
            rows.entry(run[0]).or_default().extend(start..start + run.len() as u32);
            start += run.len() as u32;
        }
        let is_crowded = rows.len() > MANY_PANES;
        let mut passing = Vec::new();
        for (time, pane_rows) in rows {
            let first = pane_rows[0] as usize;
            let last = pane_rows[pane_rows.len() - 1] as usize;
            if is_crowded && time < chunk.frontier && !self.panes.contains_key(&time) {
                passing.extend(pane_rows);
            } else if last - first + 1 == pane_rows.len() {
                self.add(time, batch.slice(first..last + 1)?, cx)?;
            } else {
                self.add(time, batch.clone().take(&pane_rows.into())?, cx)?;
            }
        }
        if passing.is_empty() {
            return Ok(None);
        }
        let whole = group_of(&self.plan);
        let mut groups = whole.start_resumable()?;
        groups.add(whole.prepare(&batch.take(&passing.into())?)?, usize::MAX)?;
        groups.finish()
    }

    fn close(&self, Pane { first, groups }: Pane) -> Result<RecordBatch> {
        let result = groups.finish()?.expect("a pane has a row");
        let mut columns = result.columns().to_vec();
        let firsts = UInt32Array::from(vec![0; result.num_rows()]);
        for &key_index in &self.closing.fixed {
            columns.insert(key_index, take(first.column(key_index), &firsts, None)?);
        }
        record(columns, result.num_rows())
    }

    fn give(
        &self,
        closed: BTreeMap<i64, Pane>,
        more: Option<RecordBatch>,
        frontier: i64,
    ) -> Result<Pulled> {
        let batches = closed
            .into_values()
            .map(|pane| self.close(pane))
            .chain(more.map(Ok))
            .collect::<Result<Vec<_>>>()?;
        Ok(Pulled::Chunk(match self.closing.time {
            _ if batches.is_empty() => Chunk::empty(frontier),
            Some(column) => by_time(joined(&batches)?, column, frontier)?,
            None => Chunk::of(&joined(&batches)?),
        }))
    }
}

impl StreamOperator for StreamAggregate {
    fn state_bytes(&self) -> usize {
        self.panes.values().map(|pane| pane.groups.bytes()).sum()
    }

    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        let chunk = match self.input.pull(cx)? {
            Pulled::Chunk(chunk) => chunk.through(&self.plan.root.inputs[0], &self.plan.query)?,
            Pulled::End if !std::mem::replace(&mut self.has_ended, true) => {
                let rest = std::mem::take(&mut self.panes);
                let whole = group_of(&self.plan);
                let of_nothing =
                    (rest.is_empty() && whole.keys.is_empty()).then(|| whole.of_nothing());
                return self.give(rest, of_nothing.transpose()?, NO_WATERMARK);
            }
            other => return Ok(other),
        };
        if !self.closing.on_watermark {
            if chunk.rows > 0 {
                self.add(0, Batch::new(chunk.columns, chunk.rows), cx)?;
            }
            return Ok(Pulled::Chunk(Chunk::empty(NO_WATERMARK)));
        }
        let passing = if chunk.rows == 0 { None } else { self.partition_rows(&chunk, cx)? };
        let open = self.panes.split_off(&chunk.frontier);
        let closed = std::mem::replace(&mut self.panes, open);
        self.give(closed, passing, chunk.frontier)
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        vec![&mut self.input]
    }

    fn save(&mut self, saving: &mut Saving) -> Result<()> {
        saving.numbers([self.has_ended.into()]);
        saving.numbers(self.panes.keys().copied());
        for Pane { first, groups } in self.panes.values_mut() {
            saving.batches([first.clone()].into_iter().chain(groups.state()?));
        }
        Ok(())
    }

    fn restore(&mut self, restoring: &mut Restoring) -> Result<()> {
        self.has_ended = restoring.numbers::<1>()? != [0];
        for time in restoring.list()? {
            let batches = restoring.batches()?;
            let (first, state) = batches.split_first().ok_or_else(checkpoint_mismatch)?;
            self.panes.insert(
                time,
                Pane {
                    first: first.clone(),
                    groups: self.within.resume(
                        state,
                        self.within
                            .keys
                            .iter()
                            .map(|&key| &self.plan.root.inputs[0].outputs[key].data_type),
                    )?,
                },
            );
        }
        Ok(())
    }
}

/// `DISTINCT`, which can give each row as it first appears. It holds them all.
pub struct Distinct {
    pub input: Lane,
    pub groups: Groups,
    pub plan: Piecewise,
}

impl StreamOperator for Distinct {
    fn state_bytes(&self) -> usize {
        self.groups.bytes()
    }

    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        let chunk = super::chunk!(self.input.pull(cx)?)
            .through(&self.plan.root.inputs[0], &self.plan.query)?;
        if chunk.rows == 0 {
            return Ok(Pulled::Chunk(chunk));
        }
        let group = group_of(&self.plan);
        let batch = chunk.batch();
        let known = self.groups.count();
        let ids: Vec<u32> =
            self.groups.number(&group.prepare(&batch)?)?.into_iter().map(|id| id as u32).collect();
        if self.groups.bytes() > cx.memory {
            return Err(too_many(cx));
        }
        let mut new = batch.filter(&first_appearances(&ids, known))?;
        new.columns = group.keys.iter().map(|&column| new.columns[column].clone()).collect();
        chunk.became(&new).map(Pulled::Chunk)
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        vec![&mut self.input]
    }

    fn save(&mut self, saving: &mut Saving) -> Result<()> {
        saving.batches(self.groups.state()?);
        Ok(())
    }

    fn restore(&mut self, restoring: &mut Restoring) -> Result<()> {
        self.groups = group_of(&self.plan).resume(&restoring.batches()?, self.plan.root.types())?;
        Ok(())
    }
}
