//! Deletes the files that no query can need: replaced files and dropped tables after their grace
//! period, and what a crash left behind.

use std::sync::Arc;

use foldhash::HashSet;
use thence_error::Result;
use thence_storage::{Readers, stamp_of};

use crate::catalog::Update;
use crate::database::TABLES;
use crate::{Change, DatabaseFolder, Manifest, Store, Table, secrets};

/// A file that is in no manifest may be a running writer's, until it is this many milliseconds old.
const ABANDONED_AFTER: i64 = 24 * 3_600_000;

/// Returns the paths in these folders whose names are stamped before `horizon`.
fn older(store: &Store, folders: &[String], horizon: i64) -> Result<Vec<String>> {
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

impl DatabaseFolder {
    /// Deletes a table's folder or a secret's file, unless a query holds a lease on it.
    /// Returns whether it did.
    fn discard_unread(&self, name: &str) -> Result<bool> {
        match self.store.storage.readers(name) {
            Readers::Absent(_lease) => self.discard(name).map(|()| true),
            Readers::Unknown => self.discard(name).map(|()| true),
            Readers::Present => Ok(false),
        }
    }

    /// Deletes a table that still has its name, since a full disk has no room to record that it is
    /// dropped. Returns whether it did, which it does not while a query reads it.
    pub fn make_room(&self, folder: &str) -> Result<bool> {
        let Readers::Absent(_lease) = self.store.storage.readers(folder) else { return Ok(false) };
        // Data goes first, so that a crash leaves a table that fails to read, and not an earlier
        // version of it.
        self.store.remove(&format!("{folder}/data"))?;
        self.store.remove(&format!("{folder}/manifests"))?;
        self.discard(folder).map(|()| true)
    }

    /// Deletes what has been dropped, unless a query may still be reading it.
    pub fn sweep(&self) -> Result<()> {
        secrets::move_out(self)?;
        let mut deleted = Vec::new();
        for (name, until) in &self.catalog()?.dropped {
            // A statement that begins after this moment finds that the table has no name.
            let is_idle = || matches!(self.store.storage.readers(TABLES), Readers::Absent(_));
            if (*until <= self.store.now() || is_idle()) && self.discard_unread(name)? {
                deleted.push(name.clone());
            }
        }
        let update = (!deleted.is_empty()).then(|| Update { deleted, ..Update::default() });
        update.map_or(Ok(()), |update| self.journal.update(|_| Ok(Some(update.clone()))).map(drop))
    }

    /// Deletes what has been dropped, and the tables and secrets that a crash left half made.
    pub fn clean_up(&self, until: i64) -> Result<()> {
        self.sweep()?;
        let catalog = self.catalog()?;
        let horizon = until - ABANDONED_AFTER;
        let is_named = |name: &str| {
            catalog.entries.has_table(name)
                || catalog.dropped.contains_key(name)
                || catalog.entries.0.values().any(|entry| entry.secret.as_deref() == Some(name))
        };
        for name in older(&self.store, &[secrets::FOLDER.to_owned()], horizon)? {
            if !is_named(&name) {
                self.discard(&name)?;
            }
        }
        for folder in older(&self.store, &[TABLES.to_owned()], horizon)? {
            let is_busy = || {
                let files = self.store.list(&format!("{folder}/data"));
                files.map(|files| files.iter().any(|file| stamp_of(file) >= Some(horizon)))
            };
            if !is_named(&folder) && !is_busy()? {
                self.discard_unread(&folder)?;
            }
        }
        // Format 1 kept the passwords of dropped sources in its log.
        self.journal.condense()
    }
}
