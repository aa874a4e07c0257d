//! Which other rows a window function reads.

use arrow::datatypes::DataType;
use datafusion_common::ScalarValue;
use datafusion_expr::expr::WindowFunction;
use datafusion_expr::{Expr, WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition};
use thence_parser::Exclusion;

/// Which rows a function needs at hand, if it is computed a run of rows at a time.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// No rows: the function counts rows, or with `is_dense` their distinct times.
    Count { is_dense: bool },
    /// No rows, but how many there are before these and in all.
    Share,
    /// This many of the preceding rows.
    Back(usize),
    /// This many of the following rows.
    Ahead(usize),
    /// This many rows on either side.
    Around(usize),
    /// This many rows at the start of the frame, and the frame's last row.
    Nth(usize),
    /// The whole frame.
    Frame,
}

/// Returns the exclusion that a partition key stands for, if any.
pub fn exclusion_in(key: &Expr) -> Option<Exclusion> {
    Exclusion::of_key(key.as_literal()?.try_as_str()??)
}

impl Reach {
    /// `None` if it depends on the rows, as that of `lag` by a column does.
    pub fn of(WindowFunction { fun, params }: &WindowFunction) -> Option<Self> {
        let number = |index: usize| match params.args.get(index) {
            None => Some(1),
            Some(given) => match given.as_literal()?.cast_to(&DataType::Int64).ok()? {
                ScalarValue::Int64(Some(number)) => usize::try_from(number).ok(),
                _ => None,
            },
        };
        Some(match (fun, fun.name()) {
            (WindowFunctionDefinition::AggregateUDF(_), _) => Self::Frame,
            (_, "row_number") => Self::Count { is_dense: false },
            (_, name @ ("rank" | "dense_rank")) if !params.order_by.is_empty() => {
                Self::Count { is_dense: name == "dense_rank" }
            }
            (_, "percent_rank" | "cume_dist" | "ntile") => Self::Share,
            (_, "lag") => Self::Back(number(1)?),
            (_, "lead") => Self::Ahead(number(1)?),
            (_, "first_value" | "last_value") => Self::Nth(1),
            (_, "nth_value") => Self::Nth(number(1)?),
            (_, "fill") => Self::Around(2),
            _ => return None,
        })
    }
}

/// Whether a call can be computed as its rows come, since it sees no later row.
pub fn trails(call: &WindowFunction) -> bool {
    let frame = &call.params.window_frame;
    match Reach::of(call) {
        // A checkpoint has the state of only one piece of a frame.
        _ if call.params.partition_by.iter().any(|key| exclusion_in(key).is_some()) => false,
        Some(Reach::Count { .. } | Reach::Back(_)) => true,
        Some(Reach::Nth(_) | Reach::Frame) => {
            !matches!(frame.end_bound, WindowFrameBound::Following(_))
                && (!call.params.order_by.is_empty() || frame.units == WindowFrameUnits::Rows)
        }
        _ => false,
    }
}
