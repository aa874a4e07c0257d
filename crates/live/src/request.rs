//! A stream as a user asks for it: a script, and the options that were given.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use thence_engine::Session;
use thence_error::{Error, ErrorKind, Message, Result, Setting, message};
use thence_files::input::Share;
use thence_files::output::{Target, WriteOptions};
use thence_parser::Statement;
use thence_runtime::quantities::count;

use crate::job::StreamJob;
use crate::notify::Notify;
use crate::options::Options;
use crate::report::StreamReport;
use crate::sinks::Output;

/// What to do at a row that comes after its watermark.
#[derive(Clone, Copy, PartialEq, Eq, strum::EnumIter, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum LatePolicy {
    Fail,
    Drop,
}

/// What to do at a file that was replaced or cut after its rows were taken.
#[derive(Clone, Copy, PartialEq, Eq, strum::EnumIter, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum ReplacedPolicy {
    Fail,
    Read,
}

/// The options that a user gave. Those that are `None` take their defaults.
#[derive(Default)]
pub struct GivenOptions {
    pub follow: bool,
    /// The default is to read the file again when following, and otherwise to fail.
    pub replaced: Option<ReplacedPolicy>,
    pub checkpoint: Option<PathBuf>,
    pub checkpoint_every: Option<Duration>,
    /// The default is to drop late rows if `late_file` keeps them, and otherwise to fail.
    pub late: Option<LatePolicy>,
    pub late_file: Option<PathBuf>,
    pub rejects: Option<PathBuf>,
    pub idle_timeout: Option<Duration>,
    pub shard: Option<Share>,
}

fn usage(message: impl Into<Message>, help: impl Into<Message>) -> Error {
    Error::new(ErrorKind::Usage, message).help(help)
}

impl GivenOptions {
    /// Fills in the defaults of a stream that writes to `output`.
    pub fn complete(self, output: Output) -> Result<Options> {
        let files = [output.file(), self.late_file.as_deref(), self.rejects.as_deref()];
        let files: Vec<PathBuf> =
            files.into_iter().filter_map(|file| std::path::absolute(file?).ok()).collect();
        if files.iter().enumerate().any(|(index, file)| files[..index].contains(file)) {
            let help = message!(
                "give {}, {} and {} each its own",
                Setting::Output,
                Setting::LateFile,
                Setting::Rejects
            );
            return Err(usage("two outputs have one file", help));
        }
        let file = |path| WriteOptions::new(Target::File(path), None, None);
        Ok(Options {
            output,
            follow: self.follow,
            rereads_replaced: self
                .replaced
                .map_or(self.follow, |policy| policy == ReplacedPolicy::Read),
            checkpoint: self.checkpoint,
            pipeline: None,
            interval: self.checkpoint_every,
            drops_late: self
                .late
                .map_or(self.late_file.is_some(), |policy| policy == LatePolicy::Drop),
            late_file: self.late_file.map(file).transpose()?,
            rejects: self.rejects.map(file).transpose()?,
            idle_timeout: self.idle_timeout,
            shard: self.shard,
            status: None,
        })
    }
}

/// A script that can run as a stream: one query, after the definitions that it needs.
pub struct StreamScript<'s> {
    definitions: Vec<&'s Statement>,
    pub query: &'s Statement,
}

impl<'s> StreamScript<'s> {
    pub fn new(statements: impl IntoIterator<Item = &'s Statement>) -> Result<Self> {
        let mut definitions = Vec::from_iter(statements);
        let query =
            definitions.pop_if(|last| last.appends() || (last.has_query() && last.gives_rows()));
        let may_run_again =
            |statement: &&Statement| statement.defines() || statement.is_idempotent();
        match query {
            Some(query) if definitions.iter().all(may_run_again) => Ok(Self { definitions, query }),
            _ => Err(usage(
                "a stream is one query, after any sources, views and functions",
                "end the script with a SELECT or an INSERT INTO, \
                 and make a table with CREATE TABLE IF NOT EXISTS",
            )),
        }
    }

    /// Fails if an option has no meaning for this query.
    fn check(&self, options: &Options) -> Result<()> {
        let has_destination =
            options.output.file().is_some() || matches!(options.output, Output::Topic(..));
        if self.query.appends() && has_destination {
            return Err(usage(
                message!("the rows go to the table, and not to {}", Setting::Output),
                message!("leave out {}, or the INSERT", Setting::Output),
            ));
        }
        if !self.query.appends() && options.interval.is_some() && options.checkpoint.is_none() {
            return Err(usage(
                message!("{} needs a checkpoint", Setting::CheckpointEvery),
                message!("add {}", Setting::Checkpoint.taking("DIR")),
            ));
        }
        Ok(())
    }

    /// Runs the definitions and then the query. See [`StreamJob::new`].
    pub fn run(
        &self,
        options: &Options,
        session: &mut Session,
        stop: Arc<AtomicBool>,
        notify: Notify,
    ) -> Result<StreamReport> {
        self.check(options)?;
        let job = StreamJob::new(options.clone(), session, stop, notify)?;
        let unused = WriteOptions::new(Target::Stdout, None, None)?;
        for definition in &self.definitions {
            session.execute(definition, &unused)?;
        }
        job.run(session, self.query)
    }
}

/// Returns notices of how many rows were dropped as late or rejected, and where they are kept.
pub fn omissions(report: &StreamReport, options: &Options) -> Vec<String> {
    let kept = |file: &Option<WriteOptions>| match file.as_ref().map(|file| &file.target) {
        Some(Target::File(path)) => format!(", and kept in {}", path.display()),
        _ => String::new(),
    };
    let late = (report.late > 0)
        .then(|| format!("{} dropped{}", count(report.late, "late row"), kept(&options.late_file)));
    let rejected = (report.rejected > 0)
        .then(|| format!("{} rejected{}", count(report.rejected, "row"), kept(&options.rejects)));
    late.into_iter().chain(rejected).collect()
}
