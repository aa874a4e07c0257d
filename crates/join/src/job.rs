//! A join from start to finish.
//!
//! A join begins on three hopes: that a sample of each text file shows its types, that its times
//! fit in 64 bits, and that the quickest strategy suits it. Each is checked as the rows go by. When
//! one fails, the output so far is dropped and the join starts again without that hope.

use thence_files::input::{Extent, ReadOptions, Survey, Table, fold_name};
use thence_files::output::Target;
use thence_files::{Error, ErrorKind, Pool, Result};

use crate::plan::{Plan, Roles};
use crate::{Input, JoinOptions, Progress, Report, SideCounts, strategy};

pub fn join(options: &JoinOptions, progress: &Progress) -> Result<Report> {
    options.check()?;
    let pool = Pool::new(options.resources.clone())?;
    let left_names = options.by.iter().map(|key| &key.left).chain([&options.at]);
    let right_names =
        options.by.iter().map(|key| &key.right).chain([&options.known]).chain(&options.event);
    let left = open(&options.left, left_names, options, &pool)?;
    let right = open(&options.right, right_names, options, &pool)?;
    check_text_columns(options, [&left, &right])?;
    let roles = Roles::find(options, &left, &right)?;

    let (mut extent, mut wide) = (Extent::Sample, false);
    let mut report = 'survey: loop {
        let surveys = [
            Survey::new(&left, &roles.left_columns(), extent, &pool)?,
            Survey::new(&right, &roles.right_columns(), extent, &pool)?,
        ];
        loop {
            let attempt =
                Plan::new(options, &roles, &surveys, extent, wide).and_then(|plan| match wide {
                    false => strategy::run::<i64>(&plan, &pool, progress),
                    true => strategy::run::<i128>(&plan, &pool, progress),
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
    notices.extend(tally_notices(&left, &report.counts.left));
    notices.extend(tally_notices(&right, &report.counts.right));
    report.notices.splice(..0, notices);
    Ok(report)
}

fn is_bad_guess(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::Type | ErrorKind::Overflow)
}

fn open<'a>(
    input: &Input,
    names: impl Iterator<Item = &'a String>,
    options: &JoinOptions,
    pool: &Pool,
) -> Result<Table> {
    let read = ReadOptions { expected: names.cloned().collect(), ..input.read.clone() };
    let table = Table::open(&input.path, &read, pool)?;
    match &options.output.target {
        Target::File(path) if table.includes(path) => {
            Err(Error::new(ErrorKind::Usage, "the output would replace one of the inputs")
                .in_file(&path.to_string_lossy())
                .help("write to another name, or outside the input's folder"))
        }
        _ => Ok(table),
    }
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

fn tally_notices(table: &Table, counts: &SideCounts) -> impl Iterator<Item = String> {
    let tally = counts.tally;
    let said = [
        (tally.empty_rows, "row(s) of nothing but separators were passed over"),
        (tally.padded_rows, "short row(s) were padded with empty cells"),
        (
            tally.recoded_lines,
            "line(s) are not UTF-8, and were read as Windows-1252 (see --encoding)",
        ),
    ];
    let said = said.into_iter().filter(|(count, _)| *count > 0);
    said.map(|(count, what)| format!("{}: {count} {what}", table.name()))
}
