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
use std::{fs, io};

use tempfile::{Builder, SpooledTempFile};
use thence_error::{Error, Result};

use crate::permissions::Permissions;
use crate::s3::{ObjectWriter, S3Object};
use crate::temporary::{Temporary, defer_abandoning};
use crate::writeback::Writeback;
use crate::{Location, platform, spill_error};

static READER_HAS_GONE: AtomicBool = AtomicBool::new(false);

/// Whether the reader of a pipe has left before the end of some output, which is no error.
pub fn reader_has_gone() -> bool {
    READER_HAS_GONE.load(Ordering::Relaxed)
}

/// Where an output's bytes go until [`Destination::commit`] makes them visible.
pub struct Destination(pub(crate) Staged);

pub(crate) enum Staged {
    Upload(ObjectWriter),
    File(StagedFile),
    Held(HeldOutput),
}

/// A local file that has yet to be given its final name.
pub(crate) struct StagedFile {
    file: Writeback,
    /// The temporary name, unless the file has none.
    name: Option<Temporary>,
    path: PathBuf,
    /// The permissions of the file that was at `path` when the output was created.
    replaced: Option<Box<Permissions>>,
}

/// Output that is held back until the commit.
pub(crate) struct HeldOutput {
    bytes: SpooledTempFile,
    temp_dir: PathBuf,
    /// A device or a named pipe, or `None` for standard output.
    path: Option<PathBuf>,
}

impl Destination {
    /// Begins an output to `location`, or with `None` to standard output.
    pub fn create(location: Option<&Location>, temp_dir: &Path) -> Result<Self> {
        let held = |path| {
            let bytes = tempfile::spooled_tempfile_in(8 << 20, temp_dir);
            Staged::Held(HeldOutput { bytes, temp_dir: temp_dir.to_owned(), path })
        };
        let is_stream = |path: &Path| {
            fs::metadata(path)
                .is_ok_and(|found| !found.is_file() || path.starts_with("/dev/stdout"))
        };
        Ok(Self(match location {
            None => held(None),
            Some(Location::Local(path)) if is_stream(path) => held(Some(path.clone())),
            Some(Location::Local(path)) => {
                Staged::File(StagedFile::create(path).map_err(|cause| {
                    Error::io("create the output", cause.kind().into())
                        .in_file(&path.to_string_lossy())
                        .help("check that its folder exists, and that you may write there")
                })?)
            }
            Some(Location::S3(url)) => {
                Staged::Upload(ObjectWriter::new(S3Object::at(url).map_err(|cause| {
                    Error::io("create the output", cause).in_file(url.as_str())
                })?))
            }
        }))
    }

    pub fn commit(self) -> Result<()> {
        let failed = |cause| Error::io("finish the output", cause);
        match self.0 {
            Staged::Upload(mut writer) => {
                writer.finish().map_err(|cause| failed(cause).in_file(&writer.object.url()))
            }
            Staged::File(file) => {
                let path = file.path.clone();
                file.rename().map_err(|cause| failed(cause).in_file(&path.to_string_lossy()))?;
                sync_rename(&path)
            }
            Staged::Held(held) => held.release(),
        }
    }
}

impl StagedFile {
    fn create(given: &Path) -> io::Result<Self> {
        // Writing through a link replaces the file that it points to.
        let path = given.canonicalize().unwrap_or_else(|_| given.to_owned());
        let replaced = Permissions::of(&path).map(Box::new);
        // A file that replaces another gets the old file's permissions at the end, and is private
        // until then.
        let mode = if replaced.is_some() { 0o600 } else { 0o666 };
        let open = |name: &Path| platform::create_file(name, mode);
        let (file, name) = match unnamed::create(folder(&path), mode) {
            Some(file) => (file, None),
            None => name_beside(&path, open).map(|(file, name)| (file, Some(name)))?,
        };
        Ok(Self { file: Writeback::new(file), name, path, replaced })
    }

    fn rename(self) -> io::Result<()> {
        let Self { file, name, path, replaced } = self;
        let file = file.finish()?;
        file.sync_all()?;
        let name = match name {
            Some(name) => name,
            None => name_beside(&path, |name| unnamed::link(&file, name))?.1,
        };
        if let Some(permissions) = Permissions::of(&path).or(replaced.map(|boxed| *boxed)) {
            permissions.give_to(&file)?;
            file.sync_all()?;
        }
        let deferral = defer_abandoning();
        let renamed = fs::rename(name.location().name(), &path);
        drop(deferral);
        renamed
    }
}

impl HeldOutput {
    fn release(self) -> Result<()> {
        let Self { mut bytes, temp_dir, path } = self;
        bytes.rewind().map_err(|cause| spill_error(&temp_dir, cause))?;
        let copy = || {
            let mut to: Box<dyn Write> = match path {
                Some(path) => Box::new(File::options().append(true).open(path)?),
                None => Box::new(io::stdout().lock()),
            };
            io::copy(&mut io::BufReader::with_capacity(1 << 20, bytes), &mut to)?;
            to.flush()
        };
        match copy() {
            // The reader has had all that it wants, and the job has done all its work.
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => {
                READER_HAS_GONE.store(true, Ordering::Relaxed);
                Ok(())
            }
            result => result.map_err(|cause| Error::io("write the output", cause)),
        }
    }
}

/// Calls `make` to create a file under a new temporary name, in the folder of `path`.
fn name_beside<T>(
    path: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<(T, Temporary)> {
    Temporary::create(|| {
        let made =
            Builder::new().prefix(".thence-").suffix(".partial").make_in(folder(path), make)?;
        let (made, name) = made.keep()?;
        Ok((made, Location::Local(name)))
    })
}

/// Syncs the parent folder, so that the rename to `path` is durable.
pub(crate) fn sync_rename(path: &Path) -> Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match platform::sync_folder(folder(path)) {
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
        match &mut self.0 {
            Staged::Upload(writer) => writer.write(bytes),
            Staged::File(staged) => staged.file.write(bytes),
            Staged::Held(held) => (held.bytes.write(bytes))
                .map_err(|cause| io::Error::other(spill_error(&held.temp_dir, cause))),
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
    pub fn create(folder: &Path, mode: u32) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(open(folder, flags, Mode::from_raw_mode(mode)).ok()?);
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

    pub fn create(_folder: &Path, _mode: u32) -> Option<File> {
        None
    }

    pub fn link(_file: &File, _name: &Path) -> std::io::Result<()> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rename_that_fails_is_an_error_and_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out.csv");
        let mut output = Destination::create(Some(&Location::new(&path)), folder.path()).unwrap();
        output.write_all(b"rows").unwrap();
        fs::create_dir(&path).unwrap();
        let error = output.commit().unwrap_err();
        assert_eq!(error.io_cause().unwrap().kind(), io::ErrorKind::IsADirectory);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
