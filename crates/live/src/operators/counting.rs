//! `GROUP BY … TRIGGER COUNTING n`: a group is given after every n of its rows, and again when it
//! closes if it has had more. Each result but the first follows a row that withdraws the last.
//!
//! It works row by row, so that where a chunk ends changes nothing.

use std::collections::BTreeMap;

use arrow::array::{Array, BooleanArray};
use datafusion_common::ScalarValue;
use foldhash::{HashMap, HashSet};
use thence_files::Result;
use thence_kernels::NO_WATERMARK;
use thence_sql::MapDataFusionError;
use thence_sql::order::{has_sort_form, normal};
use thence_sql::run::{Group, Piecewise, exactly, fitted};

use super::aggregate::{Closing, group_of};
use super::resumable::{self, Boxed};
use super::{Lane, Operator, Pulled, StreamContext};
use crate::chunk::Chunk;
use crate::state::{Restoring, Saving, row, table};

type Row = Vec<ScalarValue>;

/// A guess at the bytes of an accumulator or a key, with all that goes with it.
const CELL_BYTES: usize = 256;

struct Open {
    key: Row,
    accumulators: Vec<Boxed>,
    /// For each aggregate of `DISTINCT` values, those so far.
    seen: Vec<HashSet<Row>>,
    /// Rows since it was last given.
    unsent: u64,
    given: Option<Row>,
}

#[derive(Default)]
struct Pane {
    places: HashMap<Row, usize>,
    groups: Vec<Open>,
}

pub struct Counting {
    input: Lane,
    plan: Piecewise,
    closing: Closing,
    every: u64,
    panes: BTreeMap<i64, Pane>,
    has_ended: bool,
}

/// Results, each with whether it withdraws one.
#[derive(Default)]
struct Results(Vec<Row>, Vec<bool>);

impl Results {
    fn give(&mut self, group: &mut Open) -> Result<()> {
        let values = group.accumulators.iter_mut().map(|own| own.evaluate().map_df_err());
        let row: Row = group.key.iter().cloned().map(Ok).chain(values).collect::<Result<_>>()?;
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
        panes: &mut BTreeMap<i64, Pane>,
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

fn open(plan: &Piecewise, key: Row) -> Result<Open> {
    let aggregates = &group_of(plan).aggregates;
    let accumulators = aggregates.iter().map(|own| own.accumulator()).collect::<Result<_>>()?;
    Ok(Open {
        key,
        accumulators,
        seen: vec![HashSet::default(); aggregates.len()],
        unsent: 0,
        given: None,
    })
}

/// Keys that are equal as SQL has it.
fn identity(key: &[ScalarValue]) -> Result<Row> {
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

    fn add(&mut self, chunk: &Chunk, results: &mut Results) -> Result<()> {
        let group = group_of(&self.plan);
        let batch = chunk.batch();
        let keys = batch.arrays(group.keys.iter().copied())?;
        let values =
            group.aggregates.iter().map(|own| own.values(&batch)).collect::<Result<Vec<_>>>()?;
        let marks = self.closing.time.map(|_| chunk.marks());
        for place in 0..chunk.rows {
            if let Some(marks) = marks.filter(|_| self.closing.on_watermark) {
                results.close(&mut self.panes, |time| time < marks.before[place])?;
            }
            let time = marks
                .filter(|marks| marks.times.is_valid(place))
                .map_or(i64::MAX, |marks| marks.times.value(place));
            let Pane { places, groups } = self.panes.entry(time).or_default();
            let key = row(&keys, place)?;
            let found = *places.entry(identity(&key)?).or_insert(groups.len());
            if found == groups.len() {
                groups.push(open(&self.plan, key)?);
            }
            let own = &mut groups[found];
            for (index, (aggregate, (arguments, keep))) in
                group.aggregates.iter().zip(&values).enumerate()
            {
                let width = aggregate.function.expressions().len();
                let counts = keep
                    .as_ref()
                    .is_none_or(|keep| keep.is_valid(place) && keep.value(place))
                    && (!aggregate.is_distinct
                        || own.seen[index].insert(identity(&row(&arguments[..width], place)?)?));
                if counts {
                    let one: Vec<_> = arguments.iter().map(|array| array.slice(place, 1)).collect();
                    own.accumulators[index].update_batch(&one).map_df_err()?;
                }
            }
            own.unsent += 1;
            if own.unsent == self.every {
                results.give(own)?;
            }
        }
        Ok(())
    }

    fn chunk(&self, Results(rows, retracts): Results) -> Result<Pulled> {
        let group = group_of(&self.plan);
        let found = table(&rows)?;
        let typed = found.columns().iter().zip(self.plan.root.types()).enumerate().map(
            |(place, (array, to))| match place.checked_sub(group.keys.len()) {
                Some(own) => fitted(array, to, &group.aggregates[own].text),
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

impl Operator for Counting {
    fn pull(&mut self, cx: &mut StreamContext) -> Result<Pulled> {
        let mut results = Results::default();
        match self.input.pull(cx)? {
            Pulled::Chunk(chunk) => {
                let chunk = chunk.through(&self.plan.root.inputs[0], &self.plan.job)?;
                if chunk.rows > 0 {
                    self.add(&chunk, &mut results)?;
                }
                results.close(&mut self.panes, |time| {
                    self.closing.on_watermark && time < chunk.frontier
                })?;
                let groups: usize = self.panes.values().map(|pane| pane.groups.len()).sum();
                if groups * self.plan.root.outputs.len() * CELL_BYTES > cx.memory {
                    return Err(
                        cx.too_much("the open groups", "close them with TRIGGER ON WATERMARK")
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
        let mut groups: Vec<&mut Open> =
            self.panes.values_mut().flat_map(|pane| &mut pane.groups).collect();
        saving.values(groups.iter().map(|own| &own.key))?;
        saving.numbers(groups.iter().map(|own| own.unsent as i64));
        saving.numbers(groups.iter().map(|own| own.given.is_some().into()));
        saving.values(groups.iter().flat_map(|own| &own.given))?;
        for (index, aggregate) in group_of(&self.plan).aggregates.iter().enumerate() {
            let state = |own: &mut &mut Open| {
                resumable::state(&mut own.accumulators[index], &aggregate.function)
            };
            saving.values(&groups.iter_mut().map(state).collect::<Result<Vec<_>>>()?)?;
            saving.numbers(groups.iter().map(|own| own.seen[index].len() as i64));
            saving.values(groups.iter().flat_map(|own| &own.seen[index]))?;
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
                group.accumulators[index] = resumable::resumed(&aggregate.function, state)?;
                group.seen[index] = seen.by_ref().take(count as usize).collect();
            }
        }
        for (time, group) in times.into_iter().zip(groups) {
            let pane = self.panes.entry(time).or_default();
            pane.places.insert(identity(&group.key)?, pane.groups.len());
            pane.groups.push(group);
        }
        Ok(())
    }
}
