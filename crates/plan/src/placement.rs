//! Converts a time to the type of a declared column, which may add or remove a zone, or give a date
//! an hour.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, StringArray};
use arrow::datatypes::{DataType, TimeUnit};
use datafusion_expr::{ColumnarValue, Expr, Volatility, cast, create_udf};
use thence_error::{Result, query_error};
use thence_files::text::{DateOrder, Form, Moment, parse_time, present};
use thence_functions::types::{TIMESTAMP, is_text, is_zoned, tick, zone_of};
use thence_functions::{external, ticks, types};
use thence_join::day_end;
use thence_kernels::calendar::DAY;
use thence_kernels::{Disambiguation, Zone};

/// How a declared column converts the times that are loaded into it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// The zone of the times that state none. The default is UTC.
    pub zone: Option<Zone>,
    /// Whether a date becomes the last instant of its day, in place of the first. A table's known
    /// column does this, since a stored midnight no longer shows that it was a date.
    pub ends_days: bool,
}

/// Parses a cell as a date, if it has no hour.
#[inline]
pub fn bare_date(cell: &str, order: Option<DateOrder>) -> Option<Moment> {
    // Nearly every cell is an ISO timestamp, which is not worth parsing twice.
    if cell.as_bytes().get(13) == Some(&b':') || cell.contains(':') {
        return None;
    }
    parse_time(present(cell)?, order).ok().filter(|moment| moment.form == Form::Date)
}

impl Placement {
    /// Converts a time to ticks of the type `to`. `nanos` counts from 1970, in local time unless
    /// `form` is an instant.
    fn place(self, form: Form, nanos: i128, to: &DataType) -> Result<i64> {
        let day_start = |midnight| {
            self.zone.filter(|_| is_zoned(to)).map_or(midnight, |zone| zone.day_start(midnight))
        };
        let placed = match (form, self.zone, is_zoned(to)) {
            (Form::Date, ..) if self.ends_days && !marks_days(to) => {
                let message = format!(
                    "a date with no hour cannot be a known time in a {} column",
                    types::name(to)
                );
                return Err(query_error(message).help(
                    "add the hour when it was known, as in + INTERVAL '1 day' for the day's end or \
                     ::TIMESTAMP for its midnight; or make the column a DATE or a TIMESTAMP",
                ));
            }
            (Form::Date, ..) if self.ends_days => day_start(nanos + i128::from(DAY)) - 1,
            (Form::Date, ..) => day_start(nanos),
            (Form::Instant, Some(zone), false) => zone.to_local(nanos),
            (Form::Local, Some(zone), true) => zone.to_instant(nanos, Disambiguation::Later),
            _ => nanos,
        };
        i64::try_from(placed.div_euclid(tick(to).into())).map_err(|_| {
            query_error(format!("a time is out of the range of {}", types::name(to)))
                .help("declare the column as TIMESTAMP or TIMESTAMPTZ")
        })
    }

    /// Corrects `times`, which were read from `cells` as if they were in UTC, to the values that
    /// are to be stored.
    pub fn adjust(
        self,
        times: &ArrayRef,
        cells: &StringArray,
        order: Option<DateOrder>,
    ) -> Result<ArrayRef> {
        let to = times.data_type();
        let mut adjusted = None::<Vec<i64>>;
        let stored = ticks(times)?;
        for row in (0..cells.len()).filter(|&row| stored.is_valid(row)) {
            let moment = match self.zone {
                None => bare_date(cells.value(row), order),
                Some(_) => present(cells.value(row)).and_then(|cell| parse_time(cell, order).ok()),
            };
            if let Some(moment) = moment {
                adjusted.get_or_insert_with(|| stored.values().to_vec())[row] =
                    self.place(moment.form, moment.since_epoch(), to)?;
            }
        }
        adjusted.map_or(Ok(times.clone()), |values| {
            relabelled(Int64Array::new(values.into(), stored.nulls().cloned()), to)
        })
    }

    /// Returns the cast of `value`, whose type is `from`, to a column's type.
    pub fn cast(self, value: Expr, from: &DataType, to: &DataType) -> Expr {
        let has_zone = self.zone.is_some();
        let returns = to.clone();
        let form = match (from, to) {
            (_, DataType::Date32) if is_zoned(from) && has_zone => {
                return cast(self.cast(value, from, &TIMESTAMP), returns);
            }
            (_, DataType::Timestamp(..)) if is_text(from) && self != Self::default() => {
                let arguments = vec![cast(value.clone(), returns), cast(value, DataType::Utf8)];
                let types = vec![to.clone(), DataType::Utf8];
                return call("to_declared_time", arguments, types, to, move |arrays| {
                    self.adjust(&arrays[0], arrays[1].as_string(), None)
                });
            }
            (DataType::Date32, DataType::Timestamp(..)) if self != Self::default() => Form::Date,
            (DataType::Timestamp(_, None), DataType::Timestamp(_, Some(_))) if has_zone => {
                Form::Local
            }
            // SQL's own cast would keep the reading of the value's clock, wherever that is.
            (DataType::Timestamp(_, Some(_)), DataType::Timestamp(_, None))
                if has_zone || zone_of(from).is_some() =>
            {
                Form::Instant
            }
            _ => return cast(value, returns),
        };
        let length = i128::from(tick(from));
        call("to_declared_time", vec![value], vec![from.clone()], to, move |arrays| {
            let place = |ticks: i64| self.place(form, i128::from(ticks) * length, &returns);
            let times = ticks(&arrays[0])?;
            let placed = times.iter().map(|time| time.map(place).transpose());
            relabelled(placed.collect::<Result<_>>()?, &returns)
        })
    }
}

/// Whether a day's last tick is so short that it can stand for the day.
fn marks_days(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(TimeUnit::Microsecond | TimeUnit::Nanosecond, _))
}

/// The name of the function in [`start_of_stored_days`], whose value is never above its argument.
pub(crate) const DAY_START: &str = "start_of_stored_day";

/// Returns a table's known time, with each date that was stored as the end of its day put back at
/// the start. In an as-of join, a left row's time must be as early as it can be, whereas a right
/// row's must be as late.
pub(crate) fn start_of_stored_days(time: Expr, data_type: &DataType, zone: Option<Zone>) -> Expr {
    if !marks_days(data_type) {
        return time;
    }
    let zone = zone.filter(|_| is_zoned(data_type));
    let length = i128::from(tick(data_type));
    let start = move |last: i64| {
        // Whole seconds are multiples of 64 ticks, which rules out most times with no division.
        if last & 63 != 63 {
            return None;
        }
        let next = (i128::from(last) + 1) * length;
        let day = i128::from(DAY);
        day_end(next, zone)?;
        let midnight = zone.map_or(next - 1, |zone| zone.to_local(next - 1)).div_euclid(day) * day;
        i64::try_from(zone.map_or(midnight, |zone| zone.day_start(midnight)) / length).ok()
    };
    call(DAY_START, vec![time], vec![data_type.clone()], data_type, move |arrays| {
        let times = ticks(&arrays[0])?;
        if !times.values().iter().any(|&time| start(time).is_some()) {
            return Ok(arrays[0].clone());
        }
        relabelled(times.unary(|time| start(time).unwrap_or(time)), arrays[0].data_type())
    })
}

/// Reinterprets ticks as timestamps of the type `to`, with no conversion for its zone.
fn relabelled(ticks: Int64Array, to: &DataType) -> Result<ArrayRef> {
    let data = ticks.into_data().into_builder().data_type(to.clone()).build()?;
    Ok(arrow::array::make_array(data))
}

fn call(
    name: &str,
    arguments: Vec<Expr>,
    types: Vec<DataType>,
    returns: &DataType,
    run: impl Fn(&[ArrayRef]) -> Result<ArrayRef> + Send + Sync + 'static,
) -> Expr {
    let run = move |values: &[ColumnarValue]| {
        run(&ColumnarValue::values_to_arrays(values)?).map(ColumnarValue::Array).map_err(external)
    };
    create_udf(name, types, returns.clone(), Volatility::Immutable, Arc::new(run)).call(arguments)
}
