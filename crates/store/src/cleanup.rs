//! Deleting what no query can need: replaced files after their grace, and what a crash left behind.

use std::sync::Arc;

use foldhash::HashSet;
use thence_files::Result;

use crate::storage::stamp_of;
use crate::{Change, Manifest, Store, Table};

/// A file that is in no manifest may be a running writer's, until it is this many milliseconds old.
pub(crate) const ABANDONED_AFTER: i64 = 24 * 3_600_000;

/// The names in these folders that were begun before `horizon`.
pub(crate) fn older(store: &Store, folders: &[String], horizon: i64) -> Result<Vec<String>> {
    let mut found = Vec::new();
    for folder in folders {
        let old = store
            .list(folder)?
            .into_iter()
            .filter(|own| stamp_of(own).is_some_and(|stamp| stamp < horizon));
        found.extend(old.map(|own| format!("{folder}/{own}")));
    }
    Ok(found)
}

impl Table {
    fn strays(&self, manifest: &Manifest, mut names: Vec<String>) -> Vec<String> {
        let states = manifest.jobs.values().map(|own| &*own.state.name);
        let used = manifest
            .stored()
            .flat_map(|own| own.names())
            .chain(states)
            .chain(manifest.retired.iter().map(|own| &*own.0));
        let used: HashSet<&str> = used.collect();
        names.retain(|own| !used.contains(&own[self.folder.len() + 1..]));
        names
    }

    /// Returns how many files it deleted. `grace` counts milliseconds.
    pub fn clean_up(&self, grace: i64, until: i64) -> Result<usize> {
        let manifest = self.snapshot()?;
        let horizon = until - ABANDONED_AFTER;
        let [log, manifests] = self.journal.folders();
        let deleted: Vec<Arc<str>> = manifest
            .retired
            .iter()
            .filter(|(_, at)| at + grace <= until)
            .map(|own| own.0.clone())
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
