//! Pairing the files in a source's current listing with the records in its ledger.
//!
//! No file is paired with a record unless it begins with all that the record has read. Among those
//! that do, the surest sign goes first: the node, then the path, then the marks of a copy. So two
//! files with the same content stay two, and a copy counts only where the original has gone.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use foldhash::{HashMap, HashSet};
use thence_error::{ErrorKind, Result};
use thence_files::input::Located;
use thence_runtime::Resources;

use super::search::{Naming, files_near, generations};
use super::stamp::FileNode;
use super::{FileId, HEAD_BYTES, Handles, Ledger, Record, Root, Sighting, Whereabouts, now};

/// The most pairs of a record and a file that are tried when looking for a copy under any name.
const MAX_PAIRS: usize = 100_000;

/// The outcome of [`reconcile`]: the files to read, and the anomalies to report.
#[derive(Default)]
pub struct Reconciliation {
    /// The files that are still to be read, listed or not.
    pub known: BTreeMap<FileId, Sighting>,
    /// The files that match no record, in the order in which to read them.
    pub new: Vec<UnrecordedFile>,
    /// Files from which rows were taken, and whose paths now have other content.
    pub replaced: Vec<FileId>,
    /// Paths whose file was moved out and replaced by one that begins with all the same rows.
    pub repeated: Vec<PathBuf>,
    /// Files that have gone with rows unread.
    pub lost: Vec<FileId>,
    /// Additional links to files that are read under another name.
    pub links: Vec<PathBuf>,
}

pub struct UnrecordedFile {
    pub sighting: Sighting,
    /// The original path of a log generation that was created and rotated out between two listings.
    pub rotated_from: Option<PathBuf>,
}

struct FileMatcher<'m> {
    ledger: &'m mut Ledger,
    handles: &'m mut Handles,
    root: &'m Root,
    resources: &'m Resources,
    listing: &'m [Sighting],
    by_path: HashMap<&'m Path, usize>,
    /// The indices of the listed files that are not paired yet.
    free: BTreeSet<usize>,
    /// The records that are not paired yet.
    unmatched: BTreeSet<FileId>,
    /// Pairs that failed verification, so that no file is read twice for the same record.
    mismatches: HashSet<(FileId, usize)>,
    /// The records whose file has the same node, but no longer begins with what was read.
    rewritten: HashSet<FileId>,
    heads: HashMap<usize, Vec<u8>>,
    /// The records whose files were moved out in this round, as they were before the move.
    vacated: Vec<(FileId, Record)>,
    matched: Reconciliation,
}

/// How a source's root folder relates to the one in its ledger.
#[derive(Clone, Copy, PartialEq)]
enum RootChange {
    SameFolder,
    /// Another folder has taken its path.
    Replaced,
    /// It is another folder, at another path.
    Copied,
}

/// Brings the ledger up to date with a listing, except that it adds no new file.
pub fn reconcile(
    ledger: &mut Ledger,
    handles: &mut Handles,
    root: Root,
    listing: &[Sighting],
    resources: &Resources,
) -> Result<Reconciliation> {
    // In a copy of the folder every node is new, and the old ones are the original's files.
    let change = if root.node == ledger.root().node {
        RootChange::SameFolder
    } else if root.path == ledger.root().path {
        RootChange::Replaced
    } else {
        RootChange::Copied
    };
    ledger.rebase(&root);
    let mut matcher = FileMatcher {
        unmatched: ledger.records().keys().copied().collect(),
        ledger,
        handles,
        root: &root,
        resources,
        listing,
        by_path: listing.iter().map(|file| file.path.as_path()).zip(0..).collect(),
        free: (0..listing.len()).collect(),
        mismatches: HashSet::default(),
        rewritten: HashSet::default(),
        heads: HashMap::default(),
        vacated: Vec::new(),
        matched: Reconciliation::default(),
    };
    matcher.by_path(|record, file| record.stamp.node == file.stamp.node && record.is_present())?;
    matcher.by_node()?;
    if change != RootChange::SameFolder {
        matcher.by_path(|_, _| true)?;
        matcher.by_key(|path, _| path.file_name().map(ToOwned::to_owned))?;
        matcher.by_content(|_, _| true)?;
    }
    matcher.unlisted(change)?;
    matcher.by_path(|_, _| true)?;
    matcher.copies()?;
    let matched = matcher.finish()?;
    ledger.settle(root);
    Ok(matched)
}

impl FileMatcher<'_> {
    fn record(&self, id: FileId) -> &Record {
        &self.ledger.records()[&id]
    }

    fn unmatched(&self, test: impl Fn(&Record) -> bool) -> Vec<FileId> {
        self.unmatched.iter().copied().filter(|id| test(self.record(*id))).collect()
    }

    /// Returns the record updated for `file`, if the file begins with what the record has read.
    fn verify(&mut self, id: FileId, file: &Sighting) -> Result<Option<Record>> {
        if self.record(id).stamp.vouches_for(&file.stamp) {
            return Ok(Some(self.record(id).clone()));
        }
        let is_same_node = self.record(id).stamp.node == file.stamp.node;
        let mut handle = self.handles.take(id, file)?;
        let verified = handle.verify(self.record(id))?;
        if is_same_node || verified.is_some() {
            self.handles.keep(id, handle);
        }
        Ok(verified)
    }

    fn accept(&mut self, id: FileId, record: Record, file: Sighting) {
        self.ledger.set(id, record);
        self.unmatched.remove(&id);
        self.matched.known.insert(id, file);
    }

    /// Pairs a record with a listed file, if the file is unpaired and continues the record. Returns
    /// whether they were paired.
    fn pair(&mut self, id: FileId, index: usize) -> Result<bool> {
        if !self.free.contains(&index) || self.mismatches.contains(&(id, index)) {
            return Ok(false);
        }
        let file = &self.listing[index];
        let Some(mut record) = self.verify(id, file)? else {
            self.mismatches.insert((id, index));
            // With no birth time, it may be another file that has been given the same inode.
            if file.stamp.node == self.record(id).stamp.node && file.stamp.node.born != 0 {
                self.rewritten.insert(id);
            }
            return Ok(false);
        };
        if record.path != file.path {
            record.was_renamed |= self.by_path.contains_key(&*record.path);
            record.path = file.path.clone();
        }
        record.whereabouts = Whereabouts::Listed;
        self.free.remove(&index);
        self.accept(id, record, file.clone());
        Ok(true)
    }

    fn pair_any(&mut self, id: FileId, indexes: impl IntoIterator<Item = usize>) -> Result<()> {
        for index in indexes {
            if self.pair(id, index)? {
                break;
            }
        }
        Ok(())
    }

    fn by_path(&mut self, fits: impl Fn(&Record, &Sighting) -> bool) -> Result<()> {
        // Of several records with the same path, the latest is tried first.
        let ids = self.unmatched(|record| record.whereabouts != Whereabouts::Replaced);
        for id in ids.into_iter().rev() {
            let index = self.by_path.get(&*self.record(id).path).copied();
            let index = index.filter(|&index| fits(self.record(id), &self.listing[index]));
            self.pair_any(id, index)?;
        }
        Ok(())
    }

    fn by_node(&mut self) -> Result<()> {
        let mut by_node = HashMap::<FileNode, Vec<usize>>::default();
        for &index in self.free.iter().filter(|&&index| self.listing[index].stamp.node.is_known()) {
            by_node.entry(self.listing[index].stamp.node).or_default().push(index);
        }
        for id in self.unmatched(|record| by_node.contains_key(&record.stamp.node)) {
            // Whatever is written to a file after its truncation was seen is new, however it
            // begins.
            let record = self.record(id);
            let was_cut = |index: &usize| {
                record.whereabouts == Whereabouts::Replaced
                    && self.listing[*index].path == record.path
            };
            let indexes = by_node[&record.stamp.node].iter().copied();
            let indexes: Vec<_> = indexes.filter(|index| !was_cut(index)).collect();
            self.pair_any(id, indexes)?;
        }
        Ok(())
    }

    /// Pairs records and files with an equal `key`, which is something that copying a file
    /// preserves.
    fn by_key<K: Eq + std::hash::Hash>(
        &mut self,
        key: impl Fn(&Path, &super::Stamp) -> K,
    ) -> Result<()> {
        let mut by_key = HashMap::<K, Vec<usize>>::default();
        for &index in &self.free {
            let file = &self.listing[index];
            by_key.entry(key(&file.path, &file.stamp)).or_default().push(index);
        }
        for id in self.unmatched(|record| record.rows > 0 && !by_key.is_empty()) {
            let record = self.record(id);
            let indexes = by_key.get(&key(&record.path, &record.stamp)).into_iter().flatten();
            let is_elsewhere = |index: &usize| self.listing[*index].path != record.path;
            let indexes: Vec<_> = indexes.copied().filter(is_elsewhere).collect();
            self.pair_any(id, indexes)?;
        }
        Ok(())
    }

    fn head(&mut self, index: usize) -> Result<&[u8]> {
        if !self.heads.contains_key(&index) {
            let head = match self.listing[index].open()?.content.read(0, HEAD_BYTES) {
                Err(error) if error.kind == ErrorKind::Malformed => Vec::new(),
                head => head?,
            };
            self.heads.insert(index, head);
        }
        Ok(&self.heads[&index])
    }

    /// Pairs records and files by content alone, among the pairs that `fits` accepts.
    fn by_content(&mut self, fits: impl Fn((FileId, &Record), &Sighting) -> bool) -> Result<()> {
        let has_content = |record: &Record| {
            (record.rows > 0 && record.fingerprint.length > 0) || record.is_known_by_length()
        };
        let mut ids = self.unmatched(|record| has_content(record) && !self.free.is_empty());
        // Of two files that began alike, a copy of the longer would fit the shorter too.
        ids.sort_by_key(|id| (self.record(*id).is_present(), self.record(*id).fingerprint.length));
        let mut budget = MAX_PAIRS;
        for id in ids.into_iter().rev() {
            let record = self.record(id);
            let fingerprint = record.fingerprint;
            let is_candidate = |index: &usize| {
                let file = &self.listing[*index];
                file.path != record.path && fits((id, record), file)
            };
            let indexes: Vec<_> =
                self.free.iter().copied().filter(is_candidate).take(budget).collect();
            budget -= indexes.len();
            for index in indexes {
                if fingerprint.fits_head(self.head(index)?) && self.pair(id, index)? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Looks at an unlisted path. Its file is read as if it still had the record's path.
    fn sight(&self, id: FileId, path: &Path) -> Result<Option<Sighting>> {
        if self.by_path.contains_key(path) || self.resources.may_read(path, path).is_err() {
            return Ok(None);
        }
        let located = Located::under(&self.root.path, &self.record(id).path);
        Sighting::of(located, path.to_owned())
    }

    /// Pairs a record with a file outside the listing, if the file continues it. Returns whether
    /// they were paired.
    fn move_out(&mut self, id: FileId, file: Sighting) -> Result<bool> {
        let Some(mut record) = self.verify(id, &file)? else { return Ok(false) };
        if record.whereabouts == Whereabouts::Listed {
            self.vacated.push((id, self.record(id).clone()));
            record.departed = now();
        }
        record.whereabouts = Whereabouts::MovedOut(file.path.clone());
        self.accept(id, record, file);
        Ok(true)
    }

    /// Finds the files that still exist outside the listing.
    fn unlisted(&mut self, change: RootChange) -> Result<()> {
        let is_copy = change != RootChange::SameFolder;
        let may_search = change != RootChange::Copied;
        let mut missing = Vec::new();
        for id in self.unmatched(Record::is_present) {
            let Record { path, whereabouts, stamp, .. } = self.record(id).clone();
            let is_same_node = |file: &Sighting| is_copy || file.stamp.node == stamp.node;
            if let Whereabouts::MovedOut(path) = &whereabouts {
                if let Some(file) = self.sight(id, path)?.filter(is_same_node)
                    && self.move_out(id, file)?
                {
                    continue;
                }
            } else if let Some(file) = self.sight(id, &path)?.filter(is_same_node)
                && let Some(record) = self.verify(id, &file)?
            {
                // The query no longer names it. It is remembered, and not read.
                self.ledger.set(id, record);
                self.unmatched.remove(&id);
                self.handles.0.remove(&id);
                continue;
            }
            let is_in_place = self
                .by_path
                .get(&*path)
                .is_some_and(|&index| self.listing[index].stamp.node == stamp.node);
            if may_search && stamp.node.is_known() && !is_in_place {
                missing.push(id);
            }
        }
        let folders = missing.iter().filter_map(|id| self.record(*id).path.parent());
        let mut folders: Vec<_> = folders.collect::<BTreeSet<_>>().into_iter().collect();
        folders.extend(self.root.path.parent().filter(|_| !missing.is_empty()));
        let nearby = files_near(folders.into_iter().map(Path::to_owned));
        for id in missing {
            let node = self.record(id).stamp.node;
            let held = self.handles.0.get(&id).and_then(|handle| handle.current_path());
            for path in held.iter().chain(nearby.get(&node.inode)) {
                // An editor saves by renaming the file to `name~` and writing a new one.
                let is_backup = path.as_os_str().as_encoded_bytes().ends_with(b"~");
                let file = self.sight(id, path).unwrap_or(None).filter(|_| !is_backup);
                if let Some(file) = file.filter(|file| file.stamp.node == node)
                    && self.move_out(id, file)?
                {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Whether an unpaired record's file was rewritten, or its path now has other content.
    fn is_overwritten(&self, id: FileId) -> bool {
        let record = self.record(id);
        // An empty file is not listed.
        let is_emptied = || record.path.is_file();
        let is_path_taken = || {
            self.by_path
                .get(&*record.path)
                .map_or_else(is_emptied, |index| self.free.contains(index))
        };
        record.whereabouts == Whereabouts::Listed
            && (self.rewritten.contains(&id) || is_path_taken())
    }

    /// Pairs records with copies of their files, left by copy-and-truncate, compression or a move
    /// between disks.
    fn copies(&mut self) -> Result<()> {
        self.by_key(|_, stamp| (stamp.modified, stamp.length))?;
        let overwritten: BTreeSet<_> =
            self.unmatched.iter().copied().filter(|id| self.is_overwritten(*id)).collect();
        let listing = self.listing;
        if !overwritten.is_empty()
            || self.free.iter().any(|&index| listing[index].is_named_as_compressed())
        {
            self.by_content(|(id, record), file| {
                overwritten.contains(&id)
                    || (file.is_named_as_compressed()
                        && file.path.extension() != record.path.extension())
            })?;
        }
        let mut searches = MAX_PAIRS / self.listing.len().max(1_000);
        for id in self.unmatched(|record| record.whereabouts == Whereabouts::Listed) {
            // A folder that is emptied is not listed again for each of its files.
            if !overwritten.contains(&id) {
                let Some(left) = searches.checked_sub(1) else { continue };
                searches = left;
            }
            let record = self.record(id).clone();
            for file in self.younger_generations(id, &record, Naming::Any)? {
                if record.fingerprint.length > 0 && self.move_out(id, file)? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Returns the unknown files that are named as rotated generations of a record's file and were
    /// written since it was last seen, oldest first.
    fn younger_generations(
        &self,
        id: FileId,
        record: &Record,
        naming: Naming,
    ) -> Result<Vec<Sighting>> {
        let mut files = Vec::new();
        for path in generations(&record.path, naming) {
            files.extend(self.sight(id, &path)?);
        }
        let is_known = |file: &Sighting| {
            self.matched.known.values().any(|known| known.stamp.node == file.stamp.node)
        };
        files.retain(|file| file.stamp.modified >= record.stamp.modified && !is_known(file));
        files.sort_by_key(|file| (file.stamp.modified, std::cmp::Reverse(file.path.clone())));
        Ok(files)
    }

    /// Adds, as new files, the generations of a log that were created and rotated out between two
    /// listings.
    fn missed_generations(&mut self) -> Result<()> {
        for (id, before) in std::mem::take(&mut self.vacated) {
            let Some(&index) = self.by_path.get(&*before.path) else { continue };
            let successor = &self.listing[index];
            if before.rows > 0
                && self.free.contains(&index)
                && successor.stamp.node != before.stamp.node
                && successor.open()?.verify(&before)?.is_some()
            {
                self.matched.repeated.push(successor.located.location.name().to_owned());
            }
            let moved = self.matched.known[&id].stamp.modified;
            for sighting in self.younger_generations(id, &before, Naming::Appended)? {
                let is_between = sighting.stamp.modified > before.stamp.modified
                    && sighting.stamp.modified >= moved
                    && sighting.open()?.verify(&before)?.is_none_or(|_| before.rows == 0);
                if is_between {
                    let rotated_from = Some(before.path.clone());
                    self.matched.new.push(UnrecordedFile { sighting, rotated_from });
                }
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Reconciliation> {
        self.missed_generations()?;
        for id in self.unmatched(Record::is_present) {
            let record = self.record(id).clone();
            let is_replaced = self.is_overwritten(id);
            if is_replaced && record.rows > 0 {
                self.matched.replaced.push(id);
            } else if !is_replaced && !record.is_drained && !self.handles.0.contains_key(&id) {
                self.matched.lost.push(id);
            }
            let whereabouts = if is_replaced { Whereabouts::Replaced } else { Whereabouts::Gone };
            self.ledger.set(id, Record { whereabouts, departed: now(), ..record });
        }
        if self.free.is_empty() {
            return Ok(self.matched);
        }
        // A link in another partition gives other rows.
        let key = |file: &Sighting| (file.stamp.node, file.located.partitions.clone());
        let mut seen: HashSet<_> = self.matched.known.values().map(key).collect();
        for file in self.free.iter().map(|&index| &self.listing[index]) {
            if seen.insert(key(file)) || !file.stamp.node.is_known() {
                self.matched
                    .new
                    .push(UnrecordedFile { sighting: file.clone(), rotated_from: None });
            } else {
                self.matched.links.push(file.located.location.name().to_owned());
            }
        }
        Ok(self.matched)
    }
}
