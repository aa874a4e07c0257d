//! Declared sources: `CREATE SOURCE`, their rows, and `FOR SYSTEM_TIME AS OF`.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::ScalarValue;
use datafusion_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use sqlparser::ast;
use sqlparser::ast::{Ident, Select, Spanned};
use thence_error::{Error, ErrorKind, Result, query_error};
use thence_files::input::{Format, fold_name};
use thence_files::text::{Form, parse_time};
use thence_functions::types::{TIMESTAMP, is_calendar, is_text, is_zoned};
use thence_functions::{MapDataFusionError, types};
use thence_join::{Midnights, Terms, TickWidth, Timing};
use thence_parser::{Point, terms};

use super::scope::Scope;
use super::{Binder, days};
use crate::file_table::{FileTable, Request};
use crate::logical::{Site, Watermarked, What};
use crate::source;
use crate::source::{Declared, KnownTimes, Source, TimeDomain, column};

const OPTIONS: &str = "key, known, event, delay, timezone, deleted, max_diff, static and format";

impl Binder<'_> {
    /// Binds `CREATE SOURCE`. `from` is a path or a call of a reader.
    pub fn declare(
        &mut self,
        name: &Ident,
        columns: &[(Ident, ast::DataType)],
        from: &ast::Expr,
        options: &[(Ident, ast::Expr)],
    ) -> Result<Source> {
        let mut request = match (from, terms::as_call(from)) {
            (_, Some((reader, arguments))) => self.reader(reader, arguments.to_vec()),
            (ast::Expr::Value(_), _) => self.text(from.clone()).map(Request::of),
            _ => Err(query_error("a source is a file")
                .help("write its path in single quotes, or call read_csv(…)")),
        }
        .map(|request| self.anchored(request))
        .point(from.span())?;
        for (column, data_type) in columns {
            if request
                .options
                .declared
                .iter()
                .any(|earlier| fold_name(earlier) == fold_name(&column.value))
            {
                return Err(query_error(format!("{column} is declared twice")).point(column.span));
            }
            request.options.declared.push(column.value.clone());
            request.types.push((
                column.value.clone(),
                super::named_type(&data_type.to_string(), &self.state.environment)
                    .point(column.span)?,
            ));
        }
        request.options.format =
            request.options.format.or(request.is_topic().then_some(Format::Jsonl));
        let mut declared = Declared::default();
        let mut is_static = false;
        for (index, (option, value)) in options.iter().enumerate() {
            let folded = option.value.to_lowercase();
            let span = option.span.union_opt(&Some(value.span()));
            if options[..index]
                .iter()
                .any(|(earlier, _)| earlier.value.eq_ignore_ascii_case(&folded))
            {
                return Err(query_error(format!("{option} is given twice")).point(option.span));
            }
            let mut set = || {
                match folded.as_str() {
                    "key" => declared.key = self.names(value)?,
                    "known" => declared.known = self.name(value)?,
                    "event" => declared.event = Some(self.name(value)?),
                    "deleted" => declared.deleted = Some(self.name(value)?),
                    "delay" => declared.delay = Some(self.duration(value)?),
                    "timezone" => {
                        let zone = self.text(value.clone())?.parse();
                        declared.zone = Some(zone.map_err(|cause| {
                            query_error("this is not a zone").help(format!("{cause}"))
                        })?);
                    }
                    "max_diff" => declared.max_diff = Some(self.duration(value)?),
                    "static" => is_static = self.either(&folded, value, ["false", "true"])?,
                    "format" => {
                        let format = Format::of_name(&format!(".{}", self.name(value)?));
                        request.options.format = Some(format.ok_or_else(|| {
                            query_error("format is csv, tsv, json, parquet, arrow or xlsx")
                        })?);
                    }
                    "start" if request.is_topic() => {
                        request.topic.starts_at_end =
                            self.either(&folded, value, ["earliest", "latest"])?
                    }
                    "bounded" if request.is_topic() => {
                        request.topic.is_bounded = self.either(&folded, value, ["false", "true"])?
                    }
                    "partitioner" if request.is_topic() => {
                        request.topic.has_custom_partitioner =
                            self.either(&folded, value, ["usual", "custom"])?
                    }
                    _ if request.is_topic() && folded.contains('.') => {
                        request.topic.settings.push((folded.clone(), self.text(value.clone())?))
                    }
                    _ => {
                        let help = match request.is_topic() {
                            true => format!(
                                "there are {OPTIONS}; start, bounded and partitioner; and any setting of the Kafka client"
                            ),
                            false => {
                                format!("there are {OPTIONS}; a reader's go in FROM read_csv(…)")
                            }
                        };
                        return Err(
                            query_error(format!("a source has no option {option}")).help(help)
                        );
                    }
                }
                Ok(())
            };
            set().point(span)?;
        }

        let Declared { known, event, deleted, delay, zone, max_diff, .. } = &declared;
        let has_times = !known.is_empty()
            || event.is_some()
            || deleted.is_some()
            || delay.is_some()
            || zone.is_some()
            || max_diff.is_some();
        if is_static && has_times {
            return Err(query_error("a static source has no times")
                .help("leave out static, or all but key")
                .point(name.span));
        } else if has_times && known.is_empty() {
            let help = "name the column in WITH (known = '…'), or, if it never changes, say WITH (static = true)";
            return Err(query_error(format!("say when the rows of {name} became known"))
                .help(help)
                .point(name.span));
        }
        request.options.expected.clone_from(&declared.key);
        let source = self
            .settle(&name.value, Request { is_static, ..request }, has_times.then_some(declared))
            .point(name.span)?;
        Ok(Source { is_undeclared: !is_static && !has_times, ..source })
    }

    /// Whether an option's value is the second of its two `choices`. Fails if it is neither.
    fn either(&mut self, option: &str, value: &ast::Expr, choices: [&str; 2]) -> Result<bool> {
        let given = self.name(value)?.to_lowercase();
        let index = choices.iter().position(|choice| *choice == given);
        index
            .map(|index| index == 1)
            .ok_or_else(|| query_error(format!("{option} is {} or {}", choices[1], choices[0])))
    }

    pub fn name(&mut self, value: &ast::Expr) -> Result<String> {
        if let ast::Expr::Identifier(name) = value {
            Ok(name.value.clone())
        } else {
            self.text(value.clone())
        }
    }

    pub fn names(&mut self, value: &ast::Expr) -> Result<Vec<String>> {
        match value {
            ast::Expr::Nested(inner) => self.names(inner),
            ast::Expr::Array(ast::Array { elem: names, .. }) | ast::Expr::Tuple(names) => {
                names.iter().map(|name| self.name(name)).collect()
            }
            _ => Ok(self.name(value)?.split(',').map(|name| name.trim().to_owned()).collect()),
        }
    }

    /// Checks a declaration against its file, and spells its columns as the file does.
    pub fn settle(
        &mut self,
        name: &str,
        mut request: Request,
        mut times: Option<Declared>,
    ) -> Result<Source> {
        if let Some(Declared { known, event, deleted, zone, .. }) = &times {
            request
                .options
                .expected
                .extend([known].into_iter().chain(event).chain(deleted).cloned());
            request.known = Some(known.clone());
            request.zone = *zone;
        }
        let plan = self.scan_file(request.clone())?.0;
        let in_file = |error: Error| {
            error.in_file(
                request
                    .path
                    .split('?')
                    .next()
                    .filter(|_| request.is_topic())
                    .unwrap_or(&request.path),
            )
        };
        for name in &request.options.expected {
            column(&plan, name).map_err(in_file)?;
        }
        if let Some(declared) = &mut times {
            let Declared { key, known, event, deleted, .. } = declared;
            for name in key.iter_mut().chain([known]).chain(event).chain(deleted) {
                *name = column(&plan, name)?.0.qualified_name().1;
            }
            check_types(&plan, declared)?;
        }
        if let Some(declared) = times.as_ref().filter(|_| request.is_topic()) {
            request.topic.key.clone_from(&declared.key);
            request.topic.deleted.clone_from(&declared.deleted);
            request.topic.event.clone_from(&declared.event);
        }
        let source = Source { name: name.to_owned(), request, times, is_undeclared: false };
        source.watermark(&plan).map(|_| source)
    }

    /// Plans a scan of a source. If the environment has a cut, only rows usable by then are kept.
    pub fn source(
        &mut self,
        source: &Arc<Source>,
        span: sqlparser::tokenizer::Span,
    ) -> Result<LogicalPlan> {
        let mut plan = self.scan_file(source.request.clone())?.0;
        if let Some(declared) = &source.times {
            let (known, _) = column(&plan, &declared.known)?;
            check_types(&plan, declared)?;
            if let Some(cut) = &self.state.environment.cut {
                let usable =
                    declared.usable(known, &KnownTimes::of(&plan, declared), &cut.clock)?;
                plan = filtered(plan, usable.lt_eq(lit(cut.time.clone())))?;
            }
        }
        let environment = &self.state.environment;
        if let Some((time, pace)) = source
            .watermark(&plan)?
            .filter(|_| environment.inputs.is_live() && !environment.inspects)
        {
            plan =
                Watermarked { is_declared: true, ..Watermarked::new(plan, time, pace) }.plan()?;
        }
        let what = if source.is_undeclared {
            What::File(source.name.clone())
        } else {
            What::Source(source.clone())
        };
        Ok(Site::plan(plan, what, self.quote(span)))
    }

    /// Plans `FOR SYSTEM_TIME AS OF`: the rows that were usable at `time`, less those that a later
    /// version or a deletion had replaced.
    pub fn snapshot(
        &mut self,
        mut plan: LogicalPlan,
        time: &ast::Expr,
        span: sqlparser::tokenizer::Span,
    ) -> Result<LogicalPlan> {
        let source = match Site::of(&plan).map(|site| &site.mark.what) {
            Some(What::Source(source)) => source.clone(),
            _ => {
                let help =
                    "declare it with CREATE SOURCE, and take the snapshot inside any view or WITH";
                return Err(query_error("FOR SYSTEM_TIME needs a declared source").help(help));
            }
        };
        let at = self.moment(time)?;
        let Some(declared @ Declared { key, known, event, deleted, .. }) = &source.times else {
            return Ok(plan);
        };
        let mut clock = TimeDomain::new(at.data_type(), None);
        let column = column(&plan, known)?.0;
        let times = KnownTimes::of(&plan, declared);
        if is_zoned(&clock.data_type) && !is_zoned(&times.data_type) {
            let scope = Scope::empty()?;
            clock.is_present =
                days::is_present(&scope.plan, &self.expression(time.clone(), &scope)?);
        }
        declared.check_comparable(&source.name, &times, &clock)?;
        let is_usable = declared.usable(column.clone(), &times, &clock)?.lt_eq(lit(at.clone()));
        if !clock.is_days && declared.delay.is_none() {
            plan = source::waited_for(plan, FileTable::known)?;
        }
        let usable = filtered(plan.clone(), is_usable)?;
        let terms = Terms { wait: declared.wait(&times, &clock), ..Terms::default() };
        let timing =
            Timing::declared(&clock.data_type, &times.data_type, None, terms, TickWidth::Wide)?;
        // The first scan nearly always ends at the first row. The second looks at the snapshot's
        // day.
        if self.may_be_days(&plan, &column, &timing, &at)?
            && self.may_be_days(&usable, &column, &timing, &at)?
        {
            let known = format!("{}.{known}", source.name);
            let error = Error::new(ErrorKind::Usage, Midnights::complaint(&known, "the snapshot"));
            return Err(error.help(
                "if they are dates, declare delay = '1d' to use each once its day has ended; \
                 if the rows were known at midnight, declare delay = '0s'",
            ));
        }

        let quoted = |name: &String| Ident::with_quote('"', name).to_string();
        let over = |event: Option<&String>| {
            let subject: Vec<String> = key.iter().chain(event).map(quoted).collect();
            let partition = if subject.is_empty() {
                String::new()
            } else {
                format!("PARTITION BY {}", subject.join(", "))
            };
            format!("{partition} ORDER BY {}", quoted(known))
        };
        let mut tests = Vec::new();
        // With no event, each row is a fact of its own, even beside another of the same instant.
        if event.is_some() {
            tests.push(format!("lead(1) OVER ({}) IS NULL", over(event.as_ref())));
        }
        if let Some(deleted) = deleted {
            tests.push(format!(
                "count(nullif(CAST({} AS BOOLEAN), false)) OVER ({} ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING) = 0",
                quoted(deleted),
                over(event.as_ref()),
            ));
        }
        let qualify = (!tests.is_empty()).then(|| terms::expr(&tests.join(" AND ")));
        let plan = self.select(Select { qualify, ..terms::star() }, &Scope::of(usable), None)?;
        Ok(Site::plan(plan, What::Snapshot, self.quote(span.union(&time.span()))))
    }

    /// Whether the known times of `rows` are all midnights, and `at` is a time of day among them.
    fn may_be_days(
        &self,
        rows: &LogicalPlan,
        known: &Expr,
        timing: &Timing,
        at: &ScalarValue,
    ) -> Result<bool> {
        let environment = &self.state.environment;
        if !timing.may_be_days || environment.cut.is_some() || environment.inputs.is_live() {
            return Ok(false);
        }
        let (at, _) =
            timing.at.ticks::<i128>(&at.to_array().map_df_err()?, 0, &|fault| fault.error)?;
        let midnights = Midnights::default();
        midnights.see_at(&timing.at, &at, None);
        if midnights.has_times_of_day() {
            environment.evaluator.watch_known(rows, known, timing, &midnights)?;
        }
        Ok(midnights.is_ambiguous())
    }

    /// Evaluates a constant time, which may be written as text.
    pub fn moment(&mut self, time: &ast::Expr) -> Result<ScalarValue> {
        let mut value = self.constant(time.clone()).map_err(|error| match error.kind {
            ErrorKind::Column => query_error("the time must be a constant")
                .help("for each row's own time, write an ASOF JOIN"),
            _ => error,
        })?;
        if let Some(Some(text)) = value.try_as_str() {
            let named = match parse_time(text, None).map(|moment| moment.form) {
                Ok(Form::Date) => "DATE",
                Ok(Form::Instant) => "TIMESTAMPTZ",
                _ => "TIMESTAMP",
            };
            value =
                self.constant(terms::cast(time.clone(), terms::data_type(named).expect("a type")))?;
        }
        if value.is_null() {
            return Err(query_error("the time is null").help("give one, as in DATE '2024-05-15'"));
        }
        Ok(value)
    }
}

fn filtered(plan: LogicalPlan, test: Expr) -> Result<LogicalPlan> {
    LogicalPlanBuilder::from(plan).filter(test).and_then(LogicalPlanBuilder::build).map_df_err()
}

/// Fails unless the known, event and deleted columns have types that suit their roles, and the
/// delay and the zone suit the known times.
pub fn check_types(plan: &LogicalPlan, declared: &Declared) -> Result<()> {
    let refuse = |role: &str, name: &str, data_type: &DataType, help: &str| {
        Err(query_error(format!("the {role} column {name} is {}", types::name(data_type)))
            .help(help))
    };
    let is_time = |data_type: &DataType| {
        is_calendar(data_type) || data_type.is_numeric() || data_type.is_null()
    };
    let known = column(plan, &declared.known)?.1;
    if !is_time(&known) {
        return refuse(
            "known",
            &declared.known,
            &known,
            "name a column of dates, timestamps or numbers",
        );
    }
    if let Some(name) = &declared.event {
        let event = column(plan, name)?.1;
        if !is_time(&event) && !is_text(&event) {
            return refuse(
                "event",
                name,
                &event,
                "name a column of times, or of periods such as 2024Q1",
            );
        }
    }
    if let Some(name) = &declared.deleted {
        let deleted = column(plan, name)?.1;
        if !arrow::compute::can_cast_types(&deleted, &DataType::Boolean) {
            return refuse(
                "deleted",
                name,
                &deleted,
                "name a column of true and false, or of 1 and 0",
            );
        }
    }
    let at =
        TimeDomain::new(if known == DataType::Date32 { TIMESTAMP } else { known.clone() }, None);
    let terms =
        Terms { wait: declared.wait(&KnownTimes::new(known.clone()), &at), ..Terms::default() };
    let has_units = matches!(declared.delay, Some(thence_kernels::Span::Calendar { .. }));
    if known.is_numeric() && (has_units || declared.zone.is_some()) {
        let help = format!(
            "if they are dates, read them so: FROM read_csv(…, types => {{'{}': 'DATE'}})",
            declared.known
        );
        return Err(query_error(
            "the known times are plain numbers, so they have no zone, and their delay has no unit",
        )
        .help(help));
    }
    match Timing::declared(&at.data_type, &known, None, terms, TickWidth::Narrow) {
        Ok(_) => Ok(()),
        Err(_) => Err(query_error("the known times are dates, but the delay has no unit")
            .help("add one, as in delay = '1d'")),
    }
}
