//! `thence serve`: turns its flags into the server's settings, and runs it until a signal.

#![cfg_attr(not(feature = "server"), allow(unused))]

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueHint};
use thence_access::tls::Identity;
use thence_error::Result;
use thence_live::duration;
use thence_runtime::quantities::parse_size;
use thence_runtime::{Resources, STACK_BYTES};
use thence_storage::{Sandbox, SandboxPaths};

use crate::flags::{ClusterFlag, ResourceFlags, address};
use crate::interrupt;

pub const EXAMPLES: &str = "\
Examples:
  On this machine, with the files in one folder:
    thence serve --db db --allow-read data
    psql -h 127.0.0.1 -p 5433 thence

  For a team:
    thence serve --db db --pg 0.0.0.0:5433 --http 0.0.0.0:8443 \\
        --credentials users.txt --tls-cert cert.pem --tls-key key.pem";

#[derive(Args)]
pub struct ServeCommand {
    /// The folder of the database
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    db: PathBuf,
    /// Where Postgres clients connect
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:5433", value_parser = address)]
    pg: SocketAddr,
    /// Where HTTP and the console are
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8080", value_parser = address)]
    http: SocketAddr,
    /// The time between two looks for moves, reloads and retention that are due
    #[arg(long, value_name = "D", default_value = "5s", value_parser = duration)]
    maintain_every: Duration,

    /// Who may connect: lines of NAME read|write SECRET [default: only you, on this machine]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = "Access")]
    credentials: Option<PathBuf>,
    /// A certificate chain in PEM. With it, both ports take only TLS
    #[arg(long, value_name = "FILE", requires = "tls_key", value_hint = ValueHint::FilePath, help_heading = "Access")]
    tls_cert: Option<PathBuf>,
    /// Its private key in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert", value_hint = ValueHint::FilePath, help_heading = "Access")]
    tls_key: Option<PathBuf>,
    /// A file or folder that SQL may read
    #[arg(long, value_name = "DIR", value_hint = ValueHint::AnyPath, help_heading = "Access")]
    allow_read: Vec<PathBuf>,
    /// A folder that SQL may read, and COPY may write
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, help_heading = "Access")]
    allow_write: Vec<PathBuf>,
    /// A broker that pipelines may read, as their sources name it
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', help_heading = "Access")]
    allow_kafka: Vec<String>,
    /// Another name for a server on loopback, such as that of a proxy before it
    #[arg(long, value_name = "NAME", help_heading = "Access")]
    allow_host: Vec<String>,

    /// The largest HTTP body or Postgres message
    #[arg(long, value_name = "SIZE", default_value = "64MB", value_parser = parse_size, help_heading = "Resources")]
    max_body: usize,
    /// Connections at once, on each port
    #[arg(long, value_name = "N", default_value = "200", value_parser = clap::value_parser!(u16).range(1..), help_heading = "Resources")]
    max_connections: u16,
    /// Stop a statement after this long; 0 is never
    #[arg(long, value_name = "D", default_value = "5m", value_parser = duration, help_heading = "Resources")]
    query_timeout: Duration,
    /// What one statement, pipeline or task holds before it spills [default: an eighth of --memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "Resources")]
    query_memory: Option<usize>,
    #[command(flatten)]
    resources: ResourceFlags,
    #[command(flatten)]
    cluster: ClusterFlag,
}

#[cfg(not(feature = "server"))]
pub fn run(_: ServeCommand) -> Result<()> {
    Err(thence_error::missing_feature("server", "server"))
}

#[cfg(feature = "server")]
pub fn run(arguments: ServeCommand) -> Result<()> {
    let ServeCommand { db, credentials, tls_cert, tls_key, allow_read, allow_write, .. } =
        arguments;
    let private: Vec<_> =
        [&credentials, &tls_key].into_iter().flatten().chain([&db]).cloned().collect();
    let paths = SandboxPaths { readable: &allow_read, writable: &allow_write, private: &private };
    let sandbox = Sandbox::new(paths, arguments.allow_kafka)?;
    let resources = Resources { sandbox: Some(Arc::new(sandbox)), ..arguments.resources.into() };
    let settings = thence_server::ServerSettings {
        db,
        pg: arguments.pg,
        http: arguments.http,
        maintain_every: arguments.maintain_every,
        credentials,
        tls: tls_cert.zip(tls_key).map(|(certificate, key)| Identity { certificate, key }),
        hosts: arguments.allow_host,
        cluster: arguments.cluster.cluster()?,
        max_body: arguments.max_body,
        max_connections: arguments.max_connections.into(),
        timeout: Some(arguments.query_timeout).filter(|timeout| !timeout.is_zero()),
        each: resources
            .within(arguments.query_memory.unwrap_or(resources.memory / 8), resources.workers),
        whole: resources,
        stack_bytes: STACK_BYTES,
    };
    interrupt::stops(|stop| thence_server::Service::bind(settings)?.run(stop))
}
