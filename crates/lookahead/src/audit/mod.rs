//! Tests for look-ahead by experiment: runs a job on its whole sources and on sources cut off at
//! some time (a *cut*), and compares the result rows up to that time.
//!
//! Every result goes to disk sorted by its time, so that two results can be compared one time after
//! another.

mod comparison;
mod cuts;
mod difference;
mod function;
mod opaque;
mod program;
mod saved;

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::tree_node::TreeNodeRecursion;
use datafusion_expr::type_coercion::binary::comparison_coercion;
use datafusion_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, cast, lit};
use thence_engine::Planner;
use thence_error::{Error, ErrorKind, Result, Setting, message};
use thence_files::output::Scratch;
use thence_functions::MapDataFusionError;
use thence_parser::Statement;
use thence_plan::bind::Bound;
use thence_plan::logical::{KnownTimes, Lineage, Site, What};
use thence_plan::source::{Cut, Source};
use thence_runtime::Progress;

use self::cuts::{CutTime, Ladder, MaskedCut};
use self::saved::SavedRows;
use crate::stamp::{Question, ResultTime, ask};

pub use self::difference::{ColumnChange, Difference, Example};
pub use self::function::HostFunction;
pub use self::program::Program;

/// The job to audit.
#[derive(Clone, Copy)]
pub enum AuditSubject<'j> {
    /// A statement, which must contain a query.
    Query(&'j Statement),
    Program(&'j Program),
    Function(&'j HostFunction<'j>),
}

/// The outcome of an audit.
#[derive(Default)]
pub struct Audit {
    /// The name of the result's time column.
    pub time: Option<String>,
    /// The columns of the whole result.
    pub columns: Vec<String>,
    /// The cuts that were tried, as text.
    pub cuts: Vec<String>,
    /// The number of rows up to the last cut, all of which were compared.
    pub rows: u64,
    /// `None` if no cut changed anything.
    pub finding: Option<Finding>,
    pub notices: Vec<String>,
}

/// The reason why a job fails the audit.
pub enum Finding {
    /// The query reads a file that cannot be cut.
    Undeclared(Error),
    /// Two runs on the whole data differ.
    Unrepeatable(Difference),
    /// Cutting the sources changed result rows at or before the cut.
    LookAhead(Difference),
}

/// The state that all runs of one audit share.
struct Experiment<'e> {
    planner: &'e Planner,
    question: &'e Question,
    scratch: Scratch,
    stamp: ResultTime,
    /// The common type in which the result's times are compared with those of the sources.
    axis: DataType,
}

/// Parses the number of cuts that a user asks for.
pub fn parse_cuts(text: &str) -> Result<usize, &'static str> {
    let cuts = text.parse().ok().filter(|cuts| (1..=10_000).contains(cuts));
    cuts.ok_or("give a number from 1 to 10000")
}

/// Audits `job` with up to `cuts` cuts. `planner` must infer its types from whole files.
pub fn audit(
    planner: &Planner,
    job: AuditSubject<'_>,
    question: &Question,
    cuts: usize,
    progress: &Progress,
) -> Result<Audit> {
    let scratch = Scratch::new(&planner.pool().resources.temp_dir)?;
    let mut audit = Audit::default();
    progress.start(cuts as u64 + 2);
    let (lineage, whole, sources) = match job {
        AuditSubject::Query(statement) => {
            let bound = planner.query(statement, None)?;
            let sources = match sources_of(&bound) {
                Ok(sources) => sources,
                Err(error) => {
                    return Ok(Audit { finding: Some(Finding::Undeclared(error)), ..audit });
                }
            };
            // These notices omit the ones about look-ahead, which is for the experiment to judge.
            audit.notices = planner.inspect(statement)?.notices;
            (Lineage::of(&bound.plan), bound.plan, sources)
        }
        AuditSubject::Program(program) => {
            audit.notices = program.notices(planner)?;
            let plan = program.run(planner, &scratch, None)?.ok_or_else(no_rows)?;
            (opaque::lineage(&plan, program.timed()), plan, program.timed())
        }
        AuditSubject::Function(function) => {
            let plan =
                function.run(planner, question.time.as_deref(), None)?.ok_or_else(no_rows)?;
            (opaque::lineage(&plan, function.sources.clone()), plan, function.sources.clone())
        }
    };
    let mut stamp = question.stamp(whole.schema(), &lineage)?.ok_or_else(|| ask(&lineage))?;
    if stamp.clock.data_type.is_null() {
        return Err(no_rows());
    } else if !matches!(job, AuditSubject::Query(_)) {
        opaque::days_if_midnights(planner, &whole, &mut stamp, &scratch)?;
    }
    audit.columns = whole.schema().fields().iter().map(|field| field.name().clone()).collect();
    audit.time = Some(stamp.name.clone());
    let usable = sources
        .iter()
        .map(|source| usable(planner, source, &stamp))
        .collect::<Result<Vec<_>>>()?
        .concat();
    let mut axis = stamp.clock.data_type.clone();
    for (plan, usable) in &usable {
        axis = comparison_coercion(&axis, &usable.get_type(plan.schema()).map_df_err()?)
            .unwrap_or(axis);
    }
    let experiment = Experiment { planner, question, scratch, stamp, axis };

    let first = experiment.sorted("first", Some(whole), None)?;
    progress.advance(1);
    let second = experiment.sorted("next", experiment.run(job, None, &[])?, None)?;
    progress.advance(1);
    if let (_, Some(difference)) = comparison::compare([&first, &second], None)? {
        return Ok(Audit { finding: Some(Finding::Unrepeatable(difference)), ..audit });
    }
    let untimed = first.untimed()?;
    audit.notices.extend((untimed > 0).then(|| {
        format!("{untimed} row(s) of the result have no time, so they were not compared")
    }));

    let mut ladders = Vec::new();
    let mut masks = Vec::new();
    for (index, (plan, usable)) in usable.into_iter().enumerate() {
        let times = LogicalPlanBuilder::from(plan)
            .project([cast(usable, experiment.axis.clone()).alias("time")])
            .map_df_err()?;
        ladders.push(Ladder::new(
            experiment.save(&format!("ladder{index}"), cuts::distinct(times.clone())?)?,
        )?);
        if !matches!(job, AuditSubject::Query(_)) {
            masks.push(experiment.save(&format!("mask{index}"), times)?);
        }
    }
    let results = planner.file(&first.path, thence_files::input::Format::Arrow)?;
    let results = LogicalPlanBuilder::from(results).select([0]).map_df_err()?;
    let results = Ladder::new(experiment.save("ladder", cuts::distinct(results)?)?)?;

    let written = || {
        if let AuditSubject::Program(program) = job {
            program.written(&experiment.scratch)
        } else {
            None
        }
    };
    let mut difference_so_far: Option<Difference> = None;
    let mut constant_size = written();
    for moment in cuts::choose(&ladders, &results, cuts)? {
        let run = experiment
            .run(job, Some(&moment), &masks)
            .and_then(|plan| experiment.sorted("next", plan, Some(&moment)));
        let cut = run.map_err(|mut error| {
            error.message =
                message!("with the sources cut off at {}, {}", moment.text, error.message);
            error
        })?;
        let (rows, difference) = comparison::compare([&first, &cut], Some(&moment))?;
        difference_so_far =
            difference_so_far.into_iter().chain(difference).reduce(Difference::merge);
        constant_size = constant_size.filter(|&size| written() == Some(size));
        audit.rows = rows;
        audit.cuts.push(moment.text);
        progress.advance(1);
    }
    if difference_so_far.is_none() && audit.rows == 0 {
        return Err(no_rows());
    }
    if difference_so_far.is_none() && constant_size.is_some() {
        let notice = "the result was the same size at every cut, so check that the program reads the paths that it is given";
        audit.notices.push(notice.to_owned());
    }
    Ok(Audit { finding: difference_so_far.map(Finding::LookAhead), ..audit })
}

fn no_rows() -> Error {
    Error::new(ErrorKind::Usage, "no rows were compared, as the result has none before the last time of any source")
        .help(message!("check that the job gives rows, that {} names their known time, and that some source goes on after it", Setting::Time))
}

/// Returns the query's sources that have known times, from left to right. Fails if the query reads
/// a file that is not a declared source.
fn sources_of(bound: &Bound) -> Result<Vec<Arc<Source>>> {
    let mut sources = Lineage::of(&bound.plan).sources;
    let mut undeclared = None;
    for plan in [&bound.plan].into_iter().chain(bound.evaluated.iter().map(|(plan, _)| plan)) {
        _ = plan.apply_with_subqueries(|node| {
            match Site::of(node).map(|site| (&site.mark.what, &site.mark.quote)) {
                Some((What::Source(source), _)) if source.times.is_some() => {
                    sources.push(source.clone())
                }
                Some((What::File(path), quote)) => {
                    let error = Error::new(
                        ErrorKind::LookAhead,
                        format!("{path} is not a declared source, so it cannot be cut off"),
                    );
                    undeclared.get_or_insert(
                        quote.underline(error.help(crate::check::how_to_declare(path))),
                    );
                }
                _ => {}
            }
            Ok(TreeNodeRecursion::Continue)
        });
    }
    let mut seen = foldhash::HashSet::default();
    sources.retain(|source| seen.insert(source.name.clone()));
    undeclared.map_or(Ok(sources), Err)
}

/// Returns a plan for a source's rows with an expression for when each becomes usable, in the result's
/// time domain. The same follows for each column that is known later.
fn usable(
    planner: &Planner,
    source: &Arc<Source>,
    stamp: &ResultTime,
) -> Result<Vec<(LogicalPlan, Expr)>> {
    let plan = planner.source(source)?;
    let declared = source.times.as_ref().expect("it has times");
    let known = Planner::column(&plan, &declared.known)?.0;
    let of_rows = Ok((known, KnownTimes::of(&plan, declared)));
    let usable = |times: Result<(Expr, KnownTimes)>| {
        let (known, times) = times?;
        declared
            .check_comparable(&source.name, &times, &stamp.clock)
            .map_err(|error| stamp.locate_error(error))?;
        Ok((plan.clone(), declared.usable(known, &times, &stamp.clock)?))
    };
    [of_rows]
        .into_iter()
        .chain(declared.later.iter().map(|later| later.times(&plan)))
        .map(usable)
        .collect()
}

impl Experiment<'_> {
    fn save(&self, name: &str, rows: LogicalPlanBuilder) -> Result<SavedRows> {
        SavedRows::new(self.planner, rows, self.scratch.path(name))
    }

    /// Runs the job, cut off at `moment` if there is one. Returns `None` if the result has no
    /// columns. `masks` hold the usable time of each row of each source, for a program or a
    /// function.
    fn run(
        &self,
        job: AuditSubject<'_>,
        moment: Option<&CutTime>,
        masks: &[SavedRows],
    ) -> Result<Option<LogicalPlan>> {
        match job {
            AuditSubject::Query(statement) => {
                let cut = moment.map(|moment| Cut {
                    clock: self.stamp.clock.clone(),
                    time: moment.value.clone(),
                });
                Ok(Some(self.planner.query(statement, cut)?.plan))
            }
            AuditSubject::Function(function) => function.run(
                self.planner,
                Some(&self.stamp.name),
                moment.map(|moment| MaskedCut { moment, masks }),
            ),
            AuditSubject::Program(program) => program.run(
                self.planner,
                &self.scratch,
                moment.map(|moment| MaskedCut { moment, masks }),
            ),
        }
    }

    /// Saves a result's rows up to `until`, sorted by time. The first column is the time cast to
    /// `axis`, and the columns to compare follow it.
    fn sorted(
        &self,
        name: &str,
        result: Option<LogicalPlan>,
        until: Option<&CutTime>,
    ) -> Result<SavedRows> {
        let (time, rows) = match result {
            Some(plan) => (Planner::column(&plan, &self.stamp.name)?.0, plan),
            None => (
                lit(datafusion_common::ScalarValue::Null),
                LogicalPlanBuilder::empty(false).build().map_df_err()?,
            ),
        };
        let compared = rows
            .schema()
            .columns()
            .into_iter()
            .filter(|column| !self.question.allows(&column.name));
        let columns: Vec<Expr> = [cast(time, self.axis.clone()).alias(saved::TIME)]
            .into_iter()
            .chain(compared.map(Expr::Column))
            .collect();
        let time = Expr::Column(datafusion_common::Column::from_name(saved::TIME));
        let mut rows = LogicalPlanBuilder::from(rows).project(columns).map_df_err()?;
        if let Some(until) = until {
            rows = rows.filter(time.clone().lt_eq(lit(until.value.clone()))).map_df_err()?;
        }
        self.save(name, rows.sort([time.sort(true, false)]).map_df_err()?)
    }
}
