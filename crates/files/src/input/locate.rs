//! From what a user names, to files: a path, a folder or a glob, with any Hive partition values.

use std::fs;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use thence_error::{Error, ErrorCode, ErrorKind, Message, Result, Setting, message};
use thence_runtime::Resources;
use thence_storage::object::{Object, is_remote};

use super::{Format, table_format};
use crate::limits::NESTING;

/// One file of a table, with the Hive partition values in its path.
#[derive(Clone)]
pub struct Located {
    pub path: PathBuf,
    /// The partition values, from folders named `name=value`.
    pub partitions: Vec<(String, Option<String>)>,
}

impl Located {
    pub fn alone(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), partitions: Vec::new() }
    }

    pub fn label(&self) -> String {
        label(&self.path)
    }
}

pub(super) fn label(path: &Path) -> String {
    if path == Path::new("-") { "standard input".to_owned() } else { path.display().to_string() }
}

/// Whether only this process can read `path`, as with standard input or a pipe.
pub fn is_private(path: &Path) -> bool {
    path == Path::new("-")
        || ["/dev/stdin", "/dev/fd", "/proc"].iter().any(|prefix| path.starts_with(prefix))
        || (path.exists() && !path.is_file() && !path.is_dir())
}

/// Lists the finished, non-empty files that `name` has now, for a stream. There may be none.
pub fn listed(name: &Path, resources: &Resources) -> Result<Vec<Located>> {
    if is_remote(name) {
        return Err(Error::new(ErrorKind::Usage, "a stream cannot follow S3")
            .in_file(&label(name))
            .help(message!("declare it WITH (static = true), or leave out {}", Setting::Follow)));
    }
    match locate(name, &mut Vec::new()) {
        Ok(files) => files
            .into_iter()
            .filter(|file| file.path.exists() && !is_unfinished(file, name))
            .map(|file| resources.may_read(&file.path, name).map(|()| file))
            .collect(),
        // A file may go while its folder is being listed.
        Err(error) if error.kind == ErrorKind::Io => Ok(Vec::new()),
        Err(error) => Err(error.in_file(&label(name))),
    }
}

/// Whether a file at `path` would be one of a folder's or a glob's, if it were there.
pub fn covers(name: &Path, path: &Path) -> bool {
    let (Ok(name), Ok(path)) = (std::path::absolute(name), std::path::absolute(path)) else {
        return false;
    };
    let options = glob::MatchOptions { require_literal_separator: true, ..Default::default() };
    path.starts_with(&name)
        || glob::Pattern::new(&name.to_string_lossy())
            .is_ok_and(|pattern| pattern.matches_path_with(&path, options))
}

/// Whether a file has a temporary name, such as `.tmp` or `.part`, that its writer will change.
fn is_unfinished(file: &Located, name: &Path) -> bool {
    file.path != name
        && file.path.extension().is_some_and(|extension| {
            ["tmp", "part", "partial", "inprogress"].iter().any(|end| extension == *end)
        })
}

fn is_pattern(name: &Path) -> bool {
    !name.exists() && name.to_string_lossy().contains(['*', '?', '['])
}

/// Returns the folder under which all of a name's files are. A folder that exists means itself,
/// even with brackets in its name.
pub(super) fn root_of(name: &Path) -> &Path {
    let root = name.ancestors().find(|path| path.is_dir() || path.as_os_str().is_empty());
    root.unwrap_or(Path::new(""))
}

/// Expands a path, a folder or a glob into files, in the order of their paths.
pub(super) fn locate(name: &Path, notices: &mut Vec<Message>) -> Result<Vec<Located>> {
    let root = root_of(name);
    let mut paths = if is_remote(name) {
        return objects(name, notices);
    } else if name.is_dir() {
        folder(name, notices)?
    } else if is_pattern(name) {
        matches(root, name.strip_prefix(root).unwrap_or(name), notices)?
    } else {
        return Ok(vec![Located::alone(name)]);
    };
    paths.sort();
    paths.dedup();
    table_format::refuse_local(root, &paths)?;
    let count = paths.len();
    paths.retain(|path| fs::metadata(path).map_or(true, |metadata| metadata.len() > 0));
    if paths.len() < count {
        notices.push(
            format!("{}: passed over {} empty file(s)", name.display(), count - paths.len()).into(),
        );
    }
    under(root, paths)
}

fn under(root: &Path, paths: Vec<PathBuf>) -> Result<Vec<Located>> {
    if paths.is_empty() {
        return Err(Error::new(ErrorKind::Io, "found no files to read")
            .coded(ErrorCode::UndefinedFile)
            .help("name a file, a folder of data files, or a pattern such as 'data/*.csv'"));
    }
    Ok(paths
        .into_iter()
        .map(|path| Located { partitions: partitions(root, &path), path })
        .collect())
}

/// As [`locate`], in S3.
fn objects(name: &Path, notices: &mut Vec<Message>) -> Result<Vec<Located>> {
    let url = name.to_string_lossy();
    let failed = |cause| Error::io("list the folder", cause);
    if !url.ends_with('/')
        && Object::at(name)
            .and_then(|object| object.version())
            .is_ok_and(|version| version.bytes > 0)
    {
        return Ok(vec![Located::alone(name)]);
    }
    let mut root_length =
        url.find(['*', '?', '[']).and_then(|first| url[..first].rfind('/')).unwrap_or(url.len());
    let mut entries =
        Object::at(&url[..root_length]).and_then(|root| root.list()).map_err(failed)?;
    // As on a disk, a name that exists means itself, even with brackets in it.
    while let Some(next) = url[root_length..].split('/').nth(1).filter(|next| !next.is_empty()) {
        let beneath = |(name, bytes): &(String, u64)| {
            Some((name.strip_prefix(next)?.strip_prefix('/')?.to_owned(), *bytes))
        };
        let inside: Vec<_> = entries.iter().filter_map(beneath).collect();
        if inside.is_empty() {
            if url[root_length + 1..] == *next && entries.iter().any(|(name, _)| name == next) {
                return Ok(vec![Located::alone(name)]);
            }
            break;
        }
        root_length += 1 + next.len();
        entries = inside;
    }
    let (root, pattern) = url.split_at(root_length);
    let wrong = |cause: glob::PatternError| {
        Error::new(ErrorKind::Usage, format!("cannot read the pattern: {}", cause.msg))
    };
    let written = Path::new(pattern);
    let pattern = glob::Pattern::new(pattern.trim_matches('/')).map_err(wrong)?;
    let options = glob::MatchOptions { require_literal_separator: true, ..Default::default() };
    let fits = |name: &&str| {
        Path::new(name).ancestors().any(|path| pattern.matches_path_with(path, options))
            && !is_passed_over(Path::new(name), written)
    };
    let filled = entries.iter().filter(|(_, bytes, ..)| *bytes > 0).map(|(name, ..)| name.as_str());
    let root = Path::new(root);
    let mut paths = of_data(filled.filter(fits).map(|name| root.join(name)).collect(), notices);
    paths.sort();
    let listing: Vec<&str> = entries.iter().map(|(name, ..)| name.as_str()).collect();
    table_format::refuse_remote(root, &listing, &paths)?;
    under(root, paths)
}

/// Whether a name is that of a hidden file, a Spark marker such as `_SUCCESS`, or an Excel lock.
fn is_hidden(name: &str) -> bool {
    name.starts_with(['.', '~']) || (name.starts_with('_') && !name.contains('='))
}

/// Whether a path has a hidden part that the pattern does not ask for, as `_*.csv` would.
fn is_passed_over(path: &Path, pattern: &Path) -> bool {
    let is_asked_for = |name: &str| {
        let mut parts = pattern.iter().filter_map(|part| part.to_str());
        parts.any(|part| {
            part.starts_with(&name[..1])
                && glob::Pattern::new(part).is_ok_and(|part| part.matches(name))
        })
    };
    path.iter().filter_map(|name| name.to_str()).any(|name| is_hidden(name) && !is_asked_for(name))
}

fn matches(root: &Path, pattern: &Path, notices: &mut Vec<Message>) -> Result<Vec<PathBuf>> {
    let whole = Path::new(&glob::Pattern::escape(&root.to_string_lossy())).join(pattern);
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..Default::default() };
    let found = glob::glob_with(&whole.to_string_lossy(), options).map_err(|cause| {
        Error::new(
            ErrorKind::Usage,
            format!("there is no such file, and as a pattern: {}", cause.msg),
        )
        .coded(ErrorCode::UndefinedObject)
    })?;
    let mut paths = Vec::new();
    for path in found {
        let path = path.map_err(|cause| Error::io("list the folder", cause.into()))?;
        // The matches lack any `./` with which the root begins.
        let bare_root = root.strip_prefix(".").unwrap_or(root);
        let relative = path.strip_prefix(root).or_else(|_| path.strip_prefix(bare_root));
        if relative.is_ok_and(|relative| is_passed_over(relative, pattern)) {
            continue;
        } else if path.is_dir() {
            paths.extend(folder(&path, notices)?);
        } else {
            paths.push(path);
        }
    }
    Ok(paths)
}

fn folder(root: &Path, notices: &mut Vec<Message>) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    walk(root, 0, &mut paths).map(|()| of_data(paths, notices))
}

/// The files with a data format's extension, or all files if none has one.
fn of_data(paths: Vec<PathBuf>, notices: &mut Vec<Message>) -> Vec<PathBuf> {
    let (data, mut others): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| {
        Format::of_name(&path.file_name().unwrap_or_default().to_string_lossy()).is_some()
    });
    if data.is_empty() {
        return others;
    }
    others.sort();
    if let Some(first) = others.first() {
        let count = others.len();
        let first = first.display();
        notices
            .push(format!("passed over {count} file(s) not named as data, such as {first}").into());
    }
    data
}

fn walk(folder: &Path, depth: usize, paths: &mut Vec<PathBuf>) -> Result<()> {
    let label = folder.to_string_lossy();
    if depth > NESTING {
        let message = format!("folders are nested more than {NESTING} deep");
        let error = Error::new(ErrorKind::Limit, message).help("look for a link that makes a loop");
        return Err(error.in_file(&label));
    }
    let failed = |cause| Error::io("list the folder", cause).in_file(&label);
    for entry in fs::read_dir(folder).map_err(failed)? {
        let entry = entry.map_err(failed)?;
        let name = entry.file_name();
        let name = name.to_string_lossy();
        if is_hidden(&name) {
            continue;
        }
        match entry.path() {
            path if path.is_dir() => walk(&path, depth + 1, paths)?,
            path => paths.push(path),
        }
    }
    Ok(())
}

pub(super) fn partitions(root: &Path, path: &Path) -> Vec<(String, Option<String>)> {
    let folders = path.strip_prefix(root).ok().and_then(Path::parent).into_iter().flatten();
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = folders.filter_map(|folder| folder.to_str()?.split_once('='));
    let partition = |(name, value)| {
        let is_null = value == "__HIVE_DEFAULT_PARTITION__";
        (decode(name), (!is_null).then(|| decode(value)))
    };
    pairs.filter(|(name, _)| !name.is_empty()).map(partition).collect()
}
