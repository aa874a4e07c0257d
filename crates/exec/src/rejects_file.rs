//! The file to which a session's rejected rows are written.

use std::path::PathBuf;

use thence_error::Result;
use thence_files::output;
use thence_files::output::{Block, Columns, OutputColumn, Target, WriteOptions};

use crate::{Rejected, Runner};

/// The file of a session's rejects.
pub struct Rejects {
    pub output: WriteOptions,
    all: Rejected,
}

impl Rejects {
    pub fn new(path: PathBuf) -> Result<Self> {
        Ok(Self {
            output: WriteOptions::new(Target::File(path), None, None)?,
            all: Rejected::default(),
        })
    }

    /// Writes the file again with a statement's rejects added, and says how many those are.
    pub fn save(&mut self, runner: &Runner) -> Result<Option<String>> {
        let new = runner.take_rejected();
        let count = new.rows();
        self.all.absorb(new)?;

        let rejected = self.all.batch()?;
        let columns: Vec<_> = rejected
            .schema_ref()
            .fields()
            .iter()
            .map(|field| OutputColumn::new(field.as_ref().clone()))
            .collect();
        let arrays = rejected.columns().to_vec();
        let (encoder, mut writer) =
            output::open(&self.output, &columns, &runner.pool.resources.temp_dir)?;
        writer.write(
            encoder
                .encode(Block { rows: arrays[0].len(), groups: vec![Columns::Arrays(arrays)] })?,
        )?;
        writer.finish()?;

        let Target::File(path) = &self.output.target else { return Ok(None) };
        let rows = if count == 1 { "row" } else { "rows" };
        Ok((count > 0)
            .then(|| format!("{count} {rows} rejected, and set aside in {}", path.display())))
    }
}
