//! Runs a file-to-file join from start to finish.
//!
//! A join starts on three assumptions: that a sample of each text file shows its types, that its
//! times fit in 64 bits, and that the quickest strategy suits it. Each is checked as the rows go
//! by. When one fails, the output so far is dropped and the join retries without that assumption.

use std::sync::Arc;

use thence_error::{Error, ErrorKind, Result};
use thence_exchange::Cluster;
use thence_files::input::{Extent, ReadOptions, Survey, Table, fold_name};
use thence_files::output;
use thence_files::output::WriteOptions;
use thence_kernels::Tick;
use thence_runtime::{Pool, Progress, SpillBudget, then};

use crate::plan::{Plan, Roles};
use crate::{Input, JoinOptions, Matched, Matcher, Report, Sides, Strategy, spread};

pub fn join(options: &JoinOptions, progress: &Progress) -> Result<Report> {
    join_on(options, &Pool::new(options.resources.clone())?, progress, None)
}

/// Runs a join on `pool`, or on `cluster` if there is one. `pool` has the options' resources, and
/// lets the caller cancel the join.
pub fn join_on(
    options: &JoinOptions,
    pool: &Pool,
    progress: &Progress,
    cluster: Option<&Arc<dyn Cluster>>,
) -> Result<Report> {
    options.check()?;
    cluster.iter().try_for_each(|_| spread::check_shippable(options))?;
    let [left, right] = open_both(options, pool)?;
    right.check_same_versions(&left)?;
    let roles = Roles::find(options, &left, &right)?;

    let mut extent = Extent::Sample;
    let mut wide = false;
    let mut report = 'survey: loop {
        let surveys = [
            Survey::new(&left, &roles.left_columns(), extent, pool)?,
            Survey::new(&right, &roles.right_columns(), extent, pool)?,
        ];
        loop {
            let attempt =
                Plan::new(options, &roles, &surveys, extent, wide).and_then(|plan| {
                    match (cluster, wide) {
                        (Some(cluster), _) => spread::join(
                            &plan,
                            ([&left, &right], (extent, wide)),
                            cluster,
                            (pool, progress),
                        ),
                        (_, false) => write::<i64>(&plan, &options.output, pool, progress),
                        (_, true) => write::<i128>(&plan, &options.output, pool, progress),
                    }
                });
            match attempt {
                Err(error) if error.kind == ErrorKind::Overflow && !wide => wide = true,
                Err(error) if is_bad_guess(&error) && extent == Extent::Sample => break,
                result => break 'survey result?,
            }
        }
        extent = Extent::Whole;
    };

    let mut notices = [left.notices(), right.notices()].concat();
    notices.extend(report.counts.left.tally.notices(left.name()));
    notices.extend(report.counts.right.tally.notices(right.name()));
    report.notices.splice(..0, notices);
    report.columns = roles.layout.columns.clone();
    Ok(report)
}

pub(crate) fn open_both(options: &JoinOptions, pool: &Pool) -> Result<[Table; 2]> {
    let left_names = options.by.iter().map(|key| &key.left).chain([&options.at]);
    let right_names =
        options.by.iter().map(|key| &key.right).chain([&options.known]).chain(&options.event);
    let left = open((&options.left, false), left_names, options, pool)?;
    let right = open((&options.right, options.holds_left), right_names, options, pool)?;
    check_text_columns(options, [&left, &right]).map(|()| [left, right])
}

pub(crate) fn spill_budget(pool: &Pool) -> SpillBudget {
    SpillBudget::new(pool.resources.memory / 4, pool.resources.temp_dir.clone())
}

pub(crate) fn write<T: Tick>(
    plan: &Plan<'_>,
    output: &WriteOptions,
    pool: &Pool,
    progress: &Progress,
) -> Result<Report> {
    let open = || output::open(output, &plan.columns, &pool.resources.temp_dir);
    let (encoder, mut writer) = open()?;
    let mut is_fresh = true;
    let emit = |matched: Matched<_>| plan.left.emit(&encoder, matched);
    let report = each_match::<T, _, _>(
        plan,
        || plan,
        (pool, &spill_budget(pool), progress),
        &emit,
        |encoded| match encoded {
            Some(encoded) => writer.write(encoded),
            None if std::mem::take(&mut is_fresh) => Ok(()),
            None => open().map(|reopened| writer = reopened.1),
        },
    )?;
    Ok(Report { preview: writer.finish()?, ..report })
}

/// Runs `work` on each left part's matches, and passes the results to `take` in order. `take` gets
/// `None` before each attempt, and must then drop what it has received.
pub(crate) fn each_match<'a, T: Tick, S: Sides<'a>, U: Send + 'a>(
    plan: &Plan<'_>,
    sides: impl Fn() -> S,
    (pool, spill_budget, progress): (&'a Pool, &'a SpillBudget, &'a Progress),
    work: &'a (impl Fn(Matched<S::Part>) -> Result<U> + Sync),
    mut take: impl FnMut(Option<U>) -> Result<()>,
) -> Result<Report> {
    let resources = &pool.resources;
    let mut first = plan.options.strategy;
    loop {
        take(None)?;
        let matcher = Matcher::new(
            sides(),
            plan.rule,
            plan.right.schema.clone(),
            (pool, spill_budget, progress),
            resources,
        );
        let taken = pool.scope(|workers| -> Result<Strategy> {
            let (strategy, matched) = matcher.matches::<T>((first, true), workers)?;
            workers
                .run(then(matched, work))
                .try_for_each(|result| take(Some(result?)))
                .map(|()| strategy)
        });
        match taken {
            Err(error) if error.kind == ErrorKind::Restart => first = Some(Strategy::Partition),
            taken => {
                let strategy = taken?;
                plan.check_midnights()?;
                let counts = matcher.counts();
                let notices = plan.notices.clone();
                let spilled = spill_budget.spilled();
                return Ok(Report {
                    counts,
                    notices,
                    strategy,
                    spilled,
                    preview: None,
                    columns: Vec::new(),
                });
            }
        }
    }
}

fn is_bad_guess(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::Type | ErrorKind::Overflow)
}

fn open<'a>(
    (input, is_numbered): (&Input, bool),
    names: impl Iterator<Item = &'a String>,
    options: &JoinOptions,
    pool: &Pool,
) -> Result<Table> {
    let read = ReadOptions { expected: names.cloned().collect(), ..input.read.clone() };
    let table = match &input.frame {
        Some(frame) => Table::of_frame(frame.clone(), &read, is_numbered)?,
        None => Table::open(&input.path, &read, pool)?,
    };
    options.output.refuse_overwriting_input(&table)?;
    Ok(table)
}

/// Checks that each column that is to stay text exists on at least one side.
fn check_text_columns(options: &JoinOptions, tables: [&Table; 2]) -> Result<()> {
    for (input, table) in [&options.left, &options.right].into_iter().zip(tables) {
        for name in &input.read.text {
            let mut columns = tables.iter().flat_map(|table| table.columns());
            if !columns.any(|column| fold_name(column.name()) == fold_name(name)) {
                table.find(name)?;
            }
        }
    }
    Ok(())
}
