//! A join from start to finish.
//!
//! A join begins on three hopes: that a sample of each text file shows its types, that its times
//! fit in 64 bits, and that the quickest strategy suits it. Each is checked as the rows go by. When
//! one fails, the output so far is dropped and the join starts again without that hope.

use thence_files::input::{Extent, ReadOptions, Survey, Table, fold_name};
use thence_files::output;
use thence_files::{Allowance, Error, ErrorKind, Pool, Result, then};
use thence_kernels::Tick;

use crate::plan::{Plan, Roles};
use crate::{Input, JoinOptions, Matched, Matcher, Progress, Report, Strategy};

pub fn join(options: &JoinOptions, progress: &Progress) -> Result<Report> {
    join_on(options, &Pool::new(options.resources.clone())?, progress)
}

/// `pool` has the options' resources, and lets the caller cancel the join.
pub fn join_on(options: &JoinOptions, pool: &Pool, progress: &Progress) -> Result<Report> {
    options.check()?;
    let left_names = options.by.iter().map(|key| &key.left).chain([&options.at]);
    let right_names =
        options.by.iter().map(|key| &key.right).chain([&options.known]).chain(&options.event);
    let left = open((&options.left, false), left_names, options, pool)?;
    let right = open((&options.right, options.holds_left), right_names, options, pool)?;
    check_text_columns(options, [&left, &right])?;
    let roles = Roles::find(options, &left, &right)?;

    let (mut extent, mut wide) = (Extent::Sample, false);
    let mut report = 'survey: loop {
        let surveys = [
            Survey::new(&left, &roles.left_columns(), extent, pool)?,
            Survey::new(&right, &roles.right_columns(), extent, pool)?,
        ];
        loop {
            let attempt =
                Plan::new(options, &roles, &surveys, extent, wide).and_then(|plan| match wide {
                    false => write::<i64>(&plan, pool, progress),
                    true => write::<i128>(&plan, pool, progress),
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

fn write<T: Tick>(plan: &Plan<'_>, pool: &Pool, progress: &Progress) -> Result<Report> {
    let (resources, mut first) = (&pool.resources, plan.options.strategy);
    loop {
        let (encoder, mut writer) =
            output::open(&plan.options.output, &plan.columns, &resources.temp_dir)?;
        let allowance = Allowance::new(resources.memory / 4, resources.temp_dir.clone());
        let means = (pool, &allowance, progress);
        let matcher = Matcher::new(plan, plan.rule, plan.right.schema.clone(), means, resources);
        let emit = |matched: Matched<_>| plan.left.emit(&encoder, matched);
        let written = pool.scope(|workers| -> Result<Strategy> {
            let (strategy, matched) = matcher.matches::<T>((first, true), workers)?;
            workers.run(then(matched, emit)).try_for_each(|encoded| writer.write(encoded?))?;
            Ok(strategy)
        });
        match written {
            Err(error) if error.kind == ErrorKind::Restart => first = Some(Strategy::Partition),
            written => {
                let (strategy, preview) = (written?, writer.finish()?);
                let (counts, notices) = (matcher.counts(), plan.notices.clone());
                return Ok(Report {
                    counts,
                    notices,
                    strategy,
                    spilled: allowance.spilled(),
                    preview,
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
    options.output.check_spares(&table)?;
    Ok(table)
}

/// A column that is to stay text must be on at least one side.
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
