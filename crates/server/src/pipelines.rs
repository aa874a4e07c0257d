//! The database's pipelines: a thread for each, started and stopped as the catalog says.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use thence_engine::tables::Status;
use thence_engine::{Catalog, Session};
use thence_error::{Error, ErrorKind, Result, guard, lock};
use thence_files::input::{Extent, fold_name};
use thence_files::output::{Target, WriteOptions};
use thence_live::{Options, Output, Pipeline, StreamJob, duration};
use thence_parser::Statement;
use thence_store::{Entry, Object};

use crate::{Server, TICK, back_off, summary};

/// `CREATE PIPELINE` waits this long for a broker or a first row, and then assumes that all is
/// well.
const TRIAL: Duration = Duration::from_secs(5);
/// No pipeline waits longer than this between two tries.
const MAX_WAIT: Duration = Duration::from_secs(30);

/// What a pipeline's thread shares with the supervisor.
#[derive(Clone, Default)]
struct Control {
    stop: Arc<AtomicBool>,
    /// The folder of the table that it is writing to.
    table: Arc<Mutex<Option<String>>>,
}

struct Worker {
    entry: Entry,
    control: Control,
    thread: Option<JoinHandle<()>>,
}

/// The workers and statuses of the pipelines, by case-folded name.
#[derive(Default)]
pub struct Pipelines {
    workers: Mutex<BTreeMap<String, Worker>>,
    statuses: Mutex<BTreeMap<String, Arc<Mutex<Status>>>>,
}

impl Pipelines {
    pub fn status(&self, name: &str) -> Option<Status> {
        lock(&self.statuses).get(&fold_name(name)).map(|status| lock(status).clone())
    }

    pub fn all(&self) -> Vec<(String, Status)> {
        lock(&self.statuses)
            .iter()
            .map(|(name, status)| (name.clone(), lock(status).clone()))
            .collect()
    }
}

/// Builds a pipeline's stream options. `stored` is its catalog entry, or `None` if it is only being
/// checked, in which case no late or rejected rows are kept.
fn options(
    server: &Server,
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
        let folder = server.settings.db.join("pipelines");
        if !thence_storage::object::is_remote(&folder) {
            std::fs::create_dir_all(&folder)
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
fn for_pipeline(mut error: Error) -> Error {
    let hint = match error.kind {
        ErrorKind::Late => "a pipeline drops and keeps late rows WITH (late = 'drop')",
        ErrorKind::Usage => {
            "a pipeline starts again from the first row WITH (checkpoint = 'a new name')"
        }
        _ => return error,
    };
    let help = error.help.take().into_iter().chain([hint.to_owned()]);
    error.help(help.collect::<Vec<_>>().join("\n"))
}

/// Tries a pipeline out, and fails if it could not run.
pub fn check(server: &Server, statement: &Statement, catalog: Catalog) -> Result<()> {
    let mut session = server.session(server.settings.each.clone(), Arc::default(), catalog)?;
    let stop = Arc::<AtomicBool>::default();
    let job = StreamJob::new(
        options(server, &session, statement, None)?,
        &mut session,
        stop.clone(),
        Arc::new(|_| {}),
    )?;
    // A pipeline that only gets new options keeps the types that it has.
    let stored = server.database.stored()?;
    let mut existing_pipelines = stored
        .entries
        .all(Object::Pipeline)
        .filter_map(|entry| stored.statement(Object::Pipeline, &entry.name));
    if existing_pipelines.any(|existing| existing.pipeline() == statement.pipeline()) {
        return Ok(());
    }
    tokio::spawn(async move {
        tokio::time::sleep(TRIAL).await;
        stop.store(true, Ordering::Relaxed);
    });
    job.try_out(&session, statement).or_else(|error| {
        if error.kind == ErrorKind::Cancelled { Ok(()) } else { Err(for_pipeline(error)) }
    })
}

/// Runs a pipeline once, and returns whether its input has ended.
fn attempt(
    server: &Server,
    (entry, statement): (&Entry, &Statement),
    control: &Control,
    status: &Arc<Mutex<Status>>,
) -> Result<bool> {
    let mut session =
        server.session(server.settings.each.clone(), Arc::default(), server.catalog())?;
    let options = Options {
        status: Some(status.clone()),
        ..options(server, &session, statement, Some(entry))?
    };
    let name = fold_name(&entry.name);
    let notify = move |notice: &str| tracing::warn!("pipeline {name}: {notice}");
    let table = session.planner(Extent::Sample)?.target(statement)?;
    *lock(&control.table) = table.map(|table| table.folder.clone());
    Ok(StreamJob::new(options, &mut session, control.stop.clone(), Arc::new(notify))?
        .run(&session, statement)?
        .has_ended)
}

/// Runs a pipeline until it ends or is stopped, and retries it after each failure.
fn run(
    server: &Server,
    pipeline: (&Entry, &Statement),
    control: &Control,
    status: &Arc<Mutex<Status>>,
) {
    let stop = &control.stop;
    let mut failures = 0;
    while !stop.load(Ordering::Relaxed) {
        let started = Instant::now();
        let error = match guard(|| attempt(server, pipeline, control, status)) {
            Ok(true) => return lock(status).state = "ended",
            Err(error) if error.kind != ErrorKind::Cancelled => summary(&for_pipeline(error)),
            _ => return,
        };
        failures = if started.elapsed() > 2 * MAX_WAIT { 1 } else { failures + 1 };
        tracing::warn!("pipeline {}: {error}", fold_name(&pipeline.0.name));
        {
            let mut status = lock(status);
            status.state = "retrying";
            status.error = Some(error);
            status.lag = None;
        }
        let again = Instant::now() + back_off(failures).min(MAX_WAIT);
        while Instant::now() < again && !stop.load(Ordering::Relaxed) {
            std::thread::sleep(TICK);
        }
    }
}

/// Starts and stops pipelines to match the catalog. Each one that stops has committed what it had.
pub fn follow(server: &Arc<Server>) {
    let Pipelines { workers, statuses } = &server.pipelines;
    let mut workers = lock(workers);
    let stored = server.database.stored().ok();
    let stored = match stored {
        _ if *server.is_draining.borrow() => None,
        None => return,
        stored => stored,
    };
    let wanted = |name: &str| stored.as_ref()?.entry(Object::Pipeline, name);
    // An idle pipeline would not notice that its table has been dropped or replaced.
    let has_lost_table = |worker: &Worker| {
        let mut tables = stored.iter().flat_map(|stored| stored.entries.all(Object::Table));
        let folder = lock(&worker.control.table);
        folder.as_ref().is_some_and(|folder| !tables.any(|table| table.folder == *folder))
    };
    let is_stale = |name: &String, worker: &mut Worker| {
        wanted(name) != Some(&worker.entry) || has_lost_table(worker)
    };
    let stale: Vec<_> = workers.extract_if(.., is_stale).collect();
    stale
        .iter()
        .for_each(|stale_worker| stale_worker.1.control.stop.store(true, Ordering::Relaxed));
    stale
        .into_iter()
        .filter_map(|stale_worker| stale_worker.1.thread)
        .for_each(|thread| _ = thread.join());
    lock(statuses).retain(|name, _| wanted(name).is_some());

    let Some(stored) = &stored else { return };
    for entry in stored.entries.all(Object::Pipeline) {
        let name = fold_name(&entry.name);
        let Some(statement) = stored
            .statement(Object::Pipeline, &name)
            .filter(|_| !workers.contains_key(&name))
            .cloned()
        else {
            continue;
        };
        let status = lock(statuses).entry(name.clone()).or_default().clone();
        {
            let mut status = lock(&status);
            status.state = if entry.is_paused { "paused" } else { "starting" };
            status.lag = None;
        }
        let control = Control::default();
        let thread_entry = entry.clone();
        let shared = control.clone();
        if let Ok(thread) = (!entry.is_paused)
            .then(|| {
                server.spawn(move |server| {
                    run(&server, (&thread_entry, &statement), &shared, &status)
                })
            })
            .transpose()
        {
            workers.insert(name, Worker { entry: entry.clone(), control, thread });
        }
    }
}

/// Polls the catalog until shutdown, since another process may change its pipelines too.
pub fn supervise(server: Arc<Server>) {
    while !*server.is_draining.borrow() {
        follow(&server);
        std::thread::sleep(8 * TICK);
    }
    follow(&server);
}
