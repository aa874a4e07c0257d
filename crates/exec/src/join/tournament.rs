//! An [as-of join that keeps every version](super::versions), on a bucket that is larger than memory.
//!
//! The right rows are taken a piece at a time. Each left row finds its best candidate in the piece, and
//! keeps the better of that and its best so far, by the join's own rule.
//!
//! A deletion withdraws earlier rows, which may be in other pieces. So rows are then sorted by key,
//! subject and known time, the pieces are taken from the last, and each borrows the first deletion
//! that follows it.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{SortOptions, concat_batches, take, take_record_batch};
use arrow::datatypes::UInt32Type;
use thence_error::Result;
use thence_runtime::{BucketSlice, Buckets, Scattered, batch_of, ready, then};

use super::table::JoinTable;
use super::versions::{Choice, VersionRanking};
use super::{Join, Pairs};
use crate::sorter::{Sorter, sort};
use crate::{Batch, QueryContext};

pub struct Tournament<'t> {
    join: &'t Join,
    ranking: &'t VersionRanking,
    lefts: &'t Buckets,
    left_pieces: Vec<BucketSlice>,
    query: &'t QueryContext,
}

/// The candidates of one piece of left rows. Their batch has a right row's columns, of which the last is
/// its number, and then three more: the left row, [`Choice::is_kept`] and [`Choice::is_tied`].
struct Candidates(RecordBatch);

impl Candidates {
    /// Takes the `chosen` rows of `right`.
    fn new(right: &[ArrayRef], chosen: &[Option<Choice>]) -> Result<Self> {
        let choices = || chosen.iter().flatten();
        let rows = UInt32Array::from_iter_values(choices().map(|choice| choice.row));
        let lefts = (0..).zip(chosen).filter(|(_, choice)| choice.is_some()).map(|(row, _)| row);
        let mut arrays =
            right.iter().map(|array| take(array, &rows, None)).collect::<Result<Vec<_>, _>>()?;
        arrays.push(Arc::new(UInt32Array::from_iter_values(lefts)));
        arrays
            .push(Arc::new(choices().map(|choice| Some(choice.is_kept)).collect::<BooleanArray>()));
        arrays
            .push(Arc::new(choices().map(|choice| Some(choice.is_tied)).collect::<BooleanArray>()));
        batch_of(arrays).map(Self)
    }

    fn right(&self) -> &[ArrayRef] {
        &self.0.columns()[..self.0.num_columns() - 3]
    }

    fn lefts(&self) -> &[u32] {
        self.0.column(self.right().len()).as_primitive::<UInt32Type>().values()
    }

    fn choice(&self, row: u32) -> Choice {
        let flag =
            |index| self.0.column(self.right().len() + index).as_boolean().value(row as usize);
        Choice { row, is_kept: flag(1), is_tied: flag(2) }
    }
}

impl<'t> Tournament<'t> {
    pub fn new(
        join: &'t Join,
        lefts: &'t Buckets,
        left_pieces: Vec<BucketSlice>,
        query: &'t QueryContext,
    ) -> Self {
        let ranking = join.versions.as_ref().expect("it is an as-of join");
        Self { join, ranking, lefts, left_pieces, query }
    }

    /// Joins the left rows to a bucket of `rights`, holding about `room` bytes of it at once. `emit` is
    /// given each piece of left rows, with its pairs in a table.
    pub fn run(
        &self,
        rights: &Buckets,
        bucket: usize,
        room: usize,
        emit: impl Fn(&JoinTable, Batch<'t>, Pairs) -> Result<()> + Sync,
    ) -> Result<()> {
        let sorted = self.by_subject(rights, bucket)?;
        let (rights, bucket) = sorted.as_ref().map_or((rights, bucket), |sorted| (sorted, 0));
        let mut leaders = Buckets::new(&self.query.spill_budget);
        let mut next_deletion = None;
        let mut right_schema = None;
        for piece in rights.pieces(bucket, room).iter().rev() {
            let right = self.with_deletion(rights.load(piece)?, &mut next_deletion)?;
            let table = JoinTable::new(self.join, vec![right.clone()], self.query)?;
            let winners = Buckets::new(&self.query.spill_budget);
            let round = |index| self.round(index, &table, &right, [&leaders, &winners]);
            self.query.pool.for_each((0..self.left_pieces.len()).map(Ok), round, |kept| {
                winners.add(kept);
                Ok(())
            })?;
            leaders = winners;
            right_schema = Some(right.schema());
        }
        let nothing = RecordBatch::new_empty(right_schema.expect("a large bucket has rows"));
        let finish = |index: usize| {
            let left = Batch::from(self.lefts.load(&self.left_pieces[index])?);
            let mut chosen = vec![None; left.rows];
            let mut right = nothing.clone();
            if let Some(winners) = Self::leaders(&leaders, index)? {
                for (row, &left_row) in (0..).zip(winners.lefts()) {
                    chosen[left_row as usize] = Some(winners.choice(row));
                }
                right = batch_of(winners.right().to_vec())?;
            }
            emit(
                &JoinTable::new(self.join, vec![right], self.query)?,
                left,
                self.ranking.pairs(&chosen),
            )
        };
        self.query.pool.for_each((0..self.left_pieces.len()).map(Ok), finish, Ok)
    }

    fn leaders(all: &Buckets, index: usize) -> Result<Option<Candidates>> {
        Ok(all.read(index, usize::MAX).next().transpose()?.map(Candidates))
    }

    /// Stores in `winners` the best candidates so far for one piece of left rows. `table` indexes `right`.
    fn round(
        &self,
        index: usize,
        table: &JoinTable,
        right: &RecordBatch,
        [leaders, winners]: [&Buckets; 2],
    ) -> Result<Scattered> {
        let left = Batch::from(self.lefts.load(&self.left_pieces[index])?);
        let mut best = Candidates::new(right.columns(), &table.choices(self.join, &left)?)?;
        if let Some(leaders) = Self::leaders(leaders, index)? {
            let both = concat_batches(best.0.schema_ref(), [&best.0, &leaders.0])?;
            let by_number = [(right.num_columns() - 1, SortOptions::default())];
            best = self.play_off(&Candidates(sort(&both, &by_number, usize::MAX)?), &left)?;
        }
        winners.keep(best.0, index as u32)
    }

    /// Chooses among candidates that are in the right side's order. Each left row is a key of its own.
    fn play_off(&self, candidates: &Candidates, left: &Batch<'_>) -> Result<Candidates> {
        let right = Batch::new(candidates.right().to_vec(), candidates.0.num_rows());
        let ranked =
            self.ranking.rank(&right, candidates.lefts().to_vec(), left.rows, self.query)?;
        let mut chosen =
            self.ranking.choose(&ranked, left, (0..left.rows as u32).collect(), |_| Ok(None))?;
        for choice in chosen.iter_mut().flatten() {
            choice.is_tied |= candidates.choice(choice.row).is_tied;
        }
        Candidates::new(candidates.right(), &chosen)
    }

    /// Sorts a bucket by key, subject and known time, if the join has deletions.
    fn by_subject(&self, rights: &Buckets, bucket: usize) -> Result<Option<Buckets>> {
        let [_, subject @ ..] = &self.ranking.deletions[..] else { return Ok(None) };
        let columns =
            self.join.keys[1].columns.iter().chain(subject).chain([&self.ranking.times.known.0]);
        let keys = columns.map(|&column| (column, SortOptions::default().nulls_last())).collect();
        let pieces = rights.pieces(bucket, self.query.piece_bytes() / 8).into_iter().map(Ok);
        let loaded = then(ready(pieces), |piece| rights.load(&piece));
        Sorter::of(loaded, self.query, keys)?.into_buckets().map(Some)
    }

    /// Adds the deletion that follows a sorted piece, and puts its rows back in their order. `next`
    /// becomes the deletion that follows the piece before.
    fn with_deletion(
        &self,
        piece: RecordBatch,
        next: &mut Option<RecordBatch>,
    ) -> Result<RecordBatch> {
        let Some(&marks) = self.ranking.deletions.first() else { return Ok(piece) };
        let rows = concat_batches(piece.schema_ref(), [&piece].into_iter().chain(&*next))?;
        if let Some(first) = piece.column(marks).as_boolean().values().set_indices().next() {
            *next = Some(take_record_batch(&piece, &UInt32Array::from(vec![first as u32]))?);
        }
        sort(&rows, &[(rows.num_columns() - 1, SortOptions::default())], usize::MAX)
    }
}
