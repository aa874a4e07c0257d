//! A join whose right side does not fit in memory.
//!
//! Both sides are numbered and partitioned into buckets by key, and the results are sorted by their
//! numbers. A bucket that is still too large is joined a piece at a time.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array, new_null_array};
use arrow::compute::{SortOptions, take};
use arrow::datatypes::DataType;
use thence_error::Result;
use thence_runtime::cancellation::check_cancelled;
use thence_runtime::{Buckets, batch_of, then};

use super::table::{INDEX_BYTES, JoinTable};
use super::tournament::Tournament;
use super::{Facts, Join, LeftPiece, TablePosition, empty_batch, max_pairs};
use crate::context::{BatchSize, ScanContext};
use crate::node::Batches;
use crate::scan::BATCH_ROWS;
use crate::sorter::Sorter;
use crate::{Batch, Node, QueryContext, spool};

/// Both sides in their buckets. The last column of each has its rows' numbers.
struct PartitionedJoin<'j, 'a> {
    join: &'a Join,
    node: &'a Node,
    query: &'a QueryContext,
    lefts: Arc<Buckets>,
    rights: Arc<Buckets>,
    facts: Facts,
    /// Takes the joined rows, each followed by the numbers of its left row and its right.
    sorter: &'j Sorter<'a>,
}

impl Join {
    pub(super) fn spill<'s, 'a>(
        &'a self,
        lefts: Option<Batches<'s, 'a>>,
        rights: Batches<'s, 'a>,
        node: &'a Node,
        cx: ScanContext<'s, 'a>,
    ) -> Result<Batches<'s, 'a>> {
        let query = cx.query;
        let facts = Facts::default();
        let width = node.outputs.len();
        let weighed = node.inputs[1].size.map(|mut size| {
            size.bytes += size.rows * INDEX_BYTES as u64;
            size
        });
        let count = if self.keys[0].columns.is_empty() {
            1
        } else {
            spool::bucket_count(weighed, query.piece_bytes())
        };
        let right_keys =
            |right: &Batch<'a>| self.learn(&facts, right).and_then(|()| self.keys[1].read(right));
        let rights = spool::partition_rows(spool::numbered(rights), right_keys, count, 0, query)?;
        let lefts =
            lefts.map_or_else(|| node.inputs[0].scan(cx.with_batches(BatchSize::Large)), Ok)?;
        let lefts = spool::numbered(lefts);
        let lefts = spool::partition_rows(lefts, |left| self.keys[0].read(left), count, 0, query)?;

        let left_rows = (0..count).map(|bucket| lefts.size(bucket).0).sum();
        let facts = Facts { left_rows, ..facts };
        let nulls_last = SortOptions::default().nulls_last();
        let sorter = Sorter::new(query, vec![(width, nulls_last), (width + 1, nulls_last)]);
        PartitionedJoin { join: self, node, query, lefts, rights, facts, sorter: &sorter }
            .run(count)?;
        Ok(then(sorter.finish()?, move |sorted| {
            Ok(Batch::new(sorted.columns()[..width].to_vec(), sorted.num_rows()))
        }))
    }
}

fn right_numbers(table: &JoinTable, rows: &UInt32Array) -> Result<ArrayRef> {
    let last = table.width - 1;
    table.matched_rows.take(last..last + 1, rows).map(|mut one| one.remove(0))
}

impl PartitionedJoin<'_, '_> {
    fn run(self, buckets: usize) -> Result<()> {
        let Self { join, query, lefts, rights, .. } = &self;
        let needs_tournament = |&bucket: &usize| {
            join.versions.is_some()
                && rights.pieces(bucket, self.room(bucket, query.piece_bytes())).len() > 1
        };
        let (large, others): (Vec<_>, Vec<_>) = (0..buckets).partition(needs_tournament);
        query.pool.for_each(others.into_iter().map(Ok), |bucket| self.join_bucket(bucket), Ok)?;
        for bucket in large {
            let left_pieces = lefts.pieces(bucket, query.piece_bytes() / 4);
            let room = self.room(bucket, query.table_bytes());
            Tournament::new(join, lefts, left_pieces, query).run(
                rights,
                bucket,
                room,
                |table, left, pairs| {
                    let counts = &mut vec![0; left.rows];
                    self.probe(
                        table,
                        LeftPiece { batch: left, pairs: Some(pairs) },
                        counts,
                        TablePosition::Last,
                    )
                },
            )?;
        }
        Ok(())
    }

    /// How many bytes of a bucket's right rows make a table of `table_bytes`.
    fn room(&self, bucket: usize, table_bytes: usize) -> usize {
        let (rows, bytes) = self.rights.size(bucket);
        table_bytes / (1 + rows * INDEX_BYTES / bytes.max(1))
    }

    fn push(&self, batch: &Batch<'_>, numbers: [ArrayRef; 2]) -> Result<()> {
        self.sorter.push(batch_of([batch.record()?.columns(), &numbers].concat())?)
    }

    fn probe(
        &self,
        table: &JoinTable,
        left: LeftPiece<'_>,
        counts: &mut [u32],
        position: TablePosition,
    ) -> Result<()> {
        let numbers = left.batch.array(left.batch.columns.len() - 1)?;
        let (batch, lefts, rights) = self.join.probe(table, left, counts, position, &self.facts)?;
        self.push(
            &batch,
            [take(&numbers, &UInt32Array::from(lefts), None)?, right_numbers(table, &rights)?],
        )
    }

    fn join_bucket(&self, bucket: usize) -> Result<()> {
        let Self { join, node, query, lefts, rights, facts, .. } = self;
        let pieces = rights.pieces(bucket, self.room(bucket, query.piece_bytes()));
        let mut counts = vec![0; lefts.size(bucket).0];
        for index in 0..pieces.len().max(1) {
            let right = pieces.get(index).map_or_else(
                || empty_batch(node.inputs[1].types().chain([&DataType::UInt64])),
                |piece| rights.load(piece),
            )?;
            let table = Arc::new(JoinTable::new(join, vec![right], query)?);
            let is_last = index + 1 >= pieces.len();
            let position = if is_last { TablePosition::Last } else { TablePosition::MoreFollow };
            let mut rest = &mut counts[..];
            for left in lefts.read(bucket, query.piece_bytes() / 4) {
                for left in table.cuts(join, left?.into(), max_pairs(node, query))? {
                    let left = left?;
                    let rows = left.rows;
                    let counts = rest.split_off_mut(..rows).expect("one for each row");
                    self.probe(&table, left.into(), counts, position)?;
                    let share = rows as f64 / (facts.left_rows * pieces.len().max(1)) as f64;
                    join.report(&table, rows, share, query);
                    check_cancelled()?;
                }
            }
            for rows in table.unmatched().chunks(BATCH_ROWS) {
                let numbers = [
                    new_null_array(&DataType::UInt64, rows.len()),
                    right_numbers(&table, &rows.to_vec().into())?,
                ];
                self.push(&join.alone(&table, node, rows)?, numbers)?;
            }
        }
        Ok(())
    }
}
