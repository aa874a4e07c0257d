//! A database folder, and its stored definitions as a session sees them.

use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use sqlparser::ast::Ident;
use thence_error::{Result, lock};
use thence_plan::definitions::Stored;
use thence_runtime::Resources;
use thence_storage::{Location, open_storage, system_clock};
use thence_store::{Store, Table};

use super::Watch;
use crate::plan_cache::PlanCache;

/// An open database, with caches of its parsed definitions and its prepared queries.
pub struct Database {
    pub store: thence_store::Database,
    stored: Mutex<Option<Arc<Stored>>>,
    pub plans: PlanCache,
    /// What a server knows of the work that it is doing.
    pub watch: OnceLock<Arc<dyn Watch>>,
}

impl Database {
    pub fn new(store: Store) -> Self {
        Self {
            store: thence_store::Database::new(store),
            stored: Mutex::default(),
            plans: PlanCache::default(),
            watch: OnceLock::new(),
        }
    }

    /// Opens the database in a local folder or in S3. The folder is created by the first statement
    /// that stores something.
    pub fn open(path: &Path, resources: &Resources) -> Result<Arc<Self>> {
        let storage = open_storage(&Location::new(path))?;
        Ok(Arc::new(Self::new(Store::new(storage, system_clock(), resources.memory_pool.clone()))))
    }

    /// The definitions that have been committed.
    pub fn stored(&self) -> Result<Arc<Stored>> {
        Ok(self.stored_and_sequence()?.0)
    }

    pub(crate) fn stored_and_sequence(&self) -> Result<(Arc<Stored>, u64)> {
        let catalog = self.store.catalog()?;
        let mut known = lock(&self.stored);
        let stored = match &*known {
            Some(stored) if Arc::ptr_eq(&stored.entries, &catalog.entries) => stored,
            _ => known.insert(Arc::new(Stored::new(catalog.entries.clone(), &self.store)?)),
        };
        Ok((stored.clone(), catalog.sequence))
    }

    pub fn table(&self, name: &Ident) -> Result<Arc<Table>> {
        Ok(self.store.table(self.stored()?.folder_of(name)?))
    }
}
