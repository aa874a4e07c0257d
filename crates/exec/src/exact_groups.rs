//! Float sums, means, moments and regressions by group. They are exact until they are finished, so
//! they have the same bits however the rows are ordered or split.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryBuilder, BooleanArray};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use datafusion_common::{Result, ScalarValue, internal_err, not_impl_err};
use datafusion_expr::{Accumulator, EmitTo, GroupsAccumulator};
use datafusion_physical_expr::aggregate::AggregateFunctionExpr;
use thence_functions::{PARTIAL_SUM, SUM_OF_PARTIALS};
use thence_kernels::exact::{BinnedSums, GroupSums};

use crate::moments;

#[derive(Clone, Debug)]
pub struct ExactGroups {
    name: String,
    counts: Vec<i64>,
    /// The sums, in the order of [`moments`].
    sums: Vec<GroupSums>,
}

/// Calls `add` with each row that `counted` has, and its group.
#[inline]
fn each(groups: &[usize], counted: Option<&NullBuffer>, mut add: impl FnMut(usize, usize)) {
    match counted {
        None => groups.iter().enumerate().for_each(|(row, &group)| add(row, group)),
        Some(counted) => counted.valid_indices().for_each(|row| add(row, groups[row])),
    }
}

impl ExactGroups {
    /// Returns `None` unless `function`, whose first argument has the type `given`, is such a
    /// statistic of floats.
    pub fn of(function: &AggregateFunctionExpr, given: &DataType) -> Option<Self> {
        let name = function.fun().name();
        let count = match name {
            PARTIAL_SUM | SUM_OF_PARTIALS => 1,
            _ => moments::count_sums(name)
                .filter(|_| !function.is_distinct() && given.is_floating())?,
        };
        let sums = (0..count).map(|_| GroupSums::default()).collect();
        Some(Self { name: name.to_owned(), counts: Vec::new(), sums })
    }

    /// Takes up the states of an earlier checkpoint, which has rounded means and spreads in the layout
    /// of the function `name`.
    fn merge_all_rounded(
        &mut self,
        name: &str,
        states: &[ArrayRef],
        groups: &[usize],
    ) -> Result<()> {
        let columns = states.iter().map(|column| cast(column, &DataType::Float64));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        for (row, &group) in groups.iter().enumerate() {
            let float = |column: &ArrayRef| {
                column.is_valid(row).then(|| column.as_primitive::<Float64Type>().value(row))
            };
            if let Some(state) = columns.iter().map(float).collect::<Option<Vec<f64>>>() {
                self.merge_rounded(name, group, &state)?;
            }
        }
        Ok(())
    }

    fn merge_rounded(&mut self, name: &str, group: usize, state: &[f64]) -> Result<()> {
        let mut add = |sum: usize, terms: &[&[f64]]| {
            terms.iter().for_each(|factors| match **factors {
                [only] => self.sums[sum].add(group, only),
                _ => self.sums[sum].add_product(group, factors),
            })
        };
        let count = match (name, state) {
            ("sum", &[sum]) => {
                add(0, &[&[sum]]);
                1.0
            }
            ("avg", &[n, sum]) => {
                add(0, &[&[sum]]);
                n
            }
            ("corr", &[n, y, x, xy, yy, xx, ref origins @ ..]) => {
                // The sums are measured from these values, or from zero.
                let [y0, x0] = origins.try_into().unwrap_or([0.0; 2]);
                add(0, &[&[y], &[n, y0]]);
                add(1, &[&[yy], &[2.0, y0, y], &[n, y0, y0]]);
                add(2, &[&[x], &[n, x0]]);
                add(3, &[&[xx], &[2.0, x0, x], &[n, x0, x0]]);
                add(4, &[&[xy], &[y0, x], &[x0, y], &[n, x0, y0]]);
                n
            }
            ("skewness", &[n, y, yy, yyy]) => {
                add(0, &[&[n, y]]);
                add(1, &[&[yy], &[n, y, y]]);
                add(2, &[&[yyy], &[3.0, y, yy], &[n, y, y, y]]);
                n
            }
            (_, &[n, y, yy]) => {
                add(0, &[&[n, y]]);
                add(1, &[&[yy], &[n, y, y]]);
                n
            }
            (_, &[n, y, x, xy] | &[n, x, y, _, _, xy]) => {
                let [xx, yy] = if let &[.., _, _, xx, yy, _] = state { [xx, yy] } else { [0.0; 2] };
                add(0, &[&[n, y]]);
                add(1, &[&[yy], &[n, y, y]]);
                add(2, &[&[n, x]]);
                add(3, &[&[xx], &[n, x, x]]);
                add(4, &[&[xy], &[n, x, y]]);
                n
            }
            _ => return internal_err!("the saved state of {} has an unknown layout", self.name),
        };
        self.counts[group] += count as i64;
        Ok(())
    }

    fn merge_saved(&mut self, group: usize, saved: &[u8]) -> Option<()> {
        let (count, mut rest) = saved.split_first_chunk()?;
        self.counts[group] += i64::from_le_bytes(*count);
        self.sums.iter_mut().try_for_each(|sums| sums.merge(group, &mut rest))
    }
}

impl GroupsAccumulator for ExactGroups {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        keep: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        if self.name == SUM_OF_PARTIALS {
            return self.merge_batch(values, groups, count);
        }
        let kept = keep.map(|keep| {
            let (truths, nulls) = keep.clone().into_parts();
            NullBuffer::new(nulls.map_or(truths.clone(), |nulls| &truths & nulls.inner()))
        });
        let counted = values.iter().fold(kept, |counted, values| {
            NullBuffer::union(counted.as_ref(), values.logical_nulls().as_ref())
        });
        let counted = counted.as_ref().filter(|counted| counted.null_count() > 0);
        let floats = values.iter().map(|values| cast(values, &DataType::Float64));
        let floats = floats.collect::<Result<Vec<_>, _>>()?;
        let [ys, xs] = [0, floats.len() - 1]
            .map(|index| &floats[index].as_primitive::<Float64Type>().values()[..]);

        self.counts.resize(count, 0);
        let (first, rest) = self.sums.split_first_mut().expect("there is a sum");
        let counts = &mut self.counts[..];
        each(groups, counted, |_, group| counts[group] += 1);
        match (BinnedSums::new(first, ys, count), counted) {
            (Some(bins), None) => bins.add_all(groups.iter().copied().zip(ys.iter().copied())),
            (Some(bins), Some(counted)) => {
                bins.add_all(counted.valid_indices().map(|row| (groups[row], ys[row])));
            }
            (None, _) => each(groups, counted, |row, group| first.add(group, ys[row])),
        }
        let mut add_products = |sum: usize, ones: &[f64], others: &[f64]| {
            let sums = &mut rest[sum - 1];
            each(groups, counted, |row, group| sums.add_pair(group, ones[row], others[row]));
        };
        match values.len() {
            1 if matches!(self.name.as_str(), "sum" | "avg" | PARTIAL_SUM) => {}
            1 => add_products(1, ys, ys),
            _ => {
                add_products(1, ys, ys);
                add_products(3, xs, xs);
                add_products(4, xs, ys);
                each(groups, counted, |row, group| rest[1].add(group, xs[row]));
            }
        }
        if let [_, cubes] = rest {
            each(groups, counted, |row, group| cubes.add_product(group, &[ys[row]; 3]));
        }
        Ok(())
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        let name = match self.name.as_str() {
            PARTIAL_SUM => return Ok(self.state(emit_to)?.remove(0)),
            SUM_OF_PARTIALS => "sum",
            name => name,
        };
        let counts = std::mem::take(&mut self.counts);
        let sums = self.sums.iter_mut().map(|sums| std::mem::take(sums).finish(counts.len()));
        Ok(Arc::new(moments::finish(name, &counts, &sums.collect::<Vec<_>>())))
    }

    fn state(&mut self, _: EmitTo) -> Result<Vec<ArrayRef>> {
        let mut states = BinaryBuilder::new();
        let mut bytes = Vec::new();
        for (group, count) in self.counts.iter().enumerate() {
            bytes.clear();
            bytes.extend(count.to_le_bytes());
            self.sums.iter().for_each(|sums| sums.save(group, &mut bytes));
            states.append_value(&bytes);
        }
        Ok(vec![Arc::new(states.finish())])
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.counts.resize(count, 0);
        if let Some(saved) = states[0].as_binary_opt::<i32>() {
            let merge = |(saved, &group): (Option<&[u8]>, _)| {
                saved.map_or(Some(()), |saved| self.merge_saved(group, saved))
            };
            let merged = saved.iter().zip(groups).try_for_each(merge);
            return merged.map_or_else(|| internal_err!("a saved sum is damaged"), Ok);
        }
        self.merge_all_rounded(&self.name.clone(), states, groups)
    }

    fn convert_to_state(&self, _: &[ArrayRef], _: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        not_impl_err!("rows are always added to their groups")
    }

    fn size(&self) -> usize {
        8 * self.counts.capacity() + self.sums.iter().map(GroupSums::bytes).sum::<usize>()
    }
}

/// An exact statistic of one group, which can be read as its rows come.
#[derive(Debug)]
pub struct ExactGroup(pub ExactGroups);

impl ExactGroup {
    fn first(array: &ArrayRef) -> Result<ScalarValue> {
        ScalarValue::try_from_array(array, 0)
    }
}

impl Accumulator for ExactGroup {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.update_batch(values, &vec![0; values[0].len()], None, 1)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.0.counts.resize(1, 0);
        Self::first(&self.0.clone().evaluate(EmitTo::All)?)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.0.counts.resize(1, 0);
        self.0.state(EmitTo::All)?.iter().map(Self::first).collect()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let groups = vec![0; states[0].len()];
        // A rounded `corr` of one group has means and spreads, where that of many has sums.
        if let ("corr", [n, y, yy, x, xx, xy]) = (self.0.name.as_str(), states) {
            self.0.counts.resize(1, 0);
            return self.0.merge_all_rounded(
                "regr_sxy",
                &[n, x, y, xx, yy, xy].map(Arc::clone),
                &groups,
            );
        }
        self.0.merge_batch(states, &groups, 1)
    }

    fn size(&self) -> usize {
        self.0.size()
    }
}
