//! A database folder, and its stored definitions as a session sees them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use sqlparser::ast::Ident;
use thence_files::input::fold_name;
use thence_files::object::is_remote;
use thence_files::{Error, ErrorCode, ErrorKind, Resources, Result, lock};
use thence_store::{
    Bucket, Definition, Entries, Entry, Folder, Manifest, Object, Storage, Store, Table,
    system_clock,
};

use super::{Shape, Snapshot, Watch};
use crate::bind::{self, Environment};
use crate::catalog::{Catalog, View};
use crate::error::{Point, did_you_mean, query_error};
use crate::syntax::{Command, Script, Statement, Text};

/// An open database, with a cache of its parsed definitions.
pub struct Database {
    pub store: thence_store::Database,
    stored: Mutex<Option<Arc<Stored>>>,
    /// What a server knows of the work that it is doing.
    pub watch: OnceLock<Arc<dyn Watch>>,
}

/// The database's stored definitions at one moment, parsed.
pub struct Stored {
    pub entries: Arc<Entries>,
    /// The stored views and functions.
    pub(crate) catalog: Catalog,
    /// The statement of each object but the tables, by catalog key. A source is opened only when a
    /// query names it.
    statements: BTreeMap<String, Arc<Statement>>,
    /// Why each statement with a password could not be read, by catalog key.
    unreadable: BTreeMap<String, Error>,
    /// A cache of each table's bound definition, by folder.
    shapes: Mutex<BTreeMap<String, Arc<Shape>>>,
}

impl Stored {
    pub(super) fn new(entries: Arc<Entries>, store: &thence_store::Database) -> Result<Self> {
        let mut catalog = Catalog::default();
        let mut statements = BTreeMap::new();
        let mut unreadable = BTreeMap::new();
        for (key, entry) in entries.0.iter().filter(|(_, entry)| entry.object != Object::Table) {
            let Entry { object, name, folder, .. } = entry;
            let sql = match store.sql_of(entry)? {
                Ok(sql) => sql,
                Err(error) => {
                    unreadable.insert(key.clone(), error);
                    continue;
                }
            };
            // A project that has moved with its data goes on from where it now is.
            let folder = Some(PathBuf::from(folder)).filter(|path| {
                path.is_dir() && std::env::current_dir().is_ok_and(|here| here != *path)
            });
            let text = Text {
                name: format!("the {} {name}", object.name()),
                text: sql,
                folder,
                ..Text::default()
            };
            let statement = Script::of(text, &BTreeMap::new())?
                .statements
                .pop()
                .ok_or_else(|| query_error(format!("{name} has no definition")))?;
            match &statement.command {
                Command::CreateView { columns, query, .. } => {
                    catalog.add_view(
                        name,
                        View {
                            columns: columns.clone(),
                            query: (**query).clone(),
                            text: statement.text.clone(),
                        },
                    );
                }
                Command::CreateFunction { name, function, .. } => {
                    bind::add_function(name, function, &mut catalog)?
                }
                _ => {}
            }
            if *object != Object::Pipeline {
                catalog.remember(name, &statement, true);
            }
            statements.insert(key.clone(), Arc::new(statement));
        }
        Ok(Self { entries, catalog, statements, unreadable, shapes: Mutex::default() })
    }

    /// Returns the entry with this name. Tables, views and sources share names, so it may be
    /// another kind of object.
    pub fn entry(&self, object: Object, name: &str) -> Option<&Entry> {
        self.entries.0.get(&object.key(&fold_name(name)))
    }

    pub fn statement(&self, object: Object, name: &str) -> Option<&Arc<Statement>> {
        self.statements.get(&object.key(&fold_name(name)))
    }

    /// Fails if the definition is in a file that this user cannot read.
    pub fn check_readable(&self, object: Object, name: &str) -> Result<()> {
        self.unreadable.get(&object.key(&fold_name(name))).cloned().map_or(Ok(()), Err)
    }

    /// The folder of the table that has this name.
    pub(crate) fn folder_of(&self, name: &Ident) -> Result<&str> {
        match self.entry(Object::Table, &name.value) {
            Some(Entry { object: Object::Table, folder, .. }) => Ok(folder.as_str()),
            Some(other) => {
                Err(query_error(format!("{name} is a {}, and not a table", other.object.name()))
                    .help("CREATE TABLE … AS SELECT copies its rows into one"))
            }
            None => {
                let near = did_you_mean(
                    &fold_name(&name.value),
                    self.entries.all(Object::Table).map(|table| &*table.name),
                );
                Err(Error::new(ErrorKind::Column, format!("there is no table {name}"))
                    .coded(ErrorCode::UndefinedTable)
                    .help(near.unwrap_or("CREATE TABLE makes one".to_owned())))
            }
        }
        .point(name.span)
    }

    /// Binds a table's definition. A table sees the stored functions, and none of the session's
    /// own.
    pub(crate) fn shape(
        &self,
        definition: Arc<Definition>,
        environment: &Environment,
    ) -> Result<Shape> {
        Shape::new(
            definition,
            self,
            &Environment {
                catalog: self.catalog.clone(),
                inspects: false,
                cut: None,
                ..environment.clone()
            },
        )
    }

    pub(crate) fn snapshot(
        &self,
        table: Arc<Table>,
        manifest: Arc<Manifest>,
        environment: &Environment,
    ) -> Result<Snapshot> {
        let is_current =
            |shape: &Arc<Shape>| Arc::ptr_eq(&shape.layout.definition, &manifest.definition);
        let known = lock(&self.shapes).get(&table.folder).cloned().filter(is_current);
        let shape = known.map_or_else(
            || self.shape(manifest.definition.clone(), environment).map(Arc::new),
            Ok,
        )?;
        lock(&self.shapes).insert(table.folder.clone(), shape.clone());
        Ok(Snapshot::new(
            table,
            manifest,
            shape,
            !environment.catalog.skips_indexes,
            !environment.engine.rejects_bad_rows,
        ))
    }
}

impl Database {
    pub fn new(store: Store) -> Self {
        Self {
            store: thence_store::Database::new(store),
            stored: Mutex::default(),
            watch: OnceLock::new(),
        }
    }

    /// Opens the database in a local folder or in S3. The folder is created by the first statement
    /// that stores something.
    pub fn open(path: &Path, resources: &Resources) -> Result<Arc<Self>> {
        let label = path.to_string_lossy();
        let failed = |cause| Error::io("open the database", cause).in_file(&label);
        let storage: Arc<dyn Storage> = if is_remote(path) {
            Arc::new(Bucket::open(path).map_err(failed)?)
        } else if path.exists() && !path.is_dir() || label.contains("://") {
            return Err(Error::new(ErrorKind::Usage, "a database is a local folder, or one in S3")
                .in_file(&label)
                .help("name a folder or s3://bucket/prefix, which need not exist yet"));
        } else {
            Arc::new(Folder::new(path).map_err(failed)?)
        };
        Ok(Arc::new(Self::new(Store::new(storage, system_clock(), resources.memory / 8))))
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
