//! A transaction: writes that only its own statements see, until [one commit](super::commit) makes
//! them all.
//!
//! It holds no lock. Each statement reads the latest commits, with the transaction's writes on top.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use thence_error::{Error, ErrorCode, ErrorKind, Result, lock, query_error};
use thence_parser::Access;
use thence_plan::definitions::Stored;
use thence_plan::snapshot::Snapshot;
use thence_store::{Definition, Drafts, Entries, Entry, Manifest, Table};

use super::commit::Commit;
use super::maintenance::MaintenanceCommand;
use super::reads::{Reads, Recorder};
use super::staged::Staged;
use super::{Database, Maintenance};
use crate::catalog::Catalog;
use crate::environment::Environment;

const MAX_SAVEPOINTS: usize = 10_000;

/// The error for a write in a read-only transaction.
pub fn read_only() -> Error {
    query_error("the transaction is read-only")
        .coded(ErrorCode::ReadOnlyTransaction)
        .help("write in one that is READ WRITE")
}

pub(crate) fn no_savepoint(name: &str) -> Error {
    query_error(format!("there is no savepoint {name}")).coded(ErrorCode::UndefinedSavepoint)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Open,
    /// A statement has failed. Only a rollback can follow.
    Failed,
    Ended,
}

/// What to do if another writer has changed a name by the time of the commit.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfChanged {
    Conflict,
    Replace,
    /// Commit nothing.
    Keep,
}

/// A change to one entry of the catalog.
#[derive(Clone)]
pub(super) struct Edit {
    /// The committed entry that the edit was made from.
    pub before: Option<Entry>,
    pub after: Option<Entry>,
    pub if_changed: IfChanged,
}

/// A transaction's uncommitted changes, which are all that a savepoint restores.
#[derive(Clone, Default)]
pub(super) struct Work {
    /// Whether the transaction had no `BEGIN`.
    pub is_one_statement: bool,
    /// The changes to the catalog, by the entry's key.
    pub edits: BTreeMap<String, Edit>,
    /// The writes to each table, by folder.
    pub tables: BTreeMap<String, Staged>,
    /// The maintenance to run after the commit, each with its table's folder.
    pub deferred: Vec<(String, MaintenanceCommand)>,
}

/// What a transaction has put in the database's folder. What it does not commit is deleted.
#[derive(Default)]
pub(super) struct Files {
    /// The names of the files that the transaction has added to each table, by folder.
    pub drafts: BTreeMap<String, Vec<String>>,
    /// The folders of the transaction's new tables, and the files of its secrets.
    pub created: BTreeSet<String>,
}

struct State {
    phase: Phase,
    access: Access,
    has_run: bool,
    work: Work,
    savepoints: Vec<(String, Work)>,
    files: Files,
    /// Committed definitions, and the same after the edits.
    overlay: Option<(Arc<Stored>, Arc<Stored>)>,
}

/// A transaction's staged writes, reads and savepoints. Dropping it rolls it back.
pub struct Transaction {
    database: Option<Arc<Database>>,
    state: Mutex<State>,
    reads: Arc<Mutex<Reads>>,
    /// Threads that share a session write in turn.
    turn: Mutex<()>,
}

impl Catalog {
    /// A table's latest commit, with any definition that the open transaction has given it.
    pub fn manifest(&self, table: &Table) -> Result<Arc<Manifest>> {
        let committed = table.snapshot()?;
        Ok(match self.transaction().and_then(|transaction| transaction.staged(table)) {
            Some(staged) => staged.defined(committed),
            None => committed,
        })
    }
}

impl Environment {
    /// Returns the transaction that a statement writes in.
    pub(crate) fn transaction(&self) -> Result<&Arc<Transaction>> {
        self.catalog.database()?;
        let ended = || query_error("the transaction has ended").coded(ErrorCode::NoTransaction);
        self.catalog.transaction().ok_or_else(ended)
    }
}

impl State {
    fn check_open(&self) -> Result<()> {
        match self.phase {
            Phase::Open => Ok(()),
            Phase::Failed => {
                Err(query_error("the transaction has failed, so it takes no more statements")
                    .coded(ErrorCode::FailedTransaction)
                    .help("end it with ROLLBACK"))
            }
            Phase::Ended => {
                Err(query_error("the transaction has ended").coded(ErrorCode::NoTransaction))
            }
        }
    }

    /// Returns the index of the latest savepoint that has this name.
    fn savepoint(&self, name: &str) -> Result<usize> {
        let index = self.savepoints.iter().rposition(|(saved, _)| saved == name);
        index.ok_or_else(|| no_savepoint(name))
    }
}

impl Transaction {
    fn new(database: Option<Arc<Database>>, access: Access, work: Work) -> Arc<Self> {
        let state = Mutex::new(State {
            phase: Phase::Open,
            access,
            has_run: false,
            work,
            savepoints: Vec::new(),
            files: Files::default(),
            overlay: None,
        });
        Arc::new(Self { database, state, reads: Arc::default(), turn: Mutex::default() })
    }

    pub(crate) fn explicit(database: Option<Arc<Database>>, access: Access) -> Arc<Self> {
        Self::new(database, access, Work::default())
    }

    pub(crate) fn implicit(database: Option<Arc<Database>>) -> Arc<Self> {
        Self::new(database, Access::ReadWrite, Work { is_one_statement: true, ..Work::default() })
    }

    pub fn phase(&self) -> Phase {
        lock(&self.state).phase
    }

    pub fn access(&self) -> Access {
        lock(&self.state).access
    }

    pub fn check_open(&self) -> Result<()> {
        lock(&self.state).check_open()
    }

    /// Whether a commit has anything to write.
    pub fn has_work(&self) -> bool {
        let State { phase, work, .. } = &*lock(&self.state);
        *phase == Phase::Open && !(work.edits.is_empty() && work.tables.is_empty())
    }

    /// Whether the transaction changes the catalog.
    pub fn is_defining(&self) -> bool {
        !lock(&self.state).work.edits.is_empty()
    }

    /// Marks the transaction as failed. It can then only be rolled back, whole or to a savepoint.
    pub fn fail(&self) {
        let mut state = lock(&self.state);
        if state.phase == Phase::Open {
            state.phase = Phase::Failed;
        }
    }

    pub(crate) fn set_access(&self, access: Option<Access>) -> Result<()> {
        let mut state = lock(&self.state);
        state.check_open()?;
        if state.has_run && (state.access, access) == (Access::ReadOnly, Some(Access::ReadWrite)) {
            return Err(query_error("a transaction that has begun as READ ONLY stays so")
                .coded(ErrorCode::ActiveTransaction)
                .help("end it, and begin another"));
        }
        state.access = access.unwrap_or(state.access);
        Ok(())
    }

    pub(crate) fn save(&self, name: &str) -> Result<()> {
        let mut state = lock(&self.state);
        state.check_open()?;
        if state.savepoints.len() >= MAX_SAVEPOINTS {
            let message = format!("a transaction has at most {MAX_SAVEPOINTS} savepoints");
            return Err(Error::new(ErrorKind::Limit, message).help("RELEASE those that it is past"));
        }
        let saved = (name.to_owned(), state.work.clone());
        state.savepoints.push(saved);
        Ok(())
    }

    /// Undoes the writes since a savepoint. The reads since then still count, as the client has
    /// seen their results.
    pub(crate) fn roll_back_to(&self, name: &str) -> Result<()> {
        let mut state = lock(&self.state);
        let index = state.savepoint(name)?;
        state.savepoints.truncate(index + 1);
        state.work = state.savepoints[index].1.clone();
        state.overlay = None;
        state.phase = Phase::Open;
        Ok(())
    }

    pub(crate) fn release(&self, name: &str) -> Result<()> {
        let mut state = lock(&self.state);
        state.check_open()?;
        let index = state.savepoint(name)?;
        state.savepoints.truncate(index);
        Ok(())
    }

    /// Runs a statement that changes nothing.
    pub(crate) fn read<T>(&self, statement: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check_open()?;
        lock(&self.state).has_run = true;
        statement()
    }

    pub(crate) fn write<T>(&self, statement: impl FnOnce() -> Result<T>) -> Result<T> {
        let _turn = lock(&self.turn);
        let done = self.read(|| match self.access() {
            Access::ReadOnly => Err(read_only()),
            Access::ReadWrite => statement(),
        })?;
        lock(&self.reads).values_mut().flatten().for_each(|read| read.precedes_write = true);
        Ok(done)
    }

    /// Returns the committed definitions with the transaction's edits applied.
    pub(crate) fn overlay(
        &self,
        committed: Arc<Stored>,
        database: &Database,
    ) -> Result<Arc<Stored>> {
        let mut state = lock(&self.state);
        match &state.overlay {
            _ if state.work.edits.is_empty() => Ok(committed),
            Some((from, overlay)) if Arc::ptr_eq(from, &committed) => Ok(overlay.clone()),
            _ => {
                let mut entries = Entries::clone(&committed.entries);
                for (key, edit) in &state.work.edits {
                    entries.set(key.clone(), edit.after.clone());
                }
                let overlay = Arc::new(Stored::new(Arc::new(entries), &database.store)?);
                Ok(state.overlay.insert((committed, overlay)).1.clone())
            }
        }
    }

    fn store(&self) -> &thence_store::Database {
        &self.database.as_ref().expect("a statement that writes has found the database").store
    }

    /// Stages `after` as the catalog entry for a key where the statement has found `before`.
    pub(crate) fn set_entry(
        &self,
        key: String,
        before: Option<&Entry>,
        after: Option<Entry>,
        if_changed: IfChanged,
    ) -> Result<()> {
        if before == after.as_ref() {
            return Ok(());
        }
        let is_inline = after.as_ref().is_some_and(|entry| entry.secret.is_none());
        let after = after.map(|entry| self.store().conceal(entry)).transpose()?;
        let mut state = lock(&self.state);
        let secret = after.as_ref().and_then(|entry| entry.secret.clone());
        state.files.created.extend(secret.filter(|_| is_inline));
        let before =
            state.work.edits.remove(&key).map_or(before.cloned(), |earlier| earlier.before);
        // Later statements of a longer transaction may rest on the entry.
        let if_changed = if state.work.is_one_statement { if_changed } else { IfChanged::Conflict };
        if before != after {
            state.work.edits.insert(key, Edit { before, after, if_changed });
        }
        state.overlay = None;
        Ok(())
    }

    /// Creates a table, which is seen only once a catalog entry names it.
    pub(super) fn create_table(&self, definition: Definition) -> Result<Arc<Table>> {
        let table = self.store().prepare(definition)?;
        lock(&self.state).files.created.insert(table.folder.clone());
        Ok(table)
    }

    fn staged(&self, table: &Table) -> Option<Staged> {
        lock(&self.state).work.tables.get(&table.folder).cloned()
    }

    /// Takes over the files of a statement, which would otherwise be deleted when it ends.
    fn adopt(&self, drafts: Drafts<'_>) -> Result<()> {
        let mut state = lock(&self.state);
        state.check_open()?;
        let folder = drafts.table.folder.clone();
        state.files.drafts.entry(folder).or_default().extend(drafts.release());
        Ok(())
    }

    /// Adds to the staged writes to a table. `drafts` has the files of the new rows.
    pub(super) fn stage(
        &self,
        table: &Arc<Table>,
        drafts: Drafts<'_>,
        write: impl FnOnce(&mut Staged, &Drafts<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut staged = self.staged(table).unwrap_or_else(|| Staged::new(table.clone()));
        write(&mut staged, &drafts)?;
        self.adopt(drafts)?;
        if !staged.is_empty() {
            lock(&self.state).work.tables.insert(table.folder.clone(), staged);
        }
        Ok(())
    }

    /// Puts maintenance off until the commit, if the table has changes that it would miss before
    /// then. Returns whether it did.
    pub(super) fn defer(&self, table: &Table, command: MaintenanceCommand) -> bool {
        let State { work, files, .. } = &mut *lock(&self.state);
        let is_changed = work.tables.contains_key(&table.folder)
            || files.created.contains(&table.folder)
            || !work.edits.is_empty();
        if is_changed {
            work.deferred.push((table.folder.clone(), command));
        }
        is_changed
    }

    /// Returns a table as a statement of this transaction sees it.
    pub(crate) fn snapshot(
        &self,
        table: Arc<Table>,
        environment: &Environment,
    ) -> Result<Snapshot> {
        let committed = table.snapshot()?;
        let staged = self.staged(&table);
        let defined =
            staged.as_ref().map_or(committed.clone(), |staged| staged.defined(committed.clone()));
        let mut snapshot =
            environment.stored()?.snapshot(table.clone(), defined, &environment.binding())?;
        let is_private = lock(&self.state).files.created.contains(&table.folder)
            || staged.as_ref().is_some_and(Staged::hides_all);
        let recorder = (!is_private && self.access() == Access::ReadWrite).then(|| Recorder {
            reads: self.reads.clone(),
            snapshot: snapshot.with(committed.clone()),
            sequence: environment.catalog.sequence,
            foreign: environment.catalog.definitions.foreign.keys().cloned().collect(),
        });
        if let Some(staged) = staged {
            let maintenance = Maintenance::new(table.clone(), environment)?;
            let drafts = Drafts::new(&table);
            snapshot.manifest = staged.view(&committed, &maintenance, &drafts, &snapshot)?;
            self.adopt(drafts)?;
        }
        snapshot.recorder = recorder.map(|recorder| Arc::new(recorder) as _);
        Ok(snapshot)
    }

    /// Ends the transaction, and returns its changes, files and reads.
    fn end(&self) -> (Work, Files, Reads) {
        let mut state = lock(&self.state);
        state.phase = Phase::Ended;
        state.savepoints.clear();
        state.overlay = None;
        let reads = std::mem::take(&mut *lock(&self.reads));
        (std::mem::take(&mut state.work), std::mem::take(&mut state.files), reads)
    }

    fn delete(&self, Files { drafts, created }: Files) {
        for (folder, names) in drafts.into_iter().filter(|(_, names)| !names.is_empty()) {
            Drafts::new(&self.store().table(&folder)).adopt(names);
        }
        // Clean-up finds what this misses.
        created.iter().for_each(|name| _ = self.store().discard(name));
    }

    pub(crate) fn roll_back(&self) {
        self.delete(self.end().1);
    }

    /// Commits the transaction, which ends even if the commit fails. Returns any notices.
    pub(crate) fn commit(&self, environment: &Environment) -> Result<Vec<String>> {
        let _turn = lock(&self.turn);
        self.check_open()?;
        let (work, mut files, reads) = self.end();
        let committed = Commit::new(&work, reads, &mut files, environment).and_then(Commit::run);
        self.delete(files);
        committed
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.roll_back();
    }
}
