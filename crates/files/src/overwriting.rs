//! The check that an output is not also an input.

use thence_error::{Error, ErrorKind, Result};

use crate::input::Table;
use crate::output::{Target, WriteOptions};

impl WriteOptions {
    /// Fails if the output would replace one of a table's files.
    pub fn refuse_overwriting_input(&self, table: &Table) -> Result<()> {
        match &self.target {
            Target::File(path) if table.includes(path) => {
                Err(Error::new(ErrorKind::Usage, "the output would replace one of the inputs")
                    .in_file(&path.to_string_lossy())
                    .help("write to another name, or outside the input's folder"))
            }
            _ => Ok(()),
        }
    }
}
