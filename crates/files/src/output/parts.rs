//! The names of the parts of an output folder.

use std::path::Path;

use thence_storage::Location;

use super::{Compression, OutputFormat, Target, WriteOptions};

impl Target {
    pub fn location(&self) -> Option<Location> {
        if let Self::File(name) = self { Some(Location::new(name)) } else { None }
    }
}

impl WriteOptions {
    /// Returns the target's location if it is a folder, or ends in a slash.
    pub fn folder(&self) -> Option<Location> {
        self.target.location().filter(Location::is_folder)
    }

    /// Returns the options for writing part `number` in a [staging](thence_storage::OutputFolder::staging) folder.
    pub fn part(&self, staging: &Path, number: usize) -> Self {
        let format = format!("{:?}", self.format).to_lowercase();
        let suffix = match self
            .compression
            .filter(|_| !matches!(self.format, OutputFormat::Parquet | OutputFormat::Arrow))
        {
            Some(Compression::Gzip) => ".gz",
            Some(Compression::Zstd) => ".zst",
            _ => "",
        };
        Self {
            target: Target::File(staging.join(format!("part-{number:05}.{format}{suffix}"))),
            ..self.clone()
        }
    }
}
