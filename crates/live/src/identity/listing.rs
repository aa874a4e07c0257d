//! Listing the files that a source has now.

use std::path::{Path, PathBuf};

use foldhash::HashMap;
use thence_error::Result;
use thence_files::input::{Member, listed};
use thence_plan::file_table::{FileTable, Flow};
use thence_runtime::Resources;

use super::{Sighting, resolved};

/// Returns a source's files with their current metadata. A followed source is listed again, and any
/// other has the files that it was planned with.
pub fn sight(file: &FileTable, resources: &Resources) -> Result<Vec<Sighting>> {
    let listing = match file.flow {
        Flow::Growing => listed(Path::new(&file.request.path), resources)?,
        _ => file.table.members().map(Member::located).collect(),
    };
    let mut folders = HashMap::<PathBuf, PathBuf>::default();
    let mut sightings = Vec::with_capacity(listing.len());
    for located in listing {
        let folder = located.location.name().parent().unwrap_or(Path::new(""));
        if !folders.contains_key(folder) {
            folders.insert(folder.to_owned(), resolved(folder));
        }
        let path = folders[folder].join(located.location.name().file_name().unwrap_or_default());
        sightings.extend(Sighting::of(located, path)?);
    }
    Ok(sightings)
}
