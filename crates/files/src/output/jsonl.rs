//! Writes JSON Lines. Every key is written on every line. JSON has no NaN or infinity, so they
//! become null.

use thence_error::Result;

use super::{Block, OutputColumn};
use crate::cells::{Json, NonFinite, push_string};

pub(super) fn encode(block: Block, columns: &[OutputColumn]) -> Result<Vec<u8>> {
    let rows = block.rows;
    let arrays = block.into_arrays()?;
    let mut fields = Vec::new();
    for (column, array) in columns.iter().zip(&arrays) {
        let mut key = vec![if fields.is_empty() { b'{' } else { b',' }];
        push_string(&mut key, column.field.name());
        key.push(b':');
        fields.push((key, Json::new(array, NonFinite::Null)?));
    }
    let mut out = Vec::new();
    for row in 0..rows {
        for (key, values) in &mut fields {
            out.extend_from_slice(key);
            values.push(row, &mut out)?;
        }
        out.extend_from_slice(b"}\n");
    }
    Ok(out)
}
