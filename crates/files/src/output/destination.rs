//! Output that appears whole or not at all.
//!
//! A file is written beside its final name, synced, and renamed. On Linux it has no name until
//! then, so that not even `kill -9` leaves it behind. Output for a pipe is held back until the job
//! has succeeded, because a job may start again, and a reader cannot tell half a result from a
//! whole.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, io};

use tempfile::{Builder, SpooledTempFile, TempPath};
use thence_error::{Error, Result};
use thence_storage::object::{Object, ObjectWriter, is_remote};
use thence_storage::{object, spill_error};

use super::Target;
use super::access::Access;

/// The temporary files and folders that have a name. Holding the lock also keeps any of them from
/// being renamed.
static NAMED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

static READER_HAS_GONE: AtomicBool = AtomicBool::new(false);

/// Whether the reader of a pipe has left before the end of some output, which is no error.
pub fn reader_has_gone() -> bool {
    READER_HAS_GONE.load(Ordering::Relaxed)
}

fn named() -> MutexGuard<'static, Vec<PathBuf>> {
    NAMED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes all unfinished output, and lets none be finished. For a process about to exit.
pub fn abandon_outputs() {
    let paths = named();
    object::abort_uploads();
    paths.iter().for_each(|path| remove(path));
    std::mem::forget(paths);
}

fn remove(path: &Path) {
    _ = if is_remote(path) {
        Object::at(path).and_then(|object| object.remove_all())
    } else {
        fs::remove_file(path).or_else(|_| fs::remove_dir_all(path))
    };
}

/// A private temporary folder that is removed when dropped, or when outputs are abandoned.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new(temp_dir: &Path) -> Result<Self> {
        let mut paths = named();
        let mut builder = Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let folder = builder
            .prefix("thence-")
            .tempdir_in(temp_dir)
            .map_err(|cause| spill_error(temp_dir, cause))?;
        paths.push(folder.path().to_owned());
        Ok(Self(folder.keep()))
    }

    /// Creates a scratch folder at `path`, on a disk or in S3. Unless it `is_private`, it has the
    /// permissions of any new folder.
    pub(super) fn at(path: PathBuf, is_private: bool) -> io::Result<Self> {
        let mut paths = named();
        if !is_remote(&path) {
            let mut builder = fs::DirBuilder::new();
            #[cfg(unix)]
            std::os::unix::fs::DirBuilderExt::mode(
                &mut builder,
                if is_private { 0o700 } else { 0o777 },
            );
            builder.create(&path)?;
        }
        paths.push(path.clone());
        Ok(Self(path))
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let mut paths = named();
        remove(&self.0);
        paths.retain(|path| *path != self.0);
    }
}

/// Where an output's bytes go until [`Destination::commit`] makes them visible.
pub(super) enum Destination {
    Object(ObjectWriter),
    File {
        file: File,
        name: Option<Name>,
        path: PathBuf,
        /// The permissions of the file that was at `path` when the output was created.
        replaced: Option<Box<Access>>,
    },
    /// Output that is held back until the commit: for standard output, or for a device or named
    /// pipe at `path`.
    Held {
        held: SpooledTempFile,
        temp_dir: PathBuf,
        path: Option<PathBuf>,
    },
}

/// A temporary file's name, which is removed unless it is renamed.
pub(super) struct Name(TempPath);

impl Drop for Name {
    fn drop(&mut self) {
        let mut paths = named();
        _ = fs::remove_file(&self.0);
        paths.retain(|path| **path != *self.0);
    }
}

impl Destination {
    pub fn create(target: &Target, temp_dir: &Path) -> Result<Self> {
        let held = |path| {
            let held = tempfile::spooled_tempfile_in(8 << 20, temp_dir);
            Ok(Self::Held { held, temp_dir: temp_dir.to_owned(), path })
        };
        let Target::File(given) = target else { return held(None) };
        let label = given.to_string_lossy();
        if is_remote(given) {
            return Object::at(given)
                .map(|object| Self::Object(object.writer()))
                .map_err(|cause| Error::io("create the output", cause).in_file(&label));
        }
        let existing = fs::metadata(given).ok();
        match &existing {
            Some(metadata) if !metadata.is_file() || given.starts_with("/dev/stdout") => {
                return held(Some(given.clone()));
            }
            _ => {}
        }
        // Writing through a link replaces the file that it points to.
        let path = given.canonicalize().unwrap_or_else(|_| given.clone());
        let create = || {
            let mut options = File::options();
            // A file that replaces another gets the old file's permissions at the end, and is
            // private until then.
            #[cfg(unix)]
            if existing.is_some() {
                std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
            }
            options.write(true).create_new(true);
            let (file, name) = match unnamed::create(folder(&path), existing.is_some()) {
                Some(file) => (file, None),
                None => Name::make(&path, |path| options.open(path))
                    .map(|(file, name)| (file, Some(name)))?,
            };
            Ok((file, name))
        };
        let (file, name) = create().map_err(|cause: io::Error| {
            Error::io("create the output", cause.kind().into())
                .in_file(&label)
                .help("check that its folder exists, and that you may write there")
        })?;
        Ok(Self::File { file, name, replaced: Access::of(&path).map(Box::new), path })
    }

    pub fn commit(self) -> Result<()> {
        match self {
            Self::Object(mut writer) => writer.finish().map_err(|cause| {
                Error::io("finish the output", cause).in_file(&writer.object.url())
            }),
            Self::File { file, name, path, replaced } => {
                let rename = || {
                    file.sync_all()?;
                    let name = match name {
                        Some(name) => name,
                        None => Name::make(&path, |name| unnamed::link(&file, name))?.1,
                    };
                    if let Some(access) = Access::of(&path).or(replaced.map(|access| *access)) {
                        access.give_to(&file)?;
                        file.sync_all()?;
                    }
                    let _not_abandoned = named();
                    fs::rename(&name.0, &path).map(|()| name)
                };
                let failed =
                    |cause| Error::io("finish the output", cause).in_file(&path.to_string_lossy());
                rename().map_err(failed)?;
                sync_rename(&path)
            }
            Self::Held { mut held, temp_dir, path } => {
                held.rewind().map_err(|cause| spill_error(&temp_dir, cause))?;
                let release = || {
                    let mut to: Box<dyn Write> = match path {
                        Some(path) => Box::new(File::options().append(true).open(path)?),
                        None => Box::new(io::stdout().lock()),
                    };
                    io::copy(&mut io::BufReader::with_capacity(1 << 20, held), &mut to)?;
                    to.flush()
                };
                match release() {
                    // The reader has had all that it wants, and the job has done all its work.
                    Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => {
                        READER_HAS_GONE.store(true, Ordering::Relaxed);
                        Ok(())
                    }
                    result => result.map_err(|cause| Error::io("write the output", cause)),
                }
            }
        }
    }
}

impl Name {
    fn make<T>(beside: &Path, make: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(T, Self)> {
        let mut paths = named();
        let made =
            Builder::new().prefix(".thence-").suffix(".partial").make_in(folder(beside), make)?;
        let (made, mut path) = made.into_parts();
        path.disable_cleanup(true);
        paths.push(path.to_path_buf());
        Ok((made, Self(path)))
    }
}

/// Syncs the parent folder, so that the rename to `path` is durable.
pub(super) fn sync_rename(path: &Path) -> Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(folder(path)).and_then(|folder| folder.sync_all()) {
        // Some folders may be written but not opened, and some file systems cannot sync one.
        Err(cause) if !matches!(cause.kind(), PermissionDenied | InvalidInput | Unsupported) => {
            Err(Error::io("sync the output's folder", cause).in_file(&path.to_string_lossy()).help(
                "the output is in place, but may not outlast a loss of power; check the disk",
            ))
        }
        _ => Ok(()),
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl Write for Destination {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Object(writer) => writer.write(bytes),
            Self::File { file, .. } => file.write(bytes),
            Self::Held { held, temp_dir, .. } => {
                held.write(bytes).map_err(|cause| io::Error::other(spill_error(temp_dir, cause)))
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::fs::File;
    use std::os::fd::AsRawFd;
    use std::path::Path;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};

    /// Creates a file with no name in `folder`. `None` where the file system cannot do this, or the
    /// file could not be given a name later.
    pub fn create(folder: &Path, is_private: bool) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let mode = Mode::from_raw_mode(if is_private { 0o600 } else { 0o666 });
        let file = File::from(open(folder, flags, mode).ok()?);
        Path::new(&handle(&file)).exists().then_some(file)
    }

    pub fn link(file: &File, name: &Path) -> std::io::Result<()> {
        Ok(linkat(CWD, handle(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn handle(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use std::fs::File;
    use std::path::Path;

    pub fn create(_folder: &Path, _is_private: bool) -> Option<File> {
        None
    }

    pub fn link(_file: &File, _name: &Path) -> std::io::Result<()> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}
