//! Writes a folder as output: numbered part files, which read back in order.
//!
//! The parts are written to a hidden staging folder. On a disk, that folder replaces the output in
//! one step. S3 has no such step, so there `_SUCCESS` is removed, the parts are put in place, and
//! `_SUCCESS` is written again.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::{fs, io};

use thence_error::{Error, ErrorKind, Result};
use thence_storage::object::{
    MAX_COPY_BYTES, Object, ObjectWriter, is_remote, is_uncertain, uncertain,
};
use thence_storage::{ObjectFile, SharedFile};

use super::access::{Access, open_to_owner};
use super::destination::{Destination, Scratch, sync_rename};
use super::{Compression, OutputFormat, Target, WriteOptions};

const SUCCESS: &str = "_SUCCESS";

/// An output folder that is being written, with the folder in which its parts are staged.
pub struct Parts {
    path: PathBuf,
    staging: Scratch,
}

fn is_part(name: &str) -> bool {
    name.starts_with("part-")
}

fn is_ours(name: &str) -> bool {
    is_part(name) || name.starts_with(".thence-") || name == SUCCESS
}

impl WriteOptions {
    /// Returns the target's path if it is a folder, or ends in a slash.
    pub fn folder(&self) -> Option<&Path> {
        let Target::File(path) = &self.target else { return None };
        (path.to_string_lossy().ends_with('/') || path.is_dir()).then_some(path)
    }

    /// Returns the options for writing part `number` in a [staging](Parts::staging) folder.
    pub fn part(&self, staging: &Path, number: usize) -> Self {
        let format = format!("{:?}", self.format).to_lowercase();
        let suffix = match self
            .compression
            .filter(|_| !matches!(self.format, OutputFormat::Parquet | OutputFormat::Arrow))
        {
            Some(Compression::Gzip) => ".gz",
            Some(Compression::Zstd) => ".zst",
            _ => "",
        };
        Self {
            target: Target::File(staging.join(format!("part-{number:05}.{format}{suffix}"))),
            ..self.clone()
        }
    }
}

impl Parts {
    pub fn new(given: &Path) -> Result<Self> {
        let failed =
            |cause| Error::io("create the output", cause).in_file(&given.to_string_lossy());
        let (path, names) = if is_remote(given) {
            (
                given.to_owned(),
                Object::at(given).and_then(|folder| folder.children()).map_err(failed)?,
            )
        } else {
            let path: PathBuf = given
                .canonicalize()
                .or_else(|_| std::path::absolute(given))
                .map_err(failed)?
                .components()
                .collect();
            let names = fs::read_dir(&path).and_then(|entries| {
                entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
            });
            (
                path,
                names
                    .or_else(|cause| {
                        if cause.kind() == io::ErrorKind::NotFound {
                            Ok(Vec::new())
                        } else {
                            Err(cause)
                        }
                    })
                    .map_err(failed)?,
            )
        };
        if let Some(other) = names.iter().find(|name| !is_ours(name)) {
            let error = Error::new(
                ErrorKind::Usage,
                format!("the output is a folder that has more than parts in it, such as {other}"),
            );
            return Err(error
                .in_file(&given.to_string_lossy())
                .help("name a file inside it, or a new folder"));
        }
        let home = if is_remote(&path) { &path } else { path.parent().unwrap_or(&path) };
        let staging = home.join(format!(".thence-{:016x}.partial", thence_storage::random_id()));
        let replaced = Access::of(&path).filter(|_| !is_remote(&path));
        let staging = Scratch::at(staging, replaced.is_some()).map_err(failed)?;
        if let Some(replaced) = replaced {
            // New parts get their permissions only at the end, so the folder hides them until then.
            let is_private = strictest_part(&path).is_some_and(|part| part.mode() & 0o044 != 0o044);
            let share = || {
                replaced.give_to(&File::open(staging.root())?)?;
                open_to_owner(staging.root(), is_private)
            };
            share().map_err(failed)?;
        }
        Ok(Self { staging, path })
    }

    pub fn staging(&self) -> &Path {
        self.staging.root()
    }

    /// Returns the folder to write to when there is only one part. An upload is unseen until it is
    /// finished, so it needs no staging.
    pub(super) fn home_of_one(&self) -> &Path {
        if is_remote(&self.path) { &self.path } else { self.staging() }
    }

    /// Makes the folder appear, with the one part that has been written to [`Self::home_of_one`].
    pub(super) fn commit_one(self, part: Destination) -> Result<()> {
        match part {
            Destination::Object(writer) => {
                let name = writer.object.url().rsplit('/').next().unwrap_or_default().to_owned();
                self.publish(vec![(name, Arrival::Uploaded(writer))])
            }
            part => part.commit().and_then(|()| self.commit()),
        }
    }

    /// Makes the folder appear, with the parts in [`Self::staging`].
    pub fn commit(self) -> Result<()> {
        if is_remote(&self.path) {
            return self.publish(self.staged().map_err(|cause| self.unfinished(cause))?);
        }
        let swapped = self.take_permissions().and_then(|()| swap(self.staging(), &self.path));
        // Parts that are left in the staging folder could not be removed if it were read-only.
        _ = open_to_owner(self.staging(), false);
        swapped.map_err(|cause| self.unfinished(cause))?;
        sync_rename(&self.path)
    }

    fn unfinished(&self, cause: io::Error) -> Error {
        Error::io("finish the output", cause).in_file(&self.path.to_string_lossy())
    }

    /// Gives each new part the permissions of the part that it replaces, or else those of the
    /// strictest old part.
    fn take_permissions(&self) -> io::Result<()> {
        let Some(folder) = Access::of(&self.path) else { return Ok(()) };
        let strictest = strictest_part(&self.path);
        for entry in fs::read_dir(self.staging())? {
            let entry = entry?;
            let namesake = Access::of(&self.path.join(entry.file_name()));
            if let Some(access) = namesake.as_ref().or(strictest.as_ref()) {
                let part = File::open(entry.path())?;
                access.give_to(&part)?;
                part.sync_all()?;
            }
        }
        let staging = File::open(self.staging())?;
        folder.give_to(&staging)?;
        _ = staging.sync_all();
        Ok(())
    }

    /// Lists the parts that executors have staged in S3. Any that are too large to copy are
    /// uploaded here, so the slow work is done before any part is moved.
    fn staged(&self) -> io::Result<Vec<(String, Arrival)>> {
        let from = Object::at(self.staging())?;
        let to = Object::at(&self.path)?;
        let arrival = |(name, bytes): (String, u64)| {
            let arrival = match from.join(&name) {
                part if bytes > MAX_COPY_BYTES => {
                    Arrival::Uploaded(upload(&part, &to.join(&name))?)
                }
                part => Arrival::Staged(part),
            };
            Ok((name, arrival))
        };
        from.list()?.into_iter().map(arrival).collect()
    }

    fn publish(&self, parts: Vec<(String, Arrival)>) -> Result<()> {
        let folder = Object::at(&self.path).map_err(|cause| self.unfinished(cause))?;
        let before = folder.children().map_err(|cause| self.unfinished(cause))?;
        let mark_whole = || folder.join(SUCCESS).writer().finish();
        let mut placed = Vec::new();
        let replace = || {
            folder.join(SUCCESS).remove()?;
            for (name, arrival) in parts {
                arrival.place(&folder.join(&name))?;
                placed.push(name);
            }
            let mut stale = before.iter().filter(|name| is_part(name) && !placed.contains(name));
            stale.try_for_each(|name| folder.join(name).remove())?;
            mark_whole()
        };
        let Err(cause) = replace() else { return Ok(()) };
        let is_as_it_was = placed.is_empty()
            && !is_uncertain(&cause)
            && (!before.iter().any(|name| name == SUCCESS) || mark_whole().is_ok());
        let error = self.unfinished(cause);
        Err(if is_as_it_was {
            error
        } else {
            error.help(format!(
                "the folder may have new parts, and is whole only if it has {SUCCESS}; run the job again"
            ))
        })
    }
}

/// How a part reaches its final name in S3.
enum Arrival {
    Staged(Object),
    /// An upload that only needs finishing.
    Uploaded(ObjectWriter),
}

impl Arrival {
    fn place(self, to: &Object) -> io::Result<()> {
        match self {
            Self::Uploaded(mut writer) => writer.finish(),
            // A store may have a lower limit than S3's. If the copy's answer was only lost, the
            // upload puts the same bytes there.
            Self::Staged(from) => from.copy_to(to).or_else(|cause| {
                upload(&from, to)
                    .and_then(|mut writer| writer.finish())
                    .map_err(|_| uncertain(cause))
            }),
        }
    }
}

/// Copies an object by way of this process, and returns the unfinished upload.
fn upload(from: &Object, to: &Object) -> io::Result<ObjectWriter> {
    let reader = SharedFile::remote(ObjectFile::new(from.clone(), from.version()?));
    let mut writer = to.writer();
    io::copy(&mut io::BufReader::with_capacity(16 << 20, reader), &mut writer)?;
    Ok(writer)
}

/// Returns the permissions of the part in a local folder that grants its group and others least.
fn strictest_part(folder: &Path) -> Option<Access> {
    let entries = fs::read_dir(folder).ok()?.flatten();
    let parts = entries.filter(|entry| is_part(&entry.file_name().to_string_lossy()));
    let rights =
        |part: &Access| ((part.mode() & 0o044).count_ones(), (part.mode() & 0o077).count_ones());
    parts.filter_map(|entry| Access::of(&entry.path())).min_by_key(rights)
}

/// Renames `staging` to `path`. Any old parts end up in `staging`, or are removed where the two
/// cannot be exchanged atomically.
fn swap(staging: &Path, path: &Path) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if rustix::fs::renameat_with(
        rustix::fs::CWD,
        staging,
        rustix::fs::CWD,
        path,
        rustix::fs::RenameFlags::EXCHANGE,
    )
    .is_ok()
    {
        return Ok(());
    }
    let old = staging.with_extension("old");
    _ = fs::rename(path, &old);
    fs::rename(staging, path)
        .inspect(|()| _ = fs::remove_dir_all(&old))
        .inspect_err(|_| _ = fs::rename(&old, path))
}
