//! The files of a change that has yet to be committed.

use std::sync::Mutex;

use thence_error::{Error, Result, lock};
use thence_storage::stamped;

use crate::Table;
use crate::checked::{Checking, File};

/// Creates a change's files, and deletes them when it is dropped unless they were committed or
/// released.
pub struct Drafts<'t> {
    pub table: &'t Table,
    names: Mutex<Vec<String>>,
}

impl<'t> Drafts<'t> {
    pub fn new(table: &'t Table) -> Self {
        Self { table, names: Mutex::default() }
    }

    pub(crate) fn failed(&self, cause: std::io::Error) -> Error {
        self.table.store.failed("write to", &self.table.folder)(cause)
    }

    pub(crate) fn create(&self, extension: &str) -> Result<Checking> {
        let name = format!("data/{}.{extension}", stamped(self.table.store.now()));
        lock(&self.names).push(name.clone());
        let upload = self.table.store.storage.create(&self.table.path(&name));
        Ok(Checking::new(upload.map_err(|cause| self.failed(cause))?, name))
    }

    pub fn write(&self, extension: &str, body: &[u8], tail: &[u8]) -> Result<File> {
        self.create(extension)?.write_whole(body, tail).map_err(|cause| self.failed(cause))
    }

    /// Returns the files' names, and leaves the files in place. The process that commits them
    /// [adopts](Self::adopt) them.
    pub fn release(self) -> Vec<String> {
        std::mem::take(&mut lock(&self.names))
    }

    pub fn adopt(&self, names: Vec<String>) {
        lock(&self.names).extend(names);
    }

    /// Exempts the files that `is_kept` accepts from deletion on drop.
    pub(crate) fn keep(&self, is_kept: impl Fn(&str) -> bool) {
        lock(&self.names).retain(|name| !is_kept(name));
    }
}

impl Drop for Drafts<'_> {
    fn drop(&mut self) {
        // Clean-up finds any that this misses.
        lock(&self.names)
            .iter()
            .for_each(|name| _ = self.table.store.remove(&self.table.path(name)));
    }
}
