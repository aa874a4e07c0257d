//! The functions that only a table's own plans call.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, Int64Array};
use arrow::datatypes::DataType;
use datafusion_expr::ScalarUDF;
use thence_error::{ErrorCode, Setting, message, query_error};
use thence_index::Cells;

use crate::native::Native;
use crate::ticks;

/// Makes a function that gives, in ticks, the start of the range `around` each time.
pub fn floor(
    name: &str,
    around: impl Fn(i128) -> Range<i128> + Send + Sync + 'static,
) -> ScalarUDF {
    let floor = Native::new(
        name,
        "a time",
        |given, _| Some((given.to_vec(), DataType::Int64)),
        move |call| {
            let times = ticks(&call.arguments[0])?;
            let mut last = 0..0;
            let starts = times.values().iter().map(|&time| {
                if !last.contains(&time.into()) {
                    last = around(time.into());
                }
                last.start.max(i64::MIN.into()) as i64
            });
            Ok(Arc::new(Int64Array::new(starts.collect(), times.nulls().cloned())))
        },
    );
    floor.into()
}

/// Makes a function that gives each value's partition, which `number` computes from its digest.
pub fn partition(number: impl Fn(u64) -> u32 + Send + Sync + 'static) -> ScalarUDF {
    let partition = Native::new(
        "partition of",
        "one value",
        |given, _| Some((given.to_vec(), DataType::Int64)),
        move |call| {
            Ok(Arc::new(Int64Array::from_iter_values(
                Cells::of(&call.arguments[0])?
                    .digests()
                    .into_iter()
                    .map(|digest| number(digest).into()),
            )))
        },
    );
    partition.into()
}

/// Makes a function that returns its argument, and fails if that is null, or outside any `period`
/// of ticks.
pub fn required(column: &str, period: Option<Range<i128>>) -> ScalarUDF {
    let name = column.to_owned();
    let required = Native::new(
        &format!("required {column}"),
        "one value",
        |given, _| Some((given.to_vec(), given.first()?.clone())),
        move |call| {
            let values = &call.arguments[0];
            match &period {
                _ if values.logical_null_count() > 0 => {
                    Err(query_error(format!("{name} cannot be null"))
                        .coded(ErrorCode::NotNullViolation)
                        .help(message!(
                            "give it a value, filter such rows out, or set them aside with {}",
                            Setting::Rejects
                        )))
                }
                Some(period)
                    if ticks(values)?
                        .values()
                        .iter()
                        .any(|&time| !period.contains(&time.into())) =>
                {
                    Err(query_error("a row is outside the period that is being overwritten")
                        .help("filter it out with WHERE, or widen the period"))
                }
                _ => Ok(values.clone()),
            }
        },
    );
    required.spelled(|_| "a new row".to_owned()).into()
}
