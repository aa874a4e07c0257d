//! Starting a query: planning it, making sure that a checkpoint is its own, and going on from there.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, AsArray, BinaryArray};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion_expr::LogicalPlan;
use sha2::{Digest, Sha256};
use thence_files::input::{Extent, Share, plain_type};
use thence_files::output::{Target, WriteOptions};
use thence_files::{Error, ErrorKind, Result};
use thence_kernels::Span;
use thence_sql::run::{lock, record};
use thence_sql::tables::Status;
use thence_sql::{Session, Statement};

use crate::checkpoint::{Folder, JOB, NEXT, STATE};
use crate::kafka::Address;
use crate::operators::watermark::Idleness;
use crate::operators::{Cx, each};
use crate::outputs::{Outputs, Results};
use crate::planner::{Found, Planner};
use crate::run::{Header, Report, Run};
use crate::shard::Shard;
use crate::sinks::{Output, TableSink, TopicSink};
use crate::sources::{Heads, Notify, bell};
use crate::state::{Restoring, Saving, misfit};

/// The time between checkpoints, and between commits to a table, whose rows are unseen until then.
const INTERVALS: [Duration; 2] = [Duration::from_secs(1), Duration::from_millis(200)];

#[derive(Clone)]
pub struct Options {
    pub output: Output,
    pub follow: bool,
    pub checkpoint: Option<PathBuf>,
    /// Between checkpoints. With zero, there is one after every step.
    pub interval: Option<Duration>,
    pub drops_late: bool,
    pub late_file: Option<WriteOptions>,
    pub rejects: Option<WriteOptions>,
    pub idle_timeout: Option<Duration>,
    /// Its share of each topic's partitions.
    pub shard: Option<Share>,
    /// Kept up to date as it runs.
    pub status: Option<Arc<Mutex<Status>>>,
}

/// A length of the clock's time, as a user writes it.
pub fn duration(text: &str) -> Result<Duration, String> {
    match text.parse::<Span>().map_err(|cause| cause.to_string())? {
        Span::Calendar { months: 0, nanos } => {
            Ok(Duration::from_nanos(nanos.min(i128::from(u64::MAX / 4)) as u64))
        }
        span @ Span::Number(_) if !span.is_bare() => Ok(Duration::ZERO),
        _ => Err("write a fixed length with its unit, such as 500ms or 30s".to_owned()),
    }
}

pub struct Job {
    options: Options,
    heads: Arc<Heads>,
    folder: Option<Folder>,
    /// From the checkpoint: a hash of what the job is, and a name that no other job has.
    identity: Option<[String; 2]>,
    /// Whether it is only to be planned.
    is_trial: bool,
}

/// What a checkpoint knows an output by. Its folder may move.
fn known_as(options: &WriteOptions) -> String {
    match &options.target {
        Target::File(path) => path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        _ => String::new(),
    }
}

fn schema_of(plan: &LogicalPlan, retracts: bool) -> SchemaRef {
    let field = |own: &FieldRef| {
        let data_type =
            if own.data_type().is_null() { DataType::Utf8 } else { plain_type(own.data_type()) };
        Field::new(own.name(), data_type, true)
    };
    let retract = retracts.then(|| Field::new(crate::RETRACT, DataType::Boolean, true));
    Arc::new(Schema::new(
        plan.schema().fields().iter().map(field).chain(retract).collect::<Vec<_>>(),
    ))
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
        let (bytes, pipes, settled, legacy_types) = Default::default();
        let heads = Arc::new(Heads {
            follows: options.follow,
            is_watched: options.status.is_some(),
            stop,
            notify,
            bytes,
            pipes,
            settled,
            legacy_types,
        });
        session.go_live(heads.clone(), options.rejects.is_some());
        session.catalog.is_private = true;
        let (folder, mut job) = (
            options.checkpoint.clone(),
            Self { options, heads, folder: None, identity: None, is_trial: false },
        );
        folder.map_or(Ok(()), |own| job.open(&own, session)).map(|()| job)
    }

    fn open(&mut self, path: &Path, session: &Session) -> Result<()> {
        let (folder, heads, mut identity) =
            (Some(Folder::open(path, &session.resources().temp_dir)?), &self.heads, None);
        if let Some(mut saved) = folder.as_ref().map(|own| own.read(JOB)).transpose()?.flatten() {
            let [hash, name] = saved.texts()?.try_into().map_err(|_| misfit())?;
            // One that has committed nothing is free for another job, or for other input.
            let has_state = folder.as_ref().is_some_and(Folder::has_state);
            identity = Some([if has_state { hash } else { String::new() }, name]);
            let (paths, bytes) = (saved.texts()?, saved.batches()?.pop().ok_or_else(misfit)?);
            lock(&heads.bytes).extend(
                paths
                    .into_iter()
                    .filter(|_| has_state)
                    .zip(bytes.column(0).as_binary::<i32>().iter().flatten().map(<[u8]>::to_vec)),
            );
        }
        (self.folder, self.identity) = (folder, identity);
        Ok(())
    }

    /// The statement must have a query.
    pub fn run(mut self, session: &Session, statement: &Statement) -> Result<Report> {
        self.rejoin(session, statement).map_err(|error| statement.explain(error))?;
        loop {
            match self.attempt(session, statement) {
                Err(error) if error.kind == ErrorKind::Restart => {}
                result => return result.map_err(|error| statement.explain(error)),
            }
        }
    }

    /// A hash of what it is, and with no folder of its own the name that a table knows it by. A
    /// pipeline keeps its name when a view beneath it changes, so that it stops where it would read all again.
    fn names(
        &self,
        session: &Session,
        statement: &Statement,
        target: &str,
    ) -> Result<(String, Option<String>)> {
        let shard = self
            .options
            .shard
            .map_or(String::new(), |own| format!("\nshard {}/{}", own.index, own.count));
        let digest = |what: String| {
            Sha256::digest(format!("{what}\n{target}{shard}"))
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect::<String>()
        };
        let hash = digest(session.describe(statement)?);
        let name = self
            .options
            .checkpoint
            .is_none()
            .then(|| statement.pipeline().map_or(hash.clone(), digest)[..32].to_owned());
        Ok((hash, name))
    }

    /// A job that has written to its table before must be planned with the types that it had then.
    fn rejoin(&mut self, session: &Session, statement: &Statement) -> Result<()> {
        let Some(table) =
            session.planner(Extent::Whole)?.target(statement)?.filter(|_| !self.is_trial)
        else {
            return Ok(());
        };
        match self.names(session, statement, &table.folder)?.1 {
            Some(name) if table.snapshot()?.jobs.contains_key(&name) => {
                self.open(&TableSink::folder(&table, &name), session)
            }
            _ => Ok(()),
        }
    }

    /// Fails as starting it would, and writes nothing.
    pub fn try_out(self, session: &Session, statement: &Statement) -> Result<()> {
        Self { is_trial: true, ..self }.run(session, statement).map(drop)
    }

    /// Fails if the checkpoint is another job's, and otherwise returns the job's name.
    fn claim(&mut self, hash: String, has_table: bool) -> Result<Option<String>> {
        let Some(folder) = &mut self.folder else { return Ok(None) };

        match &self.identity {
            Some([own, name]) if *own == hash => return Ok(Some(name.clone())),
            Some(_) if folder.has_state() => {
                return Err(Error::new(ErrorKind::Usage, "the checkpoint belongs to another query, or to one with other sources or outputs")
                    .in_file(&folder.path.to_string_lossy())
                    .help("run the job as it was, or give this one an empty folder"));
            }
            _ => {}
        }
        let name = self
            .identity
            .take()
            .map_or_else(|| format!("{:032x}", fastrand::u128(..)), |[_, name]| name);
        let (identity, heads, mut saving) =
            ([hash, name], lock(&self.heads.bytes), Saving::default());
        saving.texts(&identity);
        saving.texts(heads.keys());
        saving.batches([record(
            vec![Arc::new(BinaryArray::from_iter_values(heads.values())) as ArrayRef],
            heads.len(),
        )?]);
        folder.write(JOB, saving, Vec::new())?;
        if has_table {
            folder.write(STATE, Saving::default(), Vec::new())?;
        }
        folder.settle()?;
        Ok(Some(self.identity.insert(identity)[1].clone()))
    }

    /// The last state that was committed.
    fn recover(&mut self, topic: Option<&TopicSink>) -> Result<Option<Restoring>> {
        let Some(folder) = &mut self.folder else { return Ok(None) };
        folder.settle()?;
        if let Some((mut next, topic)) = folder.read(NEXT)?.zip(topic) {
            let is_committed = topic.has(Header::restore(&mut next)?.last_message, &self.heads)?.ok_or_else(|| {
                Error::new(ErrorKind::Usage, "the topic no longer shows whether the job's last rows were committed")
                    .in_file(&folder.path.to_string_lossy())
                    .help(format!("if they were, rename {NEXT} to {STATE} in this folder, and otherwise remove it"))
            })?;
            folder.decide(is_committed)?;
        }
        folder.read(STATE)
    }

    fn attempt(&mut self, session: &Session, statement: &Statement) -> Result<Report> {
        let (sql, (bell, ear), options) =
            (session.planner(Extent::Whole)?, bell(), self.options.clone());
        let (mut table, plan, notices) = match sql.loader(statement)? {
            Some((loader, plan, notices)) => {
                (Some(TableSink::new(loader, sql.pool().resources.memory)), plan, notices)
            }
            None => sql.optimized(statement).map(|(plan, notices)| (None, plan, notices))?,
        };
        let (sides, interval) = (
            [&options.late_file, &options.rejects],
            options.interval.unwrap_or(INTERVALS[usize::from(table.is_some())]),
        );
        let target = match (&table, &options.output) {
            (Some(table), _) => table.table().folder.clone(),
            (_, Output::Write(own)) => sql.check_spares(own).map(|()| known_as(own))?,
            (_, Output::Topic(url, _)) => Address::parse(url)?.topic,
        };
        sides.into_iter().flatten().try_for_each(|own| sql.check_spares(own))?;
        let (hash, own_name) = self.names(session, statement, &target)?;
        let mut is_resuming = self.folder.as_ref().is_some_and(Folder::has_state);
        if let Some((table, name)) = table
            .as_ref()
            .zip(own_name.as_ref())
            .filter(|_| self.folder.is_none() && sql.is_repeatable() && !self.is_trial)
        {
            self.open(&TableSink::folder(table.table(), name), session)?;
            return Err(Error::new(
                ErrorKind::Restart,
                "the inputs' first rows are in the checkpoint",
            ));
        } else if let Some(table) = table.as_mut().filter(|_| self.folder.is_some()) {
            is_resuming = own_name
                .as_ref()
                .or(self.identity.as_ref().map(|own| &own[1]))
                .map_or(Ok(false), |name| table.claim(name))?;
        }
        let (keeps, found) = ((sides[0].is_some(), sides[1].is_some()), Found::default());
        let mut planner = Planner {
            sql: &sql,
            heads: &self.heads,
            bell: &bell,
            keeps,
            is_resuming,
            found,
            shard: options.shard.map(|own| Shard::new(own, &plan)).transpose()?,
        };
        let (mut root, retracts) = planner.root(&plan)?;
        let (Found { partitions, columns, lanes, notices: more, .. }, schema) =
            (planner.found, schema_of(&plan, retracts));

        if retracts && table.is_some() {
            return Err(Error::new(
                ErrorKind::Query,
                "a table cannot take results that may be withdrawn",
            )
            .help("leave out TRIGGER COUNTING"));
        } else if self.is_trial {
            return Ok(Report::default());
        }
        let name = self.claim(hash, table.is_some()).map_err(|error| match error.kind {
            ErrorKind::Usage if statement.pipeline().is_some() => Error::new(
                error.kind,
                "a source, view or function of the pipeline has changed since it began",
            )
            .help("put it back, or create a pipeline with another name, which starts afresh"),
            _ => error,
        })?;
        if let Some((table, name)) = table.as_mut().zip(name.as_ref()).filter(|_| !is_resuming) {
            table.claim(own_name.as_ref().unwrap_or(name))?;
        }
        let topic = Outputs::topic(
            &options.output,
            &schema,
            name.as_deref().map(|own| (own, is_resuming)),
            &self.heads,
        )?;
        let types = columns
            .iter()
            .map(|own| format!("{} {}", own.name(), thence_sql::types::name(own.data_type())))
            .collect();
        let mut header = Header {
            lanes,
            types,
            sides: sides.map(|own| own.as_ref().map_or(String::new(), known_as)),
            ..Header::default()
        };
        if let Some(mut saved) =
            table.as_ref().map_or_else(|| self.recover(topic.as_ref()), TableSink::state)?
        {
            let before = Header::restore(&mut saved)?;
            if before.types != header.types
                && !self.heads.legacy_types.swap(true, Ordering::Relaxed)
            {
                return Err(Error::new(ErrorKind::Restart, "the checkpoint has older types"));
            }
            header = header.after(before)?;
            each(&mut root, &mut |lane| lane.restore(&mut saved))?;
        }
        let spools = self
            .folder
            .as_ref()
            .map(|own| own.spools(header.lengths))
            .transpose()?
            .map(|own| (own, header.lengths));
        let (newcomer, ended) = match &table {
            Some(table) => (
                table.notice(),
                "the table has all of this job's input already; to load it again, give --checkpoint an empty folder",
            ),
            None => (
                None,
                "the checkpoint says that this job has ended, so there is nothing more to read",
            ),
        };
        let outputs = Outputs::open(
            &options,
            table
                .map(|own| Results::Table(own.into()))
                .or(topic.map(|own| Results::Topic(own.into()))),
            (schema, &columns),
            (&sql.pool().resources.temp_dir, spools),
        )?;

        let cx = Cx {
            now: Instant::now(),
            memory: sql.pool().resources.memory,
            drops_late: options.drops_late,
            failure: None,
            idleness: Idleness { timeout: options.idle_timeout, partitions, is_stalled: false },
            read: 0,
            late: 0,
            kept: sides[0].as_ref().map(|_| Vec::new()),
            rejected: Default::default(),
            notices: more
                .into_iter()
                .chain(notices)
                .chain(newcomer)
                .chain(header.report.has_ended.then(|| ended.to_owned()))
                .collect(),
        };
        Run { root, outputs, cx, ear, folder: self.folder.as_mut(), header, status: options.status }
            .finish(&sql, &self.heads, interval)
    }
}
