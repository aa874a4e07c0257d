//! A folder as output: numbered parts, which read back in order.
//!
//! They are written to a hidden folder. On a disk that takes the place of the output in one step.
//! S3 has no such step, so there the parts are copied into place, and `_SUCCESS` is written last.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::destination::Scratch;
use super::{Compression, OutputFormat, Target, WriteOptions};
use crate::object::{Object, is_remote};
use crate::{Error, ErrorKind, Result};

const SUCCESS: &str = "_SUCCESS";

pub struct Parts {
    path: PathBuf,
    staging: Scratch,
}

fn is_ours(name: &str) -> bool {
    name.starts_with("part-") || name.starts_with(".thence-") || name == SUCCESS
}

impl WriteOptions {
    /// The target, if its name ends in a slash or is a folder's.
    pub fn folder(&self) -> Option<&Path> {
        let Target::File(path) = &self.target else { return None };
        (path.to_string_lossy().ends_with('/') || path.is_dir()).then_some(path)
    }

    /// For one of the parts in a [staging](Parts::staging) folder.
    pub fn part(&self, staging: &Path, number: usize) -> Self {
        let format = format!("{:?}", self.format).to_lowercase();
        let packed = match self
            .compression
            .filter(|_| !matches!(self.format, OutputFormat::Parquet | OutputFormat::Arrow))
        {
            Some(Compression::Gzip) => ".gz",
            Some(Compression::Zstd) => ".zst",
            _ => "",
        };
        Self {
            target: Target::File(staging.join(format!("part-{number:05}.{format}{packed}"))),
            ..self.clone()
        }
    }
}

impl Parts {
    pub fn new(given: &Path) -> Result<Self> {
        let failed =
            |cause| Error::io("create the output", cause).in_file(&given.to_string_lossy());
        let (path, names) = if is_remote(given) {
            (given.to_owned(), Object::at(given).and_then(|own| own.children()).map_err(failed)?)
        } else {
            let path: PathBuf = given
                .canonicalize()
                .or_else(|_| std::path::absolute(given))
                .map_err(failed)?
                .components()
                .collect();
            let names = fs::read_dir(&path).and_then(|all| {
                all.map(|own| Ok(own?.file_name().to_string_lossy().into_owned())).collect()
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
        if let Some(other) = names.iter().find(|own| !is_ours(own)) {
            let error = Error::new(
                ErrorKind::Usage,
                format!("the output is a folder that has more than parts in it, such as {other}"),
            );
            return Err(error
                .in_file(&given.to_string_lossy())
                .help("name a file inside it, or a new folder"));
        }
        let home = if is_remote(&path) { &path } else { path.parent().unwrap_or(&path) };
        Ok(Self {
            staging: Scratch::at(home.join(format!(".thence-{:016x}.partial", crate::unique())))
                .map_err(failed)?,
            path,
        })
    }

    pub fn staging(&self) -> &Path {
        self.staging.root()
    }

    pub fn commit(self) -> Result<()> {
        let moved =
            if is_remote(&self.path) { self.copy() } else { swap(self.staging(), &self.path) };
        moved.map_err(|cause| {
            Error::io("finish the output", cause).in_file(&self.path.to_string_lossy())
        })
    }

    fn copy(&self) -> io::Result<()> {
        let (from, to) = (Object::at(self.staging())?, Object::at(&self.path)?);
        let names = from.children()?;
        to.join(SUCCESS).remove()?;
        names.iter().try_for_each(|own| from.join(own).copy_to(&to.join(own)))?;
        to.children()?
            .iter()
            .filter(|own| own.starts_with("part-") && !names.contains(own))
            .try_for_each(|own| to.join(own).remove())?;
        to.join(SUCCESS).put(Default::default())
    }
}

/// Any old parts end up in `staging`.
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
