//! Right rows in memory, indexed for left rows in any order.

use arrow::array::{RecordBatch, UInt32Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::{concat_batches, take_record_batch};
use thence_error::Result;
use thence_kernels::{At, BestMatch, KeyTable, Keys, NO_KEY, Rule, ShortLists, Tick, Timelines};

use crate::Counts;
use crate::arrays::is_valid;
use crate::right_rows::{RightSchema, RightTimes};

/// Stands for a left row with no match, until [`match_indices`] makes it null.
pub(crate) const UNMATCHED: u32 = thence_kernels::NO_ROW;

/// Bytes for each row, beyond the row itself, while an index is built.
pub(crate) const INDEX_BYTES: usize = 56;

/// Converts matched row indices to an array, in which each [`UNMATCHED`] is null.
pub(crate) fn match_indices(mut rows: Vec<u32>) -> UInt32Array {
    let matched =
        NullBuffer::new(BooleanBuffer::collect_bool(rows.len(), |row| rows[row] != UNMATCHED));
    if matched.null_count() == 0 {
        return rows.into();
    }
    rows.iter_mut().for_each(|row| *row = if *row == UNMATCHED { 0 } else { *row });
    UInt32Array::new(rows.into(), Some(matched))
}

/// Sets the id of each row that is not `valid` to [`NO_KEY`], so that it matches nothing.
pub(crate) fn forget_invalid(ids: &mut [u32], valid: Option<&NullBuffer>) {
    if let Some(valid) = valid {
        (!valid.inner()).set_indices().for_each(|row| ids[row] = NO_KEY);
    }
}

pub(crate) struct Indexed<T: Tick> {
    pub batch: RecordBatch,
    table: KeyTable,
    times: RightTimes<T>,
    search: Search<T>,
}

enum Search<T> {
    Timelines(Timelines<T>),
    ShortLists(ShortLists<T>),
}

impl<T: Tick> Indexed<T> {
    /// Indexes batches from [`RightSchema::keyed`], which must be in input order, for about this many
    /// `probes`.
    pub fn new(
        right: &RightSchema,
        batches: Vec<RecordBatch>,
        rule: &Rule,
        probes: usize,
    ) -> Result<Self> {
        let batch = concat_batches(right.keyed_schema(), &batches)?;
        drop(batches);
        let mut table = KeyTable::default();
        let ids = table.intern(&right.keys_of(&batch));
        let times = right.times_of(&batch);
        let search = match ShortLists::new(rule, &ids, table.count(), times.versions(), probes) {
            Some(lists) => Search::ShortLists(lists),
            None => Search::Timelines(Timelines::new(&ids, table.count(), times.versions())),
        };
        Ok(Self { batch, table, times, search })
    }

    /// Returns the rows of such batches, without those that can never be chosen.
    pub fn survivors(right: &RightSchema, batches: Vec<RecordBatch>) -> Result<RecordBatch> {
        let batch = concat_batches(right.keyed_schema(), &batches)?;
        drop(batches);
        let mut table = KeyTable::default();
        let ids = table.intern(&right.keys_of(&batch));
        let timelines = Timelines::new(&ids, table.count(), right.times_of::<T>(&batch).versions());
        Ok(take_record_batch(&batch, &UInt32Array::from(timelines.survivors()))?)
    }

    /// Each left row's match, or [`UNMATCHED`]. Only the `valid` rows are looked up.
    pub fn probe(
        &self,
        rule: &Rule,
        keys: &Keys,
        at: At<'_, T>,
        valid: Option<&NullBuffer>,
        counts: &mut Counts,
    ) -> Vec<u32> {
        let mut ids = self.table.find(keys);
        if ids.contains(&NO_KEY) {
            let mut lacking =
                (0..ids.len()).filter(|&row| ids[row] == NO_KEY && is_valid(valid, row)).peekable();
            while let Some(row) = lacking.next() {
                let repeats =
                    std::iter::from_fn(|| lacking.next_if(|&next| keys.get(next) == keys.get(row)));
                counts.lacking.add(keys.get(row), 1 + repeats.count() as u64);
            }
        }
        forget_invalid(&mut ids, valid);
        let mut rows = Vec::with_capacity(ids.len());
        let mut matched = 0;
        let mut tied = 0;
        let chosen = |choice: Option<BestMatch>, count| {
            let row = choice.map_or(UNMATCHED, |choice| choice.row);
            if count == 1 {
                rows.push(row)
            } else {
                rows.resize(rows.len() + count, row)
            }
            matched += u64::from(choice.is_some()) * count as u64;
            tied += u64::from(choice.is_some_and(|choice| choice.tied)) * count as u64;
        };
        let versions = self.times.versions();
        match &self.search {
            Search::Timelines(timelines) => timelines.probe(rule, versions, &ids, at, chosen),
            Search::ShortLists(lists) => lists.probe(rule, versions, &ids, at, chosen),
        }
        counts.matched += matched;
        counts.tied += tied;
        rows
    }
}
