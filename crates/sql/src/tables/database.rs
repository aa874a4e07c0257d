//! A database folder, and its stored definitions as a session sees them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use sqlparser::ast::Ident;
use thence_files::input::fold_name;
use thence_files::object::is_remote;
use thence_files::{Error, ErrorKind, Resources, Result, lock};
use thence_store::{
    Bucket, Definition, Entries, Entry, Folder, Object, Storage, Store, Table, system_clock,
};

use super::{Shape, Snapshot, Watch};
use crate::bind::{self, Environment};
use crate::catalog::{Catalog, View};
use crate::error::{Point, did_you_mean, wrong};
use crate::syntax::{Command, Script, Statement, Text};

pub struct Database {
    pub store: thence_store::Database,
    stored: Mutex<Option<Arc<Stored>>>,
    /// What a server knows of the work that it is doing.
    pub watch: OnceLock<Arc<dyn Watch>>,
}

/// The definitions at one moment.
pub struct Stored {
    pub entries: Arc<Entries>,
    /// Its views and functions.
    pub(crate) catalog: Catalog,
    /// By key. A source is opened only when a query names it.
    statements: BTreeMap<String, Arc<Statement>>,
    /// By folder.
    shapes: Mutex<BTreeMap<String, Arc<Shape>>>,
}

impl Stored {
    fn new(entries: Arc<Entries>) -> Result<Self> {
        let (mut catalog, mut statements) = (Catalog::default(), BTreeMap::new());
        for (key, Entry { object, name, sql, folder, .. }) in
            entries.0.iter().filter(|own| own.1.object != Object::Table)
        {
            // A project that has moved with its data goes on from where it now is.
            let folder = Some(PathBuf::from(folder)).filter(|own| {
                own.is_dir() && std::env::current_dir().is_ok_and(|here| here != *own)
            });
            let text = Text {
                name: format!("the {} {name}", object.name()),
                text: sql.clone(),
                folder,
                ..Text::default()
            };
            let statement = Script::of(text, &BTreeMap::new())?
                .statements
                .pop()
                .ok_or_else(|| wrong(format!("{name} has no definition")))?;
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
        Ok(Self { entries, catalog, statements, shapes: Mutex::default() })
    }

    /// What has this name, which for a relation may be another kind of object.
    pub fn entry(&self, object: Object, name: &str) -> Option<&Entry> {
        self.entries.0.get(&object.key(&fold_name(name)))
    }

    pub fn statement(&self, object: Object, name: &str) -> Option<&Arc<Statement>> {
        self.statements.get(&object.key(&fold_name(name)))
    }

    /// A table sees the stored functions, and none of the session's own.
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
        environment: &Environment,
    ) -> Result<Snapshot> {
        let manifest = table.snapshot()?;
        let is_current =
            |own: &Arc<Shape>| Arc::ptr_eq(&own.layout.definition, &manifest.definition);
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
            !environment.engine.sets_aside,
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

    /// The folder is made by the first statement that stores something.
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

    pub fn stored(&self) -> Result<Arc<Stored>> {
        let (entries, mut known) = (self.store.entries()?, lock(&self.stored));
        match &*known {
            Some(own) if Arc::ptr_eq(&own.entries, &entries) => Ok(own.clone()),
            _ => Ok(known.insert(Arc::new(Stored::new(entries)?)).clone()),
        }
    }

    pub fn table(&self, name: &Ident) -> Result<Arc<Table>> {
        let stored = self.stored()?;
        match stored.entry(Object::Table, &name.value) {
            Some(Entry { object: Object::Table, folder, .. }) => Ok(self.store.table(folder)),
            Some(other) => {
                Err(wrong(format!("{name} is a {}, and not a table", other.object.name()))
                    .help("CREATE TABLE … AS SELECT copies its rows into one"))
            }
            None => {
                let near = did_you_mean(
                    &fold_name(&name.value),
                    stored.entries.all(Object::Table).map(|own| &*own.name),
                );
                Err(Error::new(ErrorKind::Column, format!("there is no table {name}"))
                    .help(near.unwrap_or("CREATE TABLE makes one".to_owned())))
            }
        }
        .point(name.span)
    }

    /// Stores an entry, or with `None` drops what is there. `allows` is asked about that first.
    pub(crate) fn put(
        &self,
        (object, name): (Object, &str),
        entry: Option<Entry>,
        environment: &Environment,
        allows: impl Fn(Option<&Entry>) -> Result<bool>,
    ) -> Result<()> {
        let key = object.key(&fold_name(name));
        self.store.change(&key, |entries| {
            let before = entries.0.get(&key);
            if !allows(before)? {
                return Ok(before.cloned());
            } else if let Some(other) = before
                .filter(|own| own.object != object && [own.object, object].contains(&Object::Table))
            {
                return Err(wrong(format!("{name} is a {}", other.object.name()))
                    .help(format!("write DROP {} {name}", other.object.name().to_uppercase())));
            }
            if object == Object::Function {
                let mut after = entries.clone();
                after.0.remove(&key);
                after.0.extend(entry.clone().map(|own| (key.clone(), own)));
                let after = Stored::new(Arc::new(after))?;
                for table in entries.all(Object::Table) {
                    let refuse = |error: Error| Error {
                        message: format!(
                            "the table {} needs the function {name}: {}",
                            table.name, error.message
                        ),
                        ..error
                    };
                    after
                        .shape(
                            self.store.table(&table.folder).snapshot()?.definition.clone(),
                            environment,
                        )
                        .map_err(|error| refuse(error).help("change or drop that column first"))?;
                }
            }
            Ok(entry.clone())
        })
    }
}
