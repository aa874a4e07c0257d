//! The casts in which Arrow's behaviour differs from DuckDB's, or from that of thence's own reader.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, ListArray};
use arrow::datatypes::{
    DataType, Decimal128Type, Float32Type, Float64Type, IntervalMonthDayNano,
    IntervalMonthDayNanoType, TimeUnit,
};
use datafusion_expr::{Cast, Expr, ScalarUDF, TryCast};
use thence_error::{ErrorCode, Result, Setting, message, query_error};
use thence_files::output::to_text;
use thence_files::text::{parse_time, present, quote, trim};
use thence_kernels::calendar::DAY;
use thence_kernels::{Disambiguation, Unit};

use crate::arrays::{Conversion, or_null};
use crate::clocks::{clocks, in_type};
use crate::epochs::nanos;
use crate::native::{Call, Native, Risk};
use crate::types::{INTERVAL, is_calendar, is_length, is_text, is_zoned, item_of, zone_of};
use crate::{exactly, from_text, lists, spelling, ticks, types};

/// DataFusion tells expressions apart by their names, and names a cast as what is inside it. So
/// while a query is planned, each of its casts stands inside this function, which has a full name.
pub const IDENTITY: &str = "identity";

pub fn identity() -> Arc<ScalarUDF> {
    let same = Native::new(
        IDENTITY,
        "one value",
        |given, _| Some((given.to_vec(), given.first()?.clone())),
        |call| Ok(call.arguments[0].clone()),
    );
    Arc::new(
        same.spelled(|arguments| match &arguments[0] {
            Expr::Cast(Cast { expr, field }) => {
                format!("CAST({} AS {})", expr.schema_name(), types::name(field.data_type()))
            }
            Expr::TryCast(TryCast { expr, field }) => {
                format!("TRY_CAST({} AS {})", expr.schema_name(), types::name(field.data_type()))
            }
            other => other.schema_name().to_string(),
        })
        .into(),
    )
}

/// What a cast makes of a value that its type cannot hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnFailure {
    Fail,
    Null,
    /// A time becomes the first or the last that there is, which compares as it would have.
    Nearest,
}

/// Our conversion between two flat types, unless Arrow's will do.
fn conversion(from: &DataType, to: &DataType) -> Option<Conversion> {
    use DataType::{Date32, Decimal128, Duration, Float32, Float64, Time32, Time64, Timestamp};
    Some(match (from, to) {
        _ if from == to => return None,
        _ if is_text(from) => return from_text::conversion(to),
        _ if is_text(to) && spelling::differs(from) => {
            |values, to| or_null(&spelling::spelled(values)?, to)
        }
        _ if (from.is_floating() || from.is_decimal()) && to.is_integer() => rounded,
        (Float64, Float32) => narrowed,
        (Float32 | Float64, Decimal128(..)) => float_to_decimal,
        (Decimal128(..), Float64) => decimal_to_float,
        (Duration(_), &INTERVAL) => in_days,
        (Date32, Timestamp(unit, _)) if *unit != TimeUnit::Nanosecond && zone_of(to).is_none() => {
            return None;
        }
        _ if is_calendar(from) && is_calendar(to) => |times, to| in_type(moved(times, to)?, to),
        (Timestamp(..), Time32(_) | Time64(_)) => time_of_day,
        _ => return None,
    })
}

/// Whether thence has a way of its own to cast between these types.
fn is_ours(from: &DataType, to: &DataType) -> bool {
    match (item_of(from), to) {
        (Some(from), DataType::List(to)) => is_ours(from, to.data_type()),
        _ => conversion(from, to).is_some() || (is_text(from) && item_of(to).is_some()),
    }
}

/// Refuses a cast that a user wrote, and that Arrow would make by reading a value's bits as
/// another type's: 20240131 as a date would be in the year 57385.
pub fn check_meaning(from: &DataType, to: &DataType) -> Result<()> {
    let help = match (from, to) {
        _ if from.is_null() || is_text(from) || is_text(to) => return Ok(()),
        _ if from.is_numeric() && is_length(to) => "multiply one, as in n * INTERVAL '1 second'",
        _ if from.is_numeric() && to.is_temporal() => {
            "say what it counts, as in from_epoch_seconds(n), or how it is spelled, as in strptime(n, '%Y%m%d')"
        }
        _ if from.is_temporal() && to.is_numeric() => {
            "say what to count, as in epoch(t) or to_epoch_millis(t)"
        }
        _ if from.is_numeric() && to.is_binary() => "cast it to VARCHAR first",
        _ => match (item_of(from), item_of(to)) {
            (Some(from), Some(to)) => return check_meaning(from, to),
            (None, Some(_)) => "put it in a list, as in [x]",
            _ => return Ok(()),
        },
    };
    Err(query_error(format!("cannot cast {} to {}", types::name(from), types::name(to)))
        .coded(ErrorCode::InvalidValue)
        .help(help))
}

fn convert(values: &ArrayRef, to: &DataType, on_failure: OnFailure) -> Result<ArrayRef> {
    let from = values.data_type();
    if let (DataType::List(field), true) = (to, is_text(from) || item_of(from).is_some()) {
        let lists = match item_of(from) {
            Some(item) => exactly(values, &DataType::new_list(item.clone(), true))?,
            None => checked(values, from_text::lists(values)?, on_failure)?,
        };
        // Items that no list has must not fail.
        let lists = lists.as_list::<i32>();
        let held = (0..lists.len()).map(|row| Some(lists::item_range(lists, row)?.collect()));
        let (_, offsets, items, nulls) = lists::picked(lists.values(), held)?.into_parts();
        let items = convert(&items, field.data_type(), on_failure)?;
        return Ok(Arc::new(ListArray::try_new(field.clone(), offsets, items, nulls)?));
    } else if on_failure == OnFailure::Nearest && is_calendar(from) {
        let last = i128::from(i64::MAX) * i128::from(types::tick(to));
        return in_type(moved(values, to)?.map(|time| Some(time?.clamp(-last, last))), to);
    }
    checked(
        values,
        conversion(from, to).unwrap_or(|values, to| or_null(values, to))(values, to)?,
        on_failure,
    )
}

fn checked(given: &ArrayRef, converted: ArrayRef, on_failure: OnFailure) -> Result<ArrayRef> {
    if on_failure != OnFailure::Null && converted.null_count() > given.logical_null_count() {
        check(given, &converted)?;
    }
    Ok(converted)
}

/// How a cast between these types can fail.
pub fn cast_risk(from: &DataType, to: &DataType) -> Risk {
    let is_wider = from.primitive_width() < to.primitive_width();
    let keeps_sign = from.is_unsigned_integer() || !to.is_unsigned_integer();
    match (from, to) {
        _ if from == to || from.is_null() || (is_text(to) && !from.is_binary()) => Risk::None,
        (_, DataType::Float64) if from.is_numeric() => Risk::None,
        _ if from.is_integer() && to.is_integer() && is_wider && keeps_sign => Risk::None,
        _ if from.is_temporal() && to.is_temporal() => Risk::Overflow,
        _ if (from.is_integer() || from.is_decimal()) && to.is_decimal() => Risk::Overflow,
        _ => Risk::Any,
    }
}

/// Our function for a cast, unless Arrow's will do.
pub fn cast(from: &DataType, to: &DataType, on_failure: OnFailure) -> Option<Arc<ScalarUDF>> {
    if !is_ours(from, to) {
        return None;
    }
    let keyword = if on_failure == OnFailure::Null { "TRY_CAST" } else { "CAST" };
    let returns = to.clone();
    let shown = types::name(to);
    let mut function = Native::new(
        &format!("{keyword} {to} {on_failure:?}"),
        "one value",
        move |given, _| Some((given.to_vec(), returns.clone())),
        move |call| convert(&call.arguments[0], call.returns, on_failure),
    );
    function.risk = match on_failure {
        OnFailure::Null => Risk::None,
        OnFailure::Nearest if is_calendar(from) => Risk::None,
        _ => cast_risk(from, to),
    };
    Some(Arc::new(
        function
            .spelled(move |given| format!("{keyword}({} AS {shown})", given[0].schema_name()))
            .into(),
    ))
}

/// Returns `cast_to_type` and `try_cast_to_type`, which cast to the type of a second argument.
pub fn functions() -> Vec<ScalarUDF> {
    let to_type = |(name, on_failure)| {
        let types = |given: &[DataType], _: crate::native::Literals<'_>| {
            let [from, to] = given else { return None };
            check_meaning(from, to).ok().map(|()| (given.to_vec(), to.clone()))
        };
        Native::new(name, "a value, and one of a type that it can be cast to", types, move |call| {
            convert(&call.arguments[0], call.returns, on_failure)
        })
    };
    crate::native::all(
        [("cast_to_type", OnFailure::Fail), ("try_cast_to_type", OnFailure::Null)].map(to_type),
    )
}

/// Makes the function that casts an aggregate's total to its result type. `text` is the aggregate
/// as it is displayed.
pub fn fitted(to: &DataType, text: String) -> ScalarUDF {
    let returns = thence_files::input::plain_type(to);
    let shown = text.clone();
    let run = move |call: Call<'_>| crate::fit_results(&call.arguments[0], call.returns, &text);
    Native::new(
        &format!("fitted {shown}"),
        "one value",
        move |given, _| Some((given.to_vec(), returns.clone())),
        run,
    )
    .spelled(move |_| shown.clone())
    .into()
}

/// Fails at the first value that the conversion turned into a null. Words such as `NA` count as
/// missing, as in a file.
fn check(given: &ArrayRef, converted: &ArrayRef) -> Result<()> {
    let texts = to_text(given)?;
    let lost =
        texts.as_string::<i32>().iter().enumerate().filter(|(row, _)| converted.is_null(*row));
    let Some(text) = lost
        .filter_map(|(_, text)| text)
        .find(|text| !is_text(given.data_type()) || present(text).is_some())
    else {
        return Ok(());
    };
    Err(match parse_time(trim(text), None) {
        Err(misread) if is_calendar(converted.data_type()) && is_text(given.data_type()) => {
            query_error(misread.fault(0, text).error.message)
                .coded(ErrorCode::InvalidValue)
                .help("give its format, as in strptime(x, '%d/%m/%Y'), or use TRY_CAST")
        }
        _ => query_error(format!(
            "cannot cast {} to {}",
            quote(text),
            types::name(converted.data_type())
        ))
        .coded(ErrorCode::InvalidValue)
        .help(message!(
            "TRY_CAST gives a null instead, and {} sets the row aside",
            Setting::Rejects.taking("FILE")
        )),
    })
}

/// Rounds to integers. At a tie, a float goes to the even neighbour, and a decimal away from zero.
fn rounded(numbers: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    if numbers.data_type().is_decimal() {
        return or_null(&or_null(numbers, &DataType::Decimal128(38, 0))?, to);
    }
    let floats = or_null(numbers, &DataType::Float64)?;
    or_null(&floats.as_primitive::<Float64Type>().unary::<_, Float64Type>(f64::round_ties_even), to)
}

fn narrowed(numbers: &ArrayRef, _: &DataType) -> Result<ArrayRef> {
    let fits =
        |number: f64| Some(number as f32).filter(|narrow| narrow.is_finite() == number.is_finite());
    Ok(Arc::new(numbers.as_primitive::<Float64Type>().unary_opt::<_, Float32Type>(fits)))
}

/// Converts floats to decimals. Past 2^53, multiplying by a power of ten would make up digits, so
/// such a float goes by its text.
fn float_to_decimal(numbers: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let quick = or_null(numbers, to)?;
    if quick.as_primitive::<Decimal128Type>().values().iter().all(|digits| digits.abs() < 1 << 53) {
        return Ok(quick);
    }
    let is_short =
        arrow::array::BooleanArray::from_unary(quick.as_primitive::<Decimal128Type>(), |digits| {
            digits.abs() < 1 << 53
        });
    let exact = convert(&to_text(numbers)?, to, OnFailure::Null)?;
    Ok(arrow::compute::kernels::zip::zip(&is_short, &quick, &exact)?)
}

/// Converts each decimal to the nearest float. One division gives it only while both its operands
/// are exact.
fn decimal_to_float(numbers: &ArrayRef, _: &DataType) -> Result<ArrayRef> {
    let numbers = numbers.as_primitive::<Decimal128Type>();
    let scale = numbers.scale();
    let unit = 10f64.powi(numbers.scale().into());
    Ok(Arc::new(numbers.unary::<_, Float64Type>(|digits| {
        match (digits.unsigned_abs() < 1 << 53, scale) {
            (true, 0..=22) => digits as i64 as f64 / unit,
            _ => format!("{digits}e{}", -i32::from(scale)).parse().expect("it is a number"),
        }
    })))
}

/// Converts durations to intervals: days of 24 hours, and the rest as nanoseconds.
fn in_days(lengths: &ArrayRef, _: &DataType) -> Result<ArrayRef> {
    let DataType::Duration(unit) = lengths.data_type() else { unreachable!("it is a duration") };
    let tick = Unit::from(*unit).nanos();
    let per_day = DAY / tick;
    let span = |ticks: i64| {
        Some(IntervalMonthDayNano::new(
            0,
            (ticks / per_day).try_into().ok()?,
            ticks % per_day * tick,
        ))
    };
    Ok(Arc::new(ticks(lengths)?.unary_opt::<_, IntervalMonthDayNanoType>(span)))
}

/// Returns times as nanoseconds in the terms of the type `to`. Between a type with a zone and one
/// without, the reading of the clock is kept.
fn moved(times: &ArrayRef, to: &DataType) -> Result<impl Iterator<Item = Option<i128>> + use<>> {
    let from = times.data_type();
    let is_date = *from == DataType::Date32;
    let leaves = zone_of(from).filter(|_| !is_zoned(to));
    let enters = zone_of(to).filter(|_| !is_zoned(from));
    Ok(nanos(times)?.map(move |time| {
        Some(match (leaves, enters) {
            (Some(zone), _) => zone.to_local(time?),
            (_, Some(zone)) if is_date => zone.day_start(time?),
            (_, Some(zone)) => zone.to_instant(time?, Disambiguation::Later),
            _ => time?,
        })
    }))
}

fn time_of_day(times: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let nanos: Int64Array =
        clocks(times)?.map(|clock| Some(clock?.rem_euclid(DAY.into()) as i64)).collect();
    or_null(&or_null(&nanos, &DataType::Time64(TimeUnit::Nanosecond))?, to)
}
