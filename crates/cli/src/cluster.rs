//! `thence cluster`: runs a scheduler or an executor.

#![cfg_attr(not(feature = "cluster"), allow(unused))]

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand, ValueHint};
use thence_access::tls::Identity;
#[cfg(feature = "cluster")]
use thence_cluster::{ExecutorSettings, Security};
use thence_error::{Error, ErrorKind, Result};
use thence_runtime::STACK_BYTES;
use thence_runtime::quantities::parse_size;

use crate::flags::{ResourceFlags, address};
use crate::interrupt;
use crate::terminal::say;

pub const EXAMPLES: &str = "\
Example:
  thence cluster scheduler &
  thence cluster executor --scheduler 127.0.0.1:50050 &
  thence sql --cluster 127.0.0.1:50050 -f job.sql -o out.parquet

On loopback, a cluster lets in only the user who started it. Any other address needs --secret-file,
--tls-cert and --tls-key. A client then names the secret's file in THENCE_CLUSTER_SECRET_FILE, and any
authority of your own in THENCE_CLUSTER_TLS_CA.";

#[derive(Args)]
#[command(next_help_heading = "Access")]
pub struct AccessFlags {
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
impl AccessFlags {
    fn security(self) -> Option<Security> {
        let identity = Identity { certificate: self.tls_cert?, key: self.tls_key? };
        Some(Security { secret: self.secret_file?, identity, authorities: self.tls_ca })
    }
}

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Take jobs, and hand their tasks to executors
    Scheduler {
        /// Where to listen
        #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50050", value_parser = address)]
        bind: SocketAddr,
        /// Each task reads a join's right side for itself if that is smaller than this
        #[arg(long, value_name = "SIZE", default_value = "64MB", value_parser = |text: &str| if text == "0" { Ok(0) } else { parse_size(text) })]
        broadcast: usize,
        #[command(flatten)]
        access: Box<AccessFlags>,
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
        resources: ResourceFlags,
        #[command(flatten)]
        access: Box<AccessFlags>,
    },
}

#[cfg(not(feature = "cluster"))]
pub fn run(_: ClusterCommand) -> Result<()> {
    Err(thence_error::missing_feature("cluster", "cluster"))
}

#[cfg(feature = "cluster")]
pub fn run(role: ClusterCommand) -> Result<()> {
    match role {
        ClusterCommand::Scheduler { bind, broadcast, access } => {
            thence_cluster::scheduler(bind, access.security(), broadcast as u64, |address| {
                say(format_args!("scheduler listening on {address}"))
            })
        }
        ClusterCommand::Executor { bind, advertise: None, .. } if bind.ip().is_unspecified() => {
            Err(Error::new(ErrorKind::Usage, format!("other machines cannot reach {}", bind.ip()))
                .help("name this one with --advertise HOST"))
        }
        ClusterCommand::Executor { scheduler, bind, advertise, resources, access } => {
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
