//! A database: the names of its tables, and the statements that define all else.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};
use thence_files::{Result, lock};

use crate::cleanup::{ABANDONED_AFTER, older};
use crate::journal::{Journal, State};
use crate::storage::stamped;
use crate::{Definition, Store, Table};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Object {
    Table,
    View,
    Source,
    Function,
    Pipeline,
}

impl Object {
    pub fn name(self) -> &'static str {
        ["table", "view", "source", "function", "pipeline"][self as usize]
    }

    /// What an object with this folded name is filed under. Tables, views and sources share their names.
    pub fn key(self, folded: &str) -> String {
        format!(
            "{} {folded}",
            if matches!(self, Self::Function | Self::Pipeline) { self.name() } else { "relation" }
        )
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub object: Object,
    pub name: String,
    /// The statement that made it, unless it is a table.
    pub sql: String,
    /// A table's own folder, or the one that the statement's relative paths start from.
    pub folder: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_paused: bool,
    /// Whether a pipeline with no `late` option stops at a late row. Those that were stored without
    /// this field drop it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stops_at_late_rows: bool,
}

/// By [key](Object::key).
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Entries(pub BTreeMap<String, Entry>);

impl State for Entries {
    type Change = (String, Option<Entry>);

    fn apply(&mut self, (key, entry): Self::Change, _: Option<RecordBatch>) -> Result<()> {
        _ = match entry {
            Some(entry) => self.0.insert(key, entry),
            None => self.0.remove(&key),
        };
        Ok(())
    }
}

impl Entries {
    pub fn all(&self, object: Object) -> impl Iterator<Item = &Entry> {
        self.0.values().filter(move |own| own.object == object)
    }
}

pub struct Database {
    pub store: Store,
    journal: Journal<Entries>,
    /// By folder. Each remembers how far it has read its journal.
    tables: Mutex<BTreeMap<String, Arc<Table>>>,
}

impl Database {
    /// Nothing is read or written yet.
    pub fn new(store: Store) -> Self {
        Self {
            journal: Journal::new(store.clone(), "catalog".into()),
            store,
            tables: Mutex::default(),
        }
    }

    pub fn entries(&self) -> Result<Arc<Entries>> {
        self.journal.state()
    }

    /// From now on it gives these [packed](crate::pack) entries, or with a `folder` that table's manifest.
    pub fn pin(&self, folder: Option<&str>, packed: &[u8]) -> Result<()> {
        folder.map_or_else(|| self.journal.pin(packed), |own| self.table(own).journal.pin(packed))
    }

    pub fn table(&self, folder: &str) -> Arc<Table> {
        lock(&self.tables)
            .entry(folder.to_owned())
            .or_insert_with(|| Arc::new(Table::new(self.store.clone(), folder.to_owned())))
            .clone()
    }

    /// A table that nobody sees until an entry names it.
    pub fn prepare(&self, definition: Definition) -> Result<Arc<Table>> {
        let name: String = definition
            .name
            .chars()
            .filter(|own| own.is_ascii_alphanumeric() || *own == '_')
            .take(40)
            .collect();
        let table = self.table(&format!("tables/{name}-{}", stamped(self.store.now())));
        table.define(|_| Ok(definition.clone())).map(|()| table)
    }

    /// Deletes a table that no entry names.
    pub fn discard(&self, folder: &str) -> Result<()> {
        lock(&self.tables).remove(folder);
        self.store.remove(folder)
    }

    /// Files under `key` what `edit` makes of the latest entries, and deletes any table that was there.
    pub fn change(
        &self,
        key: &str,
        mut edit: impl FnMut(&Entries) -> Result<Option<Entry>>,
    ) -> Result<()> {
        let mut before = None;
        let is_changed = self.journal.commit(|entries| {
            before = entries.0.get(key).cloned();
            Ok(Some(edit(entries)?)
                .filter(|own| *own != before)
                .map(|own| ((key.to_owned(), own), None)))
        })?;
        // Clean-up finds what this misses.
        before
            .iter()
            .filter(|own| is_changed && own.object == Object::Table)
            .for_each(|own| _ = self.discard(&own.folder));
        Ok(())
    }

    /// Deletes the tables that a crash left half made or half dropped.
    pub fn clean_up(&self, until: i64) -> Result<()> {
        let entries = self.entries()?;
        for folder in older(&self.store, &["tables".to_owned()], until - ABANDONED_AFTER)? {
            let files = || self.store.list(&format!("{folder}/data"));
            let is_busy = || {
                files().map(|all| {
                    all.iter()
                        .any(|own| crate::storage::stamp_of(own) >= Some(until - ABANDONED_AFTER))
                })
            };
            if entries.all(Object::Table).all(|own| own.folder != folder) && !is_busy()? {
                self.discard(&folder)?;
            }
        }
        Ok(())
    }
}
