//! JSON Lines out. Every key is written on every line. JSON has no NaN or infinity: they are null.

use super::cells::{Cells, Shape};
use super::{Block, OutputColumn};
use crate::Result;

pub(super) fn encode(block: Block, columns: &[OutputColumn]) -> Result<Vec<u8>> {
    let rows = block.rows;
    let arrays = block.into_arrays()?;
    let mut fields = Vec::new();
    for (column, array) in columns.iter().zip(&arrays) {
        let mut key = vec![if fields.is_empty() { b'{' } else { b',' }];
        push_string(&mut key, column.field.name());
        key.push(b':');
        fields.push((key, Cells::new(array)?));
    }
    let (mut out, mut cell) = (Vec::new(), Vec::new());
    for row in 0..rows {
        for (key, cells) in &mut fields {
            out.extend_from_slice(key);
            cell.clear();
            match (cells.push(row, &mut cell)?, cells.shape) {
                (false, _) => out.extend_from_slice(b"null"),
                (_, Shape::Bare) if cell.ends_with(b"NaN") || cell.ends_with(b"inf") => {
                    out.extend_from_slice(b"null");
                }
                (_, Shape::Bare | Shape::Json) => out.extend_from_slice(&cell),
                (_, Shape::Tame | Shape::Text) => {
                    push_string(&mut out, &String::from_utf8_lossy(&cell))
                }
            }
        }
        out.extend_from_slice(b"}\n");
    }
    Ok(out)
}

fn push_string(out: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(out, text).expect("writing to memory");
}
