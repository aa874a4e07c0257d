//! Window functions that share a `PARTITION BY` and an `ORDER BY`. Rows keep their input order.
//!
//! The input waits in a spool. Only the columns that the functions read are dealt into buckets by
//! partition, and the results are dealt back to the batches that they belong to. Each partition
//! must fit in memory.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{SortOptions, concat, partition, take};
use arrow::datatypes::{DataType, SchemaRef, UInt64Type};
use datafusion_physical_expr::window::WindowExpr;
use thence_files::{Buckets, Result, Task, batch_of, then};
use thence_kernels::Keys;

use super::accumulation::fitted;
use super::batch::Column;
use super::expression::as_expected;
use super::job::too_large;
use super::keys::{self, canonical};
use super::node::{Batches, Operator};
use super::sorter::sort;
use super::spool::{self, Spool};
use super::{Batch, Cx, Job, Node};
use crate::error::Ours;

/// Bytes for each row of a bucket, beyond two copies of it, while it is sorted and computed.
const WORK_BYTES: usize = 56;

pub struct Window {
    /// The columns that the functions read: the partition's, the order's, then the arguments.
    pub columns: Vec<usize>,
    pub schema: SchemaRef,
    pub partitions: usize,
    pub order: Vec<SortOptions>,
    pub functions: Vec<(Arc<dyn WindowExpr>, DataType)>,
    /// For each function, the rows that count.
    pub filters: Vec<Option<Arc<dyn datafusion_physical_expr::PhysicalExpr>>>,
    /// How many columns the input has, before those computed for the functions.
    pub width: usize,
}

impl Window {
    fn keys(&self, narrow: &Batch<'_>) -> Result<Keys> {
        keys::whole(&narrow.arrays(0..self.partitions)?, narrow.rows)
    }

    /// Adds the results for some whole partitions, each with its row's number, to `results`.
    fn compute(&self, mut narrow: RecordBatch, results: &Buckets<'_>) -> Result<()> {
        let options = std::iter::repeat_n(SortOptions::default(), self.partitions)
            .chain(self.order.iter().copied());
        let keys: Vec<_> = options.enumerate().collect();
        if !keys.is_empty() {
            narrow = sort(&narrow, &keys, usize::MAX)?;
        }
        let mut arrays = narrow.columns().to_vec();
        arrays[..keys.len()].iter_mut().for_each(|array| *array = canonical(array));
        let input = as_expected(&arrays, narrow.num_rows(), &self.schema)?;
        let ranges = match self.partitions {
            0 => std::iter::once(0..input.num_rows()).collect(),
            count => partition(&arrays[..count])?.ranges(),
        };
        let computed = |(function, to): &(Arc<dyn WindowExpr>, DataType)| {
            let each = ranges
                .iter()
                .map(|rows| function.evaluate(&input.slice(rows.start, rows.len())).ours());
            let each = each.collect::<Result<Vec<_>>>()?;
            fitted(
                &concat(&each.iter().map(AsRef::as_ref).collect::<Vec<_>>())?,
                to,
                function.name(),
            )
        };
        let mut arrays = self.functions.iter().map(computed).collect::<Result<Vec<_>>>()?;
        let numbers = spool::numbers(&narrow).as_primitive::<UInt64Type>().values();
        arrays.push(Arc::new(UInt32Array::from_iter_values(
            numbers.iter().map(|&number| number as u32),
        )));
        let batches: Vec<u32> = numbers.iter().map(|number| (number >> 32) as u32).collect();
        results.add(results.scatter(&batch_of(arrays)?, &batches)?);
        Ok(())
    }

    fn deal<'a>(
        &self,
        narrow: Batches<'_, 'a>,
        (bytes, round): (usize, u64),
        results: &Buckets<'_>,
        job: &'a Job,
    ) -> Result<()> {
        let count = (bytes >> 22).min(256).max(bytes / job.piece_bytes().max(1)).clamp(8, 4_096);
        let buckets = spool::deal(narrow, |batch| self.keys(batch), (count, round), job)?;
        let work = |bucket| buckets.size(bucket).1 * 2 + buckets.size(bucket).0 * WORK_BYTES;
        let compute = |bucket| {
            buckets.read(bucket, usize::MAX).try_for_each(|narrow| self.compute(narrow?, results))
        };
        let (small, large): (Vec<_>, Vec<_>) =
            (0..count).partition(|&bucket| work(bucket) <= 3 * job.piece_bytes());
        job.pool.for_each(small.into_iter().map(Ok), compute, Ok)?;
        for bucket in large {
            if !spool::has_one_key(&buckets, bucket, |batch| self.keys(batch))? {
                let again = then(spool::read(&buckets, bucket, job.piece_bytes() / 4), |batch| {
                    Ok(batch.into())
                });
                self.deal(again, (work(bucket), round + 1), results, job)?;
            } else if work(bucket) <= job.pool.resources.memory {
                compute(bucket)?;
            } else {
                let what = format!("a window's partition of {} rows", buckets.size(bucket).0);
                return Err(too_large(&what, "PARTITION BY more finely"));
            }
        }
        Ok(())
    }
}

impl Operator for Window {
    fn scan<'s, 'a>(&'a self, node: &'a Node, cx: Cx<'s, 'a>) -> Result<Batches<'s, 'a>> {
        let (job, cx) = (cx.job, cx.coarse(true));
        let spool = Spool::new(node.inputs[0].scan(cx.coarse(false))?, job)?;
        let narrow = then(spool.scan(cx), |batch: Batch<'a>| {
            Ok(Batch::new(batch.arrays(self.columns.iter().copied())?, batch.rows))
        });
        let (results, rows) = (Arc::new(Buckets::new(&job.allowance)), spool.size().rows as usize);
        self.deal(
            spool::numbered(narrow),
            (rows * (24 * self.columns.len() + WORK_BYTES), 0),
            &results,
            job,
        )?;

        Ok(Box::new(spool.scan(cx).enumerate().map(move |(number, task)| {
            let (task, results) = (task?, results.clone());
            Ok(Box::new(move || {
                let mut batch = task()?;
                let found =
                    results.read(number, usize::MAX).next().expect("a spool has no empty batch")?;
                let (rows, values): (&ArrayRef, _) =
                    found.columns().split_last().expect("it has the rows");
                let mut places = vec![0; batch.rows];
                (0..)
                    .zip(rows.as_primitive::<arrow::datatypes::UInt32Type>().values())
                    .for_each(|(place, &row)| places[row as usize] = place);
                let places = UInt32Array::from(places);
                batch.columns.truncate(self.width);
                for values in values {
                    batch.columns.push(Column::Array(take(values, &places, None)?));
                }
                Ok(batch)
            }) as Task<'a, Batch<'a>>)
        })))
    }
}
