//! The table functions of a stream: watermarks, `tumble` and `hop`. They work in a batch too.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::ScalarValue;
use datafusion_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, col, lit};
use sqlparser::ast;
use sqlparser::ast::{Ident, Spanned};
use thence_error::{ErrorCode, Result, lock, query_error};
use thence_files::input::fold_name;
use thence_functions::types::{is_calendar, is_time, is_zoned, tick};
use thence_functions::{Edge, MapDataFusionError, types};
use thence_kernels::{Number, Pace, Percentile, Span, Unit, Windows, Zone};
use thence_parser::limits::{OVERLAP, PERCENTILE_EVENTS};
use thence_parser::{Point, terms};

use super::Binder;
use super::arguments::TableArgument;
use super::nodes::{project, scan};
use crate::logical::{Lineage, Series, Watermarked};
use crate::source::{column, lag};

/// Each function's parameters, in the order in which they may go without names.
pub const FUNCTIONS: [(&str, &[&str]); 4] = [
    ("max_diff_watermark", &["source", "time_field", "max_diff"]),
    ("percentile_watermark", &["source", "time_field", "events", "percentile", "frequency"]),
    ("tumble", &["source", "time_field", "window_length", "offset", "timezone"]),
    ("hop", &["source", "time_field", "window_length", "slide", "offset", "timezone"]),
];

const EDGES: [&str; 2] = ["window_start", "window_end"];

/// The arguments of a call, matched to the names of its parameters.
struct Given {
    usage: String,
    values: Vec<(&'static str, ast::Expr)>,
}

impl Given {
    fn new(
        function: &str,
        parameters: &[&'static str],
        arguments: Vec<TableArgument>,
    ) -> Result<Self> {
        let mut given = Self {
            usage: format!("{function} takes {}", parameters.join(", ")),
            values: Vec::new(),
        };
        for (index, (name, value)) in arguments.into_iter().enumerate() {
            let span = name.as_ref().map_or(value.span(), |name| name.span);
            let found = match name.map(|name| name.value.to_lowercase()).as_deref() {
                None => parameters.get(index),
                Some("hop" | "hop_length" | "window_slide" | "step") => {
                    parameters.iter().find(|parameter| **parameter == "slide")
                }
                Some(name) => parameters.iter().find(|parameter| **parameter == name),
            };
            let found = found.filter(|name| given.find(name).is_none());
            let refusal = || {
                query_error("there is no such argument, or it is given twice")
                    .coded(ErrorCode::UndefinedObject)
                    .help(&given.usage)
                    .point(span)
            };
            given.values.push((*found.ok_or_else(refusal)?, value));
        }
        Ok(given)
    }

    fn find(&self, name: &str) -> Option<&ast::Expr> {
        self.values.iter().find(|(parameter, _)| *parameter == name).map(|(_, value)| value)
    }

    fn get(&self, name: &str) -> Result<&ast::Expr> {
        self.find(name)
            .ok_or_else(|| query_error(format!("the argument {name} is missing")).help(&self.usage))
    }
}

/// A length in months, and in nanoseconds or plain numbers.
type Length = (i64, i128);

impl Binder<'_> {
    pub fn streaming(
        &mut self,
        function: &str,
        parameters: &[&'static str],
        arguments: Vec<TableArgument>,
    ) -> Result<LogicalPlan> {
        let given = Given::new(function, parameters, arguments)?;
        let source = given.get("source")?;
        let plan = self.argument_table(source).point(source.span())?;
        let (time, data_type) = time_field(&plan, &given)?;
        let pace = match function {
            "max_diff_watermark" => {
                let value = given.get("max_diff")?;
                self.duration(value).and_then(|span| lag(span, &data_type)).point(value.span())?
            }
            "percentile_watermark" => self.percentile(&given)?,
            _ => return self.windowed(plan, time, data_type, &given, function),
        };
        Watermarked::new(plan, time, pace).plan()
    }

    /// Plans a `source` argument: `TABLE(x)`, which has been respelled as a subquery, or a name, a
    /// path or a call by itself.
    fn argument_table(&mut self, source: &ast::Expr) -> Result<LogicalPlan> {
        match (source, terms::as_call(source)) {
            (ast::Expr::Subquery(query), _) => self.subquery((**query).clone()),
            (ast::Expr::Identifier(name), _) => Ok(self.table(name)?.0),
            (_, Some((name, arguments))) => {
                Ok(self.table_function(name, arguments.to_vec(), None)?.0)
            }
            (ast::Expr::Value(_), _) => {
                let path = self.text(source.clone())?;
                Ok(self.table(&Ident::with_quote_and_span('\'', source.span(), path))?.0)
            }
            _ => Err(query_error("this is not a table").help("write source => TABLE(name)")),
        }
    }

    fn percentile(&mut self, given: &Given) -> Result<Pace> {
        let mut count = |name: &str, max: u64| {
            let value = given.get(name)?;
            let count =
                self.text(value.clone())?.parse().ok().filter(|count| (1..=max).contains(count));
            count.ok_or_else(|| {
                query_error(format!("{name} must be a positive whole number, up to {max}"))
                    .point(value.span())
            })
        };
        let events = count("events", PERCENTILE_EVENTS)?;
        let frequency = count("frequency", u32::MAX.into())?;
        let value = given.get("percentile")?;
        // As a float, 59.9 is not 59.9.
        let written = if let ast::Expr::Value(literal) = value {
            Number::parse(&literal.to_string())
        } else {
            None
        };
        let above = written.or(Number::parse(&self.text(value.clone())?));
        let rule = above.and_then(|above| Percentile::new(events as usize, above, frequency));
        rule.map(Pace::Percentile).ok_or_else(|| {
            query_error("percentile must be more than 0 and less than 100").point(value.span())
        })
    }

    /// Evaluates a window's length, slide or offset for times of type `time`. It may be negative.
    fn length(&mut self, value: &ast::Expr, time: &DataType) -> Result<Length> {
        let (is_interval, length) = match self.constant(value.clone())? {
            ScalarValue::IntervalMonthDayNano(Some(interval)) => (
                true,
                Some((
                    interval.months.into(),
                    i128::from(interval.days) * i128::from(Unit::Day.nanos())
                        + i128::from(interval.nanoseconds),
                )),
            ),
            other => {
                let text = other.to_string();
                let (sign, text) = text.strip_prefix('-').map_or((1, &*text), |rest| (-1, rest));
                match text.parse() {
                    Ok(Span::Calendar { months, nanos }) => {
                        (true, Some((sign * months, i128::from(sign) * nanos)))
                    }
                    Ok(Span::Number(number)) => (
                        false,
                        number
                            .scaled(0)
                            .filter(|&whole| number.decimals() == 0 && whole <= i64::MAX.into())
                            .map(|whole| (0, i128::from(sign) * whole)),
                    ),
                    Ok(Span::BusinessDays(..)) | Err(_) => (false, None),
                }
            }
        };
        let unit = i128::from(if is_calendar(time) { tick(time) } else { 1 });
        let name = types::name(time);
        match length.filter(|&length| {
            is_interval == is_calendar(time) || length == (0, 0) || time.is_null()
        }) {
            Some(length) if length.1 % unit == 0 && length.0.abs() <= 1_200_000 => Ok(length),
            Some(_) => Err(query_error(format!(
                "this length is too fine or too long for times of type {name}"
            ))
            .help("cast the time to TIMESTAMP or TIMESTAMP_NS")),
            None if is_calendar(time) => {
                Err(query_error(format!("the times are {name}, so this must be an interval"))
                    .help("as in INTERVAL '1 minute'"))
            }
            None => {
                Err(query_error(format!("the times are {name}, so this must be a whole number"))
                    .help("or make timestamps of them, with from_epoch_seconds or its kin"))
            }
        }
        .point(value.span())
    }

    fn zone(&mut self, given: &Given, time: &DataType) -> Result<Option<Zone>> {
        let Some(value) = given.find("timezone") else {
            return Ok(if let DataType::Timestamp(_, Some(name)) = time {
                name.parse().ok()
            } else {
                None
            });
        };
        let zone = self
            .text(value.clone())?
            .parse()
            .map_err(|cause| query_error("this is not a zone").help(format!("{cause}")));
        if !matches!(time, DataType::Timestamp(..) | DataType::Null) {
            return Err(query_error(format!("times of type {} have no zone", types::name(time)))
                .help("leave out timezone")
                .point(value.span()));
        } else if !is_zoned(time) {
            lock(&self.state.notices).push(
                "a window has a timezone and its times have none, so they are taken as UTC"
                    .to_owned(),
            );
        }
        zone.map(Some).point(value.span())
    }

    /// Plans the `function` `tumble` or `hop`, adding the columns `window_start` and
    /// `window_end`.
    fn windowed(
        &mut self,
        plan: LogicalPlan,
        mut time: Expr,
        data_type: DataType,
        given: &Given,
        function: &str,
    ) -> Result<LogicalPlan> {
        let mut positive = |name: &str| match self.length(given.get(name)?, &data_type)? {
            length @ ((1.., 0) | (0, 1..)) => Ok(length),
            _ => {
                Err(query_error(format!("{name} must be positive, and either all months or none"))
                    .point(given.get(name)?.span()))
            }
        };
        let length = positive("window_length")?;
        let slide = if function == "hop" { positive("slide")? } else { length };
        let offset =
            given.find("offset").map_or(Ok((0, 0)), |offset| self.length(offset, &data_type))?;
        let zone = self.zone(given, &data_type)?.filter(|zone| Some(*zone) != "UTC".parse().ok());
        let windows = match (length, slide, offset) {
            ((1.., _), (1.., _), _) => Windows::of_months(length.0, slide.0, offset, zone),
            ((0, _), (0, _), (0, _)) if is_calendar(&data_type) => {
                Windows::of_nanos(length.1, slide.1, offset.1, zone)
            }
            ((0, _), (0, _), (0, _)) => Windows::of_numbers(length.1, slide.1, offset.1),
            _ => {
                return Err(query_error("months and fixed lengths do not mix in one window")
                    .help("give the length and the slide both in months, or neither"));
            }
        };
        if windows.overlap() > OVERLAP.into() {
            let message = format!(
                "each row would be in {} windows, and the most is {OVERLAP}",
                windows.overlap()
            );
            return Err(thence_error::Error::new(thence_error::ErrorKind::Limit, message)
                .help("give a longer slide"));
        }
        if !is_calendar(&data_type) && data_type != DataType::Int64 {
            time = cast(time, DataType::Int64);
        }

        // An earlier window's edge columns are replaced, though one may be the time of this window.
        let is_kept =
            |column: &datafusion_common::Column| !EDGES.contains(&&*fold_name(&column.name));
        let mut columns: Vec<Expr> =
            plan.schema().columns().into_iter().filter(is_kept).map(Expr::Column).collect();
        let [start, end] = Edge::of(windows);
        let mut plan = LogicalPlanBuilder::from(plan);
        let mut count = lit(0i64);
        if windows.overlap() > 1 {
            let counts = scan(
                "\nhop",
                Arc::new(Series { start: 0, step: 1, rows: windows.overlap() as u64 }),
            )?;
            let counts = project(
                counts.clone(),
                vec![Expr::Column(counts.schema().columns().remove(0)).alias("\nhop")],
            )?;
            plan = plan.cross_join(counts).map_df_err()?;
            count = col(datafusion_common::Column::from_name("\nhop"));
        }
        let end = end.call(vec![time.clone(), count]);
        let start = start.call(vec![end.clone()]);
        if slide != length {
            plan = plan.filter(start.clone().lt_eq(time)).map_df_err()?;
        }
        columns.extend([start.alias(EDGES[0]), end.alias(EDGES[1])]);
        project(plan.build().map_df_err()?, columns)
    }
}

/// Resolves the `time_field` argument: `DESCRIPTOR(name)`, or the name by itself. The default is a
/// source's known time.
fn time_field(plan: &LogicalPlan, given: &Given) -> Result<(Expr, DataType)> {
    let declared = Lineage::of(plan).time().filter(|_| given.find("time_field").is_none());
    let (name, span) = match declared {
        Some(index) => {
            (Some(plan.schema().field(index).name().clone()), sqlparser::tokenizer::Span::empty())
        }
        None => {
            let value = given.get("time_field")?;
            let inner = match terms::as_call(value) {
                Some((name, [only])) if name.value.eq_ignore_ascii_case("descriptor") => {
                    terms::plain(only)
                }
                _ => Some(value),
            };
            let name = match inner {
                Some(ast::Expr::Identifier(name)) => Some(name.value.clone()),
                Some(ast::Expr::CompoundIdentifier(parts)) => {
                    parts.last().map(|part| part.value.clone())
                }
                Some(ast::Expr::Value(literal)) => literal.value.clone().into_string(),
                _ => None,
            };
            (name, value.span())
        }
    };
    let name = name.ok_or_else(|| {
        query_error("this is not a column").help("write time_field => DESCRIPTOR(name)").point(span)
    })?;
    let (time, data_type) = column(plan, &name).point(span)?;
    if !is_time(&data_type) && !data_type.is_null() {
        let error = query_error(format!("the time {name} is {}", types::name(&data_type)));
        return Err(error.help("name a column of timestamps, dates or whole numbers, casting it in a view if need be").point(span));
    }
    Ok((time, data_type))
}
