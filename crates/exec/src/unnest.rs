//! `unnest`: a row for each item of a list, or a column for each field of a struct, in order.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeListArray, UInt32Array, UInt64Array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{is_null, nullif, take};
use arrow::datatypes::DataType;
use thence_error::Result;
use thence_functions::exactly;
use thence_runtime::{ready, then};

use crate::batch::BatchColumn;
use crate::context::{BatchSize, ScanContext};
use crate::node::{Batches, Operator};
use crate::rows::conform;
use crate::scan::BATCH_ROWS;
use crate::{Batch, Node};

pub struct Unnest {
    pub lists: Vec<usize>,
    pub structs: Vec<usize>,
}

fn as_list(array: &ArrayRef) -> Result<LargeListArray> {
    let to = match array.data_type() {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            DataType::LargeList(item.clone())
        }
        _ => DataType::new_large_list(DataType::Null, true),
    };
    Ok(exactly(array, &to)?.as_list().clone())
}

fn items(list: &LargeListArray, row: usize) -> Range<u64> {
    if list.is_null(row) {
        0..0
    } else {
        list.offsets()[row] as u64..list.offsets()[row + 1] as u64
    }
}

impl Unnest {
    fn lists(&self, batch: &Batch<'_>) -> Result<Vec<LargeListArray>> {
        self.lists.iter().map(|&column| as_list(&batch.array(column)?)).collect()
    }

    /// Returns each row's number of output rows: the length of its longest list. Shorter lists are
    /// padded with nulls.
    fn lengths(&self, batch: &Batch<'_>) -> Result<Vec<usize>> {
        let lists = self.lists(batch)?;
        Ok((0..batch.rows)
            .map(|row| lists.iter().map(|list| items(list, row).count()).max().unwrap_or(1))
            .collect())
    }

    /// Cuts a batch into pieces that each unnest to a batch of the usual size.
    fn cut<'a>(&self, batch: Batch<'a>) -> Result<Vec<Batch<'a>>> {
        let mut pieces = Vec::new();
        let mut start = 0;
        let mut count = 0;
        for (row, length) in self.lengths(&batch)?.into_iter().enumerate() {
            if length > BATCH_ROWS {
                if start < row {
                    pieces.push(batch.slice(start..row)?);
                }
                pieces.extend(self.cut_lists(&batch.slice(row..row + 1)?, length)?);
                start = row + 1;
                count = 0;
                continue;
            }
            count += length;
            if count >= BATCH_ROWS || row + 1 == batch.rows {
                pieces.push(batch.slice(start..row + 1)?);
                start = row + 1;
                count = 0;
            }
        }
        Ok(pieces)
    }

    /// Copies of one row, each with the next run of its lists' items. The longest has `length`.
    fn cut_lists<'a>(&self, row: &Batch<'a>, length: usize) -> Result<Vec<Batch<'a>>> {
        let lists = self.lists(row)?;
        let piece = |skipped: usize| {
            let mut piece = row.clone();
            for (&column, list) in self.lists.iter().zip(&lists) {
                let item_range = items(list, 0);
                let ends = [skipped, skipped + BATCH_ROWS]
                    .map(|count| item_range.end.min(item_range.start + count as u64) as i64);
                let (field, _, values, _) = list.clone().into_parts();
                let run = LargeListArray::try_new(
                    field,
                    OffsetBuffer::new(ends.to_vec().into()),
                    values,
                    None,
                )?;
                piece.columns[column] = BatchColumn::Array(Arc::new(run));
            }
            Ok(piece)
        };
        (0..length).step_by(BATCH_ROWS).map(piece).collect()
    }

    fn unnest<'a>(&self, mut batch: Batch<'a>) -> Result<Batch<'a>> {
        let lists = self.lists(&batch)?;
        let lengths = self.lengths(&batch)?;
        self.lists
            .iter()
            .for_each(|&column| batch.columns[column] = BatchColumn::absent(batch.rows));
        let rows: UInt32Array = (0u32..)
            .zip(&lengths)
            .flat_map(|(row, &length)| std::iter::repeat_n(row, length))
            .collect();
        let mut batch = batch.take(&rows)?;
        for (&column, list) in self.lists.iter().zip(&lists) {
            let padded = |(row, &length)| {
                items(list, row).map(Some).chain(std::iter::repeat(None)).take(length)
            };
            let item_indices: UInt64Array = lengths.iter().enumerate().flat_map(padded).collect();
            batch.columns[column] = BatchColumn::Array(take(list.values(), &item_indices, None)?);
        }
        for &column in self.structs.iter().rev() {
            let whole = batch.array(column)?;
            let is_null = is_null(&whole)?;
            let fields = whole
                .as_struct()
                .columns()
                .iter()
                .map(|field| nullif(field, &is_null).map(BatchColumn::Array));
            batch.columns.splice(column..=column, fields.collect::<Result<Vec<_>, _>>()?);
        }
        Ok(batch)
    }
}

impl Operator for Unnest {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: ScanContext<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let cut = cx
            .workers
            .run(then(node.inputs[0].scan(cx.with_batches(BatchSize::Small))?, |batch| {
                self.cut(batch)
            }));
        Ok(then(ready(crate::node::flatten(cut)), |batch| conform(self.unnest(batch)?, node)))
    }

    fn step<'a>(
        &self,
        node: &Node,
        batch: Batch<'a>,
        _: &crate::QueryContext,
    ) -> Result<Batch<'a>> {
        conform(self.unnest(batch)?, node)
    }
}
