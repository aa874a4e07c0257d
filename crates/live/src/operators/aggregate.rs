//! `GROUP BY`, emitting each group once. Rows may arrive in any order, and are aggregated in that
//! order.
//!
//! The groups of one window are a *pane*, which is closed and dropped when the frontier passes its
//! time. If no watermark closes them, all groups are in one pane until the input ends.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take;
use thence_error::Result;
use thence_exec::{Batch, Group, GroupedBatch, Groups, Piecewise, record};
use thence_kernels::NO_WATERMARK;

use super::gather::by_time;
use super::spilled_groups::SpilledGroups;
use super::{Lane, Pulled, StreamContext, StreamOperator};
use crate::chunk::{Chunk, joined};
use crate::spill::StateFiles;
use crate::state::{Restoring, Saving, checkpoint_mismatch};

/// With more windows than this in one chunk, those that it closes are grouped all at once.
const MANY_PANES: usize = 32;
/// Fewer rows than this are grouped sooner than a worker would wake.
const MANY_ROWS: usize = 1 << 14;
/// A guess at the bytes that a row adds if it begins a group.
const GROUP_BYTES: usize = 256;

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
    within: Arc<Group>,
    panes: BTreeMap<i64, Pane>,
    spilled: SpilledGroups,
    /// The frontier of the input. Panes before it are due, and stay only until they are emitted.
    frontier: i64,
    has_ended: bool,
}

pub fn group_of(plan: &Piecewise) -> &Group {
    plan.root.operator().expect("the plan is one GROUP BY")
}

impl StreamAggregate {
    pub fn lane(
        input: Lane,
        plan: Piecewise,
        mut closing: Closing,
        files: &Rc<StateFiles>,
    ) -> Lane {
        closing.fixed.retain(|_| closing.on_watermark);
        let whole = group_of(&plan);
        let keys = whole
            .keys
            .iter()
            .enumerate()
            .filter(|(key_index, _)| !closing.fixed.contains(key_index));
        let within =
            Group::new(keys.map(|(_, &column)| column).collect(), whole.aggregates.clone());
        Box::new(Self {
            input,
            plan,
            closing,
            spilled: SpilledGroups::new(&within, files),
            within: Arc::new(within),
            panes: BTreeMap::new(),
            frontier: NO_WATERMARK,
            has_ended: false,
        })
    }

    /// Adds each batch of rows to the pane of its time. If they are many, workers find their groups.
    fn add(&mut self, batches: Vec<(i64, Batch<'_>)>, cx: &StreamContext) -> Result<()> {
        let step = (cx.spill_bytes / GROUP_BYTES).max(1);
        let is_large = batches.iter().map(|(_, rows)| rows.rows).sum::<usize>() >= MANY_ROWS;
        let mut pieces = batches.iter().flat_map(|(time, rows)| {
            let piece = move |first: usize| {
                Ok((*time, first > 0, rows.slice(first..rows.rows.min(first + step))?))
            };
            (0..rows.rows).step_by(step).map(piece)
        });
        let within = self.within.clone();
        let prepare = |(time, is_later, rows)| {
            let grouped = within.prepare(&rows)?;
            Ok((time, is_later, rows, grouped))
        };
        let pool = self.plan.query.pool.clone();
        let mut add = |(time, is_later, rows, grouped)| {
            if is_later && self.state_bytes() > cx.spill_bytes {
                self.spill()?;
            }
            self.add_grouped(time, rows, grouped, cx)
        };
        if is_large {
            pool.for_each(pieces, prepare, add)
        } else {
            pieces.try_for_each(|piece| add(prepare(piece?)?))
        }
    }

    fn add_grouped(
        &mut self,
        time: i64,
        rows: Batch<'_>,
        grouped: GroupedBatch,
        cx: &StreamContext,
    ) -> Result<()> {
        if !self.panes.contains_key(&time) {
            let first =
                rows.take(&vec![0].into())?.arrays(group_of(&self.plan).keys.iter().copied())?;
            self.panes.insert(
                time,
                Pane { first: record(first, 1)?, groups: self.within.start_resumable()? },
            );
        }
        let groups = &mut self.panes.get_mut(&time).expect("it was added above").groups;
        self.spilled.recall(&self.within, time, groups, &grouped)?;
        if !groups.add(grouped, cx.memory)? {
            return Err(cx.out_of_memory("the values of a few groups", "group by a shorter window"));
        }
        Ok(())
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
        let is_crowded = rows.len() > MANY_PANES && self.spilled.is_empty();
        let mut passing = Vec::new();
        let mut staying = Vec::new();
        for (time, pane_rows) in rows {
            let first = pane_rows[0] as usize;
            let last = pane_rows[pane_rows.len() - 1] as usize;
            if is_crowded && time < chunk.frontier && !self.panes.contains_key(&time) {
                passing.push((time, pane_rows));
            } else if last - first + 1 == pane_rows.len() {
                staying.push((time, batch.slice(first..last + 1)?));
            } else {
                staying.push((time, batch.clone().take(&pane_rows.into())?));
            }
        }
        self.add(staying, cx)?;
        // Spilled panes come out a page at a time, and later ones must wait for them.
        if !self.spilled.is_empty() {
            for (time, rows) in std::mem::take(&mut passing) {
                self.add(vec![(time, batch.clone().take(&rows.into())?)], cx)?;
            }
        }
        if passing.is_empty() {
            return Ok(None);
        }
        let passing: Vec<u32> = passing.into_iter().flat_map(|(_, rows)| rows).collect();
        let whole = group_of(&self.plan);
        let mut groups = whole.start_resumable()?;
        groups.add(whole.prepare(&batch.take(&passing.into())?)?, usize::MAX)?;
        groups.finish()
    }

    /// Returns the results of some `groups` of the pane whose first row has the keys `first`.
    fn results(&self, first: &RecordBatch, groups: Groups) -> Result<RecordBatch> {
        let result = groups.finish()?.expect("a pane has a row");
        let mut columns = result.columns().to_vec();
        let firsts = UInt32Array::from(vec![0; result.num_rows()]);
        for &key_index in &self.closing.fixed {
            columns.insert(key_index, take(first.column(key_index), &firsts, None)?);
        }
        record(columns, result.num_rows())
    }

    fn first_due(&self) -> Option<i64> {
        self.panes.keys().next().copied().filter(|&time| self.has_ended || time < self.frontier)
    }

    /// Emits `results` and the panes that are due, or one page of those if they have been spilled.
    fn give(&mut self, mut results: Vec<RecordBatch>) -> Result<Pulled> {
        // The one pane of a query with a time among its keys is sorted whole.
        let is_paged = self.closing.on_watermark || self.closing.time.is_none();
        while let Some(time) = self.first_due() {
            let mut pane = self.panes.remove(&time).expect("it is the first");
            if !self.spilled.has(time) {
                results.push(self.results(&pane.first, pane.groups)?);
                continue;
            }
            self.spilled.spill(&self.within, [(time, &mut pane.groups)].into_iter())?;
            let page = self.spilled.next_page(&self.within, time)?;
            results.push(self.results(&pane.first, page)?);
            if self.spilled.has(time) {
                self.panes.insert(time, pane);
            }
            if is_paged {
                break;
            }
        }
        let frontier = match self.first_due() {
            _ if !self.closing.on_watermark => NO_WATERMARK,
            Some(time) => time,
            None if self.has_ended => NO_WATERMARK,
            None => self.frontier,
        };
        Ok(Pulled::Chunk(match self.closing.time {
            _ if results.is_empty() => Chunk::empty(frontier),
            Some(column) => by_time(joined(&results)?, column, frontier)?,
            None => Chunk::of(&joined(&results)?),
        }))
    }
}

impl StreamOperator for StreamAggregate {
    fn state_bytes(&self) -> usize {
        self.panes.values().map(|pane| pane.groups.measured_bytes()).sum()
    }

    fn spill(&mut self) -> Result<()> {
        let panes = self.panes.iter_mut().map(|(&time, pane)| (time, &mut pane.groups));
        self.spilled.spill(&self.within, panes)
    }

    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        if self.first_due().is_some() {
            return self.give(Vec::new());
        }
        let chunk = match self.input.pull(cx)? {
            Pulled::Chunk(chunk) => chunk.through(&self.plan.root.inputs[0], &self.plan.query)?,
            Pulled::End if !std::mem::replace(&mut self.has_ended, true) => {
                let whole = group_of(&self.plan);
                let of_nothing =
                    (self.panes.is_empty() && whole.keys.is_empty()).then(|| whole.of_nothing());
                return self.give(of_nothing.into_iter().collect::<Result<_>>()?);
            }
            other => return Ok(other),
        };
        if !self.closing.on_watermark {
            if chunk.rows > 0 {
                self.add(vec![(0, Batch::new(chunk.columns, chunk.rows))], cx)?;
            }
            return Ok(Pulled::Chunk(Chunk::empty(NO_WATERMARK)));
        }
        let passing = if chunk.rows == 0 { None } else { self.partition_rows(&chunk, cx)? };
        self.frontier = chunk.frontier;
        self.give(passing.into_iter().collect())
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        vec![&mut self.input]
    }

    fn save(&mut self, saving: &mut Saving) -> Result<()> {
        if !self.spilled.is_empty() || self.first_due().is_some() {
            self.spilled.save(saving);
            saving.numbers([self.frontier]);
        }
        saving.numbers([self.has_ended.into()]);
        saving.numbers(self.panes.keys().copied());
        for Pane { first, groups } in self.panes.values_mut() {
            saving.batches([first.clone()].into_iter().chain(groups.state()?));
        }
        Ok(())
    }

    fn restore(&mut self, restoring: &mut Restoring) -> Result<()> {
        if restoring.has_texts_next() {
            self.spilled.restore(restoring)?;
            [self.frontier] = restoring.numbers()?;
        }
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
