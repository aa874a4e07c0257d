//! Writes blocks of rows as CSV and TSV.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, UInt32Array};
use thence_error::Result;

use super::rendered::{Rendered, push_cell};
use super::{Block, Columns, Lines, MatchedRows};
use crate::spans::push_span;

pub(super) fn header<'a>(names: impl Iterator<Item = &'a str>, separator: u8) -> Vec<u8> {
    let mut out = Vec::new();
    for name in names {
        push_cell(&mut out, name.as_bytes(), separator);
        out.push(separator);
    }
    out.pop();
    out.push(b'\n');
    out
}

/// A group of columns whose rows only need copying.
enum Ready {
    Lines(Lines),
    Rows(Rendered),
    Matched { rendered: Arc<Rendered>, row_indices: UInt32Array, nulls: Vec<u8> },
}

impl Ready {
    fn new(group: Columns, rows: usize, separator: u8) -> Result<Self> {
        Ok(match group {
            Columns::Lines(lines) => Self::Lines(lines),
            // Rendering each matched row once pays unless few of them will be used.
            Columns::Matched { matched_rows, columns, row_indices }
                if matched_rows.rows <= 16 * rows =>
            {
                let nulls = vec![separator; columns.len()];
                Self::Matched {
                    rendered: render_once(&matched_rows, columns, separator)?,
                    row_indices,
                    nulls,
                }
            }
            group => Self::Rows(Rendered::new(&group.into_arrays()?, rows, separator)?),
        })
    }

    fn has_lone_null(&self) -> bool {
        matches!(self, Self::Rows(rendered) if rendered.bounds.windows(2).any(|row| row[1] - row[0] == 1))
    }

    fn estimated_bytes(&self) -> usize {
        match self {
            Self::Lines(lines) => lines.text.len(),
            Self::Rows(rendered) => rendered.bytes.len(),
            Self::Matched { rendered, row_indices, .. } => {
                row_indices.len() * (rendered.bytes.len() / rendered.bounds.len() + 4)
            }
        }
    }
}

fn render_once(
    matched_rows: &MatchedRows,
    columns: Range<usize>,
    separator: u8,
) -> Result<Arc<Rendered>> {
    let mut cache = thence_error::lock(&matched_rows.rendered);
    if let Some((_, rendered)) = cache.iter().find(|(group, _)| *group == columns) {
        return Ok(rendered.clone());
    }
    let rendered = Arc::new(Rendered::new(
        &matched_rows.arrays[columns.clone()],
        matched_rows.rows,
        separator,
    )?);
    cache.push((columns, rendered.clone()));
    Ok(rendered)
}

pub(super) fn encode(block: Block, separator: u8) -> Result<Vec<u8>> {
    let groups = block.groups.into_iter().map(|group| Ready::new(group, block.rows, separator));
    let mut groups = groups.collect::<Result<Vec<_>>>()?;
    if let [Ready::Rows(_)] = &groups[..]
        && let Some(Ready::Rows(Rendered { mut bytes, bounds })) =
            groups.pop_if(|group| !group.has_lone_null())
    {
        // The rows are whole already, but for the separator that ends each.
        bounds[1..].iter().for_each(|&end| bytes[end - 1] = b'\n');
        return Ok(bytes);
    }
    let mut out = Vec::with_capacity(groups.iter().map(Ready::estimated_bytes).sum::<usize>() + 64);
    for row in 0..block.rows {
        let start = out.len();
        for group in &groups {
            match group {
                Ready::Lines(Lines { text, spans }) => {
                    let (start, end) = spans[row];
                    push_span::<64>(&mut out, text.as_bytes(), start as usize, end as usize);
                    out.push(separator);
                }
                Ready::Rows(rendered) => rendered.push_row(row, &mut out),
                Ready::Matched { row_indices, nulls, .. } if row_indices.is_null(row) => {
                    out.extend_from_slice(nulls)
                }
                Ready::Matched { rendered, row_indices, .. } => {
                    rendered.push_row(row_indices.value(row) as usize, &mut out);
                }
            }
        }
        out.pop();
        // Readers skip an empty line, so a lone null is written as an empty cell.
        if out.len() == start {
            out.extend_from_slice(b"\"\"");
        }
        out.push(b'\n');
    }
    Ok(out)
}
