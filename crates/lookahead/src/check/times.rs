//! The casts, functions and waits that move a time by a known amount.

use arrow::datatypes::{DataType, IntervalMonthDayNano, IntervalUnit};
use datafusion_common::ScalarValue;
use thence_functions::types::{is_calendar, is_zoned};
use thence_functions::{WINDOW_END, WINDOW_START};
use thence_join::Wait;
use thence_kernels::calendar::SECOND;
use thence_kernels::{Disambiguation, Number, Span, Zone};

use super::terms::{
    BucketLength, CLOCK_CHANGE, Nulls, ONE_DAY, OffsetTerm, TermShape, TermTable, grain, is_utc,
    month_lengths,
};

/// An argument of a function.
pub struct Operand {
    pub point: OffsetTerm,
    pub data_type: DataType,
    pub constant: Option<ScalarValue>,
}

impl Operand {
    fn text(&self) -> Option<&str> {
        self.constant.as_ref()?.try_as_str()?
    }

    fn interval(&self) -> Option<IntervalMonthDayNano> {
        let constant =
            self.constant.as_ref().filter(|constant| !constant.data_type().is_numeric())?;
        match constant.cast_to(&DataType::Interval(IntervalUnit::MonthDayNano)).ok()? {
            ScalarValue::IntervalMonthDayNano(interval) => interval,
            _ => None,
        }
    }
}

/// Converts a constant time or number to the units of terms: nanoseconds or billionths.
pub fn amount(constant: &ScalarValue) -> Option<i128> {
    let data_type = constant.data_type();
    let number = match *constant {
        ScalarValue::Float64(float) => Number::from_float(float?)?,
        ScalarValue::Decimal128(digits, _, scale) => Number::new(digits?, -i32::from(scale)),
        _ => {
            let ScalarValue::Int64(count) = constant.cast_to(&DataType::Int64).ok()? else {
                return None;
            };
            return Some(i128::from(count?) * grain(&data_type)?);
        }
    };
    number.scaled(9).filter(|_| number.decimals() <= 9)
}

/// Returns the zone whose calendar a type follows, or `None` if it has no zone or is in UTC.
/// `Some(None)` stands for a zone name that cannot be parsed.
fn own_zone(data_type: &DataType) -> Option<Option<Zone>> {
    let DataType::Timestamp(_, Some(name)) = data_type else { return None };
    Some(name.parse().ok()).filter(|zone| !zone.is_some_and(is_utc))
}

fn fixed_length(interval: IntervalMonthDayNano) -> i128 {
    i128::from(interval.days) * ONE_DAY + i128::from(interval.nanoseconds)
}

impl TermTable {
    /// Returns the time at which a row that is known at `known` has finished waiting.
    pub fn waited(&mut self, known: OffsetTerm, data_type: &DataType, wait: Wait) -> OffsetTerm {
        let zone = wait.zones.map(|[_, right]| right);
        let known = known.plus(if wait.next_day { ONE_DAY } else { 0 });
        let local_zone = zone.filter(|_| !is_zoned(data_type));
        let known =
            local_zone.map_or(known, |zone| self.instant(known, zone, Disambiguation::Later));
        match wait.delay {
            None => known,
            Some(Span::Calendar { months, nanos }) => self.months(known, months, zone).plus(nanos),
            Some(delay @ Span::BusinessDays(..)) => {
                let shape = TermShape::Call(format!("delay {delay:?} in {zone:?}"), vec![known]);
                self.derive(shape, 1, |terms, waited| terms.law(known, waited, Nulls::Together))
            }
            Some(Span::Number(delay)) => match delay.scaled(9).filter(|_| delay.decimals() <= 9) {
                Some(delay) if grain(data_type).is_some() || delay == 0 => known.plus(delay),
                Some(delay) => self.nudge(known, delay),
                None => self.derive(
                    TermShape::Call(format!("delay {delay}"), vec![known]),
                    1,
                    |_, _| {},
                ),
            },
        }
    }

    /// Reads a left time as an instant in `zone`, if that is given and the time has no zone itself.
    pub fn in_zone(
        &mut self,
        time: OffsetTerm,
        data_type: &DataType,
        zone: Option<Zone>,
    ) -> OffsetTerm {
        zone.filter(|_| !is_zoned(data_type))
            .map_or(time, |zone| self.instant(time, zone, Disambiguation::Earlier))
    }

    pub fn cast(
        &mut self,
        Operand { point, data_type: from, .. }: &Operand,
        to: &DataType,
    ) -> Option<OffsetTerm> {
        if from == to {
            return Some(*point);
        } else if !is_calendar(from) || !is_calendar(to) {
            let is_exact = from.is_numeric() && to.is_numeric() && grain(from)? % grain(to)? == 0;
            return is_exact.then_some(*point);
        }
        let point = match (is_zoned(from), is_zoned(to)) {
            (false, true) => own_zone(to).map_or(Some(*point), |zone| {
                Some(self.instant(*point, zone?, Disambiguation::Later))
            })?,
            (true, false) if own_zone(from).is_some() => return None,
            _ => *point,
        };
        // Before 1970 a coarser unit may round up, but a date is always the day that the time is
        // in.
        let point_grain = self.grain(point);
        let unit = grain(to)?;
        (point_grain % unit == 0 || *to == DataType::Date32 || !is_zoned(from) && !is_zoned(to))
            .then(|| self.floor(point, BucketLength::Fixed(unit)))
    }

    /// Returns the term for `time + by`, or with a `sign` of -1, `time - by`.
    pub fn moved(&mut self, time: &Operand, by: &Operand, sign: i32) -> Option<OffsetTerm> {
        if time.data_type.is_numeric() || by.data_type.is_numeric() {
            let unit =
                if time.data_type == DataType::Date32 { ONE_DAY / super::terms::ONE } else { 1 };
            let by = amount(by.constant.as_ref()?)?.checked_mul(unit * i128::from(sign))?;
            return Some(if grain(&time.data_type).is_some() {
                time.point.plus(by)
            } else {
                self.nudge(time.point, by)
            });
        }
        let interval = by.interval().filter(|_| is_calendar(&time.data_type))?;
        let months = i64::from(interval.months) * i64::from(sign);
        let length = fixed_length(interval) * i128::from(sign);
        let unit = grain(&time.data_type).filter(|unit| length % unit == 0)?;
        if own_zone(&time.data_type).is_none() || (interval.months, interval.days) == (0, 0) {
            return Some(self.months(time.point, months, None).plus(length));
        }
        let [shortest, longest] = month_lengths(months);
        let name = format!("{sign} {interval:?} in {}", time.data_type);
        Some(self.derive(
            TermShape::Call(name, vec![time.point]),
            unit.min(SECOND.into()),
            |terms, moved| {
                terms.between(
                    moved,
                    time.point,
                    [shortest + length - CLOCK_CHANGE, longest + length + CLOCK_CHANGE],
                );
            },
        ))
    }

    /// Returns the term for a call of any function that depends on its arguments alone.
    pub fn call(&mut self, name: &str, operands: &[Operand], returns: &DataType) -> OffsetTerm {
        let known = match (name, operands) {
            ("date_trunc", [unit, time]) => {
                unit.text().and_then(unit_width).and_then(|width| self.bucket(time, width))
            }
            ("time_bucket", [width, time]) => {
                bucket_width(width).and_then(|width| self.bucket(time, width))
            }
            ("last_day", [time]) => self
                .bucket(time, BucketLength::Months(1))
                .map(|start| self.months(start, 1, None).plus(-ONE_DAY)),
            ("timezone", [zone, time]) if is_calendar(&time.data_type) && is_zoned(returns) => zone
                .text()
                .and_then(|zone| zone.parse().ok())
                .map(|zone| self.instant(time.point, zone, Disambiguation::Later)),
            _ => None,
        };
        known.unwrap_or_else(|| {
            let arguments = operands.iter().map(|operand| (operand.point, &operand.data_type));
            self.derive(
                call_shape(name, arguments, returns),
                grain(returns).unwrap_or(1),
                |terms, result| {
                    terms.call_laws(name, operands, result);
                },
            )
        })
    }

    fn bucket(&mut self, time: &Operand, width: BucketLength) -> Option<OffsetTerm> {
        let is_whole = match width {
            BucketLength::Fixed(width) => width % grain(&time.data_type)? == 0,
            BucketLength::Months(_) => true,
        };
        // Buckets of numbers count from zero, where those of times count from a Monday.
        let is_time = is_calendar(&time.data_type) && own_zone(&time.data_type).is_none();
        (is_whole && is_time).then(|| self.floor(time.point, width))
    }

    fn call_laws(&mut self, name: &str, operands: &[Operand], result: OffsetTerm) {
        let is_plain =
            |time: &Operand| is_calendar(&time.data_type) && own_zone(&time.data_type).is_none();
        match (name, operands) {
            ("greatest", _) => {
                operands.iter().for_each(|operand| self.law(operand.point, result, Nulls::Low))
            }
            ("least", _) => {
                operands.iter().for_each(|operand| self.law(result, operand.point, Nulls::High))
            }
            (WINDOW_END, [time, _]) => self.law(time.point.plus(1), result, Nulls::Together),
            (WINDOW_START, [end]) => self.law(result, end.point, Nulls::Together),
            ("coalesce", [first, ..]) => self.law(first.point, result, Nulls::Low),
            // A business day is at least one day.
            ("add_business_days", [time, count, ..]) if is_plain(time) => {
                let day = self.floor(time.point, BucketLength::Fixed(ONE_DAY));
                match count.constant {
                    Some(ScalarValue::Int64(Some(count @ 0..))) => {
                        self.law(day.plus(i128::from(count) * ONE_DAY), result, Nulls::Together)
                    }
                    Some(ScalarValue::Int64(Some(count))) => {
                        self.law(result, day.plus(i128::from(count) * ONE_DAY), Nulls::Together)
                    }
                    _ => {}
                }
            }
            ("add_months", [time, months]) if is_plain(time) => {
                if let Some(ScalarValue::Int64(Some(months @ -1_200_000..=1_200_000))) =
                    months.constant
                {
                    self.between(result, time.point, month_lengths(months));
                    let clamped = self.months(time.point, months, None);
                    self.law(clamped, result, Nulls::Together);
                }
            }
            ("date_trunc" | "time_bucket", [width, time, origin @ ..])
                if origin.iter().all(|operand| {
                    operand.constant.as_ref().is_some_and(|constant| !constant.is_null())
                }) =>
            {
                let width = if name == "date_trunc" {
                    width.text().and_then(unit_width)
                } else {
                    bucket_width(width)
                };
                let longest = match width {
                    Some(BucketLength::Fixed(width)) => width,
                    Some(BucketLength::Months(months)) => month_lengths(months)[1],
                    None => return,
                };
                let slack = match own_zone(&time.data_type) {
                    // A bucket of elapsed time ends where the clocks go back.
                    Some(_)
                        if longest < ONE_DAY
                            && longest % grain(&time.data_type).unwrap_or(1) == 0 =>
                    {
                        0
                    }
                    Some(_) => CLOCK_CHANGE,
                    None if longest % grain(&time.data_type).unwrap_or(1) == 0
                        && (origin.is_empty() || time.data_type != DataType::Date32) =>
                    {
                        0
                    }
                    None => ONE_DAY,
                };
                self.between(result, time.point, [1 - longest - slack, 0]);
            }
            _ => {}
        }
    }
}

/// Returns the shape of a call. It includes the types, since the same function of the same numbers
/// may differ with their types.
pub fn call_shape<'t>(
    name: &str,
    arguments: impl IntoIterator<Item = (OffsetTerm, &'t DataType)>,
    returns: &DataType,
) -> TermShape {
    let (points, types): (Vec<_>, Vec<_>) = arguments.into_iter().unzip();
    TermShape::Call(format!("{name} of {types:?} to {returns}"), points)
}

fn unit_width(unit: &str) -> Option<BucketLength> {
    let seconds = |count: i128| BucketLength::Fixed(count * i128::from(SECOND));
    Some(match unit.to_lowercase().as_str() {
        "year" => BucketLength::Months(12),
        "quarter" => BucketLength::Months(3),
        "month" => BucketLength::Months(1),
        "week" => seconds(7 * 86_400),
        "day" => seconds(86_400),
        "hour" => seconds(3_600),
        "minute" => seconds(60),
        "second" => seconds(1),
        "millisecond" => BucketLength::Fixed(1_000_000),
        "microsecond" => BucketLength::Fixed(1_000),
        _ => return None,
    })
}

fn bucket_width(width: &Operand) -> Option<BucketLength> {
    if width.data_type.is_integer() {
        return amount(width.constant.as_ref()?)
            .filter(|&width| width > 0)
            .map(BucketLength::Fixed);
    }
    let interval = width.interval()?;
    match (interval.months, fixed_length(interval)) {
        (0, length @ 1..) => Some(BucketLength::Fixed(length)),
        (months @ 1.., 0) => Some(BucketLength::Months(months.into())),
        _ => None,
    }
}
