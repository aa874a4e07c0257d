//! Where a file or a folder is: on a local disk, or in S3.

use std::borrow::Cow;
use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

const SCHEME: &str = "s3://";

/// A file, a folder or a pattern, which need not exist. It is serialized as its [name](Self::name).
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "PathBuf", into = "PathBuf")]
pub enum Location {
    Local(PathBuf),
    S3(S3Url),
}

/// An address that begins with `s3://`. The rest is checked when the address is used.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct S3Url(String);

impl S3Url {
    pub(crate) fn new(bucket: &str, key: &str) -> Self {
        Self(format!("{SCHEME}{bucket}/{key}"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn bucket_and_key(&self) -> (&str, &str) {
        let rest = &self.0[SCHEME.len()..];
        rest.split_once('/').unwrap_or((rest, ""))
    }

    /// Returns the first `length` bytes of the address, or just its scheme if that is longer.
    pub(crate) fn prefix(&self, length: usize) -> Self {
        Self(self.0[..length.max(SCHEME.len())].to_owned())
    }

    pub(crate) fn join(&self, name: &str) -> Self {
        Self(format!("{}/{name}", self.0.strip_suffix('/').unwrap_or(&self.0)))
    }
}

impl Location {
    /// Parses a name as a user writes it.
    pub fn new(name: impl Into<PathBuf>) -> Self {
        let name = name.into();
        if name.as_os_str().as_encoded_bytes().starts_with(SCHEME.as_bytes()) {
            Self::S3(S3Url(name.to_string_lossy().into_owned()))
        } else {
            Self::Local(name)
        }
    }

    /// Returns the location as a user writes it, to compare with other names or to take apart. Only
    /// [`Self::local`] gives a path to open.
    pub fn name(&self) -> &Path {
        match self {
            Self::Local(path) => path,
            Self::S3(url) => Path::new(url.as_str()),
        }
    }

    /// Returns the path, unless the location is in S3.
    pub fn local(&self) -> Option<&Path> {
        if let Self::Local(path) = self { Some(path) } else { None }
    }

    /// Returns the last part of the name, which is empty for a root.
    pub fn file_name(&self) -> Cow<'_, str> {
        self.name().file_name().unwrap_or_default().to_string_lossy()
    }

    /// Returns the location of `name` in this folder.
    pub fn join(&self, name: &str) -> Self {
        match self {
            Self::Local(path) => Self::Local(path.join(name)),
            Self::S3(url) => Self::S3(url.join(name)),
        }
    }

    /// Takes a relative local path to start from `folder`.
    pub fn starting_from(self, folder: &Path) -> Self {
        if let Self::Local(path) = &self { Self::Local(folder.join(path)) } else { self }
    }

    /// Whether the location is an existing local folder, or its name ends in a slash.
    pub fn is_folder(&self) -> bool {
        self.name().to_string_lossy().ends_with('/') || self.local().is_some_and(Path::is_dir)
    }

    /// Returns a name that is the same however the location is spelled. `None` for a local path that
    /// is neither a file nor a folder.
    pub fn canonical_name(&self) -> Option<PathBuf> {
        let Some(path) = self.local() else { return Some(self.name().to_owned()) };
        path.canonicalize().ok().filter(|path| path.is_file() || path.is_dir())
    }
}

impl From<PathBuf> for Location {
    fn from(name: PathBuf) -> Self {
        Self::new(name)
    }
}

impl From<&str> for Location {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

impl From<Location> for PathBuf {
    fn from(location: Location) -> Self {
        location.name().to_owned()
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().display().fmt(formatter)
    }
}
