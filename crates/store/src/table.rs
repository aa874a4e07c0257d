//! One table: its snapshots, and the rules by which a change to it holds.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use foldhash::HashSet;
use thence_files::{Error, ErrorKind, Result};

use crate::checked::Checked;
use crate::journal::Journal;
use crate::storage::stamp_of;
use crate::{
    Change, Definition, Drafts, IndexFile, Layout, Manifest, Mark, Segment, Store, Tier, Timeline,
};

pub struct Table {
    pub store: Store,
    /// From the database's.
    pub folder: String,
    pub(crate) journal: Journal<Manifest>,
}

/// A change's word that it has taken out all that there is of some times, in this tier or a later one.
pub struct Claim<'l> {
    pub layout: &'l Layout,
    /// `None` is all times.
    pub periods: Option<Vec<Range<i128>>>,
    pub tier: Tier,
}

impl Claim<'_> {
    pub fn covers(&self, segment: &Segment) -> bool {
        let (Some(time), Some(periods)) = (self.layout.settings.time, &self.periods) else {
            return self.periods.is_none();
        };
        segment.tier >= self.tier
            && periods.iter().any(|own| {
                self.layout.verdict(segment, time.column, &Timeline::set(own)) != Some(false)
            })
    }

    pub fn check(&self, manifest: &Manifest, change: &Change) -> Result<()> {
        let (removed, drained) =
            (HashSet::from_iter(&change.removed), change.drained.map_or(0, |(_, end)| end));
        let is_taken = |own: &Segment| {
            if own.logged.is_some() {
                own.ordinals().end <= drained
            } else {
                removed.contains(&own.id)
            }
        };
        if manifest.all().any(|own| !is_taken(own) && self.covers(own)) {
            Err(Table::conflict(manifest, "has added rows of the same times"))
        } else {
            Ok(())
        }
    }
}

impl Table {
    pub(crate) fn new(store: Store, folder: String) -> Self {
        Self { journal: Journal::new(store.clone(), folder.clone()), store, folder }
    }

    pub(crate) fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }

    /// Where one of its files is, for a user.
    pub fn label(&self, name: &str) -> String {
        self.store.storage.label(&self.path(name))
    }

    pub fn snapshot(&self) -> Result<Arc<Manifest>> {
        let manifest = self.journal.state()?;
        if manifest.definition.columns.is_empty() {
            return Err(self.store.failed("read", &self.folder)(
                std::io::ErrorKind::NotFound.into(),
            ));
        }
        Ok(manifest)
    }

    pub fn conflict(manifest: &Manifest, what: &str) -> Error {
        let message = format!(
            "conflict: another writer of {} {what}, so nothing was changed",
            manifest.definition.name
        );
        Error::new(ErrorKind::Conflict, message).help("run it again")
    }

    /// Commits what `edit` makes of the latest definition.
    pub fn define(&self, mut edit: impl FnMut(&Manifest) -> Result<Definition>) -> Result<()> {
        let change = |own| (Change { definition: Some(Arc::new(own)), ..Change::default() }, None);
        self.journal
            .commit(|manifest| {
                Ok(Some(edit(manifest)?).filter(|own| *own != *manifest.definition).map(change))
            })
            .map(drop)
    }

    /// Commits a change, if all that it removes is still there and `holds` says so. Returns whether it did.
    pub fn commit(
        &self,
        drafts: &Drafts<'_>,
        (mut change, rows): (Change, Option<RecordBatch>),
        holds: impl Fn(&Manifest, &Change) -> Result<bool>,
    ) -> Result<bool> {
        change.at = self.store.now();
        let segments = change.added.iter().chain(&change.appended);
        let names: HashSet<&str> = segments
            .flat_map(Segment::names)
            .chain(change.job.iter().map(|own| &*own.1.state.name))
            .collect();
        let committed = self.journal.commit(|manifest| {
            let removed = HashSet::from_iter(&change.removed);
            let found: Vec<_> =
                manifest.segments.iter().filter(|own| removed.contains(&own.id)).collect();
            let old: HashSet<&str> = found.iter().flat_map(|own| own.names()).collect();
            if manifest.definition.columns.is_empty() {
                return Err(Error::new(
                    ErrorKind::Conflict,
                    "conflict: the table has been dropped",
                ));
            } else if found.len() < removed.len()
                || change
                    .drained
                    .is_some_and(|(start, _)| manifest.logged().map(|own| own.0) != Some(start))
            {
                return Err(Self::conflict(manifest, "has replaced the same segments"));
            } else if names.difference(&old).any(|own| stamp_of(own) < Some(manifest.horizon)) {
                return Err(Self::conflict(
                    manifest,
                    "has cleaned up this one's files, as it took over a day",
                ));
            }
            Ok(holds(manifest, &change)?.then(|| (change.clone(), rows.clone())))
        });
        if committed.as_ref().map_or_else(
            |error| matches!(error.kind, ErrorKind::Io | ErrorKind::Malformed),
            |own| *own,
        ) {
            drafts.keep(|name| names.contains(name));
        }
        committed
    }

    /// Takes a damaged index from its segment, so that the next reload builds it again.
    pub fn forget(&self, index: &IndexFile) -> Result<()> {
        let is_it = |own: &IndexFile| own.file.name == index.file.name;
        let without = |segment: &Arc<Segment>| {
            let mut own = Segment::clone(segment);
            own.indexes.retain(|own| !is_it(own));
            (
                Change {
                    at: self.store.now(),
                    removed: vec![own.id],
                    added: vec![own],
                    ..Change::default()
                },
                None,
            )
        };
        self.journal
            .commit(|manifest| {
                Ok(manifest.segments.iter().find(|own| own.indexes.iter().any(is_it)).map(without))
            })
            .map(drop)
    }

    /// What a stream has committed with its rows.
    pub fn state_of(&self, mark: &Mark) -> Result<Bytes> {
        Checked::open(&self.store, &self.folder, &mark.state)?.0.whole()
    }

    /// Deletes a stream's state once it has committed the next. Nobody else reads it.
    pub fn discard(&self, mark: &Mark) {
        _ = self.store.remove(&self.path(&mark.state.name));
    }
}
