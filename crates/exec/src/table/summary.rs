//! Counts, sums and extremes of a table by groups, with each segment answering in its cheapest way.
//!
//! A segment gives a *partial*: from its manifest or its bitmaps, from its star-tree, or from its
//! rows. Partials merge in any order. Each group carries its least ordinal, and they come out by
//! that, which is the order of first appearance. If the groups are too many, or a float sum is too wide
//! for its cell, a plain group-by runs.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{concat_batches, filter_record_batch, take_record_batch};
use arrow::datatypes::{DataType, Int64Type, UInt32Type};
use thence_error::Result;
use thence_files::output::MatchedRows;
use thence_functions::order::canonical;
use thence_functions::{decimal_mean, fit_results};
use thence_index::{Fold, Measure, Records, Test};
use thence_kernels::KeyTable;
use thence_kernels::exact::PackedSum;
use thence_runtime::ready;
use thence_store::{Method, Opened, Segment, Wanted};

use super::{Filtering, Goal, Probed, ScanUnit, TableReader};
use crate::accumulation::first_appearances;
use crate::context::ScanContext;
use crate::group::{MAX_GROUPS, in_batches};
use crate::node::{Batches, Operator, flatten};
use crate::{Batch, BatchColumn, Expression, Node, QueryContext, keys, record};

/// A star-tree is skipped if it would read more than this many records and more than half the rows.
const FEW_RECORDS: usize = 1 << 16;

/// One of the query's aggregates.
pub struct Total {
    /// The index of its measure. For a sum, `count` is the index of the count of its values.
    pub value: usize,
    pub count: Option<usize>,
    pub is_mean: bool,
    pub data_type: DataType,
    pub text: String,
}

/// The operator that aggregates a table from partial results.
pub struct Summary {
    pub reading: Arc<TableReader>,
    pub keys: Vec<Expression>,
    pub arguments: Vec<Expression>,
    /// The folds to compute, each over an index into `arguments`, or over whole rows.
    pub measures: Vec<Measure<usize>>,
    pub totals: Vec<Total>,
    /// The plain group-by, which runs if the partials cannot give the result.
    pub otherwise: Node,
}

struct Partial {
    keys: RecordBatch,
    /// Each group's least ordinal, and its cell of each measure. Any further cells mean nothing.
    firsts: Vec<i128>,
    cells: Vec<Vec<i128>>,
}

enum SummaryTask {
    Done(Partial),
    Read(ScanUnit),
}

struct Merged {
    ids: KeyTable,
    keys: Vec<RecordBatch>,
    firsts: Vec<i128>,
    cells: Vec<Vec<i128>>,
}

/// The groups of one batch.
struct GroupedRows {
    /// Each row's group.
    groups: Vec<u32>,
    /// Each group's first row.
    heads: UInt32Array,
    /// Each group's key.
    keys: RecordBatch,
}

fn merge_into(
    cells: &mut Vec<i128>,
    fold: Fold,
    groups: &[u32],
    count: usize,
    more: impl Iterator<Item = i128>,
) {
    cells.resize(count, fold.empty());
    groups
        .iter()
        .zip(more)
        .for_each(|(&group, cell)| cells[group as usize] = fold.merge(cells[group as usize], cell));
}

impl Summary {
    fn is_count(&self) -> bool {
        self.keys.is_empty() && self.measures.iter().all(|measure| *measure == (Fold::Count, None))
    }

    /// Each row's group, and each group's first row and key.
    fn grouped(
        &self,
        batch: &mut Batch<'static>,
        marked: Option<&BooleanBuffer>,
    ) -> Result<GroupedRows> {
        let columns = self.keys.iter().map(|key| key.column_of(batch)).collect::<Result<_>>()?;
        let keyed = Batch { rows: batch.rows, columns, lineage: None };
        let (groups, heads) =
            keys::distinct(&keyed, &(0..self.keys.len()).collect::<Vec<_>>(), marked)?;
        let keys = keyed.take(&heads)?.record()?.columns().iter().map(canonical).collect();
        let keys = record(keys, heads.len())?;
        Ok(GroupedRows { groups, heads, keys })
    }

    fn of_rows(&self, unit: ScanUnit, columns: &[usize], query: &QueryContext) -> Result<Partial> {
        // Folding a row into a group that is thrown away is cheaper than filtering, but computing
        // it might fail.
        let is_in_order = unit.segment.is_in_order();
        let may_mark = self.keys.iter().chain(&self.arguments).all(|expr| expr.column.is_some());
        let filtering = if may_mark { Filtering::MayMark } else { Filtering::Remove };
        let (mut batch, marked) = self.reading.read_some(unit, columns, filtering, query)?;
        let GroupedRows { groups, heads, keys } = self.grouped(&mut batch, marked.as_ref())?;
        let mut firsts = vec![i128::MAX; heads.len() + 1];
        if !self.keys.is_empty() {
            let ordinals = batch.array(self.reading.snapshot.layout().ordinal())?;
            match is_in_order {
                true => {
                    firsts = heads
                        .values()
                        .iter()
                        .map(|&row| ordinals.as_primitive::<Int64Type>().value(row as usize).into())
                        .collect()
                }
                false => Fold::Min.add(&mut firsts, &groups, Some(&ordinals))?,
            }
        }
        let arguments = self
            .arguments
            .iter()
            .map(|argument| argument.column_of(&mut batch)?.array())
            .collect::<Result<Vec<ArrayRef>>>()?;
        let mut cells: Vec<Vec<i128>> = Vec::new();
        // The counts of columns that have no nulls are all the same.
        let mut of_all = None;
        for &(fold, argument) in &self.measures {
            let values = argument.map(|index| arguments[index].as_ref());
            let counts_all =
                fold == Fold::Count && values.is_none_or(|array| array.logical_null_count() == 0);
            let mut measure_cells = vec![fold.empty(); heads.len() + 1];
            match of_all.filter(|_| counts_all) {
                Some(earlier) => measure_cells.clone_from(&cells[earlier]),
                None if counts_all && heads.len() == 1 => {
                    measure_cells[0] =
                        marked.as_ref().map_or(batch.rows, BooleanBuffer::count_set_bits) as i128
                }
                None => fold.add(&mut measure_cells, &groups, values)?,
            }
            of_all = of_all.or(counts_all.then_some(cells.len()));
            cells.push(measure_cells);
        }
        Ok(Partial { keys, firsts, cells })
    }

    /// Returns the indices of the least ordinal and of each measure among a star-tree's measures,
    /// if the tree has them all and every key's columns.
    fn measure_indices_in(&self, tree: &Wanted) -> Option<Vec<usize>> {
        let measure_index = |&(fold, argument): &Measure<usize>| {
            let column =
                argument.map_or(Some(None), |index| self.arguments[index].column.map(Some))?;
            tree.measures.iter().position(|measure| *measure == (fold, column))
        };
        let has_keys =
            self.keys.iter().flat_map(|key| &key.inputs).all(|input| tree.columns.contains(input));
        (tree.method == Method::StarTree && has_keys).then(|| {
            [Some(0)].into_iter().chain(self.measures.iter().map(measure_index)).collect()
        })?
    }

    fn of_tree(
        &self,
        segment: &Segment,
        probed: &Probed,
        index: usize,
        measures: &[usize],
    ) -> Result<Option<Partial>> {
        let reading = &self.reading;
        let dimensions = &self.reading.snapshot.layout().indexes[index].columns;
        let set = |dimension: &usize| {
            probed.test.parts().iter().find_map(|part| {
                if let Test::In(column, set) = part {
                    (column == dimension).then_some(set)
                } else {
                    None
                }
            })
        };
        let verdict = |column, set: &_| reading.snapshot.layout().verdict(segment, column, set);
        let is_sets = |filter_index: usize| {
            reading.filters[filter_index]
                .1
                .given(&verdict)
                .parts()
                .iter()
                .all(|part| matches!(part, Test::In(column, _) if dimensions.contains(column)))
        };
        let open: Vec<&Expression> = probed
            .open
            .iter()
            .filter(|&&filter_index| !is_sets(filter_index))
            .map(|&filter_index| &reading.filters[filter_index].0)
            .collect();
        if open.iter().flat_map(|filter| &filter.inputs).any(|input| !dimensions.contains(input)) {
            return Ok(None);
        }
        let wanted: Vec<bool> = dimensions
            .iter()
            .map(|dimension| {
                self.keys
                    .iter()
                    .chain(open.iter().copied())
                    .any(|expr| expr.inputs.contains(dimension))
            })
            .collect();
        let find = |opened: &Opened| {
            let Opened::Tree(tree, values) = opened else { return Ok(None) };
            let max_records = FEW_RECORDS.max(segment.rows as usize / 2);
            Ok(tree
                .find(
                    &dimensions.iter().map(set).collect::<Vec<_>>(),
                    &wanted,
                    measures,
                    max_records,
                )?
                .map(|records| (records, values.clone())))
        };
        let Some((Records { codes, cells }, values)) = reading.ask(segment, index, find) else {
            return Ok(None);
        };

        let mut batch = reading.blank(cells[0].len());
        for (((&column, codes), values), _) in
            dimensions.iter().zip(codes).zip(values).zip(wanted).filter(|entry| entry.1)
        {
            let nulls = values.nulls().map(|validity| {
                codes.iter().map(|&code| validity.is_valid(code as usize)).collect()
            });
            batch.columns[column] = BatchColumn::Matched(
                MatchedRows::new(vec![values.clone()], values.len()),
                0,
                UInt32Array::new(codes.into(), nulls),
            );
        }
        batch.columns.push(BatchColumn::Array(Arc::new(UInt32Array::from_iter_values(
            0..batch.rows as u32,
        ))));
        for filter in open {
            let keep = filter.test_of(&mut batch)?;
            batch = batch.filter(&keep)?;
        }
        let GroupedRows { groups, heads, keys } = self.grouped(&mut batch, None)?;
        let records = batch.array(batch.columns.len() - 1)?;
        let folds = [Fold::Min].into_iter().chain(self.measures.iter().map(|measure| measure.0));
        let merged = |(fold, cells): (Fold, Vec<i128>)| {
            let mut group_cells = Vec::new();
            let records = records.as_primitive::<UInt32Type>().values();
            merge_into(
                &mut group_cells,
                fold,
                &groups,
                heads.len(),
                records.iter().map(|&record| cells[record as usize]),
            );
            group_cells
        };
        let mut cells: Vec<Vec<i128>> = folds.zip(cells).map(merged).collect();
        let firsts =
            cells.remove(0).into_iter().map(|ordinal| ordinal + i128::from(segment.base)).collect();
        Ok(Some(Partial { keys, firsts, cells }))
    }

    fn work(
        &self,
        segment: &Arc<Segment>,
        trees: &[(usize, Vec<usize>)],
        max_rows: usize,
    ) -> Result<Vec<SummaryTask>> {
        let reading = &self.reading;
        let counted = |rows: u64| {
            Ok(vec![SummaryTask::Done(Partial {
                keys: record(Vec::new(), 1)?,
                firsts: vec![0],
                cells: vec![vec![rows.into()]; self.measures.len()],
            })])
        };
        let Some(probed) = reading.bounded(segment) else { return Ok(Vec::new()) };
        if let Some(rows) =
            self.is_count().then(|| reading.counted(segment, &probed.test)).flatten()
        {
            return counted(rows);
        }
        for (index, measures) in trees {
            if let Some(partial) = self.of_tree(segment, &probed, *index, measures)? {
                return Ok(vec![SummaryTask::Done(partial)]);
            }
        }
        let goal = if self.is_count() { Goal::Count } else { Goal::Rows };
        match reading.indexed(segment, probed, goal) {
            Probed { rows: Some(rows), open, .. } if open.is_empty() && self.is_count() => {
                counted(rows.len())
            }
            probed => Ok(reading
                .units(segment, probed, max_rows)?
                .into_iter()
                .map(SummaryTask::Read)
                .collect()),
        }
    }

    /// Merges one partial, and returns whether the groups are still few enough.
    fn merge(
        &self,
        merged: &mut Merged,
        Partial { keys, firsts, cells }: Partial,
        query: &QueryContext,
    ) -> Result<bool> {
        let known = merged.ids.count();
        let groups = merged.ids.intern(&keys::whole(keys.columns(), keys.num_rows())?);
        let count = merged.ids.count();
        if count > known {
            merged.keys.push(filter_record_batch(&keys, &first_appearances(&groups, known))?);
        }
        merge_into(&mut merged.firsts, Fold::Min, &groups, count, firsts.into_iter());
        for ((merged_cells, more), (fold, _)) in
            merged.cells.iter_mut().zip(cells).zip(&self.measures)
        {
            merge_into(merged_cells, *fold, &groups, count, more.into_iter());
        }
        Ok(count <= MAX_GROUPS
            && 2 * merged.ids.memory() + 16 * count * (1 + merged.cells.len())
                <= query.table_bytes())
    }

    fn total(
        &self,
        Total { value, count, is_mean, data_type, text }: &Total,
        cells: &[Vec<i128>],
        order: &[u32],
    ) -> Result<ArrayRef> {
        let (fold, argument) = self.measures[*value];
        let column = argument.map_or(&DataType::Int64, |index| &self.arguments[index].data_type);
        let pairs = order.iter().map(|&group| {
            (
                cells[*value][group as usize],
                count.map_or(1, |measure| cells[measure][group as usize]),
            )
        });
        let pairs = pairs.map(|pair| Some(pair).filter(|(_, count)| *count > 0));
        let array: ArrayRef = match (is_mean, data_type, column) {
            (false, ..) if fold == Fold::Count => {
                Arc::new(pairs.map(|pair| Some(pair?.0 as i64)).collect::<Int64Array>())
            }
            (false, ..) => fold.array(pairs.map(|pair| Some(pair?.0)), column)?,
            (true, _, DataType::Decimal128(_, scale)) => {
                let mean =
                    |(sum, count): (i128, i128)| decimal_mean(sum as f64, count as u64, *scale);
                Arc::new(pairs.map(|pair| mean(pair?)).collect::<Float64Array>())
            }
            _ => {
                let mean = |(sum, count): (i128, i128)| {
                    let is_packed = fold == Fold::FloatSum;
                    let sum = if is_packed { PackedSum(sum).float()? } else { sum as f64 };
                    Some(sum / count as f64)
                };
                Arc::new(pairs.map(|pair| mean(pair?)).collect::<Float64Array>())
            }
        };
        fit_results(&canonical(&array), data_type, text)
    }
}

impl Operator for Summary {
    fn scan<'s, 'a>(&'a self, _: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let layout = self.reading.snapshot.layout();
        let query = cx.query;
        let indexes =
            layout.indexes.iter().enumerate().filter(|_| self.reading.snapshot.uses_indexes);
        let mut trees: Vec<_> = indexes
            .filter_map(|(index, tree)| Some((index, self.measure_indices_in(tree)?)))
            .collect();
        trees.sort_by_key(|(index, _)| layout.indexes[*index].columns.len());
        let inputs =
            self.keys.iter().chain(&self.arguments).flat_map(|expr| expr.inputs.iter().copied());
        let columns: Vec<usize> =
            inputs.chain((!self.keys.is_empty()).then(|| layout.ordinal())).collect();

        let merged = Merged {
            ids: KeyTable::default(),
            keys: Vec::new(),
            firsts: Vec::new(),
            cells: vec![Vec::new(); self.measures.len()],
        };
        let merged = std::cell::RefCell::new(merged);
        let is_small = std::cell::Cell::new(true);
        let max_rows = self.reading.unit_rows(query, columns.len());
        let add = |partial| {
            self.merge(&mut merged.borrow_mut(), partial, query)
                .map(|fits| is_small.set(is_small.get() && fits))
        };
        // A partial that needs no rows is merged on this thread, as a worker would take longer to
        // wake.
        let unit = |work| match work {
            Ok(SummaryTask::Done(partial)) => add(partial).err().map(Err),
            Ok(SummaryTask::Read(unit)) => Some(Ok(unit)),
            Err(error) => Some(Err(error)),
        };
        let units = flatten(
            self.reading.segments.iter().map(|segment| self.work(segment, &trees, max_rows)),
        )
        .take_while(|_| is_small.get())
        .filter_map(unit);
        query.pool.for_each(units, |unit| self.of_rows(unit, &columns, query), add)?;
        let is_too_wide = |((fold, _), cells): (&Measure<usize>, &Vec<i128>)| {
            *fold == Fold::FloatSum && cells.iter().any(|&cell| PackedSum(cell).float().is_none())
        };
        if !is_small.get() || self.measures.iter().zip(&merged.borrow().cells).any(is_too_wide) {
            drop(merged);
            return self.otherwise.scan(cx);
        }

        let Merged { keys, mut firsts, mut cells, .. } = merged.into_inner();
        if self.keys.is_empty() {
            firsts.resize(1, 0);
            cells
                .iter_mut()
                .zip(&self.measures)
                .for_each(|(measure_cells, (fold, _))| measure_cells.resize(1, fold.empty()));
        } else if keys.is_empty() {
            return Ok(ready(std::iter::empty()));
        }
        let mut order: Vec<u32> = (0..firsts.len() as u32).collect();
        order.sort_unstable_by_key(|&group| firsts[group as usize]);
        let keys = match self.keys.is_empty() {
            true => Vec::new(),
            false => take_record_batch(
                &concat_batches(keys[0].schema_ref(), &keys)?,
                &UInt32Array::from(order.clone()),
            )?
            .columns()
            .to_vec(),
        };
        let totals = self.totals.iter().map(|total| self.total(total, &cells, &order));
        Ok(in_batches(record(
            keys.into_iter().map(Ok).chain(totals).collect::<Result<_>>()?,
            order.len(),
        )?))
    }

    fn holds_table(&self) -> bool {
        true
    }
}
