//! `GROUP BY`, `DISTINCT` and whole-table aggregates. Groups come in order of first appearance.
//!
//! Workers find the distinct keys of each batch, and one thread feeds the accumulators in input
//! order. So each group sees its rows in the same order, whatever the threads or the memory. If the
//! groups outgrow memory, the job starts again, and partitions the rows into buckets by key.

use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{SortOptions, concat_batches, filter_record_batch};
use arrow::datatypes::DataType;
use thence_error::{Result, Retry};
use thence_files::input::Size;
use thence_kernels::{KeyTable, Keys, NO_KEY};
use thence_runtime::{Buckets, batch_bytes, batch_of, ready, then};

use crate::accumulation::{
    Accumulation, AccumulationMode, Aggregate, AggregateInput, first_appearances,
};
use crate::batch::record;
use crate::context::{BatchSize, ScanContext};
use crate::node::{Batches, Operator};
use crate::scan::BATCH_ROWS;
use crate::sorter::Sorter;
use crate::spool::Spool;
use crate::{Batch, Node, QueryContext, keys, one_group, spool};

/// Past this many groups, or `MAX_BYTES`, it is quicker to partition into buckets that fit the
/// cache and use every core.
pub(super) const MAX_GROUPS: usize = 1 << 19;
const MAX_BYTES: usize = 256 << 20;

/// The hash aggregation operator.
pub struct Group {
    pub keys: Vec<usize>,
    pub aggregates: Vec<Aggregate>,
    /// Set once the groups have outgrown memory, so that the retry partitions its input.
    spills: AtomicBool,
}

/// A batch that a worker has grouped locally, ready for [`Groups::add`].
pub struct GroupedBatch {
    /// Each row's index among the batch's groups.
    row_groups: Vec<u32>,
    keys: Keys,
    /// Each group's key, then the number of its first row if rows are numbered.
    firsts: RecordBatch,
    values: Vec<AggregateInput>,
}

/// The groups so far: their keys, and the state of each aggregate.
pub struct Groups {
    ids: KeyTable,
    firsts: Vec<RecordBatch>,
    first_bytes: usize,
    accumulations: Vec<Accumulation>,
    /// Rows since the memory was last measured, which takes time for each group.
    unmeasured: usize,
    /// The size of the groups when they were last measured.
    measured_bytes: usize,
}

impl Group {
    pub fn new(keys: Vec<usize>, aggregates: Vec<Aggregate>) -> Self {
        Self { keys, aggregates, spills: false.into() }
    }

    fn whole_keys(&self, batch: &Batch<'_>) -> Result<Keys> {
        keys::of_groups(&batch.arrays(self.keys.iter().copied())?, batch.rows)
    }

    pub fn prepare(&self, batch: &Batch<'_>) -> Result<GroupedBatch> {
        self.prepare_with(batch, None)
    }

    /// Prepares a batch whose last column is its row numbers, and keeps each group's first number.
    fn prepare_numbered(&self, batch: &Batch<'_>) -> Result<GroupedBatch> {
        self.prepare_with(batch, Some(batch.columns.len() - 1))
    }

    fn prepare_with(
        &self,
        batch: &Batch<'_>,
        number_column: Option<usize>,
    ) -> Result<GroupedBatch> {
        let (row_groups, heads) = keys::distinct(batch, &self.keys, None)?;
        let columns = self.keys.iter().copied().chain(number_column);
        let firsts = columns.map(|column| batch.columns[column].clone()).collect();
        let firsts =
            Batch { rows: batch.rows, columns: firsts, lineage: None }.take(&heads)?.record()?;
        let firsts: Vec<ArrayRef> =
            firsts.columns().iter().map(thence_functions::order::canonical).collect();
        let values = self
            .aggregates
            .iter()
            .map(|aggregate| aggregate.values(batch))
            .collect::<Result<_>>()?;
        let keys = keys::of_groups(&firsts[..self.keys.len()], heads.len())?;
        Ok(GroupedBatch { row_groups, keys, firsts: record(firsts, heads.len())?, values })
    }

    /// The one row of an aggregate of no rows.
    pub fn of_nothing(&self) -> Result<RecordBatch> {
        record(
            self.aggregates
                .iter()
                .map(|aggregate| aggregate.start(AccumulationMode::default())?.finish(1))
                .collect::<Result<_>>()?,
            1,
        )
    }

    /// The inverse of [`Groups::state`]. `types` begin with those of the keys.
    pub fn resume<'t>(
        &self,
        state: &[RecordBatch],
        types: impl IntoIterator<Item = &'t DataType>,
    ) -> Result<Groups> {
        let mut groups = self.start_resumable()?;
        if let [firsts, rest @ ..] = state {
            groups.extend(crate::with_types(firsts, types)?, rest)?;
        }
        Ok(groups)
    }

    /// Starts with no groups, in a form whose state can be saved.
    pub fn start_resumable(&self) -> Result<Groups> {
        self.start(AccumulationMode { is_resumable: true, ..AccumulationMode::default() })
    }

    /// Starts with no groups. Each aggregate says for itself whether it is distinct.
    fn start(&self, mode: AccumulationMode) -> Result<Groups> {
        let accumulations = self
            .aggregates
            .iter()
            .map(|aggregate| {
                aggregate.start(AccumulationMode { is_distinct: aggregate.is_distinct, ..mode })
            })
            .collect::<Result<_>>()?;
        Ok(Groups {
            ids: KeyTable::default(),
            firsts: Vec::new(),
            first_bytes: 0,
            accumulations,
            unmeasured: 0,
            measured_bytes: 0,
        })
    }

    /// Partitions numbered rows by key, aggregates each bucket, and pushes the groups to `sorter`.
    /// Each group has its keys, the number of its first row, then its values.
    fn partition_rows<'a>(
        &'a self,
        batches: Batches<'_, 'a>,
        size: Option<Size>,
        round: u64,
        sorter: &Sorter<'a>,
        query: &'a QueryContext,
    ) -> Result<()> {
        let limit = query.piece_bytes();
        let mut large = Vec::new();
        let count = spool::bucket_count(size, limit / 4);
        let buckets =
            spool::partition_rows(batches, |batch| self.whole_keys(batch), count, round, query)?;
        let group = |bucket| {
            let mut groups = self.start(AccumulationMode::default())?;
            for batch in buckets.read(bucket, limit / 8) {
                if !groups.add(self.prepare_numbered(&batch?.into())?, limit)? {
                    return Ok(Some(bucket));
                }
            }
            groups.finish()?.map_or(Ok(()), |grouped| sorter.push(grouped)).map(|()| None)
        };
        query.pool.for_each((0..count).map(Ok), group, |bucket| {
            large.extend(bucket);
            Ok(())
        })?;
        for bucket in large {
            if spool::has_one_key(&buckets, bucket, |batch| self.whole_keys(batch))? {
                let first = buckets.read(bucket, 0).next().expect("a large bucket has rows")?;
                let first = self.prepare_numbered(&first.slice(0, 1).into())?.firsts;
                sorter.push(batch_of(
                    [first.columns(), &self.of_one(&buckets, bucket, query)?].concat(),
                )?)?;
            } else {
                let (rows, bytes) = buckets.size(bucket);
                let size = Some(Size { rows: rows as u64, bytes: bytes as u64 });
                self.partition_rows(
                    then(spool::read(&buckets, bucket, limit / 4), |batch| Ok(batch.into())),
                    size,
                    round + 1,
                    sorter,
                    query,
                )?;
            }
        }
        Ok(())
    }

    /// Computes each aggregate over a bucket that holds a single group.
    fn of_one(
        &self,
        buckets: &Buckets,
        bucket: usize,
        query: &QueryContext,
    ) -> Result<Vec<ArrayRef>> {
        self.aggregates
            .iter()
            .map(|aggregate| one_group::aggregate(aggregate, buckets, bucket, query))
            .collect()
    }

    fn spill<'s, 'a>(
        &'a self,
        input: &'a Node,
        cx: ScanContext<'s, 'a>,
    ) -> Result<Batches<'s, 'a>> {
        let batches = spool::numbered(input.scan(cx.with_batches(BatchSize::Large))?);
        let number = self.keys.len();
        if self.keys.is_empty() {
            let values = self.of_one(&Spool::new(batches, cx.query)?.0, 0, cx.query)?;
            return Ok(ready([Ok(Batch::new(values, 1))].into_iter()));
        }
        let sorter = Sorter::new(cx.query, vec![(number, SortOptions::default())]);
        self.partition_rows(batches, input.size, 0, &sorter, cx.query)?;
        Ok(then(sorter.finish()?, move |mut sorted: RecordBatch| {
            sorted.remove_column(number);
            Ok(sorted.into())
        }))
    }
}

impl Groups {
    pub fn count(&self) -> usize {
        self.ids.count()
    }

    pub fn bytes(&self) -> usize {
        self.first_bytes
            + self.ids.memory()
            + self.accumulations.iter().map(Accumulation::bytes).sum::<usize>()
    }

    /// As [`Self::bytes`] was not long ago, which takes no time.
    pub fn measured_bytes(&self) -> usize {
        self.measured_bytes
    }

    /// Returns the keys of the batch's groups that are not among these, each once.
    pub fn absent(&self, batch: &GroupedBatch) -> Result<RecordBatch> {
        let is_first = first_appearances(&KeyTable::default().intern(&batch.keys), 0);
        let ids = self.ids.find(&batch.keys);
        let is_absent = BooleanBuffer::collect_bool(ids.len(), |group| ids[group] == NO_KEY);
        Ok(filter_record_batch(&batch.firsts, &(is_first.values() & &is_absent).into())?)
    }

    /// Adds groups that are new: their `keys`, and the rest of their [state](Self::state).
    pub fn extend(&mut self, keys: RecordBatch, state: &[RecordBatch]) -> Result<()> {
        let first = self.count();
        self.ids.intern(&keys::of_groups(keys.columns(), keys.num_rows())?);
        self.first_bytes += batch_bytes(&keys);
        self.firsts.push(keys);
        for (accumulation, state) in self.accumulations.iter_mut().zip(state.as_chunks().0) {
            accumulation.extend(first, state)?;
        }
        self.measured_bytes +=
            state.iter().chain(self.firsts.last()).map(batch_bytes).sum::<usize>();
        Ok(())
    }

    /// Returns each row's group id, and adds the groups that are new.
    pub fn number(
        &mut self,
        GroupedBatch { row_groups, keys, firsts, .. }: &GroupedBatch,
    ) -> Result<Vec<usize>> {
        let known = self.count();
        let ids = self.ids.intern(keys);
        if self.count() > known {
            self.firsts.push(filter_record_batch(firsts, &first_appearances(&ids, known))?);
            self.first_bytes += self.firsts.last().map_or(0, batch_bytes);
        }
        Ok(row_groups.iter().map(|&local_group| ids[local_group as usize] as usize).collect())
    }

    /// Accumulates a batch, and returns whether the groups are still within `limit` bytes.
    pub fn add(&mut self, prepared: GroupedBatch, limit: usize) -> Result<bool> {
        if prepared.row_groups.is_empty() {
            return Ok(true);
        }
        let groups = self.number(&prepared)?;
        let count = self.count();
        for (accumulation, values) in self.accumulations.iter_mut().zip(&prepared.values) {
            accumulation.add(values, &groups, count)?;
        }
        self.unmeasured += groups.len();
        if self.unmeasured < count / 8 {
            return Ok(true);
        }
        self.unmeasured = 0;
        self.measured_bytes = self.bytes();
        Ok(self.measured_bytes <= limit)
    }

    /// Saves the keys, and then the state of each aggregate. The list is empty if there are no
    /// groups.
    pub fn state(&mut self) -> Result<Vec<RecordBatch>> {
        let Some(first) = self.firsts.first() else { return Ok(Vec::new()) };
        self.firsts = vec![concat_batches(first.schema_ref(), &self.firsts)?];
        let count = self.count();
        let mut state = self.firsts.clone();
        for accumulation in &mut self.accumulations {
            state.extend(accumulation.state(count)?);
        }
        Ok(state)
    }

    /// Returns each group's keys and results, or `None` if there were no rows.
    pub fn finish(self) -> Result<Option<RecordBatch>> {
        let Some(first) = self.firsts.first() else { return Ok(None) };
        let count = self.ids.count();
        let keys = concat_batches(first.schema_ref(), &self.firsts)?;
        let values = self.accumulations.into_iter().map(|accumulation| accumulation.finish(count));
        record(keys.columns().iter().cloned().map(Ok).chain(values).collect::<Result<_>>()?, count)
            .map(Some)
    }
}

pub(super) fn in_batches<'s, 'a>(result: RecordBatch) -> Batches<'s, 'a> {
    let rows = result.num_rows();
    ready(
        (0..rows)
            .step_by(BATCH_ROWS)
            .map(move |start| Ok(result.slice(start, BATCH_ROWS.min(rows - start)).into())),
    )
}

impl Operator for Group {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        if self.spills.load(Ordering::Relaxed) {
            node.set_note("partitioned");
            return self.spill(&node.inputs[0], cx);
        }
        let mut groups = self.start(AccumulationMode::default())?;
        let mut memory = cx.query.pool.resources.reservation();
        // A table of integers is several times as quick, and as small, as one of encoded keys.
        let is_integer = matches!(self.keys[..], [_] if keys::is_whole(&node.outputs[0].data_type));
        let max_groups = if is_integer { 4 * MAX_GROUPS } else { MAX_GROUPS };
        for prepared in
            cx.workers.run(then(node.inputs[0].scan(cx.with_batches(BatchSize::Small))?, |batch| {
                self.prepare(&batch)
            }))
        {
            if !groups.add(prepared?, cx.query.table_bytes().min(MAX_BYTES))?
                || groups.ids.count() > max_groups
                || !memory.try_resize(groups.measured_bytes)
            {
                self.spills.store(true, Ordering::Relaxed);
                return Err(Retry::GroupsOutgrewMemory.into());
            }
        }
        let result = match groups.finish()? {
            Some(result) => result,
            None if self.keys.is_empty() => {
                record(self.of_one(&Buckets::new(&cx.query.spill_budget), 0, cx.query)?, 1)?
            }
            None => return Ok(ready(std::iter::empty())),
        };
        Ok(in_batches(result))
    }

    fn holds_table(&self) -> bool {
        true
    }
}
