//! Deletes the files that no query can need: replaced files after their grace period, and what a
//! crash left behind.

use std::sync::Arc;

use foldhash::HashSet;
use thence_error::Result;
use thence_storage::stamp_of;

use crate::{Change, Manifest, Store, Table};

/// A file that is in no manifest may be a running writer's, until it is this many milliseconds old.
pub(crate) const ABANDONED_AFTER: i64 = 24 * 3_600_000;

/// Returns the paths in these folders whose names are stamped before `horizon`.
pub(crate) fn older(store: &Store, folders: &[String], horizon: i64) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    for folder in folders {
        let old = store
            .list(folder)?
            .into_iter()
            .filter(|name| stamp_of(name).is_some_and(|stamp| stamp < horizon));
        paths.extend(old.map(|name| format!("{folder}/{name}")));
    }
    Ok(paths)
}

impl Table {
    /// Returns those of `names` that the manifest neither uses nor lists as retired.
    fn strays(&self, manifest: &Manifest, mut names: Vec<String>) -> Vec<String> {
        let states = manifest.jobs.values().map(|mark| &*mark.state.name);
        let used = manifest
            .stored()
            .flat_map(|segment| segment.names())
            .chain(states)
            .chain(manifest.retired.iter().map(|retired| &*retired.0));
        let used: HashSet<&str> = used.collect();
        names.retain(|name| !used.contains(&name[self.folder.len() + 1..]));
        names
    }

    /// Deletes the retired files whose `grace` is over by `until`, and abandoned files. Both
    /// arguments count milliseconds. Returns how many files it deleted.
    pub fn clean_up(&self, grace: i64, until: i64) -> Result<usize> {
        let manifest = self.snapshot()?;
        let horizon = until - ABANDONED_AFTER;
        let [log, manifests] = self.journal.folders();
        let deleted: Vec<Arc<str>> = manifest
            .retired
            .iter()
            .filter(|(_, at)| at + grace <= until)
            .map(|retired| retired.0.clone())
            .collect();
        deleted.iter().try_for_each(|name| self.store.remove(&self.path(name)))?;
        let mut strays = self
            .strays(&manifest, older(&self.store, &[self.path("data"), log, manifests], horizon)?);
        if !deleted.is_empty() || !strays.is_empty() {
            // Once the horizon is committed, no writer can come to need a file from before it.
            let change = Change {
                deleted: deleted.clone(),
                horizon: (!strays.is_empty()).then_some(horizon),
                ..Change::default()
            };
            self.write(|_| Ok(Some((change.clone(), None))))?;
            strays = self.strays(&*self.snapshot()?, strays);
            strays.iter().try_for_each(|name| self.store.remove(name))?;
        }
        self.journal.condense().map(|()| deleted.len() + strays.len())
    }
}
