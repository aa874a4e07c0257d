//! A database: its catalog and its tables.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use thence_error::{Result, lock};
use thence_storage::{Lease, stamped};

use crate::catalog::{CatalogChange, CatalogState, Update};
use crate::journal::Journal;
use crate::storage::SharedLease;
use crate::{Definition, Entries, Store, Table};

pub(crate) const TABLES: &str = "tables";

pub struct DatabaseFolder {
    pub store: Store,
    pub(crate) journal: Arc<Journal<CatalogState>>,
    /// The tables that have been opened, by folder. Each remembers how far it has read its journal.
    tables: Mutex<BTreeMap<String, Arc<Table>>>,
    lease: SharedLease,
}

impl Journal<CatalogState> {
    /// Commits the update that `propose` returns for the latest catalog, if it returns one.
    pub(crate) fn update(
        &self,
        mut propose: impl FnMut(&CatalogState) -> Result<Option<Update>>,
    ) -> Result<bool> {
        self.commit(|catalog| {
            Ok(propose(catalog)?.map(|update| (CatalogChange::Update(update), None)))
        })
    }
}

impl DatabaseFolder {
    /// Creates a handle on the database, without reading or writing anything.
    pub fn new(store: Store) -> Self {
        Self {
            journal: Arc::new(Journal::new(store.clone(), "catalog".into())),
            store,
            tables: Mutex::default(),
            lease: SharedLease::default(),
        }
    }

    /// Takes a lease on the folder of all tables. While it is held, a dropped table stays for its
    /// grace period. A statement takes it before it reads the catalog, so that every table there
    /// can still be opened.
    pub fn lease(&self) -> Option<Arc<Lease>> {
        self.lease.take(&self.store, TABLES).ok()
    }

    pub fn catalog(&self) -> Result<Arc<CatalogState>> {
        self.journal.state()
    }

    pub fn entries(&self) -> Result<Arc<Entries>> {
        Ok(self.catalog()?.entries.clone())
    }

    /// Fixes the catalog's entries at this [packed](crate::pack) state from now on, or with a
    /// `folder`, that table's manifest.
    pub fn pin(&self, folder: Option<&str>, packed: &[u8]) -> Result<()> {
        match folder {
            Some(folder) => self.table(folder).journal.pin(packed),
            None => self.journal.pin(packed),
        }
    }

    pub fn table(&self, folder: &str) -> Arc<Table> {
        let open = || Table::new(self.store.clone(), folder.to_owned(), self.journal.clone());
        lock(&self.tables).entry(folder.to_owned()).or_insert_with(|| Arc::new(open())).clone()
    }

    /// Creates a table, which nobody sees until a catalog entry names it.
    pub fn prepare(&self, definition: Definition) -> Result<Arc<Table>> {
        let name: String = definition
            .name
            .chars()
            .filter(|letter| letter.is_ascii_alphanumeric() || *letter == '_')
            .take(40)
            .collect();
        let table = self.table(&format!("{TABLES}/{name}-{}", stamped(self.store.now())));
        table.begin(definition).inspect_err(|_| _ = self.discard(&table.folder)).map(|()| table)
    }

    /// Deletes the folder of a table, or the file of a secret, that no entry names.
    pub fn discard(&self, name: &str) -> Result<()> {
        lock(&self.tables).remove(name);
        self.store.remove(name)
    }
}
