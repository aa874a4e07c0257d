//! Partitions both sides of a range aggregate by key.

use std::sync::{Arc, Mutex};

use arrow::array::{ArrayRef, BooleanArray, Int64Array, RecordBatch};
use arrow::compute::filter_record_batch;
use thence_error::{Result, lock};
use thence_files::input::Size;
use thence_kernels::{KeyTable, Keys, NO_KEY};
use thence_runtime::{Buckets, Task, batch_of, then};

use crate::keys::KeyColumns;
use crate::node::Batches;
use crate::{Batch, Expression, QueryContext, spool};

/// A bucket of this size is searched mostly within the cache.
const BUCKET_BYTES: usize = 1 << 20;

/// Past this size, a table of all the keys is slower than carrying the keys themselves.
const MAX_NUMBERING_BYTES: usize = 8 << 20;

/// What is computed from one side's rows.
pub struct SideColumns {
    /// The keys, and then the columns that are carried into the buckets.
    pub exprs: Vec<Expression>,
    pub keys: KeyColumns,
}

/// Starts a scan of one side.
pub type Rescan<'r, 's, 'a> = &'r dyn Fn() -> Result<Batches<'s, 'a>>;

/// Both sides' rows in buckets: a key, the carried columns, and on the left a row number. Rows that
/// can match nothing may be left out.
pub struct Partitioned {
    sides: [Arc<Buckets>; 2],
    count: usize,
    round: u64,
}

impl SideColumns {
    /// Returns the keys and the carried columns of `batch`.
    fn read(&self, batch: &mut Batch<'_>) -> Result<(Keys, Vec<ArrayRef>)> {
        let columns = self.exprs.iter().map(|expr| expr.column_of(batch)).collect::<Result<_>>()?;
        let computed = Batch { rows: batch.rows, columns, lineage: None };
        Ok((
            self.keys.read(&computed)?,
            computed.arrays(self.keys.columns.len()..self.exprs.len())?,
        ))
    }
}

/// Makes keys of the ids that a table has given.
fn numbered_keys(ids: Vec<u32>) -> Keys {
    let nulls = ids.contains(&NO_KEY).then(|| ids.iter().map(|&id| id != NO_KEY).collect());
    Keys::integers(Int64Array::new(ids.into_iter().map(i64::from).collect(), nulls))
}

pub fn keys_of(rows: &RecordBatch) -> Keys {
    Keys::from_array(rows.column(0))
}

impl Partitioned {
    /// Partitions the sides. If the left has few keys, they are numbered first: a number is cheaper
    /// to carry than text, and a right row whose key has none can be dropped at once.
    pub fn new<'s, 'a>(
        [left, right]: &[SideColumns; 2],
        lefts: Rescan<'_, 's, 'a>,
        rights: Rescan<'_, 's, 'a>,
        sizes: [Option<Size>; 2],
        query: &'a QueryContext,
    ) -> Result<Self>
    where
        'a: 's,
    {
        let bytes = sizes.into_iter().sum::<Option<Size>>().map(|size| size.bytes as usize);
        // More buckets mean smaller fragments, so go past 256 only to keep them within the limit.
        let count = bytes.map_or(256, |bytes| {
            (bytes / BUCKET_BYTES)
                .clamp(2 * query.share.workers, 256.max(2 * query.share.workers))
                .max((bytes / query.piece_bytes().div_ceil(4)).min(2_048))
        });
        let read_left = |mut batch: Batch<'a>| {
            let numbers = batch.array(batch.columns.len() - 1)?;
            let (keys, mut arrays) = left.read(&mut batch)?;
            arrays.push(numbers);
            Ok((keys, arrays))
        };

        let table = Mutex::new(KeyTable::default());
        let max_bytes = MAX_NUMBERING_BYTES.min(query.table_bytes() / 2);
        let numbering = |batch| {
            let (keys, arrays) = read_left(batch)?;
            let mut table = lock(&table);
            Ok((table.memory() <= max_bytes).then(|| (numbered_keys(table.intern(&keys)), arrays)))
        };
        let mut left_rows = Self::scatter(spool::numbered(lefts()?), numbering, count, query)?;
        let table = left_rows.is_some().then(|| std::mem::take(&mut *lock(&table)));
        if table.is_none() {
            left_rows = Self::scatter(
                spool::numbered(lefts()?),
                |batch| read_left(batch).map(Some),
                count,
                query,
            )?;
        }
        let read_right = |mut batch: Batch<'a>| {
            let (keys, arrays) = right.read(&mut batch)?;
            Ok(Some((
                table.as_ref().map(|table| numbered_keys(table.find(&keys))).unwrap_or(keys),
                arrays,
            )))
        };
        let right_rows = Self::scatter(rights()?, read_right, count, query)?;
        Ok(Self {
            sides: [left_rows, right_rows].map(|rows| rows.expect("it did not give up")),
            count,
            round: 0,
        })
    }

    /// Partitions the rows that have a key. Gives up, and returns `None`, as soon as `read` does.
    fn scatter<'a>(
        batches: Batches<'_, 'a>,
        read: impl Fn(Batch<'a>) -> Result<Option<(Keys, Vec<ArrayRef>)>> + Sync,
        count: usize,
        query: &'a QueryContext,
    ) -> Result<Option<Arc<Buckets>>> {
        let buckets = Buckets::new(&query.spill_budget);
        let scatter = |task: Task<'a, Batch<'a>>| {
            let Some((mut keys, mut arrays)) = read(task()?)? else { return Ok(None) };
            arrays.insert(0, keys.to_array()?);
            let mut rows = batch_of(arrays)?;
            if let Some(nulls) = keys.nulls().filter(|nulls| nulls.null_count() > 0) {
                rows = filter_record_batch(&rows, &BooleanArray::from(nulls.into_inner()))?;
                keys = keys_of(&rows);
            }
            buckets.scatter(&rows, &keys.buckets(count, 0)).map(Some)
        };
        let is_whole = query.pool.scope(|workers| {
            for scattered in workers.map(batches, &scatter) {
                let Some(scattered) = scattered? else { return Ok(false) };
                buckets.add(scattered);
            }
            Ok::<_, thence_error::Error>(true)
        })?;
        Ok(is_whole.then(|| Arc::new(buckets)))
    }

    /// Partitions one bucket again, by another hash.
    pub fn divide(&self, bucket: usize, query: &QueryContext) -> Result<Self> {
        const COUNT: usize = 128;
        let round = self.round + 1;
        let [left, right] = [0, 1].map(|side| {
            let batches = self.batches(side, bucket, query);
            spool::partition_rows(
                batches,
                |batch| Ok(Keys::from_array(&batch.array(0)?)),
                COUNT,
                round,
                query,
            )
        });
        Ok(Self { sides: [left?, right?], count: COUNT, round })
    }

    /// One side's rows of a bucket, for workers to load.
    pub fn batches<'s, 'a>(
        &self,
        side: usize,
        bucket: usize,
        query: &QueryContext,
    ) -> Batches<'s, 'a>
    where
        'a: 's,
    {
        then(
            spool::read(&self.sides[side], bucket, query.piece_bytes() / 4),
            |rows| Ok(rows.into()),
        )
    }

    /// The rows and the bytes of each side of a bucket.
    pub fn sizes(&self, bucket: usize) -> [(usize, usize); 2] {
        self.sides.each_ref().map(|side| side.size(bucket))
    }

    pub fn with_both_sides(&self) -> Vec<usize> {
        (0..self.count)
            .filter(|&bucket| self.sizes(bucket).iter().all(|&(rows, _)| rows > 0))
            .collect()
    }

    /// Loads a bucket that has rows on both sides.
    pub fn load(&self, bucket: usize) -> Result<[RecordBatch; 2]> {
        let [left, right] = self
            .sides
            .each_ref()
            .map(|side| side.read(bucket, usize::MAX).next().expect("it has rows"));
        Ok([left?, right?])
    }

    pub fn has_one_key(&self, bucket: usize) -> Result<bool> {
        let mut table = KeyTable::default();
        for rows in self.sides.iter().flat_map(|side| side.read(bucket, 0)) {
            table.intern(&keys_of(&rows?));
            if table.count() > 1 {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
