//! An aggregate of one group whose values do not fit in memory.
//!
//! The values are sorted on disk, and the aggregate's own accumulator is given only those that
//! decide it: the middle ones for a median or a quantile, the commonest for a mode, and one of each for
//! `DISTINCT`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, RecordBatch, UInt32Array};
use arrow::compute::{
    SortOptions, and, concat, filter_record_batch, is_not_null, partition, take_record_batch,
};
use arrow::datatypes::{DataType, Float64Type, UInt64Type};
use datafusion_common::ScalarValue;
use thence_error::Result;
use thence_functions::order::canonical;
use thence_functions::{MapDataFusionError, exactly};
use thence_runtime::{Buckets, batch_of, ready, then};

use crate::QueryContext;
use crate::accumulation::{Accumulation, AccumulationMode, Aggregate};
use crate::context::too_large;
use crate::quantiles::{DiscreteQuantile, Quantile};
use crate::sorter::Sorter;
use crate::spool::numbers;

/// Computes `aggregate` over all the rows of one bucket, which are numbered.
pub fn aggregate(
    aggregate: &Aggregate,
    buckets: &Buckets,
    bucket: usize,
    query: &QueryContext,
) -> Result<ArrayRef> {
    let mut whole = aggregate
        .start(AccumulationMode { is_distinct: aggregate.is_distinct, is_resumable: false })?;
    let bytes = query.piece_bytes() / 4;
    let name = aggregate.function.fun().name();
    let quantile = Quantile::of(&aggregate.function)?.filter(|_| name != "median");
    let discrete = DiscreteQuantile::of(&aggregate.function)?;
    let can_sort = if quantile.is_some() || discrete.is_some() {
        !aggregate.is_distinct
    } else {
        aggregate.arguments.len() == 1
            && (aggregate.is_distinct != matches!(name, "median" | "mode"))
    };
    let limit = if can_sort { query.piece_bytes() } else { query.share.memory / 2 };
    let mut memory = query.pool.resources.reservation();
    for batch in buckets.read(bucket, bytes) {
        let batch = batch?;
        whole.add(&aggregate.values(&batch.clone().into())?, &vec![0; batch.num_rows()], 1)?;
        memory.resize(whole.bytes());
        if memory.bytes() > limit {
            break;
        }
    }
    if whole.bytes() <= limit {
        return whole.finish(1);
    } else if !can_sort {
        return Err(too_large(&format!("one group's {}", aggregate.text), "group more finely"));
    }
    drop((whole, memory));

    let present = |piece| {
        let batch = buckets.load(&piece)?;
        let (arguments, keep) = aggregate.values(&batch.clone().into())?;
        let is_present = is_not_null(&arguments[0])?;
        let keep = keep.map_or(Ok(is_present.clone()), |keep| and(&keep, &is_present))?;
        Ok(filter_record_batch(
            &batch_of(vec![arguments[0].clone(), numbers(&batch).clone()])?,
            &keep,
        )?)
    };
    let values = then(ready(buckets.pieces(bucket, bytes).into_iter().map(Ok)), present);
    let sorter = Sorter::of(values, query, vec![(0, SortOptions::default())])?;
    let count = sorter.rows();
    if let Some(rank) = discrete.and_then(|discrete| discrete.rank(count)) {
        let found =
            query.pool.scope(|workers| at_ranks(workers.run(sorter.finish()?), [rank; 2]))?;
        return exactly(&canonical(&found), &aggregate.data_type);
    } else if let Some(quantile) = quantile {
        let ranks = quantile.ranks(count).expect("it has many values");
        let found = query.pool.scope(|workers| at_ranks(workers.run(sorter.finish()?), ranks))?;
        let found = canonical(&exactly(&found, &DataType::Float64)?);
        let found = found.as_primitive::<Float64Type>();
        let value = quantile.among(count, |rank| found.value(rank - ranks[0]));
        return exactly(&(Arc::new(Float64Array::from(vec![value])) as _), &aggregate.data_type);
    }
    let mut narrowed = aggregate.start(AccumulationMode::default())?;
    query.pool.scope(|workers| {
        let sorted = workers.run(sorter.finish()?);
        match name {
            _ if aggregate.is_distinct => {
                one_of_each(sorted, &mut narrowed, query.share.memory / 2, &aggregate.text)
            }
            "median" => give(at_ranks(sorted, [(count - 1) / 2, count / 2])?, &mut narrowed),
            _ => commonest(sorted, &mut narrowed),
        }
    })?;
    narrowed.finish(1)
}

fn give(values: ArrayRef, to: &mut Accumulation) -> Result<()> {
    let groups = vec![0; values.len()];
    to.add(&(vec![values], None), &groups, 1)
}

/// Returns the values from one rank to another, inclusive.
fn at_ranks(
    sorted: impl Iterator<Item = Result<RecordBatch>>,
    [low, high]: [usize; 2],
) -> Result<ArrayRef> {
    let mut first = 0;
    let mut found = Vec::new();
    for batch in sorted {
        let batch = batch?;
        let start = low.max(first);
        let end = (high + 1).min(first + batch.num_rows());
        found.extend((start < end).then(|| batch.column(0).slice(start - first, end - start)));
        first += batch.num_rows();
    }
    Ok(concat(&found.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
}

/// Calls `each` with the first row of every run of equal values in a batch, the runs' lengths, and
/// whether the first run goes on from the batch before.
fn runs(
    sorted: impl Iterator<Item = Result<RecordBatch>>,
    mut each: impl FnMut(RecordBatch, Vec<usize>, bool) -> Result<()>,
) -> Result<()> {
    let mut last = None;
    for batch in sorted {
        let batch = batch?;
        let values = thence_functions::order::sort_form(batch.column(0))?;
        let value = |row| ScalarValue::try_from_array(&values, row).map_df_err();
        let goes_on = last.replace(value(batch.num_rows() - 1)?) == Some(value(0)?);
        let ranges = partition(std::slice::from_ref(&values))?.ranges();
        let heads: UInt32Array = ranges.iter().map(|run| run.start as u32).collect();
        each(
            take_record_batch(&batch, &heads)?,
            ranges.iter().map(|run| run.len()).collect(),
            goes_on,
        )?;
    }
    Ok(())
}

fn one_of_each(
    sorted: impl Iterator<Item = Result<RecordBatch>>,
    to: &mut Accumulation,
    limit: usize,
    text: &str,
) -> Result<()> {
    runs(sorted, |heads, _, goes_on| {
        give(heads.column(0).slice(goes_on.into(), heads.num_rows() - usize::from(goes_on)), to)?;
        if to.bytes() > limit {
            Err(too_large(&format!("one group's {text}"), "group more finely"))
        } else {
            Ok(())
        }
    })
}

fn commonest(
    sorted: impl Iterator<Item = Result<RecordBatch>>,
    to: &mut Accumulation,
) -> Result<()> {
    // A run's standing is its length, then how early it first appears.
    let mut standing = (0, 0);
    let mut best = None;
    runs(sorted, |heads, lengths, goes_on| {
        let firsts = numbers(&heads).as_primitive::<UInt64Type>().values();
        for (run, (length, first)) in lengths.into_iter().zip(firsts).enumerate() {
            standing = if run == 0 && goes_on {
                (standing.0 + length, standing.1)
            } else {
                (length, !first)
            };
            if best.as_ref().is_none_or(|(top, _)| standing > *top) {
                best = Some((standing, heads.column(0).slice(run, 1)));
            }
        }
        Ok(())
    })?;
    best.map_or(Ok(()), |(_, value)| give(value, to))
}
