//! Calendars of business days. A calendar is any relation whose one column has its days.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Date32Type};
use datafusion_expr::{Expr, LogicalPlanBuilder};
use sqlparser::ast;
use sqlparser::ast::{Ident, Spanned};
use thence_error::{Error, ErrorCode, ErrorKind, Result, lock, query_error};
use thence_files::input::fold_name;
use thence_functions::{MapDataFusionError, exactly};
use thence_kernels::{BusinessDays, SharedDays, Span};
use thence_parser::Point;

use super::Binder;
use crate::file_table::Request;
use crate::logical::{self, Site, What};
use crate::source::Source;

/// The most days from a calendar's first to its last: about a thousand years.
const MAX_DAYS: usize = 366_000;

impl Binder<'_> {
    /// Reads the calendar that a constant names.
    pub fn calendar(&mut self, name: &ast::Expr) -> Result<BusinessDays> {
        let span = name.span();
        let name = self.name(name)?;
        if !self.state.environment.definitions.has_relation(&fold_name(&name)) {
            return Err(Error::new(ErrorKind::Column, format!("there is no calendar {name}"))
                .coded(ErrorCode::UndefinedObject)
                .help(format!("CREATE CALENDAR {name} AS SELECT day FROM … makes one"))
                .point(span));
        }
        let refuse = |fault: &str| {
            Err(query_error(format!("the calendar {name} {fault}"))
                .help("select one column of dates, with each day that is a business day")
                .point(span))
        };
        let rows = self.table(&Ident::with_quote_and_span('"', span, &name))?.0;
        let [field] = &rows.schema().fields()[..] else { return refuse("has several columns") };
        if !thence_functions::types::is_calendar(field.data_type()) {
            return refuse("does not hold dates");
        }
        let day = Expr::Column(rows.schema().columns().remove(0));
        let days = LogicalPlanBuilder::from(rows)
            .project([datafusion_expr::cast(day, DataType::Date32).alias("day")])
            .and_then(|days| Site::strip(days.distinct()?.build()?))
            .map_df_err()?;
        // For `check`, a calendar is known in advance.
        let known = Arc::new(Source::unchanging(&name, Request::of(name.clone())));
        let marked = Site::plan(days.clone(), What::Source(known), self.quote(span));
        lock(&self.state.evaluated).push((marked, self.quote(span)));

        let found =
            self.state.environment.evaluator.column(&logical::optimize(days)?, MAX_DAYS + 2)?;
        let found = exactly(&found, &DataType::Date32)?;
        let mut days: Vec<i32> = found.as_primitive::<Date32Type>().iter().flatten().collect();
        days.sort_unstable();
        match days.first().zip(days.last()) {
            None => refuse("has no days"),
            Some((first, last)) if last.abs_diff(*first) as usize >= MAX_DAYS => {
                refuse("spans more than a thousand years")
            }
            _ => Ok(BusinessDays::Listed { name: name.clone(), days }),
        }
    }

    /// Evaluates a source's delay, which may be in business days, as in `2bd`. They are those of
    /// `calendar`, or else weekdays.
    pub fn delay(&mut self, delay: &ast::Expr, calendar: Option<&ast::Expr>) -> Result<Span> {
        let text = self.text(delay.clone())?;
        let count = text.trim().strip_suffix("bd").map(|count| count.trim().parse::<u16>());
        let days = match (&count, calendar) {
            (None, None) => return self.duration(delay),
            (Some(Ok(1..)), None) => BusinessDays::Weekdays,
            (Some(Ok(1..)), Some(calendar)) => self.calendar(calendar)?,
            _ => {
                return Err(query_error("this delay is not a count of business days")
                    .help("write a whole number above zero, as in '2bd'; any other delay takes no calendar"));
            }
        };
        let days = SharedDays::new(days).ok_or_else(|| {
            Error::new(ErrorKind::Limit, "delays have used more than 1,000 different calendars")
                .help("start thence again")
        })?;
        Ok(Span::BusinessDays(count.and_then(Result::ok).unwrap_or(1), days))
    }
}
