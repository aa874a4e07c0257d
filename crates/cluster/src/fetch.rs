//! Reading a shuffle's packets, one sender's at a time.
//!
//! Ballista's own reader mixes the senders, and holds all that one has sent in memory.

use std::fs::File;
use std::sync::Mutex;

use arrow::array::{AsArray, RecordBatch};
use arrow::ipc::reader::StreamReader;
use ballista_core::client::BallistaClient;
use ballista_core::error::BallistaError;
use ballista_core::serde::scheduler::PartitionLocation;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::StreamExt;
use thence_exchange::{Packets, Post};
use thence_files::{Error, ErrorKind, Result, lock};
use tokio::runtime::Handle;

use crate::stage::PACKETS;
use crate::{MESSAGE_BYTES, PATIENCE};

/// How much a sender may have on its way.
const WINDOW: u32 = 4 << 20;

pub struct Shuffle {
    pub locations: Vec<PartitionLocation>,
    pub runtime: Handle,
    /// On an executor: its id, and the folder of its own files.
    pub home: Option<(String, String)>,
    /// The first sender whose packets could not be read, and why.
    pub lost: std::sync::Arc<Mutex<Option<BallistaError>>>,
}

impl Shuffle {
    async fn stream(
        &self,
        location: &PartitionLocation,
    ) -> Result<SendableRecordBatchStream, BallistaError> {
        let PartitionLocation { executor_meta: sender, partition_id, file_id, .. } = location;
        if let Some((_, folder)) = self.home.as_ref().filter(|own| own.0 == sender.id) {
            let batches =
                StreamReader::try_new_buffered(File::open(location.path(folder)?)?, None)?;
            let batches = futures::stream::iter(batches.map(|own| Ok(own?)));
            return Ok(Box::pin(RecordBatchStreamAdapter::new(PACKETS.clone(), batches)));
        }
        let mut client = BallistaClient::try_new(
            &sender.host,
            sender.port,
            MESSAGE_BYTES,
            false,
            None,
            1,
            0,
            WINDOW,
            WINDOW,
        )
        .await?;
        client.fetch_partition(&sender.id, partition_id, *file_id, location.layout(), false).await
    }
}

fn packets(batch: &RecordBatch) -> Vec<Result<arrow::buffer::Buffer>> {
    let all = batch.column(0).as_binary::<i64>();
    all.value_offsets()
        .windows(2)
        .map(|own| Ok(all.values().slice_with_length(own[0] as usize, (own[1] - own[0]) as usize)))
        .collect()
}

impl Post for Shuffle {
    fn bundles(&self) -> Vec<u64> {
        self.locations.iter().map(|own| own.partition_stats.num_bytes().unwrap_or(0)).collect()
    }

    fn open(&self, bundle: usize) -> Result<Packets> {
        let (location, runtime, lost) =
            (self.locations[bundle].clone(), self.runtime.clone(), self.lost.clone());
        let opened = runtime
            .block_on(async { tokio::time::timeout(3 * PATIENCE, self.stream(&location)).await });
        // A task ends, so that the scheduler makes the packets again. A client starts again by itself.
        let kind = if self.home.is_some() { ErrorKind::Io } else { ErrorKind::Restart };
        let lose = move |cause: String| {
            let PartitionLocation { executor_meta, partition_id, map_partition_id, .. } = &location;
            lock(&lost).get_or_insert(BallistaError::FetchFailed(
                executor_meta.id.clone(),
                partition_id.stage_id,
                *map_partition_id,
                cause.clone(),
            ));
            Error::new(kind, cause)
        };
        let mut stream =
            opened.map_err(|own| lose(own.to_string()))?.map_err(|own| lose(own.to_string()))?;
        let next = move || match runtime
            .block_on(async { tokio::time::timeout(3 * PATIENCE, stream.next()).await })
        {
            Ok(Some(Ok(batch))) => Some(packets(&batch)),
            Ok(None) => None,
            Ok(Some(Err(cause))) => Some(vec![Err(lose(cause.to_string()))]),
            Err(cause) => Some(vec![Err(lose(cause.to_string()))]),
        };
        Ok(Box::new(std::iter::from_fn(next).flatten()))
    }
}
