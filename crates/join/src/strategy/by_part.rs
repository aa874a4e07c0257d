//! Matches that were found in key order, waiting for their left part to be read again.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::UInt32Type;
use thence_error::Result;
use thence_runtime::{Buckets, Scattered, SpillBudget, Workers, batch_of, ready, then};

use super::probes::{Origin, numbered};
use super::{Matched, Matcher, Matches, Sides};
use crate::RightSchema;
use crate::indexed::{UNMATCHED, match_indices};

/// A bucket for each left part: its matches' output columns, then the row that each is for.
pub(super) struct MatchesByPart(Buckets);

impl MatchesByPart {
    pub fn new(spill_budget: &SpillBudget) -> Self {
        Self(Buckets::new(spill_budget))
    }

    /// Stores matches, each of which is a left row and its choice among the `right_rows`.
    pub fn scatter(
        &self,
        right: &RightSchema,
        right_rows: &RecordBatch,
        matches: impl Iterator<Item = (Origin, u32)>,
    ) -> Result<Scattered> {
        let mut chosen = Vec::new();
        let mut parts = Vec::new();
        let mut rows = Vec::new();
        for (Origin { part, row }, choice) in matches {
            chosen.push(choice);
            parts.push(part);
            rows.push(row);
        }
        let chosen = UInt32Array::from(chosen);
        let output = right.output_of(right_rows).iter().map(|array| take(array, &chosen, None));
        let mut arrays = output.collect::<Result<Vec<_>, _>>()?;
        arrays.push(Arc::new(UInt32Array::from(rows)));
        self.0.scatter(&batch_of(arrays)?, &parts)
    }

    pub fn add(&self, scattered: Scattered) {
        self.0.add(scattered);
    }

    /// Reads the left side again, and puts each part beside its matches.
    pub fn beside_left<'s, 'a, S: Sides<'a>>(
        self,
        Matcher { sides, right, context, .. }: &Matcher<'a, S>,
        workers: Workers<'s, 'a>,
    ) -> Result<Matches<'s, 'a, S>> {
        let right = right.clone();
        let progress = context.progress;
        Ok(then(ready(numbered(sides.left(workers)?)), move |(index, task)| {
            let part = task()?;
            let mut matched_rows = right.no_matched_rows();
            let mut chosen = vec![UNMATCHED; S::rows(&part)];
            if let Some(batch) = self.0.read(index, usize::MAX).next().transpose()? {
                let rows = batch.column(batch.num_columns() - 1).as_primitive::<UInt32Type>();
                (0..).zip(rows.values()).for_each(|(choice, &row)| chosen[row as usize] = choice);
                matched_rows = right.matched_rows(&batch);
            }
            progress.advance(chosen.len());
            Ok(Matched { part, matched_rows, row_indices: match_indices(chosen) })
        }))
    }
}
