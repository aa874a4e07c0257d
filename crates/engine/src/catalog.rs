//! The catalog: a session's definitions, and the database, transaction and cluster that it uses.

use std::sync::Arc;

use sqlparser::ast::Ident;
use thence_error::{Error, ErrorCode, ErrorKind, Result, query_error};
use thence_files::input::fold_name;
use thence_parser::{Command, IfTaken, Point, Statement};
use thence_plan::definitions::{Definitions, Stored};
use thence_storage::Lease;
use thence_store::{Manifest, Object, Table};

use crate::database::Database;
use crate::transaction::{Phase, Transaction};

/// A server's own check of a pipeline that is about to be stored.
pub trait PipelineCheck: Send + Sync {
    /// Fails unless the server could run this pipeline, on the database as `catalog` sees it.
    fn check(&self, pipeline: &Statement, catalog: Catalog) -> Result<()>;
}

/// A session's definitions, and the database, transaction and cluster that it uses.
#[derive(Clone, Default)]
pub struct Catalog {
    pub definitions: Definitions,
    /// The cluster that runs the session's queries and its tables' tasks. With none, they run
    /// locally.
    pub cluster: Option<Arc<dyn thence_exchange::Cluster>>,
    pub database: Option<Arc<Database>>,
    /// In a server, what checks the pipelines that the session creates.
    pub pipeline_check: Option<Arc<dyn PipelineCheck>>,
    /// Whether the session keeps its definitions to itself, even with a database.
    pub is_private: bool,
    /// The [sequence](thence_store::CatalogState::sequence) of those definitions.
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

    /// The transaction that has begun and has not ended.
    pub fn transaction(&self) -> Option<&Arc<Transaction>> {
        self.transaction.as_ref().filter(|transaction| transaction.phase() != Phase::Ended)
    }

    pub fn in_transaction(&self) -> bool {
        self.transaction().is_some()
    }

    /// A table's latest commit, with any definition that the open transaction has given it.
    pub fn manifest(&self, table: &Table) -> Result<Arc<Manifest>> {
        let committed = table.snapshot()?;
        Ok(match self.transaction().and_then(|transaction| transaction.staged(table)) {
            Some(staged) => staged.defined(committed),
            None => committed,
        })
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

/// Whether to go on and create `name`.
pub(crate) fn is_free(name: &Ident, if_taken: IfTaken, is_taken: bool) -> Result<bool> {
    if is_taken && if_taken == IfTaken::Fail {
        return Err(query_error(format!("{name} exists already"))
            .coded(ErrorCode::DuplicateObject)
            .help("write CREATE OR REPLACE")
            .point(name.span));
    }
    Ok(!is_taken || if_taken == IfTaken::Replace)
}
