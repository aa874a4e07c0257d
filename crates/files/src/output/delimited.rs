//! Writes CSV and TSV. A cell is quoted only if it must be, and a null is empty.

use std::ops::Range;
use std::sync::{Arc, PoisonError};

use arrow::array::{Array, ArrayRef, UInt32Array};
use thence_error::Result;

use super::cells::{Cells, Shape};
use super::{Block, Columns, Lines, MatchedRows};
use crate::spans::push_span;

/// Appends one cell. Empty text is `""`, which tells it from a null.
pub(crate) fn push_cell(out: &mut Vec<u8>, text: &[u8], separator: u8) {
    let start = out.len();
    out.extend_from_slice(text);
    quote_if_needed(out, start, separator);
}

#[inline]
fn quote_if_needed(out: &mut Vec<u8>, start: usize, separator: u8) {
    let is_special =
        |byte: u8| (byte == separator) | (byte == b'"') | (byte == b'\n') | (byte == b'\r');
    if out.len() > start && !out[start..].iter().fold(false, |any, &byte| any | is_special(byte)) {
        return;
    }
    let text = out.split_off(start);
    out.push(b'"');
    for byte in text {
        out.extend(std::iter::repeat_n(byte, 1 + usize::from(byte == b'"')));
    }
    out.push(b'"');
}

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

/// Rows as text, each followed by a separator.
pub(super) struct Rendered {
    bytes: Vec<u8>,
    /// Row `i` is from `bounds[i]` up to `bounds[i + 1]`.
    bounds: Vec<usize>,
}

impl Rendered {
    fn new(arrays: &[ArrayRef], rows: usize, separator: u8) -> Result<Self> {
        let mut columns =
            arrays.iter().map(|array| Cells::new(array)).collect::<Result<Vec<_>>>()?;
        let mut bytes = Vec::with_capacity(rows * arrays.len() * 10);
        let mut bounds = Vec::with_capacity(rows + 1);
        bounds.push(0);
        for row in 0..rows {
            for cells in &mut columns {
                let start = bytes.len();
                if cells.push(row, &mut bytes)? && matches!(cells.shape, Shape::Text | Shape::Json)
                {
                    quote_if_needed(&mut bytes, start, separator);
                }
                bytes.push(separator);
            }
            bounds.push(bytes.len());
        }
        Ok(Self { bytes, bounds })
    }

    #[inline(always)]
    fn push_row(&self, row: usize, out: &mut Vec<u8>) {
        push_span::<64>(out, &self.bytes, self.bounds[row], self.bounds[row + 1]);
    }
}

/// A group of columns whose rows only need copying.
enum Ready {
    Lines(Lines),
    Rows(Rendered),
    Picked { rendered: Arc<Rendered>, picks: UInt32Array, nulls: Vec<u8> },
}

impl Ready {
    fn new(group: Columns, rows: usize, separator: u8) -> Result<Self> {
        Ok(match group {
            Columns::Lines(lines) => Self::Lines(lines),
            // Rendering each matched row once pays unless few of them will be used.
            Columns::Picked { matched_rows, columns, picks } if matched_rows.rows <= 16 * rows => {
                let nulls = vec![separator; columns.len()];
                Self::Picked {
                    rendered: render_once(&matched_rows, columns, separator)?,
                    picks,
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
            Self::Picked { rendered, picks, .. } => {
                picks.len() * (rendered.bytes.len() / rendered.bounds.len() + 4)
            }
        }
    }
}

fn render_once(
    matched_rows: &MatchedRows,
    columns: Range<usize>,
    separator: u8,
) -> Result<Arc<Rendered>> {
    let mut cache = matched_rows.rendered.lock().unwrap_or_else(PoisonError::into_inner);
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
                Ready::Picked { picks, nulls, .. } if picks.is_null(row) => {
                    out.extend_from_slice(nulls)
                }
                Ready::Picked { rendered, picks, .. } => {
                    rendered.push_row(picks.value(row) as usize, &mut out);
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
