//! Noticing that an input is no longer the file that a query began to read.
//!
//! A query reads a file in several passes: for its types, for its rows, and again if it starts
//! over. Each read is checked *after* it is done, so no byte of another version is ever used.

use std::fs::Metadata;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use thence_error::{Error, ErrorKind, Setting, message};

use crate::object::Version;

/// The metadata that tells one version of a file from another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stamp {
    Local {
        bytes: u64,
        modified: Option<SystemTime>,
        /// The inode, and when it last changed. A writer can put `modified` back, but not that.
        #[cfg(unix)]
        inode: (u64, i64, i64),
    },
    Remote(Version),
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;
        Self::Local {
            bytes: metadata.len(),
            modified: metadata.modified().ok(),
            #[cfg(unix)]
            inode: (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// The version of a file that a query has opened.
#[derive(Debug)]
pub struct Pinned {
    pub stamp: Stamp,
    /// Whether a read has found another version. Decoders report a failed read as damage, so the
    /// true cause is kept here.
    has_changed: AtomicBool,
}

impl Pinned {
    pub fn new(stamp: Stamp) -> Self {
        Self { stamp, has_changed: AtomicBool::new(false) }
    }

    /// Records that the file has changed, and returns the error of the read that found it so.
    pub fn fail(&self) -> io::Error {
        self.has_changed.store(true, Ordering::Relaxed);
        io::Error::other(changed().to_string())
    }

    pub fn check(&self, metadata: &Metadata) -> io::Result<()> {
        if Stamp::of(metadata) == self.stamp { Ok(()) } else { Err(self.fail()) }
    }

    /// Whether a local file is still this version. An object is checked only as it is read.
    pub fn is_at(&self, path: &Path) -> bool {
        matches!(self.stamp, Stamp::Remote(_))
            || path.metadata().is_ok_and(|metadata| Stamp::of(&metadata) == self.stamp)
    }

    /// Replaces an error from reading the file with "the file changed", if it has.
    pub fn explain(&self, error: Error) -> Error {
        if self.has_changed.load(Ordering::Relaxed) { changed() } else { error }
    }
}

pub fn changed() -> Error {
    Error::new(ErrorKind::Io, "the file changed while it was being read")
        .help(message!("run the query again once it is at rest, or on a copy; a stream with {} reads a file that grows", Setting::Follow))
}
