//! One process that answers queries, takes rows and keeps its tables.
//!
//! ```text
//! pg ───┐                                  pipelines   a thread for each
//!       ├─ running   a thread for each
//! http ─┘            statement             upkeep      one thread seals, and one does the rest
//! ```
//!
//! Sockets belong to a few asynchronous threads, which never run SQL. All that lasts is in the
//! database's folder, so the server is one more writer of it, and `kill -9` loses nothing.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod access;
mod codes;
mod http;
mod listener;
mod metrics;
mod pg;
mod pipelines;
mod running;
mod upkeep;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use thence_files::{Error, ErrorKind, Pool, Resources, Result};
use thence_sql::tables::{Database, Status, Watch};
use thence_sql::{Catalog, Session, Statement};
use tokio::sync::watch;

use self::access::Access;
use self::listener::Listener;
use self::metrics::Metrics;
use self::pipelines::Pipelines;
use self::running::Statements;
use self::upkeep::Upkeep;

/// After a signal, what is running has this long to finish.
const DRAIN: Duration = Duration::from_secs(20);
/// Threads that wait look up this often.
const TICK: Duration = Duration::from_millis(25);

pub struct Settings {
    pub db: PathBuf,
    pub pg: SocketAddr,
    pub http: SocketAddr,
    pub maintain_every: Duration,
    pub credentials: Option<PathBuf>,
    pub tls: Option<thence_access::tls::Identity>,
    pub hosts: Vec<String>,
    /// Where tasks of upkeep build their segments, if not here.
    pub cluster: Option<Arc<dyn thence_exchange::Cluster>>,
    pub max_body: usize,
    pub max_connections: usize,
    pub timeout: Option<Duration>,
    /// For the process, and for one statement, pipeline or task.
    pub whole: Resources,
    pub each: Resources,
    pub stack_bytes: usize,
    pub log: fn(&str),
}

struct Server {
    settings: Settings,
    database: Arc<Database>,
    access: Access,
    statements: Statements,
    requests: http::Requests,
    pipelines: Pipelines,
    upkeep: Upkeep,
    metrics: Metrics,
    is_draining: watch::Sender<bool>,
}

impl Server {
    fn session(
        &self,
        resources: Resources,
        cancelled: Arc<AtomicBool>,
        catalog: Catalog,
    ) -> Result<Session> {
        let mut pool = Pool::new(resources)?;
        pool.cancelled = cancelled;
        Ok(Session::on(Arc::new(pool), Arc::default(), catalog))
    }

    /// One that sees the database, and has nothing of its own.
    fn catalog(&self) -> Catalog {
        Catalog::private(Some(self.database.clone()))
    }

    fn spawn(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Self>) + Send + 'static,
    ) -> Result<std::thread::JoinHandle<()>> {
        let server = self.clone();
        let builder = std::thread::Builder::new().stack_size(self.settings.stack_bytes);
        builder.spawn(move || work(server)).map_err(|cause| Error::io("start a thread", cause))
    }

    async fn draining(&self) {
        _ = self.is_draining.subscribe().wait_for(|own| *own).await;
    }
}

struct Watcher(Weak<Server>);

impl Watch for Watcher {
    fn pipeline(&self, name: &str) -> Option<Status> {
        self.0.upgrade()?.pipelines.status(name)
    }

    fn check(&self, pipeline: &Statement, catalog: Catalog) -> Result<()> {
        self.0.upgrade().map_or(Ok(()), |server| pipelines::check(&server, pipeline, catalog))
    }

    fn tasks(&self, folder: &str) -> Vec<(&'static str, &'static str, u32)> {
        self.0.upgrade().map(|own| own.upkeep.pending(folder)).unwrap_or_default()
    }
}

/// The wait after so many failures in a row.
fn back_off(failures: u32) -> Duration {
    Duration::from_secs(1 << failures.saturating_sub(1).min(8))
}

/// An error on one line, without the query that it is in, which may hold a password.
fn summary(error: &Error) -> String {
    let place =
        Some(error.place.to_string()).filter(|own| !own.is_empty()).map(|own| format!(" ({own})"));
    format!(
        "{}{}{}",
        error.message,
        place.unwrap_or_default(),
        error.help.as_ref().map(|own| format!("; {}", own.replace('\n', "; "))).unwrap_or_default()
    )
}

fn shutting_down() -> Error {
    codes::coded(ErrorKind::Cancelled, codes::SHUTDOWN, "the server is shutting down")
}

/// Returns once `stop` has been set, and what was running has finished.
pub fn serve(settings: Settings, stop: &AtomicBool) -> Result<()> {
    let access = Access::new(&settings)?;
    let database = Database::open(&settings.db, &settings.whole)?;
    database.stored()?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(settings.whole.workers.div_ceil(2).min(8))
        .max_blocking_threads(4 * settings.max_connections)
        .thread_stack_size(settings.stack_bytes)
        .enable_all()
        .build()
        .map_err(|cause| Error::io("start the server", cause))?;
    let listen =
        |address, flag| runtime.block_on(Listener::bind(address, flag, settings.max_connections));
    let pg = listen(settings.pg, "--pg")?;
    let web = listen(settings.http, "--http")?;
    let access = access.or_owner(web.address)?;
    let (pipelines, upkeep, is_draining) = Default::default();
    let statements = Statements::new(settings.whole.workers);
    let metrics = Metrics::new([pg.slots.clone(), web.slots.clone()]);
    let server = Arc::new(Server {
        settings,
        database,
        access,
        statements,
        requests: http::Requests::default(),
        pipelines,
        upkeep,
        metrics,
        is_draining,
    });
    _ = server.database.watch.set(Arc::new(Watcher(Arc::downgrade(&server))));
    let threads = [
        server.spawn(pipelines::supervise)?,
        server.spawn(|own| upkeep::work(&own, true))?,
        server.spawn(|own| upkeep::work(&own, false))?,
    ];

    let log = server.settings.log;
    let scheme = if server.access.tls.is_some() { "https" } else { "http" };
    if let Some(file) = server.access.token_file() {
        log(&format!("the password and token is in {}", file.display()));
    }
    log(&format!(
        "listening on postgresql://{}/thence and {scheme}://{}/",
        pg.address, web.address
    ));
    runtime.block_on(async {
        tokio::spawn(running::watch(server.clone()));
        let keys = Arc::<pg::Keys>::default();
        let ports = [
            tokio::spawn(pg.run(server.clone(), move |server, socket, visitor| {
                pg::serve(server, keys.clone(), socket, visitor)
            })),
            tokio::spawn(web.run(server.clone(), http::serve)),
        ];
        while !stop.load(Ordering::Relaxed) {
            tokio::time::sleep(TICK).await;
        }
        log("draining");
        server.is_draining.send_replace(true);
        server.upkeep.stop();
        let mut closed = futures::future::join_all(ports);
        if tokio::time::timeout(DRAIN, &mut closed).await.is_err() {
            server.statements.cancel_all(&shutting_down());
            _ = tokio::time::timeout(Duration::from_secs(2), closed).await;
        }
    });
    threads.into_iter().for_each(|own| _ = own.join());
    runtime.shutdown_background();
    // A task may still hold the server when the process exits.
    server.access.token().into_iter().for_each(thence_access::Token::remove_file);
    log("stopped");
    Ok(())
}
