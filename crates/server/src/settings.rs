//! The server's configuration.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use thence_runtime::Resources;

/// What the flags of `thence serve` choose.
pub struct ServerSettings {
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
