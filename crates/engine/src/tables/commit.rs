//! Committing a transaction, if what it read still holds.
//!
//! A change to one table that read no other is one entry in that table's journal. Anything more is
//! a [joint commit](thence_store::JointCommit): the tables that are written take intents, the
//! tables that were only read are checked, and the catalog decides.
//!
//! A commit conflicts with any other that has changed the rows that it read. There is one
//! exception, without which nothing could be computed from a table that a stream is filling. Rows
//! that have only been added, to a table that the transaction does not write, by a writer that read
//! nothing, count as having come after it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use thence_error::{Error, ErrorKind, Result};
use thence_plan::snapshot::Snapshot;
use thence_storage::random_id;
use thence_store::{
    Assignment, Catalog, Change, Decision, Drafts, Entry, JointCommit, Manifest, Object, Segment,
    Table, is_full, may_have_committed,
};

use super::Maintenance;
use super::insert::earlier_rows;
use super::reads::Reads;
use super::staged::Staged;
use super::transaction::{Edit, Files, IfChanged, Work};
use crate::environment::Environment;

/// How often a commit is tried. Maintenance may replace a segment that an overwrite is cutting rows
/// from, and then only the cut is made again.
const MAX_TRIES: u64 = 10;
/// The grace period, in milliseconds, of a table that is too damaged to give its own.
const USUAL_GRACE: i64 = 3_600_000;

/// The commit of one transaction, across all its tries.
pub(super) struct Commit<'c> {
    work: &'c Work,
    environment: &'c Environment,
    store: &'c thence_store::Database,
    /// The reads that a write may depend on.
    reads: RefCell<Reads>,
    /// The least catalog sequence among the reads that were not checked, because this commit can be
    /// ordered before the writes that have come since.
    precedes: Cell<Option<u64>>,
    /// Whether the transaction is one statement that creates a new table, and so can precede any
    /// other commit.
    only_creates: bool,
    files: &'c mut Files,
    /// The tables that others can see and that the transaction changes, in order of their folders.
    /// A table that it drops has no writes.
    targets: Vec<Staged>,
}

/// The change to one table, as of one try.
struct Planned<'p> {
    staged: &'p Staged,
    /// The snapshot from which rows were taken out.
    cut_from: Option<Snapshot>,
    change: (Change, Option<RecordBatch>),
}

fn conflict(what: String) -> Error {
    Error::new(ErrorKind::Conflict, format!("conflict: {what}, so nothing was changed"))
        .help("run it again")
}

fn crowded() -> Error {
    conflict("other writers keep changing the same tables".to_owned())
}

/// The folders of the tables among some entries.
fn folders<'e>(entries: impl Iterator<Item = &'e Option<Entry>>) -> BTreeSet<&'e str> {
    let tables = entries.flatten().filter(|entry| entry.object == Object::Table);
    tables.map(|table| table.folder.as_str()).collect()
}

impl Work {
    fn dropped(&self) -> BTreeSet<&str> {
        folders(self.edits.values().map(|edit| &edit.before))
    }

    fn created(&self) -> BTreeSet<&str> {
        folders(self.edits.values().map(|edit| &edit.after))
    }
}

impl<'c> Commit<'c> {
    pub fn new(
        work: &'c Work,
        mut reads: Reads,
        files: &'c mut Files,
        environment: &'c Environment,
    ) -> Result<Self> {
        let store = &environment.catalog.database()?.store;
        reads.values_mut().for_each(|reads| reads.retain(|read| read.precedes_write));
        reads.retain(|_, reads| !reads.is_empty());

        let dropped = work.dropped();
        let is_target = |staged: &&Staged| {
            let folder = &staged.table.folder;
            !files.created.contains(folder) && !dropped.contains(folder.as_str())
        };
        let mut targets: Vec<Staged> = work.tables.values().filter(is_target).cloned().collect();
        let only_creates = work.is_one_statement && targets.is_empty() && dropped.is_empty();
        // An intent keeps other writers out of a table from the check of the reads until it is
        // gone.
        for table in dropped.iter().filter(|_| !reads.is_empty()).map(|folder| store.table(folder))
        {
            if reads.contains_key(&table.folder) || table.snapshot().is_ok() {
                targets.push(Staged::new(table));
            }
        }
        targets.sort_by(|one, other| one.table.folder.cmp(&other.table.folder));
        Ok(Self {
            work,
            environment,
            store,
            reads: reads.into(),
            precedes: Cell::default(),
            only_creates,
            files,
            targets,
        })
    }

    fn maintenance(&self, table: &Arc<Table>) -> Result<Maintenance> {
        Maintenance::new(table.clone(), self.environment)
    }

    fn is_target(&self, folder: &str) -> bool {
        self.targets.iter().any(|staged| staged.table.folder == folder)
    }

    /// Returns the tables that the transaction has read and does not change.
    fn sources(&self) -> Vec<Arc<Table>> {
        let reads = self.reads.borrow();
        let folders = reads.keys().filter(|folder| !self.is_target(folder));
        folders.map(|folder| self.store.table(folder)).collect()
    }

    /// Fails if a table's latest manifest has changed what was read of it.
    fn check_reads(&self, table: &Arc<Table>, latest: &Manifest) -> Result<()> {
        let mut reads = self.reads.borrow_mut();
        let Some(reads) = reads.get_mut(&table.folder) else { return Ok(()) };
        let maintenance = self.maintenance(table)?;
        let catalog = (!self.is_target(&table.folder)).then(|| self.store.catalog()).transpose()?;
        for read in reads {
            let is_first =
                catalog.as_ref().is_some_and(|catalog| self.is_first_since(read.sequence, catalog));
            if is_first && (self.only_creates || read.can_precede(latest)) {
                self.precedes.set(self.precedes.get().into_iter().chain([read.sequence]).min());
            } else {
                read.check(latest, &maintenance)?;
            }
        }
        Ok(())
    }

    /// Whether this commit can be ordered before every commit after `sequence`. It would have to
    /// follow one that may have put what it read in a table that this commit writes, or in an
    /// earlier table of a name that this commit creates.
    fn is_first_since(&self, sequence: u64, catalog: &Catalog) -> bool {
        let mut folders = self.targets.iter().map(|staged| &staged.table.folder);
        let takes_free_name = self.work.edits.values().any(|edit| edit.before.is_none());
        !(folders.any(|folder| catalog.is_written_since(folder, sequence))
            || (takes_free_name && catalog.dropped_at > sequence))
    }

    fn check_definition(staged: &Staged, latest: &Manifest) -> Result<()> {
        match &staged.redefinition {
            Some(redefinition) if redefinition.before != latest.definition => {
                Err(Table::conflict(latest, "has changed its definition"))
            }
            _ => Ok(()),
        }
    }

    /// Returns the catalog entries to commit, or `None` if there is nothing to do after all.
    fn entries(&self, catalog: &Catalog) -> Result<Option<Vec<Assignment>>> {
        let targets = self.targets.iter().map(|staged| staged.table.clone());
        let mut tables = targets.chain(self.sources());
        if let Some(gone) = tables.find(|table| !catalog.entries.has_table(&table.folder)) {
            return Err(gone.dropped());
        }
        if self.precedes.get().is_some_and(|sequence| !self.is_first_since(sequence, catalog)) {
            return Err(crowded());
        }
        let mut entries = Vec::new();
        for (key, Edit { before, after, if_changed }) in &self.work.edits {
            let now = catalog.entries.0.get(key);
            let is_alike =
                now.zip(after.as_ref()).is_none_or(|(now, after)| now.object == after.object);
            match if_changed {
                _ if now == before.as_ref() => {}
                IfChanged::Replace if is_alike && self.reads.borrow().is_empty() => {}
                IfChanged::Keep if now.is_some() => return Ok(None),
                _ => {
                    let name = after.as_ref().or(before.as_ref()).map_or(key, |entry| &entry.name);
                    return Err(conflict(format!(
                        "another writer has created, replaced or dropped {name}"
                    )));
                }
            }
            entries.push((key.clone(), after.clone()));
        }
        Ok(Some(entries))
    }

    /// Finds the conflicts that no further try could cure, before any work is done for one.
    fn check(&self) -> Result<()> {
        self.precedes.take();
        self.entries(&*self.store.catalog()?)?;
        let targets = self.targets.iter().map(|staged| staged.table.clone());
        for table in targets.chain(self.sources()) {
            table.settle()?;
            self.check_reads(&table, &*table.snapshot()?)?;
        }
        self.targets
            .iter()
            .try_for_each(|staged| Self::check_definition(staged, &*staged.table.snapshot()?))
    }

    fn plan<'p>(&self, staged: &'p Staged, drafts: &Drafts<'_>) -> Result<Planned<'p>> {
        let table = &staged.table;
        let latest = || {
            let manifest = staged.defined(table.snapshot()?);
            self.environment.stored()?.snapshot(
                table.clone(),
                manifest,
                &self.environment.binding(),
            )
        };
        let cut_from = staged.cleared.is_some().then(latest).transpose()?;
        let (mut change, rows) =
            staged.change(&self.maintenance(table)?, drafts, cut_from.as_ref())?;
        // Rows that come with other changes cannot be moved after a reader on their own.
        change.is_dependent = !self.reads.borrow().is_empty() || self.targets.len() > 1;
        Ok(Planned { staged, cut_from, change: (change, rows) })
    }

    /// Whether a planned change is to be committed after this manifest.
    fn holds(&self, planned: &Planned<'_>, latest: &Manifest, change: &Change) -> Result<bool> {
        let Planned { staged, cut_from, .. } = planned;
        Self::check_definition(staged, latest)?;
        self.check_reads(&staged.table, latest)?;
        if let Some((cleared, snapshot)) = staged.cleared.as_ref().zip(cut_from.as_ref()) {
            cleared.claim(snapshot.layout()).check(latest, change)?;
        }
        let earlier = staged.request.as_ref().map(|(request, _)| earlier_rows(request, latest));
        Ok(earlier.transpose()?.flatten().is_none())
    }

    /// Makes a joint commit. The outer error comes before the catalog is asked, so nothing has been
    /// committed. The inner result says whether the catalog did commit.
    fn commit_jointly(&self, changes: &[Planned<'_>]) -> Result<Result<bool>> {
        let mut joint = JointCommit::begin(self.store)?;
        for planned in changes {
            let holds = |latest: &Manifest, change: &Change| self.holds(planned, latest, change);
            let (change, rows) = planned.change.clone();
            if !joint.intend(&planned.staged.table, change, rows, holds)? {
                return Ok(Ok(false));
            }
        }
        for table in self.sources() {
            self.check_reads(&table, &*joint.look_at(&table)?.ok_or_else(crowded)?)?;
        }
        let grace = |folder: &str| {
            let snapshot = self
                .maintenance(&self.store.table(folder))
                .and_then(|maintenance| maintenance.snapshot());
            snapshot.map_or(USUAL_GRACE, |snapshot| snapshot.layout().settings.grace)
        };
        Ok(joint.decide(|catalog| self.entries(catalog), grace).and_then(
            |decision| match decision {
                Decision::Committed => Ok(true),
                Decision::Withdrawn => Ok(false),
                Decision::Overtaken => Err(crowded()),
            },
        ))
    }

    /// Tries once to commit, and returns whether it did.
    fn attempt(&mut self) -> Result<bool> {
        let targets = self.targets.clone();
        let drafts: Vec<_> = targets.iter().map(|staged| Drafts::new(&staged.table)).collect();
        let changes = targets.iter().zip(&drafts).map(|(staged, drafts)| self.plan(staged, drafts));
        let changes = changes.collect::<Result<Vec<_>>>()?;
        let committed = match &changes[..] {
            [] if self.work.edits.is_empty() => Ok(false),
            [only] if self.work.edits.is_empty() && self.sources().is_empty() => {
                let table = &only.staged.table;
                let holds = |latest: &Manifest, change: &Change| self.holds(only, latest, change);
                table.commit(&Drafts::new(table), only.change.clone(), holds)
            }
            changes => self.commit_jointly(changes)?,
        };
        if committed.as_ref().map_or_else(may_have_committed, |is_committed| *is_committed) {
            for (planned, drafts) in changes.iter().zip(drafts) {
                let folder = drafts.table.folder.clone();
                self.files.drafts.entry(folder.clone()).or_default().extend(drafts.release());
                self.keep(&folder, &planned.change.0);
            }
        }
        committed
    }

    /// Exempts the files that a change names from deletion when the transaction ends.
    fn keep(&mut self, folder: &str, change: &Change) {
        let named: BTreeSet<&str> = change.segments().flat_map(Segment::names).collect();
        if let Some(names) = self.files.drafts.get_mut(folder) {
            names.retain(|name| !named.contains(name.as_str()));
        }
    }

    fn commit(&mut self) -> Result<bool> {
        for tries in 1.. {
            if tries > 1 || !self.reads.borrow().is_empty() {
                self.check()?;
            }
            match self.attempt() {
                Err(error) if error.kind == ErrorKind::Conflict && tries < MAX_TRIES => {
                    // A random pause keeps two writers that have collided from colliding again.
                    self.store
                        .store
                        .storage
                        .pause(Duration::from_millis(random_id() % (2 * tries * tries)));
                }
                committed => return committed,
            }
        }
        unreachable!("the last try returns")
    }

    /// On a full disk there is no room to record a drop until the table's files have gone.
    fn drop_to_make_room(&mut self, full: Error) -> Result<bool> {
        let dropped = self.work.dropped();
        let only_drops =
            self.targets.is_empty() && self.work.edits.values().all(|edit| edit.after.is_none());
        let mut has_room = false;
        for folder in dropped.iter().filter(|_| only_drops) {
            has_room |= self.store.make_room(folder)?;
        }
        if !has_room {
            return Err(full);
        }
        self.commit().map_err(|error| {
            error.help("the table's files are deleted, but its name is not: free some space, and drop it again")
        })
    }

    /// Commits the transaction, and then runs any maintenance that follows it. Returns any notices.
    pub fn run(mut self) -> Result<Vec<String>> {
        let work = self.work;
        let created = work.created();
        let filled: Vec<&Staged> =
            created.iter().filter_map(|folder| work.tables.get(*folder)).collect();
        for staged in &filled {
            let table = &staged.table;
            let (change, rows) =
                staged.change(&self.maintenance(table)?, &Drafts::new(table), None)?;
            self.keep(&table.folder, &change);
            table.fill(change, rows)?;
        }
        let committed = match self.commit() {
            Err(error) if is_full(&error) => self.drop_to_make_room(error),
            committed => committed,
        };
        if committed.as_ref().map_or_else(may_have_committed, |is_committed| *is_committed) {
            let entries = work.edits.values().filter_map(|edit| edit.after.as_ref());
            for name in entries.filter_map(|entry| entry.secret.as_deref()).chain(created) {
                self.files.created.remove(name);
            }
        }
        if !committed? {
            return Ok(Vec::new());
        }

        let mut notices = Vec::new();
        for staged in self.targets.iter().chain(filled).filter(|staged| staged.has_rows()) {
            notices.extend(self.maintenance(&staged.table)?.tidy());
        }
        for (folder, command) in &work.deferred {
            match self.maintenance(&self.store.table(folder))?.run_maintenance(*command) {
                Ok(more) => notices.extend(more),
                Err(error) => notices.push(format!(
                    "the transaction is committed, but its maintenance failed: {}",
                    error.message
                )),
            }
        }
        Ok(notices)
    }
}
