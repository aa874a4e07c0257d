//! Jobs on Apache Ballista, which schedules their tasks, moves their packets and runs lost tasks
//! again.
//!
//! To Ballista a job is a tree of [one operator](stage), with a hash shuffle between each two, and
//! a row is a packet. What a stage computes is in [`thence_engine::perform`].
//!
//! Ballista lets anyone in, so it is given no socket of its own. Each process listens at a
//! [`gate`], and reaches the others by [`dial`].
//!
//! This crate is internal to thence, and its interface may change in any release.

mod client;
mod cluster_status;
mod dial;
mod engine;
mod executor;
mod fetch;
mod gate;
mod leases;
mod relay;
mod scheduler;
mod slots;
mod stage;
mod stalls;
mod tasks;
#[cfg(test)]
mod tests;

use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use thence_error::{Error, ErrorKind, Result};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;

pub use self::client::Client;
pub use self::executor::{ExecutorSettings, executor};
pub use self::gate::Security;
pub use self::scheduler::scheduler;

/// This process's version. Executors plan for themselves, so all must be one release.
const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// The largest message between processes. A task's message contains the query spec.
const MESSAGE_BYTES: usize = 256 << 20;
/// An executor that has been silent for this many seconds is lost.
const SILENCE: u64 = 10;
const PATIENCE: Duration = Duration::from_secs(SILENCE);
const HEARTBEAT: Duration = Duration::from_secs(1);
/// An executor stops when this many heartbeats in a row have failed.
const MISSED_HEARTBEATS: u32 = 5;

fn runtime(threads: usize, stack_bytes: usize) -> Result<Runtime> {
    let built = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_stack_size(stack_bytes)
        .enable_all()
        .build();
    built.map_err(|cause| Error::io("start a thread", cause))
}

fn mismatch(who: &str, theirs: &str) -> Error {
    Error::new(
        ErrorKind::Usage,
        format!("{who} has version {theirs} of thence, and this process {RELEASE}"),
    )
    .help("run the same version on every machine")
}

/// Has the kernel send at once, and end the connection some minutes after the other machine has
/// gone.
fn keep_alive(socket: &TcpStream) {
    _ = socket.set_nodelay(true);
    let probes = TcpKeepalive::new().with_time(6 * PATIENCE).with_interval(3 * PATIENCE);
    _ = SockRef::from(socket).set_tcp_keepalive(&probes);
}
