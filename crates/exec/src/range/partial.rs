//! An aggregate's state for each left row, over some of the right rows.

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{SortOptions, take};
use thence_error::Result;
use thence_functions::order::comparable;
use thence_kernels::exact::ExactColumn;
use thence_kernels::ranges::{Cover, NO_RANK};
use thence_plan::logical::Method;

use super::call::{RangeCall, Totals};
use crate::ordinals::Ordinals;

/// A state that can be merged with the state over other right rows.
#[derive(Clone)]
pub enum Partial {
    Totals(Totals),
    Picked(Picked),
}

/// The best right row so far for each left row.
#[derive(Clone)]
pub struct Picked {
    values: ArrayRef,
    /// The keys by which it is first. Empty if the partial will not be merged.
    keys: Vec<(ArrayRef, SortOptions)>,
    is_found: BooleanBuffer,
}

/// A [`Partial`] that is taking in covers of one batch of right rows.
pub struct Running<'r> {
    call: &'r RangeCall,
    counted: Option<NullBuffer>,
    state: RunningState,
}

enum RunningState {
    Totals { addends: Vec<ExactColumn>, totals: Totals },
    Least { order: Vec<(usize, SortOptions)>, ranks: Ordinals, least: Vec<u128> },
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        self.counts.iter_mut().zip(&other.counts).for_each(|(count, more)| *count += more);
        self.sums.iter_mut().zip(&other.sums).for_each(|(sum, more)| sum.add(more));
    }
}

impl<'r> Running<'r> {
    /// Starts with no right rows for each of `left_rows`. If the right rows are not in input order,
    /// `position` is the column that gives that order.
    pub fn new(
        call: &'r RangeCall,
        right: &RecordBatch,
        position: Option<usize>,
        left_rows: usize,
    ) -> Result<Self> {
        let counted = call.counted(right)?;
        let state = if call.method == Method::Pick {
            let is_extreme = call.order.first().is_some_and(|(column, _)| *column == call.column());
            let options = SortOptions { descending: call.prefers_later(), nulls_first: false };
            let position = position.filter(|_| !is_extreme).map(|column| (column, options));
            let order: Vec<_> = call.order.iter().copied().chain(position).collect();
            let ranks = RangeCall::ranks(&order, right, counted.as_ref())?;
            RunningState::Least { order, ranks, least: vec![NO_RANK; left_rows] }
        } else {
            let addends = call.addends(right, counted.as_ref())?;
            let sums = addends.iter().map(|_| ExactColumn::zeros(left_rows)).collect();
            RunningState::Totals { addends, totals: Totals { counts: vec![0; left_rows], sums } }
        };
        Ok(Self { call, counted, state })
    }

    /// Whether its count is that of all the rows in range, which [`Self::finish`] must be given.
    pub fn shares_count(&self) -> bool {
        self.counted.is_none() && matches!(self.state, RunningState::Totals { .. })
    }

    pub fn add(&mut self, cover: &Cover) {
        match &mut self.state {
            RunningState::Totals { addends, totals } => {
                if let Some(counted) = &self.counted {
                    cover.add(|right| i64::from(counted.is_valid(right)), &mut totals.counts);
                }
                for (addend, sum) in addends.iter().zip(&mut totals.sums) {
                    for (place, digits) in addend.places() {
                        cover.add(|right| digits[right], sum.digits_at(place));
                    }
                }
            }
            RunningState::Least { ranks, least, .. } => {
                let flip = if self.call.prefers_later() { u32::MAX } else { 0 };
                let rank = |right: usize| {
                    u128::from((ranks[right] ^ i64::MIN) as u64) << 32
                        | u128::from(right as u32 ^ flip)
                };
                match &self.counted {
                    None => cover.pick(rank, least),
                    Some(counted) => cover.pick(
                        |right| if counted.is_valid(right) { rank(right) } else { NO_RANK },
                        least,
                    ),
                }
            }
        }
    }

    /// `shared_counts` has each left row's number of rows in range, if this [shares](Self::shares_count)
    /// them.
    pub fn finish(
        self,
        right: &RecordBatch,
        shared_counts: &[i64],
        usage: Usage,
    ) -> Result<Partial> {
        let shares_count = self.shares_count();
        Ok(match self.state {
            RunningState::Totals { mut totals, .. } => {
                if shares_count {
                    totals.counts.copy_from_slice(shared_counts);
                }
                Partial::Totals(totals)
            }
            RunningState::Least { order, least, .. } => {
                let flip = if self.call.prefers_later() { u32::MAX } else { 0 };
                let is_found =
                    BooleanBuffer::collect_bool(least.len(), |left| least[left] != NO_RANK);
                let rows =
                    least.iter().map(|&rank| if rank == NO_RANK { 0 } else { rank as u32 ^ flip });
                let rows = UInt32Array::new(rows.collect(), Some(is_found.clone().into()));
                let column = |column: usize| take(right.column(column), &rows, None);
                let keys = order.iter().filter(|_| usage == Usage::Merged);
                let keys = keys
                    .map(|&(key, options)| Ok((column(key)?, options)))
                    .collect::<Result<_>>()?;
                Partial::Picked(Picked { values: column(self.call.column())?, keys, is_found })
            }
        })
    }
}

/// What is to be done with a partial.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    Finished,
    Merged,
}

impl Partial {
    /// Takes in the partial of the same call and left rows over other right rows.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        match (self, other) {
            (Self::Totals(totals), Self::Totals(more)) => totals.add(more),
            (Self::Picked(best), Self::Picked(other)) => {
                let encoded = |picked: &Picked| {
                    comparable(picked.keys.iter().map(|(key, options)| (key, *options)))
                };
                let ours = encoded(best)?;
                let theirs = encoded(other)?;
                let is_better = |row: usize| {
                    other.is_found.value(row)
                        && (!best.is_found.value(row)
                            || theirs.row(row).data() < ours.row(row).data())
                };
                let is_better =
                    BooleanArray::from(BooleanBuffer::collect_bool(best.values.len(), is_better));
                best.values = zip(&is_better, &other.values, &best.values)?;
                for ((key, _), (other_key, _)) in best.keys.iter_mut().zip(&other.keys) {
                    *key = zip(&is_better, other_key, key)?;
                }
                best.is_found = &best.is_found | &other.is_found;
            }
            _ => unreachable!("a call has one kind of partial"),
        }
        Ok(())
    }

    /// Repeats the partial of one left row for each row that is `chosen`. The others get no rows.
    pub fn spread(&self, chosen: &BooleanBuffer) -> Result<Self> {
        Ok(match self {
            Self::Totals(Totals { counts, sums }) => {
                let spread = |sum: &ExactColumn| {
                    let mut column = ExactColumn::zeros(chosen.len());
                    for (place, digit) in sum.places() {
                        let digits = column.digits_at(place);
                        chosen.set_indices().for_each(|row| digits[row] = digit[0]);
                    }
                    column
                };
                let counts =
                    chosen.iter().map(|is_chosen| if is_chosen { counts[0] } else { 0 }).collect();
                Self::Totals(Totals { counts, sums: sums.iter().map(spread).collect() })
            }
            Self::Picked(Picked { values, keys, is_found }) => {
                let is_found = if is_found.value(0) {
                    chosen.clone()
                } else {
                    BooleanBuffer::new_unset(chosen.len())
                };
                let rows =
                    UInt32Array::new(vec![0; chosen.len()].into(), Some(is_found.clone().into()));
                let keys =
                    keys.iter().map(|(key, options)| Ok((take(key, &rows, None)?, *options)));
                Self::Picked(Picked {
                    values: take(values, &rows, None)?,
                    keys: keys.collect::<Result<_>>()?,
                    is_found,
                })
            }
        })
    }

    pub fn finish(self, call: &RangeCall) -> Result<ArrayRef> {
        match self {
            Self::Totals(totals) => call.of_totals(totals),
            Self::Picked(picked) => call.fitted(&picked.values),
        }
    }
}
