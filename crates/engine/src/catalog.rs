//! The catalog: a session's definitions, and the database, transaction and cluster that it uses.

use std::sync::Arc;

use thence_error::{Error, ErrorKind, Result};
use thence_files::input::fold_name;
use thence_parser::{Command, Statement};
use thence_plan::definitions::{Definitions, Stored};
use thence_storage::Lease;
use thence_store::Object;

use crate::tables::{Database, Transaction};

/// A session's definitions, and the database, transaction and cluster that it uses.
#[derive(Clone, Default)]
pub struct Catalog {
    pub definitions: Definitions,
    /// The cluster that runs the session's queries and its tables' tasks. With none, they run
    /// locally.
    pub cluster: Option<Arc<dyn thence_exchange::Cluster>>,
    pub database: Option<Arc<Database>>,
    /// Whether the session keeps its definitions to itself, even with a database.
    pub is_private: bool,
    /// The [sequence](thence_store::Catalog::sequence) of those definitions.
    pub(crate) sequence: u64,
    /// Keeps the tables in those definitions from being deleted.
    pub(crate) lease: Option<Arc<Lease>>,
    /// The session's latest transaction, which may have ended. Copies of the catalog share it.
    pub(crate) transaction: Option<Arc<Transaction>>,
}

impl Catalog {
    /// Makes a catalog that sees a database, and stores no definition in it.
    pub fn private(database: Option<Arc<Database>>) -> Self {
        Self { database, is_private: true, ..Self::default() }
    }

    /// Makes a catalog that sees the database as this one does, with none of the session's own
    /// definitions.
    pub fn shared(&self) -> Self {
        Self { transaction: self.transaction.clone(), ..Self::private(self.database.clone()) }
    }

    /// Returns the database's current definitions, with those of any open transaction, and their
    /// sequence number.
    pub fn definitions_now(&self) -> Result<(Arc<Stored>, u64)> {
        let database = self.database()?;
        let (stored, sequence) = database.stored_and_sequence()?;
        match self.transaction() {
            Some(transaction) => Ok((transaction.overlay(stored, database)?, sequence)),
            None => Ok((stored, sequence)),
        }
    }

    /// Whether the session or its database defines this name. Tables, views and sources share one
    /// namespace.
    pub fn has(&self, object: Object, name: &str) -> Result<bool> {
        let is_temporary = match object {
            Object::Function => self.definitions.has_function(&fold_name(name)),
            Object::Pipeline => false,
            Object::Table | Object::View | Object::Source => {
                self.definitions.has_relation(&fold_name(name))
            }
        };
        if is_temporary || self.database.is_none() {
            return Ok(is_temporary);
        }
        Ok(self.definitions_now()?.0.entry(object, name).is_some())
    }

    pub(crate) fn database(&self) -> Result<&Arc<Database>> {
        let error =
            || Error::new(ErrorKind::Usage, "tables are kept in a database, and there is none");
        self.database.as_ref().ok_or_else(|| {
            error().help("name its folder with --db DIR, or in Python with thence.connect(DIR)")
        })
    }

    /// Returns a copy with the database's current definitions added. The session's own take
    /// precedence.
    pub(crate) fn resolved(&self) -> Result<Self> {
        let Some(database) = &self.database else { return Ok(self.clone()) };
        let lease = database.store.lease();
        let (stored, sequence) = self.definitions_now()?;
        Ok(Self {
            definitions: self.definitions.with_stored(stored),
            sequence,
            lease,
            ..self.clone()
        })
    }

    /// Whether the statement, run in a session with this catalog, changes nothing that other
    /// sessions see.
    pub fn is_only_read_by(&self, statement: &Statement) -> bool {
        match &statement.command {
            Command::Copy { .. } => false,
            Command::Set(..) => true,
            Command::Drop { object, name, .. } => {
                self.definitions.clone().remove(*object, &fold_name(&name.value))
            }
            _ => !statement.changes_tables() && (!statement.defines() || statement.is_temporary()),
        }
    }
}
