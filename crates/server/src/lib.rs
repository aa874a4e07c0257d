//! The server: one process that answers queries, ingests rows and maintains its tables.
//!
//! ```text
//! pg ───┐                                  pipelines   a thread for each
//!       ├─ running   a thread for each
//! http ─┘            statement             maintenance one thread seals, and one does the rest
//! ```
//!
//! Sockets belong to a few asynchronous threads, which never run SQL. All durable state is in the
//! database's folder, so the server is one more writer of it, and `kill -9` loses nothing.
//!
//! This crate is internal to thence, and its interface may change in any release.

mod access;
mod codes;
mod http;
mod listener;
mod maintenance;
mod metrics;
mod pg;
mod pipelines;
mod running;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use thence_engine::tables::{Database, Status, Watch};
use thence_engine::{Catalog, Session};
use thence_error::{Error, ErrorKind, Result};
use thence_parser::Statement;
use thence_runtime::{Pool, Resources};
use tokio::sync::watch;

use self::access::Access;
use self::listener::Listener;
use self::maintenance::MaintenanceState;
use self::metrics::Metrics;
use self::pipelines::Pipelines;
use self::running::Statements;

/// How long running work has to finish after a signal to stop.
const DRAIN: Duration = Duration::from_secs(20);
/// The polling interval of threads that wait.
const TICK: Duration = Duration::from_millis(25);

/// The server's configuration.
pub struct Settings {
    pub db: PathBuf,
    pub pg: SocketAddr,
    pub http: SocketAddr,
    pub maintain_every: Duration,
    pub credentials: Option<PathBuf>,
    pub tls: Option<thence_access::tls::Identity>,
    pub hosts: Vec<String>,
    /// The cluster on which maintenance tasks build their segments, if not in this process.
    pub cluster: Option<Arc<dyn thence_exchange::Cluster>>,
    pub max_body: usize,
    pub max_connections: usize,
    pub timeout: Option<Duration>,
    /// The resource limits of the whole process.
    pub whole: Resources,
    /// The resource limits of one statement, pipeline or task.
    pub each: Resources,
    pub stack_bytes: usize,
}

/// The state that all connections and background threads share.
struct Server {
    settings: Settings,
    database: Arc<Database>,
    access: Access,
    statements: Statements,
    requests: http::Requests,
    pipelines: Pipelines,
    maintenance_state: MaintenanceState,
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

    /// Returns a catalog that sees the database, and has no definitions of its own.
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

    /// Completes once the server starts to shut down.
    async fn draining(&self) {
        _ = self.is_draining.subscribe().wait_for(|is_draining| *is_draining).await;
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
        self.0.upgrade().map(|server| server.maintenance_state.pending(folder)).unwrap_or_default()
    }
}

/// Returns how long to wait after this many consecutive failures.
fn back_off(failures: u32) -> Duration {
    Duration::from_secs(1 << failures.saturating_sub(1).min(8))
}

/// Formats an error on one line, without the text of its query, which may hold a password.
fn summary(error: &Error) -> String {
    let place = Some(error.place.to_string())
        .filter(|place| !place.is_empty())
        .map(|place| format!(" ({place})"));
    format!(
        "{}{}{}",
        error.message,
        place.unwrap_or_default(),
        error
            .help
            .as_ref()
            .map(|help| format!("; {}", help.replace('\n', "; ")))
            .unwrap_or_default()
    )
}

fn shutting_down() -> Error {
    codes::coded(ErrorKind::Cancelled, codes::SHUTDOWN, "the server is shutting down")
}

/// Runs the server. Returns once `stop` has been set, and running work has finished.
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
    let (pipelines, maintenance_state, is_draining) = Default::default();
    let statements = Statements::new(settings.whole.workers);
    let metrics = Metrics::new([pg.slots.clone(), web.slots.clone()]);
    let server = Arc::new(Server {
        settings,
        database,
        access,
        statements,
        requests: http::Requests::default(),
        pipelines,
        maintenance_state,
        metrics,
        is_draining,
    });
    _ = server.database.watch.set(Arc::new(Watcher(Arc::downgrade(&server))));
    let threads = [
        server.spawn(pipelines::supervise)?,
        server.spawn(|server| maintenance::work(&server, true))?,
        server.spawn(|server| maintenance::work(&server, false))?,
    ];

    let scheme = if server.access.tls.is_some() { "https" } else { "http" };
    if let Some(file) = server.access.token_file() {
        tracing::info!("the password and token is in {}", file.display());
    }
    tracing::info!(
        "listening on postgresql://{}/thence and {scheme}://{}/",
        pg.address,
        web.address
    );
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
        tracing::info!("draining");
        server.is_draining.send_replace(true);
        server.maintenance_state.stop();
        let mut closed = futures::future::join_all(ports);
        if tokio::time::timeout(DRAIN, &mut closed).await.is_err() {
            server.statements.cancel_all(&shutting_down());
            _ = tokio::time::timeout(Duration::from_secs(2), closed).await;
        }
    });
    threads.into_iter().for_each(|thread| _ = thread.join());
    runtime.shutdown_background();
    // A task may still hold the server when the process exits.
    server.access.token().into_iter().for_each(thence_access::Token::remove_file);
    tracing::info!("stopped");
    Ok(())
}
