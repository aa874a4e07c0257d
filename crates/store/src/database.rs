//! A database: its catalog, its tables, and the deleting of those that have been dropped.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use thence_error::{Result, lock};
use thence_storage::{Lease, Readers, stamp_of, stamped};

use crate::catalog::{Catalog, Change, Update};
use crate::cleanup::{ABANDONED_AFTER, older};
use crate::journal::Journal;
use crate::storage::SharedLease;
use crate::{Definition, Entries, Store, Table, secrets};

const TABLES: &str = "tables";

pub struct Database {
    pub store: Store,
    pub(crate) journal: Arc<Journal<Catalog>>,
    /// The tables that have been opened, by folder. Each remembers how far it has read its journal.
    tables: Mutex<BTreeMap<String, Arc<Table>>>,
    lease: SharedLease,
}

impl Journal<Catalog> {
    /// Commits the update that `propose` returns for the latest catalog, if it returns one.
    pub(crate) fn update(
        &self,
        mut propose: impl FnMut(&Catalog) -> Result<Option<Update>>,
    ) -> Result<bool> {
        self.commit(|catalog| Ok(propose(catalog)?.map(|update| (Change::Update(update), None))))
    }
}

impl Database {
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

    pub fn catalog(&self) -> Result<Arc<Catalog>> {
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

    /// Deletes a table's folder or a secret's file, unless a query may be reading it. Returns
    /// whether it did.
    fn discard_unread(&self, name: &str, is_past_grace: bool) -> Result<bool> {
        // A statement that begins after this moment finds that the table has no name.
        if !is_past_grace && !matches!(self.store.storage.readers(TABLES), Readers::Absent(_)) {
            return Ok(false);
        }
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
            if self.discard_unread(name, *until <= self.store.now())? {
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
                self.discard_unread(&folder, true)?;
            }
        }
        // Format 1 kept the passwords of dropped sources in its log.
        self.journal.condense()
    }
}
