//! Searches a batch of right rows for a batch of left rows, one *window* at a time. A window is the
//! calls that have the same bounds, between the join's and their `FILTER`'s.

use std::borrow::Cow;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::take;
use thence_error::Result;
use thence_kernels::ranges::{Bound, Cover, RangeSearch, Selection};
use thence_kernels::{KeyTable, RowsByKey};
use thence_plan::logical::{Comparison, Method};
use thence_runtime::cancellation::check_cancelled;

use super::call::RangeCall;
use super::partial::{Partial, Running, Usage};
use super::partitioning::keys_of;
use crate::expression::truths;
use crate::ordinals::{self, BoundScale, NEVER, NOTHING, Operand, Ordinals};

/// A bound, as columns of the partitioned rows.
#[derive(Clone, Copy, PartialEq)]
pub struct BoundColumns {
    pub comparison: Comparison,
    pub left: Operand<usize>,
    pub right: Operand<usize>,
}

pub struct RangeWindow {
    /// Indices into [`RangeWindows::bounds`].
    pub bounds: Vec<usize>,
    /// A left column that must be true for a row to have any right row.
    pub gate: Option<usize>,
    pub calls: Vec<RangeCall>,
}

/// All the windows of one join.
#[derive(Default)]
pub struct RangeWindows {
    /// The left rows are sorted by the first.
    pub bounds: Vec<BoundColumns>,
    pub windows: Vec<RangeWindow>,
}

/// Each call's results for a batch of left rows, in the order of the join's columns.
pub struct Results(pub Vec<ArrayRef>);

/// A bound's values and limits on two batches.
#[derive(Clone)]
pub struct BoundOrdinals {
    pub values: Ordinals,
    pub limits: Ordinals,
}

/// A batch of each side, grouped by key.
pub struct RangeSides<'s> {
    windows: &'s RangeWindows,
    left: &'s RecordBatch,
    right: &'s RecordBatch,
    lefts: RowsByKey,
    rights: RowsByKey,
    bounds: Vec<BoundOrdinals>,
}

/// The rows and the bounds of one window.
#[derive(Clone)]
pub struct WindowSearch<'w> {
    left_rows: usize,
    right: &'w RecordBatch,
    lefts: Cow<'w, RowsByKey>,
    rights: Cow<'w, RowsByKey>,
    /// Each bound, with its axis.
    bounds: Vec<(usize, BoundOrdinals)>,
}

pub fn arrays(operand: &Operand<usize>, rows: &RecordBatch) -> Result<Operand<ArrayRef>> {
    operand.try_map(|&column| Ok(rows.column(column).clone()))
}

impl BoundColumns {
    /// Whether both bounds give each right row the same value.
    fn has_values_of(&self, other: &Self) -> bool {
        self.right == other.right && self.comparison.is_upper == other.comparison.is_upper
    }
}

impl RangeWindows {
    pub fn count_calls(&self) -> usize {
        self.windows.iter().map(|window| window.calls.len()).sum()
    }

    /// Puts in order the results that `of_window` gives for the calls of each window.
    pub fn gathered(
        &self,
        mut of_window: impl FnMut(usize, &RangeWindow) -> Result<Vec<ArrayRef>>,
    ) -> Result<Results> {
        let mut results = Vec::new();
        for (index, window) in self.windows.iter().enumerate() {
            results
                .extend(window.calls.iter().map(|call| call.output).zip(of_window(index, window)?));
        }
        results.sort_by_key(|(output, _)| *output);
        Ok(Results(results.into_iter().map(|(_, values)| values).collect()))
    }

    /// The results for a left row with no right rows.
    pub fn of_nothing(&self) -> Result<Results> {
        self.gathered(|_, window| window.calls.iter().map(RangeCall::of_nothing).collect())
    }

    pub fn results(&self, sides: &RangeSides<'_>) -> Result<Results> {
        self.gathered(|_, window| {
            let search = sides.search(window)?;
            let mut partials = search.partials(window, None, Usage::Finished)?.into_iter();
            let result = |call: &RangeCall| match call.is_holistic() {
                true => search.holistic(call),
                false => partials.next().expect("it has one for each").finish(call),
            };
            window.calls.iter().map(result).collect()
        })
    }

    pub fn ordinals(&self, left: &RecordBatch, right: &RecordBatch) -> Result<Vec<BoundOrdinals>> {
        let mut scales = Vec::<(BoundColumns, BoundScale, Ordinals)>::new();
        let of_bound = |bound: &BoundColumns| {
            let is_alike = |other: &BoundColumns| {
                other.right == bound.right && other.comparison == bound.comparison
            };
            let index =
                scales.iter().position(|(other, ..)| is_alike(other)).unwrap_or(scales.len());
            if index == scales.len() {
                let (scale, values) =
                    BoundScale::of(bound.comparison, &arrays(&bound.right, right)?)?;
                scales.push((*bound, scale, values));
            }
            let (_, scale, values) = &scales[index];
            Ok(BoundOrdinals {
                values: values.clone(),
                limits: scale.limits(&arrays(&bound.left, left)?)?,
            })
        };
        self.bounds.iter().map(of_bound).collect()
    }
}

impl RangeWindow {
    /// The left rows that pass the gate.
    pub fn open_rows(&self, left: &RecordBatch) -> Result<BooleanBuffer> {
        self.gate
            .map_or(Ok(BooleanBuffer::new_set(left.num_rows())), |gate| truths(left.column(gate)))
    }
}

impl<'s> RangeSides<'s> {
    pub fn new(
        windows: &'s RangeWindows,
        left: &'s RecordBatch,
        right: &'s RecordBatch,
    ) -> Result<Self> {
        let mut keys = KeyTable::default();
        let left_ids = keys.intern(&keys_of(left));
        let mut lefts = RowsByKey::new(&left_ids, keys.count());
        let rights = RowsByKey::new(&keys.find(&keys_of(right)), keys.count());
        let bounds = windows.ordinals(left, right)?;
        bounds.first().into_iter().for_each(|first| lefts.sort_by(&first.limits));
        Ok(Self { windows, left, right, lefts, rights, bounds })
    }

    pub fn search(&self, window: &RangeWindow) -> Result<WindowSearch<'_>> {
        let mut search = WindowSearch {
            left_rows: self.left.num_rows(),
            right: self.right,
            lefts: Cow::Borrowed(&self.lefts),
            rights: Cow::Borrowed(&self.rights),
            bounds: Vec::new(),
        };
        if window.gate.is_some() {
            let open = window.open_rows(self.left)?;
            search.keep_lefts(|left| open.value(left));
        }
        let mut kept = Vec::<&BoundColumns>::new();
        for &index in &window.bounds {
            let bound = &self.windows.bounds[index];
            let BoundOrdinals { values, limits } = &self.bounds[index];
            // A null meets nothing, and would break the order that the other rows have.
            if bound.right.waiver.is_none()
                && self.left.column(bound.left.value).logical_null_count() > 0
            {
                search.keep_lefts(|left| limits[left] != NOTHING);
            }
            if bound.left.waiver.is_none()
                && self.right.column(bound.right.value).logical_null_count() > 0
            {
                search.keep_rights(|right| values[right] != NEVER);
            }
            // A short window within a long one needs only the tighter limit.
            if let Some(twin) = kept.iter().position(|other| other.has_values_of(bound)) {
                let tighter = &mut search.bounds[twin].1.limits;
                *tighter = tighter.iter().zip(limits).map(|(one, other)| *one.min(other)).collect();
            } else {
                kept.push(bound);
                search.bounds.push((bound.right.value, self.bounds[index].clone()));
            }
        }
        Ok(search)
    }
}

impl<'w> WindowSearch<'w> {
    /// The search of one left row that has all of `right` in range.
    pub fn of_all(right: &'w RecordBatch) -> Self {
        let one_key = |rows: usize| Cow::Owned(RowsByKey::new(&vec![0; rows], 1));
        Self {
            left_rows: 1,
            right,
            lefts: one_key(1),
            rights: one_key(right.num_rows()),
            bounds: Vec::new(),
        }
    }

    pub fn keep_lefts(&mut self, keep: impl Fn(usize) -> bool) {
        self.lefts = Cow::Owned(self.lefts.filtered(keep));
    }

    pub fn keep_rights(&mut self, keep: impl Fn(usize) -> bool) {
        self.rights = Cow::Owned(self.rights.filtered(keep));
    }

    fn with_kernel<T>(&self, work: impl FnOnce(RangeSearch<'_>) -> T) -> T {
        let bounds = self.bounds.iter().map(|(axis, bound)| Bound {
            axis: *axis,
            values: &bound.values,
            limits: &bound.limits,
        });
        work(RangeSearch {
            bounds: &bounds.collect::<Vec<_>>(),
            lefts: &self.lefts,
            rights: &self.rights,
        })
    }

    /// Each left row's number of right rows.
    pub fn counts(&self) -> Result<Vec<i64>> {
        let mut counts = vec![0; self.left_rows];
        self.with_kernel(|search| {
            search.cover(|cover| {
                cover.add(|_| 1, &mut counts);
                check_cancelled()
            })
        })?;
        Ok(counts)
    }

    /// Feeds `running` the covers that `cover` finds.
    fn run(
        &self,
        mut running: Vec<Running<'_>>,
        usage: Usage,
        cover: impl FnOnce(RangeSearch<'_>, &mut dyn FnMut(&Cover) -> Result<()>) -> Result<()>,
    ) -> Result<Vec<Partial>> {
        let mut counts =
            vec![0; if running.iter().any(Running::shares_count) { self.left_rows } else { 0 }];
        let mut visit = |cover: &Cover| {
            if !counts.is_empty() {
                cover.add(|_| 1, &mut counts);
            }
            running.iter_mut().for_each(|call| call.add(cover));
            check_cancelled()
        };
        self.with_kernel(|search| cover(search, &mut visit))?;
        running.into_iter().map(|call| call.finish(self.right, &counts, usage)).collect()
    }

    /// The partials of the window's calls that are not holistic. See [`Running::new`] for `position`.
    pub fn partials(
        &self,
        window: &RangeWindow,
        position: Option<usize>,
        usage: Usage,
    ) -> Result<Vec<Partial>> {
        let calls = window.calls.iter().filter(|call| !call.is_holistic());
        let running = calls.map(|call| Running::new(call, self.right, position, self.left_rows));
        let running = running.collect::<Result<Vec<_>>>()?;
        if running.is_empty() {
            Ok(Vec::new())
        } else {
            self.run(running, usage, |search, visit| search.cover(visit))
        }
    }

    /// The partial of a call over distinct values, whose [identities](ordinals::identities) these are.
    /// Every right row of the search must count.
    pub fn distinct(&self, call: &RangeCall, identities: &[i64]) -> Result<Partial> {
        let running = vec![Running::new(call, self.right, None, self.left_rows)?];
        let cover = |search: RangeSearch<'_>, visit: &mut dyn FnMut(&Cover) -> Result<()>| {
            search.cover_distinct(identities, visit)
        };
        Ok(self.run(running, Usage::Merged, cover)?.remove(0))
    }

    /// Returns two values of a call's argument for each left row: those that have the `ranks` that it
    /// asks for, or else nulls. Every right row of the search must count.
    pub fn select(
        &self,
        call: &RangeCall,
        ranks: impl Fn(usize) -> [Option<u32>; 2],
    ) -> Result<ArrayRef> {
        let values = self.right.column(call.column());
        let wanted = |left: u32| {
            let selection = move |(nth, rank): (u32, Option<u32>)| {
                Some(Selection { left, rank: rank?, slot: 2 * left + nth })
            };
            (0..).zip(ranks(left as usize)).filter_map(selection)
        };
        let mut rows = vec![None; 2 * self.left_rows];
        let found = |slot: u32, right: u32| rows[slot as usize] = Some(right);
        let order = ordinals::in_order(values)?;
        self.with_kernel(|search| search.select(&order, wanted, found, check_cancelled))?;
        Ok(take(values, &UInt32Array::from(rows), None)?)
    }

    /// The results of a holistic call.
    pub fn holistic(&self, call: &RangeCall) -> Result<ArrayRef> {
        let mut search = self.clone();
        let counted = call.counted(self.right)?;
        counted
            .iter()
            .for_each(|counted: &NullBuffer| search.keep_rights(|right| counted.is_valid(right)));
        if call.method != Method::Quantile {
            return search
                .distinct(call, &ordinals::identities(self.right.column(call.column()))?)?
                .finish(call);
        }
        let counts = search.counts()?;
        let quantile = call.quantile()?;
        let ranks = |left: usize| {
            quantile
                .ranks(counts[left] as usize)
                .map_or([None; 2], |ranks| ranks.map(|rank| Some(rank as u32)))
        };
        call.of_neighbours(&counts, &search.select(call, ranks)?)
    }
}
