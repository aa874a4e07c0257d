//! Running a query until its input ends or it is stopped, and going on from a checkpoint.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, AsArray, BinaryArray};
use arrow::datatypes::{DataType, Field, Schema};
use sha2::{Digest, Sha256};
use thence_files::input::{Extent, plain_type};
use thence_files::output::{Target, WriteOptions};
use thence_files::{Error, ErrorKind, Result};
use thence_sql::run::{lock, record};
use thence_sql::{Session, Statement};

use crate::checkpoint::{Folder, JOB, NEXT, STATE};
use crate::operators::watermark::Idleness;
use crate::operators::{Cx, Lane, Pulled, each};
use crate::outputs::Outputs;
use crate::planner::{Found, Planner};
use crate::sinks::Output;
use crate::sources::{Ear, Heads, Notify, bell, cancelled};
use crate::state::{Restoring, Saving, misfit};

/// A job with nothing to do looks up this often, for a signal or a time-out.
const NAP: Duration = Duration::from_millis(20);
/// Checkpoints take at most one part in this many of the job's time.
const CHECKPOINT_SHARE: u32 = 10;

#[derive(Clone)]
pub struct Options {
    pub output: Output,
    pub follow: bool,
    pub checkpoint: Option<PathBuf>,
    /// Between checkpoints. With zero, there is one after every step.
    pub interval: Duration,
    pub drops_late: bool,
    pub late_file: Option<WriteOptions>,
    pub rejects: Option<WriteOptions>,
    pub idle_timeout: Option<Duration>,
}

/// The counts are those of all the job's runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    pub read: u64,
    pub written: u64,
    pub late: u64,
    pub rejected: u64,
    /// Whether the input has ended, where otherwise the job was stopped.
    pub has_ended: bool,
}

pub struct Job {
    options: Options,
    heads: Arc<Heads>,
    folder: Option<Folder>,
    /// From the checkpoint: a hash of what the job is, and a name that no other job has.
    identity: Option<[String; 2]>,
}

struct Run<'j> {
    root: Lane,
    outputs: Outputs,
    cx: Cx,
    ear: Ear,
    folder: Option<&'j mut Folder>,
    /// How many checkpoints there have been.
    number: i64,
    report: Report,
}

impl Job {
    /// From now on the session opens inputs as this job will read them. Setting `stop` ends the job
    /// at a checkpoint.
    pub fn new(
        options: Options,
        session: &mut Session,
        stop: Arc<AtomicBool>,
        notify: Notify,
    ) -> Result<Self> {
        let (bytes, pipes, settled) = Default::default();
        let heads =
            Arc::new(Heads { follows: options.follow, stop, notify, bytes, pipes, settled });
        session.go_live(heads.clone(), options.rejects.is_some());
        let folder = options.checkpoint.as_deref().map(Folder::open).transpose()?;
        let mut identity = None;
        if let Some(mut saved) = folder.as_ref().map(|own| own.read(JOB)).transpose()?.flatten() {
            identity = Some(saved.texts()?.try_into().map_err(|_| misfit())?);
            let (paths, bytes) = (saved.texts()?, saved.batches()?.pop().ok_or_else(misfit)?);
            lock(&heads.bytes).extend(
                paths
                    .into_iter()
                    .zip(bytes.column(0).as_binary::<i32>().iter().flatten().map(<[u8]>::to_vec)),
            );
        }
        Ok(Self { options, heads, folder, identity })
    }

    /// The statement must have a query.
    pub fn run(mut self, session: &Session, statement: &Statement) -> Result<Report> {
        loop {
            match self.attempt(session, statement) {
                Err(error) if error.kind == ErrorKind::Restart => {}
                result => return result.map_err(|error| statement.explain(error)),
            }
        }
    }

    /// Fails if the checkpoint is another job's, and otherwise returns the job's name.
    fn claim(&mut self, described: &str) -> Result<Option<String>> {
        let Some(folder) = &mut self.folder else { return Ok(None) };
        let hash: String =
            Sha256::digest(described).iter().map(|byte| format!("{byte:02x}")).collect();
        match &self.identity {
            Some([own, name]) if *own == hash => return Ok(Some(name.clone())),
            // One that has committed nothing is free for another job.
            Some(_) if folder.path.join(STATE).exists() || folder.path.join(NEXT).exists() => {
                return Err(Error::new(ErrorKind::Usage, "the checkpoint belongs to another query, or to one with other sources or outputs")
                    .in_file(&folder.path.to_string_lossy())
                    .help("run the job as it was, or give this one an empty folder"));
            }
            _ => {}
        }
        let (identity, heads, mut saving) = (
            [hash, format!("{:032x}", fastrand::u128(..))],
            lock(&self.heads.bytes),
            Saving::default(),
        );
        saving.texts(&identity);
        saving.texts(heads.keys());
        saving.batches([record(
            vec![Arc::new(BinaryArray::from_iter_values(heads.values())) as ArrayRef],
            heads.len(),
        )?]);
        folder.write(JOB, saving, Vec::new())?;
        folder.settle()?;
        Ok(Some(self.identity.insert(identity)[1].clone()))
    }

    fn attempt(&mut self, session: &Session, statement: &Statement) -> Result<Report> {
        let (sql, (bell, ear)) = (session.planner(Extent::Whole), bell());
        let (plan, notices) = sql.optimized(statement)?;
        let Options { late_file, rejects, output, .. } = self.options.clone();
        let files = [&late_file, &rejects]
            .into_iter()
            .flatten()
            .chain(if let Output::Write(own) = &output { Some(own) } else { None });
        for options in files.clone() {
            sql.check_spares(options)?;
        }
        let is_resuming = self.folder.as_ref().is_some_and(|own| own.path.join(STATE).exists());
        let keeps = (late_file.is_some(), rejects.is_some());
        let mut planner = Planner {
            sql: &sql,
            heads: &self.heads,
            bell: &bell,
            keeps,
            is_resuming,
            found: Found::default(),
        };
        let (mut root, retracts) = planner.root(&plan)?;
        let mut found = planner.found;

        let field = |own: &Arc<Field>| {
            Field::new(
                own.name(),
                if own.data_type().is_null() {
                    DataType::Utf8
                } else {
                    plain_type(own.data_type())
                },
                true,
            )
        };
        let mut fields: Vec<Field> = plan.schema().fields().iter().map(field).collect();
        fields.extend(retracts.then(|| Field::new(crate::RETRACT, DataType::Boolean, true)));
        let place = |own: &WriteOptions| match &own.target {
            Target::File(path) => format!(
                "{:?} {}",
                own.format,
                path.file_name().unwrap_or_default().to_string_lossy()
            ),
            _ => String::new(),
        };
        let target = match &output {
            Output::Write(own) => place(own),
            Output::Topic(url, format) => {
                format!("{format:?} {}", crate::kafka::Address::parse(url)?.topic)
            }
        };
        let name = self.claim(&format!("{}\n{target}", session.catalog.describe(statement)))?;

        let (schema, temp_dir) = (Arc::new(Schema::new(fields)), &sql.pool().resources.temp_dir);
        let topic = Outputs::topic(
            &output,
            &schema,
            name.as_deref().map(|name| (name, is_resuming)),
            &self.heads,
        )?;
        let mut saved = match &mut self.folder {
            Some(folder) => recover(folder, topic.as_ref().map(|own| own.committed()))?,
            None => None,
        };
        let mut counts = saved.as_mut().map_or(Ok([0; 9]), Restoring::numbers)?;
        let shape: Vec<String> = found
            .lanes
            .iter()
            .map(usize::to_string)
            .chain(found.columns.iter().map(|own| own.data_type().to_string()))
            .collect();
        if let Some(saved) = &mut saved {
            let before = saved.texts()?;
            if before.iter().zip(&shape).take(found.lanes.len()).any(|(before, now)| before != now)
            {
                let error = Error::new(
                    ErrorKind::Usage,
                    "a topic has not the number of partitions that it had at the checkpoint",
                );
                return Err(error.help("start afresh with an empty --checkpoint folder"));
            } else if before != shape {
                return Err(misfit());
            }
            // A file of late or bad rows that is named anew begins empty.
            for (length, (before, now)) in
                counts[7..].iter_mut().zip(saved.texts()?.iter().zip([&late_file, &rejects]))
            {
                *length *= i64::from(Some(before) == now.as_ref().map(place).as_ref());
            }
            each(&mut root, &mut |lane| lane.restore(saved))?;
        }
        let [number, has_ended, read, written, late, rejected, lengths @ ..] = counts;
        let spools =
            self.folder.as_ref().map(|folder| (&*folder.path, lengths.map(|own| own as u64)));
        let outputs =
            Outputs::open(&self.options, topic, (schema, &found.columns), (temp_dir, spools))?;

        found.notices.extend(notices);
        found.notices.extend((has_ended != 0).then(|| {
            "the checkpoint says that this job has ended, so there is nothing more to read"
                .to_owned()
        }));
        let cx = Cx {
            now: Instant::now(),
            memory: sql.pool().resources.memory,
            drops_late: self.options.drops_late,
            is_failing: false,
            idleness: Idleness {
                timeout: self.options.idle_timeout,
                partitions: found.partitions,
                is_stalled: false,
            },
            read: read as u64,
            late: late as u64,
            kept: late_file.as_ref().map(|_| Vec::new()),
            rejected: Default::default(),
            notices: found.notices,
        };
        let report = Report {
            written: written as u64,
            rejected: rejected as u64,
            has_ended: has_ended != 0,
            ..Report::default()
        };
        let mut run = Run { root, outputs, cx, ear, folder: self.folder.as_mut(), number, report };
        let sides = [&late_file, &rejects].map(|own| own.as_ref().map_or(String::new(), place));
        let result = run.drive(&sql, (&self.heads, self.options.interval), (&shape, &sides));
        match result {
            Err(error) if error.kind == ErrorKind::Restart => Err(error),
            // What was sure before a failure still appears, unless a restart will write it.
            Err(error) if error.kind == ErrorKind::Late => run.outputs.finish().and(Err(error)),
            result => result.and_then(|()| run.outputs.finish()).map(|()| Report {
                read: run.cx.read,
                late: run.cx.late,
                ..run.report
            }),
        }
    }
}

/// The last state that was committed. `committed` is what a Kafka sink says of that.
fn recover(
    folder: &mut Folder,
    committed: Option<Result<Option<i64>>>,
) -> Result<Option<Restoring>> {
    folder.settle()?;
    if let (Some(mut next), Some(committed)) = (folder.read(NEXT)?, committed) {
        let [number, _, _, written, ..] = next.numbers::<9>()?;
        let before = folder
            .read(STATE)?
            .map(|mut own| own.numbers::<9>())
            .transpose()?
            .map_or(0, |own| own[3]);
        match committed? {
            None if before > 0 && written > before => {
                let error = Error::new(
                    ErrorKind::Usage,
                    "the broker no longer knows whether the job's last rows were committed",
                );
                let help = format!(
                    "if the topic has them, rename {NEXT} to {STATE} in the checkpoint folder, and otherwise remove it"
                );
                return Err(error.in_file(&folder.path.to_string_lossy()).help(help));
            }
            committed => folder.decide(committed == Some(number))?,
        }
    }
    folder.read(STATE)
}

impl Run<'_> {
    fn drive(
        &mut self,
        sql: &thence_sql::Planner,
        (heads, interval): (&Heads, Duration),
        about: (&[String], &[String]),
    ) -> Result<()> {
        let (mut due, mut has_news, mut said) =
            (Instant::now(), true, std::collections::BTreeSet::new());
        loop {
            self.cx.now = Instant::now();
            if sql.pool().cancelled.load(Ordering::Relaxed) {
                return Err(cancelled());
            }
            let is_stopped = heads.stop.load(Ordering::Relaxed);
            let pulled = if self.report.has_ended || is_stopped {
                Ok(Pulled::End)
            } else {
                self.root.pull(&mut self.cx)
            };
            self.cx.rejected.absorb(sql.take_rejected())?;
            self.report.rejected += self.outputs.set_aside(&mut self.cx)?;
            let notices = self
                .cx
                .notices
                .drain(..)
                .filter(|own| said.len() < 1_000 && said.insert(own.clone()));
            notices
                .chain(self.cx.idleness.notice(self.cx.now))
                .for_each(|own| (heads.notify)(&own));
            match pulled {
                Ok(Pulled::Chunk(chunk)) => {
                    (self.report.written, has_news) =
                        (self.report.written + chunk.rows as u64, true);
                    self.outputs.write(chunk)?;
                }
                Ok(Pulled::Waiting) => self.ear.wait(NAP),
                Ok(Pulled::End) => {
                    self.report.has_ended |= !is_stopped;
                    self.checkpoint(about)?;
                    return self.folder.as_mut().map_or(Ok(()), |folder| folder.settle());
                }
                // A source has seen the signal first.
                Err(error)
                    if error.kind == ErrorKind::Cancelled && heads.stop.load(Ordering::Relaxed) =>
                {
                    self.cx.is_failing = true
                }
                Err(error) => return Err(error),
            }
            if has_news
                && self.cx.now >= due
                && self
                    .folder
                    .as_ref()
                    .is_some_and(|folder| interval.is_zero() || !folder.is_busy())
            {
                let started = Instant::now();
                self.checkpoint(about)?;
                let pause = if interval.is_zero() {
                    interval
                } else {
                    interval.max(CHECKPOINT_SHARE * started.elapsed())
                };
                (due, has_news) = (started + pause, false);
            }
        }
    }

    /// `shape` and `sides` are what a restart must agree with, and the files of late and bad rows.
    fn checkpoint(&mut self, (shape, sides): (&[String], &[String])) -> Result<()> {
        let Some(folder) = self.folder.as_mut().filter(|_| !self.cx.is_failing) else {
            return Ok(());
        };
        let (Report { written, rejected, has_ended, .. }, (lengths, files)) =
            (self.report, self.outputs.mark()?);
        let (mut saving, counts) =
            (Saving::default(), [has_ended.into(), self.cx.read, written, self.cx.late, rejected]);
        self.number += 1;
        saving.numbers(
            [self.number]
                .into_iter()
                .chain(counts.into_iter().chain(lengths).map(|own| own as i64)),
        );
        saving.texts(shape);
        saving.texts(sides);
        each(&mut self.root, &mut |lane| lane.save(&mut saving))?;
        let Some(topic) = self.outputs.transaction() else {
            return folder.write(STATE, saving, files);
        };
        folder.write(NEXT, saving, files)?;
        folder.settle()?;
        topic.commit(self.number)?;
        folder.decide(true)
    }
}
