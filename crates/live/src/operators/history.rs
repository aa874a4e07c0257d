//! The right side of an as-of join in which the best row may be refused, so every version is kept.
//!
//! For each run of left rows, the versions of their keys go through the join of a batch query.

use arrow::array::RecordBatch;
use arrow::compute::{filter_record_batch, interleave_record_batch};
use thence_error::Result;
use thence_exec::{AsOfColumns, Batch, Join, Piecewise};
use thence_kernels::{KeyTable, NO_KEY};
use thence_runtime::batch_bytes;

use super::asof;
use super::asof::JoinRules;
use crate::chunk::joined;

/// When there are more batches than this, they are concatenated.
const MAX_BATCHES: usize = 256;

#[derive(Default)]
pub struct RightHistory {
    keys: KeyTable,
    batches: Vec<RecordBatch>,
    /// For each key, the batch and the row of each version.
    versions: Vec<Vec<(usize, usize)>>,
    bytes: usize,
    /// The bytes that were left when old rows were last dropped.
    trimmed: usize,
}

fn join_of(plan: &Piecewise) -> &Join {
    plan.root.operator().expect("the plan is one join")
}

impl asof::RightRows<i128> for RightHistory {
    fn times(plan: &Piecewise) -> &AsOfColumns {
        &join_of(plan).versions.as_ref().expect("it is an as-of join").times
    }

    fn add(&mut self, right: RecordBatch, join: &JoinRules) -> Result<()> {
        let ids = self.keys.intern(&join_of(&join.plan).keys[1].read(&right.clone().into())?);
        self.versions.resize(self.keys.count(), Vec::new());
        for (row, id) in ids.into_iter().enumerate().filter(|(_, id)| *id != NO_KEY) {
            self.versions[id as usize].push((self.batches.len(), row));
        }
        self.bytes += batch_bytes(&right) + right.num_rows() * size_of::<(usize, usize)>();
        self.batches.push(right);
        Ok(())
    }

    fn trim(&mut self, at: Option<i128>, join: &JoinRules, memory: usize) -> Result<usize> {
        // A deletion's own event need not be that by which the rows that it withdraws are ranked.
        let versions = join_of(&join.plan).versions.as_ref().expect("it is an as-of join");
        let is_plain = versions.deletions.is_empty() || join.as_of.timing.event.is_none();
        let expiry = at.filter(|_| join.rows_expire() && is_plain);
        if self.batches.len() > MAX_BATCHES
            || (expiry.is_some() && self.bytes > memory.min(2 * self.trimmed + (1 << 20)))
        {
            let mut rows = joined(&std::mem::take(self).batches)?;
            if let Some(at) = expiry {
                rows = filter_record_batch(&rows, &join.fresh(&versions.times, &rows, at)?)?;
            }
            self.add(rows, join)?;
            self.trimmed = self.bytes;
        }
        Ok(self.bytes)
    }

    fn matched<'a>(
        &mut self,
        left: Batch<'a>,
        JoinRules { plan, .. }: &JoinRules,
    ) -> Result<Batch<'a>> {
        let mut ids = self.keys.find(&join_of(plan).keys[0].read(&left)?);
        ids.sort_unstable();
        ids.dedup();
        let rows: Vec<_> = ids
            .iter()
            .filter_map(|&id| self.versions.get(id as usize))
            .flatten()
            .copied()
            .collect();
        let batches: Vec<&RecordBatch> = self.batches.iter().collect();
        let right =
            (!rows.is_empty()).then(|| interleave_record_batch(&batches, &rows)).transpose()?;
        join_of(plan).against(right, left, &plan.root, &plan.query)
    }

    fn rows(&mut self) -> Result<Vec<RecordBatch>> {
        Ok(self.batches.clone())
    }
}
