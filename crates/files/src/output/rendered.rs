//! Cells and rows as delimited text. A cell is quoted only if it must be, and a null is empty.

use arrow::array::ArrayRef;
use thence_error::Result;

use crate::cells::{CellSyntax, CellWriter};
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

/// Rows as text, each followed by a separator.
pub(super) struct Rendered {
    pub bytes: Vec<u8>,
    /// Row `i` is from `bounds[i]` up to `bounds[i + 1]`.
    pub bounds: Vec<usize>,
}

impl Rendered {
    pub fn new(arrays: &[ArrayRef], rows: usize, separator: u8) -> Result<Self> {
        let mut columns =
            arrays.iter().map(|array| CellWriter::new(array)).collect::<Result<Vec<_>>>()?;
        let mut bytes = Vec::with_capacity(rows * arrays.len() * 10);
        let mut bounds = Vec::with_capacity(rows + 1);
        bounds.push(0);
        for row in 0..rows {
            for cells in &mut columns {
                let start = bytes.len();
                if cells.push(row, &mut bytes)?
                    && matches!(cells.shape, CellSyntax::Text | CellSyntax::Json)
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
    pub fn push_row(&self, row: usize, out: &mut Vec<u8>) {
        push_span::<64>(out, &self.bytes, self.bounds[row], self.bounds[row + 1]);
    }
}
