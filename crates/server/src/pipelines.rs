//! The database's pipelines: a thread for each, started and stopped as the catalog says.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use thence_engine::tables::Status;
use thence_engine::{Catalog, Session};
use thence_error::{Error, ErrorKind, Message, Result, guard, lock};
use thence_files::input::{Extent, fold_name};
use thence_files::output::{Target, WriteOptions};
use thence_live::{Options, Output, Pipeline, StreamJob, duration};
use thence_parser::Statement;
use thence_store::{Entry, Object};

use crate::codes::summary;
use crate::context::{ServerContext, back_off};
use crate::signal::StopSignal;

/// `CREATE PIPELINE` waits this long for a broker or a first row, and then assumes that all is
/// well.
const TRIAL: Duration = Duration::from_secs(5);
/// No pipeline waits longer than this between two tries.
const MAX_WAIT: Duration = Duration::from_secs(30);
/// How often the catalog is read for the changes of other processes.
const POLL_EVERY: Duration = Duration::from_millis(200);

/// One version of a pipeline, which its thread shares with the supervisor.
struct PipelineRun {
    entry: Entry,
    statement: Arc<Statement>,
    status: Arc<Mutex<Status>>,
    stop: StopSignal,
    /// The folder of the table that it is writing to.
    table: Mutex<Option<String>>,
}

struct PipelineWorker {
    run: Arc<PipelineRun>,
    /// `None` while the pipeline is paused.
    thread: Option<JoinHandle<()>>,
}

/// The workers and statuses of the pipelines, by case-folded name.
pub struct Pipelines {
    context: Arc<ServerContext>,
    workers: Mutex<BTreeMap<String, PipelineWorker>>,
    statuses: Mutex<BTreeMap<String, Arc<Mutex<Status>>>>,
}

impl Pipelines {
    pub fn new(context: Arc<ServerContext>) -> Self {
        Self { context, workers: Mutex::default(), statuses: Mutex::default() }
    }

    pub fn status(&self, name: &str) -> Option<Status> {
        lock(&self.statuses).get(&fold_name(name)).map(|status| lock(status).clone())
    }

    pub fn all(&self) -> Vec<(String, Status)> {
        lock(&self.statuses)
            .iter()
            .map(|(name, status)| (name.clone(), lock(status).clone()))
            .collect()
    }

    /// Starts and stops pipelines to match the catalog, or stops all of them if the server is
    /// draining. Each one that stops has committed what it had.
    pub fn follow(&self) {
        let mut workers = lock(&self.workers);
        let stored = match self.context.database.stored() {
            _ if self.context.draining.is_set() => None,
            Ok(stored) => Some(stored),
            Err(_) => return,
        };
        let wanted = |name: &str| stored.as_ref()?.entry(Object::Pipeline, name);
        // An idle pipeline would not notice that its table has been dropped or replaced.
        let has_lost_table = |run: &PipelineRun| {
            let mut tables = stored.iter().flat_map(|stored| stored.entries.all(Object::Table));
            let folder = lock(&run.table);
            folder.as_ref().is_some_and(|folder| !tables.any(|table| table.folder == *folder))
        };
        let is_stale = |name: &String, worker: &mut PipelineWorker| {
            wanted(name) != Some(&worker.run.entry) || has_lost_table(&worker.run)
        };
        let stale: Vec<_> = workers.extract_if(.., is_stale).map(|(_, worker)| worker).collect();
        stale.iter().for_each(|worker| worker.run.stop.set());
        stale.into_iter().filter_map(|worker| worker.thread).for_each(|thread| _ = thread.join());
        lock(&self.statuses).retain(|name, _| wanted(name).is_some());

        let Some(stored) = &stored else { return };
        for entry in stored.entries.all(Object::Pipeline) {
            let name = fold_name(&entry.name);
            if !workers.contains_key(&name)
                && let Some(statement) = stored.statement(Object::Pipeline, &name)
                && let Ok(worker) = self.start(entry, statement.clone())
            {
                workers.insert(name, worker);
            }
        }
    }

    fn start(&self, entry: &Entry, statement: Arc<Statement>) -> Result<PipelineWorker> {
        let status = lock(&self.statuses).entry(fold_name(&entry.name)).or_default().clone();
        {
            let mut status = lock(&status);
            status.state = if entry.is_paused { "paused" } else { "starting" };
            status.lag = None;
        }
        let run = Arc::new(PipelineRun {
            entry: entry.clone(),
            statement,
            status,
            stop: StopSignal::default(),
            table: Mutex::default(),
        });
        if entry.is_paused {
            return Ok(PipelineWorker { run, thread: None });
        }
        let shared = run.clone();
        let context = self.context.clone();
        let thread = self.context.spawn(move || shared.keep_running(&context))?;
        Ok(PipelineWorker { run, thread: Some(thread) })
    }

    /// Polls the catalog until shutdown, since another process may change its pipelines too.
    pub fn supervise(&self) {
        while !self.context.draining.is_set() {
            self.follow();
            self.context.pause(POLL_EVERY, &self.context.draining);
        }
        self.follow();
    }
}

/// Builds a pipeline's stream options. `stored` is its catalog entry, or `None` if it is only being
/// checked, in which case no late or rejected rows are kept.
fn options(
    context: &ServerContext,
    session: &Session,
    statement: &Statement,
    stored: Option<&Entry>,
) -> Result<Options> {
    let mut drops_late = stored.is_some_and(|entry| !entry.stops_at_late_rows);
    let mut follow = true;
    let mut skips_bad = false;
    let mut idle_timeout = None;
    let words = statement.pipeline().unwrap_or_default();
    let name = words.split(": insert ").next().unwrap_or_default().to_owned();
    let mut pipeline = Pipeline { name, checkpoint: None };
    for (option, value) in session.options_of(statement)? {
        let bad = |help: &str| {
            Error::new(ErrorKind::Query, format!("{option} cannot be '{value}'")).help(help)
        };
        let choose = |yes: &str, no: &str| {
            [no, yes]
                .iter()
                .position(|word| value.eq_ignore_ascii_case(word))
                .map(|index| index == 1)
                .ok_or_else(|| bad(&format!("write '{yes}' or '{no}'")))
        };
        match &*option {
            "follow" => follow = choose("true", "false")?,
            "late" => drops_late = choose("drop", "fail")?,
            "bad_rows" => skips_bad = choose("drop", "fail")?,
            "checkpoint" => pipeline.checkpoint = Some(value.clone()),
            _ => idle_timeout = Some(duration(&value).map_err(|help| bad(&help))?),
        }
    }
    let kept = |is_wanted: bool, what: &str| {
        if !is_wanted || stored.is_none() {
            return Ok(None);
        }
        let folder = context.settings.db.join("pipelines");
        if let Some(folder) = thence_storage::Location::new(&folder).local() {
            std::fs::create_dir_all(folder)
                .map_err(|cause| Error::io("write the database", cause))?;
        }
        let file = format!(
            "{}.{what}.csv",
            utf8_percent_encode(&pipeline.name, const { &NON_ALPHANUMERIC.remove(b'_') })
        );
        WriteOptions::new(Target::File(folder.join(file)), None, None).map(Some)
    };
    let output = Output::Write(WriteOptions::new(Target::Stdout, None, None)?);
    let late_file = kept(drops_late, "late")?;
    let rejects = kept(skips_bad, "rejects")?;
    Ok(Options {
        output,
        follow,
        rereads_replaced: true,
        checkpoint: None,
        pipeline: Some(pipeline),
        interval: None,
        drops_late,
        late_file,
        rejects,
        idle_timeout,
        shard: None,
        status: None,
    })
}

/// Adds the pipeline's options to the help of a stream's error, which may name command-line flags.
fn for_pipeline(error: Error) -> Error {
    let hint = match error.kind {
        ErrorKind::Late => "a pipeline drops and keeps late rows WITH (late = 'drop')",
        ErrorKind::Usage => {
            "a pipeline starts again from the first row WITH (checkpoint = 'a new name')"
        }
        _ => return error,
    };
    error.more_help(hint)
}

/// Tries a pipeline out, and fails if it could not run.
pub fn check(context: &ServerContext, statement: &Statement, catalog: Catalog) -> Result<()> {
    let mut session = context.session(context.settings.each.clone(), Arc::default(), catalog)?;
    let stop = Arc::<AtomicBool>::default();
    let job = StreamJob::new(
        options(context, &session, statement, None)?,
        &mut session,
        stop.clone(),
        Arc::new(|_| {}),
    )?;
    // A pipeline that only gets new options keeps the types that it has.
    let stored = context.database.stored()?;
    let mut existing_pipelines = stored
        .entries
        .all(Object::Pipeline)
        .filter_map(|entry| stored.statement(Object::Pipeline, &entry.name));
    if existing_pipelines.any(|existing| existing.pipeline() == statement.pipeline()) {
        return Ok(());
    }
    context.runtime.spawn(async move {
        tokio::time::sleep(TRIAL).await;
        stop.store(true, Ordering::Relaxed);
    });
    job.try_out(&session, statement).or_else(|error| {
        if error.kind == ErrorKind::Cancelled { Ok(()) } else { Err(for_pipeline(error)) }
    })
}

impl PipelineRun {
    /// Runs the pipeline once, and returns whether its input has ended.
    fn attempt(&self, context: &ServerContext) -> Result<bool> {
        let Self { entry, statement, status, stop, table } = self;
        let mut session =
            context.session(context.settings.each.clone(), Arc::default(), context.catalog())?;
        let options = Options {
            status: Some(status.clone()),
            ..options(context, &session, statement, Some(entry))?
        };
        let name = fold_name(&entry.name);
        let notify = move |notice: Message| tracing::warn!("pipeline {name}: {notice}");
        let target = session.planner(Extent::Sample)?.target(statement)?;
        *lock(table) = target.map(|target| target.folder.clone());
        Ok(StreamJob::new(options, &mut session, stop.flag(), Arc::new(notify))?
            .run(&session, statement)?
            .has_ended)
    }

    /// Runs the pipeline until it ends or is stopped, and retries it after each failure.
    fn keep_running(&self, context: &ServerContext) {
        let name = fold_name(&self.entry.name);
        let mut failures = 0;
        while !self.stop.is_set() {
            tracing::debug!("pipeline {name} starts");
            let started = Instant::now();
            let error = match guard(|| self.attempt(context)) {
                Ok(true) => {
                    lock(&self.status).state = "ended";
                    break;
                }
                Err(error) if error.kind != ErrorKind::Cancelled => summary(&for_pipeline(error)),
                _ => break,
            };
            failures = if started.elapsed() > 2 * MAX_WAIT { 1 } else { failures + 1 };
            tracing::warn!("pipeline {name}: {error}");
            {
                let mut status = lock(&self.status);
                status.state = "retrying";
                status.error = Some(error);
                status.lag = None;
            }
            context.pause(back_off(failures).min(MAX_WAIT), &self.stop);
        }
        tracing::debug!("pipeline {name} has stopped");
    }
}
