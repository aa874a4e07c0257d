//! The first rows of a result, for a terminal.

use arrow::array::AsArray;
use thence_error::Result;

use super::{Block, OutputColumn, to_text};

const ROWS: usize = 1_000;

#[derive(Clone, Debug, Default)]
pub struct Preview {
    pub names: Vec<String>,
    /// The cells of the first rows, as text. A null is `None`.
    pub rows: Vec<Vec<Option<String>>>,
    /// The number of rows in the whole result.
    pub total: u64,
}

impl Preview {
    pub(super) fn new(columns: &[OutputColumn]) -> Self {
        Self { names: columns.iter().map(|c| c.field.name().clone()).collect(), ..Self::default() }
    }

    pub(super) fn of(block: Block) -> Result<Self> {
        let total = block.rows as u64;
        let mut rows = vec![Vec::new(); block.rows.min(ROWS)];
        for array in block.into_arrays()? {
            let cells = to_text(&array.slice(0, rows.len()))?;
            for (row, cell) in rows.iter_mut().zip(cells.as_string::<i32>()) {
                row.push(cell.map(str::to_owned));
            }
        }
        Ok(Self { names: Vec::new(), rows, total })
    }

    pub(super) fn extend(&mut self, next: Self) {
        self.total += next.total;
        self.rows.extend(next.rows);
        self.rows.truncate(ROWS);
    }
}
