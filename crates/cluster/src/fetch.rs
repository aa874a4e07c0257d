//! Serving a shuffle's packets, and reading them one sender's at a time.
//!
//! Ballista's own reader mixes the senders, and holds all that one has sent in memory.

use std::fs::File;
use std::io;
use std::io::{BufReader, Read};
use std::sync::Mutex;

use arrow::array::{AsArray, RecordBatch};
use arrow::ipc::reader::StreamReader;
use axum::extract::Path;
use axum::routing::MethodRouter;
use ballista_core::error::BallistaError;
use ballista_core::execution_plans::create_shuffle_path;
use ballista_core::serde::scheduler::PartitionLocation;
use http_body_util::BodyExt;
use hyper::StatusCode;
use thence_error::{Error, ErrorKind, Result, lock};
use thence_exchange::{Packets, ShuffleReader};
use tokio::runtime::Handle;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use crate::dial::{Address, Dialer, patiently};

pub const PATH: &str = "/thence/shuffles/{job}/{stage}/{partition}/{file}";
const CHUNK_BYTES: usize = 1 << 20;

/// Whether a job's id can be the name of its folder.
pub fn is_job_id(id: &str) -> bool {
    !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// The route that serves the shuffle files in an executor's folder, as they are.
pub fn route(folder: String) -> MethodRouter {
    axum::routing::post(
        async move |Path((job, stage, partition, file)): Path<(String, usize, usize, u64)>| {
            if !is_job_id(&job) {
                return Err(StatusCode::BAD_REQUEST);
            }
            let path =
                create_shuffle_path(&folder, &job.into(), stage, partition, Some(file), false);
            let path = path.map_err(|_| StatusCode::BAD_REQUEST)?;
            let file = tokio::fs::File::open(path).await.map_err(|_| StatusCode::NOT_FOUND)?;
            Ok(axum::body::Body::from_stream(ReaderStream::with_capacity(file, CHUNK_BYTES)))
        },
    )
}

/// Wraps a response's body as a blocking reader, for a thread outside the runtime.
fn download(body: tonic::body::Body, runtime: Handle) -> impl Read + Send {
    let chunks = futures::stream::try_unfold(body, |mut body| async move {
        match patiently(body.frame()).await.map_err(io::Error::other)? {
            Some(Ok(frame)) => Ok(Some((frame.into_data().unwrap_or_default(), body))),
            Some(Err(status)) => Err(io::Error::other(status.message().to_owned())),
            None => Ok(None),
        }
    });
    SyncIoBridge::new_with_handle(tokio_util::io::StreamReader::new(Box::pin(chunks)), runtime)
}

/// The executor that is reading a shuffle, whose own blocks are on its disk.
pub struct LocalExecutor {
    pub id: String,
    pub folder: String,
}

/// Reads one receiver's shuffle blocks: from disk if they are on this executor, or else over HTTP.
pub struct Shuffle {
    pub locations: Vec<PartitionLocation>,
    pub runtime: Handle,
    pub dialer: Dialer,
    /// `None` on a client.
    pub executor_context: Option<LocalExecutor>,
    /// The first sender whose packets could not be read, and why.
    pub lost: std::sync::Arc<Mutex<Option<BallistaError>>>,
}

impl Shuffle {
    fn file(&self, location: &PartitionLocation) -> Result<Box<dyn Read + Send>, String> {
        let PartitionLocation { executor_meta: sender, partition_id: id, file_id, .. } = location;
        if let Some(LocalExecutor { folder, .. }) =
            self.executor_context.as_ref().filter(|local| local.id == sender.id)
        {
            let path = location.path(folder).map_err(|cause| cause.to_string())?;
            return Ok(Box::new(BufReader::new(
                File::open(path).map_err(|cause| cause.to_string())?,
            )));
        }
        let file = file_id.unwrap_or_default();
        let path =
            format!("/thence/shuffles/{}/{}/{}/{file}", id.job_id, id.stage_id, id.partition_id);
        let request = async {
            let address = Address { host: sender.host.clone(), port: sender.port };
            let link = self.dialer.link(&address).map_err(|error| error.to_string())?;
            link.post(&path, Vec::new()).await
        };
        let body = self.runtime.block_on(patiently(request))??;
        Ok(Box::new(download(body, self.runtime.clone())))
    }
}

fn packets(batch: &RecordBatch) -> Vec<Result<arrow::buffer::Buffer>> {
    let column = batch.column(0).as_binary::<i64>();
    column
        .value_offsets()
        .windows(2)
        .map(|bounds| {
            Ok(column
                .values()
                .slice_with_length(bounds[0] as usize, (bounds[1] - bounds[0]) as usize))
        })
        .collect()
}

impl ShuffleReader for Shuffle {
    fn blocks(&self) -> Vec<u64> {
        self.locations
            .iter()
            .map(|location| location.partition_stats.num_bytes().unwrap_or(0))
            .collect()
    }

    fn open(&self, block: usize) -> Result<Packets> {
        let location = self.locations[block].clone();
        let lost = self.lost.clone();
        let file = self.file(&location);
        // A task fails, so that the scheduler has the packets made again. A client restarts the job
        // by itself.
        let is_client = self.executor_context.is_none();
        let lose = move |cause: String| {
            let PartitionLocation { executor_meta, partition_id, map_partition_id, .. } = &location;
            lock(&lost).get_or_insert(BallistaError::FetchFailed(
                executor_meta.id.clone(),
                partition_id.stage_id,
                *map_partition_id,
                cause.clone(),
            ));
            if !is_client {
                return Error::new(ErrorKind::Io, cause);
            }
            Error::new(
                ErrorKind::Io,
                format!("cannot fetch the job's result from the executors: {cause}"),
            )
            .help("check that this machine can reach the hosts that they advertise")
            .retryable(thence_error::Retry::LostJob)
        };
        let batches = StreamReader::try_new(file.map_err(&lose)?, None)
            .map_err(|cause| lose(cause.to_string()))?;
        Ok(Box::new(batches.flat_map(move |batch| match batch {
            Ok(batch) => packets(&batch),
            Err(cause) => vec![Err(lose(cause.to_string()))],
        })))
    }
}
