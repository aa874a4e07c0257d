//! Whether a commit conflicts with those that have come since its transaction began.

use std::sync::Arc;

use thence_error::{Error, ErrorKind, Result};
use thence_store::{Assignment, CatalogState, Change, Manifest, Table};

use super::{Commit, TableChange};
use crate::tables::insert::earlier_rows;
use crate::transaction::{Edit, IfChanged, StagedWrites};

fn conflict(what: String) -> Error {
    Error::new(ErrorKind::Conflict, format!("conflict: {what}, so nothing was changed"))
        .help("run it again")
}

pub(super) fn crowded() -> Error {
    conflict("other writers keep changing the same tables".to_owned())
}

impl Commit<'_> {
    /// Fails if a table's latest manifest has changed what was read of it. A read is not checked if
    /// this commit can be ordered before the writes that have come since. Returns the least catalog
    /// sequence among such reads.
    pub(super) fn check_reads(&self, table: &Arc<Table>, latest: &Manifest) -> Result<Option<u64>> {
        let mut reads = self.reads.borrow_mut();
        let Some(reads) = reads.get_mut(&table.folder) else { return Ok(None) };
        let maintenance = self.maintenance(table)?;
        let catalog = (!self.is_target(&table.folder)).then(|| self.store.catalog()).transpose()?;
        let mut unchecked = Vec::new();
        for read in reads {
            let is_first =
                catalog.as_ref().is_some_and(|catalog| self.is_first_since(read.sequence, catalog));
            if is_first && (self.only_creates || read.can_precede(latest)) {
                unchecked.push(read.sequence);
            } else {
                read.check(latest, &maintenance)?;
            }
        }
        Ok(unchecked.into_iter().min())
    }

    /// Whether this commit can be ordered before every commit after `sequence`. It would have to
    /// follow one that may have put what it read in a table that this commit writes, or in an
    /// earlier table of a name that this commit creates.
    fn is_first_since(&self, sequence: u64, catalog: &CatalogState) -> bool {
        let mut folders = self.targets.iter().map(|staged| &staged.table.folder);
        let takes_free_name = self.work.edits.values().any(|edit| edit.before.is_none());
        !(folders.any(|folder| catalog.is_written_since(folder, sequence))
            || (takes_free_name && catalog.dropped_at > sequence))
    }

    fn check_definition(staged: &StagedWrites, latest: &Manifest) -> Result<()> {
        match &staged.redefinition {
            Some(redefinition) if redefinition.before != latest.definition => {
                Err(Table::conflict(latest, "has changed its definition"))
            }
            _ => Ok(()),
        }
    }

    /// Returns the catalog entries to commit, or `None` if there is nothing to do after all. The
    /// commit must be able to come before every other after the sequence `precedes`.
    pub(super) fn entries(
        &self,
        catalog: &CatalogState,
        precedes: Option<u64>,
    ) -> Result<Option<Vec<Assignment>>> {
        let targets = self.targets.iter().map(|staged| staged.table.clone());
        let mut tables = targets.chain(self.sources());
        if let Some(gone) = tables.find(|table| !catalog.entries.has_table(&table.folder)) {
            return Err(gone.dropped());
        }
        if precedes.is_some_and(|sequence| !self.is_first_since(sequence, catalog)) {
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
    pub(super) fn check(&self) -> Result<()> {
        self.entries(&*self.store.catalog()?, None)?;
        let checked = |table: &Arc<Table>| {
            table.settle()?;
            let latest = table.snapshot()?;
            self.check_reads(table, &latest).map(|_| latest)
        };
        for staged in &self.targets {
            Self::check_definition(staged, &*checked(&staged.table)?)?;
        }
        self.sources().iter().try_for_each(|table| checked(table).map(drop))
    }

    /// Whether a planned change is to be committed after this manifest.
    pub(super) fn holds(
        &self,
        planned: &TableChange<'_>,
        latest: &Manifest,
        change: &Change,
    ) -> Result<bool> {
        let TableChange { staged, cut_from, .. } = planned;
        Self::check_definition(staged, latest)?;
        self.check_reads(&staged.table, latest)?;
        if let Some((cleared, snapshot)) = staged.cleared.as_ref().zip(cut_from.as_ref()) {
            cleared.claim(snapshot.layout()).check(latest, change)?;
        }
        let earlier = staged.request.as_ref().map(|(request, _)| earlier_rows(request, latest));
        Ok(earlier.transpose()?.flatten().is_none())
    }
}
