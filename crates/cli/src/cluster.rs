//! `thence cluster`, and the flag that sends a job to one.

#![cfg_attr(not(feature = "cluster"), allow(unused))]

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use clap::{Args, Subcommand, ValueHint};
use thence_access::tls::Identity;
#[cfg(feature = "cluster")]
use thence_cluster::{Client, ExecutorSettings, Security};
use thence_error::{Error, ErrorKind, Result};
use thence_exchange::Cluster;

use crate::arguments::{Limits, size};
use crate::serve::address;
use crate::{STACK_BYTES, interrupt, say};

pub const EXAMPLES: &str = "\
Example:
  thence cluster scheduler &
  thence cluster executor --scheduler 127.0.0.1:50050 &
  thence sql --cluster 127.0.0.1:50050 -f job.sql -o out.parquet

On loopback, a cluster lets in only the user who started it. Any other address needs --secret-file,
--tls-cert and --tls-key. A client then names the secret's file in THENCE_CLUSTER_SECRET_FILE, and any
authority of your own in THENCE_CLUSTER_TLS_CA.";

#[derive(Args, Clone)]
pub struct Where {
    /// Run on the executors of this scheduler [default: THENCE_CLUSTER, or else this machine]
    #[arg(long, value_name = "HOST:PORT", help_heading = "Resources")]
    cluster: Option<String>,
}

impl Where {
    pub fn cluster(&self) -> Result<Option<Arc<dyn Cluster>>> {
        named(self.cluster.clone())
    }
}

/// Returns a client for the scheduler at `address`, or else at `THENCE_CLUSTER`. An empty address
/// means no cluster.
pub fn named(address: Option<String>) -> Result<Option<Arc<dyn Cluster>>> {
    let address =
        address.or(std::env::var("THENCE_CLUSTER").ok()).filter(|address| !address.is_empty());
    address.as_deref().map(connect).transpose()
}

#[cfg(feature = "cluster")]
fn connect(address: &str) -> Result<Arc<dyn Cluster>> {
    Ok(Arc::new(Client::new(address)?))
}

#[cfg(not(feature = "cluster"))]
fn connect(_: &str) -> Result<Arc<dyn Cluster>> {
    Err(thence_error::missing_feature("cluster", "cluster"))
}

#[derive(Args)]
#[command(next_help_heading = "Access")]
pub struct Access {
    /// A file with the secret that every process of the cluster shows [default: let in only you, on this machine]
    #[arg(long, value_name = "FILE", requires_all = ["tls_cert", "tls_key"], value_hint = ValueHint::FilePath)]
    secret_file: Option<PathBuf>,
    /// A certificate chain in PEM
    #[arg(long, value_name = "FILE", requires = "secret_file", value_hint = ValueHint::FilePath)]
    tls_cert: Option<PathBuf>,
    /// Its private key in PEM
    #[arg(long, value_name = "FILE", requires = "secret_file", value_hint = ValueHint::FilePath)]
    tls_key: Option<PathBuf>,
    /// The authority that signed the cluster's certificates, in PEM [default: those of the system]
    #[arg(long, value_name = "FILE", requires = "secret_file", value_hint = ValueHint::FilePath)]
    tls_ca: Option<PathBuf>,
}

#[cfg(feature = "cluster")]
impl Access {
    fn security(self) -> Option<Security> {
        let identity = Identity { certificate: self.tls_cert?, key: self.tls_key? };
        Some(Security { secret: self.secret_file?, identity, authorities: self.tls_ca })
    }
}

#[derive(Subcommand)]
pub enum Role {
    /// Take jobs, and hand their tasks to executors
    Scheduler {
        /// Where to listen
        #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50050", value_parser = address)]
        bind: SocketAddr,
        /// Each task reads a join's right side for itself if that is smaller than this
        #[arg(long, value_name = "SIZE", default_value = "64MB", value_parser = |text: &str| if text == "0" { Ok(0) } else { size(text) })]
        broadcast: usize,
        #[command(flatten)]
        access: Box<Access>,
    },
    /// Run a scheduler's tasks
    Executor {
        #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50050")]
        scheduler: String,
        /// Where to listen. With no port, it takes a free one
        #[arg(long, value_name = "HOST[:PORT]", default_value = "127.0.0.1", value_parser = |text: &str| address(text).or_else(|_| address(&format!("{text}:0"))))]
        bind: SocketAddr,
        /// What other machines call this one [default: the address of --bind]
        #[arg(long, value_name = "HOST")]
        advertise: Option<String>,
        #[command(flatten)]
        resources: Limits,
        #[command(flatten)]
        access: Box<Access>,
    },
}

#[cfg(not(feature = "cluster"))]
pub fn run(_: Role) -> Result<()> {
    Err(thence_error::missing_feature("cluster", "cluster"))
}

#[cfg(feature = "cluster")]
pub fn run(role: Role) -> Result<()> {
    match role {
        Role::Scheduler { bind, broadcast, access } => {
            thence_cluster::scheduler(bind, access.security(), broadcast as u64, |address| {
                say(format_args!("scheduler listening on {address}"))
            })
        }
        Role::Executor { bind, advertise: None, .. } if bind.ip().is_unspecified() => {
            Err(Error::new(ErrorKind::Usage, format!("other machines cannot reach {}", bind.ip()))
                .help("name this one with --advertise HOST"))
        }
        Role::Executor { scheduler, bind, advertise, resources, access } => {
            let advertise = advertise.unwrap_or(
                bind.to_string()
                    .rsplit_once(':')
                    .map(|host_and_port| host_and_port.0.to_owned())
                    .unwrap_or_default(),
            );
            let settings = ExecutorSettings {
                scheduler,
                bind,
                security: access.security(),
                advertise,
                resources: resources.into(),
                stack_bytes: STACK_BYTES,
            };
            let is_up = |name: &str| say(format_args!("executor listening on {name}"));
            interrupt::stops(|stop| thence_cluster::executor(settings, stop, is_up))
        }
    }
}
