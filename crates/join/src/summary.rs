//! The lines after a join that tell the user whether to trust it.

use std::time::Duration;

use thence_runtime::quantities::{count, number, size};

use crate::counts::{Lacking, SideCounts};
use crate::options::JoinOptions;
use crate::report::Report;

/// Describes a join that took `elapsed`, in a few lines.
pub fn summary(report: &Report, options: &JoinOptions, elapsed: Duration) -> Vec<String> {
    let counts = &report.counts;
    let rows = counts.left.rows;
    let matched = counts.matched;
    // Rounding down keeps 100% for when every row matched.
    let share = (matched as f64 * 1_000.0 / rows.max(1) as f64).floor() / 10.0;
    let mut lines = vec![format!(
        "{}: {} matched ({share}%), {} unmatched{}",
        count(rows, "left row"),
        number(matched),
        number(rows - matched),
        if options.inner && matched < rows { " and dropped" } else { "" },
    )];
    lines.extend(nulls(&counts.left, "left row"));
    if counts.lacking.rows > 0 && !options.by.is_empty() {
        lines.push(lacking(&counts.lacking));
    }
    if counts.tied > 0 {
        lines.push(format!(
            "  {} had a tie that only row order settled: right rows share a key and all their times",
            count(counts.tied, "left row"),
        ));
    }
    lines.extend(nulls(&counts.right, "right row"));
    let spilled =
        (report.spilled > 0).then(|| format!(", {} spilled to disk", size(report.spilled)));
    let right_rows = count(counts.right.rows, "right row");
    let seconds = elapsed.as_secs_f64();
    lines.push(format!("{right_rows} read; {seconds:.2} s{}", spilled.unwrap_or_default()));
    lines
}

fn nulls(side: &SideCounts, noun: &str) -> impl Iterator<Item = String> {
    let counts = [(side.null_keys, "key"), (side.null_times, "time")]
        .into_iter()
        .filter(|(rows, _)| *rows > 0);
    counts.map(move |(rows, what)| {
        format!("  {} with a null {what} could not match", count(rows, noun))
    })
}

/// Describes the left keys that the right side lacks, with a few examples.
fn lacking(lacking: &Lacking) -> String {
    let keys = lacking.keys().len();
    let mut examples: Vec<String> = lacking.keys().take(3).collect();
    if keys > examples.len() {
        examples.push("…".to_owned());
    }
    format!(
        "  the right side lacks {}{} ({}): {}",
        if keys == Lacking::MAX_KEYS { "at least " } else { "" },
        count(keys as u64, "left key"),
        count(lacking.rows, "row"),
        examples.join(", "),
    )
}
