//! `GROUP BY … TRIGGER COUNTING n`: a group is emitted after every n of its rows, and again when it
//! closes if it has had more. Each result but the first follows a row that retracts the previous
//! one.
//!
//! It works row by row, so that where a chunk ends changes nothing.

use std::collections::BTreeMap;

use arrow::array::{Array, BooleanArray};
use datafusion_common::ScalarValue;
use foldhash::{HashMap, HashSet};
use thence_error::Result;
use thence_exec::{Group, Piecewise};
use thence_functions::order::{has_sort_form, normal};
use thence_functions::{MapDataFusionError, exactly, fit_results};
use thence_kernels::NO_WATERMARK;

use super::aggregate::{Closing, group_of};
use super::resumable::Boxed;
use super::{Lane, Pulled, StreamContext, StreamOperator, resumable};
use crate::chunk::Chunk;
use crate::state::{Restoring, Saving, row, table};

type ScalarRow = Vec<ScalarValue>;

/// A guess at the bytes of an accumulator or a key, with all that goes with it.
const CELL_BYTES: usize = 256;

/// A group that has not closed yet.
struct OpenGroup {
    key: ScalarRow,
    accumulators: Vec<Boxed>,
    /// For each `DISTINCT` aggregate, the values seen so far.
    seen: Vec<HashSet<ScalarRow>>,
    /// The number of rows added since the group was last emitted.
    unsent: u64,
    /// The result last emitted, which the next one retracts.
    given: Option<ScalarRow>,
}

#[derive(Default)]
struct CountingPane {
    /// The index in `groups` of each normalized key.
    group_indices: HashMap<ScalarRow, usize>,
    groups: Vec<OpenGroup>,
}

pub struct Counting {
    input: Lane,
    plan: Piecewise,
    closing: Closing,
    every: u64,
    panes: BTreeMap<i64, CountingPane>,
    has_ended: bool,
}

/// Result rows, and whether each is a retraction.
#[derive(Default)]
struct Changelog(Vec<ScalarRow>, Vec<bool>);

impl Changelog {
    fn give(&mut self, group: &mut OpenGroup) -> Result<()> {
        let values =
            group.accumulators.iter_mut().map(|accumulator| accumulator.evaluate().map_df_err());
        let row: ScalarRow =
            group.key.iter().cloned().map(Ok).chain(values).collect::<Result<_>>()?;
        for (row, retracts) in group
            .given
            .replace(row.clone())
            .map(|old| (old, true))
            .into_iter()
            .chain([(row, false)])
        {
            self.0.push(row);
            self.1.push(retracts);
        }
        group.unsent = 0;
        Ok(())
    }

    fn close(
        &mut self,
        panes: &mut BTreeMap<i64, CountingPane>,
        is_due: impl Fn(i64) -> bool,
    ) -> Result<()> {
        while let Some(pane) = panes.first_entry().filter(|pane| is_due(*pane.key())) {
            pane.remove()
                .groups
                .iter_mut()
                .filter(|group| group.unsent > 0)
                .try_for_each(|group| self.give(group))?;
        }
        Ok(())
    }
}

fn open(plan: &Piecewise, key: ScalarRow) -> Result<OpenGroup> {
    let aggregates = &group_of(plan).aggregates;
    let accumulators =
        aggregates.iter().map(|aggregate| aggregate.accumulator()).collect::<Result<_>>()?;
    Ok(OpenGroup {
        key,
        accumulators,
        seen: vec![HashSet::default(); aggregates.len()],
        unsent: 0,
        given: None,
    })
}

/// Normalizes a key, so that keys that are equal in SQL are equal as Rust values.
fn identity(key: &[ScalarValue]) -> Result<ScalarRow> {
    let same = |value: &ScalarValue| match has_sort_form(&value.data_type()) {
        true => ScalarValue::try_from_array(&normal(&value.to_array()?), 0),
        false => Ok(value.clone()),
    };
    key.iter().map(|value| same(value).map_df_err()).collect()
}

impl Counting {
    pub fn lane(input: Lane, plan: Piecewise, closing: Closing, every: u64) -> Lane {
        Box::new(Self { input, plan, closing, every, panes: BTreeMap::new(), has_ended: false })
    }

    fn add(&mut self, chunk: &Chunk, results: &mut Changelog) -> Result<()> {
        let group = group_of(&self.plan);
        let batch = chunk.batch();
        let keys = batch.arrays(group.keys.iter().copied())?;
        let values = group
            .aggregates
            .iter()
            .map(|aggregate| aggregate.values(&batch))
            .collect::<Result<Vec<_>>>()?;
        let marks = self.closing.time.map(|_| chunk.marks());
        for row_index in 0..chunk.rows {
            if let Some(marks) = marks.filter(|_| self.closing.on_watermark) {
                results.close(&mut self.panes, |time| time < marks.before[row_index])?;
            }
            let time = marks
                .filter(|marks| marks.times.is_valid(row_index))
                .map_or(i64::MAX, |marks| marks.times.value(row_index));
            let CountingPane { group_indices, groups } = self.panes.entry(time).or_default();
            let key = row(&keys, row_index)?;
            let group_index = *group_indices.entry(identity(&key)?).or_insert(groups.len());
            if group_index == groups.len() {
                groups.push(open(&self.plan, key)?);
            }
            let open_group = &mut groups[group_index];
            for (index, (aggregate, (arguments, keep))) in
                group.aggregates.iter().zip(&values).enumerate()
            {
                let width = aggregate.function.expressions().len();
                let counts = keep
                    .as_ref()
                    .is_none_or(|keep| keep.is_valid(row_index) && keep.value(row_index))
                    && (!aggregate.is_distinct
                        || open_group.seen[index]
                            .insert(identity(&row(&arguments[..width], row_index)?)?));
                if counts {
                    let row_arguments: Vec<_> =
                        arguments.iter().map(|array| array.slice(row_index, 1)).collect();
                    open_group.accumulators[index].update_batch(&row_arguments).map_df_err()?;
                }
            }
            open_group.unsent += 1;
            if open_group.unsent == self.every {
                results.give(open_group)?;
            }
        }
        Ok(())
    }

    fn chunk(&self, Changelog(rows, retracts): Changelog) -> Result<Pulled> {
        let group = group_of(&self.plan);
        let batch = table(&rows)?;
        let typed = batch.columns().iter().zip(self.plan.root.types()).enumerate().map(
            |(index, (array, to))| match index.checked_sub(group.keys.len()) {
                Some(aggregate_index) => {
                    fit_results(array, to, &group.aggregates[aggregate_index].text)
                }
                None => exactly(array, to),
            },
        );
        let chunk = Chunk::new(typed.collect::<Result<_>>()?, rows.len());
        Ok(Pulled::Chunk(Chunk {
            retracts: Some(BooleanArray::from(retracts)),
            frontier: NO_WATERMARK,
            ..chunk
        }))
    }
}

impl StreamOperator for Counting {
    fn state_bytes(&self) -> usize {
        let groups: usize = self.panes.values().map(|pane| pane.groups.len()).sum();
        groups * self.plan.root.outputs.len() * CELL_BYTES
    }

    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        let mut results = Changelog::default();
        match self.input.pull(cx)? {
            Pulled::Chunk(chunk) => {
                let chunk = chunk.through(&self.plan.root.inputs[0], &self.plan.query)?;
                if chunk.rows > 0 {
                    self.add(&chunk, &mut results)?;
                }
                results.close(&mut self.panes, |time| {
                    self.closing.on_watermark && time < chunk.frontier
                })?;
                if self.state_bytes() > cx.memory {
                    return Err(
                        cx.out_of_memory("the open groups", "close them with TRIGGER ON WATERMARK")
                    );
                }
            }
            Pulled::End if !std::mem::replace(&mut self.has_ended, true) => {
                if self.panes.is_empty() && group_of(&self.plan).keys.is_empty() {
                    results.give(&mut open(&self.plan, Vec::new())?)?;
                }
                results.close(&mut self.panes, |_| true)?;
            }
            other => return Ok(other),
        }
        self.chunk(results)
    }

    fn inputs(&mut self) -> Vec<&mut Lane> {
        vec![&mut self.input]
    }

    fn save(&mut self, saving: &mut Saving) -> Result<()> {
        saving.numbers([self.has_ended.into()]);
        saving.numbers(
            self.panes.iter().flat_map(|(&time, pane)| pane.groups.iter().map(move |_| time)),
        );
        let mut groups: Vec<&mut OpenGroup> =
            self.panes.values_mut().flat_map(|pane| &mut pane.groups).collect();
        saving.values(groups.iter().map(|group| &group.key))?;
        saving.numbers(groups.iter().map(|group| group.unsent as i64));
        saving.numbers(groups.iter().map(|group| group.given.is_some().into()));
        saving.values(groups.iter().flat_map(|group| &group.given))?;
        for (index, aggregate) in group_of(&self.plan).aggregates.iter().enumerate() {
            let state = |group: &mut &mut OpenGroup| {
                resumable::state(&mut group.accumulators[index], |state| {
                    resumable::of_group(aggregate, state)
                })
            };
            saving.values(&groups.iter_mut().map(state).collect::<Result<Vec<_>>>()?)?;
            saving.numbers(groups.iter().map(|group| group.seen[index].len() as i64));
            saving.values(groups.iter().flat_map(|group| &group.seen[index]))?;
        }
        Ok(())
    }

    fn restore(&mut self, restoring: &mut Restoring) -> Result<()> {
        self.has_ended = restoring.numbers::<1>()? != [0];
        let times = restoring.list()?;
        let Group { keys, aggregates, .. } = group_of(&self.plan);
        let results: Vec<_> =
            aggregates.iter().map(|aggregate| aggregate.function.field()).collect();
        let types = || {
            self.plan
                .root
                .types()
                .take(keys.len())
                .chain(results.iter().map(|field| field.data_type()))
        };
        let mut groups = restoring
            .values_in(types())?
            .into_iter()
            .map(|key| open(&self.plan, key))
            .collect::<Result<Vec<_>>>()?;
        let unsent = restoring.list()?;
        let were_given = restoring.list()?;
        let mut given = restoring.values_in(types())?.into_iter();
        for (group, (unsent, was_given)) in
            groups.iter_mut().zip(unsent.into_iter().zip(were_given))
        {
            group.unsent = unsent as u64;
            group.given = given.by_ref().take(was_given as usize).next();
        }
        for (index, aggregate) in group_of(&self.plan).aggregates.iter().enumerate() {
            let arguments = aggregate.arguments.iter().map(|(_, data_type)| data_type);
            let states = restoring.values()?;
            let counts = restoring.list()?;
            let mut seen = restoring.values_in(arguments)?.into_iter();
            for (group, (state, count)) in groups.iter_mut().zip(states.iter().zip(counts)) {
                group.accumulators[index] = resumable::of_group(aggregate, state)?;
                group.seen[index] = seen.by_ref().take(count as usize).collect();
            }
        }
        for (time, group) in times.into_iter().zip(groups) {
            let pane = self.panes.entry(time).or_default();
            pane.group_indices.insert(identity(&group.key)?, pane.groups.len());
            pane.groups.push(group);
        }
        Ok(())
    }
}
