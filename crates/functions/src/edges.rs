//! The edges of `tumble` and `hop`, as functions that only the planner calls.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array};
use arrow::datatypes::DataType;
use datafusion_common::Result as Planned;
use datafusion_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use thence_error::{Result, query_error};
use thence_kernels::Windows;

use crate::types::{is_calendar, tick};
use crate::{exactly, external, ticks, types};

/// The name of a function of a time and a count `n`. It gives the end of the window that comes `n`
/// after the first window to end after that time.
pub const WINDOW_END: &str = "window end";
/// The name of the function that gives a window's start from its end.
pub const WINDOW_START: &str = "window start";

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Edge {
    windows: Windows,
    is_end: bool,
    signature: Signature,
}

impl Edge {
    /// The functions [`WINDOW_START`] and [`WINDOW_END`].
    pub fn of(windows: Windows) -> [ScalarUDF; 2] {
        [false, true].map(|is_end| {
            Self {
                windows,
                is_end,
                signature: Signature::any(1 + usize::from(is_end), Volatility::Immutable),
            }
            .into()
        })
    }

    fn compute(&self, times: &ArrayRef, counts: Option<Int64Array>) -> Result<ArrayRef> {
        let data_type = times.data_type();
        let windows = &self.windows;
        let given = ticks(times)?;
        let unit = i128::from(if is_calendar(data_type) { tick(data_type) } else { 1 });
        let out_of_range =
            || query_error(format!("the window is out of range for {}", types::name(data_type)));
        let in_ticks = |nanos: i128| (nanos + unit - 1).div_euclid(unit);
        // Most times are in the same window as the row before, so its range of ticks, its number
        // and the edges found so far are cached.
        let mut span = 0..0;
        let mut window = 0;
        let mut edges = Vec::<i64>::new();
        let mut results = Vec::with_capacity(given.len());
        while let Some(&time) = given.values().get(results.len()) {
            let row = results.len();
            let back = i64::from(!self.is_end);
            if given.is_null(row) {
                results.push(0);
                continue;
            }
            let count = counts.as_ref().map_or(0, |counts| counts.value(row) as usize);
            if !span.contains(&time) {
                window = windows.first((i128::from(time) - i128::from(back)) * unit);
                let edge = |window| {
                    (in_ticks(windows.end(window)) + i128::from(back))
                        .clamp(i64::MIN.into(), i64::MAX.into()) as i64
                };
                span = edge(window - 1)..edge(window);
                edges.clear();
            }
            while edges.len() <= count {
                let edge = if self.is_end {
                    windows.end(window + edges.len() as i128)
                } else {
                    windows.start(window)
                };
                edges.push(i64::try_from(in_ticks(edge)).map_err(|_| out_of_range())?);
            }
            let alike = given.values()[row + 1..]
                .iter()
                .take_while(|next| counts.is_none() && span.contains(*next));
            results.resize(row + 1 + alike.count(), edges[count]);
        }
        exactly(
            &(Arc::new(Int64Array::new(results.into(), given.nulls().cloned())) as ArrayRef),
            data_type,
        )
        .map_err(|_| out_of_range())
    }
}

impl ScalarUDFImpl for Edge {
    fn name(&self) -> &str {
        if self.is_end { WINDOW_END } else { WINDOW_START }
    }

    fn schema_name(&self, arguments: &[Expr]) -> Planned<String> {
        Ok(format!("{}({})", self.name().replace(' ', "_"), arguments[0].schema_name()))
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, given: &[DataType]) -> Planned<DataType> {
        Ok(given[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Planned<ColumnarValue> {
        let counts = match call.args.get(1) {
            Some(ColumnarValue::Scalar(count)) if *count != 0i64.into() => {
                Some(count.to_array_of_size(call.number_rows)?)
            }
            Some(ColumnarValue::Array(counts)) => Some(counts.clone()),
            _ => None,
        };
        let times = call.args[0].to_array(call.number_rows)?;
        let counts = counts.as_ref().map(ticks).transpose();
        counts
            .and_then(|counts| self.compute(&times, counts))
            .map(ColumnarValue::Array)
            .map_err(external)
    }
}
