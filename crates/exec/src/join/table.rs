//! A join's right rows in memory, and the pairs that they make with left rows.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::concat_batches;
use thence_error::Result;
use thence_files::output::MatchedRows;
use thence_kernels::ranges::Wanted;
use thence_kernels::{KeyIndex, NO_KEY, RowsByKey};
use thence_runtime::{Reservation, batch_bytes};

use super::ranges::{IndexedRanges, LeftLookups};
use super::versions::{Choice, Ranked};
use super::{Join, Pairs};
use crate::batch::BatchColumn;
use crate::{Batch, Expression, QueryContext};

/// Bytes for each right row, beyond the row itself.
pub const INDEX_BYTES: usize = 40;

/// The bytes that a right batch takes in a [`JoinTable`].
pub fn weight(batch: &RecordBatch) -> usize {
    batch_bytes(batch) + batch.num_rows() * INDEX_BYTES
}

/// With no more rows than this to a key, trying them all is as quick as an index.
const FEW_ROWS: usize = 2;
/// How many pieces are cut from a left batch before any is joined.
const CUTS_AT_ONCE: usize = 256;

fn most(wanted: Wanted) -> usize {
    match wanted {
        Wanted::All => usize::MAX,
        Wanted::First(count) => count,
        Wanted::Any => 1,
    }
}

#[inline]
fn add_pairs(pairs: &mut Pairs, left: usize, rights: &[u32]) {
    for &right in rights {
        pairs.0.push(left as u32);
        pairs.1.push(right);
    }
}

/// The build side of a hash join: the right rows, indexed by key.
pub struct JoinTable {
    pub matched_rows: Arc<MatchedRows>,
    /// How many columns those rows have.
    pub width: usize,
    keys: KeyIndex,
    rows: RowsByKey,
    /// The most pairs that one left row can make.
    pub fan_out: usize,
    ranges: Option<IndexedRanges>,
    /// How many pairs have been listed since this was last read.
    pub pairs_listed: AtomicU64,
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
        let right = Batch::from(right_rows.clone());
        let (keys, ids) = KeyIndex::new(&join.keys[1].read(&right)?);
        let ranked = join
            .versions
            .as_ref()
            .map(|versions| versions.rank(&right, ids.clone(), keys.count(), query))
            .transpose()?;

        let rows = RowsByKey::new(&ids, keys.count());
        let fan_out = match join.wanted_pairs() {
            _ if ranked.is_some() => 1,
            _ if join.condition.is_some() => rows.largest(),
            wanted => rows.largest().min(most(wanted)),
        };
        let ranges = match join.ranges.as_ref().filter(|_| fan_out > FEW_ROWS) {
            Some(condition) => condition.index(&right, &rows)?,
            None => None,
        };
        let matched =
            (0..if join.keeps_right() { ids.len() } else { 0 }).map(|_| false.into()).collect();
        Ok(Self {
            matched_rows: MatchedRows::new(right_rows.columns().to_vec(), ids.len()),
            width: right_rows.num_columns(),
            keys,
            rows,
            fan_out,
            ranges,
            pairs_listed: 0.into(),
            ranked,
            matched,
            _memory: query.pool.resources.reservation().with_size(weight(&right_rows)),
        })
    }

    fn candidates(&self, id: u32) -> &[u32] {
        if id == NO_KEY {
            return &[];
        }
        let rows = self.rows.of(id as usize);
        &rows[..rows.len().min(self.fan_out)]
    }

    /// Prepares to look a batch up in the range index, if it can be. Also returns the condition that
    /// is left for the pairs, and which of the rows in range that needs.
    fn lookups<'j>(
        &self,
        join: &'j Join,
        left: &Batch<'_>,
        ids: &[u32],
    ) -> Result<Option<(LeftLookups<'_>, Option<&'j Expression>, Wanted)>> {
        let Some((condition, indexed)) = join.ranges.as_ref().zip(self.ranges.as_ref()) else {
            return Ok(None);
        };
        let wanted = if condition.rest.is_some() { Wanted::All } else { join.wanted_pairs() };
        Ok(condition
            .lookups(indexed, left, ids, wanted)?
            .map(|lookups| (lookups, condition.rest.as_ref(), wanted)))
    }

    /// Returns the pairs of a left batch, if the range index finds no more than `max_pairs`. That
    /// saves searching once to [cut](Self::cuts) the batch, and again to join it.
    pub fn few_pairs(
        &self,
        join: &Join,
        left: &Batch<'_>,
        max_pairs: usize,
    ) -> Result<Option<Pairs>> {
        if self.ranges.is_none() || left.rows > max_pairs {
            return Ok(None);
        }
        let ids = self.keys.find(&join.keys[0].read(left)?);
        let Some((mut lookups, rest, _)) = self.lookups(join, left, &ids)? else { return Ok(None) };
        let mut pairs = (Vec::with_capacity(ids.len()), Vec::with_capacity(ids.len()));
        for row in 0..ids.len() {
            add_pairs(&mut pairs, row, lookups.find(row));
            if pairs.0.len() > max_pairs {
                return Ok(None);
            }
        }
        self.accept(join, rest, left, pairs).map(Some)
    }

    /// Cuts a left batch into runs of rows that make about `max_pairs` pairs or fewer. Counting the
    /// pairs takes time, so all but the first [`CUTS_AT_ONCE`] are cut only when they are asked for.
    pub fn cuts<'a>(
        self: &Arc<Self>,
        join: &'a Join,
        mut rest: Batch<'a>,
        max_pairs: usize,
    ) -> Result<impl Iterator<Item = Result<Batch<'a>>> + use<'a>> {
        let table = self.clone();
        let mut pieces = table.cut_off(join, &mut rest, max_pairs)?.into_iter();
        Ok(std::iter::from_fn(move || {
            if pieces.len() == 0 && rest.rows > 0 {
                match table.cut_off(join, &mut rest, max_pairs) {
                    Ok(more) => pieces = more.into_iter(),
                    Err(error) => {
                        rest.rows = 0;
                        return Some(Err(error));
                    }
                }
            }
            pieces.next().map(Ok)
        }))
    }

    /// Takes the first few [cuts](Self::cuts) off `left`.
    fn cut_off<'a>(
        &self,
        join: &Join,
        left: &mut Batch<'a>,
        max_pairs: usize,
    ) -> Result<Vec<Batch<'a>>> {
        let mut cuts = Vec::<Range<usize>>::new();
        let mut pairs = 0;
        let ids = self.keys.find(&join.keys[0].read(left)?);
        let mut lookups = self.lookups(join, left, &ids)?;
        for (row, &id) in ids.iter().enumerate() {
            let more = match &mut lookups {
                Some((lookups, _, Wanted::All)) => lookups.find(row).len(),
                Some((_, _, wanted)) => self.candidates(id).len().min(most(*wanted)),
                None => self.candidates(id).len(),
            };
            let more = more.max(1);
            pairs += more;
            let is_enough = cuts.len() == CUTS_AT_ONCE;
            match cuts.last_mut() {
                Some(cut) if pairs <= max_pairs => cut.end += 1,
                _ if is_enough => break,
                _ => {
                    cuts.push(row..row + 1);
                    pairs = more;
                }
            }
        }
        let end = cuts.last().map_or(0, |last| last.end);
        let pieces = cuts.into_iter().map(|rows| left.slice(rows)).collect();
        *left = left.slice(end..left.rows)?;
        pieces
    }

    /// Each left row's best candidate, in an as-of join.
    pub fn choices(&self, join: &Join, left: &Batch<'_>) -> Result<Vec<Option<Choice>>> {
        let (versions, ranked) =
            join.versions.as_ref().zip(self.ranked.as_ref()).expect("it is an as-of join");
        let ids = self.keys.find(&join.keys[0].read(left)?);
        versions.choose(ranked, left, ids, |pairs| {
            self.passes(join, join.condition.as_ref(), left, pairs)
        })
    }

    pub fn pairs(&self, join: &Join, left: &Batch<'_>) -> Result<Pairs> {
        if let Some(versions) = &join.versions {
            return Ok(versions.pairs(&self.choices(join, left)?));
        }
        let ids = self.keys.find(&join.keys[0].read(left)?);
        let mut pairs = (Vec::with_capacity(ids.len()), Vec::with_capacity(ids.len()));
        let mut add = |row: usize, rights: &[u32]| add_pairs(&mut pairs, row, rights);
        let mut condition = join.condition.as_ref();
        if let Some((mut lookups, rest, _)) = self.lookups(join, left, &ids)? {
            (0..ids.len()).for_each(|row| add(row, lookups.find(row)));
            condition = rest;
        } else {
            ids.iter().enumerate().for_each(|(row, &id)| add(row, self.candidates(id)));
        }
        self.accept(join, condition, left, pairs)
    }

    /// Keeps the pairs that meet `condition`, and marks their right rows as matched.
    fn accept(
        &self,
        join: &Join,
        condition: Option<&Expression>,
        left: &Batch<'_>,
        mut pairs: Pairs,
    ) -> Result<Pairs> {
        self.pairs_listed.fetch_add(pairs.0.len() as u64, Ordering::Relaxed);
        if let Some(passes) = self.passes(join, condition, left, &pairs)? {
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

    /// Which pairs meet `condition`, if there is one.
    fn passes(
        &self,
        join: &Join,
        condition: Option<&Expression>,
        left: &Batch<'_>,
        (lefts, rights): &Pairs,
    ) -> Result<Option<Vec<bool>>> {
        let Some(condition) = condition else { return Ok(None) };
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
