//! `thence cluster`, and the flag that sends a job to one.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use clap::{Args, Subcommand};
use thence_cluster::{Client, ExecutorSettings};
use thence_exchange::Cluster;
use thence_files::{Error, ErrorKind, Result};

use crate::arguments::{Limits, size};
use crate::serve::address;
use crate::{STACK_BYTES, note, say};

pub const EXAMPLES: &str = "\
Example:
  thence cluster scheduler &
  thence cluster executor --scheduler 127.0.0.1:50050 &
  thence sql --cluster 127.0.0.1:50050 -f job.sql -o out.parquet

A cluster has no authentication and no encryption. Whoever reaches its ports can read and write all
that its executors can, so keep it on a network where you trust every machine.";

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

/// With no address it is that in `THENCE_CLUSTER`. An empty one is none.
pub fn named(address: Option<String>) -> Result<Option<Arc<dyn Cluster>>> {
    let address = address.or(std::env::var("THENCE_CLUSTER").ok()).filter(|own| !own.is_empty());
    address.map(|own| Ok(Arc::new(Client::new(&own)?) as _)).transpose()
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
    },
    /// Run a scheduler's tasks
    Executor {
        #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50050")]
        scheduler: String,
        /// Where to listen. With a port, it takes the next one too
        #[arg(long, value_name = "HOST[:PORT]", default_value = "127.0.0.1", value_parser = |text: &str| address(text).or_else(|_| address(&format!("{text}:0"))))]
        bind: SocketAddr,
        /// What other machines call this one [default: the address of --bind]
        #[arg(long, value_name = "HOST")]
        advertise: Option<String>,
        #[command(flatten)]
        resources: Limits,
    },
}

fn warn_unless_local(address: IpAddr) {
    if !address.is_loopback() {
        note(
            "there is no authentication: whoever reaches this port can read and write all that the executors can",
        );
    }
}

pub fn run(role: Role) -> Result<()> {
    match role {
        Role::Scheduler { bind, broadcast } => {
            warn_unless_local(bind.ip());
            thence_cluster::scheduler(bind, broadcast as u64, |own| {
                say(format_args!("scheduler listening on {own}"))
            })
        }
        Role::Executor { bind, advertise: None, .. } if bind.ip().is_unspecified() => {
            Err(Error::new(ErrorKind::Usage, format!("other machines cannot reach {}", bind.ip()))
                .help("name this one with --advertise HOST"))
        }
        Role::Executor { scheduler, bind, advertise, resources } => {
            warn_unless_local(bind.ip());
            let advertise = advertise.unwrap_or(
                bind.to_string().rsplit_once(':').map(|own| own.0.to_owned()).unwrap_or_default(),
            );
            let settings = ExecutorSettings {
                scheduler,
                bind: bind.ip(),
                port: bind.port(),
                advertise,
                resources: resources.into(),
                stack_bytes: STACK_BYTES,
            };
            thence_cluster::executor(settings, |own| {
                say(format_args!("executor listening on {own}"))
            })
        }
    }
}
