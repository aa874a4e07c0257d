//! Jobs on Apache Ballista, which schedules their tasks, moves their packets and runs lost ones again.
//!
//! To Ballista a job is a tree of [one operator](stage), with a hash shuffle between each two, and
//! a row is a packet. What a stage computes is in [`thence_sql::perform`].
//!
//! This crate is internal to thence, and its interface may change in any release.

mod client;
mod engine;
mod executor;
mod fetch;
mod scheduler;
mod slots;
mod stage;
mod stalls;

use std::io::{Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use thence_files::{Error, ErrorKind, Result};
use tokio::runtime::Runtime;

pub use self::client::Client;
pub use self::executor::{ExecutorSettings, executor};
pub use self::scheduler::scheduler;

/// Executors plan for themselves, so all must be one release.
const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// The largest message between processes. A task's has the job's brief in it.
const MESSAGE_BYTES: usize = 256 << 20;
/// An executor that has been silent for this many seconds is lost.
const SILENCE: u64 = 10;
const PATIENCE: Duration = Duration::from_secs(SILENCE);

/// What a scheduler says at `/thence`.
#[derive(Serialize, Deserialize)]
struct Census {
    release: String,
    executors: usize,
    broadcast: u64,
    /// The ids of the jobs that have [stalled](stalls).
    stalled: Vec<String>,
}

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

fn unreachable(scheduler: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot reach the scheduler at {scheduler}: {cause}"))
        .help("start one with thence cluster scheduler, or check its address")
}

/// Asks again for a moment while `is_early`, since processes that start together come up in any order.
fn census_soon(scheduler: &str, is_early: fn(&Result<Census>) -> bool) -> Result<Census> {
    let started = Instant::now();
    loop {
        match census(scheduler) {
            own if is_early(&own) && started.elapsed() < PATIENCE / 4 => {
                std::thread::sleep(Duration::from_millis(50));
            }
            own => return own,
        }
    }
}

/// It fails unless this is a scheduler of the same release.
fn census(scheduler: &str) -> Result<Census> {
    let ask = || {
        let connect = |own| TcpStream::connect_timeout(&own, PATIENCE / 2);
        let mut socket = scheduler
            .to_socket_addrs()?
            .map(connect)
            .reduce(std::io::Result::or)
            .unwrap_or(Err(std::io::ErrorKind::NotFound.into()))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.write_all(b"GET /thence HTTP/1.0\r\n\r\n")?;
        let mut answer = Vec::new();
        socket
            .take(1 << 16)
            .read_to_end(&mut answer)
            .map(|_| String::from_utf8_lossy(&answer).into_owned())
    };
    let answer = ask().map_err(|cause: std::io::Error| unreachable(scheduler, cause))?;
    let said: serde_json::Value = answer
        .split_once("\r\n\r\n")
        .and_then(|own| serde_json::from_str(own.1).ok())
        .unwrap_or_default();
    match said["release"].as_str() {
        Some(theirs) if theirs != RELEASE => Err(mismatch("the scheduler", theirs)),
        _ => serde_json::from_value(said)
            .map_err(|_| unreachable(scheduler, "something else answers there")),
    }
}
