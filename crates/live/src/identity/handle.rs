//! A file as it is seen under a name, and as it is held open.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Instant;

use thence_files::input::{Content, Growing, Located};
use thence_files::object::{Object, Version, is_remote};
use thence_files::{Error, ErrorKind, Result};

use super::{FileId, Fingerprint, HEAD_BYTES, Record, Stamp};

/// The last bytes that were read, which are looked at again before any more are trusted.
pub const TAIL_BYTES: usize = 1 << 10;
/// Up to this length, all that has been read of a file is checked each time that it changes.
const SMALL_BYTES: u64 = 256 << 10;
/// Checking all of a larger file takes at most one part in this many of the time.
const CHECK_SHARE: u32 = 50;
/// So many files of one source stay open: those that were written last.
const MAX_HANDLES: usize = 16;

/// A file has changed while it was being looked at, so the files must be listed again.
pub fn raced() -> Error {
    Error::new(ErrorKind::Restart, "the files keep changing while they are read")
}

#[derive(Clone)]
pub struct Sighting {
    /// Its name for messages, and the values that come of its folders.
    pub located: Located,
    /// The same however the query spells it.
    pub path: PathBuf,
    pub stamp: Stamp,
    object: Option<(Object, Version)>,
}

fn is_absence(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

impl Sighting {
    /// `None` if there is no file at `path`.
    pub fn of(located: Located, path: PathBuf) -> Result<Option<Self>> {
        let found = if is_remote(&path) {
            Object::at(&path).and_then(|object| {
                let version = object.version()?;
                Ok(Some((Stamp::of_object(&version), Some((object, version)))))
            })
        } else {
            fs::metadata(&path).map(|file| file.is_file().then(|| (Stamp::of_file(&file), None)))
        };
        match found {
            Ok(found) => Ok(found.map(|(stamp, object)| Self { located, path, stamp, object })),
            Err(cause) if is_absence(&cause) => Ok(None),
            Err(cause) => Err(Error::io("look at the file", cause).in_file(&located.label())),
        }
    }

    pub fn is_named_as_compressed(&self) -> bool {
        self.path.extension().is_some_and(|end| end == "gz" || end == "zst")
    }

    pub fn open(&self) -> Result<Handle> {
        let failed = |cause| match is_absence(&cause) {
            true => raced(),
            false => Error::io("open the file", cause).in_file(&self.located.label()),
        };
        let (content, file) = match self.object.clone() {
            Some((object, version)) => (Content::of_object(object, version), None),
            None => {
                let file = File::open(&self.path).map_err(failed)?;
                (Content::of_file(file.try_clone().map_err(failed)?), Some(file))
            }
        };
        let mut handle = Handle {
            content: content.map_err(|error| error.in_file(&self.located.label()))?,
            file,
            located: self.located.clone(),
            stamp: self.stamp,
            head: Vec::new(),
            tail: None,
            next_check: None,
            text: None,
        };
        if handle.refresh()?.node == self.stamp.node { Ok(handle) } else { Err(raced()) }
    }
}

pub struct Handle {
    pub content: Content,
    file: Option<File>,
    pub located: Located,
    /// As of the last [refresh](Self::refresh).
    pub stamp: Stamp,
    /// Its first bytes, by which a copy of it is known after it has been cut.
    pub head: Vec<u8>,
    /// An offset, and the bytes just before it.
    pub tail: Option<(u64, Vec<u8>)>,
    /// When all that has been read is next to be checked.
    next_check: Option<Instant>,
    /// How its lines are read.
    pub text: Option<Growing>,
}

impl Handle {
    pub fn refresh(&mut self) -> Result<Stamp> {
        if let Some(file) = &self.file {
            let failed =
                |cause| Error::io("look at the file", cause).in_file(&self.located.label());
            self.stamp = Stamp::of_file(&file.metadata().map_err(failed)?);
        }
        Ok(self.stamp)
    }

    /// Where the system says that the file is now. Only Linux does.
    pub fn current_path(&self) -> Option<PathBuf> {
        fs::read_link(format!("/proc/self/fd/{}", self.file.as_ref()?.as_raw_fd())).ok()
    }

    /// Whether bytes may be added to it that can be read without those before them.
    pub fn can_grow(&self) -> bool {
        self.file.is_some() && !self.content.is_compressed()
    }

    /// An object's tag stands in for its bytes, which would otherwise be fetched twice.
    pub fn fingerprint_of_all(&self) -> Result<Fingerprint> {
        let fingerprint = match self.file.is_none() && self.stamp.changed != 0 {
            true => Fingerprint::of(&self.stamp.changed.to_le_bytes()[..], u64::MAX),
            false => Fingerprint::of(self.content.stream(0)?, u64::MAX),
        };
        fingerprint.map_err(|cause| Content::error(cause).in_file(&self.located.label()))
    }

    /// The record as it stands for this file, if the file begins with what the record has read.
    pub fn verify(&mut self, record: &Record) -> Result<Option<Record>> {
        let mut stamp = self.refresh()?;
        if record.stamp.vouches_for(&stamp) {
            return Ok(Some(record.clone()));
        }
        let is_as_long = record.stamp.length == stamp.length;
        let fingerprint = match self.fingerprint(record, &mut stamp) {
            // Compressed data that is half written is not the file, for now.
            Err(error) if error.kind == ErrorKind::Malformed => None,
            found => found.map_err(|error| error.in_file(&self.located.label()))?,
        };
        Ok(fingerprint.map(|fingerprint| Record {
            stamp,
            fingerprint,
            is_drained: record.is_drained && is_as_long,
            ..record.clone()
        }))
    }

    /// If it looks at only the two ends, it leaves a `stamp` that does not vouch for the rest.
    fn fingerprint(&mut self, record: &Record, stamp: &mut Stamp) -> Result<Option<Fingerprint>> {
        let wanted = record.fingerprint;
        let content = &self.content;
        let read = |most| Fingerprint::of(content.stream(0)?, most).map_err(Content::error);
        if record.is_known_by_length() {
            return (record.stamp.length == stamp.length).then(|| read(u64::MAX)).transpose();
        }
        if wanted.length > HEAD_BYTES as u64 || wanted.sum.is_none() {
            if !wanted.fits_head(&content.read(0, HEAD_BYTES)?) {
                return Ok(None);
            }
            let is_resting = self.next_check.is_some_and(|due| Instant::now() < due);
            if let Some((end, tail)) = self.tail.as_ref().filter(|_| is_resting)
                && *end == wanted.length
            {
                stamp.changed = 0;
                let found = content.read(end - tail.len() as u64, tail.len())?;
                return Ok((found == *tail).then_some(wanted));
            }
        }
        let started = Instant::now();
        let found = read(wanted.length)?;
        if !wanted.admits(&found) {
            return Ok(None);
        }
        if self.can_grow() && wanted.length > SMALL_BYTES {
            let tail = content.read(wanted.length - TAIL_BYTES as u64, TAIL_BYTES)?;
            self.tail = Some((wanted.length, tail));
            self.next_check = Some(Instant::now() + CHECK_SHARE * started.elapsed());
        }
        Ok(Some(found))
    }
}

/// Rows that are written to an open file can be read after it is renamed or deleted.
#[derive(Default)]
pub struct Handles(pub BTreeMap<FileId, Handle>);

impl Handles {
    /// The open handle, if it is of the sighted file, and otherwise a new one.
    pub fn take(&mut self, id: FileId, sighting: &Sighting) -> Result<Handle> {
        let is_it = self.0.get(&id).is_some_and(|held| held.stamp.node == sighting.stamp.node);
        let Some(mut handle) = is_it.then(|| self.0.remove(&id)).flatten() else {
            return sighting.open();
        };
        if handle.located.path != sighting.located.path {
            // Its name and its folders' values are part of how it is read.
            handle.located = sighting.located.clone();
            handle.text = None;
        }
        Ok(handle)
    }

    pub fn keep(&mut self, id: FileId, handle: Handle) {
        if !handle.can_grow() {
            self.0.remove(&id);
            return;
        }
        self.0.insert(id, handle);
        if self.0.len() > MAX_HANDLES {
            let oldest =
                self.0.iter().min_by_key(|(_, held)| held.stamp.modified).map(|(id, _)| *id);
            self.0.retain(|id, _| Some(*id) != oldest);
        }
    }
}
