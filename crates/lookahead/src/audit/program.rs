//! Audits an external program, by running it on copies of its sources.

use std::fs;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use datafusion_expr::LogicalPlan;
use thence_engine::Planner;
use thence_error::{Error, ErrorKind, Result};
use thence_files::input::Format;
use thence_files::output::Scratch;
use thence_plan::source::Source;

use super::cuts::MaskedCut;
use super::saved::SavedRows;

const OUT: &str = "out";

/// How many of a failed program's last lines are shown.
const LAST_LINES: usize = 12;

/// An external command, as the subject of an audit.
pub struct Program {
    /// The program and its arguments, in which `{name}` stands for a source and `{out}` for the
    /// result.
    words: Vec<String>,
    /// Each source, with the path that the user gave.
    sources: Vec<(Arc<Source>, String)>,
    /// The result's format, whose name is also its extension.
    format: Format,
}

impl Program {
    pub fn new(
        words: Vec<String>,
        sources: Vec<(Arc<Source>, String)>,
        format: Format,
    ) -> Result<Self> {
        let refuse =
            |message: String, help: &str| Err(Error::new(ErrorKind::Usage, message).help(help));
        let program = Self { words, sources, format };
        if program.timed().is_empty() {
            return refuse(
                "no source has a known time, so there is nothing to cut".into(),
                "pass --source NAME=FILE --known NAME=COL",
            );
        } else if program.sources.iter().any(|(source, _)| source.name == OUT) {
            return refuse("{out} stands for the result".into(), "give the source another name");
        }
        for name in program.timed().iter().map(|source| source.name.as_str()).chain([OUT]) {
            if !program.words.iter().any(|word| word.contains(&format!("{{{name}}}"))) {
                let help = "the program must take each source's path, and the result's, from its arguments";
                return refuse(format!("the command has no {{{name}}}"), help);
            }
        }
        Ok(program)
    }

    /// Returns the sources that have known times.
    pub(super) fn timed(&self) -> Vec<Arc<Source>> {
        self.sources
            .iter()
            .map(|(source, _)| source.clone())
            .filter(|source| source.times.is_some())
            .collect()
    }

    pub(super) fn notices(&self, planner: &Planner) -> Result<Vec<String>> {
        let mut notices = Vec::new();
        for (source, path) in &self.sources {
            if source.times.is_none() {
                notices.push(format!(
                    "{} has no --known, so it is taken as static and is not cut",
                    source.name
                ));
            } else if planner.table(source)?.is_workbook() {
                notices.push(format!("{path} is a workbook, so the program gets its sheet as CSV"));
            }
        }
        Ok(notices)
    }

    fn out(&self, scratch: &Scratch) -> PathBuf {
        scratch.path(&format!("{OUT}.{}", <&str>::from(self.format)))
    }

    /// Returns the size in bytes of the program's last result.
    pub(super) fn written(&self, scratch: &Scratch) -> Option<u64> {
        fs::metadata(self.out(scratch))
            .ok()
            .filter(fs::Metadata::is_file)
            .map(|metadata| metadata.len())
    }

    /// Runs the program and returns its result, or `None` if that is blank.
    pub(super) fn run(
        &self,
        planner: &Planner,
        scratch: &Scratch,
        cut: Option<MaskedCut<'_>>,
    ) -> Result<Option<LogicalPlan>> {
        let out = self.out(scratch);
        _ = fs::remove_file(&out).or_else(|_| fs::remove_dir_all(&out));
        let mut paths = vec![(OUT, out.clone())];
        let mut masks = cut.into_iter().flat_map(|MaskedCut { masks, .. }| masks);
        for (index, (source, path)) in self.sources.iter().enumerate() {
            if source.times.is_none() {
                paths.push((&source.name, path.into()));
                continue;
            }
            let mut times = masks.next().map(SavedRows::ticks).transpose()?;
            let mut keeps = || match (&mut times, cut) {
                (Some(times), Some(MaskedCut { moment, .. })) => {
                    Ok(times.next().unwrap_or_else(|| Err(changed(path)))? <= moment.tick)
                }
                _ => Ok(true),
            };
            paths.push((
                &source.name,
                planner.table(source)?.copy_rows(&mut keeps, &scratch.path(&index.to_string()))?,
            ));
        }
        self.execute(&paths, &scratch.path("log"))?;

        let in_result = |mut error: Error| {
            error.place.file = Some("the program's result".to_owned());
            error
        };
        match fs::metadata(&out) {
            Err(_) => Err(Error::new(ErrorKind::Io, "the program wrote nothing to {out}")
                .help("have it write its result to that path")),
            // This is how pandas and R write a table that has no columns.
            Ok(written)
                if written.is_file()
                    && written.len() <= 4
                    && fs::read(&out)
                        .is_ok_and(|bytes| bytes.iter().all(|byte| b"\r\n\"".contains(byte))) =>
            {
                Ok(None)
            }
            Ok(_) => planner.file(&out, self.format).map(Some).map_err(in_result),
        }
    }

    fn execute(&self, paths: &[(&str, PathBuf)], log: &Path) -> Result<()> {
        let mut words = self.words.iter().map(|word| filled(word, paths));
        let name = &self.words[0];
        let start = || {
            let log = File::create(log)?;
            let mut command = Command::new(words.next().unwrap_or_default());
            command.args(words).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).status()
        };
        let status = start().map_err(|cause| {
            Error::io(&format!("run {name}"), cause)
                .help("it runs without a shell, so name the program first")
        })?;
        if status.success() {
            return Ok(());
        }
        let error = Error::new(ErrorKind::Io, format!("{name} failed ({status})"));
        Err(match last_lines(log).filter(|lines| !lines.is_empty()) {
            Some(lines) => error.help(format!("its last words were:\n{lines}")),
            None => error,
        })
    }
}

fn changed(path: &str) -> Error {
    Error::new(ErrorKind::Io, "the file changed during the audit")
        .in_file(path)
        .help("audit a copy of it")
}

/// Replaces each `{name}` in a word with its path. Other braces, and any in the paths, stay as they
/// are.
fn filled(word: &str, paths: &[(&str, PathBuf)]) -> std::ffi::OsString {
    let mut pieces = word.split('{');
    let mut filled = std::ffi::OsString::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        match paths
            .iter()
            .find_map(|(name, path)| Some((path, piece.strip_prefix(name)?.strip_prefix('}')?)))
        {
            Some((path, rest)) => filled.extend([path.as_os_str(), rest.as_ref()]),
            None => filled.push(format!("{{{piece}")),
        }
    }
    filled
}

fn last_lines(log: &Path) -> Option<String> {
    let mut file = File::open(log).ok()?;
    let mut bytes = Vec::new();
    _ = file.seek(SeekFrom::End(-4_096));
    file.read_to_end(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<&str> = text.trim_end().lines().collect();
    Some(lines[lines.len().saturating_sub(LAST_LINES)..].join("\n"))
}
