//! Finds a left row's candidates by a [`RangeIndex`], where a join's condition has bounds.
//!
//! A bound is computed on every row of its side, even one that is in no pair. If that fails, the
//! join tries its whole condition on each pair instead, and so fails only where it must.

use thence_error::Result;
use thence_kernels::ranges::{Lookup, RangeIndex, Wanted};
use thence_kernels::{NO_KEY, RowsByKey};
use thence_plan::logical::Comparison;

use crate::conjunction::is_of_a_row;
use crate::expression::truths;
use crate::ordinals::{BoundScale, Operand, Ordinals};
use crate::{Batch, Expression};

/// A bound, as expressions of each side's own rows.
pub struct BoundExprs {
    pub comparison: Comparison,
    pub left: Operand<Expression>,
    pub right: Operand<Expression>,
}

/// A join's condition, in parts.
pub struct RangeCondition {
    pub bounds: Vec<BoundExprs>,
    /// The tests of the left row alone.
    pub gate: Option<Expression>,
    /// The other tests, over the left columns followed by the right.
    pub rest: Option<Expression>,
}

/// The right rows, indexed by their bounds.
pub struct IndexedRanges {
    index: RangeIndex,
    scales: Vec<BoundScale>,
}

/// The lookups of one batch of left rows.
pub struct LeftLookups<'l> {
    lookup: Lookup<'l>,
    ids: Vec<u32>,
    limits: Vec<Ordinals>,
}

fn unless_a_row_fails<T>(result: Result<T>) -> Result<Option<T>> {
    result.map(Some).or_else(|error| if is_of_a_row(&error) { Ok(None) } else { Err(error) })
}

impl RangeCondition {
    pub fn index(&self, right: &Batch<'_>, rows: &RowsByKey) -> Result<Option<IndexedRanges>> {
        let scale = |bound: &BoundExprs| {
            BoundScale::of(bound.comparison, &bound.right.try_map(|expr| expr.evaluate(right))?)
        };
        let scaled = unless_a_row_fails(
            self.bounds.iter().map(scale).collect::<Result<(Vec<_>, Vec<_>)>>(),
        )?;
        Ok(scaled.map(|(scales, values)| {
            let columns: Vec<&[i64]> = values.iter().map(|values| &values[..]).collect();
            IndexedRanges { index: RangeIndex::new(rows.clone(), &columns), scales }
        }))
    }

    /// Prepares to look up each row of `left`, whose keys have these `ids`.
    pub fn lookups<'l>(
        &self,
        indexed: &'l IndexedRanges,
        left: &Batch<'_>,
        ids: &[u32],
        wanted: Wanted,
    ) -> Result<Option<LeftLookups<'l>>> {
        let prepare = || {
            let limits = |(bound, scale): (&BoundExprs, &BoundScale)| {
                scale.limits(&bound.left.try_map(|expr| expr.evaluate(left))?)
            };
            let limits =
                self.bounds.iter().zip(&indexed.scales).map(limits).collect::<Result<_>>()?;
            let mut ids = ids.to_vec();
            if let Some(gate) = &self.gate {
                (!&truths(&gate.evaluate(left)?)?).set_indices().for_each(|row| ids[row] = NO_KEY);
            }
            Ok(LeftLookups { lookup: Lookup::new(&indexed.index, wanted), ids, limits })
        };
        unless_a_row_fails(prepare())
    }
}

impl LeftLookups<'_> {
    /// The right rows in range of a left row, in their order.
    #[inline]
    pub fn find(&mut self, row: usize) -> &[u32] {
        self.lookup.find(self.ids[row], self.limits.iter().map(|limits| limits[row]))
    }
}
