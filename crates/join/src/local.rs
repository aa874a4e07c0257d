//! The steps of a file-to-file join that one machine and a cluster's tasks share: opening the sides,
//! matching them, and writing the rows.

use crate::plan::Plan;
use crate::{Input, JoinOptions, Matched, Matcher, Report, Sides, Strategy};
use crate::{MatchContext, Side};
use thence_error::{Result, Retry};
use thence_files::input::{ReadOptions, Table, fold_name};
use thence_files::output;
use thence_files::output::WriteOptions;
use thence_runtime::{Pool, Progress, SpillBudget, retry, then};

pub(crate) fn open_both(options: &JoinOptions, pool: &Pool) -> Result<[Table; 2]> {
    let left_names = options.by.iter().map(|key| &key.left).chain([&options.at]);
    let right_names =
        options.by.iter().map(|key| &key.right).chain([&options.known]).chain(&options.event);
    let left = open(&options.left, Side::Left, left_names, options, pool)?;
    let right = open(&options.right, Side::Right, right_names, options, pool)?;
    check_text_columns(options, [&left, &right]).map(|()| [left, right])
}

pub(crate) fn write(
    plan: &Plan<'_>,
    output: &WriteOptions,
    pool: &Pool,
    progress: &Progress,
) -> Result<Report> {
    let open = || output::open(output, &plan.columns, &pool.resources.temp_dir);
    let (encoder, mut writer) = open()?;
    let mut is_fresh = true;
    let emit = |matched: Matched<_>| plan.left.emit(&encoder, matched);
    let report = each_match(
        plan,
        || plan,
        pool,
        &SpillBudget::of(&pool.resources),
        progress,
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
pub(crate) fn each_match<'a, S: Sides<'a>, U: Send + 'a>(
    plan: &Plan<'_>,
    sides: impl Fn() -> S,
    pool: &'a Pool,
    spill_budget: &'a SpillBudget,
    progress: &'a Progress,
    work: &'a (impl Fn(Matched<S::Part>) -> Result<U> + Sync),
    mut take: impl FnMut(Option<U>) -> Result<()>,
) -> Result<Report> {
    let preferred = plan.options.strategy;
    let context = MatchContext {
        pool,
        spill_budget,
        progress,
        share: &pool.resources,
        preferred,
        may_merge: true,
        arrangements: None,
    };
    retry(&[Retry::MergeFailed], |_| {
        take(None)?;
        let matcher = Matcher::new(sides(), &plan.as_of, plan.right.schema.clone(), context);
        let taken = pool.scope(|workers| -> Result<Strategy> {
            let (strategy, matched) = matcher.matches(workers)?;
            workers
                .run(then(matched, work))
                .try_for_each(|result| take(Some(result?)))
                .map(|()| strategy)
        });
        // Every match is taken, so a merge that does not reach its end has failed with an error.
        plan.as_of.findings.finish_attempt();
        let strategy = taken?;
        plan.check_midnights()?;
        Ok(Report {
            counts: matcher.counts(),
            notices: plan.notices.clone(),
            strategy,
            spilled: spill_budget.spilled(),
            preview: None,
            columns: Vec::new(),
        })
    })
}

fn open<'a>(
    input: &Input,
    side: Side,
    names: impl Iterator<Item = &'a String>,
    options: &JoinOptions,
    pool: &Pool,
) -> Result<Table> {
    let read = ReadOptions { expected: names.cloned().collect(), ..input.read.clone() };
    let table = match &input.frame {
        Some(frame) => {
            Table::of_frame(frame.clone(), &read, side == Side::Right && options.holds_left)?
        }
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
