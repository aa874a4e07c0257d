//! An as-of join of a few left rows to a table reads only the stretches (ranges of rows) that can
//! have their matches.
//!
//! The left rows are read first. Their keys prune by bounds, partitions and indexes. Then the table
//! is searched from its latest event back, keeping for each left row the best event that it can
//! surely use. A stretch that is all known too late, or all worse than that, is left out. The join
//! itself is unchanged, so all that this must get right is to leave out no winner.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use arrow::array::{Array, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::DataType;
use thence_error::{Result, lock};
use thence_functions::types::{is_calendar, is_zoned, tick};
use thence_functions::{exactly, ticks};
use thence_index::{Bounds, Cells, Set, Test, Value};
use thence_join::Terms;
use thence_kernels::{Direction, KeyTable, NO_KEY, Span, Unit as Tick};
use thence_runtime::{ready, then};
use thence_store::Segment;

use super::{Goal, ScanUnit, TableReader};
use crate::context::{BatchSize, ScanContext};
use crate::keys::KeyColumns;
use crate::node::{Batches, Operator};
use crate::{Batch, BatchColumn, Node, QueryContext};

/// With more left rows than this, most of a table is needed anyway.
const FEW_ROWS: usize = 1_024;

/// The operator above the join's left input. It replays the previewed rows if they were the whole
/// input, and otherwise scans the input.
#[derive(Clone, Default)]
pub struct HeldRows(Arc<Mutex<Option<Vec<RecordBatch>>>>);

impl Operator for HeldRows {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        lock(&self.0).clone().map_or_else(
            || node.inputs[0].scan(cx),
            |batches| Ok(ready(batches.into_iter().map(|batch| Ok(batch.into())))),
        )
    }
}

/// The part of a table that an as-of join needs, for its [`TableReader`] to prune by.
pub struct Narrowed {
    /// A test on the join's keys. It only prunes, so it need not be computed on the rows.
    pub test: Test,
    /// The rows that are needed of each segment, by its first ordinal. `None` is all.
    stretches: Option<BTreeMap<u64, Vec<Range<usize>>>>,
}

impl Narrowed {
    pub fn needs(&self, segment: &Segment, rows: &Range<usize>) -> bool {
        let overlaps =
            |stretch: &Range<usize>| stretch.start < rows.end && rows.start < stretch.end;
        self.stretches.as_ref().is_none_or(|by_segment| {
            by_segment
                .get(&segment.ordinals().start)
                .is_some_and(|stretches| stretches.iter().any(overlaps))
        })
    }
}

/// The operator above an as-of join, which previews the left rows and narrows the table's scan.
pub struct Narrowing {
    pub held: HeldRows,
    pub reading: Arc<TableReader>,
    pub keys: KeyColumns,
    /// The table's column for each key, if the key is a plain column.
    pub columns: Vec<Option<usize>>,
    pub times: Option<SearchColumns>,
    pub terms: Terms,
    /// Whether the best row may be turned down or withdrawn.
    pub falls_back: bool,
}

/// The time columns by which a table is searched.
#[derive(Clone, Copy)]
pub struct SearchColumns {
    /// The left time's column.
    pub at: usize,
    /// The table's column for the known time.
    pub known: usize,
    /// The table's column for what ranks first.
    pub rank: usize,
}

/// A left row. Times are nanoseconds, or plain numbers.
struct Probe {
    key: u32,
    values: Vec<Value>,
    at: i128,
    best: Value,
}

/// The search for the stretches of a table that the left rows may match.
struct StretchSearch<'n> {
    narrowing: &'n Narrowing,
    /// By key, and then by time.
    probes: Vec<Probe>,
    ids: KeyTable,
    types: Vec<DataType>,
    known: usize,
    rank: usize,
    tick: i128,
    /// A row is never usable sooner than `slack[0]` before its known time, and is always usable by
    /// `slack[1]` after it.
    slack: [i128; 2],
    /// No match is known longer ago than this.
    reach: Option<i128>,
}

/// An upper bound on the length of a span.
fn longest(span: Span) -> i128 {
    match span {
        Span::Calendar { months, nanos } => {
            i128::from(months) * 31 * i128::from(Tick::Day.nanos()) + nanos
        }
        Span::Number(number) => number.to_f64().min(1e30) as i128 * 2 + 1,
        // A calendar may have a gap of any length.
        Span::BusinessDays(..) => 1 << 100,
    }
}

impl StretchSearch<'_> {
    /// The least and the greatest that a column can have in some rows.
    fn edges(
        &self,
        segment: &Segment,
        rows: Option<&Range<usize>>,
        column: usize,
    ) -> (Value, Value) {
        let snapshot = &self.narrowing.reading.snapshot;
        let closer = rows.and_then(|range| {
            snapshot.table.bounds(segment, &snapshot.layout().fields[column].key, range).ok()?
        });
        closer
            .or_else(|| snapshot.layout().bounds(segment, column).cloned())
            .map_or((Value::LEAST, Value::End), |Bounds(least, greatest, _)| (least, greatest))
    }

    fn is_needed(&self, segment: &Segment, rows: Option<&Range<usize>>) -> bool {
        let (first, last) = self.edges(segment, rows, self.known);
        let (_, best) = self.edges(segment, rows, self.rank);
        let time = |bound: &Value| {
            bound.whole().map_or(i128::MAX, |whole| whole.saturating_mul(self.tick))
        };
        let keys: Vec<_> = self
            .narrowing
            .columns
            .iter()
            .map(|column| column.map(|column| self.edges(segment, rows, column)))
            .collect();
        self.probes.iter().any(|Probe { values, at, best: probe_best, .. }| {
            let has_key = values.iter().zip(&keys).all(|(value, edges)| {
                *value == Value::Null
                    || edges.as_ref().is_none_or(|bounds| (&bounds.0..=&bounds.1).contains(&value))
            });
            let is_recent =
                self.reach.is_none_or(|reach| time(&last) >= at - reach - self.slack[0]);
            has_key && is_recent && time(&first) <= at + self.slack[0] && best >= *probe_best
        })
    }

    /// Reads a unit, and raises each left row's `best` to the best rank there that it can surely
    /// use.
    fn learn(&mut self, unit: ScanUnit, query: &QueryContext) -> Result<()> {
        let Narrowing { reading, keys, columns, .. } = self.narrowing;
        let width = self.types.len();
        let columns: Vec<usize> =
            columns.iter().flatten().copied().chain([self.known, self.rank]).collect();
        let mut batch = reading.read(unit, &columns, query)?;
        batch.columns = columns.iter().map(|&column| batch.columns[column].clone()).collect();
        for (column, to) in batch.columns.iter_mut().zip(&self.types).filter(|(column, to)| {
            !matches!(column, BatchColumn::Matched(..)) || !to.is_string() || width > 1
        }) {
            *column = BatchColumn::Array(exactly(&column.array()?, to)?);
        }
        let key_ids = self
            .ids
            .find(&KeyColumns { columns: (0..width).collect(), ..keys.clone() }.read(&batch)?);
        let known = ticks(&batch.array(width)?)?;
        let ranks = Cells::of(&batch.array(width + 1)?)?;
        for (row, key) in key_ids
            .into_iter()
            .enumerate()
            .filter(|(row, key)| *key != NO_KEY && known.is_valid(*row))
        {
            let usable = i128::from(known.value(row)) * self.tick + self.slack[1];
            let index = self.probes.partition_point(|probe| (probe.key, probe.at) <= (key, usable));
            let rank = ranks.get(row);
            if let Some(probe) = self
                .probes
                .get_mut(index)
                .filter(|probe| probe.key == key && rank != Value::Null && rank > probe.best)
            {
                probe.best = rank;
            }
        }
        for index in 1..self.probes.len() {
            if self.probes[index - 1].key == self.probes[index].key {
                self.probes[index].best =
                    self.probes[index].best.clone().max(self.probes[index - 1].best.clone());
            }
        }
        Ok(())
    }

    fn stretches(&mut self, query: &QueryContext) -> Result<BTreeMap<u64, Vec<Range<usize>>>> {
        let Narrowing { reading, columns, falls_back, .. } = self.narrowing;
        let can_learn = !falls_back
            && columns.iter().all(Option::is_some)
            && !reading.snapshot.layout().fields[self.rank].data_type.is_floating();
        // Looking reads some rows twice, so it stops before that costs much.
        let mut looks = if can_learn { 2 * self.probes.len() + 16 } else { 0 };
        let mut needed = BTreeMap::<u64, Vec<_>>::new();
        let mut rows = (reading.size(&[]).rows as usize / 4).max(1 << 20);
        let mut segments: Vec<_> = reading.segments.iter().collect();
        segments.sort_by_cached_key(|segment| {
            std::cmp::Reverse(self.edges(segment, None, self.rank).1)
        });
        for segment in segments {
            let Some(probed) =
                self.is_needed(segment, None).then(|| reading.bounded(segment)).flatten()
            else {
                continue;
            };
            let mut units = reading.units(
                segment,
                reading.indexed(segment, probed, Goal::Rows),
                reading.unit_rows(query, columns.len() + 2),
            )?;
            units.sort_by_cached_key(|unit| {
                std::cmp::Reverse(self.edges(segment, Some(&unit.selection.range), self.rank).1)
            });
            for unit in units {
                if self.is_needed(segment, Some(&unit.selection.range)) {
                    needed
                        .entry(segment.ordinals().start)
                        .or_default()
                        .push(unit.selection.range.clone());
                    if looks > 0 && rows > 0 {
                        looks -= 1;
                        rows = rows.saturating_sub(unit.selection.count());
                        self.learn(unit, query)?;
                    }
                }
            }
        }
        Ok(needed)
    }
}

impl Narrowing {
    /// All the left rows, if they are few.
    fn few<'a>(left: &'a Node, cx: ScanContext<'_, 'a>) -> Result<Option<Vec<RecordBatch>>> {
        let mut batches = Vec::new();
        let mut rows = 0;
        let small = |batch: Batch<'a>| (batch.rows <= FEW_ROWS).then(|| batch.record()).transpose();
        for batch in cx.workers.run(then(left.scan(cx.with_batches(BatchSize::Small))?, small)) {
            let Some(batch) = batch?.filter(|batch| rows + batch.num_rows() <= FEW_ROWS) else {
                return Ok(None);
            };
            rows += batch.num_rows();
            batches.extend((batch.num_rows() > 0).then_some(batch));
        }
        Ok(Some(batches))
    }

    fn narrow(&self, left: &RecordBatch, query: &QueryContext) -> Result<()> {
        let reading = &self.reading;
        let rows = 0..left.num_rows();
        let values = |(&left_column, column): (&usize, &Option<usize>)| match column {
            Some(_) => Cells::of(left.column(left_column))
                .map(|cells| rows.clone().map(|row| cells.get(row)).collect()),
            None => Ok(vec![Value::Null; rows.len()]),
        };
        let values = self
            .keys
            .columns
            .iter()
            .zip(&self.columns)
            .map(values)
            .collect::<Result<Vec<Vec<Value>>>>()?;
        let sets = self.columns.iter().zip(&values).filter_map(|(column, key_values)| {
            Some(Test::In((*column)?, Set::of_points(key_values.iter().cloned())))
        });
        let test = Test::combine(true, sets);
        *lock(&reading.narrowed) = Some(Arc::new(Narrowed { test: test.clone(), stretches: None }));

        let Some(SearchColumns { at, known, rank }) =
            self.times.filter(|_| self.terms.direction == Direction::Backward)
        else {
            return Ok(());
        };
        let types =
            [left.column(at).data_type(), &reading.snapshot.layout().fields[known].data_type];
        let is_whole =
            |data_type: &&DataType| data_type.is_integer() && **data_type != DataType::UInt64;
        let [at_tick, known_tick] = match types.into_iter().all(is_calendar) {
            true => types.map(|data_type| i128::from(tick(data_type))),
            false if types.iter().all(is_whole) => [1, 1],
            false => return Ok(()),
        };
        let wait = self.terms.wait;
        let days = |applies: bool| i128::from(applies) * 2 * i128::from(Tick::Day.nanos());
        let zones = days(wait.zones.is_some() || is_zoned(types[0]) != is_zoned(types[1]));
        let mut ids = KeyTable::default();
        let times = ticks(left.column(at))?;
        let keys = ids.intern(&self.keys.read(&left.clone().into())?);
        let probe = |row: usize| Probe {
            key: keys[row],
            values: values.iter().map(|key_values| key_values[row].clone()).collect(),
            at: i128::from(times.value(row)) * at_tick,
            best: Value::LEAST,
        };
        let mut probes: Vec<Probe> =
            rows.filter(|&row| keys[row] != NO_KEY && times.is_valid(row)).map(probe).collect();
        probes.sort_by_key(|probe| (probe.key, probe.at));
        let mut search = StretchSearch {
            narrowing: self,
            probes,
            ids,
            types: self
                .keys
                .columns
                .iter()
                .map(|&column| left.column(column).data_type().clone())
                .collect(),
            known,
            rank,
            tick: known_tick,
            slack: [zones, zones + days(wait.next_day) + wait.delay.map_or(0, longest)],
            // With an event, a row that is too old still hides a newer one of an earlier event.
            reach: self
                .terms
                .within
                .filter(|_| rank == known && !self.falls_back)
                .map(|within| longest(within) + days(is_calendar(types[1]))),
        };
        let stretches = Some(search.stretches(query)?);
        *lock(&reading.narrowed) = Some(Arc::new(Narrowed { test, stretches }));
        Ok(())
    }
}

/// The node's input is the join, whose left input is [`HeldRows`].
impl Operator for Narrowing {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let join = &node.inputs[0];
        (*lock(&self.held.0), *lock(&self.reading.narrowed)) = (None, None);
        if let Some(left) = Self::few(&join.inputs[0].inputs[0], cx)? {
            match left.first() {
                Some(first) => {
                    self.narrow(&concat_batches(first.schema_ref(), &left)?, cx.query)?
                }
                None => {
                    *lock(&self.reading.narrowed) =
                        Some(Arc::new(Narrowed { test: Test::FALSE, stretches: None }))
                }
            }
            *lock(&self.held.0) = Some(left);
        }
        join.scan(cx)
    }
}
