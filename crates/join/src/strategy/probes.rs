//! Left rows as they wait in buckets: a key, a time, and the part and row that they came from.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch, UInt64Array};
use arrow::buffer::ScalarBuffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::UInt64Type;
use thence_error::Result;
use thence_kernels::{Keys, Tick};
use thence_runtime::{Buckets, Scattered, batch_of};

use super::LeftRows;
use crate::SideCounts;
use crate::arrays::{ticks, ticks_array};

/// Where a left row came from: the index of its part, and its row there.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub part: u32,
    pub row: u32,
}

pub(super) struct Probes<T: Tick> {
    pub keys: Keys,
    pub at: ScalarBuffer<T>,
    /// Each row's origin: its part's index in the high 32 bits, and its row in the low 32.
    origins: ScalarBuffer<u64>,
}

impl<T: Tick> Probes<T> {
    /// Stores those rows of a part that can match, in the buckets that `buckets_of` gives their keys.
    pub fn scatter(
        part: usize,
        rows: LeftRows<T>,
        buckets: &Buckets,
        buckets_of: impl Fn(&Keys) -> Vec<u32>,
    ) -> Result<(Scattered, SideCounts)> {
        let LeftRows { mut keys, at, valid, counts } = rows;
        let origins = (0..at.len() as u64).map(|row| (part as u64) << 32 | row);
        let origins = Arc::new(UInt64Array::from_iter_values(origins));
        let mut batch = batch_of(vec![keys.to_array()?, ticks_array(at), origins])?;
        if let Some(valid) = valid {
            let keep = BooleanArray::from(valid.into_inner());
            keys = keys.filter(&keep)?;
            batch = filter_record_batch(&batch, &keep)?;
        }
        Ok((buckets.scatter(&batch, &buckets_of(&keys))?, counts))
    }

    pub fn of(batch: &RecordBatch) -> Self {
        let origins = batch.column(2).as_primitive::<UInt64Type>().values().clone();
        Self { keys: Keys::from_array(batch.column(0)), at: ticks(batch.column(1)), origins }
    }

    #[inline]
    pub fn origin(&self, row: usize) -> Origin {
        Origin { part: (self.origins[row] >> 32) as u32, row: self.origins[row] as u32 }
    }
}

pub(super) fn numbered<T>(
    items: impl Iterator<Item = Result<T>>,
) -> impl Iterator<Item = Result<(usize, T)>> {
    items.enumerate().map(|(index, item)| Ok((index, item?)))
}
