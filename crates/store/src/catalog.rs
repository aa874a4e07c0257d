//! The catalog, which is the state of the database's journal: the names of its tables, views,
//! sources, functions and pipelines, and which joint commits were made.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};
use thence_error::Result;

use crate::journal::{Contents, JournalState};

/// The kind of object that a catalog entry names.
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

    /// Returns the catalog key of an object of this kind with this case-folded name. Tables, views
    /// and sources share one namespace.
    pub fn key(self, folded: &str) -> String {
        format!(
            "{} {folded}",
            if matches!(self, Self::Function | Self::Pipeline) { self.name() } else { "relation" }
        )
    }
}

/// One named object in the catalog.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub object: Object,
    pub name: String,
    /// The statement that created the object. Empty for a table, and when `secret` is set.
    pub sql: String,
    /// The private file that has the statement, if that may hold a password.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    /// A table's own folder, or the one that the statement's relative paths start from.
    pub folder: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_paused: bool,
    /// Whether a pipeline with no `late` option stops at a late row. Those that were stored without
    /// this field drop it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stops_at_late_rows: bool,
}

/// The catalog's entries, by [key](Object::key).
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Entries(pub BTreeMap<String, Entry>);

impl Contents for Entries {}

impl Entries {
    pub fn all(&self, object: Object) -> impl Iterator<Item = &Entry> {
        self.0.values().filter(move |entry| entry.object == object)
    }

    /// Whether an entry names the table in this folder.
    pub fn has_table(&self, folder: &str) -> bool {
        self.all(Object::Table).any(|entry| entry.folder == folder)
    }

    /// Stores an entry under `key`, or with `None` removes the entry that is there.
    pub fn set(&mut self, key: String, entry: Option<Entry>) {
        _ = match entry {
            Some(entry) => self.0.insert(key, entry),
            None => self.0.remove(&key),
        };
    }
}

/// The catalog at one moment: its entries, and the bookkeeping of joint commits and drops.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CatalogState {
    /// Stored beside the other fields. Every key has a space in it, so none is taken for a field.
    #[serde(flatten)]
    pub entries: Arc<Entries>,
    /// Counts the changes to the catalog.
    #[serde(default)]
    pub sequence: u64,
    /// For each table's folder, the sequence of the last joint commit that created, wrote to or
    /// dropped the table.
    #[serde(default)]
    written_at: BTreeMap<String, u64>,
    /// The sequence of the last change that dropped anything.
    #[serde(default)]
    pub dropped_at: u64,
    /// A joint commit is made only in the epoch in which it began.
    #[serde(default)]
    pub(crate) epoch: u64,
    /// The joint commits that were made, each with its id and the tables that may still hold its
    /// intent.
    #[serde(default)]
    pub(crate) committed: Vec<(u64, Vec<String>)>,
    /// The folders of dropped tables and the files of dropped secrets, with the time after which no
    /// query is taken to be reading each.
    #[serde(default)]
    pub(crate) dropped: BTreeMap<String, i64>,
}

impl CatalogState {
    /// Whether a joint commit after `sequence` has made, written to or dropped the table in this
    /// folder.
    pub fn is_written_since(&self, folder: &str, sequence: u64) -> bool {
        self.written_at.get(folder).is_some_and(|written| *written > sequence)
    }

    pub(crate) fn has_committed(&self, id: u64) -> bool {
        self.committed.iter().any(|(committed, _)| *committed == id)
    }
}

/// A catalog key and its new entry, or `None` to drop the entry.
pub type Assignment = (String, Option<Entry>);

/// One atomic change to the catalog.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Update {
    pub entries: Vec<Assignment>,
    /// The joint commit that this update makes: its id, and the folders that hold its intents.
    pub committed: Option<(u64, Vec<String>)>,
    /// Joint commits whose intents have all been resolved.
    pub resolved: Vec<u64>,
    /// Aborts every joint commit that is under way.
    pub ends_epoch: bool,
    /// The folders and secret files that are dropped, each with the end of its grace period.
    pub dropped: Vec<(String, i64)>,
    /// The dropped folders and secret files that have now been deleted.
    pub deleted: Vec<String>,
}

/// A change as the catalog's journal stores it.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum CatalogChange {
    /// Format 1 changes one entry at a time.
    Entry(String, Option<Entry>),
    Update(Update),
}

impl Contents for CatalogState {}

impl JournalState for CatalogState {
    type Change = CatalogChange;

    fn apply(&mut self, change: CatalogChange, _: Option<RecordBatch>) -> Result<()> {
        let update = match change {
            CatalogChange::Entry(key, entry) => {
                Update { entries: vec![(key, entry)], ..Update::default() }
            }
            CatalogChange::Update(update) => update,
        };
        self.sequence += 1;
        self.epoch += u64::from(update.ends_epoch);
        let tables = update.entries.iter().filter_map(|(_, entry)| entry.as_ref());
        let made = tables.filter(|entry| entry.object == Object::Table).map(|table| &table.folder);
        for folder in made.chain(update.committed.iter().flat_map(|(_, folders)| folders)) {
            self.written_at.insert(folder.clone(), self.sequence);
        }
        for (key, entry) in update.entries {
            Arc::make_mut(&mut self.entries).set(key, entry);
        }
        self.committed.retain(|(id, _)| !update.resolved.contains(id));
        self.committed.extend(update.committed);
        for (name, until) in update.dropped {
            self.written_at.insert(name.clone(), self.sequence);
            self.dropped.insert(name, until);
            self.dropped_at = self.sequence;
        }
        for name in &update.deleted {
            self.dropped.remove(name);
            self.written_at.remove(name);
        }
        Ok(())
    }

    fn is_maintenance(change: &CatalogChange) -> bool {
        matches!(change, CatalogChange::Update(update) if update.entries.is_empty() && update.committed.is_none())
    }
}
