//! `add_business_days` and `business_days_between`. The binder has put a calendar's days in place of
//! its name.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::DataType;
use datafusion_expr::{Expr, ScalarUDF};
use thence_error::{Result, query_error};
use thence_kernels::BusinessDays;
use thence_kernels::calendar::{DAY, Date};

use crate::clocks::{clocks, floor_div, time_type};
use crate::exactly;
use crate::native::{Call, Literals, Native, all, takes_integer, takes_text};

pub const NAMES: [&str; 2] = ["add_business_days", "business_days_between"];

/// The local date of each time.
fn days(times: &ArrayRef) -> Result<impl Iterator<Item = Option<i64>>> {
    Ok(clocks(times)?.map(|clock| Some(floor_div(clock?, DAY.into()) as i64)))
}

/// Applies `count` to each row's day and to its value among `others`.
fn each(
    call: &Call<'_>,
    others: impl Iterator<Item = Option<i64>>,
    count: fn(&BusinessDays, i64, i64) -> Option<i64>,
) -> Result<ArrayRef> {
    let text = if call.arguments.len() > 2 { call.word(2)? } else { Some("") };
    let calendar = text.and_then(BusinessDays::from_text);
    let calendar = calendar.ok_or_else(|| query_error("a calendar is named by a constant"))?;
    let outside = || {
        let BusinessDays::Listed { name, days } = &calendar else {
            return query_error("the date is out of range");
        };
        let [first, last] = [days[0], days[days.len() - 1]].map(|day| {
            let Date { year, month, day } = Date::from_days(day.into());
            format!("{year}-{month:02}-{day:02}")
        });
        query_error(format!("the calendar {name} has days only from {first} to {last}"))
            .help("add the days that are needed to it")
    };
    let result = |(day, other): (Option<i64>, Option<i64>)| {
        day.zip(other)
            .map(|(day, other)| count(&calendar, day, other).ok_or_else(outside))
            .transpose()
    };
    let results =
        days(&call.arguments[0])?.zip(others).map(result).collect::<Result<Int64Array>>()?;
    exactly(&(Arc::new(results) as ArrayRef), call.returns)
}

fn function(
    name: &'static str,
    usage: &'static str,
    second: fn(&DataType) -> Option<DataType>,
    returns: DataType,
    run: fn(Call<'_>) -> Result<ArrayRef>,
) -> Native {
    let types = move |given: &[DataType], _: Literals<'_>| {
        let [time, other, calendar @ ..] = given else { return None };
        let mut wanted = vec![time_type(time)?, second(other)?];
        wanted.extend(calendar.first().filter(|text| takes_text(text)).map(|_| DataType::Utf8));
        (wanted.len() == given.len()).then(|| (wanted, returns.clone()))
    };
    let spell = move |given: &[Expr]| {
        let spell = |argument: &Expr| {
            let text = argument.as_literal().and_then(|text| text.try_as_str()?);
            match text.and_then(BusinessDays::from_text) {
                Some(BusinessDays::Listed { name, .. }) => format!("'{name}'"),
                _ => argument.schema_name().to_string(),
            }
        };
        format!("{name}({})", given.iter().map(spell).collect::<Vec<_>>().join(", "))
    };
    Native::new(name, usage, types, run).with_constant(2).spelled(spell)
}

pub fn functions() -> Vec<ScalarUDF> {
    all([
        function(
            NAMES[0],
            "a date, a whole number and perhaps a calendar's name",
            |count| takes_integer(count).then_some(DataType::Int64),
            DataType::Date32,
            |call| each(&call, call.integers(1).iter(), BusinessDays::add),
        ),
        function(
            NAMES[1],
            "two dates and perhaps a calendar's name",
            time_type,
            DataType::Int64,
            |call| each(&call, days(&call.arguments[1])?, BusinessDays::between),
        ),
    ])
}
