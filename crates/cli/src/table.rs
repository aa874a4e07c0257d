//! A result's first rows as a table that fits the terminal.

use std::io::IsTerminal;

use console::{Alignment, Term, measure_text_width, pad_str, style};
use thence_error::printable;
use thence_files::output::Preview;
use thence_runtime::quantities::count;

/// The most rows shown on a terminal. A pipe gets all the rows that a preview has, and whole cells.
pub const MAX_ROWS: usize = 40;
const MAX_CELL_WIDTH: usize = 48;
const GAP: &str = "  ";

/// Returns one column's width, and its lines padded to that: the name, a rule, then the cells.
fn column(preview: &Preview, index: usize, rows: usize, widest: usize) -> (usize, Vec<String>) {
    let cells: Vec<Option<String>> =
        preview.rows[..rows].iter().map(|row| row[index].as_deref().map(printable)).collect();
    let name = printable(&preview.names[index]);
    let widths = cells.iter().flatten().chain([&name]).map(|text| measure_text_width(text));
    let width = widths.max().unwrap_or(0).min(widest);
    let is_number = cells.iter().flatten().all(|cell| cell.parse::<f64>().is_ok());
    let alignment = if is_number { Alignment::Right } else { Alignment::Left };
    let fit = |text: &str| {
        pad_str(text, width, alignment, (measure_text_width(text) > width).then_some("…"))
            .into_owned()
    };
    let head = [style(fit(&name)).bold().to_string(), style("─".repeat(width)).dim().to_string()];
    (
        width,
        head.into_iter()
            .chain(cells.iter().map(|cell| fit(cell.as_deref().unwrap_or(""))))
            .collect(),
    )
}

pub fn render(preview: &Preview) -> String {
    render_as(preview, "more row")
}

/// Renders a preview. `others` is the noun by which the footer counts the rows not shown.
pub fn render_as(preview: &Preview, others: &str) -> String {
    let size = Term::stdout().size_checked().filter(|_| std::io::stdout().is_terminal());
    let (room, rows, widest) = match size {
        Some((_, columns)) => {
            (usize::from(columns), preview.rows.len().min(MAX_ROWS), MAX_CELL_WIDTH)
        }
        None => (1 << 30, preview.rows.len(), 10_000),
    };
    // Columns are taken from both ends, because the ones that a join adds are the last.
    let mut first = Vec::new();
    let mut last = Vec::new();
    let mut used = 0;
    let mut hidden = 0..preview.names.len();
    while !hidden.is_empty() {
        let from_start = first.len() <= last.len();
        let (width, lines) =
            column(preview, if from_start { hidden.start } else { hidden.end - 1 }, rows, widest);
        used += width + GAP.len();
        if !first.is_empty()
            && used + usize::from(hidden.len() > 1)
                > room + GAP.len() * usize::from(hidden.len() == 1)
        {
            first.push(vec!["…".to_owned(); lines.len()]);
            break;
        }
        if from_start {
            first.push(lines);
            hidden.start += 1;
        } else {
            last.insert(0, lines);
            hidden.end -= 1;
        }
    }
    first.extend(last);

    let mut text = String::new();
    for line in 0..rows + 2 {
        let cells: Vec<&str> = first.iter().map(|lines| lines[line].as_str()).collect();
        text.extend([cells.join(GAP).trim_end(), "\n"]);
    }
    let more = [(preview.total - rows as u64, others), (hidden.len() as u64, "more column")];
    let more: Vec<String> =
        more.iter().filter(|(n, _)| *n > 0).map(|(n, noun)| count(*n, noun)).collect();
    if !more.is_empty() {
        text += &format!("… {}; -o FILE writes everything\n", more.join(" and "));
    }
    text
}
