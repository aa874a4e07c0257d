//! `thence join --window`: aggregates over trailing windows, for users who write no SQL.
//!
//! The join's options are declared as two sources, and it runs as the query that it stands for:
//!
//! ```text
//! SELECT l.*, w.* FROM left l, LATERAL (
//!   SELECT count(*) FILTER (WHERE r.paid > l.ts - 1 day) AS count_1d, …
//!   FROM right FOR SYSTEM_TIME AS OF l.ts r
//!   WHERE r.shop = l.shop AND r.paid <= l.ts AND r.paid > l.ts - the longest window) w
//! ```

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_expr::utils::conjunction;
use datafusion_expr::{LogicalPlan, LogicalPlanBuilder, col};
use datafusion_functions_aggregate::expr_fn::{max, min};
use sqlparser::ast::{BinaryOperator, Expr, Ident, visit_expressions_mut};
use thence_error::{Error, ErrorKind, Message, Result, Setting, message};
use thence_exec::Outcome;
use thence_files::input::{Extent, Typing, find_column, fold_name};
use thence_files::output::OutputFormat;
use thence_functions::MapDataFusionError;
use thence_functions::types::{is_calendar, is_text, is_zoned};
use thence_join::{Input, JoinOptions, Side, SideColumn};
use thence_kernels::calendar::SECOND;
use thence_kernels::{Direction, Span};
use thence_parser::{Script, terms};
use thence_plan::file_table::Request;
use thence_plan::source::{Declared, Source};
use thence_plan::{bind, logical};
use thence_runtime::quantities::count;

use super::Session;
use crate::planner::Planner;

/// What a join with windows takes beyond its [`JoinOptions`].
#[derive(Clone, Debug, Default)]
pub struct WindowOptions {
    /// The length of each window, as the user wrote it.
    pub windows: Vec<String>,
    /// A list of SQL aggregates, as after `SELECT`.
    pub aggregates: Option<String>,
    /// The right columns that a correction shares with the row that it replaces.
    pub id: Vec<String>,
    /// The user's word that no right row corrects another.
    pub is_append_only: bool,
}

pub struct WindowReport {
    pub outcome: Outcome,
    /// The columns of the joined rows. Those of the right side are the aggregates.
    pub columns: Vec<SideColumn>,
    pub summary: String,
}

fn usage(message: Message, help: impl Into<Message>) -> Error {
    Error::new(ErrorKind::Usage, message).help(help)
}

fn quoted(name: &str) -> String {
    Ident::with_quote('"', name).to_string()
}

impl WindowOptions {
    /// Whether any of them is given, so that the join is not an as-of join.
    pub fn are_given(&self) -> bool {
        !self.windows.is_empty()
            || self.aggregates.is_some()
            || !self.id.is_empty()
            || self.is_append_only
    }

    fn check(&self, join: &JoinOptions) -> Result<()> {
        if self.windows.is_empty() || self.aggregates.is_none() {
            let message = message!(
                "a join with windows needs both {} and {}",
                Setting::Window,
                Setting::Aggregate
            );
            return Err(usage(
                message,
                "give a length such as 7d, and an aggregate such as count(*)",
            ));
        }
        let conflicts = [
            (Setting::Direction, join.direction != Direction::Backward),
            (Setting::Within, join.within.is_some()),
            (Setting::MaxAge, join.max_age.is_some()),
            (Setting::Epoch, join.left.epoch.or(join.right.epoch).is_some()),
        ];
        if let Some((setting, _)) = conflicts.into_iter().find(|(_, is_given)| *is_given) {
            let message = message!("{} cannot be combined with {}", setting, Setting::Window);
            return Err(usage(message, "leave out one of the two, or write the query in SQL"));
        } else if join.strict && (join.delay.is_some() || !self.id.is_empty()) {
            let message = message!(
                "a strict join with {} takes no {} and no {}",
                Setting::Window,
                Setting::Delay,
                Setting::Id
            );
            return Err(usage(
                message,
                message!("in its place, make the {} one tick longer, as in 1us", Setting::Delay),
            ));
        }
        Ok(())
    }
}

/// Spells the start of a window of `length` that ends at `at`.
fn window_start(at: &str, at_type: &DataType, length: &str) -> Result<String> {
    let refuse = |help: String| usage(message!("{} cannot be '{}'", Setting::Window, length), help);
    match (length.parse().map_err(|cause| refuse(format!("{cause}")))?, is_calendar(at_type)) {
        (Span::Number(number), false) if number.digits() > 0 => Ok(format!("{at} - {number}")),
        (Span::Calendar { months, nanos }, true) if (months, nanos) != (0, 0) => {
            // A fixed length is elapsed time, as in the join's other durations.
            let hour = 3_600 * i128::from(SECOND);
            Ok(format!(
                "{at} - INTERVAL '{months} months {} hours {} nanoseconds'",
                nanos / hour,
                nanos % hour
            ))
        }
        (_, true) => Err(refuse("give a length of time above zero, such as 30m or 7d".into())),
        (_, false) => {
            Err(refuse("the times are plain numbers, so give a number above zero".into()))
        }
    }
}

/// Returns `item` with `test` added to the `FILTER` of each of its aggregates, or `None` if it has none.
fn restricted(item: &Expr, test: Option<&Expr>) -> Option<Expr> {
    let mut item = item.clone();
    let mut has_aggregate = false;
    _ = visit_expressions_mut(&mut item, |term| {
        if let Expr::Function(call) = term
            && thence_functions::is_aggregate(&call.name.to_string().to_lowercase())
        {
            has_aggregate = true;
            let tests =
                test.cloned().into_iter().chain(call.filter.take().map(Expr::Nested)).map(Box::new);
            call.filter = tests.reduce(|left, right| {
                Expr::BinaryOp { left, op: BinaryOperator::And, right }.into()
            });
        }
        ControlFlow::<()>::Continue(())
    });
    has_aggregate.then_some(item)
}

/// Returns each aggregate's name and expression. `sum(cents)` is called `sum_cents`.
fn named_aggregates(text: &str) -> Result<Vec<(String, Expr)>> {
    let example = "write a list such as count(*), sum(cents) AS total";
    let items = terms::select_items(text)
        .ok_or_else(|| usage(message!("cannot read {} as SQL", Setting::Aggregate), example))?;
    let named = |(expr, alias): (Expr, Option<Ident>)| {
        if restricted(&expr, None).is_none() {
            return Err(usage(
                message!(
                    "{} has {}, which is not an aggregate",
                    Setting::Aggregate,
                    expr.to_string()
                ),
                example,
            ));
        }
        let text = expr.to_string().replace("DISTINCT ", "distinct ");
        let words =
            text.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty());
        Ok((alias.map_or_else(|| words.collect::<Vec<_>>().join("_"), |alias| alias.value), expr))
    };
    items.into_iter().map(named).collect()
}

fn request(input: &Input) -> Request {
    let path = input.path.to_string_lossy().into_owned();
    Request { frame: input.frame.clone(), options: input.read.clone(), ..Request::of(path) }
}

/// Refuses rows of `right` that share a key and an event, but were known at different times. The later
/// may correct the earlier, as a restatement does, or be a second event, as a payment can.
fn refuse_possible_corrections(
    right: LogicalPlan,
    declared: &Declared,
    planner: &Planner,
) -> Result<()> {
    let column = |name: &String| Ok(bind::column(&right, name)?.0);
    let subject =
        declared.key.iter().chain(&declared.event).map(column).collect::<Result<Vec<_>>>()?;
    let known = column(&declared.known)?;
    let can_match = subject.iter().cloned().map(datafusion_expr::Expr::is_not_null);
    let repeated = LogicalPlanBuilder::from(right)
        .filter(conjunction(can_match).expect("there is an event"))
        .and_then(|rows| {
            rows.aggregate(subject, [min(known.clone()).alias("first"), max(known).alias("last")])?
                .filter(col("first").lt(col("last")))?
                .build()
        });
    let repeated = logical::optimize(repeated.map_df_err()?)?;
    if thence_exec::column(&repeated, &planner.0.runner.local(), 1)?.is_empty() {
        return Ok(());
    }
    let subject = declared.key.iter().chain(&declared.event).cloned().collect::<Vec<_>>().join(",");
    Err(usage(
        message!(
            "some right rows repeat the {} of a row that was known earlier, so they may be corrections",
            &subject
        ),
        message!(
            "if they are, set {} to the columns that identify a row, such as {}; if every row counts, set {}",
            Setting::Id,
            &subject,
            Setting::AppendOnly
        ),
    ))
}

/// Both sides of a join, declared.
struct Sides<'s> {
    join: &'s JoinOptions,
    left: LogicalPlan,
    right: LogicalPlan,
    declared: Declared,
}

impl Sides<'_> {
    /// Spells a column of the left rows `l` or the right rows `r`, and returns its type.
    fn column(&self, side: Side, name: &str) -> Result<(String, DataType)> {
        let (rows, alias) = if side == Side::Left { (&self.left, "l") } else { (&self.right, "r") };
        let (column, data_type) = bind::column(rows, name)?;
        Ok((format!("{alias}.{}", quoted(&column.qualified_name().1)), data_type))
    }

    /// Spells the left time and a right one so that they compare as instants, if either is one.
    fn times(&self, right: &str) -> Result<[String; 2]> {
        let (at, at_type) = self.column(Side::Left, &self.join.at)?;
        let (mut time, time_type) = self.column(Side::Right, right)?;
        if is_text(&time_type) {
            time = format!("period_end({time})");
        }
        let placed = |time: String, is_instant: bool| match self.join.timezone {
            _ if is_instant || is_zoned(&at_type) == is_zoned(&time_type) => Ok(time),
            Some(zone) => Ok(format!("({time}::TIMESTAMP AT TIME ZONE '{zone}')")),
            None => {
                let message =
                    message!("only one of {} and {} has a time zone", &self.join.at, right);
                Err(usage(message, message!("say where the other is, with {}", Setting::Timezone)))
            }
        };
        Ok([placed(at, is_zoned(&at_type))?, placed(time, is_zoned(&time_type))?])
    }

    /// Spells the lateral subquery, and returns it with the names of its aggregates. Its last column
    /// is null where the longest window has no row.
    fn subquery(&self, options: &WindowOptions) -> Result<(String, Vec<String>)> {
        let Declared { known, event, .. } = &self.declared;
        let (snapshot_time, at_type) = self.column(Side::Left, &self.join.at)?;
        let [at, event] = self.times(event.as_ref().unwrap_or(known))?;
        let starts =
            options.windows.iter().map(|length| window_start(&at, &at_type, length.trim()));
        let starts = starts.collect::<Result<Vec<_>>>()?;
        let aggregates = named_aggregates(options.aggregates.as_deref().unwrap_or_default())?;
        let mut items = Vec::new();
        let mut names = Vec::new();
        for (length, start) in options.windows.iter().zip(&starts) {
            let test = (starts.len() > 1).then(|| terms::expr(&format!("{event} > {start}")));
            for (name, aggregate) in &aggregates {
                items.extend(
                    restricted(aggregate, test.as_ref())
                        .map(|item| format!("{item} AS \"{}\"", items.len())),
                );
                names.push(format!("{name}_{}", length.trim()));
            }
        }
        let earliest = if let [only] = &starts[..] {
            only.clone()
        } else {
            format!("least({})", starts.join(", "))
        };
        let mut tests = vec![format!("{event} <= {at}"), format!("{event} > {earliest}")];
        for key in &self.join.by {
            tests.push(format!(
                "{} = {}",
                self.column(Side::Right, &key.right)?.0,
                self.column(Side::Left, &key.left)?.0
            ));
        }
        if self.join.strict {
            let [at, known] = self.times(known)?;
            tests.push(format!("{known} < {at}"));
        }
        let query = format!(
            "SELECT {}, nullif(count(*), 0) AS matches FROM \"right\" FOR SYSTEM_TIME AS OF {snapshot_time} r WHERE {}",
            items.join(", "),
            tests.join(" AND "),
        );
        Ok((query, names))
    }

    /// Names and orders the output's columns.
    fn layout(&self, aggregates: Vec<String>) -> Result<Vec<SideColumn>> {
        let names = self.left.schema().fields().iter().map(|field| field.name().clone());
        let of_side = |side| move |(index, name)| SideColumn { side, index, name };
        let all: Vec<SideColumn> = names
            .enumerate()
            .map(of_side(Side::Left))
            .chain(aggregates.into_iter().enumerate().map(of_side(Side::Right)))
            .collect();
        let names: Vec<&str> = all.iter().map(|column| column.name.as_str()).collect();
        let chosen =
            self.join.select.iter().map(|name| Ok(all[find_column(&names, name)?].clone()));
        let chosen = if self.join.select.is_empty() {
            all.clone()
        } else {
            chosen.collect::<Result<_>>()?
        };
        let mut seen = foldhash::HashSet::default();
        match chosen.iter().find(|column| !seen.insert(fold_name(&column.name))) {
            Some(twice) => Err(usage(
                message!("two columns would be called {}", &twice.name),
                "give each once, or name an aggregate with AS",
            )),
            None => Ok(chosen),
        }
    }
}

impl Session {
    /// Gives each left row of `join` the aggregates of the right rows in each window before its
    /// time, as those rows were known then. The session must have no definitions of its own.
    pub fn join_windows(
        &mut self,
        join: &JoinOptions,
        options: &WindowOptions,
    ) -> Result<WindowReport> {
        join.check()?;
        options.check(join)?;
        let started = std::time::Instant::now();
        let planner = self.planner(Extent::Sample)?;
        let on_left =
            Declared { known: join.at.clone(), zone: join.timezone, ..Declared::default() };
        let on_right = Declared {
            key: join.by.iter().map(|key| key.right.clone()).collect(),
            known: join.known.clone(),
            event: join.event.clone(),
            id: options.id.clone(),
            is_append_only: options.is_append_only || options.id.is_empty(),
            delay: join.delay,
            zone: join.timezone,
            ..Declared::default()
        };
        let mut declare =
            |name: &str, request: Request, times| -> Result<(Arc<Source>, LogicalPlan)> {
                let source = Arc::new(planner.declare(name, request, times)?);
                self.catalog.definitions.add_source((*source).clone());
                Ok((source.clone(), planner.source(&source)?))
            };
        let (left_source, left) = declare("left", request(&join.left), Some(on_left))?;
        let (right_source, right) = declare("right", request(&join.right), Some(on_right))?;
        // From text to text, the left cells are copied as they were typed.
        let copies_cells = matches!(join.output.format, OutputFormat::Csv | OutputFormat::Tsv)
            && planner
                .table(&left_source)?
                .columns()
                .iter()
                .any(|column| column.typing != Typing::Declared);
        if copies_cells {
            declare("cells", Request { all_text: true, ..request(&join.left) }, None)?;
        }

        let declared = right_source.times.clone().expect("it has just been declared");
        let sides = Sides { join, left, right, declared };
        let (subquery, aggregates) = sides.subquery(options)?;
        let columns = sides.layout(aggregates)?;
        let item = |SideColumn { side, index, name }: &SideColumn| match side {
            Side::Left if join.holds_left => None,
            Side::Left => {
                Some(format!("{}.{}", if copies_cells { "cells" } else { "l" }, quoted(name)))
            }
            Side::Right => Some(format!("w.\"{index}\" AS {}", quoted(name))),
        };
        let mut items: Vec<String> = columns.iter().filter_map(item).collect();
        items.extend(join.holds_left.then(|| "w.matches AS \"\nmatched\"".to_owned()));
        let query = format!(
            "SELECT {} FROM \"left\" l CROSS JOIN LATERAL ({subquery}) w{}{}",
            items.join(", "),
            if copies_cells { " POSITIONAL JOIN cells" } else { "" },
            if join.inner && !join.holds_left { " WHERE w.matches IS NOT NULL" } else { "" },
        );

        if join.event.is_some() && options.id.is_empty() && !options.is_append_only {
            refuse_possible_corrections(sides.right, &sides.declared, &planner)?;
        }
        let script = Script::parse("the join", &query)?;
        let outcome = self.run(&script.statements[0], &join.output).map_err(|mut error| {
            // The user wrote no query to point into.
            error.place.excerpt = None;
            error
        })?;
        let summary = format!(
            "{} with {}, in {:.2} s",
            count(outcome.rows.unwrap_or(0), "row"),
            count(options.windows.len() as u64, "window"),
            started.elapsed().as_secs_f64()
        );
        Ok(WindowReport { outcome, columns, summary })
    }
}
