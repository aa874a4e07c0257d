//! Gives the offsets of a window frame their types, and refuses those that have no meaning.

use arrow::datatypes::{DataType, IntervalMonthDayNano};
use datafusion_common::{DFSchema, Result as Planned, ScalarValue};
use datafusion_expr::expr::WindowFunction;
use datafusion_expr::{ExprSchemable, WindowFrameBound, WindowFrameUnits};
use thence_error::{Result, query_error};
use thence_functions::types::INTERVAL;
use thence_functions::{MapDataFusionError, external, in_words, types};
use thence_kernels::Number;

/// Settles the types of a window call's `RANGE` offsets, and of the default of `lag` or `lead`.
/// Returns whether the call has changed.
pub fn settle(call: &mut WindowFunction, schema: &DFSchema) -> Planned<bool> {
    let mut has_changed = false;
    if let ("lag" | "lead", [value, _, default]) = (call.fun.name(), &mut call.params.args[..]) {
        *default = std::mem::take(default).cast_to(&value.get_type(schema)?, schema)?;
        has_changed = true;
    }
    let frame = &mut call.params.window_frame;
    let (WindowFrameUnits::Range, Some(key)) = (frame.units, call.params.order_by.first()) else {
        return Ok(has_changed);
    };
    let order = key.expr.get_type(schema)?;
    let mut has_offset = false;
    for bound in [&mut frame.start_bound, &mut frame.end_bound] {
        if let WindowFrameBound::Preceding(offset) | WindowFrameBound::Following(offset) = bound {
            has_offset |= !offset.is_null();
            if let ScalarValue::Utf8(Some(text)) = offset {
                *offset = typed(text, &order).map_err(external)?;
                has_changed = true;
            }
        }
    }
    // With no offset the two units are the same, and DataFusion allows RANGE on only a few types.
    if !has_offset && !order.is_numeric() && !types::is_calendar(&order) {
        frame.units = WindowFrameUnits::Groups;
        has_changed = true;
    }
    Ok(has_changed)
}

/// Parses the offset of a `RANGE` frame, for rows that are sorted by a key of type `order`.
fn typed(text: &str, order: &DataType) -> Result<ScalarValue> {
    let negative = || {
        query_error(format!("a frame's offset cannot be negative, as {text} is"))
            .help("write a positive one, and swap PRECEDING and FOLLOWING")
    };
    let interval = |span: IntervalMonthDayNano| {
        if span.months < 0 || span.days < 0 || span.nanoseconds < 0 {
            return Err(negative());
        }
        Ok(ScalarValue::IntervalMonthDayNano(Some(span)))
    };
    let misfit = |help: &str| {
        query_error(format!(
            "a RANGE frame over {} cannot be measured in {text}",
            types::name(order)
        ))
        .help(help)
    };
    match text.trim().parse::<f64>() {
        Ok(number) if number < 0.0 || number.is_nan() => Err(negative()),
        Ok(number) if order.is_floating() || order.is_null() => Ok(number.into()),
        Ok(float) if order.is_numeric() => {
            let exact = text.parse::<i64>().ok().map(|whole| Number::new(whole.into(), 0));
            let number =
                exact.or(Number::from_float(float)).filter(|number| number.decimals() <= 18);
            let scaled = number
                .and_then(|number| Some((number.scaled(number.decimals())?, number.decimals())));
            let (digits, scale) = scaled.ok_or_else(|| misfit("give a number of fewer digits"))?;
            Ok(ScalarValue::Decimal128(Some(digits), 38, scale as i8))
        }
        Ok(days) if *order == DataType::Date32 && days.fract() == 0.0 => {
            interval(IntervalMonthDayNano::new(0, days as i32, 0))
        }
        Err(_) if types::is_calendar(order) || order.is_null() => {
            match ScalarValue::try_from_string(in_words(text), &INTERVAL).map_df_err()? {
                ScalarValue::IntervalMonthDayNano(Some(span)) => interval(span),
                _ => Err(misfit("give an INTERVAL")),
            }
        }
        _ if types::is_calendar(order) => {
            Err(misfit("give an INTERVAL, as in INTERVAL '3 days' PRECEDING"))
        }
        _ if order.is_numeric() => Err(misfit("give a number")),
        _ => Err(misfit("order by a number, a date or a timestamp, or count ROWS or GROUPS")),
    }
}
