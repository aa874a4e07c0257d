//! The value of a subquery's only row.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use datafusion_expr::ScalarUDF;

use crate::native::Native;
use crate::several_rows;

/// The name of a function that takes a subquery's first value and its row count. It returns the
/// value, and fails if there are several rows.
pub const ONLY: &str = "only value";

pub fn function() -> Arc<ScalarUDF> {
    let only = Native::new(
        ONLY,
        "a value and a count",
        |given, _| {
            matches!(given, [_, arrow::datatypes::DataType::Int64])
                .then(|| (given.to_vec(), given[0].clone()))
        },
        |call| match call.arguments[1]
            .as_primitive::<Int64Type>()
            .iter()
            .flatten()
            .any(|rows| rows > 1)
        {
            true => Err(several_rows()),
            false => Ok(call.arguments[0].clone()),
        },
    );
    Arc::new(only.into())
}
