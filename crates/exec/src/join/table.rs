//! A join's right rows in memory, and the pairs that they make with left rows.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::concat_batches;
use thence_error::Result;
use thence_files::output::MatchedRows;
use thence_kernels::{KeyTable, NO_KEY};
use thence_runtime::{Reservation, batch_bytes};

use super::versions::Ranked;
use super::{Join, Pairs};
use crate::batch::BatchColumn;
use crate::{Batch, QueryContext};

/// Bytes for each right row, beyond the row itself.
pub const INDEX_BYTES: usize = 40;

/// The bytes that a right batch takes in a [`JoinTable`].
pub fn weight(batch: &RecordBatch) -> usize {
    batch_bytes(batch) + batch.num_rows() * INDEX_BYTES
}

/// The build side of a hash join: the right rows, indexed by key.
pub struct JoinTable {
    pub matched_rows: Arc<MatchedRows>,
    keys: KeyTable,
    /// Key `k` has the `rows` from `starts[k]` up to `starts[k + 1]`.
    starts: Vec<u32>,
    rows: Vec<u32>,
    /// The most pairs that one left row can make.
    pub fan_out: usize,
    ranked: Option<Ranked>,
    /// Which rows have matched, if the join gives those that have not.
    matched: Vec<AtomicBool>,
    _memory: Reservation,
}

impl JoinTable {
    /// Indexes the right rows. `batches` has at least one batch, which may be empty.
    pub fn new(join: &Join, batches: Vec<RecordBatch>, query: &QueryContext) -> Result<Self> {
        let right_rows = concat_batches(batches[0].schema_ref(), &batches)?;
        drop(batches);
        let mut keys = KeyTable::default();
        let right = Batch::from(right_rows.clone());
        let ids = keys.intern(&join.keys[1].read(&right)?);
        let ranked = join
            .versions
            .as_ref()
            .map(|versions| versions.rank(&right, ids.clone(), keys.count(), query))
            .transpose()?;

        let mut starts = vec![0u32; keys.count() + 2];
        let keyed = || (0u32..).zip(&ids).filter(|(_, id)| **id != NO_KEY);
        keyed().for_each(|(_, &id)| starts[id as usize + 2] += 1);
        let max_rows_per_key = starts.iter().max().map_or(0, |&count| count as usize);
        (2..starts.len()).for_each(|key| starts[key] += starts[key - 1]);
        // Filling a key's rows moves its cursor on to the next key's start.
        let mut rows = vec![0; ids.len()];
        for (row, &id) in keyed() {
            rows[starts[id as usize + 1] as usize] = row;
            starts[id as usize + 1] += 1;
        }
        let fan_out = if ranked.is_some() || join.needs_one_pair() { 1 } else { max_rows_per_key };
        let matched =
            (0..if join.keeps_right() { ids.len() } else { 0 }).map(|_| false.into()).collect();
        Ok(Self {
            matched_rows: MatchedRows::new(right_rows.columns().to_vec(), ids.len()),
            keys,
            starts,
            rows,
            fan_out,
            ranked,
            matched,
            _memory: query.pool.resources.reservation().with_size(weight(&right_rows)),
        })
    }

    fn candidates(&self, id: u32) -> &[u32] {
        if id == NO_KEY {
            return &[];
        }
        let rows =
            &self.rows[self.starts[id as usize] as usize..self.starts[id as usize + 1] as usize];
        &rows[..rows.len().min(self.fan_out)]
    }

    /// Cuts a left batch into runs of rows that make about `max_pairs` pairs or fewer.
    pub fn cuts(
        &self,
        join: &Join,
        left: &Batch<'_>,
        max_pairs: usize,
    ) -> Result<Vec<Range<usize>>> {
        let mut cuts = Vec::<Range<usize>>::new();
        let mut pairs = 0;
        for (row, id) in self.keys.find(&join.keys[0].read(left)?).into_iter().enumerate() {
            let more = self.candidates(id).len().max(1);
            pairs += more;
            match cuts.last_mut() {
                Some(cut) if pairs <= max_pairs => cut.end += 1,
                _ => {
                    cuts.push(row..row + 1);
                    pairs = more;
                }
            }
        }
        Ok(cuts)
    }

    pub fn pairs(
        &self,
        join: &Join,
        left: &Batch<'_>,
        ids: &thence_kernels::Keys,
    ) -> Result<Pairs> {
        let ids = self.keys.find(ids);
        if let Some((versions, ranked)) = join.versions.as_ref().zip(self.ranked.as_ref()) {
            return versions.choose(ranked, left, ids, |pairs| self.passes(join, left, pairs));
        }
        let mut pairs = (Vec::with_capacity(ids.len()), Vec::with_capacity(ids.len()));
        for (row, &id) in (0..).zip(&ids) {
            pairs.extend(self.candidates(id).iter().map(|&other| (row, other)));
        }
        if let Some(passes) = self.passes(join, left, &pairs)? {
            pairs = pairs
                .0
                .into_iter()
                .zip(pairs.1)
                .zip(passes)
                .filter(|(_, passes)| *passes)
                .map(|(pair, _)| pair)
                .unzip();
        }
        if join.keeps_right() {
            pairs
                .1
                .iter()
                .for_each(|&row| self.matched[row as usize].store(true, Ordering::Relaxed));
        }
        Ok(pairs)
    }

    /// Which pairs meet the join's condition, if it has one.
    fn passes(
        &self,
        join: &Join,
        left: &Batch<'_>,
        (lefts, rights): &Pairs,
    ) -> Result<Option<Vec<bool>>> {
        let Some(condition) = &join.condition else { return Ok(None) };
        let mut both = self.beside(
            join,
            left.clone(),
            &|column| condition.inputs.contains(&column),
            lefts.clone(),
            rights.clone().into(),
        )?;
        let passes = both.attempt(
            None,
            |batch| condition.test(batch),
            |error, row| condition.locate_error(error, row),
        )?;
        Ok(Some(passes.iter().map(|passes| passes == Some(true)).collect()))
    }

    /// Builds the joined batch for these pairs of row indices, with only the `wanted` columns. A
    /// null right index gives nulls.
    pub fn beside<'a>(
        &self,
        join: &Join,
        mut left: Batch<'a>,
        wanted: &dyn Fn(usize) -> bool,
        lefts: Vec<u32>,
        rights: UInt32Array,
    ) -> Result<Batch<'a>> {
        let [width, right_width] = join.widths;
        left.columns.truncate(width);
        (0..width)
            .filter(|&column| !wanted(column))
            .for_each(|column| left.columns[column] = BatchColumn::absent(left.rows));
        let mut both = left.take(&lefts.into())?;
        both.columns.extend((0..right_width).map(|column| match wanted(width + column) {
            true => BatchColumn::Matched(self.matched_rows.clone(), column, rights.clone()),
            false => BatchColumn::absent(rights.len()),
        }));
        Ok(both)
    }

    pub fn unmatched(&self) -> Vec<u32> {
        (0..)
            .zip(&self.matched)
            .filter(|(_, matched)| !matched.load(Ordering::Relaxed))
            .map(|(row, _)| row)
            .collect()
    }
}
