//! The test by experiment: run a job on whole sources and on cut ones, and compare its early rows.
//!
//! Every result goes to disk sorted by its time, so that two are compared one time after another.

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
use thence_files::output::Scratch;
use thence_files::{Error, ErrorKind, Result};
use thence_join::Progress;
use thence_sql::plan::{KnownTimes, Lineage, Site, What};
use thence_sql::{Bound, Cut, MapDataFusionError, Planner, Source, Statement};

use self::cuts::{Ladder, Moment};
pub use self::difference::{Change, Difference, Example};
pub use self::function::Function;
pub use self::program::Program;
use self::saved::Saved;
use crate::stamp::{Question, Stamp, ask};

#[derive(Clone, Copy)]
pub enum AuditSubject<'j> {
    /// It must have a query.
    Query(&'j Statement),
    Program(&'j Program),
    Function(&'j Function<'j>),
}

#[derive(Default)]
pub struct Audit {
    pub time: Option<String>,
    /// The columns of the whole result.
    pub columns: Vec<String>,
    pub cuts: Vec<String>,
    /// The rows up to the last cut, all of which were compared.
    pub rows: u64,
    /// With none, no cut changed anything.
    pub finding: Option<Finding>,
    pub notices: Vec<String>,
}

pub enum Finding {
    /// The query reads a file that cannot be cut.
    Undeclared(Error),
    /// Two runs on the whole data differ.
    Unrepeatable(Difference),
    LookAhead(Difference),
}

struct Experiment<'e> {
    planner: &'e Planner,
    question: &'e Question,
    scratch: Scratch,
    stamp: Stamp,
    /// The type in which the result's times meet those of the sources.
    axis: DataType,
}

/// Tries up to `cuts` cuts. `planner` must take its types from whole files.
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
            // These leave out the notes on look-ahead, which is for the experiment to judge.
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
    let usable =
        sources.iter().map(|source| usable(planner, source, &stamp)).collect::<Result<Vec<_>>>()?;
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
        if let AuditSubject::Program(own) = job { own.written(&experiment.scratch) } else { None }
    };
    let (mut found, mut unmoved): (Option<Difference>, _) = (None, written());
    for moment in cuts::choose(&ladders, &results, cuts)? {
        let run = experiment
            .run(job, Some(&moment), &masks)
            .and_then(|plan| experiment.sorted("next", plan, Some(&moment)));
        let cut = run.map_err(|mut error| {
            error.message =
                format!("with the sources cut off at {}, {}", moment.text, error.message);
            error
        })?;
        let (rows, difference) = comparison::compare([&first, &cut], Some(&moment))?;
        found = found.into_iter().chain(difference).reduce(Difference::merge);
        unmoved = unmoved.filter(|&size| written() == Some(size));
        audit.rows = rows;
        audit.cuts.push(moment.text);
        progress.advance(1);
    }
    if found.is_none() && audit.rows == 0 {
        return Err(no_rows());
    }
    if found.is_none() && unmoved.is_some() {
        let notice = "the result was the same size at every cut, so check that the program reads the paths that it is given";
        audit.notices.push(notice.to_owned());
    }
    Ok(Audit { finding: found.map(Finding::LookAhead), ..audit })
}

fn no_rows() -> Error {
    Error::new(ErrorKind::Usage, "no rows were compared, as the result has none before the last time of any source")
        .help("check that the job gives rows, that --time names their known time, and that some source goes on after it")
}

/// The sources that have times, from left to right, or else the refusal of a file that is not one.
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

/// A source's rows, and when each is usable by the result's clock.
fn usable(planner: &Planner, source: &Arc<Source>, stamp: &Stamp) -> Result<(LogicalPlan, Expr)> {
    let plan = planner.source(source)?;
    let declared = source.times.as_ref().expect("it has times");
    let known = Planner::column(&plan, &declared.known)?.0;
    let times = KnownTimes::of(&plan, declared);
    declared
        .check_comparable(&source.name, &times, &stamp.clock)
        .map_err(|error| stamp.locate_error(error))?;
    Ok((plan, declared.usable(known, &times, &stamp.clock)?))
}

impl Experiment<'_> {
    fn save(&self, name: &str, rows: LogicalPlanBuilder) -> Result<Saved> {
        Saved::new(self.planner, rows, self.scratch.path(name))
    }

    /// The job's result, unless it has not even columns. `masks` are the usable times of a program's sources.
    fn run(
        &self,
        job: AuditSubject<'_>,
        moment: Option<&Moment>,
        masks: &[Saved],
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
                moment.map(|moment| (moment, masks)),
            ),
            AuditSubject::Program(program) => {
                program.run(self.planner, &self.scratch, moment.map(|moment| (moment, masks)))
            }
        }
    }

    /// A result's rows up to a cut, in order of time: that on the axis, then the columns to compare.
    fn sorted(
        &self,
        name: &str,
        result: Option<LogicalPlan>,
        until: Option<&Moment>,
    ) -> Result<Saved> {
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
