//! The storage and the clock that a database runs on, and the storage for a local folder. Tests
//! pass in storage that fails and clocks that jump.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use thence_files::{Error, ErrorCode, ErrorKind, lock, unique};

use crate::memo::Budget;

/// A store of immutable files, whose names are paths with slashes.
pub trait Storage: Send + Sync {
    /// Returns a file's location, for a message.
    fn label(&self, name: &str) -> String;
    /// Reads a file, or a range of it. Fails with `UnexpectedEof` if the file ends inside the
    /// range.
    fn read(&self, name: &str, range: Option<Range<u64>>) -> io::Result<Bytes>;
    /// Creates a file, under a name that no other writer uses. The file may be seen half written.
    fn create(&self, name: &str) -> io::Result<Box<dyn Upload>>;
    /// Creates a file atomically and durably, unless it exists. Returns whether it did.
    fn create_if_absent(&self, name: &str, bytes: &[u8]) -> io::Result<bool>;
    /// Lists the names in a folder, without the folder's path. The folder need not exist.
    fn list(&self, folder: &str) -> io::Result<Vec<String>>;
    /// Removes a file, or a folder with all that is in it. It need not exist.
    fn remove(&self, name: &str) -> io::Result<()>;

    /// Whether a request that has failed may have been carried out, or may yet be.
    fn is_remote(&self) -> bool;

    /// As [`Self::create`], for a file that no other user of the machine may read.
    fn create_private(&self, name: &str) -> io::Result<Box<dyn Upload>> {
        self.create(name)
    }

    /// Marks a folder as being read, where the storage can.
    fn lease(&self, _folder: &str) -> io::Result<Lease> {
        Ok(Lease::default())
    }

    /// Whether a folder is being read.
    fn readers(&self, _folder: &str) -> Readers {
        Readers::Unknown
    }

    /// Waits for another process.
    fn pause(&self, length: Duration) {
        std::thread::sleep(length);
    }
}

/// A lock on a folder. It ends when this is dropped, or with its process.
#[derive(Default)]
pub struct Lease {
    _locked: Option<File>,
}

/// One lease on a folder, for all the statements of a process.
#[derive(Default)]
pub(crate) struct SharedLease(Mutex<Weak<Lease>>);

impl SharedLease {
    pub fn take(&self, store: &Store, folder: &str) -> Result<Arc<Lease>, Error> {
        let mut shared = lock(&self.0);
        if let Some(lease) = shared.upgrade() {
            return Ok(lease);
        }
        let lease = Arc::new(store.storage.lease(folder).map_err(store.failed("read", folder))?);
        *shared = Arc::downgrade(&lease);
        Ok(lease)
    }
}

/// Whether any process holds a lease on a folder.
pub enum Readers {
    /// Nobody is reading, and no reader can begin while this lease lasts.
    Absent(Lease),
    Present,
    /// The storage has no locks.
    Unknown,
}

/// A file that is being written.
pub trait Upload: Write + Send {
    /// Once this returns, the file outlasts a power cut.
    fn finish(&mut self) -> io::Result<()>;
}

/// Gives the current time, in milliseconds from 1970.
pub type Clock = Arc<dyn Fn() -> i64 + Send + Sync>;

pub fn system_clock() -> Clock {
    Arc::new(|| SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64))
}

/// A name that no other file has, and that says when it was made.
pub(crate) fn stamped(now: i64) -> String {
    format!("{:012x}-{:016x}", now.max(0), unique())
}

/// The inverse of [`stamped`], for a name that ends in one, or in one and an extension.
pub(crate) fn stamp_of(name: &str) -> Option<i64> {
    let mut parts = name.rsplit('/').next()?.split('.').next()?.rsplit('-');
    let stamp = parts.next().filter(|suffix| suffix.len() == 16).and(parts.next())?;
    i64::from_str_radix(stamp, 16).ok().filter(|_| stamp.len() == 12)
}

/// The storage, clock and cache budget that all of a database's parts share.
#[derive(Clone)]
pub struct Store {
    pub storage: Arc<dyn Storage>,
    pub clock: Clock,
    pub(crate) budget: Budget,
}

impl Store {
    /// Footers and indexes are kept in `cache_bytes` of memory.
    pub fn new(storage: Arc<dyn Storage>, clock: Clock, cache_bytes: usize) -> Self {
        Self { storage, clock, budget: Budget::new(cache_bytes as u64) }
    }

    pub fn now(&self) -> i64 {
        (self.clock)()
    }

    pub(crate) fn failed(&self, doing: &'static str, name: &str) -> impl Fn(io::Error) -> Error {
        move |cause| {
            let help = match cause.kind() {
                io::ErrorKind::UnexpectedEof => return self.damaged(name, "it is cut short"),
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    "free some space; all that was committed before is safe"
                }
                io::ErrorKind::NotFound => {
                    "if the table was dropped, or this ran for longer than its grace, run it again; otherwise put back a copy"
                }
                _ => "check the folder's permissions and its disk",
            };
            let error = Error::new(ErrorKind::Io, format!("cannot {doing} the database: {cause}"))
                .coded(ErrorCode::of_io(&cause));
            Error { cause: Some(Arc::new(cause.kind())), ..error }
                .in_file(&self.storage.label(name))
                .help(help)
        }
    }

    pub(crate) fn damaged(&self, name: &str, cause: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Malformed, format!("a file of the database is damaged: {cause}"))
            .coded(ErrorCode::DamagedDatabase)
            .in_file(&self.storage.label(name))
            .help("put back a copy of it")
    }

    pub(crate) fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        self.storage.list(folder).map_err(self.failed("read", folder))
    }

    pub(crate) fn remove(&self, name: &str) -> Result<(), Error> {
        self.storage.remove(name).map_err(self.failed("clean up", name))
    }
}

/// Whether the storage had no room for a write.
pub fn is_full(error: &Error) -> bool {
    let kind = error.cause.as_ref().and_then(|cause| cause.downcast_ref());
    matches!(kind, Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
}

/// A folder of the local file system.
pub struct Folder(PathBuf);

struct Writing(File, PathBuf);

fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}

/// Creates the folders above a path, durably.
fn make_parent(path: &Path) -> io::Result<()> {
    let Some(folder) = path.parent().filter(|parent| !parent.is_dir()) else { return Ok(()) };
    make_parent(folder)?;
    fs::create_dir_all(folder).and_then(|()| sync_parent(folder))
}

impl Folder {
    pub fn new(path: &Path) -> io::Result<Self> {
        std::path::absolute(path).map(Self)
    }
}

impl Storage for Folder {
    fn label(&self, name: &str) -> String {
        self.0.join(name).to_string_lossy().into_owned()
    }

    fn read(&self, name: &str, range: Option<Range<u64>>) -> io::Result<Bytes> {
        let Some(Range { start, end }) = range else {
            return fs::read(self.0.join(name)).map(Bytes::from);
        };
        let file = File::open(self.0.join(name))?;
        let length = (end - start) as usize;
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            let offset = start + bytes.len() as u64;
            if rustix::io::retry_on_intr(|| {
                rustix::io::pread(&file, rustix::buffer::spare_capacity(&mut bytes), offset)
            })? == 0
            {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        bytes.truncate(length);
        Ok(bytes.into())
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn Upload>> {
        let path = self.0.join(name);
        make_parent(&path)?;
        Ok(Box::new(Writing(File::create_new(&path)?, path)))
    }

    fn create_if_absent(&self, name: &str, bytes: &[u8]) -> io::Result<bool> {
        let path = self.0.join(name);
        let partial = path.with_file_name(stamped(system_clock()()) + ".partial");
        make_parent(&path)?;
        let mut file = File::create_new(&partial)?;
        let linked = file
            .write_all(bytes)
            .and_then(|()| file.sync_data())
            .and_then(|()| fs::hard_link(&partial, &path));
        _ = fs::remove_file(&partial);
        match linked {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            linked => linked.and_then(|()| sync_parent(&path)).map(|()| true),
        }
    }

    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        match fs::read_dir(self.0.join(folder)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            found => {
                found?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
            }
        }
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let path = self.0.join(name);
        match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn is_remote(&self) -> bool {
        false
    }

    fn create_private(&self, name: &str) -> io::Result<Box<dyn Upload>> {
        let path = self.0.join(name);
        make_parent(&path)?;
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        Ok(Box::new(Writing(file, path)))
    }

    fn lease(&self, folder: &str) -> io::Result<Lease> {
        let path = self.0.join(folder);
        let opened = File::open(&path)?;
        // Where there are no locks, the table's grace protects its readers.
        _ = opened.lock_shared();
        // The lock may have waited for the folder to be deleted.
        path.metadata().map(|_| Lease { _locked: Some(opened) })
    }

    fn readers(&self, folder: &str) -> Readers {
        match File::open(self.0.join(folder)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                Readers::Absent(Lease::default())
            }
            Err(_) => Readers::Unknown,
            Ok(opened) => match opened.try_lock() {
                Ok(()) => Readers::Absent(Lease { _locked: Some(opened) }),
                Err(fs::TryLockError::WouldBlock) => Readers::Present,
                Err(fs::TryLockError::Error(_)) => Readers::Unknown,
            },
        }
    }
}

impl Write for Writing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload for Writing {
    fn finish(&mut self) -> io::Result<()> {
        self.0.sync_data().and_then(|()| sync_parent(&self.1))
    }
}
