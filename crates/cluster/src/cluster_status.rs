//! The status that a scheduler reports. Every client and executor asks for it first.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use thence_error::{Error, ErrorKind, Result};

use crate::dial::{Address, Dialer, patiently};
use crate::{PATIENCE, RELEASE, mismatch};

pub const PATH: &str = "/thence";

#[derive(Serialize, Deserialize)]
pub struct ClusterStatus {
    pub release: String,
    pub executors: usize,
    /// Each task reads a join's right side for itself if that has at most this many bytes.
    pub broadcast: u64,
    /// The ids of the jobs that have [stalled](crate::stalls).
    pub stalled: Vec<String>,
}

/// The body of the response to a request that is not let in.
#[derive(Serialize, Deserialize)]
pub struct GateRefusal {
    pub refused: String,
    pub help: String,
}

fn unreachable(scheduler: &Address, cause: Error) -> Error {
    let message = format!("cannot reach the scheduler at {scheduler}: {}", cause.message);
    let help = cause
        .help
        .as_deref()
        .unwrap_or("start one with thence cluster scheduler, or check its address");
    Error::new(cause.kind, message).help(help)
}

/// Asks for the cluster's status, and polls briefly while `is_early` holds for the answer, since
/// processes that start together come up in any order.
pub async fn ask_soon(
    dialer: &Dialer,
    scheduler: &Address,
    is_early: fn(&Result<ClusterStatus>) -> bool,
) -> Result<ClusterStatus> {
    let started = Instant::now();
    loop {
        let answer = ask(dialer, scheduler).await;
        if !is_early(&answer) || started.elapsed() > PATIENCE / 4 {
            return answer;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// Asks once for the cluster's status. Fails unless the other end is a scheduler of the same
/// release, which lets this process in.
async fn ask(dialer: &Dialer, scheduler: &Address) -> Result<ClusterStatus> {
    let failed = |cause: String| Error::new(ErrorKind::Io, cause);
    let answer = patiently(dialer.get(scheduler, PATH)).await;
    let body = answer.map_err(failed).flatten().map_err(|cause| unreachable(scheduler, cause))?;
    if let Ok(GateRefusal { refused, help }) = serde_json::from_slice(&body) {
        let message = format!("the scheduler at {scheduler} refuses this process: {refused}");
        return Err(Error::new(ErrorKind::Denied, message).help(help));
    }
    let status: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    match status["release"].as_str() {
        Some(theirs) if theirs != RELEASE => Err(mismatch("the scheduler", theirs)),
        _ => serde_json::from_value(status)
            .map_err(|_| unreachable(scheduler, failed("something else answers there".to_owned()))),
    }
}
