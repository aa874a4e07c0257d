//! Choosing the axis for a join's times, from what its columns hold and its durations need.

use arrow::datatypes::DataType;
use thence_error::{Error, ErrorKind, Message, Result, Retry, Setting, message};
use thence_files::input::Survey;
use thence_files::text::{Form, Spelling, quote};
use thence_kernels::{Axis, Direction, Disambiguation, Rule, Span, Step, Unit, Zone};

use super::clock::{Forms, Meaning, TickReader};
use super::lag::Lag;
use super::wait::Wait;
use crate::Epoch;

/// The decimals of an exact axis. With 64-bit whole numbers, that fills a 128-bit tick.
const MAX_SCALE: u32 = 18;

/// How many bits a join's ticks have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum TickWidth {
    /// 64 bits, which a join starts with.
    Narrow,
    /// 128 bits.
    Wide,
}

impl TickWidth {
    /// Returns the width for an attempt that follows these retries.
    pub fn after(retries: &[Retry]) -> Self {
        if retries.contains(&Retry::NarrowTicks) { Self::Wide } else { Self::Narrow }
    }
}

/// A join's as-of rule, and the readers that turn its time columns into ticks.
pub struct Timing {
    pub rule: Rule,
    pub at: TickReader,
    pub known: TickReader,
    pub event: Option<TickReader>,
    pub lag: Lag,
    /// Whether the known times must be [watched](crate::Midnights), as they may be dates stored as
    /// midnights.
    pub may_be_days: bool,
    pub width: TickWidth,
}

/// The join options that affect how times are compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Terms {
    pub direction: Direction,
    pub strict: bool,
    pub within: Option<Span>,
    pub max_age: Option<Span>,
    pub wait: Wait,
    /// Whether the query has said when a day's rows are known, so that a midnight is an instant.
    pub trusts_midnights: bool,
}

/// The time columns of a join.
pub(crate) struct TimeColumns {
    pub at: TimeColumn,
    pub known: TimeColumn,
    pub event: Option<TimeColumn>,
}

impl Timing {
    /// Plans the timing of the columns of files. Of `terms.wait`, only the delay and the zones are
    /// read, since the rest follows from the forms that the times turn out to have.
    pub(crate) fn surveyed(
        columns: TimeColumns,
        terms: Terms,
        width: TickWidth,
        notices: &mut Vec<Message>,
    ) -> Result<Self> {
        let Wait { delay, zones, .. } = terms.wait;
        let wait = |at: Forms, known: Forms| {
            Wait::between(at.precision(), known.precision(), delay, zones)
        };
        Self::of(columns, terms, wait, width, notices)
    }

    /// Plans the timing of columns whose types are declared and agree.
    pub fn declared(
        at: &DataType,
        known: &DataType,
        event: Option<&DataType>,
        terms: Terms,
        width: TickWidth,
    ) -> Result<Self> {
        let column = |data_type| TimeColumn::declared(data_type, String::new(), String::new());
        let columns = TimeColumns {
            at: column(at)?,
            known: column(known)?,
            event: event.map(column).transpose()?,
        };
        Self::of(columns, terms, |_, _| terms.wait, width, &mut Vec::new())
    }

    /// Chooses the axis and builds the readers. `wait` is called once the forms of the left times
    /// and the known times are settled.
    fn of(
        TimeColumns { mut at, mut known, mut event }: TimeColumns,
        terms: Terms,
        wait: impl Fn(Forms, Forms) -> Wait,
        width: TickWidth,
        notices: &mut Vec<Message>,
    ) -> Result<Self> {
        let spans = [
            (Setting::Delay, terms.wait.delay),
            (Setting::Within, terms.within),
            (Setting::MaxAge, terms.max_age),
        ];
        let given: Vec<Span> = spans.iter().filter_map(|(_, span)| *span).collect();
        // Events are compared only with each other, unless their age is limited.
        let (shared, alone) =
            if terms.max_age.is_some() { (event.as_mut(), None) } else { (None, event.as_mut()) };
        let mut columns: Vec<_> = [&mut at, &mut known].into_iter().chain(shared).collect();
        let [left_zone, zone] =
            [0, 1].map(|side| terms.wait.instant_zones().map(|zones| zones[side]));
        let axis = choose(&mut columns, &given, zone, width, notices)?;
        let event_axis = alone.map(|event| choose(&mut [event], &[], zone, width, notices));
        let event_axis = event_axis.transpose()?.unwrap_or(axis);

        let [delay, within, max_age] =
            spans.map(|(setting, span)| span.map(|span| step(axis, setting, span)).transpose());
        let direction = terms.direction;
        let strict = terms.strict;
        let rule = Rule { axis, direction, strict, within: within?, max_age: max_age? };
        let wait = wait(at.forms, known.forms);
        let is_backward = direction == Direction::Backward;
        let lag = match (delay?, wait.zones.filter(|_| wait.days_in_two_zones)) {
            (delay, Some(zones)) => Lag::TwoZones { zones, delay, strict },
            (Some(delay), None) => Lag::Delay(delay),
            (None, None) if is_backward && wait.next_day => {
                notices.push(message!(
                    "{} has dates with no hour, so each counts from the start of the next day \
                     ({} replaces that day)",
                    known.describe(),
                    Setting::Delay
                ));
                Lag::NextDay
            }
            (None, None) => Lag::None,
        };
        let may_be_days = is_backward
            && !lag.is_some()
            && !terms.trusts_midnights
            && at.forms.has_clocks()
            && known.forms.has_clocks();
        let left_axis = match axis {
            Axis::Calendar { unit, zone } => Axis::Calendar { unit, zone: zone.and(left_zone) },
            numbers => numbers,
        };
        // In a repeated hour, `at` is as early as it can be and `known` as late.
        Ok(Self {
            rule,
            at: at.clock(left_axis, Disambiguation::Earlier),
            known: known.clock(axis, Disambiguation::Later),
            event: event.map(|event| TickReader {
                takes_periods: true,
                ..event.clock(event_axis, Disambiguation::Later)
            }),
            lag,
            may_be_days,
            width,
        })
    }
}

fn step(axis: Axis, setting: Setting, span: Span) -> Result<Step> {
    axis.step(span).ok_or_else(|| match (axis, span) {
        (Axis::Calendar { .. }, Span::Number(number)) => Error::new(
            ErrorKind::Type,
            message!("{} {} has no unit, but the times are dates", setting, number.to_string()),
        )
        .help(message!(
            "add one, as in {} or {}",
            setting.to(format!("{number}d")),
            setting.to(format!("{number}h"))
        )),
        _ => Error::new(
            ErrorKind::Type,
            message!("{} has a unit, but the times are plain numbers", setting),
        )
        .help(message!(
            "give a bare number, or say what the times count with {}",
            Setting::Epoch.one_of("s|ms|us|ns|excel")
        )),
    })
}

/// The numbers in a column.
#[derive(Clone, Copy)]
struct NumberProfile {
    scale: u32,
    is_float: bool,
    /// Whether the numbers are text that looks like 20240131.
    look_like_dates: bool,
}

/// What a time column holds. With no forms and no numbers it has no readable value.
#[derive(Default)]
pub(crate) struct TimeColumn {
    file: String,
    name: String,
    column: usize,
    spelling: Spelling,
    short_years: bool,
    forms: Forms,
    unit: Unit,
    /// The zone that the column's type names, unless that is UTC.
    stated_zone: Option<Zone>,
    numbers: Option<NumberProfile>,
    epoch: Option<Epoch>,
}

impl TimeColumn {
    pub fn surveyed(survey: &Survey<'_>, column: usize, epoch: Option<Epoch>) -> Result<Self> {
        let table = survey.table();
        let spelling = survey.spelling(column);
        let file = table.name().to_owned();
        let source = &table.columns()[column];
        let data_type = if source.is_text() { &DataType::Null } else { &source.data_type };
        let declared = Self::declared(data_type, file, source.name().to_owned())?;
        let mut this = Self { column, spelling, epoch, ..declared };
        if source.is_text() {
            this.profile(survey);
        }
        Ok(this)
    }

    fn declared(data_type: &DataType, file: String, name: String) -> Result<Self> {
        let mut this = Self { file, name, ..Self::default() };
        let exact = |scale| Some(NumberProfile { scale, is_float: false, look_like_dates: false });
        match data_type {
            DataType::Null => {}
            DataType::Date32 => this.forms.dates = true,
            DataType::Timestamp(unit, zone) => {
                this.unit = (*unit).into();
                this.stated_zone = zone
                    .as_deref()
                    .filter(|name| *name != "UTC")
                    .and_then(|name| name.parse().ok());
                this.forms.add(if zone.is_some() { Form::Instant } else { Form::Local });
            }

            DataType::Decimal32(_, scale)
            | DataType::Decimal64(_, scale)
            | DataType::Decimal128(_, scale)
            | DataType::Decimal256(_, scale) => this.numbers = exact((*scale).max(0) as u32),
            integer if integer.is_integer() => this.numbers = exact(0),
            float if float.is_floating() => {
                this.numbers =
                    Some(NumberProfile { scale: 0, is_float: true, look_like_dates: false });
            }
            other => {
                return Err(this
                    .error(format!("a column of {other} cannot be a time"))
                    .help("name a column of dates, timestamps or numbers"));
            }
        }
        Ok(this)
    }

    /// Infers what a text column holds from the majority of its cells. The others then fail to
    /// read, each at its own line.
    fn profile(&mut self, survey: &Survey<'_>) {
        let times = survey.profile(self.column).times;
        let numbers = survey.numbers(self.column);
        self.short_years = times.short_years;
        if times.count() > 0
            && times.count() + numbers.compact_dates >= numbers.count - numbers.compact_dates
        {
            let dates = times.dates + times.periods + numbers.compact_dates > 0;
            self.forms = Forms { dates, locals: times.locals > 0, instants: times.instants > 0 };
            self.unit = if self.forms.has_clocks() { Unit::Nano } else { Unit::Day };
        } else if numbers.count > 0 {
            self.numbers = Some(NumberProfile {
                scale: numbers.decimals,
                is_float: numbers.unbounded,
                look_like_dates: numbers.compact_dates * 2 > numbers.count,
            });
        }
    }

    /// Reads the column's numbers as times on the calendar.
    fn leave_numbers(&mut self, NumberProfile { scale, is_float, .. }: NumberProfile) {
        let is_whole = scale == 0 && !is_float;
        let (form, unit) = match self.epoch {
            Some(Epoch::Unix(unit)) => (Form::Instant, if is_whole { unit } else { Unit::Nano }),
            Some(Epoch::Excel) if !is_whole => (Form::Local, Unit::Milli),
            _ => (Form::Date, Unit::Day),
        };
        self.unit = unit;
        self.forms.add(form);
        self.forms.dates |= self.epoch == Some(Epoch::Excel);
    }

    fn clock(&self, axis: Axis, reading: Disambiguation) -> TickReader {
        let meaning = match (self.numbers, axis, self.epoch) {
            (None, ..) => Meaning::Calendar,
            (_, Axis::Calendar { .. }, Some(epoch)) => Meaning::Epoch(epoch),
            (_, Axis::Calendar { .. }, None) => Meaning::CompactDate,
            _ => Meaning::Number,
        };
        let column = self.column;
        let forms = self.forms;
        let spelling = self.spelling;
        let stated_zone = self.stated_zone;
        TickReader {
            column,
            axis,
            meaning,
            forms,
            spelling,
            reading,
            takes_periods: false,
            stated_zone,
        }
    }

    fn describe(&self) -> String {
        format!("{} in {}", quote(&self.name), self.file)
    }

    fn error(&self, message: String) -> Error {
        Error::new(ErrorKind::Type, message).in_file(&self.file).in_column(&self.name)
    }
}

/// Chooses an axis that is fine enough for all the `columns` and `spans`.
fn choose(
    columns: &mut [&mut TimeColumn],
    spans: &[Span],
    zone: Option<Zone>,
    width: TickWidth,
    notices: &mut Vec<Message>,
) -> Result<Axis> {
    let numbers: Vec<NumberProfile> = columns.iter().filter_map(|column| column.numbers).collect();
    let has_units = spans.iter().any(|span| !matches!(span, Span::Number(_)));
    let has_bare = spans.iter().any(|span| span.is_bare());
    let is_calendar = |c: &&mut TimeColumn| {
        c.forms != Forms::default() || (c.numbers.is_some() && c.epoch.is_some())
    };
    let look_like_dates =
        !numbers.is_empty() && numbers.iter().all(|numbers| numbers.look_like_dates);
    if columns.iter().any(is_calendar) || has_units || (look_like_dates && !has_bare) {
        return calendar(columns, spans, zone, notices);
    }
    if look_like_dates {
        notices.push(
            format!(
                "{} looks like dates, but a duration with no unit reads it as plain numbers",
                columns[0].describe(),
            )
            .into(),
        );
    }
    let decimals =
        |span: &Span| if let Span::Number(number) = span { number.decimals() } else { 0 };
    let scale = numbers.iter().map(|numbers| numbers.scale).chain(spans.iter().map(decimals)).max();
    let scale = scale.unwrap_or(0);
    Ok(match numbers.iter().any(|numbers| numbers.is_float) || scale > MAX_SCALE {
        // Floats have met a whole number that no float holds.
        true if (width == TickWidth::Wide) => Axis::Decimal { scale: MAX_SCALE },
        true => Axis::Float,
        false => Axis::Decimal { scale },
    })
}

fn calendar(
    columns: &mut [&mut TimeColumn],
    spans: &[Span],
    zone: Option<Zone>,
    notices: &mut Vec<Message>,
) -> Result<Axis> {
    // Numbers that turn out not to be dates have a better error than any about zones.
    let is_doubtful =
        |c: &&mut TimeColumn| c.epoch.is_none() && c.numbers.is_some_and(|n| !n.look_like_dates);
    let doubtful =
        columns.iter().find(|column| is_doubtful(column)).map(|column| column.describe());
    for column in columns.iter_mut() {
        if let Some(numbers) = column.numbers {
            column.leave_numbers(numbers);
        }
        if column.short_years {
            notices.push(
                format!("{} has two-digit years, read as 1969 to 2068", column.describe()).into(),
            );
        }
    }
    let zoned = columns.iter().find(|column| column.forms.instants);
    let zoneless = columns.iter().find(|column| column.forms.dates || column.forms.locals);
    if let (Some(zoned), Some(zoneless), None) = (zoned, zoneless, zone) {
        let with = zoned.describe();
        let without = zoneless.describe();
        let message = match with == without {
            true => format!("some times of {with} have a zone, and others have none"),
            false => format!("the times of {with} have a zone, but those of {without} have none"),
        };
        let mut help = message!(
            "name the zone of those that have none, as in {} \
                        or {}",
            Setting::Timezone.to("America/New_York"),
            Setting::Timezone.to("UTC")
        );
        if let Some(numbers) = doubtful {
            help = message!(
                "if the numbers of {} count from 1970, pass {}; else {}",
                numbers,
                Setting::Epoch.one_of("s|ms|us|ns"),
                help
            );
        }
        return Err(zoneless.error(message).help(help));
    }
    // Dates compare as days, wherever they are.
    let zone = zone.filter(|_| columns.iter().any(|column| column.forms.has_clocks()));
    let of_span = |span: &Span| match span {
        Span::Calendar { nanos, .. } => Unit::dividing(*nanos),
        Span::Number(_) | Span::BusinessDays(..) => Unit::Day,
    };
    let unit = columns.iter().map(|column| column.unit).chain(spans.iter().map(of_span)).max();
    Ok(Axis::Calendar { unit: unit.unwrap_or(Unit::Day), zone })
}
